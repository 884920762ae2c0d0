"""The benchmark shot: a buoyant smoke jet, simulated at any size on any device."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

SIZES = {"small": (64, 96, 64), "medium": (128, 192, 128), "paper": (200, 300, 200), "hero": (400, 600, 400)}
SOLVER_SHAPE = (64, 96, 64)
WARM_UP_FRAMES = 70


def make_index_grid(shape: tuple[int, ...], device: torch.device) -> Tensor:
    axes = [torch.arange(n, device=device, dtype=torch.float32) for n in shape]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"))


def sample_field(field: Tensor, positions: Tensor) -> Tensor:
    """Trilinear look-up of field [c, x, y, z] at index positions [3, ...]; zero outside."""
    extent = positions.new_tensor(field.shape[1:]).view(3, 1, 1, 1) - 1
    grid = (positions * (2 / extent) - 1).flip(0).permute(1, 2, 3, 0)
    return F.grid_sample(field[None], grid[None], align_corners=True)[0]


def advect_maccormack(field: Tensor, velocity: Tensor, positions: Tensor) -> Tensor:
    forward = sample_field(field, positions - velocity)
    corrected = forward + 0.5 * (field - sample_field(forward, positions + velocity))
    high = F.max_pool3d(forward[None], 3, 1, 1)[0]
    low = -F.max_pool3d(-forward[None], 3, 1, 1)[0]
    return corrected.clamp(low, high)


def compute_curl(velocity: Tensor) -> Tensor:
    def differentiate(component: int, axis: int) -> Tensor:
        return (velocity[component].roll(-1, axis) - velocity[component].roll(1, axis)) / 2

    return torch.stack([differentiate(i, j) - differentiate(j, i) for i, j in ((2, 1), (0, 2), (1, 0))])


def compute_confinement_force(velocity: Tensor) -> Tensor:
    omega = compute_curl(velocity)
    gradient = torch.stack(torch.gradient(omega.square().sum(0).sqrt()))
    return torch.linalg.cross(gradient / (gradient.square().sum(0).sqrt() + 1e-6), omega, dim=0)


def project_divergence_free(velocity: Tensor) -> Tensor:
    axes = [torch.fft.fftfreq(n, device=velocity.device) for n in velocity.shape[1:]]
    wavenumbers = torch.stack(torch.meshgrid(*axes, indexing="ij"))
    spectrum = torch.fft.fftn(velocity, dim=(1, 2, 3))
    spectrum -= wavenumbers * (wavenumbers * spectrum).sum(0) / wavenumbers.square().sum(0).clamp_min(1e-12)
    spectrum[:, 0, 0, 0] = 0
    return torch.fft.ifftn(spectrum, dim=(1, 2, 3)).real


def compute_emission(positions: Tensor, frame: int) -> Tensor:
    width = positions.shape[1]
    centre = positions.new_tensor([0.5 + 0.08 * math.sin(frame / 6), 0.2, 0.5 + 0.05 * math.cos(frame / 9)])
    distance = (positions / width - centre.view(3, 1, 1, 1)).square().sum(0).sqrt()
    return ((0.13 - distance) / 0.03).clamp(0, 1)


def simulate_shot(
    size: str, frame_count: int, device: torch.device, seed: int = 0
) -> tuple[list[Tensor], list[Tensor]]:
    """Return each frame's density and the velocity that advects it to the next frame."""
    shape = SIZES[size]
    coarse, fine = make_index_grid(SOLVER_SHAPE, device), make_index_grid(shape, device)
    rng = torch.Generator().manual_seed(seed)
    velocity, heat = torch.zeros_like(coarse), torch.zeros_like(coarse[:1])
    density = torch.zeros_like(fine[:1])
    densities, velocities = [], []
    for frame in range(WARM_UP_FRAMES + frame_count):
        source = compute_emission(coarse, frame)
        noise = torch.randn(1, 3, 10, 15, 10, generator=rng).to(device)
        heat = torch.maximum(0.975 * sample_field(heat, coarse - velocity), source)
        velocity = 0.985 * sample_field(velocity, coarse - velocity)
        turbulence = 0.25 * heat * F.interpolate(noise, SOLVER_SHAPE, mode="trilinear")[0]
        velocity += 0.22 * compute_confinement_force(velocity) + turbulence
        velocity[1] += 0.17 * heat[0]
        velocity = project_divergence_free(velocity)
        fine_velocity = F.interpolate(velocity[None], shape, mode="trilinear")[0] * (shape[0] / SOLVER_SHAPE[0])
        density = torch.maximum(density, compute_emission(fine, frame))
        density = torch.where(density > 0.01, density, 0)
        if frame >= WARM_UP_FRAMES:
            densities.append(density[0])
            velocities.append(fine_velocity)
        density = 0.995 * advect_maccormack(density, fine_velocity, fine)
    return densities, velocities
