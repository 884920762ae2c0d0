"""A training request, validated before PyTorch is imported."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from vfx_stylize.errors import CacheError, NewerFormatError, OutputError, SettingsError, StyleError
from vfx_stylize.outputs.images import PREVIEW
from vfx_stylize.outputs.ownership import OutputKind, check_outputs
from vfx_stylize.pipeline.cache_keys import hash_file, hash_json
from vfx_stylize.pipeline.resolve import open_files
from vfx_stylize.pipeline.validation import load_styles
from vfx_stylize.progress import ProgressReporter
from vfx_stylize.settings import SPECS, get_absolute_path, get_non_default_values, list_input_paths, map_paths
from vfx_stylize.sources.model_file import METADATA_KEY, MODEL_SUFFIX, ModelFile
from vfx_stylize.sources.shot_files import PathLike, ShotFiles
from vfx_stylize.sources.source import Shot
from vfx_stylize.training_settings import split_options

TARGET_FRAME_PAIR_COUNT = 32
"""The approximate number of frame pairs held in memory, over all shots."""
MIN_FRAME_PAIRS_PER_SHOT = 4
UNRECORDED_OPTIONS = ("checkpoint_every", "preview_every")


def _get_checkpoint_path(output_path: Path) -> Path:
    return output_path.with_name(f"{output_path.stem}.checkpoint{MODEL_SUFFIX}")


def _has_no_motifs(path: Path) -> bool:
    try:
        return not ModelFile.from_path(path).training_settings.motifs
    except StyleError:
        return False


def _is_checkpoint(path: Path) -> bool:
    """A truncated checkpoint still has our key in its header."""
    with path.open("rb") as file:
        has_key = METADATA_KEY.encode() in file.read(4096)
    if has_key:
        try:
            ModelFile.from_path(path)
        except StyleError as error:
            if isinstance(error, NewerFormatError):
                raise
    return has_key


class TrainingConfig:
    def __init__(
        self,
        sources: Sequence[PathLike],
        output: PathLike,
        options: Mapping[str, Any],
        reporter: ProgressReporter,
        overwrite: bool = False,
    ) -> None:
        (training, self.settings), self.reporter, self.output_path = split_options(options), reporter, Path(output)
        if self.output_path.suffix != MODEL_SUFFIX:
            cause = f"its extension is {self.output_path.suffix!r}, which is not a model format"
            raise OutputError(output, cause, f"End it with {MODEL_SUFFIX}")
        self.checkpoint_path = _get_checkpoint_path(self.output_path)
        self.preview_path = self.output_path.with_suffix(".preview.png")
        self.initial_model = ModelFile.from_path_or_name(training.start_from) if training.start_from else None
        initial_settings = self.initial_model.training_settings if self.initial_model else None
        self.training_settings = training.resolve_defaults(self.settings, initial_settings)
        self.renderer = self.settings.renderer or ("lit" if self.training_settings.motifs else "unlit")
        if self.settings.renderer == "liquid":
            cause = "liquid renders particles, and networks train on volumes"
            raise SettingsError("renderer", cause, "Use unlit, lit or fire")
        self.style = load_styles(self.settings)[0]
        self.shots = [ShotFiles.from_pattern(source) for source in sources]
        inputs = [*list_input_paths(self.settings), *(file for shot in self.shots for file in shot.files.values())]
        inputs += [self.initial_model.path] if self.initial_model else []
        check_outputs([self.output_path, self.checkpoint_path, self.preview_path], inputs, None)
        if not overwrite:
            check_outputs([self.output_path], [], OutputKind("a model of this style", self._has_same_style))
            check_outputs([self.checkpoint_path], [], OutputKind("a checkpoint from `train`", _is_checkpoint))
            check_outputs([self.preview_path] if training.preview_every else [], [], PREVIEW)
        self.sources = [self.open_source(shot) for shot in self.shots]
        self.frame_pairs_per_shot = max(TARGET_FRAME_PAIR_COUNT // max(len(sources), 1), MIN_FRAME_PAIRS_PER_SHOT)
        self.config_hash = self._compute_config_hash()

    @classmethod
    def from_request(
        cls,
        sources: Sequence[PathLike],
        output: PathLike,
        options: Mapping[str, Any],
        reporter: ProgressReporter,
        overwrite: bool,
    ) -> Self:
        """Unless `options` give `motifs`, a stored training without any continues as it began."""
        output = Path(output).expanduser()
        paths = (output, _get_checkpoint_path(output)) if output.name else ()
        if options.get("motifs") is None and any(map(_has_no_motifs, paths)):
            config = cls(sources, output, {**options, "motifs": 0}, reporter, overwrite)
            if any(map(config.open_matching_model, paths)):
                return config
        return cls(sources, output, options, reporter, overwrite)

    def open_source(self, shot: ShotFiles) -> Shot:
        numbers = shot.select_frames(self.settings.frames)
        settings = replace(self.settings, renderer=self.renderer)
        try:
            opened = open_files(shot, numbers, settings, self.reporter)
        except SettingsError as error:
            if error.subject != "renderer" or self.settings.renderer:
                raise
            cause = "it holds a surface, and networks train on volumes"
            raise CacheError(shot.files[numbers[0]], cause, "Give a smoke or fire volume") from error
        if opened.source.has_particles:
            cause = "it holds particles, and networks train on volumes"
            raise CacheError(opened.source.path, cause, "Give a smoke or fire volume")
        seconds = (numbers[1] - numbers[0] if len(numbers) > 1 else 1) / self.settings.fps
        temporal = replace(opened.settings.temporal, frame_seconds=seconds)
        return replace(opened, settings=replace(opened.settings, temporal=temporal))

    def open_matching_model(self, path: Path) -> ModelFile | None:
        """Return the model or checkpoint at `path` if it has this training's config hash."""
        try:
            file = ModelFile.from_path(path)
        except StyleError:
            return None
        return file if file.metadata.get("identity") == self.config_hash else None

    def build_metadata(self, step: int, seconds: float) -> dict[str, Any]:
        """Paths are reduced to file names, because models are shared between studios."""
        options = map_paths(self._collect_options(), lambda path: Path(path).name)
        if self.training_settings.start_from:
            options["start_from"] = Path(self.training_settings.start_from).name
        return {
            "version": version("vfx-stylize"),
            "options": options,
            "sources": [Path(str(shot.pattern)).name for shot in self.shots],
            "style_sha256": self.style.digest if self.style else None,
            "identity": self.config_hash,
            "steps": step,
            "seconds": round(seconds, 3),
        }

    def _has_same_style(self, path: Path) -> bool:
        model, settings = ModelFile.from_path(path), self.settings
        stored = model.metadata.get("style_sha256"), model.settings.pattern, model.settings.prompt
        return stored == (self.style.digest if self.style else None, settings.pattern, settings.prompt)

    def _collect_options(self) -> dict[str, Any]:
        values = get_non_default_values(self.settings)
        options = {name: value for name, value in values.items() if SPECS[name].group != "Machine"} | {
            name: value for name, value in asdict(self.training_settings).items() if name not in UNRECORDED_OPTIONS
        }
        return {name: value for name, value in options.items() if value is not None}

    def _compute_config_hash(self) -> str:
        """Files are hashed by content, so that a training can resume on another machine."""
        options = map_paths(self._collect_options(), lambda path: str(hash_file(Path(get_absolute_path(path)))))
        options = {name: value for name, value in options.items() if name != "motifs" or value}
        frames = []
        for files, shot in zip(self.shots, self.sources, strict=True):
            numbers = [shot.source.numbers[index] for index in shot.source.sample_indices(self.frame_pairs_per_shot)]
            frames.append([len(shot.source), *(hash_file(files.files[number]) for number in numbers)])
        return hash_json([options | {"start_from": self.initial_model and hash_file(self.initial_model.path)}, frames])
