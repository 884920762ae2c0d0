"""Paint-overs: the fitted shape, its advection, and invalid paintings."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageDraw
from scipy import ndimage

import vfx_stylize
from vfx_stylize import Volume
from vfx_stylize.caches.cache import CacheContents
from vfx_stylize.caches.formats import open_cache, write_cache
from vfx_stylize.caches.vdb import write_vdb
from vfx_stylize.errors import SettingsError, StyleError
from vfx_stylize.fields.points import Points
from vfx_stylize.paint.paint_over import PaintSchedule

STORED = Path(__file__).parent / "stored" / "v1"
SHAPE, BOX = (64, 72, 32), ((0, 0, 0), (63, 71, 31))
FRAME_COUNT, KEYFRAME, RISE, FPS = 14, 5, 1.5, 12
"""A sphere rises by RISE voxels per frame. At this frame rate a painting fades in over four frames."""
VIEW = {"renderer": "unlit", "extinction": 0.1, "fps": FPS}
LIGHT_BOX, DARK_BOX = (0.1, 0.42, 0.36, 0.52), (0.56, 0.4, 0.72, 0.56)
"""Left, top, right and bottom as fractions of a preview."""


def make_sphere(number):
    """Two low-density voxels widen the preview's framing, as outliers in a real cache do."""
    x, y, z = np.indices(SHAPE) - np.array([32, 20 + RISE * number, 16])[:, None, None, None]
    density = np.clip((12 - np.sqrt(x * x + y * y + z * z)) / 3, 0, 1) * (0.8 + 0.2 * np.sin(x / 2) * np.cos(y / 3))
    density[[6, 57], [round(RISE * number), round(40 + RISE * number)], 16] = 1e-3
    return density.astype(np.float32)


@pytest.fixture(scope="module")
def volumes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("smoke")
    for number in range(1, FRAME_COUNT + 1):
        density = make_sphere(number)
        velocity = (density > 0)[..., None] * np.array([0, RISE * FPS, 0])
        grids = {"density": density, "temperature": 300.0 * (density > 0), "vel": velocity}
        write_vdb(directory / f"s.{number:04d}.vdb", [(name, Volume.from_dense(grid)) for name, grid in grids.items()])
    return str(directory / "s.####.vdb")


def render_preview(directory, source, stylized=None, number=KEYFRAME, **view):
    vfx_stylize.preview(source, stylized, output=directory / "seen.png", frames=str(number), size=160, **view)
    image = Image.open(directory / "seen.png").convert("RGB")
    if stylized is None:
        return image
    width, height = image.size
    return image.crop((width // 2, 0, width, height))


def paint_strokes(image, light_box=LIGHT_BOX, dark_box=DARK_BOX, shade="#aaaaaa"):
    image = image.copy()
    for box, colour in ((light_box, shade), (dark_box, "black")):
        if box:
            ImageDraw.Draw(image).ellipse(list(np.array(box) * np.tile(image.size, 2)), colour)
    return image


def measure_distance(one, other):
    """Return the L2 distance after a blur of about one voxel, which is the resolution of the density."""
    difference = np.asarray(one.convert("L"), float) - np.asarray(other.convert("L"), float)
    return np.linalg.norm(ndimage.gaussian_filter(difference, 2))


def run_paint_over(directory, source, paintings, name="out", **settings):
    for number, image in paintings.items():
        image.save(directory / f"{name}{number}.png")
    output = str(directory / name / ("o.####" + source.split("####")[1]))
    paint_over = [f"{number}={directory / name}{number}.png" for number in paintings]
    vfx_stylize.stylize(source, output, paint_over=paint_over, **settings)
    return output


def read_grid(pattern, number, name="density", box=BOX):
    cache = open_cache(pattern.replace("####", f"{number:04d}"))
    return next(cache.read_volume(i).to_dense(box) for i, each in enumerate(cache.grids) if each.name == name)


@pytest.fixture(scope="module")
def painting(volumes, tmp_path_factory):
    return paint_strokes(render_preview(tmp_path_factory.mktemp("painting"), volumes, **VIEW))


@pytest.fixture(scope="module")
def result(volumes, painting, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vfx_stylize.sources.weights.load_weights", lambda *_: pytest.fail("VGG was loaded"))
        return run_paint_over(tmp_path_factory.mktemp("result"), volumes, {KEYFRAME: painting}, save_edits=True, **VIEW)


@pytest.mark.parametrize(
    ("view", "factor"),
    [
        ({}, 4),
        ({"renderer": "unlit"}, 10),
        ({"renderer": "fire"}, 4),
        ({"renderer": "unlit", "camera": "40,20", "fov": 40}, 10),
    ],
)
def test_the_frame_takes_the_painted_shape(volumes, tmp_path, view, factor):
    preview = render_preview(tmp_path, volumes, **view)
    expected = paint_strokes(preview, shade="#888888")
    output = run_paint_over(tmp_path, volumes, {KEYFRAME: expected}, frames=str(KEYFRAME), **view)
    actual = render_preview(tmp_path, volumes, output, extinction=None, **view)
    assert measure_distance(actual, expected) < measure_distance(preview, expected) / factor


@pytest.mark.parametrize(
    ("preview_view", "run_view", "factor"),
    [({"renderer": "unlit"}, {}, 10), ({"quality": "final"}, {}, 4), ({}, {"renderer": "unlit"}, 4)],
    ids=str,
)
def test_the_preview_under_a_painting_is_recognised(volumes, tmp_path, preview_view, run_view, factor):
    preview = render_preview(tmp_path, volumes, **preview_view)
    expected = paint_strokes(preview, shade="#888888")
    output = run_paint_over(tmp_path, volumes, {KEYFRAME: expected}, frames=str(KEYFRAME), **run_view)
    actual = render_preview(tmp_path, volumes, output, **{"renderer": "lit"} | preview_view)
    assert measure_distance(actual, expected) < measure_distance(preview, expected) / factor
    # These rows are above and below both strokes.
    rows = [*range(20), *range(36, 72)]
    np.testing.assert_array_equal(read_grid(output, KEYFRAME)[:, rows], make_sphere(KEYFRAME)[:, rows])


def test_a_stored_painting_on_an_unlit_preview_keeps_its_result(tmp_path):
    source, paint_over = STORED / "sim/plume.####.vdb", [f"2={STORED / 'paint.png'}"]
    vfx_stylize.stylize(source, output := str(tmp_path / "o.####.vdb"), paint_over=paint_over, frames="2")
    patterns, box = (source, output, STORED / "edits/painted.####.vdb"), ((-32,) * 3, (63,) * 3)
    before, actual, expected = (read_grid(str(pattern), 2, box=box) for pattern in patterns)
    assert np.abs(actual - expected).sum() < 0.05 * np.abs(expected - before).sum()


@pytest.mark.parametrize("is_converted", [False, True])
def test_an_assigned_or_converted_profile_is_not_paint(volumes, tmp_path, is_converted):
    srgb, path = ImageCms.createProfile("sRGB"), tmp_path / "unpainted.png"
    before, tag, after = ImageCms.ImageCmsProfile(srgb).tobytes().partition(b"para")
    # sRGB's primaries with a linear curve: the function type is 0, and its exponent is 1.
    profile = before + tag + bytes(8) + (1 << 16).to_bytes(4) + after[12:]
    image = render_preview(tmp_path, volumes, **VIEW)
    converted = ImageCms.profileToProfile(image, srgb, io.BytesIO(profile))
    assert np.abs(np.asarray(converted, float) - image).max() > 60
    (converted if is_converted else image).save(path, icc_profile=profile)
    notices, settings = [], {"paint_over": [f"{KEYFRAME}={path}"], "frames": str(KEYFRAME), **VIEW}
    vfx_stylize.stylize(volumes, tmp_path / "o.####.vdb", on_notice=notices.append, **settings)
    assert any("does not differ from the preview" in notice for notice in notices)


def test_a_painting_is_projected_through_a_camera_file(volumes, tmp_path):
    camera = {"version": 1, "position": [60, 40, 110], "look_at": [32, 28, 16], "focal": 60, "resolution": [600, 700]}
    (tmp_path / "camera.json").write_text(json.dumps(camera))
    view = VIEW | {"camera": str(tmp_path / "camera.json")}
    preview = render_preview(tmp_path, volumes, **view)
    output = run_paint_over(tmp_path, volumes, {KEYFRAME: paint_strokes(preview)}, frames=str(KEYFRAME), **view)
    assert (
        measure_distance(render_preview(tmp_path, volumes, output, **view), paint_strokes(preview))
        < measure_distance(preview, paint_strokes(preview)) / 8
    )


def test_added_density_is_round_takes_temperature_and_changes_the_mass(result):
    added = (read_grid(result, KEYFRAME) - make_sphere(KEYFRAME)).clip(min=0)
    _, height, depth = (np.sqrt(np.cov(axis.ravel(), aweights=added.ravel())) for axis in np.indices(SHAPE))
    assert 0.6 < depth / height < 1.6
    assert ndimage.center_of_mass(added)[2] == pytest.approx(16, abs=1)
    assert read_grid(result, KEYFRAME, "temperature")[added > 0.5].min() > 250
    assert (read_grid(result, KEYFRAME) <= make_sphere(KEYFRAME))[32:].all()
    assert read_grid(result, KEYFRAME)[:20].sum() > 0.05 * make_sphere(KEYFRAME).sum()


def test_a_patch_is_advected_and_fades_in_smoothly(result):
    changes = {n: read_grid(result, n) - make_sphere(n) for n in range(1, FRAME_COUNT + 1)}
    for sign in (1, -1):
        initial, later = ((sign * changes[n]).clip(min=0) for n in (KEYFRAME, KEYFRAME + 8))
        moved = np.subtract(ndimage.center_of_mass(later), ndimage.center_of_mass(initial))
        assert moved == pytest.approx([0, 8 * RISE, 0], abs=0.7)
        assert later.sum() == pytest.approx(initial.sum(), rel=0.1)
    assert not changes[1].any()
    for number in range(1, FRAME_COUNT):
        jump = changes[number + 1] - ndimage.shift(changes[number], (0, RISE, 0), order=1)
        assert np.abs(jump).sum() < 0.4 * np.abs(changes[KEYFRAME]).sum()


def test_a_patch_is_advected_with_estimated_motion_and_upres(volumes, painting, result, tmp_path):
    output = run_paint_over(tmp_path, volumes, {KEYFRAME: painting}, frames="8", velocity="estimate", upres=2, **VIEW)
    protrusion, expected = read_grid(output, 8, box=((0, 0, 0), (37, 143, 63))), read_grid(result, 8)[:19]
    assert protrusion.sum() / 8 == pytest.approx(expected.sum(), rel=0.15)
    assert np.divide(ndimage.center_of_mass(protrusion), 2) == pytest.approx(ndimage.center_of_mass(expected), abs=1)


def test_a_mask_limits_a_painting(volumes, result, tmp_path):
    vfx_stylize.apply(volumes, result, output := str(tmp_path / "o.####.vdb"), frames="5", mask="temperature:0..300")
    assert not read_grid(output, KEYFRAME)[8:19].any()
    np.testing.assert_allclose(read_grid(output, KEYFRAME)[32:], read_grid(result, KEYFRAME)[32:], atol=1e-5)


def test_a_frame_does_not_depend_on_the_requested_frames(volumes, painting, result, tmp_path):
    output = run_paint_over(tmp_path, volumes, {KEYFRAME: painting}, frames="3-11x8", **VIEW)
    for number in (3, 11):
        assert np.array_equal(read_grid(output, number), read_grid(result, number))


def test_apply_reproduces_the_run_and_strength_scales_it(volumes, result, tmp_path):
    for strength in (1, 0.5):
        output = str(tmp_path / f"{strength}" / "o.####.vdb")
        vfx_stylize.apply(volumes, result, output, frames="7", strength=strength)
        np.testing.assert_allclose(
            read_grid(output, 7) - make_sphere(7), strength * (read_grid(result, 7) - make_sphere(7)), atol=1e-6
        )


@pytest.mark.parametrize("method", ["transport", "lagrangian"])
def test_a_style_is_applied_after_the_patch(volumes, painting, result, tmp_path, method):
    options = VIEW | {"style": "swirls", "steps": 2, "quality": "draft", "method": method, "frames": "3"}
    styled, unstyled = (
        read_grid(run_paint_over(tmp_path, volumes, {KEYFRAME: painting}, **options), 3),
        read_grid(result, 3),
    )
    assert styled.sum() == pytest.approx(unstyled.sum(), rel=1e-4)
    assert styled[:19].sum() == pytest.approx(unstyled[:19].sum(), rel=0.35)
    assert np.abs(styled - unstyled)[:17].sum() > 0.03 * unstyled[:17].sum() > 0


def test_each_of_several_paintings_is_matched_at_its_frame(volumes, painting, result, tmp_path):
    preview = render_preview(tmp_path, volumes, number=8, **VIEW)
    second = paint_strokes(preview, light_box=(0.64, 0.42, 0.9, 0.52), dark_box=None)
    output = run_paint_over(tmp_path, volumes, {KEYFRAME: painting, 8: second}, frames="5-8", **VIEW)
    assert np.array_equal(read_grid(output, KEYFRAME), read_grid(result, KEYFRAME))
    assert (
        measure_distance(render_preview(tmp_path, volumes, output, 8, **VIEW), second)
        < measure_distance(preview, second) / 10
    )
    left = [read_grid(output, number)[:19].sum() for number in range(5, 9)]
    assert left == sorted(left, reverse=True)


@pytest.mark.parametrize("zoom", [1, 0.6, 2.5])
def test_an_unpainted_preview_changes_nothing(volumes, tmp_path, zoom):
    preview = render_preview(tmp_path, volumes, renderer="lit")
    preview = preview.resize([round(side * zoom) for side in preview.size], Image.Resampling.LANCZOS)
    assert np.array_equal(
        read_grid(run_paint_over(tmp_path, volumes, {KEYFRAME: preview}, frames="5", renderer="lit"), KEYFRAME),
        make_sphere(KEYFRAME),
    )


def test_a_rescaled_stroke_layer_equals_the_flattened_painting(volumes, painting, result, tmp_path):
    layer = paint_strokes(Image.new("RGBA", painting.size, (255, 255, 255, 0))).resize([2 * n for n in painting.size])
    actual = read_grid(run_paint_over(tmp_path, volumes, {KEYFRAME: layer}, frames="5", **VIEW), KEYFRAME).sum(2)
    assert (
        np.abs(actual - read_grid(result, KEYFRAME).sum(2)).sum()
        < 0.1 * np.abs(actual - make_sphere(KEYFRAME).sum(2)).sum()
    )


def test_invalid_paintings_are_rejected_before_any_output(volumes, painting, tmp_path):
    with pytest.raises(StyleError, match="preview would be"):
        run_paint_over(tmp_path, volumes, {KEYFRAME: painting, 14: painting.crop((0, 0, 100, 140))}, style="swirls")
    with pytest.raises(SettingsError, match="no frame 15"):
        run_paint_over(tmp_path, volumes, {15: painting})
    with pytest.raises(StyleError, match="does not exist"):
        vfx_stylize.stylize(volumes, tmp_path / "out" / "o.####.vdb", paint_over=[f"5={tmp_path / 'none.png'}"])
    assert not (tmp_path / "out").exists()


def test_a_painting_fades_out_and_is_evicted():
    steps = []
    schedule = PaintSchedule([20, 200], 1 / 24, lambda key: key, lambda _, start, end: steps.append(end) or end, False)
    weights, cached_counts = [], []
    for frame in range(300):
        actual = schedule.get_active_changes(frame)
        assert all(change == frame for change, _ in actual)
        weights.append(sum(weight for _, weight in actual))
        schedule.evict_before(frame)
        cached_counts.append(sum(map(len, schedule._changes.values())))
    assert weights[20:45] == weights[200:225] == [1] * 25
    assert not any(weights[:13] + weights[56:193] + weights[236:])
    assert np.abs(np.diff(weights)).max() < 0.2
    assert len(steps) == len(set(steps))
    assert max(cached_counts) <= 8
    assert cached_counts[-1] == 0


def make_particles(number):
    """Return a rising sphere of particles, in a different order in each frame."""
    positions = np.argwhere(np.ones((25, 25, 25))) - 12.0
    positions = positions[np.linalg.norm(positions, axis=1) < 12]
    positions = np.vstack([positions, [[-26, -20, 0], [26, 20, 0]]])
    positions += np.random.default_rng(0).uniform(-0.2, 0.2, positions.shape)
    order = np.random.default_rng(number).permutation(len(positions))
    return {"P": (positions[order] + [0, RISE * number, 0]).astype(np.float32), "id": order.astype(np.int32)}


@pytest.fixture(scope="module")
def particles(tmp_path_factory):
    directory = tmp_path_factory.mktemp("particles")
    for number in range(1, 9):
        frame = make_particles(number)
        write_cache(directory / f"p.{number:04d}.bgeo", CacheContents(points=Points(frame["P"], {"id": frame["id"]})))
    return str(directory / "p.####.bgeo")


def read_offsets(pattern, number):
    source = make_particles(number)
    return (open_cache(pattern.replace("####", f"{number:04d}")).read_points().positions - source["P"])[
        np.argsort(source["id"])
    ]


@pytest.mark.parametrize("renderer", ["liquid", "unlit", "lit", "fire"])
def test_particles_move_into_the_shape_and_keep_it(particles, tmp_path, renderer):
    view = {"renderer": renderer, "fps": FPS}
    preview = render_preview(tmp_path, particles, **view)
    expected = paint_strokes(preview, shade="#888888")
    output = run_paint_over(tmp_path, particles, {KEYFRAME: expected}, **view)
    actual = render_preview(tmp_path, particles, output, extinction=None, **view)
    if renderer == "liquid":
        # A liquid's luma depends on its surface and not on the paint, so only silhouettes are compared.
        actual, expected, preview = (
            each.point(lambda level: 255 * (level > 60)) for each in (actual, expected, preview)
        )
    assert measure_distance(actual, expected) < measure_distance(preview, expected) / 2.5
    assert not read_offsets(output, 1).any()
    for number, weight in ((3, 0.5), (6, 1)):
        np.testing.assert_allclose(read_offsets(output, number), weight * read_offsets(output, KEYFRAME), atol=1e-4)


def test_particles_take_a_style_over_a_painting_and_apply_repeats_it(particles, tmp_path):
    expected = paint_strokes(render_preview(tmp_path, particles))
    options = {"style": "swirls", "steps": 2, "quality": "draft", "frames": "4-6", "save_edits": True}
    output = run_paint_over(tmp_path, particles, {KEYFRAME: expected}, **options)
    unstyled = read_offsets(run_paint_over(tmp_path, particles, {KEYFRAME: expected}, "plain", frames="5"), KEYFRAME)
    style = np.linalg.norm(read_offsets(output, KEYFRAME) - unstyled, axis=1)
    assert np.linalg.norm(unstyled, axis=1).max() > 8 > 2 * style.max()
    assert style[np.linalg.norm(unstyled, axis=1) > 8].mean() > 0.02
    vfx_stylize.apply(particles, output, again := str(tmp_path / "again" / "o.####.bgeo"), frames="5")
    assert np.array_equal(read_offsets(again, KEYFRAME), read_offsets(output, KEYFRAME))
    with pytest.raises(SettingsError, match="attributes excludes position"):
        run_paint_over(tmp_path, particles, {KEYFRAME: expected}, attributes="density")
