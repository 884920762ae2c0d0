"""Volume path tracing with isotropic scattering, distant lights and a uniform sky. It is not differentiable.

Rays interleave one low-discrepancy set of paths in a 4x4 pattern, and box filters merge the pattern again. Every pixel
has the same set, so the error is smooth in space and in time, and adds little grain.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
import warp as wp
from torch import Tensor

from vfx_stylize.fields.volume import BRICK_SIZE, deduplicate_coordinates, make_index_cube
from vfx_stylize.kernels.cells import Cells
from vfx_stylize.kernels.grid import (
    BrickTable,
    CornerRows,
    compute_corner_weight,
    find_brick_rows,
    find_corner_rows,
    floor_vec3,
    recentre_bricks,
)
from vfx_stylize.kernels.launch import INDEX_MASK, device_function, kernel, launch_kernel
from vfx_stylize.kernels.march import TILE_SIZE, CameraRays

PATTERN_SIZE = 4
"""The period, in pixels, of the interleaved paths. The filters remove `PATTERN_SIZE - 1` rows and columns."""
PATH_COUNT = 256
"""In the whole pattern. A power of two, as a Sobol sequence is balanced only then."""
MAX_BOUNCES = 128
ROULETTE_THROUGHPUT = 0.4
"""A path with a lower throughput survives in proportion to it."""
OPAQUE_DEPTH = 6.0
"""The optical depth at which camera rays and shadow rays end."""
CAMERA_STEP, SCATTERED_STEP = 0.5, 0.6
"""The first step of a ray, in cells."""
STEP_GROWTH, MAX_STEP = 1.15, 2.0
"""The steps of scattered rays and shadow rays grow by this factor, up to this many cells."""
PADDED_SIZE = BRICK_SIZE + 1
STRIDE_X, STRIDE_Y, PADDED_VOXEL_COUNT = PADDED_SIZE**2, PADDED_SIZE, PADDED_SIZE**3
BRICK_EXIT_MARGIN = 0.01
"""How many cells a ray advances beyond an empty brick, so that rounding cannot keep it inside."""


@dataclass(frozen=True, eq=False)
class PaddedBricks:
    """Bricks that repeat their upper neighbours' first voxels, so that an interpolation reads only one."""

    table: BrickTable
    values: Tensor
    """((N + 1) * 729,): a brick of zeros, then each non-empty brick with z fastest."""
    upper_bound: list[float]
    """The values are zero outside the box from `-BRICK_SIZE` to this index position."""

    @classmethod
    def from_cells(cls, cells: Cells, values: Tensor) -> Self:
        coordinates = recentre_bricks(cells.brick_coordinates, cells.world_from_voxel)[0]
        coordinates = deduplicate_coordinates(coordinates[:, None] - make_index_cube(0, 1))
        origins, table = values.new_tensor(coordinates * BRICK_SIZE), cells.brick_table
        padded = values.new_empty(len(origins), PADDED_VOXEL_COUNT)
        grid = table.keys, table.rows, cells.to_grid(values[:, None]).values
        launch_kernel(_pad_bricks_kernel, len(origins), *grid, origins, padded, grain_size=256)
        is_occupied = padded.any(1)
        return cls(
            BrickTable.from_coordinates(coordinates[is_occupied.cpu().numpy()], values.device),
            F.pad(padded[is_occupied], (0, 0, 1, 0)).flatten(),
            (origins.amax(0) + BRICK_SIZE).tolist(),
        )


@dataclass(frozen=True, kw_only=True)
class PathLighting:
    directions: Tensor
    """(L, 3) toward each light, in world space."""
    radiances: Tensor
    """(L, 3) each light's irradiance over 4π."""
    sky_radiance: float
    multiple_scattering: float
    """Scales the light that scatters more than once."""


def trace_paths(cells: Cells, extinction: Tensor, albedo: Tensor, lighting: PathLighting, rays: CameraRays) -> Tensor:
    """Return the linear RGB of `rays`, as (row_count - 3, column_count - 3, 3) pixels centred between them.

    `extinction` is (M,) per world unit, and `albedo` is (M, 3), or (1, 3) if it is uniform.
    """
    pixels = extinction.new_zeros(rays.row_count * rays.column_count, 7)
    if extinction.any():
        bricks, parameters = PaddedBricks.from_cells(cells, extinction), _TraceParameters()
        matrix = cells.world_from_voxel[:3, :3]
        parameters.origins, parameters.directions = wp.mat33(*rays.origins.flat), wp.mat33(*rays.directions.flat)
        parameters.world_from_index = wp.mat33(*matrix.flat)
        parameters.index_from_world = wp.mat33(*np.linalg.inv(matrix).flat)
        parameters.upper_bound, parameters.albedo = wp.vec3(*bricks.upper_bound), wp.vec3(*albedo[0].tolist())
        parameters.near, parameters.column_count = rays.near_depth, rays.column_count
        parameters.sky_radiance, parameters.multiple_scattering = lighting.sky_radiance, lighting.multiple_scattering
        scattering = extinction.new_empty(0, 4)
        if len(albedo) > 1:
            scattering = cells.to_grid(F.pad(albedo, (0, 1), value=1) * extinction[:, None]).values
        sobol = torch.quasirandom.SobolEngine(4 * MAX_BOUNCES, scramble=True, seed=0)
        samples = sobol.draw(PATH_COUNT).view(-1, MAX_BOUNCES, 4).to(extinction)
        arguments = (
            *(bricks.table.keys, bricks.table.rows, bricks.values),
            *(cells.brick_table.keys, cells.brick_table.rows, scattering),
            *(lighting.directions, lighting.radiances, samples, rays.depth_ranges, parameters),
        )
        launch_kernel(_trace_paths_kernel, len(pixels), *arguments, pixels, grain_size=1024)
    return _merge_pattern(pixels.T.reshape(7, rays.row_count, rays.column_count)).movedim(0, 2)


def _merge_pattern(planes: Tensor) -> Tensor:
    """Filter (7, H, W) `planes` of direct light, indirect light and opacity into (3, H - 3, W - 3) light.

    Direct light has only its depths interleaved, with a period of 2. Its detail sharpens the indirect light's.
    """
    direct, _, opacity = F.avg_pool2d(planes[:, 1:-1, 1:-1], 2, 1).split(3)
    wide_direct, wide_indirect, wide_opacity = F.avg_pool2d(planes, PATTERN_SIZE, 1).split(3)
    guide = direct + wide_indirect * opacity / wide_opacity.clamp_min(1e-12)
    return torch.addcdiv(direct, wide_indirect * guide, (wide_direct + wide_indirect).clamp_min(1e-12))


@wp.struct
class _TraceParameters:
    origins: wp.mat33
    directions: wp.mat33
    world_from_index: wp.mat33
    index_from_world: wp.mat33
    upper_bound: wp.vec3
    albedo: wp.vec3
    near: float
    column_count: int
    sky_radiance: float
    multiple_scattering: float


@kernel
def _pad_bricks_kernel(
    first: int,
    keys: wp.array[wp.int64],
    rows: wp.array[CornerRows],
    values: wp.array2d[float],
    origins: wp.array[wp.vec3],
    padded: wp.array2d[float],
) -> None:
    i = first + wp.tid()
    bricks = find_brick_rows(keys, rows, int(origins[i][0]), int(origins[i][1]), int(origins[i][2]))
    for voxel in range(PADDED_VOXEL_COUNT):
        x, y, z = voxel // STRIDE_X, voxel // STRIDE_Y % PADDED_SIZE, voxel % PADDED_SIZE
        base = bricks[(x >> 3) * 4 + (y >> 3) * 2 + (z >> 3)]
        padded[i, voxel] = values[base + (x & 7) * 64 + (y & 7) * 8 + (z & 7), 0]


@device_function
def _interpolate_row(values: wp.array[float], row: int, t: float) -> float:
    return float(wp.lerp(values[row & INDEX_MASK], values[(row + 1) & INDEX_MASK], t))


@device_function
def _interpolate_padded(values: wp.array[float], base: int, local: wp.vec3) -> float:
    """`local` is relative to the brick whose values start at row `base`."""
    x, y, z = wp.min(int(local[0]), 7), wp.min(int(local[1]), 7), wp.min(int(local[2]), 7)
    u, v, w = local[0] - float(x), local[1] - float(y), local[2] - float(z)
    row = base + x * STRIDE_X + y * STRIDE_Y + z
    low = wp.lerp(_interpolate_row(values, row, w), _interpolate_row(values, row + STRIDE_Y, w), v)
    row += STRIDE_X
    high = wp.lerp(_interpolate_row(values, row, w), _interpolate_row(values, row + STRIDE_Y, w), v)
    return float(wp.lerp(low, high, u))


@device_function
def _compute_exit_distance(position: wp.vec3, inverse_direction: wp.vec3, low: float, high: wp.vec3) -> float:
    to_low, to_high = wp.vec3(low) - position, high - position
    return float(wp.min(wp.max(wp.cw_mul(to_low, inverse_direction), wp.cw_mul(to_high, inverse_direction))))


@device_function
def _march_ray(
    keys: wp.array[wp.int64],
    rows: wp.array[CornerRows],
    values: wp.array[float],
    parameters: _TraceParameters,
    origin: wp.vec3,
    direction_world: wp.vec3,
    max_depth: float,
    first_step: float,
    step_growth: float,
) -> wp.vec4:
    """Return the index position at which the optical depth reaches `max_depth` or the ray escapes, and that depth."""
    direction = parameters.index_from_world * direction_world
    world_per_cell = wp.length(direction_world) / wp.length(direction)
    direction = wp.normalize(direction)
    inverse = wp.cw_div(wp.vec3(1.0), direction + wp.vec3(1e-12))
    end = _compute_exit_distance(origin, inverse, -float(BRICK_SIZE), parameters.upper_bound)
    step, distance, depth = float(first_step), 0.5 * first_step, float(0.0)  # noqa: UP018 (a literal is a constant)
    while distance < end:
        corner = floor_vec3((origin + distance * direction) / float(BRICK_SIZE)) * float(BRICK_SIZE)
        bricks = find_brick_rows(keys, rows, int(corner[0]), int(corner[1]), int(corner[2]))
        base, local = (bricks[0] >> 9) * PADDED_VOXEL_COUNT, origin - corner
        brick_end = wp.max(_compute_exit_distance(local, inverse, 0.0, wp.vec3(float(BRICK_SIZE))), distance)
        if base == 0:
            distance += step * wp.ceil((brick_end + BRICK_EXIT_MARGIN - distance) / step)
        while distance <= brick_end:
            increment = step * world_per_cell * _interpolate_padded(values, base, local + distance * direction)
            if depth + increment > max_depth:
                hit = origin + (distance + step * ((max_depth - depth) / increment - 0.5)) * direction
                return wp.vec4(hit[0], hit[1], hit[2], max_depth)
            depth += increment
            next_step = wp.min(step * step_growth, MAX_STEP)
            distance += 0.5 * (step + next_step)
            step = next_step
    return wp.vec4(origin[0], origin[1], origin[2], depth)


@device_function
def _sample_albedo(
    keys: wp.array[wp.int64], rows: wp.array[CornerRows], scattering: wp.array[wp.vec4], position: wp.vec3
) -> wp.vec3:
    """`scattering` holds the albedo times the extinction, then the extinction."""
    corner_rows, total = find_corner_rows(keys, rows, floor_vec3(position)), wp.vec4()
    for corner in range(8):
        total += scattering[corner_rows[corner]] * compute_corner_weight(corner, position - floor_vec3(position))
    return wp.vec3(total[0], total[1], total[2]) / wp.max(total[3], 1e-30)


@kernel
def _trace_paths_kernel(
    first: int,
    keys: wp.array[wp.int64],
    rows: wp.array[CornerRows],
    values: wp.array[float],
    scattering_keys: wp.array[wp.int64],
    scattering_rows: wp.array[CornerRows],
    scattering: wp.array[wp.vec4],
    light_directions: wp.array[wp.vec3],
    light_radiances: wp.array[wp.vec3],
    samples: wp.array2d[wp.vec4],
    depth_ranges: wp.array3d[float],
    parameters: _TraceParameters,
    pixels: wp.array2d[float],
) -> None:
    i = first + wp.tid()
    row, column = i // parameters.column_count, i % parameters.column_count
    near = wp.max(depth_ranges[row // TILE_SIZE, column // TILE_SIZE, 0], parameters.near)
    if near > depth_ranges[row // TILE_SIZE, column // TILE_SIZE, 1]:
        return
    pixel = wp.vec3(float(column), float(row), 1.0)
    origin = parameters.origins * pixel + near * (parameters.directions * pixel)
    forward = wp.normalize(parameters.world_from_index * (parameters.directions * pixel))
    total_depth = _march_ray(keys, rows, values, parameters, origin, forward, OPAQUE_DEPTH, CAMERA_STEP, 1.0)[3]
    opacity = 1.0 - wp.exp(-total_depth)
    if opacity < 1e-5:
        return
    # The 4x4 Bayer matrix: every 2x2 window has one index from each quarter.
    mixed, stratum_count = row ^ column, samples.shape[0] // (PATTERN_SIZE * PATTERN_SIZE)
    pattern_index = (mixed & 1) * 8 + (row & 1) * 4 + (mixed & 2) + ((row >> 1) & 1)
    direct, indirect, depth = wp.vec3(), wp.vec3(), float(0.0)  # noqa: UP018
    for stratum in range(stratum_count):
        path = PATTERN_SIZE * PATTERN_SIZE * stratum + pattern_index
        next_depth = -wp.log(1.0 - opacity * (float(path) + 0.5) / float(samples.shape[0]))
        hit = _march_ray(keys, rows, values, parameters, origin, forward, next_depth - depth, CAMERA_STEP, 1.0)
        origin, depth = wp.vec3(hit[0], hit[1], hit[2]), next_depth
        position, throughput = wp.vec3(origin), wp.vec3(1.0)
        for bounce in range(samples.shape[1]):
            albedo = parameters.albedo
            if scattering.shape[0] > 0:
                albedo = _sample_albedo(scattering_keys, scattering_rows, scattering, position)
            throughput = wp.cw_mul(throughput, albedo)
            sample, incident = samples[path, bounce], wp.vec3()
            for light in range(light_directions.shape[0]):
                to_light = light_directions[light]
                shadow = _march_ray(
                    keys, rows, values, parameters, position, to_light, OPAQUE_DEPTH, SCATTERED_STEP, STEP_GROWTH
                )
                incident += light_radiances[light] * wp.where(shadow[3] < OPAQUE_DEPTH, wp.exp(-shadow[3]), 0.0)
            weight = wp.where(bounce == 0, 1.0, parameters.multiple_scattering)
            if bounce == 0:
                direct += wp.cw_mul(throughput, incident)
            else:
                indirect += weight * wp.cw_mul(throughput, incident)
            survival = wp.where(bounce == 0, 1.0, wp.min(wp.max(throughput) / ROULETTE_THROUGHPUT, 1.0))
            if sample[3] >= survival:
                break
            throughput = throughput / survival
            height, azimuth, free_depth = 2.0 * sample[0] - 1.0, wp.tau * sample[1], -wp.log(1.0 - sample[2])
            radius = wp.sqrt(1.0 - height * height)
            direction = wp.vec3(radius * wp.cos(azimuth), height, radius * wp.sin(azimuth))
            hit = _march_ray(
                keys, rows, values, parameters, position, direction, free_depth, SCATTERED_STEP, STEP_GROWTH
            )
            if hit[3] < free_depth:
                indirect += weight * parameters.sky_radiance * throughput
                break
            position = wp.vec3(hit[0], hit[1], hit[2])
    for channel in range(3):
        pixels[i, channel] = direct[channel] * opacity / float(stratum_count)
        pixels[i, 3 + channel] = indirect[channel] * opacity / float(stratum_count)
    pixels[i, 6] = opacity
