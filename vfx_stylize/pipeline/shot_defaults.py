"""A shot's decided defaults. They are stored with the output, so that tasks and later runs of a growing shot agree."""

from collections.abc import Container, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from vfx_stylize.pipeline.cache_keys import CacheKeys, hash_json
from vfx_stylize.pipeline.resolve import open_files
from vfx_stylize.progress import ProgressReporter
from vfx_stylize.settings import Settings
from vfx_stylize.sources.measured_frames import select_measured_frames
from vfx_stylize.sources.particle_source import ParticleSource, ParticleStatistics
from vfx_stylize.sources.shot_files import ShotFiles
from vfx_stylize.sources.source import Shot


@dataclass(frozen=True, kw_only=True)
class ShotDefaults:
    """JSON values for one contiguous range of frames, indexed from 0."""

    look_hash: str
    frame_count: int
    """The shot's length when they were decided."""
    settings: dict[str, Any]
    """The settings whose defaults come from the files."""
    particle_statistics: dict[str, Any] | None
    measured_indices: list[int]
    """The frames from which `measure_shot` and the velocity fit compute all other defaults."""
    file_sizes: list[int]
    """With `take_hash`, these identify the take. They omit the last frame, which may have been incomplete."""
    take_hash: str

    @property
    def content_hash(self) -> str:
        return hash_json([self.settings, self.particle_statistics, self.measured_indices])

    @property
    def input_indices(self) -> set[int]:
        """The measured frames and their predecessors, which the velocity fit reads. Every result depends on them."""
        neighbours = (abs(index - 1) for index in self.measured_indices if self.frame_count > 1)
        return {*self.measured_indices, *neighbours}

    def is_reusable(self, numbers: Sequence[int], cache_keys: CacheKeys) -> bool:
        """Return whether the frames `numbers` are the same take, or its continuation, under the same settings."""
        if self.look_hash != cache_keys.look_hash or len(numbers) <= len(self.file_sizes):
            return False
        if len(numbers) > self.frame_count and (self.frame_count == 1 or not self.measured_indices):
            return False  # A still has no temporal defaults, and empty frames have none at all.
        return self == self.identify_take(numbers[: len(self.file_sizes) + 1], cache_keys)

    def identify_take(self, numbers: Sequence[int], cache_keys: CacheKeys) -> ShotDefaults:
        """Return a copy with the fingerprint of the frames `numbers`. It reads only a few of them."""
        hashed_indices = sorted({*self.input_indices, max(len(numbers) - 2, 0)})
        return replace(
            self,
            file_sizes=[cache_keys.get_file_size(number) for number in numbers[:-1]],
            take_hash=cache_keys.hash_inputs(numbers[index] for index in hashed_indices),
        )


def open_with_defaults(
    files: ShotFiles,
    numbers: Sequence[int],
    output_numbers: Container[int],
    settings: Settings,
    reporter: ProgressReporter,
    cache_keys: CacheKeys,
    stored: ShotDefaults | None,
) -> tuple[Shot, ShotDefaults]:
    """Open the contiguous frames `numbers` with the `stored` defaults if those are reusable, or else decide anew."""
    if stored and stored.is_reusable(numbers, cache_keys):
        shot = open_files(files, numbers, replace(settings, **stored.settings), reporter)
        if isinstance(shot.source, ParticleSource) and stored.particle_statistics:
            statistics = ParticleStatistics(**stored.particle_statistics)
            shot = replace(shot, source=replace(shot.source, statistics=statistics))
        return shot, stored.identify_take(numbers, cache_keys)

    shot = open_files(files, numbers, settings, reporter)
    source, resolved = shot.source, shot.settings
    decided = {
        "grid": None if source.has_particles else source.grid_name,
        "renderer": resolved.render.renderer,
        "up": resolved.render.up,
        "keyframe_spacing": resolved.temporal.keyframe_spacing,
        "smoothing": float(resolved.temporal.smoothing),
    }
    required_indices = {index for index, number in enumerate(numbers) if number in output_numbers}
    defaults = ShotDefaults(
        look_hash=cache_keys.look_hash,
        frame_count=len(numbers),
        settings=decided,
        particle_statistics=asdict(source.get_statistics()) if isinstance(source, ParticleSource) else None,
        measured_indices=[] if resolved.controls.is_identity else [*select_measured_frames(source, required_indices)],
        file_sizes=[],
        take_hash="",
    )
    # A frame's record is then the same whether the defaults were decided or reused.
    shot = replace(shot, settings=replace(resolved, values={**resolved.values, **decided}))
    return shot, defaults.identify_take(numbers, cache_keys)
