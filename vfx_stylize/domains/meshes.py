"""Meshes: the edit is solved on a narrow band around the triangles, as for a level set."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy.spatial import KDTree
from torch import Tensor

from vfx_stylize.caches.bobj import BobjCache
from vfx_stylize.domains.mesh_apply import compute_vertex_offsets
from vfx_stylize.domains.surface_limits import Wall, convert_to_offset_volume
from vfx_stylize.domains.surfaces import SurfaceDomain
from vfx_stylize.fields.mesh import FloatArray
from vfx_stylize.fields.points import POSITION
from vfx_stylize.kernels.cells import Cells
from vfx_stylize.kernels.distance import NarrowBand
from vfx_stylize.methods.edit import Edit
from vfx_stylize.notation import Mask
from vfx_stylize.sources.masks import MaskWeights, evaluate_mask_on_points
from vfx_stylize.sources.mesh_source import MeshFrame, MeshSource, SurfaceSamples
from vfx_stylize.sources.selection import FrameData
from vfx_stylize.sources.source import FrameChanges
from vfx_stylize.temporal.flow import VelocityConvention, fit_velocity_convention

NEAREST_TOLERANCE = 0.2
"""A cell's sample may be this fraction farther away than the nearest, which makes the search several times faster."""
FITTED_PAIR_COUNT = 2
MAX_DISTANCE_CELLS = 5
CACHED_PROJECTION_COUNT = 6


@dataclass(frozen=True, eq=False)
class MeshProjection:
    """Each cell's nearest sample of a mesh."""

    cells: Cells
    samples: SurfaceSamples

    @classmethod
    def from_mesh(cls, mesh: MeshFrame, cell_size: float, radius: int, device: torch.device) -> Self:
        """Select the cells within `radius` of the surface."""
        samples = mesh.sample_surface(cell_size)
        return cls(Cells.from_volume(samples.to_volume(cell_size), radius, device), samples)

    @cached_property
    def indices(self) -> NDArray[np.intp]:
        tree = KDTree(self.samples.positions, balanced_tree=False)
        return np.asarray(tree.query(self.cells.compute_world_positions(), eps=NEAREST_TOLERANCE)[1])

    @cached_property
    def band(self) -> NarrowBand:
        """The sign comes from the samples' tangent planes, so an open mesh has an inside too."""
        offsets = self.cells.compute_world_positions() - self.samples.positions[self.indices]
        values = np.vecdot(offsets, self.samples.normals[self.indices]) / self.cells.cell_size
        return NarrowBand.from_implicit(self.cells, self.cells.positions.new_tensor(values), MAX_DISTANCE_CELLS)

    def gather_values(self, vertex_values: NDArray[Any]) -> NDArray[np.float32]:
        """Return (M, C) values from the vertices' (V, C)."""
        return self.samples.interpolate_values(vertex_values)[self.indices].astype(np.float32)


def _create_slot(index: int) -> list[MeshProjection]:
    return []


class MeshDomain(SurfaceDomain):
    _follows_vertices = False
    """Whether motion is measured between the same points of adjacent frames."""

    @property
    def source(self) -> MeshSource:
        assert isinstance(self.shot.source, MeshSource)
        return self.shot.source

    def apply_edit(self, index: int, edits: Mapping[int, Edit | None]) -> tuple[FrameData, FrameChanges]:
        mesh, edit, name = self.source.read_frame(index), edits[index], self.settings.fields.displacement_name
        displacement = self._scale_displacement(index, edit)
        if edit is None or displacement is None:
            return mesh.file, FrameChanges(points={name: np.zeros((len(mesh.points), 3), np.float32)} if name else {})
        projection = self._project_cells(index, edit.get_cells())
        offsets = compute_vertex_offsets(mesh, projection.band, displacement, self._read_colliders(index))

        def add_to_points(values: NDArray[Any], changes: FloatArray) -> NDArray[Any]:
            values = values.copy()
            values[mesh.rows] = values[mesh.rows] + changes[mesh.row_vertices]
            return values

        points = {POSITION: add_to_points(mesh.points.positions, offsets)}
        if velocity_name := self.source.find_velocity_name(mesh):
            velocities = mesh.points.attributes[velocity_name]
            changes = self._differentiate_offsets(index, edits, velocities[mesh.vertex_rows], offsets)
            points[velocity_name] = add_to_points(velocities, changes)
        if name:
            points[name] = add_to_points(np.zeros((len(mesh.points), 3), np.float32), offsets)
        if not self.settings.controls.save_edits:
            return mesh.file, FrameChanges(points=points)
        cell_offsets = torch.from_numpy(projection.gather_values(offsets)).to(self.device)
        return mesh.file, FrameChanges(
            points=points, surface_offsets=convert_to_offset_volume(projection.band, cell_offsets)
        )

    def measure_change(self, index: int, changes: FrameChanges) -> float | None:
        """Return the mean displacement, in edge lengths."""
        mesh = self.source.read_frame(index)
        offsets = changes.points.get(POSITION, mesh.points.positions)[mesh.vertex_rows] - mesh.vertices
        return float(np.linalg.norm(offsets, axis=1).mean()) / self.source.voxel_size if len(offsets) else None

    def _differentiate_offsets(
        self, index: int, edits: Mapping[int, Edit | None], velocities: FloatArray, offsets: FloatArray
    ) -> FloatArray:
        """Return the (V, 3) change of the edit along each vertex's path, in the units of the stored `velocities`."""
        vertices = self.source.read_frame(index).vertices
        world_per_unit = self.world_per_unit or self.settings.nominal_world_per_unit
        samples = {}
        for other, edit in edits.items():
            if edit is not None and len(edit.values):
                grid = edit.get_cells().to_grid(F.pad(self._scale_values(other, edit), (0, 1), value=1))
                positions = grid.world_to_index(vertices + (other - index) * world_per_unit * velocities)
                samples[other - index] = grid.sample(torch.from_numpy(positions).to(self.device)).cpu().numpy()
        own = samples.pop(0)[:, :3]
        total, weight = np.zeros_like(offsets), np.zeros((len(offsets), 1))
        for direction, sample in samples.items():
            total += direction * (sample[:, :3] - own * sample[:, 3:])
            weight += sample[:, 3:]
        # Where limits hold a vertex back, they hold back its velocity too.
        lengths = (
            np.linalg.norm(each, axis=1, keepdims=True) + 1e-3 * self.source.voxel_size for each in (offsets, own)
        )
        return np.asarray(total / weight.clip(min=1) * np.divide(*lengths).clip(max=1) / world_per_unit)

    @cached_property
    def _has_constant_topology(self) -> bool:
        indices = self.statistics.frame_indices
        first = self.source.read_frame(indices[0])
        return all(self.source.read_frame(index).has_topology_of(first) for index in indices[1:])

    def _find_walls(self) -> list[Wall]:
        """Only a liquid has a tank. The flat sides of a still or deforming object take the style."""
        is_blender_liquid = isinstance(self.source.file_openers[self.statistics.largest_index](), BobjCache)
        return super()._find_walls() if is_blender_liquid or not self._has_constant_topology else []

    def _measure_convention(self) -> VelocityConvention | None:
        source, statistics, scale = self.source, self.statistics, self.settings.overrides.velocity_scale
        if len(source) == 1:
            return None
        if self._read_velocities(statistics.largest_index) is None:
            self._follows_vertices = self._has_constant_topology
            source.notify(
                "Motion follows the vertices" if self._follows_vertices else "Motion is estimated from the shape"
            )
            return VelocityConvention(1.0, stored_after=True) if self._follows_vertices else None
        indices = sorted({max(index, 1) for index in statistics.frame_indices})[-FITTED_PAIR_COUNT:]
        pairs = [(self._upload_frame(index - 1), self._upload_frame(index)) for index in indices]
        pairs = [pair for pair in pairs if all(frame.velocity is not None for frame in pair)]
        expected = self.settings.temporal.frame_seconds * (1 if scale is None else scale)
        convention = fit_velocity_convention(pairs, statistics.cell_size, expected, scale is not None)
        self.world_per_unit = convention.world_per_unit
        return convention

    def _read_velocities(self, index: int) -> FloatArray | None:
        mesh = self.source.read_frame(index)
        if self._follows_vertices:
            earlier, later = (self.source.read_frame(max(index, 1) + offset) for offset in (-1, 0))
            if not earlier.has_topology_of(later):
                return None
            return np.asarray((later.points.positions - earlier.points.positions)[mesh.vertex_rows])
        name = None if self.settings.fields.estimates_motion else self.source.find_velocity_name(mesh)
        return mesh.points.attributes[name][mesh.vertex_rows] if name and len(mesh.rows) else None

    def _project_cells(self, index: int, cells: Cells) -> MeshProjection:
        """Return the frame's cached projection if that has these `cells`."""
        slot = self.cache.load(_create_slot, index, capacity=CACHED_PROJECTION_COUNT)
        if not slot or slot[0].cells is not cells:
            slot[:] = [MeshProjection(cells, self.source.read_frame(index).sample_surface(cells.cell_size))]
        return slot[0]

    def _upload_band(self, index: int, radius: int) -> NarrowBand:
        mesh, cell_size = self.source.read_frame(index), self.statistics.cell_size
        return self._project_cells(index, MeshProjection.from_mesh(mesh, cell_size, radius + 1, self.device).cells).band

    def _sample_velocity(self, index: int, band: NarrowBand) -> Tensor | None:
        if (velocities := self._read_velocities(index)) is None:
            return None
        values = self._project_cells(index, band.cells).gather_values(np.nan_to_num(velocities, posinf=0, neginf=0))
        return torch.from_numpy(values).to(self.device)

    def _evaluate_mask(self, index: int, cells: Cells, mask: Mask) -> MaskWeights:
        mesh = self.source.read_frame(index)
        weights = evaluate_mask_on_points(mesh.file, mesh.points, mask)[mesh.vertex_rows, None]
        return self._project_cells(index, cells).gather_values(weights)[:, 0]
