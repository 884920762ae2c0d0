"""Houdini's two volume primitives.

A native Volume is a box of voxels centred on a point, stored in tiles of up to 16x16x16 with x fastest. A VDB primitive
is an OpenVDB stream of one grid, split into tiles of bytes.
"""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vfx_stylize.caches.cache import (
    GridClass,
    GridInfo,
    compute_exact_box,
    compute_spatial_info,
    get_box_shape,
    is_same_lattice,
)
from vfx_stylize.caches.dense import crop_and_reindex
from vfx_stylize.caches.guards import LimitError, check_decompressed_size
from vfx_stylize.caches.houdini.document import Primitive
from vfx_stylize.caches.houdini.json_codec import Record, parse_record
from vfx_stylize.caches.vdb import VdbCache, encode_vdb
from vfx_stylize.fields.volume import BRICK_SHAPE, BRICK_SIZE, Volume

type Resolution = tuple[int, int, int]

TILE_SIZE = 16
_COMPRESSION_TYPES = ["raw", "rawfull", "constant", "fpreal16", "FP32Range"]
_SUPPORTED_COMPRESSION_TYPES = {"raw", "rawfull", "constant"}
_BRICK_OFFSETS = np.indices((2, 2, 2)).reshape(3, -1).T * BRICK_SIZE

MAX_TILES = 2**22
"""The tile count of a cube with 2,580 voxels per side."""

VDB_TILE_BYTES = 4096


def get_tiles_read_only_reason(payload: Any, resolution: Resolution) -> str | None:
    """Return why the voxels in `payload` cannot be edited, or None if they can."""
    encoding, content = payload
    if encoding == "constantarray":
        return None if isinstance(content, int | float) else "it holds vectors"
    if encoding != "tiledarray":
        return f'its voxels are stored as "{encoding}"'
    compression_types, tiles = parse_record(content)["compressiontypes"], _parse_tiles(payload, resolution)
    if unknown := {compression_types[tile["compression"]] for tile in tiles} - _SUPPORTED_COMPRESSION_TYPES:
        return f"its tiles are coded as {' and '.join(sorted(unknown))}; write it without volume compression"
    for tile, extent in zip(tiles, _compute_tile_layout(resolution)[1].prod(axis=1).tolist(), strict=True):
        data = tile["data"]
        if isinstance(data, np.ndarray) and data.dtype in (np.int32, np.int64):
            return "it holds integers"
        if not isinstance(data, int | float) and (len(data) != extent or isinstance(data[0], list)):
            return "its tiles do not hold one number for each voxel"
    return None


def decode_voxel_tiles(
    payload: Any, resolution: Resolution, world_from_index: NDArray[np.float64], background: float, file_bytes: int
) -> Volume:
    origins, extents = _compute_tile_layout(resolution)
    if payload[0] == "constantarray":
        data = [payload[1]] * len(origins)
    else:
        data = [tile["data"] for tile in _parse_tiles(payload, resolution)]
    stored = [n for n, item in enumerate(data) if not isinstance(item, int | float) or np.float32(item) != background]
    check_decompressed_size(4 * TILE_SIZE**3 * len(stored), file_bytes)
    tiles = np.full((len(stored), TILE_SIZE, TILE_SIZE, TILE_SIZE), background, np.float32)
    for tile, index, (x, y, z) in zip(tiles, stored, extents[stored].tolist(), strict=True):
        values = np.asarray(data[index], np.float32)
        tile[:z, :y, :x] = values.reshape(z, y, x) if values.ndim else values
    bricks = _view_as_bricks(tiles)
    active = bricks != np.float32(background)
    is_occupied = active.any(axis=(4, 5, 6))
    brick_origins = (origins[stored][:, None] + _BRICK_OFFSETS)[is_occupied.reshape(-1, 8)]
    return Volume(
        brick_origins.astype(np.int32), bricks[is_occupied], active[is_occupied], world_from_index, background
    )


def encode_voxel_tiles(volume: Volume, resolution: Resolution) -> list[Any]:
    """Return the payload for the voxels of `volume` inside `resolution`."""
    inside = ((volume.origins >= 0) & (volume.origins < resolution)).all(axis=1)
    tile_coordinates, octants = np.divmod(volume.origins[inside] // BRICK_SIZE, 2)
    counts = _count_tiles_per_axis(resolution)
    stored, slots = np.unique(np.ravel_multi_index(tuple(tile_coordinates.T), counts, order="F"), return_inverse=True)
    background = float(np.asarray(volume.background).item())
    tiles = np.full((len(stored), TILE_SIZE, TILE_SIZE, TILE_SIZE), background, np.float32)
    _view_as_bricks(tiles)[(slots, *octants.T)] = volume.values[inside].reshape(-1, *BRICK_SHAPE)
    entries = [_make_tile_entry("constant", background)] * math.prod(counts)
    extents = _compute_tile_layout(resolution)[1]
    for tile, index, (x, y, z) in zip(tiles, stored.tolist(), extents[stored].tolist(), strict=True):
        values = tile[:z, :y, :x].reshape(-1)
        is_constant = (values == values[0]).all()
        entries[index] = (
            _make_tile_entry("constant", float(values[0])) if is_constant else _make_tile_entry("raw", values)
        )
    return ["tiledarray", ["version", 1, "compressiontypes", _COMPRESSION_TYPES, "tiles", entries]]


def count_tiles(resolution: Resolution) -> int:
    return math.prod(_count_tiles_per_axis(resolution))


def _make_tile_entry(compression_type: str, data: float | NDArray[np.float32]) -> list[Any]:
    return ["compression", _COMPRESSION_TYPES.index(compression_type), "data", data]


def _count_tiles_per_axis(resolution: Resolution) -> list[int]:
    return [-(-side // TILE_SIZE) for side in resolution]


def _parse_tiles(payload: Any, resolution: Resolution) -> list[Record]:
    tiles = parse_record(payload[1])["tiles"]
    if len(tiles) != count_tiles(resolution):
        raise ValueError(f"a volume of {resolution} voxels has {len(tiles)} tiles; expected {count_tiles(resolution)}")
    return [parse_record(tile) for tile in tiles]


def _compute_tile_layout(resolution: Resolution) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Return the (T, 3) minimum voxel index and the (T, 3) size of each tile, in file order."""
    origins = np.indices(_count_tiles_per_axis(resolution)[::-1], np.int32).reshape(3, -1)[::-1].T * np.int32(TILE_SIZE)
    return origins, np.minimum(np.array(resolution, np.int32) - origins, TILE_SIZE)


def _view_as_bricks(tiles: NDArray[np.float32]) -> NDArray[np.float32]:
    """A (T, 2, 2, 2, 8, 8, 8) view, indexed [x, y, z], of (T, 16, 16, 16) tiles indexed [z, y, x]."""
    return tiles.reshape(-1, 2, BRICK_SIZE, 2, BRICK_SIZE, 2, BRICK_SIZE).transpose(0, 5, 3, 1, 6, 4, 2)


def get_display_mode(fields: Record) -> str:
    return str(parse_record(fields.get("visualization", {})).get("mode", "smoke"))


def _check_tile_count(resolution: Resolution) -> None:
    if count_tiles(resolution) > MAX_TILES:
        sides = " x ".join(map(str, resolution))
        raise LimitError(f"has a volume of {sides} voxels, past the limit of {MAX_TILES:,} tiles")


class NativeVolume:
    def __init__(
        self,
        primitive: Primitive,
        name: str,
        centre: NDArray[Any],
        payload: Any,
        *,
        has_heightfield: bool,
        file_bytes: int,
    ) -> None:
        """`has_heightfield` applies to the file: its other layers are indistinguishable from any flat volume."""
        self.primitive, self._payload, self._file_bytes = primitive, payload, file_bytes
        x, y, z = map(int, primitive.fields["res"])
        self._resolution = (x, y, z)
        if min(x, y, z) < 1:
            raise ValueError(f"a volume has the empty resolution {self._resolution}")
        _check_tile_count(self._resolution)
        self._border = parse_record(primitive.fields.get("border", {}))
        self._world_from_index = self._compute_world_from_index(centre)
        self._box = box = (0, 0, 0), (x - 1, y - 1, z - 1)
        read_only_reason = self._get_read_only_reason(has_heightfield)
        self.info = GridInfo(
            name=name,
            value_type="float",
            components=1,
            grid_class="unknown" if read_only_reason else self._infer_grid_class(name),
            refusal=read_only_reason,
            voxel_count=math.prod(self._resolution),
            domain=box,
            **compute_spatial_info(self._world_from_index, box),
        )

    def read_volume(self) -> Volume:
        background = float(np.float32(self._border.get("value", 0) if self._border.get("type") == "constant" else 0))
        return decode_voxel_tiles(self._payload, self._resolution, self._world_from_index, background, self._file_bytes)

    def encode_volume(self, volume: Volume) -> tuple[Record, list[Any]]:
        """Return the primitive fields and the payload for `volume`, which must fill the same box at any resolution."""
        if is_same_lattice(self._world_from_index, volume.world_from_index):
            return self.primitive.fields, encode_voxel_tiles(volume, self._resolution)
        box = compute_exact_box(self._box, self._world_from_index, volume.world_from_index)
        resolution = get_box_shape(box)
        _check_tile_count(resolution)
        payload = encode_voxel_tiles(crop_and_reindex(volume, box), resolution)
        return {**self.primitive.fields, "res": list(resolution)}, payload

    def _compute_world_from_index(self, centre: NDArray[Any]) -> NDArray[np.float64]:
        """The box spans -1 to 1 in its own space, so voxel i has its centre at (2i + 1) / resolution - 1."""
        half_axes = np.array(self.primitive.fields["transform"], np.float64).reshape(3, 3).T
        steps = 2 / np.array(self._resolution)
        world_from_index = np.eye(4)
        world_from_index[:3, :3] = half_axes * steps
        world_from_index[:3, 3] = centre + half_axes @ (steps / 2 - 1)
        return world_from_index

    def _get_read_only_reason(self, has_heightfield: bool) -> str | None:
        fields = self.primitive.fields
        if has_heightfield and 1 in self._resolution:
            return "it is a heightfield layer"
        if (fields.get("taperx", 1), fields.get("tapery", 1)) != (1, 1):
            return "its box is tapered, as a camera frustum is"
        if np.linalg.det(self._world_from_index) == 0:
            return "its box has no volume"
        return get_tiles_read_only_reason(self._payload, self._resolution)

    def _infer_grid_class(self, name: str) -> GridClass:
        mode = get_display_mode(self.primitive.fields)
        # Native volumes record no class. Solvers hide a liquid's "surface", so its display mode is no evidence.
        if mode == "iso" or self._border.get("type") in ("sdf", "extrap") or name == "surface":
            return "level set"
        return "fog" if mode == "smoke" else "unknown"


class VdbPrimitive:
    def __init__(self, primitive: Primitive, name: str, path: Path) -> None:
        self.primitive = primitive
        self._stream = VdbCache(path, data=b"".join(map(_vdb_tile_to_bytes, primitive.fields["vdb"][1:])))
        (grid,) = self._stream.grids
        # The attribute is the name that Houdini shows; the one inside the stream may be stale.
        self.info = replace(grid, name=name or grid.name)

    def read_volume(self) -> Volume:
        return self._stream.read_volume(0)

    def compute_anchor_offset(self, volume: Volume) -> NDArray[np.float64] | None:
        """Return the anchor point's offset for `volume`, or None. Houdini keeps it at the transform's translation."""
        old, new = self._stream.get_world_from_index(0), volume.world_from_index
        return None if is_same_lattice(old, new) else new[:3, 3] - old[:3, 3]

    def encode_fields(self, volume: Volume) -> Record:
        return {**self.primitive.fields, "vdb": _split_vdb_stream(self._stream.encode_with_edits({0: volume}))}


def make_vdb_fields(vertex: int, grid: GridInfo, volume: Volume) -> Record:
    stream = encode_vdb([(grid.name, volume)], stream=True, classes=[grid.grid_class])
    display = {"mode": "iso" if grid.grid_class == "level set" else "smoke", "iso": 0.0, "density": 1.0}
    return {"vertex": vertex, "vdb": _split_vdb_stream(stream), "vdbvis": display}


def _vdb_tile_to_bytes(tile: Any) -> bytes:
    if isinstance(tile, str):
        return tile.encode("utf-8", "surrogateescape")
    return np.asarray(tile).astype(np.uint8, copy=False).tobytes()


def _split_vdb_stream(stream: bytes) -> list[Any]:
    data = np.frombuffer(stream, np.uint8)
    tiles = (data[start : start + VDB_TILE_BYTES] for start in range(0, len(data), VDB_TILE_BYTES))
    return [{"tilesize": VDB_TILE_BYTES}, *tiles]
