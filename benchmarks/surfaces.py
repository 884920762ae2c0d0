"""Relief on the sample dam break's level set, against the dense baseline in surface_baseline.py."""

import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Self

import click
import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from scipy.spatial import KDTree
from torch import Tensor

import vfx_stylize
from benchmarks import common, surface_baseline
from benchmarks.common import COMMAND, Usage, measure_command, print_header, print_row, work_directory_argument
from benchmarks.surface_scores import SETUPS, SourceView, measure_flicker
from benchmarks.yardstick.compare import get_style_key, style_option, styles_option
from benchmarks.yardstick.shot import save_image
from benchmarks.yardstick.style import StyleDistance
from vfx_stylize.caches.vdb import write_vdb
from vfx_stylize.fields.volume import IndexBox, Volume
from vfx_stylize_sims.liquid import TANK_CORNER, TANK_SIZE

PARTICLE_COUNT, FRAME_COUNT = 200_000, 24
PATTERN = "surface.####.vdb"
STYLE_WIDTH_VOXELS = 96
"""The default style size of this shot."""
SCORED_FRAMES = 5, 12, 20
"""None of them is an anchor, whose relief is the sharpest."""
BASELINE_FRAME = 12
CONTACT_VOXELS = 1.5
NEIGHBOUR_COUNT = 12
SCALED_FRAMES, COPY_COUNT = range(10, 13), 10
COPY_STRIDE_VOXELS = 160, 0, 88
IMPORT_SCRIPT = "import gc, os; gc.disable(); import vfx_stylize.pipeline.run; os._exit(0)"
SCORE_TITLES = *SETUPS, "With the walls"


def get_path(directory: Path, number: int) -> Path:
    return directory / f"surface.{number:04d}.vdb"


@dataclass
class SurfaceShot:
    directory: Path
    _views: dict[tuple[int, str], SourceView] = field(default_factory=dict)

    @classmethod
    def load_or_create(cls, work_directory: Path) -> Self:
        directory = work_directory / f"liquid-{PARTICLE_COUNT}-{FRAME_COUNT}" / "shot"
        if not get_path(directory, FRAME_COUNT).exists():
            flags = common.format_flags({"particles": PARTICLE_COUNT, "frames": FRAME_COUNT})
            measure_command(COMMAND, "sample", "liquid", directory, "--surface", *flags)
        return cls(directory)

    @cached_property
    def collider(self) -> Volume:
        return vfx_stylize.read(self.directory / "collider.vdb")["collider"]

    @cached_property
    def voxel_size(self) -> float:
        return float(self.collider.voxel_size[0])

    @cached_property
    def box(self) -> IndexBox:
        """The voxels that contain the whole shot."""
        paths = (get_path(self.directory, number) for number in range(1, FRAME_COUNT + 1))
        boxes = np.array([vfx_stylize.read(path)["surface"].index_box() for path in paths])
        return tuple(boxes[:, 0].min(0) - 4), tuple(boxes[:, 1].max(0) + 4)

    @cached_property
    def is_free(self) -> Tensor:
        """The voxels that are clear of the tank's walls and the collider."""
        is_clear = self.collider.to_dense(self.box) > CONTACT_VOXELS * self.voxel_size
        voxels = np.moveaxis(np.indices(is_clear.shape), 0, 3) + self.box[0]
        low, high = np.array([TANK_CORNER, np.add(TANK_CORNER, TANK_SIZE)]) / self.voxel_size
        return torch.from_numpy(is_clear & (np.minimum(voxels - low, high - voxels).min(3) > CONTACT_VOXELS))

    def read_distances(self, directory: Path, number: int) -> Tensor:
        level_set = vfx_stylize.read(get_path(directory, number))["surface"]
        return torch.from_numpy(level_set.to_dense(self.box) / self.voxel_size)

    def read_offsets(self, number: int) -> Tensor:
        """Return [3, x, y, z] offsets to the previous frame, from the paths of the nearest particles."""
        frames = (vfx_stylize.read(self.directory / f"liquid.{each:04d}.bgeo.sc") for each in (number - 1, number))
        previous, current = (frame["P"][np.argsort(frame["id"])] / self.voxel_size for frame in frames)
        is_near = (self.read_distances(self.directory, number) < 2.9).numpy()
        _, indices = KDTree(current).query(np.argwhere(is_near) + self.box[0], NEIGHBOUR_COUNT)
        offsets = np.zeros((3, *is_near.shape), np.float32)
        offsets[:, is_near] = (previous - current)[indices].mean(1).T
        nearest = ndimage.distance_transform_edt(~is_near, return_distances=False, return_indices=True)
        return torch.from_numpy(offsets[:, *nearest])

    def get_view(self, number: int, name: str) -> SourceView:
        if (number, name) not in self._views:
            source = self.read_distances(self.directory, number)
            self._views[number, name] = SourceView.from_level_set(source, self.is_free, SETUPS[name])
        return self._views[number, name]

    def get_settings(self, style: str) -> dict[str, object]:
        return {"style": style, "style_size": STYLE_WIDTH_VOXELS * self.voxel_size, "device": "cpu", "threads": 1}

    def run_command(self, result_directory: Path, style: str, **settings: object) -> Usage:
        patterns = (path / PATTERN for path in (self.directory, common.clear_directory(result_directory)))
        settings |= self.get_settings(style) | {"collider": self.directory / "collider.vdb"}
        return measure_command(COMMAND, "run", *patterns, *common.format_flags(settings))

    def score_style(self, results: dict[int, Tensor], distance: StyleDistance, sheet_path: Path) -> list[float]:
        """Return the scores of `SCORE_TITLES`, as means over the frames in `results`, and draw their images."""
        views = [(self.get_view(number, name), result) for number, result in results.items() for name in SETUPS]
        images, ratios = [view.render_result(result) for view, result in views], []
        for (view, _), image in zip(views, images, strict=True):
            ratios.append(view.measure_distances(image, distance) / view.measure_distances(view.image, distance))
        rows, columns = np.max([image.shape[2:] for image in images], 0)
        tiles = [F.pad(image[0, 0], (0, columns - image.shape[3], 0, rows - image.shape[2])) for image in images]
        save_image(torch.cat([torch.hstack(row) for row in batched(tiles, len(SETUPS), strict=True)]), sheet_path)
        free, whole = np.reshape(ratios, (len(results), len(SETUPS), 2)).mean(0).T
        return [*free, whole.mean()]

    def score_flicker(self, result_directory: Path, number: int) -> list[float]:
        source, result = (
            [self.read_distances(directory, each) for each in (number - 1, number)]
            for directory in (self.directory, result_directory)
        )
        return measure_flicker(source, result, self.read_offsets(number), self.get_view(number, "front"))


def repeat_volume(volume: Volume, copy_count: int) -> Volume:
    """Return copies of `volume` in two rows."""
    shifts = np.array([(index % 2, 0, index // 2) for index in range(copy_count)], np.int32) * COPY_STRIDE_VOXELS
    origins = (volume.origins + shifts[:, None]).reshape(-1, 3).astype(np.int32)
    values, active = (np.concatenate([array] * copy_count) for array in (volume.values, volume.active))
    return replace(volume, origins=origins, values=values, active=active)


@click.group(help=__doc__)
def main() -> None:
    torch.set_num_threads(1)


@main.command("score")
@work_directory_argument
@styles_option
@click.option("--steps", "step_count", type=int, help="For vfx-stylize, whose default takes none.")
def score_styles(work_directory: Path, styles: list[str], step_count: int | None) -> None:
    """Time the command on one thread, and score its result. Each style takes about two minutes."""
    shot = SurfaceShot.load_or_create(work_directory)
    print_header("Style", "CPU seconds a frame", *SCORE_TITLES, "flicker", "Inside the outline")
    for style in styles:
        directory = shot.directory.with_name(f"surface-{get_style_key(style)}")
        usage = shot.run_command(directory, style, **({"steps": step_count} if step_count else {}))
        results = {number: shot.read_distances(directory, number) for number in SCORED_FRAMES}
        scores = shot.score_style(results, StyleDistance(style, "cpu", STYLE_WIDTH_VOXELS), directory / "sheet.png")
        flickers = np.mean([shot.score_flicker(directory, number) for number in SCORED_FRAMES], 0)
        print_row(Path(style).name, usage.cpu_seconds / FRAME_COUNT, *scores, *flickers, digits=2)


@main.command("baseline")
@work_directory_argument
@style_option
def score_baseline(work_directory: Path, style: str) -> None:
    """Time and score the baseline on one frame. It is dense, so every frame costs about the same."""
    shot, distance = SurfaceShot.load_or_create(work_directory), StyleDistance(style, "cpu", STYLE_WIDTH_VOXELS)
    source, is_free, start = shot.read_distances(shot.directory, BASELINE_FRAME), shot.is_free, time.process_time()
    results = {BASELINE_FRAME: surface_baseline.stylize_level_set(source, is_free, distance)}
    seconds = time.process_time() - start
    scores = shot.score_style(results, distance, shot.directory.with_name("surface-baseline.png"))
    print_header("Style", "CPU seconds a frame", *SCORE_TITLES)
    print_row(Path(style).name, seconds, *scores, digits=2)


@main.command("scale")
@work_directory_argument
@style_option
def measure_scaling(work_directory: Path, style: str) -> None:
    """Time three frames of one dam break and of ten: the whole command, and without its imports."""
    shot = SurfaceShot.load_or_create(work_directory)
    import_seconds = measure_command(COMMAND.with_name("python"), "-c", IMPORT_SCRIPT).cpu_seconds
    print_header("Copies", "CPU seconds", "Without imports", "Peak GiB")
    for copy_count in (1, COPY_COUNT):
        directory = common.clear_directory(shot.directory.with_name("copies"))
        directory.mkdir()
        for number in SCALED_FRAMES:
            frame = vfx_stylize.read(get_path(shot.directory, number))
            grids = [(name, repeat_volume(frame[name], copy_count)) for name in ("surface", "vel")]
            write_vdb(get_path(directory, number), grids, classes=["level set", "unknown"], up_axis="y")
        flags = common.format_flags(shot.get_settings(style))
        usage = measure_command(COMMAND, "run", directory / PATTERN, directory / "result" / PATTERN, *flags)
        print_row(copy_count, usage.cpu_seconds, usage.cpu_seconds - import_seconds, usage.peak_gib, digits=1)


if __name__ == "__main__":
    main()
