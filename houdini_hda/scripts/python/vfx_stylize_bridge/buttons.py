"""Button callbacks. Houdini only prints an exception from a callback, so failures are reported on the node."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import count
from typing import Any, cast

import hou

from vfx_stylize_bridge.cache import Manifest, check_cache, export_input, get_node_state, mark_saved, prepare_save
from vfx_stylize_bridge.cooking import get_draft
from vfx_stylize_bridge.environment import PYTHON_FLAGS
from vfx_stylize_bridge.errors import BridgeError, insert_parm_labels
from vfx_stylize_bridge.parms import ASSET_TABLE, get_parm
from vfx_stylize_bridge.shot import Shot
from vfx_stylize_bridge.worker import PYTHON_VARIABLE, Call, Task, run_call

_DIRMAP_PARTS = ("from", "to", "zone")
_TOP_LAUNCHER = "$VFX_STYLIZE/scripts/python/vfx_stylize_bridge/environment.py"
_TOP_COMMAND = f'"${PYTHON_VARIABLE}" {" ".join(PYTHON_FLAGS)} "{_TOP_LAUNCHER}"'


def press(kwargs: dict[str, Any]) -> None:
    node, action = kwargs["node"], _ACTIONS[kwargs["parm"].name()]
    state = get_node_state(node)
    state.failure, state.notices = "", []
    with _report_on_node(node):
        if state.background_task and action not in (_cancel_save, _reload_geometry, _keep_scale):
            raise BridgeError("This node is running in the background. Wait for it, or press Cancel.")
        with _enable_cooking():
            action(Shot(node))


@contextmanager
def _enable_cooking() -> Iterator[None]:
    """In Manual update mode, or with simulations disabled, nodes give their last result for every frame."""
    update_mode, is_simulation_enabled = hou.updateModeSetting(), hou.simulationEnabled()
    hou.setUpdateMode(hou.updateMode.AutoUpdate)
    hou.setSimulationEnabled(True)
    try:
        yield
    finally:
        hou.setSimulationEnabled(is_simulation_enabled)
        hou.setUpdateMode(update_mode)


@contextmanager
def _report_on_node(node: hou.SopNode) -> Iterator[None]:
    state = get_node_state(node)
    try:
        yield
    except hou.OperationInterrupted:
        # Do not cook: that could start a draft immediately after a cancellation.
        state.notices = ["Cancelled. Save again to resume."]
        return
    except (BridgeError, OSError, hou.Error) as error:
        text = error.instanceMessage() if isinstance(error, hou.Error) else str(error)
        state.failure, state.error_pending = insert_parm_labels(node, text), True
    # Only a cook can put an error on the node. Otherwise the user's update mode holds.
    cooking = _enable_cooking() if state.error_pending else nullcontext()
    with cooking, suppress(hou.OperationFailed, hou.OperationInterrupted):
        node.cook(force=True)
    state.error_pending = False
    if hou.isUIAvailable():
        text = state.failure.splitlines()[0] if state.failure else " ".join(state.notices[-1:])
        hou.ui.setStatusMessage(text, hou.severityType.Error if state.failure else hou.severityType.Message)


def _save_to_disk(shot: Shot) -> None:
    verb = "Training" if shot.kind == "train" else "Saving"
    _finish_save(shot, run_call(prepare_save(shot), f"{verb} {shot.node.name()}"))


def _finish_save(shot: Shot, task: Task) -> None:
    mark_saved(shot.export_directory)
    get_node_state(shot.node).notices = task.notices
    if load_parm := shot.node.parm("loadfromdisk"):
        load_parm.set(1)


def _save_in_background(shot: Shot) -> None:
    """Poll the task from Houdini's event loop. Without a UI there is no event loop, so block instead."""
    if not hou.isUIAvailable():
        _save_to_disk(shot)
        return
    node, state, shown_progress = shot.node, get_node_state(shot.node), ""
    task = state.background_task = Task(prepare_save(shot))

    def poll_task() -> None:
        nonlocal shown_progress
        failure = None
        try:
            progress = f"{node.path()}: {task.fraction_done:.0%}"
            if not task.poll(0):
                if progress != shown_progress:
                    hou.ui.setStatusMessage(shown_progress := progress)
                return
        except hou.ObjectWasDeleted:
            task.cancel()
            state.background_task = None
        except BridgeError as error:
            failure = error
        hou.ui.removeEventLoopCallback(poll_task)
        if state.background_task is task:
            state.background_task = None
            with _report_on_node(node):
                if failure:
                    raise failure
                _finish_save(shot, task)

    hou.ui.addEventLoopCallback(poll_task)


def _cancel_save(shot: Shot) -> None:
    state = get_node_state(shot.node)
    if task := state.background_task:
        state.background_task = None
        task.cancel()
        raise hou.OperationInterrupted("cancelled")


def _reload_geometry(shot: Shot) -> None:
    get_draft(shot.node).input_key = None


def _keep_scale(shot: Shot) -> None:
    report = get_draft(shot.node).report
    if not report.get("style_size"):
        raise BridgeError("There is no draft to take the scale from. Pick a Style, and turn on Preview in Draft.")
    for name in ("style_size", "extinction"):
        if (switch := shot.node.parm(f"use_{name}")) and not switch.evalAsInt():
            get_parm(shot.node, name).set(report[name])
            switch.set(1)


def _draw_frame(shot: Shot) -> None:
    """Render the image to paint on. All frames are exported, since its framing depends on the whole shot."""
    frame = round(shot.frame)
    if frame not in shot.frames:
        raise BridgeError(f"Frame {frame} is outside Start/End/Inc.")
    Manifest.read(shot.export_directory)  # Refuses a newer format version before anything is written.
    call = shot.build_request(shot.frames).prepare_call(shot.export_directory, shot.output, export_input(shot))
    paths = (shot.export_directory.parent / f"paint.{frame:04d}.{number}.png" for number in count(1))
    image_path = next(path for path in paths if not path.exists()).as_posix()
    view = {name: value for name, value in call.options.items() if name in ASSET_TABLE["view"]}
    options = view | {"output": image_path, "frames": str(frame)}
    run_call(Call("preview", call.arguments[:1], options), "Drawing the frame")
    get_node_state(shot.node).notices = [f"Paint on {image_path}, and add it to Paint Over."]


def _prepare_plan_arguments(shot: Shot) -> list[Any]:
    call = prepare_save(shot)
    chunk = {"chunk": size} if shot.kind != "train" and (size := get_parm(shot.node, "chunk").evalAsInt()) else {}
    return [call.name, call.arguments, call.options | chunk]


def _read_submit_options(shot: Shot) -> dict[str, Any]:
    node, scheduler = shot.node, shot.eval_string("scheduler")
    options: dict[str, Any] = {
        "scheduler": scheduler,
        "job": (shot.export_directory / f"job{ASSET_TABLE['schedulers'][scheduler]}").as_posix(),
        "submit": bool(get_parm(node, "submit").evalAsInt()),
        "name": node.name(),
        "tags": shot.eval_string("tags").split(),
        "priority": get_parm(node, "priority").evalAsInt() if get_parm(node, "use_priority").evalAsInt() else None,
        "memory": get_parm(node, "memory").evalAsFloat() or None,
    }
    if scheduler == "tractor":
        numbers = range(1, get_parm(node, "dirmaps").evalAsInt() + 1)
        options["dirmaps"] = [[shot.eval_string(f"dirmaps_{part}{n}") for part in _DIRMAP_PARTS] for n in numbers]
    return options | {name: text for name in ("pool", "gpu_group", "executable") if (text := shot.eval_string(name))}


def _send_to_farm(shot: Shot) -> None:
    options = _read_submit_options(shot)
    task = run_call(Call("farm", _prepare_plan_arguments(shot), options), "Writing the farm job")
    verb = "Submitted" if options["submit"] else "Wrote"
    get_node_state(shot.node).notices = [*task.notices, f"{verb} {options['job']}"]


def _build_tops(shot: Shot) -> None:
    task = run_call(Call("stages", _prepare_plan_arguments(shot)), "Planning the shot")
    network = _build_top_network(shot.node, task.result)
    get_node_state(shot.node).notices = [*task.notices, f"Cook {network.path()}, and then turn on Load from Disk."]


def _build_top_network(node: hou.SopNode, stages: list[dict[str, Any]]) -> hou.OpNode:
    """Create a Generic Generator per stage, joined by Wait for All. The worker has encoded all special characters."""
    with hou.undos.group("Build TOP network"):
        network = cast(hou.OpNode, node.parent()).createNode("topnet", f"{node.name()}_tops")
        previous = None
        for stage in stages:
            generator = network.createNode("genericgenerator", stage["name"].replace(" ", "_"))
            task_flags = ["--task=`@pdg_index+1`"] * stage["numbered"]
            get_parm(generator, "itemcount").set(len(stage["tasks"]))
            command = " ".join([_TOP_COMMAND, *stage["arguments"], *task_flags, "--progress=alfred"])
            get_parm(generator, "pdg_command").set(command)
            if previous:
                wait = network.createNode("waitforall", f"after_{previous.name()}")
                wait.setInput(0, previous)
                generator.setInput(0, wait)
            previous = generator
        cast(hou.TopNode, previous).setDisplayFlag(True)
        for child in network.children():
            if single_task_parm := child.parm("local_single"):  # Each task uses the whole GPU, or every core.
                single_task_parm.set(1)
        network.layoutChildren()
        network.moveToGoodPosition()
    return network


_ACTIONS: dict[str, Callable[[Shot], None]] = {
    "execute": _save_to_disk,
    "cookoutputnode": _save_in_background,
    "cancel": _cancel_save,
    "reload": _reload_geometry,
    "check": check_cache,
    "keepscale": _keep_scale,
    "drawframe": _draw_frame,
    "farm": _send_to_farm,
    "tops": _build_tops,
}
