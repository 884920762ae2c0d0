"""What a node's inputs hold over the exported frames, and the settings that follow from it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import hou

from vfx_stylize_bridge import geometry
from vfx_stylize_bridge.errors import BridgeError
from vfx_stylize_bridge.parms import ASSET_TABLE, list_masks

MESH_NAME = "mesh"


@dataclass
class InputStatistics:
    """A volume counts if any frame has it."""

    secondary_prefix: str | None = None
    """The name prefix of the node's own second input, which is the last of a frame's inputs, if it is connected."""
    summaries: dict[str, str] = field(default_factory=dict)
    """`geometry.summarize_inputs` by frame."""
    centres: list[list[float]] = field(default_factory=list)
    """Of the first input's bounds, in each frame that is not empty."""
    level_set_names: set[str] = field(default_factory=set)
    has_polygons: bool = False
    secondary_is_sdf: dict[str, bool] = field(default_factory=dict)
    """By the exported name of each scalar volume of the second input."""

    def add_frame(self, frame: int, inputs: Sequence[hou.Geometry]) -> None:
        first = inputs[0]
        self.summaries[str(frame)] = geometry.summarize_inputs(inputs)
        if first.intrinsicValue("pointcount"):
            bounds = cast(Sequence[float], first.intrinsicValue("bounds"))
            self.centres.append([(low + high) / 2 for low, high in zip(bounds[::2], bounds[1::2], strict=True)])
        self.level_set_names.update(geometry.list_level_set_names(first))
        self.has_polygons |= first.countPrimType(hou.primType.Polygon) > 0
        if self.secondary_prefix:
            volumes = geometry.list_volumes(inputs[-1])
            exported_names = geometry.get_secondary_names(inputs[-1], self.secondary_prefix)
            names = geometry.get_prim_names(inputs[-1], volumes)
            for prim, name, exported_name in zip(volumes, names, exported_names, strict=True):
                is_vector = isinstance(prim, hou.VDB) and prim.dataType() == hou.vdbData.Vector3
                if not is_vector and not name.endswith((".x", ".y", ".z")):
                    self.secondary_is_sdf[exported_name] = cast(hou.VDB, prim).isSDF()

    def compute_centre(self) -> list[float]:
        """Return the mean of `centres`, or the origin if there are none."""
        return [sum(centre[axis] for centre in self.centres) / max(len(self.centres), 1) for axis in range(3)]

    def select_surface(self) -> str:
        """Return the `grid` setting of Stylize Surface. Other volumes or points would make the library pick those."""
        names = sorted(name for name in self.level_set_names if name.lower() not in ASSET_TABLE["collider_names"])
        names = [name for word in ASSET_TABLE["surface_names"] for name in names if name.lower() == word][:1] or names
        if len(names) > 1:
            raise BridgeError(f"The input holds the level sets {', '.join(names)}. Pick one with Grid.")
        if not (names or self.has_polygons):
            raise BridgeError("The input holds no level set and no polygons. Unpack or convert it first.")
        return names[0] if names else MESH_NAME

    def assign_secondary_volumes(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return `mask` and `collider` with the second input's volumes that `settings` do not name already."""
        masks = list_masks(settings)
        references = [*masks, *settings.get("style_for", []), settings.get("collider") or ""]
        used_names = {re.split("[:=]", text.removeprefix("@"))[0] for text in references}
        unused = {name: is_sdf for name, is_sdf in self.secondary_is_sdf.items() if name not in used_names}
        assigned: dict[str, Any] = {}
        if new_masks := [name for name, is_sdf in unused.items() if not is_sdf]:
            assigned["mask"] = [*masks, *new_masks]
        if not settings.get("collider") and (colliders := [name for name, is_sdf in unused.items() if is_sdf]):
            if len(colliders) > 1:
                remedy = "Unite them with VDB Combine, or pick one with Collider."
                raise BridgeError(f"The second input holds the SDFs {', '.join(colliders)}. {remedy}")
            assigned["collider"] = colliders[0]
        return assigned
