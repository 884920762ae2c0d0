"""Content hashes of what a result was computed from. Clock skew and copies on a farm make file times unreliable."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from vfx_stylize.caches.formats import list_referenced_files
from vfx_stylize.caches.sequence import FramePattern
from vfx_stylize.pipeline.validation import list_plugins
from vfx_stylize.settings import SPECS, Settings, get_absolute_path, list_side_patterns, map_paths
from vfx_stylize.sources.conventions.blender_cache import list_related_paths
from vfx_stylize.sources.model_file import list_builtin_model_files
from vfx_stylize.sources.shot_files import ShotFiles

RESULTS_VERSION = 4
"""Increment it when the same inputs and settings give other results. tests/test_results_version.py checks this."""

type CacheKey = dict[str, Any]


def hash_file(path: Path) -> str | None:
    """Return the SHA-256 of the file, or None if it cannot be read."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


def hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


class CacheKeys:
    """The keys of a shot's frames, for its current files and settings. Each file is hashed at most once."""

    def __init__(self, files: ShotFiles, settings: Settings) -> None:
        self._hash_file = cache(hash_file)  # The time samples of one file share its hash.
        self._list_referenced_files = cache(list_referenced_files)
        values = {name: value for name, value in asdict(settings).items() if SPECS[name].group != "Machine"}
        values = map_paths(values | {"frames": None}, self._hash_setting_file)
        if settings.model and (model_path := list_builtin_model_files().get(settings.model)):
            values["model"] = hash_file(model_path)
        self.look_hash = hash_json([values, RESULTS_VERSION, [plugin.identity for plugin in list_plugins(settings)]])
        self._files, self._ranges = files.files, files.get_contiguous_ranges()
        self._step, self._side_patterns = files.step, [FramePattern(text) for text in list_side_patterns(settings)]
        self._initial_file_states = {number: _get_file_state(path) for number, path in files.files.items()}
        self._input_hashes: dict[int, list[str | None]] = {}
        self.defaults_hashes: dict[int, str] = {}
        """The hash of the `ShotDefaults` of each contiguous range, by its first frame. No key is current without it."""

    @property
    def shot_hash(self) -> str:
        """The hash of the first frame, which identifies an input under any path."""
        return str(self._hash_input(min(self._files))[0])

    def compute_key(self, number: int, input_numbers: Iterable[int], max_frame_count: int | None) -> CacheKey:
        """Return the key of output frame `number`, which depends on the input frames `input_numbers`.

        It is current until the shot grows beyond `max_frame_count`.
        """
        frames, span = sorted(input_numbers), self._ranges[number]
        shot = {"shot": [span[0], self._step], "defaults": self.defaults_hashes[span[0]]}
        inputs = {"frames": frames, "inputs": self.hash_inputs(frames), "max_frame_count": max_frame_count}
        return {"look": self.look_hash, **shot, **inputs}

    def is_current(self, number: int, key: Mapping[str, Any]) -> bool:
        """Raise KeyError or TypeError if `key` is malformed."""
        if key["look"] != self.look_hash or not all(frame in self._files for frame in (number, *key["frames"])):
            return False
        if (limit := key["max_frame_count"]) and len(self._ranges[number]) > limit:
            return False
        return key == self.compute_key(number, key["frames"], limit)

    def hash_inputs(self, numbers: Iterable[int]) -> str:
        return hash_json([self._hash_input(number) for number in numbers])

    def get_file_size(self, number: int) -> int:
        return self._initial_file_states[number][0]

    def _hash_setting_file(self, text: str) -> str:
        path = Path(get_absolute_path(text))
        # A shot's stage may load the stylized result, which must not make that result stale.
        paths = list_referenced_files(path, skips_outputs=True)
        return " ".join([str(self._hash_file(path)), *self._hash_referenced_files(paths)])

    def _hash_referenced_files(self, paths: Iterable[Path]) -> list[str]:
        """The result depends on no directory, as a farm may map those."""
        return sorted(f"{path.name} {self._hash_file(path)}" for path in paths)

    def _hash_input(self, number: int) -> list[str | None]:
        if number not in self._input_hashes:
            path = self._files[number]
            side_paths = [pattern.get_path(number) for pattern in self._side_patterns if pattern.is_sequence]
            hashes = [self._hash_file(each) for each in (path, *side_paths, *list_related_paths(path))]
            hashes += self._hash_referenced_files(self._list_referenced_files(path))
            # Either version of a file that changed during the job may have been read, so its results are never current.
            is_unchanged = _get_file_state(path) == self._initial_file_states[number]
            self._input_hashes[number] = hashes if is_unchanged else [os.urandom(16).hex()]
        return self._input_hashes[number]


def _get_file_state(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
