"""A frame's edit, stored beside its output as one safetensors file."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from vfx_stylize.caches.formats import open_cache
from vfx_stylize.caches.tensor_file import read_arrays, read_metadata, write_arrays
from vfx_stylize.errors import CacheError, NewerFormatError
from vfx_stylize.fields.volume import BRICK_SHAPE, Volume
from vfx_stylize.outputs.ownership import OutputKind
from vfx_stylize.outputs.provenance import parse_provenance, read_provenance

if TYPE_CHECKING:
    import torch

    from vfx_stylize.methods.edit import Edit

FORMAT_VERSION = 2
"""Version 1 has the same arrays. Its edits were approved with one mass factor for the frame, which they keep."""
SUFFIX = ".edit"
PATCH_PREFIX = "paint_"
"""The name prefix of the arrays of a paint-over's density patch."""
SURFACE_OFFSET_NAMES = "surface_origins", "surface_mask", "surface_offsets", "surface_world_from_index"
"""The arrays of `FrameChanges.surface_offsets`, which only a surface's edit has."""
REMEDY = "Run the shot again with --save-edits"


def get_edit_path(output: Path) -> Path:
    return output.with_name(output.name + SUFFIX)


def write_edit(
    path: Path, edit: Edit | None, provenance: str, input_hash: str, surface_offsets: Volume | None = None
) -> None:
    """`edit` is None for a shot with nothing to solve, and the file then has no arrays."""
    arrays = _edit_to_arrays(edit) if edit else {}
    if edit and edit.patch:
        arrays |= {PATCH_PREFIX + name: array for name, array in _edit_to_arrays(edit.patch).items()}
    if offsets := surface_offsets:
        parts = offsets.origins, np.packbits(offsets.active), offsets.values[offsets.active], offsets.world_from_index
        arrays |= dict(zip(SURFACE_OFFSET_NAMES, parts, strict=True))
    metadata = {"format": str(FORMAT_VERSION), "record": provenance, "input": input_hash}
    write_arrays(path, arrays, metadata)


@dataclass(frozen=True)
class EditFile:
    path: Path
    provenance: dict[str, Any]
    input_hash: str
    version: int

    @classmethod
    def from_path(cls, path: Path) -> EditFile:
        if not path.is_file():
            raise CacheError(path, "there is no such edit", REMEDY)
        try:
            metadata = read_metadata(path)
            NewerFormatError.check(path, "this edit", int(metadata["format"]), FORMAT_VERSION)
            return cls(path, parse_provenance(metadata["record"], path), metadata["input"], int(metadata["format"]))
        except (KeyError, ValueError) as error:
            raise CacheError(path, "it is damaged, or is no edit", REMEDY) from error

    def check_provenance(self, expected: dict[str, Any] | None = None) -> None:
        """Raise `CacheError` unless the edit has the provenance of the frame beside it, and that which is `expected`.

        A later run without `save_edits` replaces the frame and leaves its edit.
        """
        frame_path = self.path.with_name(self.path.name.removesuffix(SUFFIX))
        is_stale = frame_path.is_file() and read_provenance(open_cache(frame_path)) != self.provenance
        if is_stale or expected not in (None, self.provenance):
            raise CacheError(self.path, "it is left from another run than the files beside it", REMEDY)

    def read_surface_offsets(self) -> Volume | None:
        """Return None if the surface did not move."""
        try:
            arrays, _ = read_arrays(self.path)
            if SURFACE_OFFSET_NAMES[0] not in arrays:
                return None
            origins, mask, offsets, world_from_index = (arrays[name] for name in SURFACE_OFFSET_NAMES)
            if not (np.isfinite(offsets).all() and np.isfinite(np.linalg.inv(world_from_index.reshape(4, 4))).all()):
                raise ValueError("surface_offsets or its transform contains NaN or infinity")
            active = np.unpackbits(mask).view(np.bool_).reshape(len(origins), *BRICK_SHAPE)
            values = np.zeros((*active.shape, 3), np.float32)
            values[active] = offsets
            return Volume(
                origins.astype(np.int32).reshape(len(active), 3), values, active, world_from_index.reshape(4, 4)
            )
        except (KeyError, ValueError, TypeError) as error:
            raise CacheError(self.path, f"it is damaged ({error})", REMEDY) from error

    def load_edit(self, device: torch.device) -> Edit | None:
        try:
            arrays, _ = read_arrays(self.path)
            if not arrays:
                return None
            names = [name for name in arrays if name.startswith(PATCH_PREFIX)]
            patch_arrays = {name.removeprefix(PATCH_PREFIX): arrays[name] for name in names}
            patch = _edit_from_arrays(patch_arrays, (2,), device) if patch_arrays else None
            return replace(_edit_from_arrays(arrays, (4, 8), device), patch=patch, is_mass_local=self.version > 1)
        except (KeyError, ValueError, TypeError) as error:
            raise CacheError(self.path, f"it is damaged ({error})", REMEDY) from error


EDIT_KIND = OutputKind("an edit from vfx-stylize", lambda path: bool(EditFile.from_path(path)))


def _edit_to_arrays(edit: Edit) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    if edit.outline is not None:
        arrays = {"values": edit.values.cpu().numpy(), "outline": edit.outline.cpu().numpy()}
    if (cells := edit.cells) is not None:
        arrays |= {"places": cells.brick_coordinates, "mask": np.packbits(cells.mask)}
        arrays["world_from_index"] = cells.world_from_voxel
    return arrays


def _edit_from_arrays(arrays: dict[str, Any], channel_counts: tuple[int, ...], device: torch.device) -> Edit:
    import torch

    from vfx_stylize.kernels.cells import Cells
    from vfx_stylize.methods.edit import Edit

    values, outline = (torch.from_numpy(arrays[name]).to(device, torch.float32) for name in ("values", "outline"))
    cells = None
    if "places" in arrays:
        brick_coordinates = arrays["places"].astype(np.int64).reshape(-1, 3)
        mask = np.unpackbits(arrays["mask"]).view(np.bool_).reshape(len(brick_coordinates), *BRICK_SHAPE)
        cells = Cells.from_bricks(brick_coordinates, mask, arrays["world_from_index"].reshape(4, 4), device)
    row_count = len(outline if cells is None else cells)
    if values.shape not in (shapes := [(row_count, count) for count in channel_counts]):
        raise ValueError(f"values has shape {tuple(values.shape)}; expected {' or '.join(map(str, shapes))}")
    if outline.shape != (row_count,):
        raise ValueError(f"outline has shape {tuple(outline.shape)}; expected ({row_count},)")
    if not values.isfinite().all():
        raise ValueError("values contains NaN or infinity")
    return Edit(values, cells, outline)
