"""The report: its metrics against reference implementations, and its page in headless Chromium."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import particle_fixtures
from commands import invoke_command, run_command
from conftest import require_executable
from vfx_stylize import Volume, report, stylize, train
from vfx_stylize.caches.vdb import write_vdb
from vfx_stylize.review.page import ReportFrame, ReportPage, encode_jpeg_data_url
from vfx_stylize.sources.style_image import Style
from volume_fixtures import LOOK, make_density, measure_flicker, measure_style_ratio, read_density, write_shot

MARKUP_NAME = '<img src=x onerror=alert(1)> $data "é" <!--'
BROWSER_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
STATES = ["finished", "finished", "finished", "stale", "missing", "unreadable"]


def read_page_data(file):
    return json.loads(re.search(r'application/json">(.*?)</script>', file.read_text("utf-8"))[1])


def read_metric(file, name):
    return [frame[name] for frame in read_page_data(file)["frames"]]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A report of three finished frames, and one each that is stale, missing and unreadable."""
    directory = tmp_path_factory.mktemp("report")
    source, output = write_shot(directory / "sim", 6, first=11), directory / f"{MARKUP_NAME}.####.vdb"
    Image.fromarray(np.uint8(Style.from_path_or_name("swirls").grey * 255)).save(directory / "ink.png")
    stylize(source, output, **LOOK | {"style": directory / "ink.png", "steps": 8, "cone": 0, "frames": "11-13"})
    shutil.copy(directory / f"{MARKUP_NAME}.0013.vdb", directory / f"{MARKUP_NAME}.0014.vdb")
    (directory / f"{MARKUP_NAME}.0016.vdb").write_bytes(b"half a file")
    run_command("report", source, output, "--output", directory / "report.html", "--size", 128)
    return directory


@pytest.fixture(scope="module")
def browser():
    chromium = require_executable("Chromium", os.environ.get("CHROMIUM") or "chromium", "Install it, or set CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=BROWSER_FLAGS)


@pytest.fixture(scope="module")
def tab(browser):
    """An offline page that records every error, dialog, console message and request for another resource."""
    tab = browser.new_context(offline=True, viewport={"width": 1100, "height": 700}).new_page()
    tab.unexpected_events = []
    for event_name in ("pageerror", "dialog", "console"):
        tab.on(event_name, lambda event: tab.unexpected_events.append(event))
    tab.on(
        "request",
        lambda request: (
            request.url.startswith("data:") or request.url.endswith(".html") or tab.unexpected_events.append(request)
        ),
    )
    return tab


@pytest.fixture
def page(tab, directory):
    tab.goto((directory / "report.html").as_uri())
    yield tab
    assert not tab.unexpected_events


def test_metrics_match_reference_implementations(directory):
    sources = [read_density(directory / f"sim/smoke.00{frame}.vdb") for frame in (11, 12, 13)]
    results = [read_density(directory / f"{MARKUP_NAME}.00{frame}.vdb") for frame in (11, 12, 13)]
    pairs, file = list(zip(sources, results, strict=True)), directory / "report.html"
    assert read_metric(file, "state") == STATES
    assert read_metric(file, "style")[:3] == pytest.approx([measure_style_ratio(*pair) for pair in pairs], abs=0.08)
    assert max(read_metric(file, "style")[:3]) < 0.8
    assert read_metric(file, "flicker")[1:3] == pytest.approx(measure_flicker(sources, results), abs=0.05)
    assert read_metric(file, "mass")[:3] == pytest.approx([new.sum() / old.sum() - 1 for old, new in pairs], abs=1e-5)
    assert [seconds is not None and seconds > 0 for seconds in read_metric(file, "time")] == [True] * 3 + [False] * 3
    assert read_metric(file, "flicker")[3] > 1.3 * max(read_metric(file, "flicker")[1:3]), (
        "frame 14 duplicates frame 13"
    )


@pytest.mark.parametrize("velocity", [None, "estimate"])
def test_flicker_is_low_for_an_advected_change_and_high_for_a_new_one(velocity, tmp_path):
    source = write_shot(tmp_path / "sim", 4)
    for frame, gain in enumerate([1.2, 1.2, 0.8, 1], 1):
        density = Volume.from_dense(make_density(frame - 1) * np.float32(gain))
        write_vdb(tmp_path / f"out.{frame}.vdb", [("density", density)])
    notices = []
    report(
        source, tmp_path / "out.#.vdb", output=tmp_path / "r.html", size=32, velocity=velocity, on_notice=notices.append
    )
    first, advected, new, unchanged = read_metric(tmp_path / "r.html", "flicker")
    assert (first, unchanged) == (None, None)
    assert advected < 0.05
    assert new > 1.5
    assert read_metric(tmp_path / "r.html", "mass") == pytest.approx([0.2, 0.2, -0.2, 0], abs=1e-5)
    assert read_metric(tmp_path / "r.html", "style") == read_metric(tmp_path / "r.html", "time") == [None] * 4
    assert any("Stale frames cannot be detected" in notice for notice in notices)


def test_particle_flicker_matches_particles_by_id(tmp_path):
    frames = particle_fixtures.make_shot(particle_fixtures.make_slab((16, 14, 8)), 3, shuffled=True)
    offsets = np.random.default_rng(0).normal(0, 0.3, (2, len(frames[0]["P"]), 3)).astype("f4")
    for number, (frame, offset) in enumerate(zip(frames, offsets[[0, 0, 1]], strict=True), 1):
        frame["pscale"] = np.full(len(offset), 0.5, "f4")
        particle_fixtures.write_frame(tmp_path / f"in.{number}.bgeo", frame)
        particle_fixtures.write_frame(tmp_path / f"out.{number}.bgeo", frame | {"P": frame["P"] + offset[frame["id"]]})
    file = tmp_path / "r.html"
    report(tmp_path / "in.#.bgeo", tmp_path / "out.#.bgeo", output=file, size=32, style="swirls")
    assert read_metric(file, "flicker") == [None, pytest.approx(0, abs=1e-4), pytest.approx(2**0.5, abs=0.05)]
    assert read_metric(file, "mass") == [0, 0, 0]
    assert all(ratio > 0 for ratio in read_metric(file, "style"))
    assert read_metric(file, "before") != read_metric(file, "after")


def test_style_defaults_to_the_models_training_style(tmp_path):
    source, model = write_shot(tmp_path / "sim", 1), tmp_path / "m.safetensors"
    train(source, output=model, style="swirls", steps=1, patch=16, width=4, views=1, preview_every=0)
    stylize(source, tmp_path / "out.#.vdb", model=model)
    for name, overrides in {"learnt.html": {}, "named.html": {"style": "swirls"}}.items():
        notices = []
        report(source, tmp_path / "out.#.vdb", output=tmp_path / name, size=32, on_notice=notices.append, **overrides)
        assert not any("differs from the run's style image" in notice for notice in notices)
    assert read_metric(tmp_path / "learnt.html", "style") == read_metric(tmp_path / "named.html", "style") != [None]


def test_copied_shot_without_run_notes_needs_style_option(directory, tmp_path):
    shutil.copy(directory / f"{MARKUP_NAME}.0012.vdb", tmp_path / "one.vdb")
    arguments = ("report", directory / "sim/smoke.0012.vdb", tmp_path / "one.vdb", "--output", tmp_path / "r.html")
    assert "The style was ink.png" in run_command(*arguments, "--size", 32).output
    assert read_metric(tmp_path / "r.html", "style") == [None]
    run_command(*arguments, "--size", 32, "--style", directory / "ink.png")
    assert read_metric(tmp_path / "r.html", "style") == pytest.approx(
        read_metric(directory / "report.html", "style")[1:2], abs=0.05
    )
    assert "differs from the run's style image" in run_command(*arguments, "--size", 32, "--style", "swirls").output


@pytest.mark.parametrize(
    ("stylized", "flags", "message"),
    [
        (f"{MARKUP_NAME}.####.vdb", ("--output", "r.png"), "End it with .html"),
        (f"{MARKUP_NAME}.####.vdb", ("--output", "link.html"), "would overwrite the input"),
        (f"{MARKUP_NAME}.####.vdb", ("--output", "r.html", "--frames", "15-16"), "none of its frames"),
        (f"{MARKUP_NAME}.0011.vdb", ("--output", "r.html"), "it is one file"),
        ("none.####.vdb", ("--output", "r.html"), "matches no file"),
    ],
)
def test_invalid_input_fails_and_writes_nothing(stylized, flags, message, directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("link.html").symlink_to(directory / "sim/smoke.0011.vdb")
    result = invoke_command("report", directory / "sim/smoke.####.vdb", directory / stylized, *flags)
    assert result.exit_code != 0
    assert message in result.output
    assert [path.name for path in tmp_path.iterdir()] == ["link.html"]


def test_page_shows_title_states_settings_and_plots(page):
    assert page.title() == page.inner_text("h1") == f"{MARKUP_NAME}.####.vdb"
    states = ["3 of 6 finished", "1 stale: 14", "1 missing: 15", "1 unreadable: 16"]
    assert page.locator("#states li").all_inner_texts() == states
    assert "steps\n8" in page.inner_text("#settings")
    assert page.evaluate("[...document.images].map(image => image.naturalHeight > 0)") == [True] * 3
    points = [page.locator(f"#plot-{name} .point").count() for name in ("style", "flicker", "mass", "time")]
    assert points == [4, 3, 4, 3]


def test_keys_scrubber_and_plots_seek_the_player(page, directory):
    frames = read_page_data(directory / "report.html")["frames"]
    for key, index in [("ArrowRight", 1), ("End", 5), ("ArrowRight", 0), ("ArrowLeft", 5), ("Home", 0)]:
        page.keyboard.press(key)
        assert page.inner_text("#number") == f"Frame {frames[index]['number']}"
    page.fill("#scrub", "2")
    for side in ("before", "after"):
        assert page.get_attribute(f"#{side} img", "src") == frames[2][side]
    assert page.inner_text("#plot-style output") == f"{frames[2]['style']:.2f}"
    box = page.locator("#plot-flicker .area").bounding_box()
    page.mouse.click(box["x"] + 0.8 * box["width"], box["y"] + 10)
    assert page.inner_text("#number") == "Frame 15"
    assert page.inner_text("#warning").startswith("Missing")
    assert not page.is_visible("#after img")


def test_playback_shows_every_frame_in_order_and_pauses(page):
    page.evaluate("""() => {
        window.seen = [];
        const number = document.querySelector("#number");
        new MutationObserver(() => seen.push(number.textContent)).observe(number, {childList: true});
    }""")
    page.click("#play")
    page.evaluate("new Promise(done => setInterval(() => seen.length > 6 && done(), 20))")
    page.keyboard.press("Space")
    expect(page.locator("#play")).to_have_text("Play")
    assert page.evaluate("seen")[:7] == [f"Frame {number}" for number in (12, 13, 14, 15, 16, 11, 12)]


def test_wipe_follows_the_pointer(page):
    box = page.locator("#stage").bounding_box()

    def get_side_at(fraction):
        point = [box["x"] + fraction * box["width"], box["y"] + box["height"] / 2]
        return page.evaluate("point => document.elementFromPoint(...point).closest('figure').id", point)

    page.keyboard.press("w")
    assert [get_side_at(0.4), get_side_at(0.6)] == ["before", "after"]
    page.mouse.click(box["x"] + 0.3 * box["width"], box["y"] + 50)
    assert [get_side_at(0.2), get_side_at(0.4)] == ["before", "after"]
    page.keyboard.press("b")
    assert get_side_at(0.9) == "before"
    page.click("#modes [data-mode=after]")
    assert get_side_at(0.1) == "after"


def test_page_opens_at_the_first_frame_with_an_output(tab, tmp_path):
    image = encode_jpeg_data_url(np.zeros((8, 8, 3), np.uint8), 8)
    frames = [
        ReportFrame(number=1, state="missing", before=image),
        ReportFrame(number=2, state="finished", before=image, after=image),
    ]
    report_page = ReportPage(
        title="", fps=24, facts={}, settings={}, defaults={}, notes=[], style_picture=None, frames=frames
    )
    (tmp_path / "r.html").write_text(report_page.render_html(), "utf-8")
    tab.goto((tmp_path / "r.html").as_uri())
    expect(tab.locator("#scrub")).to_have_value("1")


def test_markup_in_data_is_shown_as_text(tab, tmp_path):
    text = f"</script><script>alert(1)</script>{MARKUP_NAME}\n${{x}} \\u003c &amp; 煙\u2028"
    frame = ReportFrame(
        number=-1, state="finished", before=encode_jpeg_data_url(np.zeros((8, 8, 3), np.uint8), 8), mass=np.nan
    )
    pairs = {text: text}
    report_page = ReportPage(
        title=text,
        fps=24,
        facts=pairs,
        settings=pairs,
        defaults=pairs,
        notes=[text],
        style_picture=None,
        frames=[frame],
    )
    (tmp_path / "r.html").write_text(report_page.render_html(), "utf-8")
    tab.goto((tmp_path / "r.html").as_uri())
    selectors = ("h1", "#facts dt", "#facts dd", "#settings dd", "#defaults dd", "#notes li")
    assert {tab.locator(selector).first.text_content() for selector in selectors} == {text}
    assert tab.locator("script").count() == 2
    assert not tab.unexpected_events
