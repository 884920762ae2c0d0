"""A node's frames, paths and input geometry (`Shot`), and its settings and worker call (`Request`)."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import hou

from vfx_stylize_bridge import geometry, parms
from vfx_stylize_bridge.errors import BridgeError
from vfx_stylize_bridge.files import FramePattern, compute_checksum, get_mtime, write_json
from vfx_stylize_bridge.input_statistics import InputStatistics
from vfx_stylize_bridge.lights import Light, format_lights, read_lights
from vfx_stylize_bridge.parms import ASSET_TABLE, get_asset_kind, get_parm
from vfx_stylize_bridge.worker import Call

VDB, BGEO, MODEL = ".vdb", ".bgeo.sc", ".safetensors"
_ALL_PARTICLES = "1"
"""A `group` value that selects all points, and stops the library from choosing a volume in the same file."""
_UNSIGNED_VALUES = {"camera": "front", "max_gain": 3.5}
"""A manifest's signature omits these values, which were the defaults when its format was defined."""


@dataclass(frozen=True)
class Shot:
    node: hou.SopNode

    @cached_property
    def kind(self) -> str:
        return str(get_asset_kind(self.node))

    @cached_property
    def frame(self) -> float:
        """Reading a parameter that holds $FF makes Houdini cook the node on every frame."""
        return get_parm(self.node, "frame").evalAsFloat()

    @cached_property
    def is_single_frame(self) -> bool:
        return self.eval_string("trange") == "off"

    @cached_property
    def frames(self) -> list[int]:
        if self.is_single_frame:
            return [round(self.frame)]
        first, last, step = parms.eval_parm_tuple(self.node, "f", self.frame)
        if first % 1 or step % 1 or step < 1 or last < first:
            raise BridgeError(f"Start/End/Inc: {first:g}, {last:g}, {step:g} is not an ascending range of integers.")
        return list(range(int(first), int(last // 1) + 1, int(step)))

    @cached_property
    def source_shot(self) -> "Shot":
        """The shot whose first input is stylized: `self`, or for Apply Style the upstream Stylize node's."""
        if self.kind != "apply" or self.eval_string("solved"):
            return self
        upstream = self.node.input(0)
        while upstream and upstream.type().name() == "null":
            upstream = upstream.input(0)
        if not upstream or get_asset_kind(upstream) not in ("volume", "particles", "surface"):
            raise BridgeError("Wire this below a Stylize node, or name the Solved Files and wire in their input.")
        return Shot(upstream)

    @cached_property
    def solved(self) -> FramePattern:
        if self.source_shot is not self:
            return self.source_shot.output
        return parms.read_frame_pattern(get_parm(self.node, "solved"))

    @cached_property
    def edit_from(self) -> FramePattern | None:
        """The saved frames of the surface that the input follows."""
        if not (parm := self.node.parm("edit_from_node")):
            return None
        if not parm.evalAsString().strip():
            return parms.read_frame_pattern(get_parm(self.node, "edit_from")) if self.eval_string("edit_from") else None
        surface = parm.evalAsNode()
        if not surface or surface == self.node or get_asset_kind(surface) != "surface":
            raise BridgeError(f"{parm.description()}: {parm.evalAsString()} is not another Stylize Surface node.")
        return Shot(cast(hou.SopNode, surface)).output

    @cached_property
    def suffix(self) -> str:
        """The extension of exported and stylized geometry files."""
        if self.kind == "apply":
            return VDB if self.solved.text.lower().endswith(VDB) else BGEO
        if self.kind in ("train", "particles"):
            return VDB if self.kind == "train" else BGEO
        file_name = self.eval_string("file" if self.eval_string("filemethod") == "explicit" else "filetype")
        return VDB if file_name.lower().endswith(VDB) else BGEO

    @cached_property
    def output(self) -> FramePattern:
        suffix = MODEL if self.kind == "train" else self.suffix
        if self.eval_string("filemethod") == "explicit":
            pattern = parms.read_frame_pattern(get_parm(self.node, "file"))
            if not pattern.text.lower().endswith(suffix):
                allowed = f"{VDB} or {BGEO}" if self.node.parm("filetype") else suffix
                raise BridgeError(f"{get_parm(self.node, 'file').description()}: it must end in {allowed}.")
            return pattern
        name = self.eval_string("basename")
        if not name or not self.eval_string("basedir"):
            raise BridgeError("Base Name and Base Folder may not be empty.")
        directory = Path(self.eval_string("basedir"), name)
        if get_parm(self.node, "enableversion").evalAsInt():
            version = f"v{get_parm(self.node, 'version').evalAsInt()}"
            directory, name = directory / version, f"{name}_{version}"
        stem = (directory / name).as_posix()
        return FramePattern(stem + suffix) if self.kind == "train" else FramePattern(f"{stem}.", 4, suffix)

    @cached_property
    def export_directory(self) -> Path:
        """The directory beside the output for the exported input, the camera file, the manifest and farm jobs."""
        return Path(f"{self.output.prefix.rstrip('._')}.input")

    @property
    def uses_simulation(self) -> bool:
        """With no input, training uses the library's built-in simulation."""
        return self.kind == "train" and not self.node.input(0)

    @property
    def overwrite(self) -> bool:
        return bool(get_parm(self.node, "overwrite").evalAsInt())

    def eval_string(self, name: str) -> str:
        return get_parm(self.node, name).evalAsString().strip()

    def get_input_pattern(self, export_directory: Path) -> FramePattern:
        return FramePattern(f"{export_directory.as_posix()}/input.", 4, self.suffix)

    @cached_property
    def second_inputs(self) -> dict[str, hou.SopNode]:
        """The nodes whose second input is connected, by the name prefix of its volumes."""
        nodes = {geometry.SECONDARY_PREFIX: self.source_shot.node}
        if self.source_shot is not self:
            nodes[f"{geometry.SECONDARY_PREFIX}_apply"] = self.node
        return {prefix: node for prefix, node in nodes.items() if self.kind != "train" and node.input(1)}

    @property
    def secondary_prefix(self) -> str | None:
        """That of this node's own second input, or None if it is not connected."""
        return next((prefix for prefix, node in self.second_inputs.items() if node == self.node), None)

    def cook_inputs(self, frame: int | None) -> list[hou.Geometry]:
        """Return the first input's geometry, then those of `second_inputs`. `frame` is None during a cook."""
        if not self.source_shot.node.input(0):
            raise BridgeError(f"Nothing is wired into {self.source_shot.node.path()}.")
        geometries = []
        for node, index in [(self.source_shot.node, 0), *((node, 1) for node in self.second_inputs.values())]:
            input_geometry = node.inputGeometry(index) if frame is None else node.inputGeometryAtFrame(frame, index)
            if input_geometry is None:
                frame_text = "" if frame is None else f" at frame {frame}"
                raise BridgeError(f"Input {index + 1} of {node.path()} failed to cook{frame_text}.")
            geometries.append(input_geometry)
        return geometries

    def build_export_geometry(self, inputs: Sequence[hou.Geometry]) -> hou.Geometry:
        (exported, *second_geometries), kind = inputs, self.source_shot.kind
        if not exported.intrinsicValue("pointcount") and (kind != "particles" or self.suffix == VDB):
            return exported  # With masks merged in, the library would not treat the frame as empty.
        if (self.suffix == VDB or kind == "volume") and not geometry.list_volumes(exported):
            if kind == "surface":
                raise BridgeError("The input holds no level set, and a .vdb cannot hold a mesh. Save it as bgeo.sc.")
            remedy = "Use Stylize Particles for points, and Stylize Surface for a mesh."
            raise BridgeError(f"The input holds no volume. {remedy}")
        if self.suffix == VDB:
            exported = geometry.extract_volumes(exported)
        if self.suffix == VDB or kind in ("volume", "surface"):
            exported = geometry.convert_to_vdbs(exported)
        for prefix, second in zip(self.second_inputs, second_geometries, strict=True):
            exported = geometry.merge_secondary(exported, second, prefix)
        return exported

    def build_request(self, frames: Sequence[int], static_frame: int | None = None) -> "Request":
        static_frame = frames[0] if static_frame is None else static_frame
        settings = parms.read_settings(self.node, frames, static_frame)
        prefix = self.secondary_prefix
        use = self.eval_string("secondinput") if prefix else "named"
        if use == "mask" and not (self.eval_string("mask") and "mask" in settings):
            more_masks = parms.list_masks(settings)
            settings["mask"] = [prefix, *more_masks] if more_masks else prefix
        elif use == "collider":
            settings["collider"] = settings.get("collider") or prefix
        if self.edit_from:
            settings["edit_from"] = self.edit_from.text
        if self.kind == "particles":
            settings.setdefault("group", _ALL_PARTICLES)
        if self.kind != "apply":
            settings["fps"] = hou.fps()
        cameras, lights = parms.read_cameras(self.node, frames), read_lights(self.node, static_frame)
        return Request(self, frames, static_frame, settings, cameras, lights, use == "auto")


@dataclass(frozen=True)
class Request:
    """Everything that determines a result, except the input geometry."""

    shot: Shot
    frames: Sequence[int]
    static_frame: int
    """The frame at which the settings that cannot be animated are read."""
    settings: dict[str, Any]
    cameras: dict[str, Any] | None
    lights: list[Light]
    assigns_second_input: bool
    """Whether the second input's volumes become masks and the collider by their kind."""

    @property
    def has_objective(self) -> bool:
        return self.shot.kind == "apply" or any(self.settings.get(name) for name in ASSET_TABLE["objective"])

    def compute_signature(self) -> dict[str, str]:
        """Return a digest per parameter, which includes the content of the images and models that it names."""
        parts = {name: value for name, value in self.settings.items() if name not in ASSET_TABLE["machine"]}
        if self.shot.kind not in ("apply", "train"):
            unused_names = ASSET_TABLE["not_for_networks"] if parms.uses_network(self.settings) else []
            parts = {name: None for name in _UNSIGNED_VALUES if name not in unused_names} | parts
            parts = {name: value for name, value in parts.items() if (name, value) not in _UNSIGNED_VALUES.items()}
        parts |= dict(curve.split("=") for curve in parts.pop("animate", []))
        parts = {name: [value, *map(compute_checksum, _iter_paths(value))] for name, value in parts.items()}
        if self.cameras:
            parts["camera"] = self.cameras
        if self.lights:
            parts["lights"] = list(map(astuple, self.lights))
        if self.assigns_second_input:
            parts["secondinput"] = "auto"
        if edit_from := self.shot.edit_from:
            parts["edit_from"] += [get_mtime(edit_from.get_path(frame)) for frame in self.frames]
        if self.shot.kind == "apply":
            parts["solved"] = [get_mtime(self.shot.solved.get_path(frame)) for frame in self.frames]
        return {name: hashlib.sha256(json.dumps(part).encode()).hexdigest()[:16] for name, part in parts.items()}

    def prepare_call(self, export_directory: Path, output: FramePattern, statistics: InputStatistics) -> Call:
        """Write the camera file into `export_directory`, which holds the exported input, and return the call."""
        source, options = self.shot.get_input_pattern(export_directory).text, self._complete_settings(statistics)
        if self.cameras:
            write_json(export_directory / "camera.json", self.cameras)
            options["camera"] = (export_directory / "camera.json").as_posix()
        if self.shot.kind == "train":
            return Call("train", [[] if self.shot.uses_simulation else [source]], options | {"output": output.text})
        if self.shot.kind == "apply":
            frames = f"{self.frames[0]}-{self.frames[-1]}x{self.frames[1] - self.frames[0] if self.frames[1:] else 1}"
            return Call("apply", [source, self.shot.solved.text, output.text], options | {"frames": frames})
        return Call("stylize", [source, output.text], options)

    def _complete_settings(self, statistics: InputStatistics) -> dict[str, Any]:
        """Return the settings with those that depend on the input geometry."""
        settings = dict(self.settings)
        if self.assigns_second_input:
            settings |= statistics.assign_secondary_volumes(settings)
        if self.shot.kind == "surface" and "grid" not in settings:
            settings["grid"] = statistics.select_surface()
        if self.lights:
            centre: Any = hou.Vector3(statistics.compute_centre())
            if "transform" in settings:
                centre = centre * parms.read_placement(self.shot.node, self.static_frame)
            directions, sky = format_lights(self.lights, list(centre))
            settings["light_direction"] = [*directions, *settings.get("light_direction", [])]
            settings.setdefault("sky", sky)
        return settings


def _iter_paths(value: Any) -> Iterator[str]:
    """Yield each text that may be a path: a value, or what follows a KEY=, without a :GRID or :/prim after it."""
    items = [item.partition("=")[2] or item for item in value] if isinstance(value, list) else [value]
    yield from (re.sub(r"(\.\w+):.+", r"\1", item) for item in items if isinstance(item, str))
