"""The Lagrangian method on volumes: tracer particles that advect an edit."""

import numpy as np
import pytest
import torch
from scipy import ndimage

import volume_fixtures
from commands import run_command
from openvdb_reader import read_with_openvdb
from vfx_stylize import Volume, stylize
from vfx_stylize.kernels.cells import Cells
from vfx_stylize.temporal.tracers import Tracers
from volume_fixtures import (
    LOOK,
    RADIANS_PER_FRAME,
    SHAPE,
    get_densities,
    make_density,
    make_shot,
    measure_style_ratio,
    render_image,
)

CPU = torch.device("cpu")
LAGRANGIAN = LOOK | {"method": "lagrangian", "cone": 0}


def build_cells(dense):
    return Cells.from_volume(Volume.from_dense(dense), 1, CPU)


def sample_waves(cells, shift=0.0):
    x, y, _ = torch.tensor(cells.compute_world_positions()).float().T
    return (torch.sin((x - shift) / 1.3) + torch.cos(y / 5))[:, None]


def test_tracers_reconstruct_their_field_and_advect_it_without_blurring(device):
    cells, rng = Cells.from_volume(Volume.from_dense(np.ones((40, 12, 10))), 0, device), np.random.default_rng(0)
    tracers = Tracers.create_empty(cells, 1).fit_values(sample_waves(cells).to(device), rng)
    assert (tracers.reconstruct_field().cpu() - sample_waves(cells)).abs().max() < 0.06
    step, resampled = cells.positions.new_tensor([0.5, 0, 0]).expand(len(cells), 3), sample_waves(cells).to(device)
    for _ in range(16):
        tracers = tracers.advect_particles(step, cells, -step)
        resampled = cells.sample_grid(cells.to_grid(resampled), -step)
    downstream = (cells.positions[:, 0] > 16) & (cells.positions[:, 0] < 36)
    tracer_error, grid_error = (
        (each.cpu() - sample_waves(cells, 8))[downstream.cpu()].abs().mean()
        for each in (tracers.reconstruct_field(), resampled)
    )
    assert tracer_error < 0.1 * grid_error


def test_the_tracer_count_is_bounded_over_240_frames_of_inflow_compression_and_outflow():
    cells, rng = build_cells(make_density()), np.random.default_rng(0)
    outward = cells.positions - cells.positions.mean(0)
    step = outward * torch.tensor([-0.08, 0.03, -0.05]) + torch.tensor([0, 0.7, 0])
    tracers, counts = Tracers.create_empty(cells, 1), []
    for _ in range(240):
        tracers = tracers.advect_particles(step, cells, -step).fit_values(sample_waves(cells), rng)
        counts.append(len(tracers))
    assert max(counts) < 2 * len(cells)
    assert max(counts[200:]) < 1.05 * max(counts[20:60])
    assert (tracers.reconstruct_field() - sample_waves(cells)).abs().mean() < 0.1


def measure_drift(results, frame_gap):
    """The mean relative error between each frame's visible edit and the one `frame_gap` earlier, rotated onto it.

    The warp is one quintic spline look-up. The trilinear one in `measure_flicker` blurs, which adds to both errors.
    """
    edits = [(render_image(result) - render_image(make_density(frame)))[::-1].T for frame, result in enumerate(results)]
    x, y = np.indices(SHAPE[:2])
    centre = complex(*SHAPE[:2]) / 2
    origins = centre + (x + 1j * y - centre) * np.exp(-1j * RADIANS_PER_FRAME * frame_gap)
    errors = []
    for earlier, later in zip(edits[:-frame_gap], edits[frame_gap:], strict=True):
        warped = ndimage.map_coordinates(earlier, [origins.real, origins.imag], order=5)
        errors.append(np.linalg.norm(later - warped) / np.linalg.norm(later))
    return np.mean(errors)


def test_tracers_reduce_style_loss_with_less_drift_than_transport():
    source = make_shot(5)
    lagrangian, transport = (
        get_densities(stylize(source, **LAGRANGIAN | {"method": m})) for m in ("lagrangian", "transport")
    )
    assert measure_style_ratio(make_density(3), lagrangian[3]) < 0.4
    # Measured ratios: 0.78 to 0.86 at a gap of 1, and 0.53 to 0.69 at 4 (5 seeds; float32 and bfloat16).
    assert measure_drift(lagrangian, 1) < measure_drift(transport, 1)
    assert measure_drift(lagrangian, 4) < 0.85 * measure_drift(transport, 4)
    assert lagrangian[3].sum() == pytest.approx(make_density(3).sum(), rel=1e-3)


def test_a_frame_subset_equals_the_same_frames_of_the_full_shot():
    source, options = make_shot(18), LAGRANGIAN | {"steps": 2}
    whole, part = stylize(source, **options), stylize(source, **options, frames="12-13")
    assert np.array_equal(get_densities(whole[11:13]), get_densities(part))


def test_the_command_writes_a_vdb_and_strength_zero_is_the_identity(tmp_path):
    source = volume_fixtures.write_shot(tmp_path, 2)
    flags = ("--style", "swirls", "--method", "lagrangian", "--steps", 2)
    run_command("run", source, tmp_path / "look.#.vdb", *flags)
    run_command("run", source, tmp_path / "none.#.vdb", *flags, "--strength", 0)
    assert read_with_openvdb(tmp_path / "look.2.vdb")[0][0].values.sum() == pytest.approx(
        make_density(1).sum(), rel=1e-4
    )
    assert not np.allclose(volume_fixtures.read_density(tmp_path / "look.2.vdb"), make_density(1), atol=0.1)
    assert np.array_equal(volume_fixtures.read_density(tmp_path / "none.2.vdb"), make_density(1))
