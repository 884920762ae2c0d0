"""An APIC liquid solver in a closed tank, with y up.

Lengths are in cells, and integer positions are cell centres. The outermost cells are the tank's walls. A face field is
(X, Y, Z) vectors, with each component on the cell's lower face. Particles are sorted by cell, and `starts` holds each
cell's first row, followed by the particle count. Every kernel gathers, so none needs atomics.
"""

import math
from collections.abc import Callable

import torch
import warp as wp
from torch import Tensor
from torch.nn import functional

from vfx_stylize.kernels.launch import device_function, kernel, launch_kernel
from vfx_stylize_sims.smoke_solver import unravel_cell_index

REST_SPACING = 0.5
"""Particle spacing at rest, which gives eight particles per cell."""
MIN_SURFACE_DISTANCE = 0.1
"""Minimum distance in cells from a cell centre to the surface. Smaller values make the system ill-conditioned."""
PARTICLE_RADIUS = REST_SPACING / 2
SURFACE_FILL = 0.4
"""Cells with a fill above this are liquid. Pressure does not act on the others."""
SPRAY_FILL, AIR_DRAG = 0.25, 4.5
"""Where the mean fill is below SPRAY_FILL, velocity decays at up to AIR_DRAG per second."""
CFL_NUMBER = 2.0
"""Maximum distance in cells that a particle moves in one step."""
DENSITY_STIFFNESS, OVERLAP_STIFFNESS = 0.7, 0.3
"""Fractions of a cell's excess volume and of a particle's overlap that one step corrects."""

type DistanceFunction = Callable[[Tensor], Tensor]
"""Maps (..., 3) positions to their signed distance from an obstacle, negative inside."""


@device_function
def _get_column_rows(starts: wp.array[int], size: wp.vec3i, x: int, y: int, low_z: int, high_z: int) -> tuple[int, int]:
    """Return the half-open row range of the particles in cells (x, y, low_z) to (x, y, high_z)."""
    column = (x * size[1] + y) * size[2]
    return starts[column + wp.max(low_z, 0)], starts[column + wp.min(high_z + 1, size[2])]


@device_function
def _evaluate_triangle_filter(offset: wp.vec3) -> wp.vec3:
    return wp.max(wp.vec3(1.0) - wp.abs(offset), wp.vec3(0.0))


@kernel
def _particles_to_grid_kernel(
    first: int,
    starts: wp.array[int],
    positions: wp.array[wp.vec3],
    velocities: wp.array[wp.vec3],
    gradients: wp.array[wp.mat33],
    fill: wp.array3d[float],
    weights: wp.array3d[wp.vec3],
    flow: wp.array3d[wp.vec3],
) -> None:
    """APIC transfer (Jiang et al. 2015). `fill` is 1 at rest density; `weights` is 0 on faces far from particles."""
    size = wp.vec3i(fill.shape[0], fill.shape[1], fill.shape[2])
    cell = unravel_cell_index(first + wp.tid(), size[1], size[2])
    count = float(0.0)  # noqa: UP018 (Warp treats a bare literal as a constant)
    weight = wp.vec3(0.0)
    momentum = wp.vec3(0.0)
    for x in range(wp.max(cell[0] - 1, 0), wp.min(cell[0] + 2, size[0])):
        for y in range(wp.max(cell[1] - 1, 0), wp.min(cell[1] + 2, size[1])):
            begin, end = _get_column_rows(starts, size, x, y, cell[2] - 1, cell[2] + 1)
            for row in range(begin, end):
                offset = wp.vec3(cell) - positions[row]
                centre = _evaluate_triangle_filter(offset)
                face = _evaluate_triangle_filter(offset - wp.vec3(0.5))
                face_weights = wp.vec3(
                    face[0] * centre[1] * centre[2], centre[0] * face[1] * centre[2], centre[0] * centre[1] * face[2]
                )
                face_velocities = velocities[row] + gradients[row] * offset - 0.5 * wp.get_diag(gradients[row])
                count += centre[0] * centre[1] * centre[2]
                weight += face_weights
                momentum += wp.cw_mul(face_weights, face_velocities)
    fill[cell[0], cell[1], cell[2]] = count * REST_SPACING * REST_SPACING * REST_SPACING
    weights[cell[0], cell[1], cell[2]] = weight
    flow[cell[0], cell[1], cell[2]] = wp.cw_div(momentum, wp.max(weight, wp.vec3(1e-20)))


@device_function
def _sample_faces(field: wp.array3d[wp.vec3], axis: int, position: wp.vec3) -> tuple[float, wp.vec3]:
    """Return the trilinear interpolation of component `axis`, and its gradient."""
    shifted = position
    shifted[axis] = position[axis] + 0.5
    x, y, z = int(shifted[0]), int(shifted[1]), int(shifted[2])
    t = shifted - wp.vec3(float(x), float(y), float(z))
    # Each lerp halves the corners: along x, then y, then z.
    left = wp.vec4(
        field[x, y, z][axis], field[x, y, z + 1][axis], field[x, y + 1, z][axis], field[x, y + 1, z + 1][axis]
    )
    right = wp.vec4(
        field[x + 1, y, z][axis],
        field[x + 1, y, z + 1][axis],
        field[x + 1, y + 1, z][axis],
        field[x + 1, y + 1, z + 1][axis],
    )
    square = wp.lerp(left, right, t[0])
    back, front = wp.lerp(square[0], square[2], t[1]), wp.lerp(square[1], square[3], t[1])
    corner_weights = wp.vec4((1.0 - t[1]) * (1.0 - t[2]), (1.0 - t[1]) * t[2], t[1] * (1.0 - t[2]), t[1] * t[2])
    gradient_y = wp.lerp(square[2] - square[0], square[3] - square[1], t[2])
    return wp.lerp(back, front, t[2]), wp.vec3(wp.dot(right - left, corner_weights), gradient_y, front - back)


@kernel
def _grid_to_particles_kernel(
    first: int,
    flow: wp.array3d[wp.vec3],
    shift: wp.array3d[wp.vec3],
    positions: wp.array[wp.vec3],
    velocities: wp.array[wp.vec3],
    gradients: wp.array[wp.mat33],
    shifts: wp.array[wp.vec3],
) -> None:
    row = first + wp.tid()
    position = positions[row]
    u, gradient_u = _sample_faces(flow, 0, position)
    v, gradient_v = _sample_faces(flow, 1, position)
    w, gradient_w = _sample_faces(flow, 2, position)
    velocities[row] = wp.vec3(u, v, w)
    gradients[row] = wp.matrix_from_rows(gradient_u, gradient_v, gradient_w)
    particle_shift = wp.vec3(0.0)
    for axis in range(3):
        component, _gradient = _sample_faces(shift, axis, position)
        particle_shift[axis] = component
    shifts[row] = particle_shift


@kernel
def _overlap_kernel(
    first: int, starts: wp.array[int], size: wp.vec3i, positions: wp.array[wp.vec3], overlaps: wp.array[wp.vec3]
) -> None:
    """Sum each particle's penetration vectors, which point away from its neighbours."""
    row = first + wp.tid()
    position = positions[row]
    overlap = wp.vec3(0.0)
    # Within half a cell of a particle lie only the eight cells whose centres surround it.
    for x in range(int(position[0]), int(position[0]) + 2):
        for y in range(int(position[1]), int(position[1]) + 2):
            begin, end = _get_column_rows(starts, size, x, y, int(position[2]), int(position[2]) + 1)
            for other in range(begin, end):
                offset = position - positions[other]
                if wp.length_sq(offset) < REST_SPACING * REST_SPACING:
                    overlap += REST_SPACING * wp.normalize(offset) - offset
    overlaps[row] = overlap


@kernel
def _laplacian_kernel(
    first: int,
    neighbours: wp.array2d[int],
    conductances: wp.array2d[float],
    pressure: wp.array[float],
    outflow: wp.array[float],
) -> None:
    """Apply the Laplacian on a list of liquid cells with six `neighbours` each. Index -1 has zero pressure."""
    cell = first + wp.tid()
    total = 0.0
    for side in range(6):
        difference = pressure[cell]
        if neighbours[cell, side] >= 0:
            difference -= pressure[neighbours[cell, side]]
        total += conductances[cell, side] * difference
    outflow[cell] = total


@kernel
def _extrapolate_faces_kernel(
    first: int,
    field: wp.array3d[wp.vec3],
    known: wp.array3d[wp.vec3],
    required: wp.array3d[wp.vec3],
    extrapolated: wp.array3d[wp.vec3],
) -> None:
    """Set each face with `required` > 0 and `known` == 0 to the mean of its neighbours with `known` > 0."""
    cell = unravel_cell_index(first + wp.tid(), field.shape[1], field.shape[2])
    value = field[cell[0], cell[1], cell[2]]
    for axis in range(3):
        if required[cell[0], cell[1], cell[2]][axis] > 0.0 and known[cell[0], cell[1], cell[2]][axis] == 0.0:
            total_and_count = wp.vec2(0.0)
            for x in range(wp.max(cell[0] - 1, 0), wp.min(cell[0] + 2, field.shape[0])):
                for y in range(wp.max(cell[1] - 1, 0), wp.min(cell[1] + 2, field.shape[1])):
                    for z in range(wp.max(cell[2] - 1, 0), wp.min(cell[2] + 2, field.shape[2])):
                        if known[x, y, z][axis] > 0.0:
                            total_and_count += wp.vec2(field[x, y, z][axis], 1.0)
            value[axis] = total_and_count[0] / wp.max(total_and_count[1], 1.0)
    extrapolated[cell[0], cell[1], cell[2]] = value


def _gather_lower_neighbours(field: Tensor) -> Tensor:
    """Return the (X, Y, Z, 3) value of `field` across each lower face. Wrap-around affects only wall cells."""
    return torch.stack([field.roll(1, axis) for axis in range(3)], dim=-1)


class PressureSolver:
    """Pressure projection with fractional solid faces (Batty et al. 2007) and a sub-cell surface (Gibou et al. 2002).

    `depth` is (X, Y, Z) and positive in liquid. `open_fractions` is a face field in 0..1.
    """

    def __init__(self, depth: Tensor, open_fractions: Tensor) -> None:
        upper_depth, lower_depth = depth[..., None], _gather_lower_neighbours(depth)
        max_depth, min_depth = torch.maximum(upper_depth, lower_depth), torch.minimum(upper_depth, lower_depth)
        liquid_fraction = (max_depth / (max_depth - min_depth.clamp(max=0))).clamp(min=MIN_SURFACE_DISTANCE)
        self.gradient_scale = torch.where((max_depth > 0) & (open_fractions > 0), 1 / liquid_fraction, 0)
        """Face gradient per unit of pressure difference; zero where pressure does not act."""

        strides = torch.tensor([depth[0].numel(), depth.shape[2], 1], device=depth.device)
        lower = torch.arange(3, device=depth.device)
        face_offsets = torch.cat([lower, lower + 3 * strides])
        liquid_cells = torch.nn.functional.pad(depth[1:-1, 1:-1, 1:-1] > 0, (1,) * 6).flatten().nonzero()
        self.cells = liquid_cells[open_fractions.flatten()[3 * liquid_cells + face_offsets].any(dim=1), 0]
        self.faces = 3 * self.cells[:, None] + face_offsets
        """(M, 6) lower then upper faces, as indices into a flattened face field."""
        self.open_fractions = open_fractions.flatten()[self.faces]
        self.conductances = self.open_fractions * self.gradient_scale.flatten()[self.faces]
        rows = torch.full((depth.numel(),), -1, dtype=torch.int32, device=depth.device)
        rows[self.cells] = torch.arange(len(self.cells), dtype=torch.int32, device=depth.device)
        self.neighbours = rows[self.cells[:, None] + torch.cat([-strides, strides])]

    def compute_outflow(self, flow: Tensor) -> Tensor:
        """Return the (M,) net outflow of each liquid cell."""
        flux = self.open_fractions * flow.flatten()[self.faces]
        return (flux[:, 3:] - flux[:, :3]).sum(dim=1)

    def solve_flow(self, outflow: Tensor, *, tolerance: float) -> Tensor:
        """Return the face field that is a negated pressure gradient and has the given `outflow`."""
        pressure = torch.zeros_like(self.gradient_scale[..., 0]).contiguous()
        pressure.view(-1)[self.cells] = self._solve_pressure(outflow, tolerance)
        return self.gradient_scale * (_gather_lower_neighbours(pressure) - pressure[..., None])

    def _solve_pressure(self, outflow: Tensor, tolerance: float) -> Tensor:
        """Run Jacobi-preconditioned conjugate gradients until the relative residual is below `tolerance`."""
        diagonal = self.conductances.sum(dim=1)
        pressure, residual, response = torch.zeros_like(outflow), outflow.clone(), torch.empty_like(outflow)
        direction = residual / diagonal
        error = float(residual @ direction)
        target_error = tolerance**2 * error
        for _ in range(len(outflow)):
            if error <= target_error:
                break
            launch_kernel(_laplacian_kernel, len(outflow), self.neighbours, self.conductances, direction, response)
            step_size = error / float(direction @ response)
            pressure.add_(direction, alpha=step_size)
            residual.sub_(response, alpha=step_size)
            scaled = residual / diagonal
            previous, error = error, float(residual @ scaled)
            direction = scaled.add_(direction, alpha=error / previous)
        return pressure


class LiquidSolver:
    """`size` counts the cells inside the walls, which lie at 0.5 and at `size` + 0.5. Each step reorders the rows."""

    def __init__(
        self, positions: Tensor, size: tuple[int, int, int], obstacle: DistanceFunction, gravity: float
    ) -> None:
        self.positions, self.obstacle, self.gravity = positions, obstacle, gravity
        self.velocities = torch.zeros_like(positions)
        self.gradients = positions.new_zeros((len(positions), 3, 3))
        self.ids = torch.arange(len(positions), dtype=torch.int32, device=positions.device)
        self.shape = (size[0] + 2, size[1] + 2, size[2] + 2)
        self.max_position = positions.new_tensor(size) + 0.5 - PARTICLE_RADIUS
        self.open_fractions, self.capacity = _compute_open_fractions(self.shape, obstacle, positions.device)
        self.neighbourhood_capacity = _sum_neighbourhood(self.capacity).clamp(min=1e-3)

    def advance(self, seconds: float) -> None:
        while seconds > 0:
            # The second term is the speed that a fall from rest adds in one step.
            speed = float(self.velocities.norm(dim=1).max()) + math.sqrt(4 * self.gravity * CFL_NUMBER)
            step = seconds / math.ceil(seconds * speed / CFL_NUMBER)
            self.step(step)
            seconds -= step

    def step(self, seconds: float) -> None:
        count, starts = len(self.positions), self._sort_particles()
        fill = torch.empty_like(self.capacity)
        weights, flow = torch.empty_like(self.open_fractions), torch.empty_like(self.open_fractions)
        particles = self.positions, self.velocities, self.gradients
        launch_kernel(_particles_to_grid_kernel, fill.numel(), starts, *particles, fill, weights, flow, grain_size=4096)
        neighbourhood_fill = _sum_neighbourhood(fill) / self.neighbourhood_capacity
        spray_weight = (1 - _sum_neighbourhood(neighbourhood_fill) / 27 / SPRAY_FILL).clamp(min=0)
        flow *= torch.exp(-seconds * AIR_DRAG * spray_weight)[..., None]
        flow[..., 1] -= seconds * self.gravity

        # A mostly solid cell has too few particles to estimate its fill, so it uses the neighbourhood's.
        depth = torch.where(self.capacity > 0.5, fill / self.capacity, neighbourhood_fill) - SURFACE_FILL
        pressure = PressureSolver(depth, self.open_fractions)
        correction = pressure.solve_flow(-pressure.compute_outflow(flow), tolerance=1e-3)
        flow += _extrapolate_faces(correction, pressure, weights)
        excess = self._compute_excess_volume(fill, depth).flatten()[pressure.cells]
        shift = pressure.solve_flow(DENSITY_STIFFNESS * excess, tolerance=3e-2)
        shift = _extrapolate_faces(shift, pressure, weights)

        shifts, overlaps = torch.empty_like(self.positions), torch.empty_like(self.positions)
        faces = _zero_wall_faces(flow), _zero_wall_faces(shift)
        launch_kernel(_grid_to_particles_kernel, count, *faces, *particles, shifts)
        launch_kernel(_overlap_kernel, count, starts, wp.vec3i(*self.shape), self.positions, overlaps)
        self.positions += seconds * self.velocities + shifts + OVERLAP_STIFFNESS * overlaps
        self._resolve_collisions()

    def _sort_particles(self) -> Tensor:
        order, starts = sort_by_cell(self.positions, self.shape)
        self.positions, self.velocities, self.gradients, self.ids = (
            rows.index_select(0, order) for rows in (self.positions, self.velocities, self.gradients, self.ids)
        )
        return starts

    def _compute_excess_volume(self, fill: Tensor, depth: Tensor) -> Tensor:
        """Return the volume to remove from each cell (Kugelstadt et al. 2019). Cells next to air may be underfull."""
        mostly_open = self.capacity > 0.5
        adjacent_to_air = _sum_neighbourhood(((depth <= 0) & mostly_open).float()) > 0
        excess = (fill - self.capacity).clamp(-0.5, 0.5) * mostly_open
        return torch.where(adjacent_to_air, excess.clamp(min=0), excess)

    def _resolve_collisions(self) -> None:
        self.positions = self.positions.clamp(min=0.5 + PARTICLE_RADIUS).minimum(self.max_position)
        overlap = PARTICLE_RADIUS - self.obstacle(self.positions)
        rows = (overlap > 0).nonzero()[:, 0]
        stencil = self.positions[rows, None], 0.05 * torch.eye(3, device=rows.device)
        normals = functional.normalize(self.obstacle(torch.add(*stencil)) - self.obstacle(torch.sub(*stencil)), dim=1)
        self.positions[rows] += overlap[rows, None] * normals
        self.velocities[rows] -= (self.velocities[rows] * normals).sum(dim=1, keepdim=True).clamp(max=0) * normals


def sort_by_cell(positions: Tensor, shape: tuple[int, int, int]) -> tuple[Tensor, Tensor]:
    """Return the permutation that sorts `positions` by cell, and the corresponding `starts`."""
    x, y, z = (positions + 0.5).int().unbind(1)
    cells = (x * shape[1] + y) * shape[2] + z
    counts = torch.bincount(cells + 1, minlength=math.prod(shape) + 1)
    return cells.argsort(stable=True), counts.cumsum(0, dtype=torch.int32)


def _compute_open_fractions(
    shape: tuple[int, int, int], obstacle: DistanceFunction, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the open fraction of each face, and the fill of each cell in a full tank."""
    axes = [torch.arange(size, dtype=torch.float32, device=device) for size in shape]
    centres = torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1)
    inside = functional.pad(torch.ones_like(centres[1:-1, 1:-1, 1:-1, 0]), (1,) * 6)
    faces = [
        (obstacle(centres - half) + 0.5).clamp(0, 1) * inside * inside.roll(1, axis)
        for axis, half in enumerate(0.5 * torch.eye(3, device=device))
    ]
    # A triangle filter on a cell gives each neighbour a weight of 1/8.
    capacity = (obstacle(centres) + 0.5).clamp(0, 1) * inside
    for axis in range(3):
        capacity = 0.75 * capacity + 0.125 * (capacity.roll(1, axis) + capacity.roll(-1, axis))
    return torch.stack(faces, dim=-1), capacity


def _sum_neighbourhood(field: Tensor) -> Tensor:
    """Sum `field` over 3x3x3 cells. Wrap-around affects only wall cells."""
    for axis in range(3):
        field = field + field.roll(1, axis) + field.roll(-1, axis)
    return field


def _extrapolate_faces(field: Tensor, pressure: PressureSolver, weights: Tensor) -> Tensor:
    """Extrapolate `field` to the faces without pressure that particles at the surface and on solids read."""
    extrapolated = torch.empty_like(field)
    launch_kernel(
        _extrapolate_faces_kernel, field[..., 0].numel(), field, pressure.gradient_scale, weights, extrapolated
    )
    return extrapolated


def _zero_wall_faces(field: Tensor) -> Tensor:
    for axis in range(3):
        field[..., axis].select(axis, 1).zero_()
        field[..., axis].select(axis, -1).zero_()
    return field
