"""The benchmark shot and its results as directories of VDB files."""

import json
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

import vfx_stylize
from benchmarks.common import COMMAND, Usage, clear_directory, format_flags, measure_command
from benchmarks.yardstick.simulation import SIZES, simulate_shot
from benchmarks.yardstick.style import EXTINCTION, STYLE_WIDTH_VOXELS

FPS = 24
FILE_PATTERN = "smoke.####.vdb"


def get_frame_path(directory: Path, frame_number: int) -> Path:
    return directory / f"smoke.{frame_number:04d}.vdb"


def write_frame(path: Path, density: Tensor, velocity: Tensor | None = None) -> None:
    """`vel` is stored in world units per second, and only within 4 voxels of the smoke."""
    width, grids = density.shape[0], {"density": density}
    if velocity is not None:
        near_smoke = F.max_pool3d(density[None], 9, 1, 4) > 0
        grids["vel"] = (velocity * near_smoke * FPS / width).permute(1, 2, 3, 0)
    volumes = {name: vfx_stylize.Volume.from_dense(grid.cpu(), voxel_size=1 / width) for name, grid in grids.items()}
    vfx_stylize.write(path, volumes, overwrite=True)


def write_result(directory: Path, densities: Iterable[Tensor]) -> None:
    for frame_number, density in enumerate(densities, 1):
        write_frame(get_frame_path(directory, frame_number), density)


def save_image(pixels: Tensor, path: Path) -> None:
    """`pixels` is [rows, columns] or [rows, columns, 3], from 0 to 1."""
    Image.fromarray((pixels * 255).byte().numpy()).save(path)


@dataclass(frozen=True)
class Shot:
    """A directory of source frames, numbered from 1, that `shot.json` describes."""

    directory: Path
    size: str
    frame_count: int

    @classmethod
    def load(cls, directory: Path) -> Self:
        description = json.loads((directory / "shot.json").read_text())
        return cls(directory, description["size"], description["frames"])

    @classmethod
    def create(cls, directory: Path, size: str, frame_count: int, seed: int) -> Self:
        frames = zip(*simulate_shot(size, frame_count, torch.device("cpu"), seed), strict=True)
        for frame_number, (density, velocity) in enumerate(frames, 1):
            write_frame(get_frame_path(directory, frame_number), density, velocity)
        return cls(directory, size, frame_count)._write_description()

    @classmethod
    def load_or_create(cls, work_directory: Path, size: str, frame_count: int = 24, seed: int = 0) -> Self:
        """Each shot has its own parent directory in `work_directory`, which also holds its results."""
        directory = work_directory / f"{size}-{frame_count}-seed{seed}" / "shot"
        if (directory / "shot.json").exists():
            return cls.load(directory)
        return cls.create(directory, size, frame_count, seed)

    @property
    def shape(self) -> tuple[int, int, int]:
        return SIZES[self.size]

    @property
    def style_size(self) -> float:
        """The width of the style picture in world units."""
        return STYLE_WIDTH_VOXELS / self.shape[0]

    @property
    def frame_numbers(self) -> range:
        return range(1, self.frame_count + 1)

    def get_result_directory(self, name: str) -> Path:
        return self.directory.with_name(name)

    def copy_frames(self, frame_numbers: range) -> Self:
        """Return `frame_numbers` as a separate shot that starts at frame 1."""
        directory = self.get_result_directory(f"frames-{frame_numbers[0]}-{frame_numbers[-1]}") / "shot"
        directory.mkdir(parents=True, exist_ok=True)
        for new_number, frame_number in enumerate(frame_numbers, 1):
            shutil.copy(get_frame_path(self.directory, frame_number), get_frame_path(directory, new_number))
        return type(self)(directory, self.size, len(frame_numbers))._write_description()

    def read_density(self, frame_number: int, result_directory: Path | None = None) -> Tensor:
        """Read a frame of the source, or of the result in `result_directory`."""
        return self._read_grid(get_frame_path(result_directory or self.directory, frame_number), "density")

    def read_velocity(self, frame_number: int) -> Tensor:
        velocity = self._read_grid(get_frame_path(self.directory, frame_number), "vel")
        return velocity.permute(3, 0, 1, 2) * self.shape[0] / FPS

    def read_densities(self, result_directory: Path | None = None) -> list[Tensor]:
        return [self.read_density(frame_number, result_directory) for frame_number in self.frame_numbers]

    def read_velocities(self) -> list[Tensor]:
        return [self.read_velocity(frame_number) for frame_number in self.frame_numbers]

    def get_view_settings(self) -> dict[str, object]:
        """The settings with which vfx-stylize renders the image that the unlit scores measure."""
        return {"renderer": "unlit", "camera": "front", "extinction": EXTINCTION, "style_size": self.style_size}

    def run_command(self, result_directory: Path, program: Iterable[object] = (COMMAND,), **settings: object) -> Usage:
        """Replace `result_directory` with the output of `vfx-stylize run`, by default on the CPU."""
        patterns = self.directory / FILE_PATTERN, clear_directory(result_directory) / FILE_PATTERN
        return measure_command(*program, "run", *patterns, *format_flags({"device": "cpu"} | settings))

    def _read_grid(self, path: Path, name: str) -> Tensor:
        volume = vfx_stylize.read(path, grids=[name])[name]
        return torch.from_numpy(volume.to_dense(((0, 0, 0), tuple(side - 1 for side in self.shape))))

    def _write_description(self) -> Self:
        description = {"size": self.size, "frames": self.frame_count, "style_size": self.style_size}
        (self.directory / "shot.json").write_text(json.dumps(description))
        return self
