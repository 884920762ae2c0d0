"""Errors and notices for cameras that miss the smoke."""

import re

import numpy as np
import pytest

from vfx_stylize.errors import SettingsError
from vfx_stylize.render.camera_coverage import check_camera_coverage
from vfx_stylize.sources.camera_track import CameraPose, CameraTrack, build_orthonormal_axes

POINTS = np.random.default_rng(0).uniform(-1, 1, (20_000, 3)) + np.array([0, 5, 0])
MASSES = np.ones(len(POINTS))


def make_track(position=(0, 5, 8), back=(0, 0, 1), up=(0, 1, 0), window=(-0.3, 0.3, -0.2, 0.2), unit=None):
    pose = CameraPose(build_orthonormal_axes(back, up), np.array(position, float), window, False)
    return CameraTrack("shot", {0: pose}, unit)


def collect_notices(*tracks, samples=((1, POINTS, MASSES),)):
    notices = []
    check_camera_coverage(tracks, iter(samples), notices.append)
    return notices


def test_framed_distant_and_empty_smoke_give_no_notice():
    assert collect_notices(make_track()) == []
    assert collect_notices(make_track((0, 5, 150))) == []
    assert collect_notices(make_track((0, 5, 150), unit=0.01)) == []
    assert collect_notices(make_track(back=(0, 0, -1)), samples=[(1, POINTS, 0 * MASSES)]) == []


@pytest.mark.parametrize(
    ("track", "message"),
    [
        (make_track(back=(0, 0, -1)), r"faces away.*at \(0, 5, 8\)"),
        (make_track((0, 500, 800), unit=0.01), "units differ: its stage is in centimetres.*--scene"),
        (make_track((0, 500, 800)), "none of the smoke, and the units may differ.*scaled by 100"),
        (make_track((0, 0.05, 0.08)), "units may differ.*scaled by 0.01"),
        (make_track((0, 5, 3000)), r"across only 0\.2% of its image"),
        (make_track((0, -8, 5), (0, -1, 0), (0, 0, 1)), "the camera may be z up and the cache y up"),
        (make_track((30, 30, 8)), "none of the smoke: at frame 1"),
    ],
    ids=range(7),
)
def test_camera_that_misses_all_smoke_is_an_error_with_its_cause(track, message):
    with pytest.raises(SettingsError, match=message):
        collect_notices(track)


def test_notice_gives_the_fraction_of_mass_out_of_frame():
    right_half = make_track(window=(0, 0.3, -0.2, 0.2))
    (notice,) = collect_notices(right_half, samples=[(1, POINTS, np.where(POINTS[:, 0] < 0, 3.0, 1.0))])
    assert int(re.match(r"(\d+)% of the smoke is out of frame", notice)[1]) == pytest.approx(75, abs=4)
    assert collect_notices(right_half, make_track(window=(-0.3, 0, -0.2, 0.2))) == []


def test_smoke_that_leaves_the_frame_is_no_error():
    samples = [(number, POINTS[:50] + np.array([100 * (number >= 250), 0, 0]), MASSES[:50]) for number in range(1000)]
    (notice,) = collect_notices(make_track(), samples=samples)
    assert re.match(r"7[456]% of the smoke \(100% at frame 2\d\d\)", notice)


def test_one_of_several_cameras_that_misses_is_a_notice():
    (notice,) = collect_notices(make_track(), make_track(back=(0, 0, -1)))
    assert "faces away" in notice
