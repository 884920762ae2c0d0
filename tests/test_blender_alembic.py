"""Blender exports the Alembic input and loads the outputs. Debian's build lacks Alembic, so this uses `bpy`."""

import os
import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest

import vfx_stylize
from conftest import require_executable
from surface_fixtures import LOOK, make_torus, write_houdini_mesh
from vfx_stylize.caches.cache import CacheContents
from vfx_stylize.caches.formats import open_cache, write_cache
from vfx_stylize.fields.mesh import compute_vertex_normals
from vfx_stylize.fields.points import Points
from vfx_stylize.sources.camera_files import read_cameras

BPY_PYTHON = os.environ.get("BPY_PYTHON", str(Path(__file__).parents[1] / ".bpy/bin/python"))
FRAMES, FPS = (1001, 1002), 25
Z_UP_FROM_Y_UP = np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]])


def run_bpy(action, directory, result_name):
    python = require_executable("Blender's bpy", BPY_PYTHON, "Run sh tools/setup.sh bpy, or set BPY_PYTHON")
    command = [python, "-I", Path(__file__).with_name("blender_alembic_scene.py"), action, directory]
    result = subprocess.run(command, env={"HOME": str(directory)}, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
    return pickle.loads((directory / f"{result_name}.pickle").read_bytes())


def make_dust(frame):
    values = np.random.default_rng(frame).random((frame - 990, 10), "f4")
    return Points(values[:, :3], {"v": values[:, 3:6], "Cd": values[:, 6:9], "pscale": values[:, 9]})


def make_mesh(frame):
    positions, normals, quads = make_torus(frame - 985, 12)
    return Points(positions, {"v": normals}), quads


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """Return the directory, the scene that Blender exported, and what it loaded from each of our archives."""
    directory = tmp_path_factory.mktemp("alembic")
    exported = run_bpy("export", directory, "exported")
    vfx_stylize.stylize(directory / "shot.abc", directory / "look/shot.abc", **LOOK, fps=FPS)
    for frame in FRAMES:
        write_cache(directory / f"dust.{frame}.bgeo", CacheContents(points=make_dust(frame)))
        write_houdini_mesh(directory / f"mesh.{frame}.bgeo", *make_mesh(frame))
    for name in ("dust", "mesh"):
        vfx_stylize.stylize(directory / f"{name}.#.bgeo", directory / f"look/{name}.abc", **LOOK, strength=0, fps=FPS)
    return directory, exported, run_bpy("load", directory / "look", "loaded")


@pytest.mark.parametrize("frame", FRAMES)
def test_a_stylized_mesh_loads_with_its_polygons_uvs_normals_and_camera(scenes, frame):
    directory, exported, loaded = scenes
    before, after = exported[frame]["MESH"], loaded["shot"][frame]["MESH"]
    for path, expected in (("shot.abc", before), ("look/shot.abc", after)):
        cache = open_cache(directory / path, time=frame)
        assert ("/Torus/Torus", ".geom", "N") in cache.archive.properties
        positions = cache.read_points().positions @ Z_UP_FROM_Y_UP.T
        np.testing.assert_allclose(positions, expected["position"], atol=1e-5)
        normals = compute_vertex_normals(positions, cache.read_triangles())[np.ravel(expected["polygons"])]
        assert np.vecdot(normals, expected["corner_normals"]).min() > 0.98
    assert np.linalg.norm(np.subtract(after["position"], before["position"]), axis=1).mean() > 0.01
    assert (after["polygons"], after["UVMap"]) == (before["polygons"], before["UVMap"])
    np.testing.assert_allclose(
        loaded["shot"][frame]["CAMERA"]["matrix"], exported[frame]["CAMERA"]["matrix"], atol=1e-5
    )


@pytest.mark.parametrize("frame", FRAMES)
def test_new_points_and_meshes_load_with_changing_counts(scenes, frame):
    dust, expected = scenes[2]["dust"][frame]["POINTCLOUD"], make_dust(frame)
    np.testing.assert_allclose(dust["position"], expected.positions @ Z_UP_FROM_Y_UP.T, atol=1e-6)
    np.testing.assert_allclose(dust["velocity"], expected.attributes["v"] @ Z_UP_FROM_Y_UP.T, atol=1e-6)
    np.testing.assert_allclose(dust["radius"], expected.attributes["pscale"], atol=1e-6)
    np.testing.assert_allclose(np.array(dust["Cd"])[:, :3], expected.attributes["Cd"], atol=1e-6)
    mesh, (expected, quads) = scenes[2]["mesh"][frame]["MESH"], make_mesh(frame)
    np.testing.assert_allclose(mesh["position"], expected.positions @ Z_UP_FROM_Y_UP.T, atol=1e-5)
    np.testing.assert_allclose(mesh["velocity"], outward := expected.attributes["v"] @ Z_UP_FROM_Y_UP.T, atol=1e-6)
    assert len(mesh["polygons"]) == 2 * len(quads)
    assert np.vecdot(outward[np.ravel(mesh["polygons"])], mesh["corner_normals"]).min() > 0.8


@pytest.mark.parametrize("frame", FRAMES)
def test_a_camera_has_blender_s_pose_and_frame(scenes, frame):
    (track,), expected = read_cameras(f"{scenes[0]}/shot.abc:/camera"), scenes[1][frame]["CAMERA"]
    matrix, tangents = np.array(expected["matrix"]), np.array(expected["tangents"])
    pose = track.align_up_axis("z").interpolate_pose(frame)
    np.testing.assert_allclose([*pose.axes, pose.position], matrix[:3].T, atol=1e-5)
    np.testing.assert_allclose(pose.window, np.transpose([tangents.min(0), tangents.max(0)]).ravel(), atol=1e-6)
    position = track.align_up_axis("y").interpolate_pose(frame).position
    np.testing.assert_allclose(Z_UP_FROM_Y_UP @ position, matrix[:3, 3], atol=1e-5)
