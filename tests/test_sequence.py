import subprocess
import sys

import pytest

from vfx_stylize.caches.sequence import (
    MAX_FRAMES,
    FramePattern,
    find_frames,
    find_missing_frames,
    format_frames,
    parse_frames,
)
from vfx_stylize.errors import CacheError, SettingsError


def create_files(directory, *names):
    directory.mkdir(parents=True, exist_ok=True)
    for name in names:
        (directory / name).touch()


@pytest.mark.parametrize(
    ("pattern", "frame", "name"),
    [
        *((f"a.{token}.vdb", 7, "a.0007.vdb") for token in ("####", "$F4", "${F4}", "%04d", "@@@@")),
        *((f"a.{token}.vdb", 7, "a.7.vdb") for token in ("#", "$F", "${F}", "%d", "@")),
        ("a.####.vdb", -3, "a.-003.vdb"),
        ("a.##.vdb", 1001, "a.1001.vdb"),
        ("a_$F4.bgeo.sc", 12, "a_0012.bgeo.sc"),
        ("take#2.####.vdb", 1, "take#2.0001.vdb"),
        ("a.$F4@2x.vdb", 1, "a.0001@2x.vdb"),
        ("100%done.@.vdb", 1, "100%done.1.vdb"),
        ("$FIRE.#.vdb", 1, "$FIRE.1.vdb"),
    ],
)
def test_token_expands_to_frame_number(tmp_path, pattern, frame, name):
    create_files(tmp_path, name)
    assert FramePattern(tmp_path / pattern).get_path(frame) == tmp_path / name
    assert find_frames(str(tmp_path / pattern)) == {frame: tmp_path / name}


@pytest.mark.parametrize("directory", ["shot ####", "me@studio", "%04d", "[v1] (ü) 煙", "$F4"])
def test_directory_names_and_special_characters_are_literal(tmp_path, directory):
    create_files(tmp_path / directory, "fumée [a]+.1001.vdb", "fumée [a]+.1002.vdb", "fumée a.1003.vdb")
    assert list(find_frames(tmp_path / directory / "fumée [a]+.####.vdb")) == [1001, 1002]
    assert not FramePattern(tmp_path / directory / "out.vdb").is_sequence


def test_existing_file_is_not_a_pattern(tmp_path):
    create_files(tmp_path, "a.#.vdb", "a.2.vdb")
    assert find_frames(tmp_path / "a.#.vdb") == {1: tmp_path / "a.#.vdb"}


def test_unpadded_and_negative_frames_sort_numerically(tmp_path):
    create_files(tmp_path, *(f"a.{frame}.vdb" for frame in range(-2, 12)), "a.0099.vdb", "a.12.vdb.bak")
    (tmp_path / "a.13.vdb").mkdir()
    assert FramePattern(tmp_path / "a.@.vdb").list_frames() == list(range(-2, 12))


def test_padding_can_exclude_minus_sign(tmp_path):
    create_files(tmp_path, "a.-0001.vdb", "a.0000.vdb")
    assert find_frames(tmp_path / "a.####.vdb") == {-1: tmp_path / "a.-0001.vdb", 0: tmp_path / "a.0000.vdb"}


def test_home_directory_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert FramePattern("~/a.#.vdb").get_path(1) == tmp_path / "a.1.vdb"


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("a.##.vdb", "Try 'a.####.vdb'"),
        ("b.####.vdb", "matches no file"),
        ("nowhere/a.####.vdb", "matches no file"),
        ("b.vdb", "does not exist"),
        ("x" * 300, "does not exist"),
        ("", "is a directory"),
    ],
)
def test_no_match_raises_specific_error(tmp_path, pattern, message):
    create_files(tmp_path, "a.0001.vdb")
    with pytest.raises(CacheError, match=message):
        find_frames(tmp_path / pattern)


@pytest.mark.parametrize(
    ("frames", "missing"),
    [([], []), ([5], []), ([1, 3, 5], []), ([1, 2, 5], [3, 4]), ([7, 1, 3], [5]), ([-2, -1, 1], [0])],
)
def test_missing_frames_use_common_step(frames, missing):
    assert find_missing_frames(frames) == missing


def test_missing_frame_list_is_bounded():
    assert len(find_missing_frames([1, 2, 10**15])) == MAX_FRAMES


@pytest.mark.parametrize(
    ("text", "frames"),
    [
        ("7", [7]),
        ("7-7", [7]),
        ("1-9x2", [1, 3, 5, 7, 9]),
        ("-2-1", [-2, -1, 0, 1]),
        ("-5--4", [-5, -4]),
        ("4, 1,3-5", [1, 3, 4, 5]),
        ("-2-5x3", [-2, 1, 4]),
        ("0007-0008", [7, 8]),
    ],
)
def test_parse_frames(text, frames):
    assert parse_frames(text) == frames


@pytest.mark.parametrize(
    "text", ["", "a", "1-", "5-1", "5-1x9", "1-9x0", "1-9:2", "1-9y2", "1.5.2", "1 2", "1#", "1,,2", "9" * 5000]
)
def test_invalid_range_is_rejected(text):
    with pytest.raises(SettingsError, match=r"frames: .* is not a rising range"):
        parse_frames(text)


@pytest.mark.parametrize("text", ["1-999999999999", "0-1000000", "1-999999x2,1-999999,1-999999x3"])
def test_range_above_frame_limit_is_rejected(text):
    with pytest.raises(SettingsError, match="more than 1,000,000 frames"):
        parse_frames(text)


@pytest.mark.parametrize(
    ("frames", "text"), [([], ""), ([7], "7"), ([5, 1, 4, 3], "1,3-5"), ([-5, -4], "-5--4"), ([1, 3, 5], "1-5x2")]
)
def test_format_frames(frames, text):
    assert format_frames(frames) == text


def test_fileseq_is_imported_lazily():
    script = "import sys, vfx_stylize.caches.sequence; assert 'fileseq' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
