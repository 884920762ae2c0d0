"""A node's disk cache: its manifest, its status, and the export of its input."""

import json
from collections.abc import Collection
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import cast

import hou

from vfx_stylize_bridge import geometry
from vfx_stylize_bridge.errors import BridgeError
from vfx_stylize_bridge.files import FramePattern, get_mtime, write_json
from vfx_stylize_bridge.input_statistics import InputStatistics
from vfx_stylize_bridge.parms import list_picked_nodes
from vfx_stylize_bridge.shot import Shot
from vfx_stylize_bridge.worker import Call, Task, iter_with_progress, run_call

MANIFEST_VERSION = 1
MANIFEST_NAME = "ledger.json"
_MANIFEST_KEYS = ("frames", "signature", "glances", "outdated")
"""The stored key of each field of `Manifest`, in order."""
_STATE_KEY = "vfx_stylize_state"


@dataclass(frozen=True)
class Manifest:
    """A node's last saved request. It lets a cook report the cache's status without starting a worker."""

    frames: list[int]
    signature: dict[str, str]
    input_summaries: dict[str, str]
    """`geometry.summarize_inputs` by frame."""
    stale_mtimes: dict[str, int | None]
    """By frame, the modification time of each output file that the job had yet to replace."""

    @classmethod
    def read(cls, export_directory: Path) -> "Manifest | None":
        """Return None if the file is absent or damaged. Raise BridgeError if its format version is newer."""
        path = export_directory / MANIFEST_NAME
        try:
            content = json.loads(path.read_text("utf-8"))
            if (version := content["version"]) > MANIFEST_VERSION:
                raise BridgeError(
                    f"{path.as_posix()}: this manifest has format version {version}, "
                    f"and this release reads up to version {MANIFEST_VERSION}. Upgrade vfx-stylize."
                )
            return cls(*(content[key] for key in _MANIFEST_KEYS)) if version == MANIFEST_VERSION else None
        except (OSError, ValueError, TypeError, KeyError):
            return None

    def write(self, export_directory: Path) -> None:
        content = dict(zip(_MANIFEST_KEYS, astuple(self), strict=True))
        write_json(export_directory / MANIFEST_NAME, {"version": MANIFEST_VERSION, **content})

    def list_finished_frames(self, output: FramePattern) -> list[int]:
        mtimes = {frame: get_mtime(output.get_path(frame)) for frame in self.frames}
        return [frame for frame, mtime in mtimes.items() if mtime not in (None, self.stale_mtimes.get(str(frame)))]


@dataclass
class NodeState:
    """A node's transient state, kept in its cached user data for the session."""

    background_task: Task | None = None
    failure: str = ""
    error_pending: bool = False
    """Whether the next cook must raise the failure."""
    notices: list[str] = field(default_factory=list)
    summary_mismatch: tuple[str, int] | None = None
    """(output pattern, frame) if the last cook's input summary differed from the manifest's."""
    digest_mismatch: tuple[str, int] | None = None
    """(output pattern, frame) if Check Cache found an input frame whose digest differs from the exported one."""


def get_node_state(node: hou.OpNode) -> NodeState:
    if (state := node.cachedUserData(_STATE_KEY)) is None:
        node.setCachedUserData(_STATE_KEY, state := NodeState())
    assert isinstance(state, NodeState)
    return state


def get_cache_status(shot: Shot, ignored_parms: Collection[str] = ()) -> tuple[bool, str]:
    """Return whether the cache is current, and the status text. Cooks no geometry."""
    state, manifest = get_node_state(shot.node), Manifest.read(shot.export_directory)
    if state.background_task:
        return False, f"Running in the background: {state.background_task.fraction_done:.0%}"
    if manifest is None:
        exists = shot.output.get_path(shot.frames[0]).exists()
        return False, "Unknown: these files have no manifest" if exists else "Not saved"
    signature = shot.build_request(manifest.frames).compute_signature()
    saved = manifest.signature
    names = sorted(name for name in {*signature, *saved} - {*ignored_parms} if signature.get(name) != saved.get(name))
    changed = [parm.description() if (parm := shot.node.parm(name)) else name.title() for name in names]
    if not shot.is_single_frame and shot.frames != manifest.frames:
        changed.append("the frame range")
    mismatches = filter(None, (state.digest_mismatch, state.summary_mismatch))
    if frames := [frame for pattern, frame in mismatches if pattern == shot.output.text]:
        changed.append(f"the input at frame {frames[0]}")
    if changed:
        return False, f"Out of date: {', '.join(changed)} changed"
    finished_count, frame_count = len(manifest.list_finished_frames(shot.output)), len(manifest.frames)
    if finished_count < frame_count:
        detail = "" if shot.kind == "train" else f": {finished_count} of {frame_count} frames are saved"
        return False, f"Unfinished{detail}"
    if shot.kind == "train":
        return True, f"Current: {shot.output.text}"
    return True, f"Current: frame {manifest.frames[0]}" + (f" to {manifest.frames[-1]}" if frame_count > 1 else "")


def status(node: hou.Node) -> str:
    """Return the text of the node's Status parameter."""
    shot = Shot(cast(hou.SopNode, node))
    try:
        # Objects do not cook in Manual mode, and changing the mode while the parameter pane is drawn would cook all.
        is_manual = hou.updateModeSetting() == hou.updateMode.Manual
        ignored_parms = [name for name in ("camera", "lights") if is_manual and list_picked_nodes(shot.node, name)]
        is_current, status_text = get_cache_status(shot, ignored_parms)
    except (BridgeError, OSError) as error:
        return str(error)
    if is_current and ignored_parms:
        status_text += f" (Manual update mode: {' and '.join(ignored_parms)} not compared)"
    failure = get_node_state(shot.node).failure
    return f"{status_text}. The last button failed: {failure.splitlines()[0]}" if failure else status_text


def prepare_save(shot: Shot) -> Call:
    """Validate the request, export the input, write the manifest, and return the call that writes the output."""
    request, state = shot.build_request(shot.frames), get_node_state(shot.node)
    if not request.has_objective:
        raise BridgeError("Pick a Style first.")
    if len(shot.frames) > 1 and not shot.output.width and shot.kind != "train":
        raise BridgeError("Geometry File: it names one file, but the range has several frames. Put $F4 in its name.")
    Manifest.read(shot.export_directory)  # Refuses a newer format version before anything is written.
    if shot.kind != "train":
        run_call(Call("check", [request.settings]), "Checking the parameters")
        options = {"frames": ",".join(map(str, shot.frames)), "overwrite": shot.overwrite}
        run_call(Call("check_output", [shot.output.text], options), "Checking the cache")
    statistics = InputStatistics() if shot.uses_simulation else export_input(shot)
    call = request.prepare_call(shot.export_directory, shot.output, statistics)
    manifest = Manifest(shot.frames, request.compute_signature(), statistics.summaries, _get_stale_mtimes(shot, call))
    manifest.write(shot.export_directory)
    state.digest_mismatch = state.summary_mismatch = None
    return replace(call, options=call.options | {"overwrite": True}) if shot.overwrite else call


def export_input(shot: Shot) -> InputStatistics:
    """Export each frame whose digest changed, so that finished outputs stay current."""
    source, statistics = shot.get_input_pattern(shot.export_directory), InputStatistics(shot.secondary_prefix)
    for path in shot.export_directory.glob(f"input.*{shot.suffix}"):
        _check_export_path(path)
    label = f"Exporting the input of {shot.node.name()}"
    with hou.InterruptableOperation(label, open_interrupt_dialog=True) as operation:
        for frame in iter_with_progress(shot.frames, operation):
            inputs, path = shot.cook_inputs(frame), source.get_path(frame)
            exported = shot.build_export_geometry(inputs)
            statistics.add_frame(frame, inputs)
            if _read_digest(path) != (digest := geometry.compute_digest(exported)):
                _get_digest_path(path).parent.mkdir(parents=True, exist_ok=True)
                _get_digest_path(path).write_text("")
                geometry.save_geometry(exported, path)
                _get_digest_path(path).write_text(digest)
    # The library treats every frame in the directory as part of the shot.
    expected_names = {source.get_path(frame).name for frame in shot.frames}
    for path in shot.export_directory.glob(f"input.*{shot.suffix}"):
        if path.name not in expected_names:
            path.unlink()
            _get_digest_path(path).unlink(missing_ok=True)
    return statistics


def check_cache(shot: Shot) -> None:
    """Compare each input frame's digest with the exported one, and have the worker check the output files."""
    state, manifest = get_node_state(shot.node), Manifest.read(shot.export_directory)
    source, statistics = shot.get_input_pattern(shot.export_directory), InputStatistics(shot.secondary_prefix)
    state.digest_mismatch = state.summary_mismatch = None
    if manifest is None or shot.uses_simulation:
        return
    if (request := shot.build_request(manifest.frames)).compute_signature() != manifest.signature:
        return
    label = f"Checking the input of {shot.node.name()}"
    with hou.InterruptableOperation(label, open_interrupt_dialog=True) as operation:
        for frame in iter_with_progress(manifest.frames, operation):
            statistics.add_frame(frame, inputs := shot.cook_inputs(frame))
            if geometry.compute_digest(shot.build_export_geometry(inputs)) != _read_digest(source.get_path(frame)):
                state.digest_mismatch = shot.output.text, frame
                return
    if (call := request.prepare_call(shot.export_directory, shot.output, statistics)).name == "stylize":
        replace(manifest, stale_mtimes=_get_stale_mtimes(shot, call)).write(shot.export_directory)


def mark_saved(export_directory: Path) -> None:
    if manifest := Manifest.read(export_directory):
        replace(manifest, stale_mtimes={}).write(export_directory)


def _get_stale_mtimes(shot: Shot, call: Call) -> dict[str, int | None]:
    """Only `stylize` keeps finished frames. Every other call replaces all of its output."""
    if call.name == "stylize":
        task = run_call(Call("status", call.arguments[::-1], call.options), "Checking the cache")
        frames = task.result["stale"]
    else:
        frames = shot.frames
    return {str(frame): get_mtime(shot.output.get_path(frame)) for frame in frames}


def _check_export_path(path: Path) -> None:
    """Refuse a foreign file. An exported frame always has a digest file, which is empty during its export."""
    if path.exists() and not _get_digest_path(path).exists():
        raise BridgeError(f"{path.as_posix()} exists and was not exported by this node. Move it, or rename the output.")


def _get_digest_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.digest")


def _read_digest(path: Path) -> str | None:
    digest_path = _get_digest_path(path)
    return digest_path.read_text() if path.exists() and digest_path.exists() else None
