"""Nodes and parameters. An asset's come from its DialogScript, and its cook is its PythonCook."""

import itertools
import math
import os
import re
import runpy
import shlex
import sys
import textwrap
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

from hou._basics import Error, ObjectWasDeleted, OperationFailed, OperationInterrupted, hmath, session, updateMode
from hou._geometry import Geometry, SopVerb

from hda_format import NUMBER_TYPES, Entry, escape_section_name, get_section_name, parse_dialog, read_index

__all__ = [
    *("Node", "NodeType", "ObjNode", "OpNode", "OpNodeTypeCategory", "Parm", "ParmTuple", "SopNode", "TopNode"),
    *("node", "pwd", "sopNodeTypeCategory"),
]
OTLS = Path(__file__).parents[2] / "houdini_hda/otls"
_TRANSFORM_PARMS = {"t": (0.0, 0.0, 0.0), "r": (0.0, 0.0, 0.0), "scale": 1.0}
_CAMERA_PARMS = {"focal": 50.0, "aperture": 41.4214, "res": (1920, 1080), "aspect": 1.0, "orthowidth": 2.0}
_CAMERA_PARMS |= {"win": (0.0, 0.0), "winsize": (1.0, 1.0), "projection": "perspective", "focalunits": "mm"}
_LIGHT_PARMS = _TRANSFORM_PARMS | {"light_enable": 1, "light_color": (1.0, 1.0, 1.0), "light_intensity": 1.0}
_BUILTIN_TYPES = {
    "ObjNode": {
        "geo": _TRANSFORM_PARMS,
        "cam": _TRANSFORM_PARMS | _CAMERA_PARMS,
        "lopimportcam": _TRANSFORM_PARMS | {name: _CAMERA_PARMS[name] for name in ("focal", "aperture")},
        "hlight::2.0": _LIGHT_PARMS | {"light_exposure": 0.0, "light_type": "point", "atten_type": "physical"},
        "envlight": _LIGHT_PARMS | {"light_exposure": 0.0},
    },
    "SopNode": {"null": {}, "stash": {"stash": ""}, "xform": {"t": (0.0, 0.0, 0.0)}},
    "TopNode": {"genericgenerator": {"itemcount": 1, "pdg_command": ""}, "waitforall": {}},
    "OpNode": {"obj": {}, "topnet": {}, "localscheduler": {"local_single": 0}},
}
_HOUDINI_ENVIRONMENT = {"HFS": "/hfs", "LD_LIBRARY_PATH": "/hfs/dsolib", "PXR_PLUGINPATH_NAME": "/hfs/usd"}
"""What a TOP task inherits."""
_ids = itertools.count(1)


@cache
def load_assets():
    """Each type's DialogScript, its cook and its number of inputs."""
    definitions = {}
    for library in OTLS.glob("*.hda"):
        for entry in read_index((library / "INDEX__SECTION").read_text()):
            directory = library / escape_section_name(get_section_name(entry["Operator"], entry["Table"]))
            dialog = parse_dialog((directory / "DialogScript").read_text())
            cook = (directory / "PythonCook").read_text()
            definitions[entry["Operator"]] = dialog, cook, int(entry["Inputs"].split()[-1])
    return definitions


def _build_dialog(parms):
    def entry(name, default):
        values = default if isinstance(default, tuple) else (default,)
        kind = {str: "string", int: "integer", float: "float"}[type(values[0])]
        return Entry(["parm"], [Entry(["name", name]), Entry(["type", kind]), Entry(["default", *map(str, values)])])

    return Entry([], list(itertools.starmap(entry, parms.items())))


@contextmanager
def _enter_node(node, frame):
    before, session.frame = session.frame, frame
    session.node_stack.append(node)
    try:
        yield {"hou": sys.modules["hou"]}
    finally:
        session.frame = before
        session.node_stack.pop()


class Parm:
    def __init__(self, node, name, entry, default):
        self._node, self._name, self._entry, (self._raw, self._language) = node, name, entry, default
        self._kind = entry.get_text("type") or "integer"

    def _expand_variables(self, frame, **variables):
        values = (
            os.environ
            | {"VFX_STYLIZE": OTLS.parent}
            | session.variables
            | {"OS": self._node.name(), "FF": frame, "F": round(frame)}
        )
        values |= {f"F{width}": f"{round(frame):0{width}d}" for width in range(2, 7)}
        text = re.sub(r"\$([A-Z_]+\d?)", lambda match: str(values.get(match[1], "")), str(self._raw))
        return re.sub(r"`(.*?)`", lambda match: str(eval(match[1].replace("@", ""), variables)), text)

    def _evaluate(self, frame):
        if match := re.fullmatch(r'`pythonexprs\("(.*)"\)`', str(self._raw)):
            with _enter_node(self._node, frame) as names:
                return eval(match[1], names)
        assert self._kind != "label" or not self._language, "a label has no channel, so it takes only backticks"
        text, tokens = self._expand_variables(frame), [token for token, _ in self._entry.get_menu()[0]]
        if self._kind == "ordinal":
            return tokens.index(text) if text in tokens else int(text)
        if self._kind not in (*NUMBER_TYPES, "toggle", "button"):
            return text
        number = eval(text, {"sin": lambda degrees: math.sin(math.radians(degrees))})
        return int(number) if self._kind in ("integer", "toggle", "button") else float(number)

    def name(self):
        return self._name

    def description(self):
        return self._entry.get_text("label")

    def set(self, value):
        if self._node._cooking:
            raise OperationFailed("a cook may not set parameters")
        tokens = [token for token, _ in self._entry.get_menu()[0]]
        assert not self._entry.find_children("menu") or value in tokens, f"{value!r} is not in the menu"
        self._raw, self._language = value, None
        session.change_count += 1

    def setExpression(self, expression):
        self.set(expression)

    def isTimeDependent(self):
        return bool(re.search(r"\$(FF|F\d?)\b", str(self._raw)))

    def evalAsStringAtFrame(self, frame):
        value = self._evaluate(frame)
        return self._entry.get_menu()[0][value][0] if self._kind == "ordinal" else str(value)

    def evalAsFloatAtFrame(self, frame):
        self._node._time_dependent |= self._node._cooking and self.isTimeDependent()
        if isinstance(value := self._evaluate(frame), str):
            raise TypeError(f"{self._name} is no number")
        return float(value)

    def evalAsIntAtFrame(self, frame):
        return int(self.evalAsFloatAtFrame(frame))

    def evalAsString(self):
        return self.evalAsStringAtFrame(session.frame)

    def evalAsFloat(self):
        return self.evalAsFloatAtFrame(session.frame)

    def evalAsInt(self):
        return self.evalAsIntAtFrame(session.frame)

    def evalAsNodes(self):
        return tuple(filter(None, map(self._node.node, self.evalAsString().split())))

    def evalAsNode(self):
        return self._node.node(self.evalAsString())

    def pressButton(self):
        """Houdini would only print an exception. Here it fails the test."""
        assert self._entry.get_tag("script_callback_language") == "python"
        with _enter_node(self._node, session.frame) as names:
            exec(self._entry.get_tag("script_callback"), names | {"kwargs": {"node": self._node, "parm": self}})

    def menuItems(self):
        items, script = self._entry.get_menu()
        if not script:
            return tuple(token for token, _ in items)
        with _enter_node(self._node, session.frame) as names:
            exec(f"def menu(kwargs):\n{textwrap.indent(script, '    ')}", names)
            return tuple(names["menu"]({"node": self._node, "parm": self})[::2])


class ParmTuple:
    def __init__(self, parms):
        self._parms = parms

    def __getitem__(self, index):
        return self._parms[index]

    def evalAtFrame(self, frame):
        return tuple(parm._evaluate(frame) for parm in self._parms)

    def set(self, value):
        for parm, item in zip(self._parms, value, strict=True):
            parm.set(item)


class NodeType:
    def __init__(self, name):
        self._name = name

    def name(self):
        return self._name


class Node:
    def __init__(self, parent, kind, name, dialog):
        self._parent, self._kind, self._name, self._dialog, self._id = parent, kind, name, dialog, next(_ids)
        self._children, self._inputs, self._tuples, self._cached = {}, {}, {}, {}
        self._errors, self._warnings, self._messages = [], [], []
        self._cooking = self._time_dependent = self._deleted = False
        entries = (entry for entry, _ in dialog.iter_controls() if "group" not in entry.words[0])
        self._entries = {entry.get_text("name"): entry for entry in entries}

    def name(self):
        return self._name

    def path(self):
        if self._deleted:
            raise ObjectWasDeleted("it was deleted")
        return f"{self._parent.path() if self._parent else ''}/{self._name}"

    def sessionId(self):
        return self._id

    def type(self):
        return NodeType(self._kind)

    def parent(self):
        return self._parent

    def creator(self):
        return self._parent

    def children(self):
        return tuple(self._children.values())

    def node(self, node_path):
        current = session.root if node_path.startswith("/obj") else self
        for name in filter(None, node_path.removeprefix("/obj").split("/")):
            current = current and (current._parent if name == ".." else current._children.get(name))
        return current

    def createNode(self, node_type_name, node_name=None):
        stem = node_name or node_type_name.split("::")[-2 if "::" in node_type_name else 0]
        assert re.fullmatch(r"[\w.-]+", stem), "no node may have that name"
        names = itertools.chain(filter(None, [node_name]), (f"{stem}{number}" for number in itertools.count(1)))
        name = next(name for name in names if name not in self._children)
        if node_type_name in load_assets():
            new = SopNode(self, node_type_name, name, load_assets()[node_type_name][0])
        else:
            kind, parms = next((kind, types) for kind, types in _BUILTIN_TYPES.items() if node_type_name in types)
            new = globals()[kind](self, node_type_name, name, _build_dialog(parms[node_type_name]))
        self._children[name] = new
        if node_type_name == "topnet":
            new.createNode("localscheduler", "localscheduler")
        return new

    def destroy(self):
        self._deleted = True
        del self._parent._children[self._name]

    def input(self, input_index):
        return self._inputs.get(input_index)

    def setInput(self, input_index, item_to_become_input):
        assert self._kind not in load_assets() or input_index < load_assets()[self._kind][2]
        self._inputs[input_index] = item_to_become_input
        session.change_count += 1

    def layoutChildren(self):
        pass

    def moveToGoodPosition(self):
        pass

    def errors(self):
        return tuple(self._errors)

    def warnings(self):
        return tuple(self._warnings)

    def messages(self):
        return tuple(self._messages)


class OpNode(Node):
    def parmTuple(self, parm_path):
        entry = self._entries.get(parm_path)
        if match := not entry and re.fullmatch(r"(\D+)(\d+)", parm_path):
            for multiparm in (item for item in self._entries.values() if item.words[0] == "multiparm"):
                item_entries = {child.get_text("name"): child for child in multiparm.find_children("parm")}
                count_parm = multiparm.get_text("name")
                if f"{match[1]}#" in item_entries and 1 <= int(match[2]) <= self.parm(count_parm).evalAsInt():
                    entry = item_entries[f"{match[1]}#"]
        if entry and parm_path not in self._tuples:
            defaults = entry.get_defaults() or [("0", None)]
            self._tuples[parm_path] = ParmTuple([Parm(self, parm_path, entry, default) for default in defaults])
        return self._tuples[parm_path] if entry else None

    def parm(self, parm_path):
        parm_tuple = self.parmTuple(parm_path)
        return parm_tuple._parms[0] if parm_tuple and len(parm_tuple._parms) == 1 else None

    def setParms(self, parm_dict):
        for name, value in parm_dict.items():
            self.parmTuple(name).set(value if isinstance(value, tuple) else (value,))

    def cachedUserData(self, name):
        return self._cached.get(name)

    def setCachedUserData(self, name, value):
        self._cached[name] = value

    def addWarning(self, message=None):
        assert self._cooking
        self._warnings.append(message)

    def addMessage(self, message=None):
        assert self._cooking
        self._messages.append(message)

    def isTimeDependent(self):
        self._cook_at(session.frame)
        return self._time_dependent

    def cook(self, force=False):
        if self._cook_at(session.frame, force) is None:
            raise OperationFailed("Error while cooking.")


class ObjNode(OpNode):
    _transform = None

    def worldTransformAtTime(self, time):
        """In Manual update mode, an object keeps the transform of its last cook."""
        if self._transform is None or session.update_mode != updateMode.Manual:
            frame = time * session.fps + 1
            translate, rotate, scale = (self.parmTuple(name).evalAtFrame(frame) for name in _TRANSFORM_PARMS)
            self._transform = hmath.buildTransform({"translate": translate, "rotate": rotate, "scale": scale * 3})
        return self._transform


class SopNode(OpNode):
    _source = None
    """On a test's source node, a function from a frame to its geometry."""
    _is_simulation = False
    _state = _geometry = None

    def _cook_at(self, frame, force=False):
        """In Manual update mode, nothing cooks: a node gives the result of its last cook, whatever the frame."""
        if session.update_mode == updateMode.Manual or (self._is_simulation and not session.is_simulation_enabled):
            return self._geometry
        if self._source:
            self._geometry = self._source(frame)
        elif self._kind == "stash":
            self._geometry = self.parm("stash")._raw
        elif self._kind == "null":
            self._geometry = self.input(0)._cook_at(frame)
        elif self._kind == "xform":
            self._geometry = self.input(0)._cook_at(frame)._copy_translated(self.parmTuple("t").evalAtFrame(frame))
        elif not self._cooking and (force or self._state != (frame, session.change_count)):
            self._errors, self._warnings, self._messages, self._geometry = [], [], [], Geometry()
            self._cooking, self._time_dependent, self._state = True, False, (frame, session.change_count)
            try:
                with _enter_node(self, frame):
                    if self.input(0) and self.inputGeometry(0) is None:
                        raise Error("Invalid source")
                    self._geometry.merge(self.inputGeometry(0) or Geometry())
                    exec(load_assets()[self._kind][1], {})
                self._geometry._locked = True
            except Error as error:
                self._errors, self._geometry = [error.instanceMessage()], None
                self._state = None if isinstance(error, OperationInterrupted) else self._state
            finally:
                self._cooking = False
        return self._geometry

    def geometry(self):
        return self._cook_at(session.frame)

    def inputGeometry(self, index):
        geometry = self.input(index) and self.input(index)._cook_at(session.frame)
        if geometry:
            geometry._locked = True
        return geometry

    def inputGeometryAtFrame(self, frame, index):
        geometry = self.input(index) and self.input(index)._cook_at(frame)
        return geometry and geometry._copy_frozen()


class TopNode(OpNode):
    _displayed = False

    def setDisplayFlag(self, on):
        self._displayed = on

    def isDisplayFlagSet(self):
        return self._displayed

    def cookWorkItems(self, block=False):
        """Run the items in reverse order, in this process, so that PyTorch is imported once."""
        from commands import run_command

        def execute_command(executable, words, environment):
            assert [executable, *words[:5]] == [sys.executable, sys.executable, "-E", "-P", "-m", "vfx_stylize_cli"]
            assert not any(_HOUDINI_ENVIRONMENT["HFS"] + "/" in value for value in environment.values())
            run_command(*words[5:])

        if self.input(0):
            self.input(0).cookWorkItems(block)
        for index in reversed(range(self.parm("itemcount").evalAsInt() if self.parm("itemcount") else 0)):
            words = shlex.split(self.parm("pdg_command")._expand_variables(session.frame, pdg_index=index))
            assert words[:3] == [sys.executable, "-E", "-P"]
            with (
                patch.dict(os.environ, _HOUDINI_ENVIRONMENT),
                patch("sys.argv", words[3:]),
                patch("os.execve", execute_command),
            ):
                runpy.run_path(words[3], run_name="__main__")


class OpNodeTypeCategory:
    def nodeVerb(self, verb_name):
        return SopVerb() if verb_name == "convertvdb" else None


def sopNodeTypeCategory():
    return OpNodeTypeCategory()


def create_scene():
    session.root = OpNode(None, "obj", "obj", _build_dialog({}))


def node(path):
    return session.root.node(path)


def pwd():
    return session.node_stack[-1]
