"""A node's cook: load the cache, solve a draft of the current frame, or pass the input through."""

import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, cast

import hou

from vfx_stylize_bridge import geometry
from vfx_stylize_bridge.cache import Manifest, get_cache_status, get_node_state
from vfx_stylize_bridge.errors import BridgeError, insert_parm_labels
from vfx_stylize_bridge.files import FramePattern
from vfx_stylize_bridge.input_statistics import InputStatistics
from vfx_stylize_bridge.lights import read_lights
from vfx_stylize_bridge.parms import get_parm, list_ignored_animation, select_sample_frames, uses_network
from vfx_stylize_bridge.shot import Request, Shot
from vfx_stylize_bridge.worker import run_call

_DRAFT_KEY = "vfx_stylize_draft"
_MAX_DRAFT_STEPS = 60
"""Caps the Steps parameter, so that a cook never starts a long solve."""


def cook(cooking_node: hou.Node) -> None:
    node = cast(hou.SopNode, cooking_node)
    state = get_node_state(node)
    if state.error_pending:
        state.error_pending = False
        raise hou.NodeError(state.failure)
    try:
        _cook_shot(Shot(node))
    except (BridgeError, OSError) as error:
        raise hou.NodeError(insert_parm_labels(node, str(error))) from None
    except hou.OperationFailed as error:
        raise hou.NodeError(error.instanceMessage()) from None


def _cook_shot(shot: Shot) -> None:
    node, notices = shot.node, get_node_state(shot.node).notices
    if shot.kind == "train":
        notices = [_check_current_frame(shot)[1], *notices]
    elif get_parm(node, "loadfromdisk").evalAsInt():
        _load_cache(shot)
    elif not get_parm(node, "preview").evalAsInt():
        node.addWarning("The input passes through unchanged. Turn on the preview or Load from Disk.")
    elif not shot.cook_inputs(None)[0].intrinsicValue("pointcount"):
        notices = ["This frame is empty."]
    elif draft := update_draft(shot):
        assert draft.path
        _load_file(shot, draft.path)
        notices = ["This is a preview of this frame alone. Save to Disk for the shot.", *draft.notices, *notices]
    else:
        node.addWarning("The input passes through unchanged. Pick a Style.")
    with suppress(BridgeError):  # A node can load its cache although a light or a mask is unusable.
        _warn_of_ignored_animation(shot)
    if notices:
        node.addMessage("\n".join(insert_parm_labels(node, notice) for notice in dict.fromkeys(notices)))


def _warn_of_ignored_animation(shot: Shot) -> None:
    labels = list_ignored_animation(shot.node, shot.frames)
    first_lights, *later_lights = (read_lights(shot.node, frame) for frame in select_sample_frames(shot.frames))
    if labels := labels + ["Lights"] * any(lights != first_lights for lights in later_lights):
        shot.node.addWarning(f"{', '.join(labels)} cannot be animated. The value at frame {shot.frames[0]} holds.")


def _load_cache(shot: Shot) -> None:
    path = shot.output.get_path(round(shot.frame))
    if not path.exists():
        if shot.eval_string("missingframe") == "error":
            raise BridgeError(f"{path.as_posix()} does not exist. Press Save to Disk, or turn Load from Disk off.")
        _get_output_geometry(shot).clear()
        return
    _load_file(shot, path)
    is_current, status_text = _check_current_frame(shot)
    if not is_current:
        shot.node.addWarning(status_text)
    elif (manifest := Manifest.read(shot.export_directory)) and round(shot.frame) not in manifest.frames:
        shot.node.addWarning("Out of date: this frame is left over from an earlier save")
    else:
        shot.node.addMessage(status_text)


def _check_current_frame(shot: Shot) -> tuple[bool, str]:
    """`get_cache_status`, after comparing this frame's input summary. A missing camera or input is not an error."""
    try:
        manifest, frame = Manifest.read(shot.export_directory), round(shot.frame)
        if manifest and shot.frame in manifest.frames and shot.source_shot.node.input(0):
            is_unchanged = manifest.input_summaries.get(str(frame)) == geometry.summarize_inputs(shot.cook_inputs(None))
            get_node_state(shot.node).summary_mismatch = None if is_unchanged else (shot.output.text, frame)
        return get_cache_status(shot)
    except BridgeError as error:
        return False, f"Unknown: {error}"


def _load_file(shot: Shot, path: Path) -> None:
    geometry.load_geometry(_get_output_geometry(shot), path, shot.node.inputGeometry(0) if shot.node.input(0) else None)


def _get_output_geometry(shot: Shot) -> hou.Geometry:
    return cast(hou.Geometry, shot.node.geometry())


@dataclass
class Draft:
    """A node's last single-frame preview. The input is exported again only when `input_key` changes."""

    input_key: object = None
    signature: object = None
    path: Path | None = None
    report: dict[str, Any] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)


def get_draft(node: hou.OpNode) -> Draft:
    if (draft := node.cachedUserData(_DRAFT_KEY)) is None:
        node.setCachedUserData(_DRAFT_KEY, draft := Draft())
    assert isinstance(draft, Draft)
    return draft


def update_draft(shot: Shot) -> Draft | None:
    """Solve the current frame unless the last draft is still valid. Return None if the node has no objective."""
    frame, draft = round(shot.frame), get_draft(shot.node)
    request = _limit_to_draft(shot.build_request([frame], static_frame=shot.frames[0]), frame)
    if not request.has_objective:
        return None
    export_directory = Path(_get_temporary_directory().name, str(shot.node.sessionId()))
    inputs = shot.cook_inputs(None)
    source = shot.get_input_pattern(export_directory).get_path(frame)
    input_key = source, [item.vexAttribDataId() for item in inputs]
    if draft.input_key != input_key or not source.exists():
        draft.input_key = draft.signature = None
        shutil.rmtree(export_directory, ignore_errors=True)
        geometry.save_geometry(shot.build_export_geometry(inputs), source)
        draft.input_key = input_key
    if draft.signature != (signature := request.compute_signature()) or not (draft.path and draft.path.exists()):
        draft.signature = None
        shutil.rmtree(export_directory / "draft", ignore_errors=True)
        output = FramePattern(f"{export_directory.as_posix()}/draft/draft.", 4, shot.suffix)
        (statistics := InputStatistics(shot.secondary_prefix)).add_frame(frame, inputs)
        task = run_call(request.prepare_call(export_directory, output, statistics), f"Drafting {shot.node.name()}")
        draft.signature, draft.path = signature, output.get_path(frame)
        draft.report, draft.notices = task.result, task.notices
    return draft


def _limit_to_draft(request: Request, frame: int) -> Request:
    if request.shot.kind == "apply":
        return request
    settings: dict[str, Any] = request.settings | {"save_edits": False}
    if not uses_network(settings):
        settings["quality"] = "draft"
    if "steps" in settings:
        settings["steps"] = min(settings["steps"], _MAX_DRAFT_STEPS)
    settings["paint_over"] = [item for item in settings.get("paint_over", []) if item.startswith(f"{frame}=")]
    return replace(request, settings=settings)


@cache
def _get_temporary_directory() -> "tempfile.TemporaryDirectory[str]":
    """The directory is deleted when Houdini exits."""
    if parent := os.environ.get("HOUDINI_TEMP_DIR"):
        Path(parent).mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix="vfx-stylize-", dir=parent or None, ignore_cleanup_errors=True)
