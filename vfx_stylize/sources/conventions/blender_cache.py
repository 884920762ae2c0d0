"""The directory of a Blender fluid cache: `data/` and `noise/` hold a frame's grids, and `config/` its domain.
A liquid's surface is in `mesh/`.

A VDB in it starts at the domain's corner. With Adaptive Domain, that corner moves, and the stored voxel size is wrong.
The configuration's layout is that of `MANTA::writeConfiguration` in Blender's `intern/mantaflow/intern/MANTA_main.cpp`.
"""

import gzip
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from vfx_stylize.caches.bobj import get_speed_vector_path
from vfx_stylize.caches.cache import Matrix
from vfx_stylize.errors import CacheError

_FILE_NAME_PATTERN = re.compile(r"fluid_(?P<kind>data|noise|mesh)_(?P<frame>-?[0-9]+)\.(vdb|bobj\.gz)")
_SIBLING_KINDS = {"data": "noise", "noise": "data"}
_CONFIG_DTYPE = np.dtype(
    [
        ("active_fields", "<i4"),
        ("res", "<i4", 3),
        ("dx", "<f4"),
        ("dt", "<f4"),
        ("p0", "<f4", 3),
        ("p1", "<f4", 3),
        ("dp0", "<f4", 3),
        ("shift", "<i4", 3),
        ("obj_shift_f", "<f4", 3),
        ("obmat", "<f4", (4, 4)),
        ("base_res", "<i4", 3),
        ("res_min", "<i4", 3),
        ("res_max", "<i4", 3),
        ("active_color", "<f4", 3),
        ("time_total", "<f4"),
    ]
)
"""With Blender's own member names. A version tag follows."""


def get_config_path(path: Path) -> Path | None:
    """Return the configuration's path for a file with Blender's directory and name, whether or not either exists."""
    match = _FILE_NAME_PATTERN.fullmatch(path.name)
    directory = path.absolute().parent
    if not match or directory.name != match["kind"]:
        return None
    return directory.parent / "config" / f"config_{match['frame']}.uni"


def get_sibling_path(path: Path) -> Path | None:
    """Return the same frame's path in `noise/` for one in `data/`, and the reverse."""
    kind = path.absolute().parent.name
    if not (config_path := get_config_path(path)) or kind not in _SIBLING_KINDS:
        return None
    return config_path.parents[1] / _SIBLING_KINDS[kind] / path.name.replace(kind, _SIBLING_KINDS[kind])


def list_related_paths(path: Path) -> list[Path]:
    """Return the existing files that belong to the same frame as `path`."""
    paths = get_config_path(path), get_sibling_path(path), get_speed_vector_path(path)
    return [each for each in paths if each and each.is_file()]


@dataclass(frozen=True, eq=False)
class DomainConfig:
    """A frame's domain. Cache space is that of the VDBs of the same simulation without Adaptive Domain."""

    path: Path
    resolution: NDArray[np.int64]
    """(3,) base cells in this frame's files."""
    cell_size: float
    """Of a base cell in cache space."""
    cache_from_file: Matrix
    world_from_cache: Matrix
    solver_time: float
    """A velocity of 1 covers one base cell per unit of it."""

    @classmethod
    def read(cls, path: Path) -> Self:
        remedy = "Copy Blender's whole cache directory again, or give --transform none"
        try:
            with gzip.open(path) as file:
                config = np.frombuffer(file.read(_CONFIG_DTYPE.itemsize), _CONFIG_DTYPE, 1)[0]
        except FileNotFoundError as error:
            raise CacheError(path, "this frame's domain configuration is missing", remedy) from error
        except (OSError, EOFError, ValueError, zlib.error) as error:
            raise CacheError(path, f"it is not a Blender domain configuration ({error})", remedy) from error
        resolution, base_resolution = config["res"].astype(np.int64), config["base_res"].astype(np.int64)
        low, high, rest_low = (config[name].astype(np.float64) for name in ("p0", "p1", "dp0"))
        world_from_object = config["obmat"].astype(np.float64).T
        is_finite = np.isfinite([*low, *high, *rest_low, *world_from_object.flat, config["time_total"]]).all()
        if not (is_finite and min(*resolution, *base_resolution, *high - low) > 0 and np.linalg.det(world_from_object)):
            raise CacheError(path, "its domain is flat or not finite", remedy)
        object_cell = (high - low) / base_resolution
        world_size = (high - low) * np.linalg.norm(world_from_object[:3, :3], axis=0)
        cell_size = float(world_size.max() / base_resolution.max())
        # Mantaflow's voxel size fits the longest side of the current resolution to that of the whole domain.
        offset = cell_size * (config["res_min"] + (low - rest_low) / object_cell)
        cache_from_file = make_affine_matrix(resolution.max() / base_resolution.max(), offset)
        object_from_cache = make_affine_matrix(object_cell / cell_size, rest_low + object_cell / 2)
        world_from_cache = world_from_object @ object_from_cache
        return cls(path, resolution, cell_size, cache_from_file, world_from_cache, float(config["time_total"]))

    @property
    def corner_from_mesh(self) -> Matrix:
        """A mesh is centred on the origin, and the domain's longest side is 1. Cache space is in the scene's units."""
        return make_affine_matrix(self.cell_size * self.resolution.max(), self.cell_size * self.resolution / 2)

    def compute_noise_shift(self, voxel_size: float) -> Matrix:
        """Return the translation in a file's space that aligns the corner of a finer grid with the base grid's."""
        return make_affine_matrix(1.0, (voxel_size - self.cell_size / self.cache_from_file[0, 0]) / 2)


def make_affine_matrix(scale: float | NDArray[np.float64], translation: float | NDArray[np.float64]) -> Matrix:
    matrix = np.diag([*np.broadcast_to(scale, 3), 1.0])
    matrix[:3, 3] = translation
    return matrix
