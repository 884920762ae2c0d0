"""Conversion of a node's parameters to settings, as the generated assets.json specifies, and of its cameras."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import hou

from vfx_stylize_bridge.errors import BridgeError
from vfx_stylize_bridge.files import FramePattern

ASSET_TABLE: dict[str, Any] = json.loads(Path(__file__).with_name("assets.json").read_text("utf-8"))
_CAMERA_SCALARS = {"focal": "focal", "aperture": "aperture", "pixel_aspect": "aspect"}
_CAMERA_PAIRS = {"resolution": "res", "window_offset": "win", "window_size": "winsize"}
"""These are spare parameters, which a LOP Import Camera or a studio's camera may lack. Houdini's defaults then hold."""
_IDENTITY_TRANSFORM = [[0, 0, 0], [0, 0, 0], [1, 1, 1]]


def get_asset_kind(node: hou.Node) -> str | None:
    """Return "volume", "particles", "surface", "train" or "apply", or None if `node` is not one of the assets."""
    kind: str | None = ASSET_TABLE["kinds"].get(node.type().name())
    return kind


def get_parm(node: hou.OpNode, name: str) -> hou.Parm:
    parm = node.parm(name)
    if parm is None:
        raise BridgeError(f"{node.path()} has no parameter {name!r}.")
    return parm


def eval_parm_tuple(node: hou.OpNode, name: str, frame: float) -> list[Any]:
    parm_tuple = node.parmTuple(name)
    if parm_tuple is None:
        raise BridgeError(f"{node.path()} has no parameter {name!r}.")
    values: Any = parm_tuple.evalAtFrame(frame)
    return [round_significant(value) if isinstance(value, float) else value for value in values]


def round_significant(number: float) -> float:
    """Round to 7 significant digits, which survive a 32-bit parameter and a saved scene."""
    return float(f"{number:.7g}")


def read_frame_pattern(path: hou.Parm) -> FramePattern:
    try:
        return FramePattern.from_samples(path.evalAsStringAtFrame)
    except ValueError as error:
        raise BridgeError(f"{path.description()}: {error}.") from None


def read_settings(node: hou.OpNode, frames: Sequence[int], static_frame: int) -> dict[str, Any]:
    """Return the settings that differ from the defaults. Those that cannot be animated are read at `static_frame`."""
    settings: dict[str, Any] = {}
    for name, entry in ASSET_TABLE["settings"][get_asset_kind(node)].items():
        if entry["switched"] and not get_parm(node, f"use_{name}").evalAsIntAtFrame(static_frame):
            continue
        if entry["animated"] and len(keys := _sample_keys(get_parm(node, name), frames)) > 1:
            text = ",".join(f"{frame}:{value!r}" for frame, value in keys)
            settings.setdefault("animate", []).append(f"{name}={text}")
            continue
        value = _read_value(node, name, entry, frames[0] if entry["animated"] else static_frame)
        if entry["switched"] or value != entry["default"]:
            settings[name] = value
    if "scene" in settings:
        settings.pop("camera", None)
    if uses_network(settings):
        settings = {name: value for name, value in settings.items() if name not in ASSET_TABLE["not_for_networks"]}
    return settings


def list_masks(settings: Mapping[str, Any]) -> list[str]:
    """The setting is None, one string or a list."""
    masks = settings.get("mask") or []
    return [masks] if isinstance(masks, str) else masks


def uses_network(settings: dict[str, Any]) -> bool:
    return bool(settings.get("method", "network" if "model" in settings else None) == "network")


def list_ignored_animation(node: hou.OpNode, frames: Sequence[int]) -> list[str]:
    """Return the labels of parameters that vary over `frames` although their settings cannot be animated."""
    labels = []
    for name, entry in ASSET_TABLE["settings"][get_asset_kind(node)].items():
        if entry["animated"] or entry["form"] == "sequence":
            continue
        # Lists and transforms have many parameters, so three frames stand for all.
        parm = None if entry["form"] in ("list", "masks", "transform") else get_parm(node, entry.get("parm", name))
        samples = select_sample_frames(frames) if parm is None else frames if parm.isTimeDependent() else []
        if len({repr(_read_value(node, name, entry, frame)) for frame in samples}) > 1:
            labels.append(parm.description() if parm else entry["label"])
    return labels


def select_sample_frames(frames: Sequence[int]) -> list[int]:
    return [frames[0], frames[len(frames) // 2], frames[-1]]


def read_placement(node: hou.OpNode, frame: int) -> hou.Matrix4:
    """Return the matrix of the Transform parameters."""
    names = ("translate", "rotate", "scale")
    return hou.hmath.buildTransform({name: eval_parm_tuple(node, f"transform_{name}", frame) for name in names})


def _read_value(node: hou.OpNode, name: str, entry: dict[str, Any], frame: int) -> Any:
    if (form := entry["form"]) == "transform":
        vectors = [eval_parm_tuple(node, part, frame) for part in entry["parts"]]
        return None if vectors == _IDENTITY_TRANSFORM else ":".join(",".join(map(str, item)) for item in vectors)
    parm = get_parm(node, entry.get("parm", name))
    if form == "masks":
        numbers = range(1, get_parm(node, "masks").evalAsIntAtFrame(frame) + 1)
        mask_parms = [parm, *(get_parm(node, f"masks_item{number}") for number in numbers)]
        masks = [text for item in mask_parms if (text := _read_text(item, frame))]
        return masks if len(masks) > 1 else next(iter(masks), None)
    if form == "list":
        numbers = range(1, parm.evalAsIntAtFrame(frame) + 1)
        items = [[_read_item_part(node, f"{part}{number}", frame) for part in entry["parts"]] for number in numbers]
        return [entry["between"].join(parts) for parts in items if all(parts)]
    if form == "float":
        return round_significant(parm.evalAsFloatAtFrame(frame))
    if form in ("int", "bool"):
        return {"int": int, "bool": bool}[form](parm.evalAsIntAtFrame(frame))
    text = read_frame_pattern(parm).text if form == "sequence" else _read_text(parm, frame)
    return entry["default"] if not text or (form == "choice" and text == "auto") else text


def _read_text(parm: hou.Parm, frame: int) -> str:
    """A reference to files of grids, such as mask.$F4.vdb:heat, keeps its frame token."""
    text = parm.evalAsStringAtFrame(frame).strip()
    is_cache_file = re.fullmatch(ASSET_TABLE["cache_file_pattern"], text, re.IGNORECASE)
    return read_frame_pattern(parm).text.strip() if is_cache_file else text


def _read_item_part(node: hou.OpNode, name: str, frame: int) -> str:
    values = eval_parm_tuple(node, name, frame)
    return _read_text(get_parm(node, name), frame) if isinstance(values[0], str) else ",".join(map(str, values))


def _sample_keys(parm: hou.Parm, frames: Sequence[int]) -> list[tuple[int, float]]:
    """Sample `parm` at `frames`, omitting the samples that linear interpolation reproduces."""
    sample_frames = frames if parm.isTimeDependent() else frames[:1]
    samples = [(frame, round_significant(parm.evalAsFloatAtFrame(frame))) for frame in sample_frames]
    if len({value for _, value in samples}) == 1:
        return samples[:1]
    keys, skipped = [samples[0]], [samples[1]]
    for frame, value in samples[2:]:
        (start, first), end = keys[-1], skipped[-1]
        slope = (value - first) / (frame - start)
        if not all(math.isclose(first + slope * (f - start), v, rel_tol=1e-6, abs_tol=1e-9) for f, v in skipped):
            keys, skipped = [*keys, end], []
        skipped.append((frame, value))
    return [*keys, samples[-1]]


def list_picked_nodes(node: hou.OpNode, name: str) -> Sequence[hou.Node]:
    """Return the nodes that the parameter "camera" or "lights" names. A USD Scene replaces both."""
    parm = node.parm(name)
    if parm is None or not parm.evalAsString().strip() or _eval_optional_string(node, "scene", ""):
        return []
    if not (nodes := parm.evalAsNodes()):
        raise BridgeError(f"{parm.description()}: there is no node {parm.evalAsString()}. Pick an object.")
    return nodes


def read_local_transform(item: hou.ObjNode, container: hou.Node, frame: int) -> list[float]:
    """Return the 16 numbers of `item`'s matrix in the space of `container`, with the translation last."""
    time = hou.frameToTime(frame)
    matrix = item.worldTransformAtTime(time)
    if isinstance(container, hou.ObjNode):
        matrix = matrix * container.worldTransformAtTime(time).inverted()
    return [round(number, 9) + 0.0 for number in matrix.asTuple()]


def read_cameras(node: hou.OpNode, frames: Sequence[int]) -> dict[str, Any] | None:
    """Return the content of a camera file, in the space of `node`'s object, or None if no camera is picked."""
    cameras = [_read_camera(camera, node.creator(), frames) for camera in list_picked_nodes(node, "camera")]
    return {"version": 1, "cameras": cameras} if cameras else None


def _eval_optional_string(node: hou.OpNode, name: str, default: str) -> str:
    return parm.evalAsString().strip() if (parm := node.parm(name)) else default


def _read_camera(camera: hou.Node, container: hou.Node, frames: Sequence[int]) -> dict[str, Any]:
    if not isinstance(camera, hou.ObjNode) or not camera.parm("aperture"):
        raise BridgeError(f"Camera: {camera.path()} is not a camera object. Use LOP Import Camera for a LOP camera.")
    projection = _eval_optional_string(camera, "projection", "perspective")
    if projection not in ("perspective", "ortho"):
        raise BridgeError(f"Camera: {camera.path()} has a {projection} projection. Use a perspective or ortho one.")
    if _eval_optional_string(camera, "focalunits", "mm") != "mm":
        raise BridgeError(f"Camera: the Focal Units of {camera.path()} are not millimeters. Set them to mm.")
    keys = []
    for frame in frames:
        transform = read_local_transform(camera, container, frame)
        key: dict[str, Any] = {"frame": frame, "transform": transform}
        for field, name in (_CAMERA_SCALARS | _CAMERA_PAIRS).items():
            if camera.parmTuple(name) is not None:
                values = eval_parm_tuple(camera, name, frame)
                key[field] = values if field in _CAMERA_PAIRS else values[0]
        if projection == "ortho":
            # The library removes the transform's scale, so `ortho_width` must include it.
            width = get_parm(camera, "orthowidth").evalAsFloatAtFrame(frame)
            key["ortho_width"] = round_significant(width * math.hypot(*transform[:3]))
        keys.append(key)
    is_static = all({**key, "frame": 0} == {**keys[0], "frame": 0} for key in keys)
    return {"name": camera.path(), "projection": projection, "keys": keys[:1] if is_static else keys}
