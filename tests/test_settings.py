"""Settings and their files."""

import numpy as np
import pytest

from vfx_stylize import Settings, SettingsError, read_settings, stylize


def test_unknown_name_suggests_the_closest_match(tmp_path):
    (tmp_path / "shot.toml").write_text("strenght = 1")
    with pytest.raises(SettingsError, match=r"shot.toml: strenght: there is no such setting. Try strength\."):
        read_settings(tmp_path / "shot.toml")
    with pytest.raises(SettingsError, match="Try style_size"):
        stylize(np.ones((2, 2, 2)), stylesize=1)


@pytest.mark.parametrize(
    "values",
    [{"cone": "20"}, {"steps": 2.5}, {"seed": True}, {"strength": None}, {"fps": 0}, {"mode": "warp"}, {"style": 3}],
    ids=str,
)
def test_invalid_value_names_its_setting(values):
    with pytest.raises(SettingsError, match=f"^{next(iter(values))}: "):
        Settings(**values)


def test_numpy_scalars_and_paths_are_accepted(tmp_path):
    settings = Settings(strength=np.float32(0.5), seed=np.int64(4), style=tmp_path, frames=7)
    assert settings == Settings(strength=0.5, seed=4, style=str(tmp_path), frames="7")


def test_home_directory_is_expanded_in_every_path(tmp_path, monkeypatch):
    def build_settings(home):
        return Settings(
            camera=f"{home}/shot.usd:/camera",
            mask=[f"{home}/mask.#.vdb:heat", "P.y:0..1"],
            style_for=[f"0.5={home}/ink.png"],
            paint_over={3: f"{home}/paint.png"},
            weights=f"{home}/weights",
            prompt="~/is no path",
        )

    monkeypatch.setenv("HOME", str(tmp_path))
    settings = build_settings("~")
    assert settings == build_settings(tmp_path)
    assert (settings.mask, settings.prompt) == ((f"{tmp_path}/mask.#.vdb:heat", "P.y:0..1"), "~/is no path")


def test_byte_order_mark_and_crlf_are_accepted(tmp_path):
    text = '\ufeffversion = 1\r\n# look\r\nstyle-size = 2\r\nstyle = "swirls"\r\n'
    (tmp_path / "shot.toml").write_bytes(text.encode())
    assert read_settings(tmp_path / "shot.toml") == {"style_size": 2, "style": "swirls"}


def test_relative_paths_resolve_against_the_file_directory(tmp_path):
    (tmp_path / "shot.toml").write_text('style = "art/ink.png"\nweights = "/studio/weights"')
    assert read_settings(tmp_path / "shot.toml") == {"style": f"{tmp_path}/art/ink.png", "weights": "/studio/weights"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("cone = 1".encode("utf-16"), "not UTF-8"),
        (b"strength = 0,5", "not valid TOML.*line 1"),
        (b"version = 2", "version 2"),
        (b"style-size = 1\nstyle_size = 2", "twice"),
        (b"[look]\ncone = 1", "section"),
    ],
)
def test_invalid_file_names_its_cause(content, cause, tmp_path):
    (tmp_path / "shot.toml").write_bytes(content)
    with pytest.raises(SettingsError, match=f"shot.toml.*{cause}"):
        read_settings(tmp_path / "shot.toml")
