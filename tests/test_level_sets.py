import numpy as np
import pytest
import torch
from scipy import ndimage

import vfx_stylize
from commands import run_command
from emulated_cuda import emulate_cuda
from openvdb_reader import run_openvdb
from surface_fixtures import (
    BAND,
    BOX,
    LOOK,
    VOXELS,
    make_level_set,
    measure_box,
    measure_sphere,
    read_distances,
    write_level_sets,
)
from vfx_stylize import CacheError, SettingsError, Volume, stylize
from vfx_stylize.caches.formats import open_cache
from vfx_stylize.caches.vdb import write_vdb
from vfx_stylize.domains.level_set_apply import upload_level_set
from vfx_stylize.kernels.cells import DensityField
from vfx_stylize.kernels.distance import compute_fill
from vfx_stylize.methods.embossing import SurfaceFrame
from vfx_stylize.pipeline.inputs.parsing import resolve_settings
from vfx_stylize.render.camera import Camera
from vfx_stylize.render.factory import sample_lightings
from vfx_stylize.render.renderer import Medium
from vfx_stylize.settings import Settings
from vfx_stylize.temporal.flow import VelocityConvention
from vfx_stylize.temporal.frame_cache import FrameCache
from vfx_stylize.temporal.surface_motion import SurfaceMotion

POOL = measure_box((4.4, 4.4, 4.4), (58.6, 14.3, 42.6))
SHEET, DROPLET = measure_box((10, 38.2, 10), (54, 39.8, 38)), measure_sphere((52, 26, 12), 1.6)
BALL, PILLAR = measure_sphere((38, 26, 28), 8.2), measure_box((14, 2, 18), (22, 24, 26))
SCENE = np.minimum.reduce([np.maximum(POOL, -PILLAR), SHEET, DROPLET, BALL])
SPHERE = measure_sphere((26, 24, 24), 17)


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scene")
    write_level_sets(directory / "in.vdb", surface=SCENE, collision=PILLAR)
    stylize(directory / "in.vdb", directory / "out.vdb", strength=2, save_edits=True, **LOOK)
    return directory


def test_redistancing_recovers_a_sphere_from_a_distorted_field(device):
    band = upload_level_set(make_level_set(0.4 * SPHERE + 0.01 * SPHERE**3), None, 1, 5, device)
    expected = np.linalg.norm(band.cells.compute_world_positions() - (26, 24, 24), axis=1) - 17
    assert abs(band.distances.cpu().numpy() - expected)[abs(expected) < 4.5].max() < 0.25
    assert torch.allclose(band.normals[band.distances.abs() < 4].norm(dim=1), torch.ones(1, device=device))


def test_the_free_surface_takes_relief_and_the_band_holds_true_distances(scene):
    volume, result = open_cache(scene / "out.vdb").read_volume(0), read_distances(scene / "out.vdb")
    assert (result - SCENE)[30:54, 14, 10:20].std() > 0.5
    assert (abs(volume.values[~volume.active]) == BAND).all()
    assert (abs(volume.values[volume.active]) < BAND).all()
    fine = ndimage.zoom(result[24:57, 8:21, 8:25], (129 / 33, 49 / 13, 65 / 17), order=1)
    expected = ndimage.distance_transform_edt(fine < 0) + ndimage.distance_transform_edt(fine >= 0) - 0.5
    expected, actual = expected[16:-16:4, ::4, 16:-16:4] / 4, abs(fine[16:-16:4, ::4, 16:-16:4])
    assert abs(expected - actual)[actual < BAND].mean() < 0.15


def test_bodies_keep_their_volumes_and_openvdb_meshes_the_same_topology(scene):
    script = """
from collections import Counter
for name in ("in", "out"):
    grid = vdb.read(name + ".vdb", "surface")
    assert grid.gridClass == "level set"
    points, quads = grid.convertToQuads()
    edges = Counter(map(frozenset, np.stack([quads, np.roll(quads, 1, 1)], 2).reshape(-1, 2).tolist()))
    np.savez(name, points=points, quads=quads, edge_counts=list(edges.values()))
"""
    run_openvdb(script, scene)
    volumes, euler_numbers = [], []
    for mesh in (np.load(scene / f"{name}.npz") for name in ("in", "out")):
        assert (mesh["edge_counts"] == 2).all()
        euler_numbers.append(len(mesh["points"]) - len(mesh["edge_counts"]) + len(mesh["quads"]))
        a, b, c, d = mesh["points"].astype(float)[mesh["quads"].T]
        nearest = np.argmin([abs(each[*a.round().astype(int).T]) for each in (POOL, SHEET, DROPLET, BALL)], axis=0)
        nearest[(a[:, 1] < 15) & (nearest != 0)] = 0
        volumes.append(np.bincount(nearest, np.vecdot(a + b + c + d, np.cross(c - a, d - b))))
    assert euler_numbers[0] == euler_numbers[1]
    np.testing.assert_allclose(*volumes, rtol=0.03)


def test_sheets_droplets_walls_and_colliders_are_kept(scene):
    result = read_distances(scene / "out.vdb")
    assert ndimage.label(result < 0)[1] == 4
    assert (result[SHEET < 0] < 0).all()
    is_at_wall = (abs(POOL) < 1) & (VOXELS[..., 1] < 10)
    for is_kept in (is_at_wall, abs(DROPLET) < 1, (PILLAR < 0.6) & (abs(SCENE) < 0.6)):
        assert abs(result - SCENE)[is_kept].mean() < 0.05
    assert not (result[PILLAR < 0] < 0).any()
    collider = open_cache(scene / "out.vdb").read_volume(1).to_dense(BOX)
    np.testing.assert_allclose(collider, PILLAR.clip(-BAND, BAND), atol=1e-6)


def test_saved_edits_apply_again_under_a_mask(scene):
    vfx_stylize.apply(scene / "in.vdb", scene / "out.vdb", scene / "same.vdb", threads=1)
    np.testing.assert_array_equal(read_distances(scene / "same.vdb"), read_distances(scene / "out.vdb"))
    vfx_stylize.apply(scene / "in.vdb", scene / "out.vdb", scene / "half.vdb", mask="P.x:34..36", threads=1)
    change = read_distances(scene / "half.vdb") - read_distances(scene / "in.vdb")
    assert not change[:22].any()
    assert abs(change[36:]).max() > 1


@pytest.mark.parametrize("velocity", [(72, 0, 0), None])
def test_the_relief_rides_the_surface_and_a_frame_is_the_same_alone(tmp_path, velocity):
    for number in (1, 2, 3):
        write_level_sets(tmp_path / f"in.{number}.vdb", velocity, surface=np.roll(SPHERE, 3 * number, 0))
    stylize(tmp_path / "in.#.vdb", tmp_path / "out.#.vdb", **LOOK)
    first, last = (np.roll(read_distances(tmp_path / f"out.{n}.vdb"), -3 * n, 0) - SPHERE for n in (1, 3))
    assert np.corrcoef(first[abs(SPHERE) < 1], last[abs(SPHERE) < 1])[0, 1] > (0.8 if velocity else 0.5)
    if velocity:
        speeds = open_cache(tmp_path / "out.3.vdb").read_volume(1).to_dense(BOX)[..., 0]
        assert (speeds[read_distances(tmp_path / "out.3.vdb") < -0.5] > 70).mean() > 0.99
        stylize(tmp_path / "in.#.vdb", tmp_path / "alone.#.vdb", frames="3", **LOOK)
        np.testing.assert_array_equal(read_distances(tmp_path / "alone.3.vdb"), read_distances(tmp_path / "out.3.vdb"))


def test_a_scaled_level_set_returns_in_its_own_units_and_steps_refine_it(tmp_path):
    source = write_level_sets(tmp_path / "in.vdb", surface=SPHERE)
    stylize(source, tmp_path / "out.vdb", transform="1,2,3:0,0,0:0.07", steps=2, displacement="offset", **LOOK)
    volume, offsets = (open_cache(tmp_path / "out.vdb").read_volume(index) for index in (0, 1))
    assert (abs(volume.values[~volume.active]) == BAND).all()
    heights = np.vecdot(offsets.to_dense(BOX), VOXELS - (26, 24, 24))[abs(SPHERE) < 0.5] / 17
    assert heights.std() > 0.4
    assert abs(heights + (volume.to_dense(BOX) - SPHERE)[abs(SPHERE) < 0.5]).mean() < 0.25


@pytest.mark.skipif(torch.cuda.is_available(), reason="it emulates the device")
def test_cuda_branches_give_the_same_surface(scene):
    with emulate_cuda():
        stylize(scene / "in.vdb", scene / "cuda.vdb", style="swirls", contrast=LOOK["contrast"], strength=2)
    assert abs(read_distances(scene / "cuda.vdb") - read_distances(scene / "out.vdb")).mean() < 0.002


def test_empty_frames_pass_through(tmp_path):
    for number, distances in enumerate([SPHERE + 99, SPHERE, SPHERE + 99], 1):
        write_level_sets(tmp_path / f"in.{number}.vdb", surface=distances)
    stylize(tmp_path / "in.#.vdb", tmp_path / "out.#.vdb", **LOOK)
    assert [(read_distances(tmp_path / f"out.{n}.vdb") < 0).any() for n in (1, 2, 3)] == [False, True, False]
    assert (read_distances(tmp_path / "out.2.vdb") - SPHERE)[abs(SPHERE) < 1].std() > 0.3


@pytest.mark.parametrize(
    "setting", [{"upres": 2}, {"renderer": "lit"}, {"method": "lagrangian"}, {"mode": "gain"}, {"model": "swirls"}]
)
def test_settings_for_smoke_are_refused(scene, setting):
    with pytest.raises(SettingsError, match=f"^{next(iter(setting))}: .*stylized as a surface"):
        stylize(scene / "in.vdb", scene / "refused.vdb", **LOOK, **setting)


def test_training_refuses_a_surface(scene):
    with pytest.raises(CacheError, match="it holds a surface"):
        vfx_stylize.train(scene / "in.vdb", output=scene / "model.safetensors", style="swirls")


def test_ambiguous_and_stretched_level_sets_are_refused(tmp_path):
    with pytest.raises(CacheError, match=r"ambiguous.*'oil', 'water'.*--grid"):
        stylize(write_level_sets(tmp_path / "two.vdb", oil=BALL, water=POOL), tmp_path / "out.vdb", **LOOK)
    ball = make_level_set(BALL)
    stretched = Volume(ball.origins, ball.values, ball.active, np.diag([1.0, 2, 1, 1]), BAND)
    write_vdb(tmp_path / "stretched.vdb", [("surface", stretched)], classes=["level set"])
    with pytest.raises(CacheError, match="expected cubes"):
        stylize(tmp_path / "stretched.vdb", tmp_path / "out.vdb", **LOOK)
    assert not (tmp_path / "out.vdb").exists()


def test_the_sample_surface_encloses_its_particles(tmp_path):
    run_command("sample", "liquid", tmp_path, "--particles=2000", "--frames=1", "--surface")
    frame, positions = (
        vfx_stylize.read(tmp_path / "surface.0001.vdb"),
        vfx_stylize.read(tmp_path / "liquid.0001.bgeo.sc")["P"],
    )
    surface = frame["surface"]
    assert surface.is_level_set
    assert frame["vel"].values.any()
    distances = surface.to_dense(((-20, -20, -20), (20, 20, 20)))
    assert (distances[*(positions / surface.voxel_size + 20).round().astype(int).T] < 0).mean() > 0.85
    assert (distances < 0).sum() == pytest.approx(2000, rel=0.4)


@pytest.mark.parametrize("step_fraction", [1.0, 0.5], ids=["instantaneous", "mean"])
def test_motion_follows_a_falling_drop_whichever_velocity_is_stored(step_fraction):
    """The drop falls from rest by one voxel. A frame stores the velocity at `step_fraction` of its last step."""

    def upload_frame(index):
        band = upload_level_set(make_level_set(np.roll(SPHERE, -index, 1)), None, 1, 4, torch.device("cpu"))
        velocity = torch.tensor([0, -2 * (index - 1 + step_fraction), 0]).repeat(len(band.cells), 1)
        field = DensityField(band.cells, compute_fill(band.distances))
        return SurfaceFrame(field, index, velocity, band=band, wall_weights=torch.ones_like(band.distances))

    motion = SurfaceMotion(FrameCache(), upload_frame, VelocityConvention(1.0, stored_after=True))
    offsets = motion.load_offsets(1, -1)[motion.load_frame(1).band.distances.abs() < 1]
    assert offsets.mean(0).tolist() == pytest.approx([0, 1, 0], abs=0.1)


def test_the_optimiser_shades_a_surface_as_lambert_does_under_varied_lights():
    band = upload_level_set(make_level_set(SPHERE), None, 1, 4, torch.device("cpu"))
    medium, is_surface = Medium(band.cells, torch.sigmoid(-2 * band.distances)), band.distances.abs() < 0.5
    settings = resolve_settings(Settings(renderer="liquid")).render
    renderers = sample_lightings(settings, Camera(), 1.0, 180, np.random.default_rng(0))
    directions = torch.tensor([renderer.lights[0].direction for renderer in renderers])
    assert directions[:, ::2].amin(0).max() < -0.5 < 0.5 < directions[:, ::2].amax(0).min()
    for renderer, direction in zip(renderers, directions, strict=True):
        cosines = (band.normals @ -direction).clamp_min(0)
        expected = renderer.albedo * (renderer.sky_radiance + renderer.lights[0].intensity / (4 * np.pi) * cosines)
        assert (renderer.shade_cells(medium)[1][:, 0] - expected)[is_surface].abs().mean() < 0.02
