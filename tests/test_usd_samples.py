"""USD files with time samples, as inputs and outputs, and PointInstancers. USD's own API checks what is written."""

import numpy as np
import pytest
from PIL import Image
from pxr import Sdf, Usd, UsdGeom, Vt

import vfx_stylize
from cache_samples import save_and_open
from commands import invoke_command, run_command
from vfx_stylize.caches.cache import CacheContents
from vfx_stylize.caches.formats import merge_frames, open_cache, write_cache
from vfx_stylize.errors import CacheError, OutputError
from vfx_stylize.fields.points import Points

QUICK = {"style": "swirls", "steps": 2, "cone": 0, "renderer": "unlit"}
START = np.random.default_rng(0).normal(0, 0.3, (600, 3)).astype(np.float32)
TIMES = [1001, 1002, 1003]


def get_positions(time):
    """Particles are born on each frame."""
    return START[: 500 + 20 * int(time % 10)] + np.float32([0, 0.05 * (time % 10), 0])


def write_dust(path, times=TIMES):
    stage = Usd.Stage.CreateNew(str(path))
    UsdGeom.Xform.Define(stage, "/shot").AddTranslateOp().Set((5, 0, 0))
    dust, mesh = UsdGeom.Points.Define(stage, "/shot/dust"), UsdGeom.Mesh.Define(stage, "/shot/ground")
    dust.CreateDisplayColorPrimvar("constant").Set([(1, 0, 0)])
    for time in times:
        dust.GetPointsAttr().Set(Vt.Vec3fArray.FromNumpy(get_positions(time)), time)
        dust.GetIdsAttr().Set(list(range(len(get_positions(time)))), time)
    for time in (1000, 1010):
        mesh.GetPointsAttr().Set([(time, 0, 0)], time)
    stage.Save()
    return path


def read_samples(path, attribute_path="/shot/dust.points"):
    stage = Usd.Stage.Open(Sdf.Layer.OpenAsAnonymous(str(path)))
    attribute = stage.GetAttributeAtPath(attribute_path)
    return {time: np.array(attribute.Get(time)) for time in attribute.GetTimeSamples()}


@pytest.fixture(scope="module")
def shot(tmp_path_factory):
    directory = tmp_path_factory.mktemp("samples")
    source, output = write_dust(directory / "dust.usda"), directory / "look/dust.usdc"
    vfx_stylize.stylize(source, output, save_edits=True, **QUICK)
    return source, output


def test_every_sample_is_stylized_and_the_stage_is_kept(shot):
    samples = read_samples(shot[1])
    assert list(samples) == TIMES
    for time, positions in samples.items():
        assert 1e-3 < np.linalg.norm(positions - get_positions(time), axis=1).mean() < 0.3
        np.testing.assert_allclose(
            read_samples(shot[1], "/shot/dust.extent")[time], [positions.min(axis=0), positions.max(axis=0)]
        )
    assert list(read_samples(shot[1], "/shot/ground.points")) == [1000, 1010]
    assert vfx_stylize.info(shot[1])["record"]["settings"]["style"] == "swirls"


def test_farm_tasks_write_the_same_file(shot, tmp_path):
    job = vfx_stylize.plan(shot[0], tmp_path / "dust.usda", **QUICK)
    for stage in job.stages:
        assert not (tmp_path / "dust.usda").exists()
        for task in range(1, len(stage.tasks) + 1):
            run_command(*stage.arguments, f"--task={task}")
    for time, positions in read_samples(tmp_path / "dust.usda").items():
        np.testing.assert_array_equal(positions, read_samples(shot[1])[time])
    assert vfx_stylize.status(tmp_path / "dust.usda").finished == tuple(TIMES)


def test_a_deleted_output_is_merged_again_without_a_solve(shot):
    source, output = shot
    expected, notices = read_samples(output), []
    output.unlink()
    assert not vfx_stylize.status(output).finished
    vfx_stylize.stylize(source, output, save_edits=True, on_notice=notices.append, **QUICK)
    assert "Finished already, and kept: frames 1001-1003" in notices
    np.testing.assert_equal(read_samples(output), expected)


def test_apply_reads_and_writes_time_samples(shot, tmp_path):
    vfx_stylize.apply(*shot, tmp_path / "half.usdc", strength=0.5, frames="1002-1003")
    half, full = read_samples(tmp_path / "half.usdc"), read_samples(shot[1])
    assert list(half) == [1002, 1003]
    np.testing.assert_allclose(half[1002], (full[1002] + get_positions(1002)) / 2, atol=1e-5)


def test_another_program_s_file_and_the_input_are_not_replaced(shot, tmp_path):
    with pytest.raises(OutputError, match="it exists and is not"):
        vfx_stylize.stylize(shot[0], write_dust(tmp_path / "other.usda"), **QUICK)
    with pytest.raises(OutputError, match="would overwrite the input"):
        vfx_stylize.stylize(shot[0], shot[0], overwrite=True, **QUICK)
    with pytest.raises(OutputError, match="it is one file, and there are 3 frames"):
        vfx_stylize.stylize(shot[0], tmp_path / "dust.bgeo.sc", **QUICK)


@pytest.mark.parametrize(("extension", "prim", "offset"), [("bgeo.sc", "/points", 5), ("usda", "/shot/dust", 0)])
def test_convert_splits_and_merges_samples(extension, prim, offset, shot, tmp_path):
    run_command("convert", shot[0], tmp_path / f"dust.####.{extension}")
    frame = open_cache(tmp_path / f"dust.1002.{extension}")
    assert frame.sample_times in ((), (1002,))
    np.testing.assert_allclose(frame.read_points().positions, get_positions(1002) + np.float32([5, 0, 0]), atol=1e-6)
    run_command("convert", tmp_path / f"dust.####.{extension}", tmp_path / "merged.usdc")
    for time in TIMES:
        actual = read_samples(tmp_path / "merged.usdc", f"{prim}.points")[time]
        np.testing.assert_allclose(actual, get_positions(time) + np.float32([offset, 0, 0]), atol=1e-6)
        assert len(read_samples(tmp_path / "merged.usdc", f"{prim}.ids")[time]) == len(actual)
    assert len(list(tmp_path.iterdir())) == 4


def test_frames_may_be_empty_or_lack_an_attribute(tmp_path):
    frames = [Points(START[:0]), Points(START[:3], {"age": np.ones(3, "f4")}), Points(START[:2])]
    for number, points in enumerate(frames, 1):
        write_cache(tmp_path / f"dust.{number}.bgeo.sc", CacheContents(points=points))
    run_command("convert", tmp_path / "dust.#.bgeo.sc", tmp_path / "dust.usda")
    actual = [open_cache(tmp_path / "dust.usda", time=time).read_points() for time in (1, 2, 3)]
    assert [(len(each), len(each.attributes.get("age", ()))) for each in actual] == [(0, 0), (3, 3), (2, 0)]


def test_samples_in_a_sublayer_and_a_constant_colour_are_overridden(tmp_path):
    write_dust(tmp_path / "dust.usdc")
    (source := tmp_path / "shot.usda").write_text("#usda 1.0\n(\nsubLayers = [@./dust.usdc@]\n)\n")
    cache, paths = open_cache(source), {time: tmp_path / f"frames/{time}.usdc" for time in TIMES}
    for time, path in paths.items():
        frame = cache.select_sample(time)
        changes = {"Cd": np.ones_like(get_positions(time))} if time == 1002 else {}
        assert save_and_open(frame.with_point_attributes(changes), path).sample_times == (time,)
    merge_frames(output := tmp_path / "look/shot.usda", paths, source, 24)
    stage = Usd.Stage.Open(str(output))
    colour = UsdGeom.Points(stage.GetPrimAtPath("/shot/dust")).GetDisplayColorPrimvar()
    assert (colour.GetInterpolation(), list(stage.GetRootLayer().subLayerPaths)) == ("vertex", ["../dust.usdc"])
    assert [np.array(colour.Get(time)).sum(axis=0).tolist() for time in TIMES] == [[520, 0, 0], [540] * 3, [560, 0, 0]]


def test_prims_with_one_group_name_are_all_read_and_edited(tmp_path):
    prims = (f'def Points "{name}" {{point3f[] points = [({x}, 0, 0)]\n}}' for x, name in enumerate(["水", "泡"]))
    (source := tmp_path / "spray.usda").write_text("\n".join(["#usda 1.0", *prims]), "utf-8")
    points = (cache := open_cache(source)).read_points()
    assert [members.tolist() for members in points.groups.values()] == [[True, False], [False, True]]
    moved = save_and_open(cache.with_point_attributes({"P": points.positions + 1}), tmp_path / "moved.usda")
    assert moved.read_points().positions.tolist() == [[1, 1, 1], [2, 1, 1]]


def test_a_primvar_of_faces_is_no_point_attribute(tmp_path):
    stage = Usd.Stage.CreateNew(str(path := tmp_path / "tetrahedron.usda"))
    mesh = UsdGeom.Mesh.Define(stage, "/mesh")
    mesh.CreatePointsAttr(Vt.Vec3fArray.FromNumpy(START[:4]))
    mesh.CreateFaceVertexCountsAttr([3] * 4)
    mesh.CreateFaceVertexIndicesAttr([0, 1, 2, 0, 2, 3, 0, 3, 1, 1, 3, 2])
    for name in ("uniform", "vertex"):
        UsdGeom.PrimvarsAPI(mesh).CreatePrimvar(name, Sdf.ValueTypeNames.FloatArray, name).Set([0, 1, 2, 3])
    stage.Save()
    assert list(open_cache(path).read_points().attributes) == ["vertex"]


def test_uneven_samples(tmp_path):
    shutter = write_dust(tmp_path / "shutter.usda", [0.75, 1, 1.25, 1.75, 2, 2.25])
    assert "between whole frames are dropped" in run_command("convert", shutter, tmp_path / "a.#.usda").stderr
    assert [path.name for path in sorted(tmp_path.glob("a.*"))] == ["a.1.usda", "a.2.usda"]
    run_command("convert", shutter, tmp_path / "whole.usdc")
    assert len(read_samples(tmp_path / "whole.usdc")) == 6
    assert vfx_stylize.info(write_dust(tmp_path / "halves.usda", [1, 1.5, 2]))["frames"]["step"] == 0.5
    result = invoke_command("convert", write_dust(tmp_path / "gap.usda", [1, 2, 4]), tmp_path / "b.#.usda")
    assert "frame 3 is missing" in result.stderr


def write_instancer(path, prototype_indices=(0, 1, 0)):
    stage = Usd.Stage.CreateNew(str(path))
    instancer = UsdGeom.PointInstancer.Define(stage, "/rocks")
    instancer.AddScaleOp().Set((2, 2, 2))
    for name, radius in (("small", 0.1), ("large", 0.5)):
        UsdGeom.Sphere.Define(stage, f"/rocks/{name}").CreateRadiusAttr(radius)
        instancer.GetPrototypesRel().AddTarget(f"/rocks/{name}")
    UsdGeom.Points.Define(stage, "/rocks/unused").CreatePointsAttr([(0, 0, 0)])
    instancer.CreateProtoIndicesAttr(list(prototype_indices))
    instancer.CreateInvisibleIdsAttr([2])
    for time in (1, 2):
        instancer.GetPositionsAttr().Set([(time, 0, 0), (0, time, 0), (0, 0, time)], time)
    stage.Save()
    return path


def test_instances_are_moved_and_scaled(tmp_path):
    cache = open_cache(write_instancer(tmp_path / "rocks.usda")).select_sample(2)
    points = cache.read_points()
    np.testing.assert_allclose(points.positions, 4 * np.eye(3))
    np.testing.assert_allclose(points.attributes["pscale"], [0.2, 1, 0.2], rtol=1e-6)
    assert points.attached_mask.tolist() == [False, False, True]
    edited = cache.with_point_attributes({"P": points.positions + 2, "pscale": 3 * points.attributes["pscale"]})
    stage = Usd.Stage.Open(str(save_and_open(edited, tmp_path / "out.usda").path))
    instancer = UsdGeom.PointInstancer(stage.GetPrimAtPath("/rocks"))
    matrix = np.array(instancer.ComputeInstanceTransformsAtTime(2, 2)[0])
    np.testing.assert_allclose(matrix, [[3, 0, 0, 0], [0, 3, 0, 0], [0, 0, 3, 0], [3, 1, 1, 1]], rtol=1e-6)
    np.testing.assert_allclose(instancer.GetExtentAttr().Get(2), [[-0.5, 0.7, -0.5], [3.3, 4.5, 2.5]], rtol=1e-6)


def test_an_invalid_prototype_index_is_named(tmp_path):
    with pytest.raises(CacheError, match="protoIndices of /rocks must hold 3 values below 2"):
        open_cache(write_instancer(tmp_path / "rocks.usda", (0, 1, 7))).read_points()


def test_preview_and_report_pair_the_samples(shot, tmp_path):
    for name, frames in (("one", "1002"), ("all", None)):
        vfx_stylize.preview(*shot, output=tmp_path / f"{name}.gif", size=32, frames=frames)
    assert [Image.open(tmp_path / f"{name}.gif").n_frames for name in ("one", "all")] == [1, 3]
    vfx_stylize.report(*shot, output=tmp_path / "report.html", size=32)
    assert (tmp_path / "report.html").read_text().count("data:image/jpeg") >= 6
