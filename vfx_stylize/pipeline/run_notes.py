"""The run notes: a hidden directory beside an output, with its last request, its defaults and frame manifests."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path, PureWindowsPath
from typing import Any

from vfx_stylize.caches.atomic import atomic_path, remove_partial_files
from vfx_stylize.caches.formats import can_hold_samples, get_frame_file_name, merge_frames
from vfx_stylize.caches.sequence import FramePattern, parse_frames
from vfx_stylize.errors import CacheError, NewerFormatError, OutputError, SettingsError, StylizeError
from vfx_stylize.outputs.ownership import OutputKind, check_outputs, get_cache_kind
from vfx_stylize.pipeline.cache_keys import CacheKey, CacheKeys, hash_file, hash_json
from vfx_stylize.pipeline.edit_file import EDIT_KIND, get_edit_path
from vfx_stylize.pipeline.shot_defaults import ShotDefaults, open_with_defaults
from vfx_stylize.progress import ProgressReporter, Report, Status
from vfx_stylize.settings import Settings, get_absolute_path, get_non_default_values, list_input_paths, map_paths
from vfx_stylize.sources.conventions.blender_cache import list_related_paths
from vfx_stylize.sources.shot_files import PathLike, ShotFiles

FORMAT_VERSION = 1
NOTES_DIRECTORY = ".vfx-stylize"


class RunNotes:
    def __init__(self, output: PathLike, frame_count: int | None = None) -> None:
        """`frame_count` is that of the job that writes `output`. By default it is the last run's."""
        self.pattern = FramePattern(output)
        self.directory = self.pattern.get_path(0).parent / NOTES_DIRECTORY / self.pattern.name
        self._request_path = self.directory / "shot.json"
        self._merge_path = self.directory / "merged.json"
        self.is_merged = can_hold_samples(output) and (
            bool(_read_note(self._request_path).get("merged")) if frame_count is None else frame_count > 1
        )
        """Whether the frames are files in this directory, which are finally merged as the output's time samples."""

    def get_frame_path(self, number: int) -> Path:
        path = self.pattern.get_path(number)
        return self.directory / get_frame_file_name(path, number) if self.is_merged else path

    def merge_frames(self, numbers: Sequence[int], source: Path | None, fps: float, edits_meshes: bool) -> None:
        """Write the output from the finished frames `numbers`. `source` is the file whose time samples they are."""
        paths = {number: self.get_frame_path(number) for number in numbers}
        note = {"format": FORMAT_VERSION, "frames": {str(number): hash_file(path) for number, path in paths.items()}}
        if _read_note(self._merge_path) != note | {"output": hash_file(output := self.pattern.canonical_path)}:
            merge_frames(output, paths, source, fps, edits_meshes)
            _write_note(self._merge_path, note | {"output": hash_file(output)})

    def has_merged_frames(self, numbers: Iterable[int]) -> bool:
        """Return whether the output is intact, and holds the frames `numbers` as they now are."""
        note = _read_note(self._merge_path)
        hashes = {str(number): hash_file(self.get_frame_path(number)) for number in numbers}
        is_intact = isinstance(note.get("frames"), dict) and note.get("output") == hash_file(
            self.pattern.canonical_path
        )
        return is_intact and hashes.items() <= note["frames"].items()

    def write_request(self, source: FramePattern, settings: Settings) -> None:
        """Record the input and the settings that the output is now computed from."""
        fields = _describe_request(str(source), settings, get_absolute_path)
        _update_note(self._request_path, fields | ({"merged": True} if self.is_merged else {}))

    def has_mapped_request(self, source: FramePattern, settings: Settings) -> bool:
        """Return whether the recorded request is this one, but for the directories in its paths."""

        def get_name(path: str) -> str:
            return PureWindowsPath(path).name  # It splits at the separators of every system.

        with suppress(CacheError, SettingsError):
            recorded_source, values = self.read_request()
            recorded = _describe_request(recorded_source, Settings.from_mapping(values), get_name)
            return recorded == _describe_request(str(source), settings, get_name)
        return False

    def write_defaults(self, first_number: int, defaults: ShotDefaults) -> None:
        """Store the defaults of the contiguous frames that start at `first_number`."""
        fields = asdict(defaults)
        _update_note(self._get_defaults_path(first_number), {"defaults": fields, "hash": hash_json(fields)})

    def read_defaults(self, first_number: int) -> ShotDefaults | None:
        """Return None if there are none, or they are corrupt."""
        note = _read_note(self._get_defaults_path(first_number))
        with suppress(KeyError, TypeError):
            if note["hash"] == hash_json(note["defaults"]):
                return ShotDefaults(**note["defaults"])
        return None

    def read_request(self) -> tuple[str, dict[str, Any]]:
        """Return the last run's input and settings."""
        request = _read_note(self._request_path)
        if not (isinstance(request.get("input"), str) and isinstance(request.get("settings"), dict)):
            cause = f"{self.directory.parent} has no readable run notes for it, and `apply` writes none"
            raise CacheError(str(self.pattern), cause, "Check the name, or give --input and the run's settings")
        return request["input"], request["settings"]

    def list_inputs(self) -> list[Path]:
        """Return the style, paintings and other files that the last run's settings name."""
        with suppress(CacheError, SettingsError):
            return list_input_paths(Settings.from_mapping(self.read_request()[1]))
        return []

    def write_manifest(self, number: int, key: CacheKey, settings: Settings, report: Report, seconds: float) -> None:
        """Mark frame `number` as finished. Call it after the frame's files are written."""
        fields = {"stamp": key, "outputs": self._hash_outputs(number, settings.save_edits), "report": asdict(report)}
        fields |= {"side_outputs": hashes} if (hashes := self._hash_side_outputs(number)) else {}
        _write_note(self._get_manifest_path(number), {"format": FORMAT_VERSION, **fields, "seconds": round(seconds, 3)})

    def get_elapsed_seconds(self, number: int, cache_keys: CacheKeys) -> float | None:
        """Return the time that frame `number` took, or None unless its files are intact and its key is current."""
        manifest = _read_note(self._get_manifest_path(number))
        with suppress(KeyError, TypeError, ValueError):
            outputs = manifest["outputs"]
            is_current = cache_keys.is_current(number, manifest["stamp"])
            is_current = is_current and manifest.get("side_outputs", []) == self._hash_side_outputs(number)
            if is_current and outputs == self._hash_outputs(number, len(outputs) > 1) and all(outputs):
                Report(**manifest["report"])  # Raises TypeError if it is malformed.
                return float(manifest["seconds"])
        return None

    def check_replaceable(self, numbers: Iterable[int], with_edits: bool) -> None:
        """Apply the ownership rule to these frames. A file that matches its manifest, or is corrupt, is replaceable."""
        if self.is_merged:
            note = _read_note(self._merge_path)
            kind = _with_manifest(get_cache_kind("stylize"), [note.get("output")] if note else None)
            check_outputs([self.pattern.canonical_path], [], kind)
        for number in numbers:
            path, hashes = self.get_frame_path(number), _read_note(self._get_manifest_path(number)).get("outputs")
            check_outputs([path], [], _with_manifest(get_cache_kind("stylize"), hashes))
            check_outputs([get_edit_path(path)] * with_edits, [], _with_manifest(EDIT_KIND, hashes))

    def find_leftovers(self, numbers: Collection[int]) -> list[int]:
        """Return the output's frames on disk that are not among the input's `numbers`."""
        return [number for number in self.pattern.list_frames() if self.pattern.is_sequence and number not in numbers]

    def read_report(self, number: int) -> Report:
        """Return the report of the finished frame `number`."""
        return Report(**_read_note(self._get_manifest_path(number))["report"])

    def list_manifest_frames(self, numbers: Iterable[int]) -> list[int]:
        """Return those of `numbers` that have a manifest, the most recently written first."""
        paths = {number: self._get_manifest_path(number) for number in numbers}
        times = {number: path.stat().st_mtime_ns for number, path in paths.items() if path.is_file()}
        return sorted(times, key=times.__getitem__, reverse=True)

    def invalidate_frames(self, frames: Iterable[int], keyframes: Iterable[int]) -> None:
        _delete_files([*map(self._get_manifest_path, frames), *self._list_keyframe_paths(keyframes)])

    def get_keyframe_path(self, number: int, is_checkpoint: bool) -> Path:
        return self.directory / f"{number}.{'checkpoint' if is_checkpoint else 'keyframe'}"

    def remove_temporary_files(
        self, frames: Sequence[int], keyframes: Sequence[int], checkpoints: Collection[int], first_number: int
    ) -> None:
        """Delete `keyframes` except `checkpoints`, and the partial files that killed workers left."""
        keyframe_paths = self._list_keyframe_paths(keyframes)
        _delete_files(set(keyframe_paths) - {self.get_keyframe_path(number, True) for number in checkpoints})
        outputs = [*map(self.get_frame_path, frames), self.pattern.canonical_path]
        note_paths = self._request_path, self._get_defaults_path(first_number), *map(self._get_manifest_path, frames)
        remove_partial_files([*note_paths, *keyframe_paths, *outputs, *map(get_edit_path, outputs)])

    def _list_keyframe_paths(self, numbers: Iterable[int]) -> list[Path]:
        return [self.get_keyframe_path(number, is_checkpoint) for number in numbers for is_checkpoint in (False, True)]

    def _get_defaults_path(self, first_number: int) -> Path:
        return self.directory / f"defaults.{first_number}.json"

    def _get_manifest_path(self, number: int) -> Path:
        return self.directory / f"{number}.json"

    def _hash_outputs(self, number: int, with_edit: bool) -> list[str | None]:
        path = self.get_frame_path(number)
        return [hash_file(file) for file in ([path, get_edit_path(path)] if with_edit else [path])]

    def _hash_side_outputs(self, number: int) -> list[str | None]:
        return [hash_file(path) for path in list_related_paths(self.pattern.get_path(number))]


def _describe_request(source: str, settings: Settings, map_path: Callable[[str], str]) -> dict[str, Any]:
    values = {name: value for name, value in get_non_default_values(settings).items() if name != "frames"}
    return {"input": map_path(source), "settings": map_paths(values, map_path)}


def _with_manifest(kind: OutputKind, hashes: object) -> OutputKind:
    def matches(path: Path) -> bool:
        try:
            return kind.matches(path) or (isinstance(hashes, list) and hash_file(path) in hashes)
        except NewerFormatError:
            raise
        except CacheError:
            return isinstance(hashes, list)

    return replace(kind, matches=matches)


def _read_note(path: Path) -> dict[str, Any]:
    """Return {} for a missing or corrupt note, which makes its work run again."""
    with suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        note = dict(json.loads(path.read_bytes()))
        NewerFormatError.check(path, "this run note", note["format"], FORMAT_VERSION)
        return note
    return {}


def _write_note(path: Path, value: dict[str, Any]) -> None:
    with atomic_path(path) as temporary_path:
        temporary_path.write_text(json.dumps(value))


def _update_note(path: Path, fields: dict[str, Any]) -> None:
    note = json.loads(json.dumps({"format": FORMAT_VERSION, **fields}))  # Tuples become lists, as when read.
    if _read_note(path) != note:
        try:
            _write_note(path, note)
        except OutputError:
            if _read_note(path) != note:  # Otherwise a duplicate task wrote it first.
                raise


def _delete_files(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()


def _load_defaults_hashes(notes: RunNotes, files: ShotFiles, settings: Settings, cache_keys: CacheKeys) -> None:
    """Give `cache_keys` the defaults that a run would now use. It has none for a shot that cannot be opened."""
    for numbers in {span[0]: span for span in files.get_contiguous_ranges().values()}.values():
        defaults = notes.read_defaults(numbers[0])
        with suppress(StylizeError):
            if notes.list_manifest_frames(numbers):
                if not (defaults and defaults.is_reusable(numbers, cache_keys)):
                    _, defaults = open_with_defaults(files, numbers, (), settings, ProgressReporter(), cache_keys, None)
                cache_keys.defaults_hashes[numbers[0]] = defaults.content_hash


def get_status(output: PathLike, source: PathLike | None, settings_values: Mapping[str, Any]) -> Status:
    notes, values = RunNotes(output), dict(settings_values)
    if source is None:
        if names := sorted(set(settings_values) - {"frames"}):
            raise SettingsError(names[0], "settings require --input", "Give --input too, or neither")
        last_source, stored = notes.read_request()
        values = stored | values
        try:
            files = ShotFiles.from_pattern(last_source)
        except CacheError as error:
            remedy = "Give --input and the run's settings, if it has moved"
            raise CacheError(last_source, f"the input of {output} is not there", remedy) from error
    else:
        files = ShotFiles.from_pattern(source)
    settings = Settings.from_mapping(values)
    cache_keys = CacheKeys(files, settings)
    _load_defaults_hashes(notes, files, settings, cache_keys)
    numbers = files.add_subframes(parse_frames(settings.frames)) if settings.frames else list(files.files)
    if not notes.directory.exists():
        notes = RunNotes(output, len(numbers))
    if not (notes.pattern.is_sequence or notes.is_merged or settings.frames):
        numbers = notes.list_manifest_frames(numbers)[:1] or numbers[:1]
    elapsed = {number: notes.get_elapsed_seconds(number, cache_keys) for number in numbers}
    seconds = {number: value for number, value in elapsed.items() if value is not None}
    present = {number for number in numbers if notes.get_frame_path(number).is_file()}
    if notes.is_merged and len(seconds) == len(numbers) and not notes.has_merged_frames(numbers):
        seconds = {}  # The shot is not finished until its frames are merged.
    return Status(
        source=str(files.pattern),
        settings=values,
        finished=tuple(seconds),
        stale=tuple(sorted(present - set(seconds))),
        missing=tuple(number for number in numbers if number not in present),
        seconds=seconds,
        leftover=tuple(notes.find_leftovers(files.files)),
    )
