"""Parameter menus that list the contents of a node's inputs."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import hou

from vfx_stylize_bridge import geometry
from vfx_stylize_bridge.errors import BridgeError
from vfx_stylize_bridge.input_statistics import MESH_NAME
from vfx_stylize_bridge.shot import Shot


def menu(kwargs: dict[str, Any], kind: str) -> list[str]:
    """Return alternating tokens and labels. `kind` is grids, velocities, groups, colliders or masks."""
    names: Iterable[str] = ["estimate"] * (kind == "velocities")
    with suppress(BridgeError):
        names = [*_list_names(Shot(kwargs["node"]), kind), *names]
    return [text for name in dict.fromkeys(names) if name for text in (name, name)]


def _list_names(shot: Shot, kind: str) -> list[str]:
    first_geometry, *second_geometries = shot.cook_inputs(None)
    grids = geometry.get_prim_names(first_geometry, geometry.list_volumes(first_geometry))
    pairs = zip(shot.second_inputs, second_geometries, strict=True)
    secondary_names = [name for prefix, item in pairs for name in geometry.get_secondary_names(item, prefix)]
    particles = shot.source_shot.kind == "particles" or not grids
    groups = [group.name() for group in first_geometry.pointGroups()] if particles else []
    attributes = [item for item in first_geometry.pointAttribs() if item.name() != "P"] if particles else []
    if kind == "velocities" and particles:
        return [item.name() for item in attributes if item.size() == 3 and item.dataType() == hou.attribData.Float]
    if kind == "velocities":
        return [name[:-2] if name.endswith((".x", ".y", ".z")) else name for name in grids]
    if kind == "grids" and shot.kind == "surface":
        has_polygons = first_geometry.countPrimType(hou.primType.Polygon) > 0
        return [*geometry.list_level_set_names(first_geometry), *[MESH_NAME] * has_polygons]
    masks = [*secondary_names, *groups, *(attribute.name() for attribute in attributes), *grids, "P.x", "P.y", "P.z"]
    return {"grids": grids, "groups": groups, "colliders": [*secondary_names, *grids], "masks": masks}[kind]
