"""Export of geometry for the worker, and import of its results.

A .vdb holds only the volumes, and the rest is taken from the node's input on import. A .bgeo.sc holds everything.
"""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import hou

from vfx_stylize_bridge.errors import BridgeError
from vfx_stylize_bridge.files import atomic_path

SECONDARY_PREFIX = "input2"
"""The name prefix of volumes from a second input. They are exported with the first input and deleted on import."""
_TO_VDB = 1
_DISPLAY_INTRINSICS = ("volumevisualmode", "volumevisualdensity", "volumevisualiso")
_VDB_HEADER = re.compile(rb" BDV\0\0\0\0.{13}[-0-9a-fA-F]{36}", re.DOTALL)
"""A VDB archive's header, which ends in a random UUID."""


def list_volumes(geometry: hou.Geometry) -> list[hou.Prim]:
    """Return the native and VDB volumes in primitive order, excluding heightfield layers."""
    prims = geometry.primsOfType(hou.primType.Volume)
    native = [prim for prim in prims if 1 not in cast(hou.Volume, prim).resolution()]
    return sorted([*native, *geometry.primsOfType(hou.primType.VDB)], key=lambda prim: prim.number())


def get_prim_names(geometry: hou.Geometry, prims: Sequence[hou.Prim]) -> list[str]:
    name_attribute = geometry.findPrimAttrib("name")
    return [prim.stringAttribValue("name") if name_attribute else "" for prim in prims]


def list_level_set_names(geometry: hou.Geometry) -> list[str]:
    return get_prim_names(geometry, [prim for prim in list_volumes(geometry) if cast(hou.VDB, prim).isSDF()])


def get_secondary_names(geometry: hou.Geometry, prefix: str) -> list[str]:
    """Return the exported names of a second input's volumes: `prefix` for the first, `prefix`_NAME for others."""
    names = get_prim_names(geometry, list_volumes(geometry))
    return [prefix if name == names[0] else f"{prefix}_{name}" for name in names]


def convert_to_vdbs(geometry: hou.Geometry) -> hou.Geometry:
    """Convert native volumes, which a .vdb would drop. As VDBs, their density can also move outside their boxes."""
    native = [str(prim.number()) for prim in list_volumes(geometry) if prim.type() == hou.primType.Volume]
    if not native:
        return geometry
    verb, converted = cast(hou.SopVerb, hou.sopNodeTypeCategory().nodeVerb("convertvdb")), hou.Geometry()
    verb.setParms({"conversion": _TO_VDB, "group": " ".join(native)})
    verb.execute(converted, [geometry])
    if converted.countPrimType(hou.primType.VDB) < len(native) + geometry.countPrimType(hou.primType.VDB):
        raise BridgeError("Houdini did not convert every native volume. Put a Convert VDB node above this one.")
    return converted


def extract_volumes(geometry: hou.Geometry) -> hou.Geometry:
    volume_geometry = hou.Geometry()
    if volumes := list_volumes(geometry):
        volume_geometry.merge(geometry, prims=hou.Selection(volumes))
    return volume_geometry


def merge_secondary(geometry: hou.Geometry, second_input: hou.Geometry, prefix: str) -> hou.Geometry:
    secondary = extract_volumes(second_input)
    if not list_volumes(secondary):
        if second_input.intrinsicValue("pointcount"):
            raise BridgeError(
                "The second input holds no volume. Make one with VDB from Polygons or VDB from Particles."
            )
        return geometry
    names = get_secondary_names(secondary, prefix)
    # A merge would add their attributes to the first input's points.
    element_attributes = *secondary.pointAttribs(), *secondary.primAttribs(), *secondary.vertexAttribs()
    for attribute in (*element_attributes, *secondary.globalAttribs()):
        if attribute.name() != "P":
            attribute.destroy()
    secondary.addAttrib(hou.attribType.Prim, "name", "")
    secondary.setPrimStringAttribValues("name", names)
    merged = hou.Geometry()
    merged.merge(geometry)
    merged.merge(convert_to_vdbs(secondary))
    return merged


def save_geometry(geometry: hou.Geometry, path: Path) -> None:
    with atomic_path(path) as partial:
        geometry.saveToFile(partial.as_posix())


def load_geometry(target: hou.Geometry, path: Path, original: hou.Geometry | None) -> None:
    """Load `path` into `target`, which starts as a copy of `original`, the node's first input."""
    loaded = hou.Geometry()
    loaded.loadFromFile(path.as_posix())
    volumes = list_volumes(loaded)
    names = get_prim_names(loaded, volumes)
    if secondary := [prim for prim, name in zip(volumes, names, strict=True) if name.startswith(SECONDARY_PREFIX)]:
        loaded.deletePrims(secondary)
    if original is None or path.suffix.lower() != ".vdb":
        target.clear()
        target.merge(loaded)
        return
    original_prims, loaded_prims, target_prims = map(_index_volumes, (original, loaded, target))
    target.deletePrims([prim for key, prim in target_prims.items() if key in loaded_prims])
    target.merge(loaded)
    volumes = list_volumes(target)
    for key, new in zip(loaded_prims, volumes[len(volumes) - len(loaded_prims) :], strict=True):
        if key in original_prims:
            _copy_prim_metadata(new, target, original_prims[key], original)


def compute_digest(geometry: hou.Geometry) -> str:
    """Hash the whole content, excluding the date and the UUIDs, which differ between saves of the same geometry."""
    data = geometry.data()
    return hashlib.sha256(_VDB_HEADER.sub(b"", data[max(data.find(b"topology"), 0) :])).hexdigest()


def summarize_inputs(inputs: Sequence[hou.Geometry]) -> str:
    """Return the point counts, bounds and mean voxel values: a fingerprint that is cheap enough for every cook."""
    values = []
    for geometry in inputs:
        means = [cast(hou.VDB, prim).volumeAverage() for prim in list_volumes(geometry)]
        bounds = cast(Sequence[float], geometry.intrinsicValue("bounds"))
        values += [str(geometry.intrinsicValue("pointcount")), *(f"{number:.5g}" for number in (*bounds, *means))]
    return " ".join(values)


def _index_volumes(geometry: hou.Geometry) -> dict[tuple[str, int], hou.Prim]:
    """Return the volumes by (name, index among the volumes of that name)."""
    volumes = list_volumes(geometry)
    names = get_prim_names(geometry, volumes)
    return {(name, names[:index].count(name)): volumes[index] for index, name in enumerate(names)}


def _copy_prim_metadata(new: hou.Prim, target: hou.Geometry, old: hou.Prim, original: hou.Geometry) -> None:
    """Copy what a .vdb does not store: groups, display intrinsics, point attributes and some primitive attributes."""
    new_point, old_point = (next(iter(prim.vertices())).point() for prim in (new, old))
    owners: list[tuple[Any, ...]] = [
        (new, old, original.primAttribs(), original.primGroups(), target.findPrimGroup),
        (new_point, old_point, original.pointAttribs(), original.pointGroups(), target.findPointGroup),
    ]
    for destination, element, attributes, groups, find_group in owners:
        for name in {attribute.name() for attribute in attributes} - {"P"}:
            destination.setAttribValue(name, element.attribValue(name))
        for group in groups:
            if group.contains(element):
                find_group(group.name()).add(destination)
    for name in _DISPLAY_INTRINSICS:
        with suppress(hou.OperationFailed):  # They were read-only on VDBs in older versions.
            new.setIntrinsicValue(name, old.intrinsicValue(name))
