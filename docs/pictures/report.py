"""Take report.jpg, a screenshot of the review page for SHOT. By default SHOT is a new sample plume."""

import shutil
import tempfile
from pathlib import Path

import click
from playwright.sync_api import sync_playwright
from sheets import PICTURE_DIRECTORY

import vfx_stylize
from vfx_stylize_sims.plume import write_plume

CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
CLIP = {"x": 0, "y": 0, "width": 1400, "height": 810}


@click.command(help=__doc__)
@click.argument("shot", required=False)
def main(shot: str | None) -> None:
    with tempfile.TemporaryDirectory() as directory:
        shot = shot or write_plume(directory, resolution=96, frames=16)
        output, report_path = Path(directory, "swirls.####.vdb"), Path(directory, "report.html")
        vfx_stylize.stylize(shot, output, style="swirls", renderer="unlit", cone=0, steps=10, frames="1-14")
        vfx_stylize.report(shot, output, output=report_path)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS)
            page = browser.new_context(offline=True, viewport={"width": 1400, "height": 830}).new_page()
            page.goto(report_path.as_uri())
            page.fill("#scrub", "11")
            page.screenshot(path=PICTURE_DIRECTORY / "report.jpg", quality=85, clip=CLIP)


if __name__ == "__main__":
    main()
