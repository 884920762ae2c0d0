"""Blender's liquid meshes, as Mantaflow's `writeBobjFile` stores them.

The gzip stream holds positions, normals and triangles, each as a count and then rows of three 32-bit numbers.
Readers ignore what follows, so the provenance is appended there.

Speed Vectors are the attribute `v`. They are in a file beside the mesh, which Blender writes only in a Uni cache.
"""

import gzip
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import numpy as np

from vfx_stylize.caches.cache import PROVENANCE_KEY, Cache, CacheContents
from vfx_stylize.caches.conversion import reject_added_grids
from vfx_stylize.caches.guards import translate_read_errors, write_atomically
from vfx_stylize.caches.houdini.container import read_decompressed, write_compressed
from vfx_stylize.errors import CacheError, OutputError
from vfx_stylize.fields.mesh import Triangles, rotate_normals
from vfx_stylize.fields.points import POSITION, Points
from vfx_stylize.fields.volume import Volume

PROVENANCE_MARKER = bytes(4) + PROVENANCE_KEY.encode()
SPEED_VECTOR_MAGIC, SPEED_VECTOR_HEADER_BYTES = b"MD01", 292
"""Those of Mantaflow's `writeMdataUni`. Three 32-bit floats for each vertex follow."""


def get_speed_vector_path(path: Path) -> Path | None:
    """Return the path of a mesh's Speed Vectors, whether or not they exist. None if the name is not Blender's."""
    match = re.fullmatch(r"fluid_mesh_(-?[0-9]+)\.bobj\.gz", path.name)
    return path.with_name(f"lVelMesh_{match[1]}.uni") if match else None


class BobjCache(Cache):
    format = "Blender mesh"
    grids = ()
    up_axis = "z"

    def __init__(self, path: Path) -> None:
        self.path, arrays, offset = path, [], 0
        with translate_read_errors(path):
            data = read_decompressed(path)
            for dtype in ("<f4", "<f4", "<i4"):
                count = int(np.frombuffer(data, "<u4", 1, offset)[0])
                arrays.append(np.frombuffer(data, dtype, 3 * count, offset + 4).reshape(count, 3))
                offset += 4 + arrays[-1].nbytes
            self._positions, self._normals, self._triangles = arrays
            if len(self._normals) not in (0, count := len(self._positions)):
                raise ValueError(f"it has {len(self._normals)} normals for {count} vertices")
            if ((self._triangles < 0) | (self._triangles >= count)).any():
                raise ValueError(f"a triangle's vertex index is outside its {count} vertices")
            self._extra_bytes, _, provenance = bytes(data[offset:]).partition(PROVENANCE_MARKER)
            self.provenance = provenance.decode() or None

    def read_volume(self, index: int) -> Volume:
        raise IndexError("a Blender mesh has no grids")

    def read_stored_points(self) -> Points:
        attributes = {"N": self._normals} if len(self._normals) else {}
        if data := self._speed_vector_data:
            attributes["v"] = np.frombuffer(data, "<f4", offset=SPEED_VECTOR_HEADER_BYTES).reshape(-1, 3)
        return Points(self._positions, attributes, attached_mask=np.ones(len(self._positions), np.bool_))

    def read_triangles(self) -> Triangles:
        return self._triangles.astype(np.int64)

    def list_unconvertible_data(self) -> list[str]:
        return [f"{len(self._triangles):,} triangles"]

    def save(
        self, path: Path, volumes: Mapping[int, Volume], provenance: str | None = None, added: Mapping[str, Volume] = {}
    ) -> None:
        reject_added_grids(path, self.format, added)
        data = self._speed_vector_data
        if names := sorted(self.point_edits.keys() - {POSITION, "N", *(["v"] if data else [])}):
            raise OutputError(path, f"a Blender mesh cannot hold the attribute {names[0]!r}", "Leave it out")
        positions = self.point_edits.get(POSITION, self._positions)
        rows, triangles = np.arange(len(self._normals)), self.read_triangles()
        normals = self.point_edits.get("N", rotate_normals(self._normals, rows, self._positions, positions, triangles))
        pieces = [len(array).to_bytes(4, "little") + array.tobytes() for array in (positions, normals, self._triangles)]
        if data and path.name == self.path.name and (speed_vector_path := get_speed_vector_path(path)):
            values = self.point_edits["v"].tobytes() if "v" in self.point_edits else data[SPEED_VECTOR_HEADER_BYTES:]
            with write_atomically(speed_vector_path) as partial_path:
                partial_path.write_bytes(gzip.compress(data[:SPEED_VECTOR_HEADER_BYTES] + values, 1, mtime=0))
        provenance = provenance or self.provenance
        write_compressed(
            path, [*pieces, self._extra_bytes, PROVENANCE_MARKER + provenance.encode() if provenance else b""]
        )

    @cached_property
    def _speed_vector_data(self) -> bytes | None:
        if not ((path := get_speed_vector_path(self.path)) and path.is_file()):
            return None
        with translate_read_errors(path):
            data = bytes(read_decompressed(path))
        if not data.startswith(SPEED_VECTOR_MAGIC) or len(data) != SPEED_VECTOR_HEADER_BYTES + self._positions.nbytes:
            cause = f"it does not hold Speed Vectors for the {len(self._positions):,} vertices of {self.path.name}"
            raise CacheError(path, cause, "Bake the mesh again, or delete this file")
        return data


def write_bobj(path: Path, contents: CacheContents) -> None:
    raise OutputError(path, "only a .bobj.gz input can be written as one", "Choose the input's own extension")
