"""Mesh shots. The solver sees a mesh as samples of its surface, so its topology may change between frames."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from vfx_stylize.caches.bobj import BobjCache
from vfx_stylize.caches.cache import Cache
from vfx_stylize.errors import CacheError
from vfx_stylize.fields.mesh import FloatArray, Triangles, compute_area_vectors, compute_vertex_normals
from vfx_stylize.fields.points import POSITION, Points
from vfx_stylize.fields.volume import BRICK_SIZE, MAX_VOXEL_SPAN, Volume, voxels_to_bricks
from vfx_stylize.sources.conventions.assembled_frame import AssembledFrame, get_stored_file
from vfx_stylize.sources.conventions.inference import iter_readable_frames
from vfx_stylize.sources.masks import has_field
from vfx_stylize.sources.particle_source import find_velocity_name
from vfx_stylize.sources.selection import FrameData
from vfx_stylize.sources.shot_files import CACHED_FILE_COUNT
from vfx_stylize.sources.source import FrameSource

MESH_NAME = "mesh"
"""The value of the `grid` setting that selects a file's polygons."""
MIN_VERTEX_COUNT = 200
SAMPLES_PER_VOXEL_FACE = 2
MAX_SAMPLES_PER_VERTEX = 1000


def open_meshes(open_frame: Callable[[], FrameData]) -> FrameData:
    frame = open_frame()
    return frame.select_meshes() if isinstance(frame, Cache) else frame


def read_triangles(frame: FrameData) -> Triangles:
    file = get_stored_file(frame)
    triangles = file.read_triangles() if isinstance(file, Cache) else np.zeros((0, 3), np.int64)
    is_mirrored = isinstance(frame, AssembledFrame) and np.linalg.det(frame.world_from_cache) < 0
    return triangles[:, ::-1] if is_mirrored else triangles


@dataclass(frozen=True, eq=False)
class MeshFrame:
    """Points with one position are one vertex here, so that seams stay closed."""

    file: FrameData
    points: Points
    point_triangles: Triangles
    rows: NDArray[np.int64]
    """(R,) the points that belong to triangles."""
    row_vertices: NDArray[np.int64]
    """(R,) their vertices."""
    vertex_rows: NDArray[np.int64]
    """(V,) one point of each vertex."""
    triangles: Triangles
    """Of vertices."""

    @classmethod
    def read(cls, file: FrameData) -> Self:
        points, triangles = file.read_points() or Points(np.zeros((0, 3), np.float32)), read_triangles(file)
        triangles = triangles[np.isfinite(points.positions).all(1)[triangles].all(1)]
        rows = np.flatnonzero(np.bincount(triangles.ravel()))
        keys = np.ascontiguousarray(points.positions[rows] + 0.0, np.float64).view("V24")[:, 0]
        _, firsts, row_vertices = np.unique(keys, return_index=True, return_inverse=True)
        point_vertices = np.zeros(len(points), np.int64)
        point_vertices[rows] = row_vertices
        return cls(file, points, triangles, rows, row_vertices, rows[firsts], point_vertices[triangles])

    @cached_property
    def vertices(self) -> FloatArray:
        return np.asarray(self.points.positions[self.vertex_rows], np.float64)

    @cached_property
    def areas(self) -> FloatArray:
        return np.asarray(np.linalg.norm(compute_area_vectors(self.vertices, self.triangles), axis=1))

    def sample_surface(self, spacing: float) -> SurfaceSamples:
        """Return the vertices, and random points on those triangles that are larger than `spacing` resolves."""
        counts = (self.areas * (SAMPLES_PER_VOXEL_FACE / spacing**2)).astype(np.int64)
        if counts.sum() > MAX_SAMPLES_PER_VERTEX * len(self.vertices):
            cause = f"its triangles are far larger than the spacing {spacing:.3g} of the shot's first mesh"
            raise CacheError(self.file.path, cause, "Remesh every frame to a similar edge length")
        corners = self.triangles.repeat(counts, axis=0)
        weights = np.random.default_rng(0).dirichlet(np.ones(3), len(corners))
        return SurfaceSamples(self, corners, weights)

    def has_topology_of(self, other: MeshFrame) -> bool:
        return len(self.points) == len(other.points) and np.array_equal(self.point_triangles, other.point_triangles)


@dataclass(frozen=True, eq=False)
class SurfaceSamples:
    mesh: MeshFrame
    corners: Triangles
    weights: FloatArray
    """(S, 3) barycentric, for the samples that follow the vertices."""

    def interpolate_values(self, values: NDArray[Any]) -> FloatArray:
        """Return the (V, C) `values` of the vertices at every sample."""
        return np.concatenate([values, np.einsum("sk,skc->sc", self.weights, values[self.corners])])

    @cached_property
    def positions(self) -> FloatArray:
        return self.interpolate_values(self.mesh.vertices)

    @cached_property
    def normals(self) -> FloatArray:
        return self.interpolate_values(compute_vertex_normals(self.mesh.vertices, self.mesh.triangles))

    def to_volume(self, voxel_size: float) -> Volume:
        """Return 1 in each voxel that holds a sample."""
        voxels = np.rint(self.positions / voxel_size)
        if np.abs(voxels).max(initial=0) > MAX_VOXEL_SPAN // 2:
            cause = f"it has vertices over {MAX_VOXEL_SPAN // 2:,} edge lengths from the origin"
            raise CacheError(self.mesh.file.path, cause, "Delete stray pieces, or centre it with --transform")
        coordinates, mask = voxels_to_bricks(voxels.astype(np.int64))
        lattice = np.diag([voxel_size, voxel_size, voxel_size, 1.0])
        return Volume((coordinates * BRICK_SIZE).astype(np.int32), mask.astype(np.float32), mask, lattice)


@dataclass(frozen=True)
class MeshSource(FrameSource):
    is_surface = True

    voxel_size: float = field(default=0.0, kw_only=True)
    """The mean spacing of the vertices."""

    def measure_meshes(self) -> Self:
        """Return a copy with the `voxel_size` of the first frame that is fine enough. Masks' fields must exist."""
        missing, voxel_size = [(flag, mask) for flag, mask in self.fields.masks if mask.name], 0.0
        for mesh in map(MeshFrame.read, iter_readable_frames(self.openers)):
            missing = [(flag, mask) for flag, mask in missing if not has_field(mesh.file, mesh.points, mask)]
            if not voxel_size and len(mesh.vertices) >= MIN_VERTEX_COUNT:
                voxel_size = float(np.sqrt(mesh.areas.sum() / len(mesh.vertices)))
            if voxel_size and not missing:
                return replace(self, voxel_size=voxel_size)
        if voxel_size:
            flag, mask = missing[0]
            raise CacheError(self.path, f"no frame has a point group or attribute {mask.name!r}", f"Give {flag} one")
        cause = f"no frame has a mesh of {MIN_VERTEX_COUNT} vertices or more, and relief needs many"
        raise CacheError(self.path, cause, "Subdivide the mesh, or export the liquid's level set or particles")

    def read_frame(self, index: int) -> MeshFrame:
        frames = self._recent_frames
        frames[index] = frames.pop(index) if index in frames else MeshFrame.read(self.openers[index]())
        for oldest in list(frames)[:-CACHED_FILE_COUNT]:
            del frames[oldest]
        return frames[index]

    @cached_property
    def _recent_frames(self) -> dict[int, MeshFrame]:
        return {}

    def find_velocity_name(self, mesh: MeshFrame) -> str | None:
        return find_velocity_name(mesh.file, mesh.points, self.fields.velocity_name if len(mesh.rows) else None)

    def read_density(self, index: int) -> list[Volume]:
        return [self.read_frame(index).sample_surface(self.voxel_size).to_volume(self.voxel_size)]

    def validate_frame(self, index: int) -> None:
        mesh = self.read_frame(index)
        self.find_velocity_name(mesh)
        names = [POSITION, *mesh.points.attributes, *mesh.points.string_attributes]
        self.check_displacement_name(mesh.file, names, "attribute")
        if self.fields.displacement_name and isinstance(get_stored_file(mesh.file), BobjCache):
            raise CacheError(mesh.file.path, "its format has no room for a displacement", "Leave out --displacement")

    def hash_frame(self, index: int) -> str:
        vertices = self.read_frame(index).vertices
        return f"{len(vertices)} vertices, CRC {zlib.crc32(vertices.astype(np.float32).data):08x}"
