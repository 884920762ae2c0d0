import gzip

import numpy as np
import pytest
from PIL import Image
from pxr import Usd, UsdGeom

import vfx_stylize
from cache_samples import save_and_open
from commands import run_command
from surface_fixtures import (
    LOOK,
    make_torus,
    measure_sphere,
    read_distances,
    write_bobj,
    write_houdini_mesh,
    write_level_sets,
)
from vfx_stylize import CacheError, StylizeError, stylize
from vfx_stylize.caches.formats import open_cache
from vfx_stylize.caches.houdini import document
from vfx_stylize.domains.mesh_apply import _prevent_flips
from vfx_stylize.fields.mesh import compute_vertex_normals
from vfx_stylize.fields.points import Points
from vfx_stylize.sources.mesh_source import MeshFrame

POSITIONS, NORMALS, QUADS = make_torus()
TRIANGLES = np.vstack([QUADS[:, :3], QUADS[:, [0, 2, 3]]])


def compute_face_normals(positions):
    first, second, third = positions.astype(float)[TRIANGLES.T]
    return np.cross(second - first, third - first)


def check_relief(source, result, normals=None):
    """`normals` are those of the result, for each point."""
    before, after = compute_face_normals(source), compute_face_normals(result)
    assert np.linalg.norm(result - source, axis=1).mean() > 0.3
    assert (np.vecdot(before, after) > 0).all()
    volumes = [np.vecdot(each[TRIANGLES[:, 0]], faces).sum() for each, faces in ((source, before), (result, after))]
    assert volumes[1] == pytest.approx(volumes[0], rel=0.005)
    if normals is not None:
        expected = np.zeros_like(result, float)
        np.add.at(expected, TRIANGLES, after[:, None])
        assert np.vecdot(normals, expected / np.linalg.norm(expected, axis=1, keepdims=True)).min() > 0.99


def test_a_blender_mesh_keeps_its_triangles_and_can_be_replaced(tmp_path):
    source, output = write_bobj(tmp_path / "in.bobj.gz", POSITIONS, NORMALS, TRIANGLES), tmp_path / "out.bobj.gz"
    stylize(source, output, **LOOK, save_edits=True)
    data, size = gzip.decompress(output.read_bytes()), 4 + POSITIONS.nbytes
    positions, normals = (np.frombuffer(data, "<f4", POSITIONS.size, start).reshape(-1, 3) for start in (4, size + 4))
    check_relief(POSITIONS, positions, normals)
    assert data[2 * size :].startswith(gzip.decompress(source.read_bytes())[2 * size :])
    assert vfx_stylize.info(output)["record"]["settings"]["grid"] == "mesh"
    for strength, expected in ((1, positions), (0, POSITIONS)):
        vfx_stylize.apply(source, output, tmp_path / "again.bobj.gz", strength=strength, threads=1)
        np.testing.assert_array_equal(open_cache(tmp_path / "again.bobj.gz").read_points().positions, expected)


def test_previews_and_reports_show_a_mesh(tmp_path):
    source = write_bobj(tmp_path / "in.bobj.gz", POSITIONS, NORMALS, TRIANGLES)
    result = write_bobj(tmp_path / "out.bobj.gz", POSITIONS + NORMALS * np.sin(POSITIONS[:, :1]), NORMALS, TRIANGLES)
    vfx_stylize.preview(source, result, output=tmp_path / "a.png", size=64, camera="top")
    assert np.asarray(Image.open(tmp_path / "a.png").convert("L")).mean() > 20
    run_command("report", source, result, "--output", tmp_path / "a.html", "--size=64", "--style=swirls")
    assert (tmp_path / "a.html").stat().st_size > 1000


def test_houdini_polygons_keep_attributes_and_velocities_follow(tmp_path):
    """The torus turns about z, so its relief adds to each point's speed."""
    sources, step = [], 0.08
    for number in range(3):
        cosine, sine = np.cos(step * number), np.sin(step * number)
        rotation = np.array([[cosine, sine, 0], [-sine, cosine, 0], [0, 0, 1]], "f4")
        sources.append(positions := POSITIONS @ rotation)
        attributes = {"v": np.cross([0, 0, 24 * step], positions).astype("f4"), "age": POSITIONS[:, 0]}
        write_houdini_mesh(tmp_path / f"in.{number}.bgeo", Points(positions, attributes), QUADS, NORMALS @ rotation)
    stylize(tmp_path / "in.#.bgeo", tmp_path / "out.#.bgeo", **LOOK)
    earlier, points, later = (open_cache(tmp_path / f"out.{number}.bgeo").read_points() for number in range(3))
    before, after = (document.read_document(tmp_path / f"{name}.1.bgeo") for name in ("in", "out"))
    vertex_points, normals = document.get_vertex_points(after), np.empty_like(NORMALS)
    normals[vertex_points] = document.get_attributes(after, "vertex")["N"].decode_numbers(QUADS.size)
    check_relief(sources[1], points.positions, normals)
    np.testing.assert_array_equal(vertex_points, document.get_vertex_points(before))
    np.testing.assert_array_equal(points.attributes["age"], POSITIONS[:, 0])
    expected = ((later.positions - sources[2]) - (earlier.positions - sources[0])) * 12
    actual = points.attributes["v"] - np.cross([0, 0, 24 * step], sources[1])
    assert np.corrcoef(expected.ravel(), actual.ravel())[0, 1] > 0.7


def test_a_deforming_usd_mesh_carries_its_relief_in_one_file(tmp_path):
    stage = Usd.Stage.CreateNew(str(tmp_path / "in.usdc"))
    mesh = UsdGeom.Mesh.Define(stage, "/torus")
    mesh.AddScaleOp().Set((-0.1, 0.1, 0.1))
    mesh.CreateFaceVertexCountsAttr([4] * len(QUADS))
    mesh.CreateFaceVertexIndicesAttr(QUADS.ravel().tolist())
    primvar = UsdGeom.PrimvarsAPI(mesh).CreatePrimvar("normals", mesh.GetNormalsAttr().GetTypeName(), "faceVarying")
    primvar.Set(NORMALS)
    primvar.SetIndices(QUADS.ravel().tolist())
    sources = [POSITIONS * np.float32([1 + 0.03 * time, 1, 1]) + np.float32(9 * time) for time in (0, 1)]
    for time, positions in enumerate(sources):
        mesh.GetPointsAttr().Set(positions, time)
    stage.Save()
    stylize(tmp_path / "in.usdc", tmp_path / "out.usdc", **LOOK)
    stage = Usd.Stage.Open(str(tmp_path / "out.usdc"))
    mesh, heights, normals = UsdGeom.Mesh.Get(stage, "/torus"), [], np.empty_like(NORMALS)
    for time, source in enumerate(sources):
        result = np.array(mesh.GetPointsAttr().Get(time))
        normals[QUADS.ravel()] = UsdGeom.PrimvarsAPI(mesh).GetPrimvar("normals").ComputeFlattened(time)
        check_relief(source, result, normals)
        np.testing.assert_allclose(mesh.GetExtentAttr().Get(time), [result.min(0), result.max(0)])
        heights.append(np.vecdot(result - source, NORMALS))
    assert np.corrcoef(heights)[0, 1] > 0.9
    assert list(mesh.GetFaceVertexIndicesAttr().Get(0)) == QUADS.ravel().tolist()


def test_an_open_mesh_beside_particles_moves_only_when_asked_for_and_keeps_its_seams(tmp_path):
    corners = POSITIONS[QUADS[: len(QUADS) // 2]].reshape(-1, 3)
    positions = np.vstack([corners, np.random.default_rng(0).random((300, 3), "f4") * 9])
    quads, source = np.arange(len(corners)).reshape(-1, 4), tmp_path / "in.bgeo"
    write_houdini_mesh(source, Points(positions, {"wet": (positions[:, 0] > 0).astype("f4")}), quads)
    assert vfx_stylize.stylize(source, tmp_path / "particles.bgeo", **LOOK, strength=0).grid is None
    stylize(source, tmp_path / "out.bgeo", **LOOK, grid="mesh", mask="wet")
    result = open_cache(tmp_path / "out.bgeo").read_points().positions
    distances = np.linalg.norm(result - positions, axis=1)
    assert distances[: len(corners)][corners[:, 0] > 3].mean() > 0.3
    assert not distances[len(corners) :].any()
    assert not distances[positions[:, 0] < -4].any()
    assert len(np.unique(result, axis=0)) == len(np.unique(positions, axis=0))


def test_a_usd_mesh_beside_particles_moves_only_when_asked_for(tmp_path):
    stage = Usd.Stage.CreateNew(str(source := tmp_path / "in.usdc"))
    mesh, dust = UsdGeom.Mesh.Define(stage, "/torus"), UsdGeom.Points.Define(stage, "/dust")
    mesh.CreateFaceVertexCountsAttr([4] * len(QUADS))
    mesh.CreateFaceVertexIndicesAttr(QUADS.ravel().tolist())
    particles = np.random.default_rng(0).random((300, 3), "f4")
    for time in (1, 2):
        mesh.GetPointsAttr().Set(POSITIONS, time)
        dust.GetPointsAttr().Set(particles, time)
    stage.Save()

    def read_positions(name, prim_path):
        output = Usd.Stage.Open(str(tmp_path / name))
        return np.array(output.GetAttributeAtPath(f"{prim_path}.points").Get(2))

    stylize(source, tmp_path / "dust.usdc", **LOOK, steps=2, cone=0, renderer="unlit")
    assert (read_positions("dust.usdc", "/dust") != particles).any()
    np.testing.assert_array_equal(read_positions("dust.usdc", "/torus"), POSITIONS)
    stylize(source, tmp_path / "mesh.usdc", **LOOK, grid="mesh", save_edits=True)
    check_relief(POSITIONS, result := read_positions("mesh.usdc", "/torus"))
    np.testing.assert_array_equal(read_positions("mesh.usdc", "/dust"), particles)
    vfx_stylize.apply(source, tmp_path / "mesh.usdc", tmp_path / "again.usdc", threads=1)
    np.testing.assert_array_equal(read_positions("again.usdc", "/torus"), result)
    mesh.GetPointsAttr().Set(POSITIONS, 3)
    stage.Save()
    with pytest.raises(CacheError, match="meshes have a time sample at 3"):
        stylize(source, tmp_path / "mesh.usdc", **LOOK, grid="mesh")


def test_a_polygon_soup_is_read_as_its_polygons_and_its_normals_turn(tmp_path):
    """Its corners share vertices, which are in reverse order here. The first quad is split into two triangles."""
    write_houdini_mesh(path := tmp_path / "in.geo", Points(POSITIONS, {"N": NORMALS}), QUADS)
    expected, rows = open_cache(path).read_triangles(), np.arange(len(POSITIONS), dtype="i4")
    corners = rows[::-1][np.concatenate([QUADS[0, [0, 3, 2, 0, 2, 1]], QUADS[1:, [0, 3, 2, 1]].ravel()])]
    soup = ["vertex", rows[::-1].copy(), "polyinfo", [[3, 4], [2, len(QUADS) - 1], corners]]
    geometry = document.read_document(path) | {"vertexcount": len(rows), "primitivecount": 1}
    geometry |= {"topology": ["pointref", ["indices", rows]], "primitives": [[["type", "PolySoup"], soup]]}
    document.write_document(path, geometry)
    np.testing.assert_array_equal((cache := open_cache(path)).read_triangles(), expected)
    moved = POSITIONS + NORMALS * np.sin(POSITIONS[:, :1] / 2)
    result = save_and_open(cache.with_point_attributes({"P": moved}), tmp_path / "out.bgeo")
    np.testing.assert_array_equal(result.read_triangles(), expected)
    assert np.vecdot(result.read_points().attributes["N"], compute_vertex_normals(moved, expected)).min() > 0.999
    soup[3][1][1] += 10**12
    document.write_document(path, geometry)
    with pytest.raises(CacheError, match="polygons of a soup"):
        open_cache(path).read_triangles()


def test_a_pattern_needs_no_picture_on_a_mesh_or_a_level_set(tmp_path):
    positions, normals, quads = make_torus(64, 25)
    write_houdini_mesh(tmp_path / "in.bgeo", Points(positions), quads)
    write_level_sets(tmp_path / "in.vdb", surface=(distances := measure_sphere((32, 24, 24), 14)))
    for extension in ("bgeo", "vdb"):
        stylize(tmp_path / f"in.{extension}", tmp_path / f"out.{extension}", pattern="net", steps=2, threads=1)
    assert abs(np.vecdot(open_cache(tmp_path / "out.bgeo").read_points().positions - positions, normals)).mean() > 0.05
    assert abs(read_distances(tmp_path / "out.vdb") - distances)[abs(distances) < 1].mean() > 0.05


def test_speed_vectors_of_another_mesh_are_refused(tmp_path):
    source = write_bobj(tmp_path / "fluid_mesh_0001.bobj.gz", POSITIONS, NORMALS, TRIANGLES)
    (tmp_path / "lVelMesh_0001.uni").write_bytes(gzip.compress(b"MD01" + bytes(288 + 12), 1))
    with pytest.raises(CacheError, match=r"lVelMesh_0001\.uni.*6,400 vertices"):
        open_cache(source).read_points()


def test_offsets_that_would_flip_triangles_are_reduced(tmp_path):
    mesh = MeshFrame.read(open_cache(write_bobj(tmp_path / "in.bobj.gz", POSITIONS, NORMALS, TRIANGLES)))
    offsets = _prevent_flips(mesh, np.random.default_rng(0).normal(0, 2, POSITIONS.shape))[mesh.row_vertices]
    assert (np.vecdot(compute_face_normals(POSITIONS), compute_face_normals(POSITIONS + offsets)) > 0).all()
    assert abs(offsets).mean() > 0.02


def test_bad_meshes_are_refused(tmp_path):
    source, output = tmp_path / "in.bobj.gz", tmp_path / "out.bobj.gz"
    for triangles, cause in ((TRIANGLES[:12], "Subdivide"), (TRIANGLES + 1, "outside its 6400 vertices")):
        with pytest.raises(CacheError, match=cause):
            stylize(write_bobj(source, POSITIONS, NORMALS, triangles), output, **LOOK)
    write_bobj(source, POSITIONS, NORMALS, TRIANGLES)
    for setting, cause in (({"mask": "wet"}, "no frame has"), ({"displacement": "offset"}, "--displacement")):
        with pytest.raises(StylizeError, match=cause):
            stylize(source, output, **LOOK, **setting)
    source.write_bytes(gzip.compress(gzip.decompress(source.read_bytes())[:-9]))
    with pytest.raises(CacheError, match=r"in\.bobj\.gz"):
        stylize(source, output, **LOOK)
    assert not output.exists()
