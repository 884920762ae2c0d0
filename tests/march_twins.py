"""Dense PyTorch reference implementations of the lit and fire renderers' kernels, and shared test helpers."""

import numpy as np
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import twins
from vfx_stylize import Volume
from vfx_stylize.kernels.cells import Cells

SHEARED = np.array([[-0.9, 0.3, 0.2], [0.35, 0.7, -0.1], [0.1, 0.2, 1.2]])
"""A sheared, mirrored lattice with a cell size of about 1."""


def make_random(*shape, seed=0):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(seed))


def make_sparse_mask(shape=(27, 13, 42), seed=0):
    """Return a cell mask with an empty border, random empty voxels, an empty brick and a gap two bricks wide."""
    mask = F.pad(make_random(*(n - 2 for n in shape), seed=seed) > 0.15, (1,) * 6)
    mask[8:16, :8, :8] = mask[:, :, 16:32] = False
    mask[1, 1, 1] = True
    return mask


def make_ball(shape, radius, edge=2.5, centre=None):
    distance = (twins.make_lattice(shape) - torch.tensor(centre or [n / 2 - 0.3 for n in shape])).norm(dim=-1)
    t = ((radius - distance) / edge + 0.5).clamp(0, 1)
    return t * t * (3 - 2 * t)


def build_cells(mask, device="cpu", linear=None):
    """Return the cells of `mask`, centred on the world origin, and their indices into `mask`."""
    matrix = np.eye(4)
    matrix[:3, :3] = np.eye(3) if linear is None else linear
    matrix[:3, 3] = -matrix[:3, :3] @ (np.array(mask.shape) // 2)
    cells = Cells.from_volume(Volume.from_dense(mask.float(), world_from_index=matrix), 0, torch.device(device))
    return cells, (cells.positions.cpu().long() + torch.from_numpy(cells.brick_coordinates.min(0) * 8)).unbind(1)


def assert_matches_reference(actual, expected, inputs, tolerance=1e-4):
    """Compare values and randomly weighted gradients, to within `tolerance` times each tensor's maximum."""
    weight = make_random(*expected.shape, seed=7) - 0.3
    actual_tensors, expected_tensors = (
        (x, *torch.autograd.grad(x, inputs, weight)) for x in (actual.cpu(), expected.float())
    )
    for actual_tensor, expected_tensor in zip(actual_tensors, expected_tensors, strict=True):
        assert expected_tensor.abs().max() > 0
        assert_close(actual_tensor, expected_tensor, rtol=0, atol=tolerance * expected_tensor.abs().max().item())


def run_with_thread_counts(function):
    """Return the results of `function` with 1 and with 3 threads."""
    previous_count, results = torch.get_num_threads(), []
    try:
        for thread_count in (1, 3):
            torch.set_num_threads(thread_count)
            results.append(function())
    finally:
        torch.set_num_threads(previous_count)
    return results


def build_rays(viewport, world_from_index):
    """Return each ray's index position in the focal plane, index step per unit depth, and that step's world length."""
    right, up, back = torch.tensor(viewport.camera.axes)
    rows, columns = torch.meshgrid(torch.arange(viewport.row_count), torch.arange(viewport.column_count), indexing="ij")
    offsets = viewport.pixel_size * (
        (columns + viewport.left)[..., None] * right - (rows + viewport.top)[..., None] * up
    )
    directions, inverse = offsets / viewport.camera.distance - back, torch.tensor(world_from_index).inverse()
    origins = (offsets + torch.tensor(viewport.camera.target)) @ inverse[:3, :3].T + inverse[:3, 3]
    return origins, directions @ inverse[:3, :3].T, directions.norm(dim=-1, keepdim=True)


def _sample_along_rays(extinction, colour, viewport, world_from_index, depths):
    """Return extinction and emission at (rows, columns, S) `depths`, and the world lengths of the segments."""
    origins, directions, lengths = build_rays(viewport, world_from_index)
    depths = depths.clamp_min(-0.95 * viewport.camera.distance)
    packed = extinction[..., None] * F.pad(colour, (1, 0), value=1)
    samples = twins.sample_trilinear(
        packed.double(), origins[..., None, :] + depths[..., None] * directions[..., None, :]
    )
    return samples[..., :1], samples[..., 1:], (depths.diff() * lengths)[..., None]


def march_rays(extinction, colour, viewport, world_from_index, samples_per_cell=1):
    """Sample every ray on every plane normal to its dominant axis, without skipping empty space."""
    origins, directions, _ = build_rays(viewport, world_from_index)
    axis = directions.abs().argmax(-1, keepdim=True)
    planes = torch.arange(-samples_per_cell, max(extinction.shape) * samples_per_cell + 1) / samples_per_cell
    depths = ((planes - origins.gather(-1, axis)) / directions.gather(-1, axis)).sort().values
    extinctions, emissions, steps = _sample_along_rays(extinction, colour, viewport, world_from_index, depths)
    depth = (extinctions[:, :, :-1] + extinctions[:, :, 1:]) / 2 * steps + 1e-9
    transmittance = torch.exp(depth - depth.cumsum(2))
    mixed = ((1 + 0.4 * depth) * emissions[:, :, :-1] + emissions[:, :, 1:]) / (
        2 + 0.4 * steps * extinctions[:, :, :-1]
    )
    return (transmittance * (transmittance > 1e-3) * -torch.expm1(-depth) / depth * steps * mixed).sum(2)


def integrate_rays(extinction, colour, viewport, world_from_index, length, step_count=160):
    """Evaluate the volume rendering integral with `step_count` uniform steps."""
    depths = torch.linspace(-length / 2, length / 2, step_count + 1).expand(
        viewport.row_count, viewport.column_count, -1
    )
    extinctions, emissions, lengths = _sample_along_rays(extinction, colour, viewport, world_from_index, depths)
    depth, emitted = ((x[:, :, :-1] + x[:, :, 1:]) / 2 * lengths for x in (extinctions, emissions))
    return (emitted * torch.exp(depth / 2 - depth.cumsum(2))).sum(2).float()


def compute_optical_depth(extinction, mask, direction, step):
    """Accumulate a light-space depth map plane by plane. `direction` is in index space."""
    axis = int(np.abs(direction).argmax())
    slope = torch.tensor(np.delete(direction, axis) / direction[axis])
    extinction, mask = extinction.movedim(axis, 0).double(), mask.movedim(axis, 0)

    def sharpen_plane(plane, k, transposed):
        total = plane
        for plane_axis, t in enumerate(k * slope % 1):
            blur = t * (1 - t) / 2 * (mask[k] & mask[k].roll(1, plane_axis) & mask[k].roll(-1, plane_axis))
            first, last = (blur * plane, 1) if transposed else (plane, blur)
            total = total - last * (first.roll(1, plane_axis) + first.roll(-1, plane_axis) - 2 * first)
        return total

    def compute_filter_weights(k, plane_axis):
        coordinates = torch.arange(mask.shape[plane_axis + 1])
        ray_coordinates = torch.arange(-len(mask) - 1, len(coordinates) + len(mask) + 1)
        return (1 - (ray_coordinates[:, None] + k * slope[plane_axis] - coordinates).abs()).clamp_min(0)

    accumulated, depths = 0 * compute_filter_weights(0, 0) @ extinction[0] @ compute_filter_weights(0, 1).T, {}
    for k in range(len(mask))[:: 1 if direction[axis] > 0 else -1]:
        depths[k] = sharpen_plane(compute_filter_weights(k, 0).T @ accumulated @ compute_filter_weights(k, 1), k, False)
        accumulated = (
            accumulated
            + step
            * compute_filter_weights(k, 0)
            @ sharpen_plane(extinction[k], k, True)
            @ compute_filter_weights(k, 1).T
        )
    return torch.stack([depths[k] for k in range(len(mask))], axis)


def compute_spline_weights(positions, coordinates):
    """Return (M, K) quadratic B-spline weights between cells and blocks of four."""
    distance = ((positions[:, None] - 1.5) / 4 - coordinates).abs()
    return torch.where(distance < 0.5, 0.75 - distance**2, (1.5 - distance).clamp_min(0) ** 2 / 2).prod(-1)


def propagate_radiance(transmittance, weights, source_radiance, coordinates, directions):
    """Sum over all collinear point pairs, attenuated by the points between them."""
    offsets, total = coordinates[:, None] - coordinates, (1 - 2 * weights.sum(0)) * source_radiance
    for direction, factors, weight in zip(torch.tensor(directions), transmittance, weights, strict=True):
        count = offsets[..., direction.argmax()]
        in_line = (offsets == count[..., None] * direction).all(-1) & (count != 0)
        between = in_line[:, None] & (count[:, None] * count[..., None] > 0)
        between &= count[:, None].abs() < count[..., None].abs()
        total = total + weight * (
            source_radiance @ (in_line * (1 - factors) * torch.where(between, factors, 1).prod(-1)).T
        )
    return total


def sample_colour_ramp(values, stops):
    position = values.clamp(0, 1)[:, None] * (len(stops) - 1)
    return (1 - (position - torch.arange(len(stops))).abs()).clamp_min(0) @ stops
