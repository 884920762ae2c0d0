"""An archive as flat tables of objects and properties, whose samples are read on demand, and its writer.

The tables know no schemas, so a copy keeps whatever the archive holds.
"""

import ctypes
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from alembic3d import Abc, Util
from alembic3d.AbcCoreAbstract import AcyclicFlag, DataType, MetaData, TimeSampling, TimeSamplingType, TimeVector

from vfx_stylize.caches.cache import PROVENANCE_KEY
from vfx_stylize.caches.guards import translate_read_errors, write_atomically
from vfx_stylize.caches.sequence import SUBFRAME_TOLERANCE
from vfx_stylize.errors import CacheError

type Key = tuple[str, ...]
"""An object's path, and then the names of nested properties."""
type Metadata = Mapping[str, str]
type SampleSources = dict[tuple[Key, int], tuple[Path, str]]
"""The `source` of each sample that has one, by its property and index."""

ROOT = "/"
APPLICATION_KEY, FPS_KEY = "_ai_Application", "_ai_DCC_FPS"
DEFAULT_FPS = 24.0
_WIDE_INTEGER_PODS = (Util.POD.kInt64POD, Util.POD.kUint64POD)
"""The bindings pass arrays of these as 32-bit integers, and truncate in silence."""


class Sample(NamedTuple):
    value: Any
    source: tuple[Path, str] | None = None
    """For an array that may have been truncated, its file and the digest that is stored there."""


@dataclass(frozen=True)
class Property:
    data_type: Any
    metadata: Metadata
    is_array: bool
    sampling: Any
    sample_count: int
    read_sample: Callable[[int], Sample]

    @classmethod
    def from_value(
        cls, value: Any, pod: str, extent: int = 1, metadata: Mapping[str, str] = {}, is_array: bool = True
    ) -> Self:
        """Return a static property. `pod` is a name such as "Float32"."""
        data_type = DataType(getattr(Util.POD, f"k{pod}POD"), extent)
        return cls(data_type, metadata, is_array, TimeSampling(), 1, lambda _: Sample(value))

    def find_index(self, seconds: float) -> int:
        return int(self.sampling.getNearIndex(seconds, self.sample_count))

    def read_value(self, seconds: float) -> Any:
        """Return the nearest sample. Rows of two samples need not be the same points, so nothing is interpolated."""
        return self.read_sample(self.find_index(seconds)).value

    def with_values(self, values: Mapping[int, Any]) -> Self:
        """Return a copy with `values` at their sample indices."""
        return replace(self, read_sample=lambda i: Sample(values[i]) if i in values else self.read_sample(i))

    def extract_sample(self, seconds: float, sampling: Any) -> Self:
        index = self.find_index(seconds)
        return replace(self, sampling=sampling, sample_count=1, read_sample=lambda _: self.read_sample(index))


@dataclass
class Archive:
    """In each table, a parent comes before its children."""

    objects: dict[str, Metadata]
    """By path. That of `ROOT` is the archive's own metadata."""
    instances: dict[str, str] = field(default_factory=dict)
    """The path of the object that each instance refers to."""
    compounds: dict[Key, Metadata] = field(default_factory=dict)
    properties: dict[Key, Property] = field(default_factory=dict)
    samplings: Sequence[Any] = ()
    """The time samplings after the default one. Maya's archives refer to them by index."""
    stored_keys: list[Key] = field(default_factory=list)
    """Those of the compounds and properties that were read, in the order that a copy keeps."""

    @classmethod
    def from_reader(cls, path: Path, reader: Any) -> Self:
        samplings = [reader.getTimeSampling(index) for index in range(1, reader.getNumTimeSamplings())]
        archive = cls({}, samplings=samplings)
        for each in iter_objects(reader.getTop()):
            if each.isInstanceRoot():
                archive.instances[each.getFullName()] = each.instanceSourcePath()
            elif not each.isInstanceDescendant():
                archive.objects[each.getFullName()] = parse_metadata(each.getMetaData())
                archive._add_properties(path, (each.getFullName(),), each.getProperties())
        for name, target in archive.instances.items():
            if target not in archive.objects:
                raise ValueError(f"the instance {name} refers to the missing object {target!r}")
        return archive

    def _add_properties(self, path: Path, parent_key: Key, compound: Any) -> None:
        for header in compound.propertyheaders:
            key, metadata = (*parent_key, header.getName()), parse_metadata(header.getMetaData())
            stored = compound.getProperty(header.getName())
            self.stored_keys.append(key)
            if header.isCompound():
                self.compounds[key] = metadata
                self._add_properties(path, key, stored)
            else:
                layout = header.getDataType(), metadata, header.isArray(), stored.getTimeSampling()
                self.properties[key] = Property(*layout, stored.getNumSamples(), partial(_read, path, key, stored))

    def copy(self) -> Self:
        return replace(self, objects={**self.objects}, compounds={**self.compounds}, properties={**self.properties})

    def read_value(self, key: Key, seconds: float) -> Any:
        """Return None if there is no such property, or it has no samples."""
        stored = self.properties.get(key)
        return stored.read_value(seconds) if stored and stored.sample_count else None

    def get_stated_fps(self) -> float | None:
        texts = (self.objects[ROOT].get(key) for key in (FPS_KEY, "FramesPerTimeUnit"))
        return next((float(text) for text in texts if text and 0 < float(text) < 1e6), None)

    def get_fps(self) -> float:
        """Without a stated rate, a cycle of the first time sampling is a frame. The default's cycle is a second."""
        kinds = [sampling.getTimeSamplingType() for sampling in self.samplings]
        rates = (1 / kind.getTimePerCycle() for kind in kinds if not kind.isAcyclic())
        return self.get_stated_fps() or next(rates, DEFAULT_FPS if kinds else 1.0)

    def set_fps(self, fps: float) -> None:
        self.objects[ROOT] = {**self.objects[ROOT], FPS_KEY: repr(fps)}

    def list_frames(self, key: Key) -> list[float]:
        """Return the frame numbers of a property's samples. A single sample with the default sampling has none."""
        stored = self.properties.get(key)
        if not stored or (stored.sample_count == 1 and stored.sampling == TimeSampling()):
            return []
        return [self.convert_to_frame(stored.sampling.getSampleTime(index)) for index in range(stored.sample_count)]

    def convert_to_frame(self, seconds: float) -> float:
        frame = seconds * self.get_fps()
        return round(frame, 0 if abs(frame - round(frame)) <= SUBFRAME_TOLERANCE else 3)


def iter_objects(parent: Any) -> Iterator[Any]:
    yield parent
    for child in parent.children:
        yield from iter_objects(child)


def parse_metadata(metadata: Any) -> Metadata:
    return dict(entry.partition("=")[::2] for entry in metadata.serialize().split(";") if entry)


def build_sampling(frames: Sequence[float], fps: float) -> Any:
    step = (frames[-1] - frames[0]) / (len(frames) - 1) if len(frames) > 1 else 1
    if all(abs(frames[0] + index * step - frame) <= SUBFRAME_TOLERANCE for index, frame in enumerate(frames)):
        return TimeSampling(step / fps, frames[0] / fps)
    times = TimeVector()
    times.extend(frame / fps for frame in frames)
    return TimeSampling(TimeSamplingType(AcyclicFlag.kAcyclic), times)


def open_reader(path: Path) -> Any:
    try:
        return Abc.IArchive(os.fsencode(path))
    except RuntimeError as error:
        raise ValueError("Alembic cannot open it") from error


def _read(path: Path, key: Key, stored: Any, index: int) -> Sample:
    with translate_read_errors(path):
        if stored.isArray() and not stored.getKey(index):  # Reading it would crash the library.
            raise ValueError(f"sample {index} of {key[-1]} of {key[0]} has no data")
        try:
            value = stored.getValue(index)  # The bindings take ISampleSelector(index) as a time.
        except (RuntimeError, OverflowError) as error:
            if isinstance(error, RuntimeError) and "Unhandled type" not in str(error):
                raise
            raise _make_unsupported_error(path, key, f"has the type {stored.getDataType()}") from error
        is_narrowed = stored.isArray() and stored.getDataType().getPod() in _WIDE_INTEGER_PODS and len(value)
        return Sample(value, (path, stored.getKey(index)) if is_narrowed else None)


def _make_unsupported_error(path: Path, key: Key, predicate: str) -> CacheError:
    cause = f"{key[-1]} of {key[0]} {predicate}, which Alembic's Python bindings cannot read"
    return CacheError(path, cause, "Export it again without that attribute, or as USD or .bgeo.sc")


def write_archive(path: Path, archive: Archive, provenance: str | None) -> None:
    if provenance is not None:
        archive = archive.copy()
        archive.properties[ROOT, PROVENANCE_KEY] = Property.from_value(provenance, "String", is_array=False)
    with write_atomically(path) as partial_path:
        partial_path.touch()  # Unlike the library, this raises OSError.
        sources = _write_tables(partial_path, archive)
        written = Archive.from_reader(path, open_reader(partial_path))
        for (key, index), (source_path, digest) in sources.items():
            if written.properties[key].read_sample(index).source != (path, digest):
                raise _make_unsupported_error(source_path, key, "has integers that need over 32 bits")


def _write_tables(path: Path, archive: Archive) -> SampleSources:
    """The library completes the file when the locals are released."""
    metadata = archive.objects[ROOT]
    writer = Abc.CreateArchiveWithInfo(
        os.fsencode(path), metadata.get(APPLICATION_KEY, ""), "", _build_metadata(metadata)
    )
    for sampling in archive.samplings:
        writer.addTimeSampling(sampling)
    objects = {ROOT: writer.getTop()}
    for name in [name for name in archive.objects if name != ROOT]:
        parent, _, leaf = name.rpartition("/")
        objects[name] = Abc.OObject(objects[parent or ROOT], leaf, _build_metadata(archive.objects[name]))
    for name, target in archive.instances.items():
        parent, _, leaf = name.rpartition("/")
        objects[parent or ROOT].addChildInstance(objects[target], leaf)
    compounds: dict[Key, Any] = {(name,): each.getProperties() for name, each in objects.items()}
    outputs = {}
    for key in dict.fromkeys([*archive.stored_keys, *archive.compounds, *archive.properties]):
        if stored := archive.properties.get(key):
            arguments = stored.data_type, _build_metadata(stored.metadata), writer.addTimeSampling(stored.sampling)
            output_class = Abc.OArrayProperty if stored.is_array else Abc.OScalarProperty
            outputs[key] = output_class(compounds[key[:-1]], key[-1], *arguments)
        else:
            compounds[key] = Abc.OCompoundProperty(
                compounds[key[:-1]], key[-1], _build_metadata(archive.compounds[key])
            )
    try:
        return _write_samples(archive.properties, outputs)
    except RuntimeError as error:
        if "iostream error" not in str(error):
            raise
        # The handles' destructors would write to the failed stream and abort the process, so they are leaked.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([writer, objects, compounds, outputs]))
        os.truncate(path, 0)
        raise OSError("Alembic's output stream failed") from error


def _write_samples(properties: Mapping[Key, Property], outputs: Mapping[Key, Any]) -> SampleSources:
    """Write each index for all properties before the next, so that a merge opens each frame's file once."""
    sources, keys = {}, list(outputs)
    for index in range(max((each.sample_count for each in properties.values()), default=0)):
        for key in (keys := [key for key in keys if index < properties[key].sample_count]):
            value, source = properties[key].read_sample(index)
            outputs[key].setValue(value)
            if source:
                sources[key, index] = source
    return sources


def _build_metadata(entries: Metadata) -> Any:
    metadata = MetaData()
    for key, value in entries.items():
        metadata.set(key, value)
    return metadata
