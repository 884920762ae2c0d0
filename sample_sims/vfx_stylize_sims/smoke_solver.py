"""An incompressible smoke solver in a closed box, 1 unit wide and 1.5 high, with its base on the origin and y up.

Scalar fields are (X, Y, Z) cell values. Velocity is (3, X, Y, Z) in units per second, with each component on the cell's
lower face. Faces on the walls are zero, and those on the upper walls are not stored.
"""

import math
from abc import ABC, abstractmethod
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import warp as wp
from torch import Tensor
from torch.nn import functional

from vfx_stylize.caches.vdb import write_vdb
from vfx_stylize.fields.volume import Volume
from vfx_stylize.kernels.launch import device_function, kernel, launch_kernel
from vfx_stylize.outputs.provenance import encode_marker

HEIGHT = 1.5
GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))
SPARSITY_THRESHOLD = 0.004
"""Values below this are not written, which keeps the volumes sparse."""
MIN_RESOLUTION, MAX_RESOLUTION = 8, 1024


@device_function
def unravel_cell_index(item: int, size_y: int, size_z: int) -> wp.vec3i:
    return wp.vec3i(item // (size_y * size_z), (item // size_z) % size_y, item % size_z)


@device_function
def _find_lower_corner(position: wp.vec3, size: wp.vec3i) -> tuple[int, int, int, wp.vec3]:
    """Return the minimum corner of the eight cells around `position`, and the fractional offset from it."""
    corner = wp.vec3i(
        wp.clamp(int(position[0]), 0, size[0] - 2),
        wp.clamp(int(position[1]), 0, size[1] - 2),
        wp.clamp(int(position[2]), 0, size[2] - 2),
    )
    return corner[0], corner[1], corner[2], wp.min(wp.max(position - wp.vec3(corner), wp.vec3(0.0)), wp.vec3(1.0))


@device_function
def _sample_trilinear(field: wp.array3d[Any], position: wp.vec3) -> Any:
    x, y, z, t = _find_lower_corner(position, wp.vec3i(field.shape[0], field.shape[1], field.shape[2]))
    low_low = wp.lerp(field[x, y, z], field[x, y, z + 1], t[2])
    low_high = wp.lerp(field[x, y + 1, z], field[x, y + 1, z + 1], t[2])
    high_low = wp.lerp(field[x + 1, y, z], field[x + 1, y, z + 1], t[2])
    high_high = wp.lerp(field[x + 1, y + 1, z], field[x + 1, y + 1, z + 1], t[2])
    return wp.lerp(wp.lerp(low_low, low_high, t[1]), wp.lerp(high_low, high_high, t[1]), t[0])


@device_function
def _get_corner_range(field: wp.array3d[float], position: wp.vec3) -> tuple[float, float]:
    x, y, z, _offset = _find_lower_corner(position, wp.vec3i(field.shape[0], field.shape[1], field.shape[2]))
    low = field[x, y, z]
    high = low
    for corner in range(1, 8):
        value = field[x + corner // 4, y + (corner // 2) % 2, z + corner % 2]
        low = wp.min(low, value)
        high = wp.max(high, value)
    return low, high


@kernel
def _advect_forward_kernel(
    first: int,
    field: wp.array3d[float],
    stagger: wp.vec3,
    flow: wp.array3d[wp.vec3],
    seconds: float,
    displacements: wp.array3d[wp.vec3],
    advected: wp.array3d[float],
) -> None:
    """A semi-Lagrangian step. `flow` is velocity at cell centres, and may be coarser than `field`."""
    cell = unravel_cell_index(first + wp.tid(), field.shape[1], field.shape[2])
    width = float(field.shape[0])
    position_flow = (wp.vec3(cell) + stagger + wp.vec3(0.5)) * (float(flow.shape[0]) / width) - wp.vec3(0.5)
    step = _sample_trilinear(flow, position_flow) * (seconds * width)
    displacements[cell[0], cell[1], cell[2]] = step
    advected[cell[0], cell[1], cell[2]] = _sample_trilinear(field, wp.vec3(cell) - step)


@kernel
def _advect_correct_kernel(
    first: int,
    field: wp.array3d[float],
    displacements: wp.array3d[wp.vec3],
    advected: wp.array3d[float],
    corrected: wp.array3d[float],
) -> None:
    """MacCormack correction (Selle et al. 2008), clamped so that it creates no new extrema."""
    cell = unravel_cell_index(first + wp.tid(), field.shape[1], field.shape[2])
    x, y, z = cell[0], cell[1], cell[2]
    low, high = _get_corner_range(field, wp.vec3(cell) - displacements[x, y, z])
    value = low
    if low < high:
        round_trip = _sample_trilinear(advected, wp.vec3(cell) + displacements[x, y, z])
        value = wp.clamp(advected[x, y, z] + 0.5 * (field[x, y, z] - round_trip), low, high)
    corrected[x, y, z] = value


@device_function
def _get_upper_faces(velocity: wp.array4d[float], x: int, y: int, z: int) -> wp.vec3:
    faces = wp.vec3(0.0)
    if x + 1 < velocity.shape[1]:
        faces[0] = velocity[0, x + 1, y, z]
    if y + 1 < velocity.shape[2]:
        faces[1] = velocity[1, x, y + 1, z]
    if z + 1 < velocity.shape[3]:
        faces[2] = velocity[2, x, y, z + 1]
    return faces


@device_function
def _get_lower_faces(velocity: wp.array4d[float], x: int, y: int, z: int) -> wp.vec3:
    return wp.vec3(velocity[0, x, y, z], velocity[1, x, y, z], velocity[2, x, y, z])


@kernel
def _centre_velocity_kernel(first: int, velocity: wp.array4d[float], flow: wp.array3d[wp.vec3]) -> None:
    cell = unravel_cell_index(first + wp.tid(), flow.shape[1], flow.shape[2])
    x, y, z = cell[0], cell[1], cell[2]
    flow[x, y, z] = 0.5 * (_get_lower_faces(velocity, x, y, z) + _get_upper_faces(velocity, x, y, z))


@kernel
def _divergence_kernel(first: int, velocity: wp.array4d[float], divergence: wp.array3d[float]) -> None:
    """Derivatives are per cell width."""
    cell = unravel_cell_index(first + wp.tid(), divergence.shape[1], divergence.shape[2])
    x, y, z = cell[0], cell[1], cell[2]
    divergence[x, y, z] = wp.dot(
        _get_upper_faces(velocity, x, y, z) - _get_lower_faces(velocity, x, y, z), wp.vec3(1.0)
    )


@kernel
def _subtract_gradient_kernel(first: int, pressure: wp.array3d[float], velocity: wp.array4d[float]) -> None:
    cell = unravel_cell_index(first + wp.tid(), pressure.shape[1], pressure.shape[2])
    x, y, z = cell[0], cell[1], cell[2]
    centre_pressure = pressure[x, y, z]
    velocity[0, x, y, z] = velocity[0, x, y, z] - centre_pressure + pressure[wp.max(x - 1, 0), y, z]
    velocity[1, x, y, z] = velocity[1, x, y, z] - centre_pressure + pressure[x, wp.max(y - 1, 0), z]
    velocity[2, x, y, z] = velocity[2, x, y, z] - centre_pressure + pressure[x, y, wp.max(z - 1, 0)]


@device_function
def _get_neighbours(
    field: wp.array3d[wp.vec3], x: int, y: int, z: int
) -> tuple[wp.vec3, wp.vec3, wp.vec3, wp.vec3, wp.vec3, wp.vec3]:
    """Return the lower and upper neighbour values along x, y and z, clamped at the boundary."""
    return (
        field[wp.max(x - 1, 0), y, z],
        field[wp.min(x + 1, field.shape[0] - 1), y, z],
        field[x, wp.max(y - 1, 0), z],
        field[x, wp.min(y + 1, field.shape[1] - 1), z],
        field[x, y, wp.max(z - 1, 0)],
        field[x, y, wp.min(z + 1, field.shape[2] - 1)],
    )


@kernel
def _vorticity_kernel(first: int, flow: wp.array3d[wp.vec3], vorticity: wp.array3d[wp.vec3]) -> None:
    """Derivatives are per cell width."""
    cell = unravel_cell_index(first + wp.tid(), flow.shape[1], flow.shape[2])
    left, right, below, above, back, front = _get_neighbours(flow, cell[0], cell[1], cell[2])
    dx, dy, dz = right - left, above - below, front - back
    vorticity[cell[0], cell[1], cell[2]] = 0.5 * wp.vec3(dy[2] - dz[1], dz[0] - dx[2], dx[1] - dy[0])


@kernel
def _forces_kernel(
    first: int,
    vorticity: wp.array3d[wp.vec3],
    heat: wp.array3d[float],
    confinement: float,
    buoyancy: float,
    force: wp.array3d[wp.vec3],
) -> None:
    """Buoyancy, and vorticity confinement (Fedkiw et al. 2001) to offset numerical dissipation."""
    cell = unravel_cell_index(first + wp.tid(), heat.shape[1], heat.shape[2])
    x, y, z = cell[0], cell[1], cell[2]
    left, right, below, above, back, front = _get_neighbours(vorticity, x, y, z)
    magnitude_gradient = wp.vec3(
        wp.length(right) - wp.length(left), wp.length(above) - wp.length(below), wp.length(front) - wp.length(back)
    )
    confinement_force = wp.cross(wp.normalize(magnitude_gradient), vorticity[x, y, z])
    force[x, y, z] = confinement * confinement_force + wp.vec3(0.0, buoyancy * heat[x, y, z], 0.0)


@kernel
def _accelerate_kernel(first: int, force: wp.array3d[wp.vec3], seconds: float, velocity: wp.array4d[float]) -> None:
    cell = unravel_cell_index(first + wp.tid(), force.shape[1], force.shape[2])
    x, y, z = cell[0], cell[1], cell[2]
    left, _right, below, _above, back, _front = _get_neighbours(force, x, y, z)
    face_forces = 0.5 * (force[x, y, z] + wp.vec3(left[0], below[1], back[2]))
    for axis in range(3):
        velocity[axis, x, y, z] = wp.where(cell[axis] > 0, velocity[axis, x, y, z] + seconds * face_forces[axis], 0.0)


@kernel
def _emit_kernel(
    first: int, centre: wp.vec3, radius: float, peak: float, seed: int, time: float, field: wp.array3d[float]
) -> None:
    """A soft-edged sphere modulated by animated noise, which seeds turbulence."""
    cell = unravel_cell_index(first + wp.tid(), field.shape[1], field.shape[2])
    offset = ((wp.vec3(cell) + wp.vec3(0.5)) / float(field.shape[0]) - centre) / radius
    if wp.length_sq(offset) < 1.0:
        noise = wp.noise(wp.rand_init(seed), wp.vec4(2.0 * offset[0], 2.0 * offset[1], 2.0 * offset[2], 3.0 * time))
        amount = wp.smoothstep(0.0, 0.25, 1.0 - wp.length(offset)) * wp.clamp(0.7 + 2.0 * noise, 0.0, 1.0)
        field[cell[0], cell[1], cell[2]] = wp.max(field[cell[0], cell[1], cell[2]], peak * amount)


def _centre_velocity(velocity: Tensor) -> Tensor:
    """Return the (X, Y, Z, 3) velocity at cell centres."""
    flow = velocity.new_empty((*velocity.shape[1:], 3))
    launch_kernel(_centre_velocity_kernel, velocity[0].numel(), velocity, flow)
    return flow


def advect_field(field: Tensor, flow: Tensor, seconds: float, *, face_axis: int | None = None) -> Tensor:
    """Advect `field`, which is stored at cell centres, or on the lower faces along `face_axis`."""
    stagger = wp.vec3(*(-0.5 * (axis == face_axis) for axis in range(3)))
    displacements = field.new_empty((*field.shape, 3))
    advected, corrected = torch.empty_like(field), torch.empty_like(field)
    launch_kernel(_advect_forward_kernel, field.numel(), field, stagger, flow, seconds, displacements, advected)
    launch_kernel(_advect_correct_kernel, field.numel(), field, displacements, advected, corrected)
    return corrected


def _add_forces(velocity: Tensor, heat: Tensor, seconds: float, *, buoyancy: float, confinement: float) -> None:
    """Apply forces to `velocity` in place, and zero the wall faces, which advection leaves slightly non-zero."""
    flow = _centre_velocity(velocity)
    vorticity, force = torch.empty_like(flow), torch.empty_like(flow)
    launch_kernel(_vorticity_kernel, heat.numel(), flow, vorticity)
    launch_kernel(_forces_kernel, heat.numel(), vorticity, heat, confinement, buoyancy, force)
    launch_kernel(_accelerate_kernel, heat.numel(), force, seconds, velocity)


def compute_divergence(velocity: Tensor) -> Tensor:
    result = torch.empty_like(velocity[0])
    launch_kernel(_divergence_kernel, result.numel(), velocity, result)
    return result


def project_velocity(velocity: Tensor) -> None:
    """Make `velocity` divergence-free. Cosines diagonalise a closed box's Laplacian, so the solve is exact."""
    bases, eigenvalues = _compute_cosine_modes(tuple(velocity.shape[1:]), velocity.device)
    modes = _transform_axes(compute_divergence(velocity), bases) / eigenvalues
    pressure = _transform_axes(modes, [basis.T for basis in bases])
    launch_kernel(_subtract_gradient_kernel, pressure.numel(), pressure, velocity)


def _transform_axes(field: Tensor, matrices: list[Tensor]) -> Tensor:
    # Each product moves the first axis to the end, so three bring the axes back in order.
    for matrix in matrices:
        field = torch.tensordot(field, matrix, dims=([0], [0]))
    return field.contiguous()


@cache
def _compute_cosine_modes(shape: tuple[int, ...], device: torch.device) -> tuple[list[Tensor], Tensor]:
    """Return an orthonormal (cells, modes) basis for each axis, and the Laplacian's (X, Y, Z) eigenvalues."""
    bases, eigenvalues = [], torch.zeros((), dtype=torch.float64)
    for size in shape:
        steps = torch.arange(size, dtype=torch.float64)
        basis = torch.cos(torch.outer(steps + 0.5, steps) * math.pi / size)
        bases.append((basis / basis.norm(dim=0)).to(device, torch.float32))
        eigenvalues = eigenvalues[..., None] + 2 * torch.cos(steps * math.pi / size) - 2
    eigenvalues[0, 0, 0] = math.inf  # The constant mode has no gradient.
    return bases, eigenvalues.to(device, torch.float32)


class SmokeSolver(ABC):
    """Velocity has its own grid. Advected scalar fields can have up to twice its resolution."""

    max_time_step: float
    updraft_speed = 0.0
    """Speed of a uniform upward flow through the floor and ceiling, which `velocity` excludes."""

    def __init__(self, resolution: int, seed: int, device: torch.device) -> None:
        self.seed, self.time = seed % 2**31, 0.0
        self.density = torch.zeros(_get_grid_shape(resolution), device=device)
        self.velocity = torch.zeros((3, *_get_grid_shape(max(min(resolution, 48), resolution // 2))), device=device)
        self.wall_dissipation = _compute_wall_dissipation(resolution).to(device)

    @abstractmethod
    def step(self, seconds: float) -> None: ...

    @abstractmethod
    def get_fields(self) -> dict[str, Tensor]:
        """Return the scalar grids to write, by name."""

    def advance(self, seconds: float) -> None:
        steps = math.ceil(seconds / self.max_time_step)
        for _ in range(steps):
            self.step(seconds / steps)

    def compute_flow(self) -> Tensor:
        """Return the (X, Y, Z, 3) velocity at cell centres, including the updraft."""
        return self._add_updraft(_centre_velocity(self.velocity))

    def step_velocity(
        self, flow: Tensor, heat: Tensor, seconds: float, *, buoyancy: float, confinement: float, drag: float
    ) -> None:
        """Advance `velocity` by `seconds`. `heat` is on the velocity grid."""
        faces = [advect_field(self.velocity[axis], flow, seconds, face_axis=axis) for axis in range(3)]
        self.velocity = torch.stack(faces) * math.exp(-seconds * drag)
        _add_forces(self.velocity, heat, seconds, buoyancy=buoyancy, confinement=confinement)
        project_velocity(self.velocity)

    def emit_sphere(self, field: Tensor, centre: wp.vec3, radius: float, peak: float, *, source: int = 0) -> None:
        """Emit into `field`. `centre` is relative to the box's minimum corner; `source` selects the noise."""
        launch_kernel(_emit_kernel, field.numel(), centre, radius, peak, self.seed ^ source, self.time, field)

    def write_frame(self, path: Path) -> None:
        """Write the scalar grids, and velocity within two velocity voxels of their active regions."""
        grids = {
            name: functional.threshold(field, SPARSITY_THRESHOLD, 0.0) for name, field in self.get_fields().items()
        }
        maximum = torch.stack(list(grids.values())).amax(dim=0, keepdim=True)
        coarse = functional.adaptive_max_pool3d(maximum, list(self.velocity.shape[1:]))
        nearby = functional.max_pool3d(coarse, 5, stride=1, padding=2) > 0
        velocity = self._add_updraft(self.velocity.permute(1, 2, 3, 0)) * nearby[0, ..., None]
        volumes = [(name, _build_volume(field)) for name, field in grids.items()]
        volumes.append(("vel", _build_volume(velocity, staggered=True)))
        write_vdb(path, volumes, up_axis="y", provenance=encode_marker("sample"))

    def _add_updraft(self, vectors: Tensor) -> Tensor:
        return vectors + vectors.new_tensor([0, self.updraft_speed, 0])


def clear_small_values(*fields: Tensor) -> None:
    """Zero negligible values in place. Advection skips its correction where a field is constant."""
    for field in fields:
        functional.threshold(field, SPARSITY_THRESHOLD / 10, 0.0, inplace=True)


def _get_grid_shape(resolution: int) -> tuple[int, int, int]:
    return resolution, math.ceil(HEIGHT * resolution), resolution


def _compute_wall_dissipation(resolution: int) -> Tensor:
    """Return a dissipation rate that rises toward the walls and ceiling, so that smoke never reaches them."""
    x, y, z = ((torch.arange(size) + 0.5) / resolution for size in _get_grid_shape(resolution))
    radial = (torch.hypot(x[:, None, None] - 0.5, z - 0.5) - 0.33).clamp(min=0) / 0.12
    vertical = (y[:, None] - 1.1).clamp(min=0) / 0.22
    return 10 * (radial**2 + vertical**2) ** 2


def _build_volume(field: Tensor, *, staggered: bool = False) -> Volume:
    resolution = len(field)
    world_from_index = np.diag([1 / resolution] * 3 + [1.0])
    world_from_index[:3, 3] = np.array([-0.5, 0, -0.5]) + 0.5 / resolution
    return Volume.from_dense(field.cpu().numpy(), world_from_index=world_from_index, staggered=staggered)
