"""Alembic archives as inputs and outputs. The library's schema classes write the inputs and check the outputs."""

import os
import subprocess
import sys

import imath
import numpy as np
import pytest
from alembic3d import Abc, AbcGeom, Util
from alembic3d.AbcCoreAbstract import MetaData, TimeSampling

import vfx_stylize
from cache_samples import assert_same_points, make_points, save_and_open, write_and_open
from commands import run_command
from surface_fixtures import LOOK, make_torus, write_houdini_mesh
from vfx_stylize.caches.cache import CacheContents
from vfx_stylize.caches.formats import merge_frames, open_cache, write_cache
from vfx_stylize.errors import CacheError, OutputError, SettingsError
from vfx_stylize.fields.points import Points
from vfx_stylize.sources.camera_files import read_cameras, read_scene

QUICK = {"style": "swirls", "steps": 2, "cone": 0, "renderer": "unlit", "fps": 30}
START = np.random.default_rng(0).normal(0, 0.3, (600, 3)).astype(np.float32)
TORUS, _, QUADS = make_torus(64, 25)
FRAMES, FPS = [1001, 1002, 1003], 30
WRAP, SCOPE = Abc.WrapExistingFlag.kWrapExisting, AbcGeom.GeometryScope
LARGE_ID = 123_456_789


def get_positions(frame):
    """Particles are born on each frame."""
    return START[: 500 + 20 * (frame % 10)] + np.float32([0, 0.05 * (frame % 10), 0])


def make_integers(values):
    return imath.IntArrayFromBuffer(np.ascontiguousarray(values, "i4").ravel())


def write_shot(path):
    """Dust under a transform, an instance of it, a still mesh, a camera and user properties."""
    archive = Abc.CreateArchiveWithInfo(str(path), "a test", "its description", MetaData())
    sampling = archive.addTimeSampling(TimeSampling(1 / FPS, FRAMES[0] / FPS))
    root_bounds = Abc.OBox3dProperty(archive.getTop().getProperties(), ".childBnds", sampling)
    parent = AbcGeom.OXform(archive.getTop(), "shot", sampling)
    dust = AbcGeom.OPoints(parent, "dust", sampling).getSchema()
    colour = AbcGeom.OC3fGeomParam(dust.getArbGeomParams(), "Cd", False, SCOPE.kConstantScope, 1)
    colour.set(AbcGeom.OC3fGeomParamSample(imath.C3fArray(imath.Color3f(1, 0, 0), 1), SCOPE.kConstantScope))
    Abc.OStringProperty(dust.getUserProperties(), "artist").setValue("Zoë")
    Abc.OHalfArrayProperty(dust.getUserProperties(), "weights").setValue(imath.FloatArray(0.5, 3))
    camera = AbcGeom.OCamera(parent, "camera", sampling).getSchema()
    for frame in FRAMES:
        transform, lens = AbcGeom.XformSample(), AbcGeom.CameraSample()
        transform.setTranslation(imath.V3d(frame - 1000, 0, 0))
        transform.setScale(imath.V3d(2, 2, 2))
        parent.getSchema().set(transform)
        lens.setFocalLength(frame - 965)
        camera.set(lens)
        sample, positions = AbcGeom.OPointsSchemaSample(), imath.V3fArrayFromBuffer(get_positions(frame))
        sample.setPositions(positions)
        ids = make_integers(LARGE_ID + np.arange(len(positions)))  # A sample holds no reference to it.
        sample.setIds(ids)
        dust.set(sample)
        root_bounds.setValue(imath.Box3d(imath.V3d(-99, 0, 0), imath.V3d(0, 0, 0)))
    arrays = imath.V3fArrayFromBuffer(TORUS), make_integers(QUADS[:, ::-1]), make_integers([4] * len(QUADS))
    AbcGeom.OPolyMesh(archive.getTop(), "torus").getSchema().set(AbcGeom.OPolyMeshSchemaSample(*arrays))
    AbcGeom.OXform(archive.getTop(), "copy").addChildInstance(parent.getChild("dust"), "dust")
    return path


def find_object(path, name):
    current = Abc.IArchive(str(path)).getTop()
    for part in name.split("/"):
        current = current.getChild(part)
    return current


def read_samples(path, name="shot/dust", schema_class=AbcGeom.IPoints, fps=FPS):
    """Return the positions by frame, and check the bounds."""
    schema, samples = schema_class(find_object(path, name), WRAP).getSchema(), {}
    for index in range(schema.getNumSamples()):
        sample = schema.getValue(index)
        samples[round(schema.getTimeSampling().getSampleTime(index) * fps, 6)] = rows = np.array(sample.getPositions())
        if len(rows):
            box = sample.getSelfBounds()
            np.testing.assert_allclose([tuple(box.min()), tuple(box.max())], [rows.min(0), rows.max(0)])
    return samples


def assert_same_objects(path, other, *names):
    for name in names:
        assert find_object(path, name).getPropertiesHash() == find_object(other, name).getPropertiesHash() != ""


@pytest.fixture(scope="module")
def shot(tmp_path_factory):
    directory = tmp_path_factory.mktemp("alembic")
    source, output = write_shot(directory / "shot.abc"), directory / "look/shot.abc"
    vfx_stylize.stylize(source, output, save_edits=True, **QUICK)
    return source, output


def test_points_are_read_in_world_space_at_frame_numbers(shot):
    cache = open_cache(shot[0], time=1002)
    assert cache.sample_times == tuple(FRAMES)
    np.testing.assert_allclose(cache.read_points().positions, 2 * get_positions(1002) + (2, 0, 0), atol=1e-6)
    assert cache.read_points().attributes["Cd"].tolist() == [[1, 0, 0]] * 540


def test_every_sample_is_stylized_and_the_rest_is_kept(shot):
    source, output = shot
    samples, top = read_samples(output), Abc.IArchive(str(output)).getTop()
    assert list(samples) == FRAMES
    for index, (frame, positions) in enumerate(samples.items()):
        assert 1e-3 < np.linalg.norm(positions - get_positions(int(frame)), axis=1).mean() < 0.3
        box = top.getProperties().getProperty(".childBnds").getValue(index)
        assert box.min().x == -99
        np.testing.assert_allclose(tuple(box.max()), 2 * positions.max(0) + (index + 1, 0, 0), atol=1e-5)
    assert_same_objects(source, output, "shot", "shot/camera", "torus")
    assert find_object(output, "copy/dust").instanceSourcePath() == "/shot/dust"
    user = AbcGeom.IPoints(find_object(output, "shot/dust"), WRAP).getSchema().getUserProperties()
    assert user.getProperty("artist").getValue() == "Zoë"
    assert user.getProperty("weights").getDataType().getPod() == Util.POD.kFloat16POD
    assert Abc.GetArchiveInfo(top.getArchive())["userDescription"] == "its description"
    assert vfx_stylize.info(output)["record"]["settings"]["style"] == "swirls"
    assert vfx_stylize.status(output).finished == tuple(FRAMES)


def test_apply_writes_some_of_the_samples(shot, tmp_path):
    vfx_stylize.apply(*shot, tmp_path / "half.abc", strength=0.5, frames="1002-1003")
    half, full = read_samples(tmp_path / "half.abc"), read_samples(shot[1])
    assert list(half) == [1002, 1003]
    np.testing.assert_allclose(half[1002], (full[1002] + get_positions(1002)) / 2, atol=1e-5)


def test_a_mesh_beside_particles_moves_when_asked_for(shot, tmp_path):
    vfx_stylize.stylize(shot[0], output := tmp_path / "out.abc", **LOOK, grid="mesh", frames="1001-1002")
    samples = read_samples(output, "torus", AbcGeom.IPolyMesh)
    assert list(samples) == [1001, 1002]
    assert np.linalg.norm(samples[1002] - TORUS, axis=1).mean() > 0.3
    assert_same_objects(shot[0], output, "shot/dust")


def test_a_copy_is_exact_and_another_program_s_file_is_not_replaced(shot, tmp_path):
    run_command("convert", shot[0], tmp_path / "copy.abc")
    assert_same_objects(shot[0], tmp_path / "copy.abc", "shot", "shot/dust", "shot/camera", "torus")
    with pytest.raises(OutputError, match="it exists and is not"):
        vfx_stylize.convert(shot[0], write_shot(tmp_path / "other.abc"))


@pytest.mark.parametrize("name", ["dust.####.abc", "dust.####.bgeo.sc", "dust.usdc"])
def test_convert_splits_and_merges_samples(name, shot, tmp_path):
    vfx_stylize.convert(shot[0], tmp_path / name)
    vfx_stylize.convert(tmp_path / name, tmp_path / "merged.abc")
    assert open_cache(tmp_path / "merged.abc").sample_times == tuple(FRAMES)
    for frame in FRAMES:
        actual, expected = (open_cache(path, time=frame).read_points() for path in (tmp_path / "merged.abc", shot[0]))
        assert_same_points(actual, expected)


def test_new_files_keep_attributes_of_each_kind(tmp_path):
    columns = np.random.default_rng(0).random((50, 5), "f4")
    attributes = {"uv": columns[:, :2], "Cd": columns[:, :3], "orient": columns[:, :4], "age": columns[:, 0]}
    points = make_points().with_attributes(attributes | {"pscale": columns[:, 1], "cell": (9 * columns).astype("i4")})
    assert_same_points((cache := write_and_open(tmp_path / "a.ABC", points=points)).read_points(), points)
    changes = {name: 2 * values for name, values in points.attributes.items()}
    actual = save_and_open(cache.with_point_attributes(changes), tmp_path / "b.abc").read_points()
    assert_same_points(actual, points.with_attributes(changes))


def test_frames_may_be_empty_or_lack_an_attribute(tmp_path):
    frames = [Points(START[:0]), Points(START[:3], {"age": np.ones(3, "f4")}), Points(START[:2])]
    for number, points in enumerate(frames, 1):
        write_cache(tmp_path / f"dust.{number}.bgeo", CacheContents(points=points))
    vfx_stylize.convert(tmp_path / "dust.#.bgeo", tmp_path / "dust.abc")
    actual = [open_cache(tmp_path / "dust.abc", time=time).read_points() for time in (1, 2, 3)]
    assert [(len(each), len(each.attributes.get("age", ()))) for each in actual] == [(0, 0), (3, 3), (2, 0)]
    write_houdini_mesh(tmp_path / "dust.2.bgeo", Points(TORUS), QUADS)
    vfx_stylize.convert(tmp_path / "dust.#.bgeo", tmp_path / "mesh.abc", frames="1-2")
    meshes = [open_cache(tmp_path / "mesh.abc", time=time) for time in (1, 2)]
    assert [len(each.read_triangles()) for each in meshes] == [0, 2 * len(QUADS)]


@pytest.mark.parametrize("is_merged", [False, True])
def test_a_constant_colour_is_overridden_in_one_frame(is_merged, shot, tmp_path):
    changes, output = {"Cd": np.ones_like(get_positions(1002))}, tmp_path / "out.abc"
    if is_merged:
        for frame in FRAMES:
            cache = open_cache(shot[0]).select_sample(frame)
            save_and_open(cache.with_point_attributes(changes if frame == 1002 else {}), tmp_path / f"{frame}.abc")
        merge_frames(output, {frame: tmp_path / f"{frame}.abc" for frame in FRAMES}, shot[0], 24)
    else:
        save_and_open(open_cache(shot[0], time=1002).with_point_attributes(changes), output)
    parameters = AbcGeom.IPoints(find_object(output, "shot/dust"), WRAP).getSchema().getArbGeomParams()
    colour = AbcGeom.IC3fGeomParam(parameters, "Cd")
    samples = [colour.getExpandedValue(index).getVals() for index in range(3)]
    assert colour.getScope() == SCOPE.kVaryingScope
    assert [(len(each), each[7][1]) for each in samples] == [(520, 0), (540, 1), (560, 0)]


@pytest.mark.parametrize("frames", [[1, 1.5, 2], [1, 2, 5]])
def test_subframes_and_uneven_frames_keep_their_times(frames, tmp_path):
    paths = {frame: write_and_open(tmp_path / f"{frame}.abc", points=make_points()).path for frame in frames}
    merge_frames(tmp_path / "out.abc", paths, None, 23.976)
    assert list(read_samples(tmp_path / "out.abc", "points", fps=23.976)) == frames
    assert open_cache(tmp_path / "out.abc").sample_times == tuple(frames)


def test_ids_that_the_bindings_would_truncate_are_refused(shot, tmp_path):
    """The bindings cannot write such ids, so the bytes of the first are patched, with the digest before them."""
    data = bytearray(shot[0].read_bytes())
    start = data.index(np.uint64([LARGE_ID, LARGE_ID + 1]).tobytes())
    data[start + 5], data[start - 1] = 1, data[start - 1] ^ 1
    (tmp_path / "in.abc").write_bytes(data)
    with pytest.raises(CacheError, match=r"in\.abc.*\.pointIds of /shot/dust has integers that need over 32 bits"):
        save_and_open(open_cache(tmp_path / "in.abc"), tmp_path / "out.abc")
    assert [path.name for path in tmp_path.iterdir()] == ["in.abc"]


def test_cameras_are_sampled_in_world_space(shot):
    (track,) = read_cameras(str(shot[0]))
    assert (track.name, track.frames) == ("/shot/camera", tuple(FRAMES))
    pose = track.align_up_axis("z").interpolate_pose(1001)
    np.testing.assert_allclose([*pose.axes, pose.position], [*np.eye(3), (1, 0, 0)], atol=1e-12)
    np.testing.assert_allclose(pose.window, [-0.5, 0.5, -1 / 3, 1 / 3])


def test_bad_archives_are_refused(shot, tmp_path):
    (short := tmp_path / "short.abc").write_bytes(shot[0].read_bytes()[:5000])
    with pytest.raises(CacheError, match="damaged or cut short"):
        open_cache(short)
    (dangling := tmp_path / "dangling.abc").write_bytes(shot[0].read_bytes().replace(b"/shot/dust", b"/shot/rust"))
    with pytest.raises(CacheError, match="/copy/dust refers to the missing object"):
        open_cache(dangling)
    Abc.OArchive(str(tmp_path / "empty.abc"))
    with pytest.raises(CacheError, match=r"no Points, PolyMesh or SubD.*--camera"):
        open_cache(tmp_path / "empty.abc")
    for spec, message in ((short, "cut short"), (tmp_path / "empty.abc", "no camera"), (f"{shot[0]}:/a", "Try shot")):
        with pytest.raises(SettingsError, match=message):
            read_cameras(str(spec))
    with pytest.raises(SettingsError, match="goes to --camera"):
        read_scene(str(shot[0]))


def test_a_name_need_not_be_utf_8(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9") / "a.abc"
    assert_same_points(write_and_open(path, points=make_points()).read_points(), make_points())


def test_a_missing_library_is_named(shot):
    script = "import sys; sys.modules['alembic3d'] = None; import vfx_stylize; vfx_stylize.info(sys.argv[1])"
    result = subprocess.run([sys.executable, "-c", script, shot[0]], capture_output=True, text=True)
    assert "pip install alembic3d" in result.stderr.splitlines()[-1]


def test_maya_s_particles_are_copied_exactly(shared, tmp_path):
    source = shared / "caches/particles/cortex/points.abc"
    cache = save_and_open(open_cache(source), tmp_path / "copy.abc")
    assert cache.sample_times == tuple(range(1, 11))
    np.testing.assert_equal(*(read_samples(path, "particle1/particleShape1") for path in (cache.path, source)))


def test_blender_s_alembic_and_usd_cameras_agree(shared):
    (actual,), (expected,) = (read_cameras(f"{shared}/caches/blender/smoke/camera.{end}") for end in ("abc", "usda"))
    assert actual.frames == expected.frames
    for frame in expected.frames:
        poses = actual.align_up_axis("z").interpolate_pose(frame), expected.interpolate_pose(frame)
        np.testing.assert_allclose(*([*each.axes.flat, *each.position, *each.window] for each in poses), atol=1e-5)
