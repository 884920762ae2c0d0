"""Applying an edit to a mesh's vertices. Each takes the volumetric edit at its position; no topology changes."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vfx_stylize.domains.surface_limits import balance_heights, compute_droplet_weights, label_components, limit_heights
from vfx_stylize.fields.mesh import FloatArray, compute_area_vectors
from vfx_stylize.fields.volume import Volume
from vfx_stylize.kernels.distance import NarrowBand
from vfx_stylize.kernels.grid import Grid
from vfx_stylize.sources.mesh_source import MeshFrame

MIN_FACING_COSINE = 0.1
"""A triangle whose normal turns farther than this counts as flipped."""
HALVING_COUNT = 6
"""The offsets of a flipped triangle's vertices are halved this many times, and then set to zero."""


def compute_vertex_offsets(
    mesh: MeshFrame, band: NarrowBand, displacement: Grid, colliders: Sequence[Volume]
) -> FloatArray:
    """Return (V, 3) world offsets along the band's normals, which are smoother than those of sliver triangles."""
    cells, grid, device = band.cells, band.cells.to_grid(band.normals), band.distances.device
    points = torch.from_numpy(grid.world_to_index(mesh.vertices)).to(device)
    normals = F.normalize(grid.sample(points))
    heights = torch.linalg.vecdot(displacement.sample(points, cells.world_from_index), normals) / cells.cell_size
    vertex_labels = label_components(len(points), mesh.triangles[:, :2].ravel(), mesh.triangles[:, 1:].ravel())
    triangle_labels, body_count = vertex_labels[mesh.triangles[:, 0]], int(vertex_labels.max()) + 1
    steps = normals.cpu().numpy() * np.float64(cells.cell_size)

    def measure_growth(heights: Tensor) -> Tensor:
        volumes = _compute_swept_volumes(mesh, steps * heights.cpu().numpy()[:, None])
        return heights.new_tensor(np.bincount(triangle_labels, volumes, body_count) / cells.cell_size**3)

    areas = heights.new_tensor(np.bincount(triangle_labels, mesh.areas, body_count) / cells.cell_size**2)
    labels, sphere_volumes = (
        torch.from_numpy(vertex_labels).to(device, torch.int64),
        areas**1.5 / math.sqrt(36 * math.pi),
    )
    heights = limit_heights(band, points, normals, heights * compute_droplet_weights(sphere_volumes)[labels], colliders)
    return _prevent_flips(mesh, steps * balance_heights(heights, labels, measure_growth).cpu().numpy()[:, None])


def _compute_swept_volumes(mesh: MeshFrame, offsets: FloatArray) -> FloatArray:
    """Return the (T,) signed volume that each triangle sweeps. Simpson's rule is exact for it."""
    start, middle, end = (compute_area_vectors(mesh.vertices + t * offsets, mesh.triangles) for t in (0, 0.5, 1))
    return np.asarray(np.vecdot(offsets[mesh.triangles.T].mean(0), start + 4 * middle + end) / 6)


def _prevent_flips(mesh: MeshFrame, offsets: FloatArray) -> FloatArray:
    """Return `offsets`, reduced until no triangle flips at the precision that the file stores."""
    source, dtype = compute_area_vectors(mesh.vertices, mesh.triangles), mesh.points.positions.dtype
    for iteration in itertools.count():
        moved = compute_area_vectors((mesh.vertices + offsets).astype(dtype).astype(np.float64), mesh.triangles)
        is_flipped = np.vecdot(source, moved) <= MIN_FACING_COSINE * mesh.areas * np.linalg.norm(moved, axis=1)
        if not offsets[vertices := mesh.triangles[is_flipped & (mesh.areas > 0)].ravel()].any():
            break
        offsets[vertices] *= 0.5 if iteration < HALVING_COUNT else 0
    return offsets
