"""Real Blender bakes a smoke with Adaptive Domain and Noise, and a liquid, and loads the stylized caches."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage
from scipy.spatial import KDTree

import vfx_stylize
from benchmarks.yardstick.style import PIXELS_PER_VOXEL, StyleDistance
from conftest import require_executable
from march_twins import make_ball
from puff_fixtures import open_pattern

PATTERN = "data/fluid_data_####.vdb"
PIXEL_SIZE = 4 / 64
DOMAIN_VIEW_CORNER = (0.5, 0)
"""The world x and z of the lower left corner of the domain's renders in blender_scene.py."""


def run_blender(action, directory, script_name="blender_scene.py"):
    """Blender's Python takes its libraries from the first python3 on PATH. Noise writes to the working directory."""
    blender = require_executable("Blender", "blender", "Run apt-get install blender python3-numpy")
    script = Path(__file__).with_name(script_name)
    options = [
        "--background",
        "--factory-startup",
        "--threads",
        "1",
        "--python-exit-code",
        "1",
        "--python-use-system-env",
    ]
    environment = {"PATH": os.defpath, "HOME": str(directory), "PYTHONPATH": str(script.parent)}
    command = [blender, *options, "--python", script, "--", action, directory]
    result = subprocess.run(command, env=environment, cwd=directory, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("blender")
    run_blender("bake", directory)
    vfx_stylize.stylize(directory / "cache" / PATTERN, directory / "look" / PATTERN, style="swirls", steps=12)
    run_blender("render", directory)
    return directory


@pytest.mark.parametrize("client", ["domain", "object"])
def test_render_changes_where_the_smoke_is(client, directory):
    before, after = (np.load(directory / f"{client}-{name}.npy") for name in ("cache", "look"))
    is_smoke, change = before[..., 3] > 0.5, (after - before)[..., 0]
    assert is_smoke.sum() > 200
    # Both renders have the same samples, so an unchanged cache gives 0. The blur removes what is only sampling noise.
    assert np.abs(ndimage.gaussian_filter(change, 1))[is_smoke].mean() > 0.07 * before[..., 0][is_smoke].mean()
    assert not change[ndimage.distance_transform_edt(before[..., 3] == 0) > 8].any()
    assert after[..., 3].sum() == pytest.approx(before[..., 3].sum(), rel=0.25)


def test_cache_is_placed_where_blender_renders_it(directory):
    (density,) = open_pattern(directory / "cache" / PATTERN).source.read_density(2)
    alpha = np.load(directory / "domain-cache.npy")[..., 3]
    rows, columns, depths = np.indices((*alpha.shape, 80)) + 0.5
    x, z = np.add(DOMAIN_VIEW_CORNER, PIXEL_SIZE * np.stack([columns, rows], -1)).transpose(3, 0, 1, 2)
    world = np.stack([x, PIXEL_SIZE * (depths - 40), z, np.ones_like(x)])
    indices = np.tensordot(np.linalg.inv(density.world_from_index), world, 1)[:3]
    samples = ndimage.map_coordinates(density.to_dense(((0, 0, 0), (47, 47, 47))), indices, order=1)
    expected_alpha = 1 - np.exp(-8 * PIXEL_SIZE * samples.sum(axis=2))
    offset = np.subtract(ndimage.center_of_mass(alpha), ndimage.center_of_mass(expected_alpha))
    assert np.abs(offset).max() * PIXEL_SIZE < density.voxel_size.min() / 4
    assert np.abs(alpha - expected_alpha).sum() < 0.1 * alpha.sum()


def test_domain_loads_stylized_particles_and_meshes_them(tmp_path):
    run_blender("bake", tmp_path, "blender_liquid_scene.py")
    vfx_stylize.stylize(tmp_path / "cache" / PATTERN, tmp_path / "look" / PATTERN, style="swirls", steps=3, cone=0)
    run_blender("load", tmp_path, "blender_liquid_scene.py")
    before, after = (np.load(tmp_path / f"{name}.npz") for name in ("cache", "look"))
    for name, loaded in (("cache", before), ("look", after)):
        positions = open_pattern(tmp_path / name / PATTERN).source.read_frame(2).positions
        np.testing.assert_allclose(loaded["particles"], positions, atol=1e-3)
    assert len(after["particles"]) == len(before["particles"]) > 5000
    assert np.quantile(KDTree(before["vertices"]).query(after["vertices"])[0], 0.9) > 0.02


def test_domain_loads_a_stylized_mesh_with_its_speed_vectors(tmp_path):
    run_blender("bake-mesh", tmp_path, "blender_liquid_scene.py")
    source, output = (tmp_path / name / "mesh/fluid_mesh_####.bobj.gz" for name in ("cache", "relief"))
    vfx_stylize.stylize(source, output, style="swirls", frames="3")
    run_blender("load-mesh", tmp_path, "blender_liquid_scene.py")
    loaded, shot = np.load(tmp_path / "relief.npz"), open_pattern(source)
    before, after = shot.source.read_frame(2).points, open_pattern(output).source.read_frame(0).points
    np.testing.assert_allclose(loaded["vertices"], after.positions, atol=1e-3)
    assert np.linalg.norm(after.positions - before.positions, axis=1).max() > 0.02
    velocities = after.attributes["v"]
    assert (velocities != before.attributes["v"]).any()
    scale = np.linalg.norm(loaded["velocities"]) / np.linalg.norm(velocities)
    np.testing.assert_allclose(loaded["velocities"], scale * velocities, atol=1e-4)
    free_fall_speed = -before.attributes["v"][:, 2].min() * shot.settings.overrides.velocity_scale
    assert free_fall_speed == pytest.approx(9.81 * 3 / 24, rel=0.05)


def test_the_default_look_shows_in_cycles_from_the_front_and_the_side(tmp_path):
    """An image has one pixel for each voxel, and the default style size is 96 voxels."""
    billows = [(27, (40.0, 47, 40)), (19, (28.0, 24, 32)), (18, (54.0, 26, 49))]
    density = torch.stack([make_ball((80,) * 3, radius, 4, centre) for radius, centre in billows]).amax(0)
    volume = vfx_stylize.Volume.from_dense(density, voxel_size=4 / 80, first_index=(-40,) * 3)
    vfx_stylize.write(tmp_path / "source.vdb", {"density": volume})
    vfx_stylize.stylize(tmp_path / "source.vdb", tmp_path / "look.vdb", style="swirls")
    run_blender("turntable", tmp_path)

    def load_image(name):
        pixels = torch.tensor(np.load(tmp_path / f"{name}.npy"), dtype=torch.float32).flip(0).movedim(2, 0)[None]
        pixels = F.interpolate(pixels, scale_factor=PIXELS_PER_VOXEL, mode="bilinear")
        return pixels[:, :1].clamp(0, 1) ** (1 / 2.2), (pixels[:, 3:] > 0.5).float()

    distance = StyleDistance("swirls", width_voxels=96)
    for yaw in (0, 110):
        (before, mask), (after, _) = load_image(f"source-{yaw}"), load_image(f"look-{yaw}")
        exposure = distance.style_mean / before[mask > 0].mean()
        assert distance(exposure * after, mask) < 0.75 * distance(exposure * before, mask)
