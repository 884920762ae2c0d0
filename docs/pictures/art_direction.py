"""Render the sheets of art-direction.md. By default, all of them. Samples and solves stay in WORK, and are reused."""

import hashlib
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
from PIL import Image
from sheets import PICTURE_DIRECTORY, Tiles, render_pair, save_sheet

import vfx_stylize
from vfx_stylize_sims.plume import write_plume

SIZE = 440
PREVIEW_SETTINGS: dict[str, Any] = {"size": SIZE, "albedo": 0.5}


@dataclass(frozen=True)
class Plume:
    resolution: int
    last_frame: int
    seed: int


LIT_PLUME, UNLIT_PLUME = Plume(resolution=128, last_frame=12, seed=1), Plume(resolution=96, last_frame=16, seed=0)


@dataclass(frozen=True)
class ShotStore:
    """Caches samples and solves in `directory`. `source` defaults to the last frame of `LIT_PLUME`."""

    directory: Path

    def get_sample(self, plume: Plume = LIT_PLUME, frame_count: int = 1) -> str:
        """Return the last `frame_count` frames of `plume` as a shot that starts at frame 1."""
        sample_directory = self.directory / f"plume-{plume.resolution}"
        shot_directory = sample_directory / f"last-{frame_count}"
        if not sample_directory.exists():
            write_plume(sample_directory, resolution=plume.resolution, frames=plume.last_frame, seed=plume.seed)
        if not shot_directory.exists():
            shot_directory.mkdir()
            for offset in range(frame_count):
                path = sample_directory / f"plume.{plume.last_frame - offset:04d}.vdb"
                shutil.copy(path, shot_directory / f"{frame_count - offset:04d}.vdb")
        return str(shot_directory / "####.vdb")

    def solve_shot(self, source: str | None = None, **settings: Any) -> str:
        source, settings = source or self.get_sample(), {"style": "swirls"} | settings
        directory = self.directory / hashlib.sha256(repr((source, sorted(settings.items()))).encode()).hexdigest()[:8]
        if not (directory / "0001.vdb").exists():
            vfx_stylize.stylize(source, directory / "####.vdb", **settings)
        return str(directory / "####.vdb")

    def render_result(self, result: str, source: str | None = None, **settings: Any) -> Image.Image:
        return render_pair(source or self.get_sample(), result, **PREVIEW_SETTINGS, **settings)[1]

    def render_solve(self, source: str | None = None, **settings: Any) -> Image.Image:
        return self.render_result(self.solve_shot(source, **settings), source)

    def render_unlit_solve(self, **settings: Any) -> Image.Image:
        return self.render_solve(self.get_sample(UNLIT_PLUME), renderer="unlit", cone=0, **settings)

    def render_applied(self, **controls: Any) -> Image.Image:
        output = str(self.directory / "applied.####.vdb")
        vfx_stylize.apply(self.get_sample(), self.solve_shot(save_edits=True), output, **controls)
        return self.render_result(output)


def render_loss_terms(store: ShotStore) -> Tiles:
    names = "nearest", "histogram", "content", "smoothness"
    tiles = {"Gram": store.render_unlit_solve(style="petals")}
    return tiles | {f"--{name} 1": store.render_unlit_solve(style="petals", **{name: 1}) for name in names}


def render_patterns(store: ShotStore) -> Tiles:
    names = "net", "cumulus", "feathers"
    tiles = {f"--pattern\n{name}": store.render_unlit_solve(style=None, pattern=name) for name in names}
    return tiles | {"--prompt\nroses": store.render_unlit_solve(style=None, prompt="roses", steps=12)}


def render_colour(store: ShotStore) -> Tiles:
    attributes = "position,density,colour"
    return {
        "swirls, with colour": store.render_solve(attributes=attributes),
        "petals, with colour": store.render_solve(attributes=attributes, style="petals"),
        "cells": store.render_solve(style="cells"),
        "cells, --upres 2": store.render_solve(style="cells", upres=2),
    }


def render_masks(store: ShotStore) -> Tiles:
    return {
        "--style swirls": store.render_applied(),
        "--strength 0.3": store.render_applied(strength=0.3),
        "--mask\nP.y:0.55..0.7": store.render_applied(mask="P.y:0.55..0.7"),
        "--outline 0": store.render_applied(outline=0),
        "--style-for\nP.y:0.7..0.6=cells": store.render_solve(style_for=["P.y:0.7..0.6=cells"]),
    }


def render_direction(store: ShotStore) -> Tiles:
    settings = {"style": "flames", "style_size": 1.4}
    return {
        "--style flames": store.render_solve(**settings),
        "--angle 60": store.render_solve(**settings, angle=60),
        "--direction flow": store.render_solve(**settings, direction="flow"),
    }


def render_animation(store: ShotStore) -> Tiles:
    source = store.get_sample(frame_count=10)
    result = store.solve_shot(source, animate=["strength=1:0,3:1", "style_size=3:0.8,7:1.35"])
    return {f"frame {frame}": store.render_result(result, source, frames=str(frame)) for frame in (1, 2, 3, 6, 10)}


def write_wedge(store: ShotStore) -> None:
    vary = {"style": ["swirls", "facets"], "style_size": [0.6, 0.85, 1.1, 1.4]}
    vfx_stylize.wedge(store.get_sample(), output=PICTURE_DIRECTORY / "art-wedge.jpg", vary=vary, **PREVIEW_SETTINGS)


SHEETS = {
    "masks": render_masks,
    "direction": render_direction,
    "keys": render_animation,
    "colour": render_colour,
    "terms": render_loss_terms,
    "words": render_patterns,
}


@click.command(help=__doc__)
@click.argument("directory", metavar="WORK", type=click.Path(file_okay=False, path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice([*SHEETS, "wedge"]))
def main(directory: Path, names: list[str]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for name in names or [*SHEETS, "wedge"]:
        if name == "wedge":
            write_wedge(ShotStore(directory))
        else:
            save_sheet(f"art-{name}", SHEETS[name](ShotStore(directory)).items())


if __name__ == "__main__":
    main()
