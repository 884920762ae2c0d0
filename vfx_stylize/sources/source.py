"""A shot's frames, validated before any work and loaded on request, and the changes made to one frame."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from vfx_stylize.caches.cache import Cache
from vfx_stylize.errors import SettingsError
from vfx_stylize.fields.volume import Volume
from vfx_stylize.outputs.provenance import read_provenance
from vfx_stylize.resolved_settings import FieldSettings, ResolvedSettings
from vfx_stylize.sources.conventions.assembled_frame import AssembledFrame, get_stored_file
from vfx_stylize.sources.conventions.layout import ShotLayout
from vfx_stylize.sources.selection import FrameData
from vfx_stylize.sources.shot_files import CACHED_FILE_COUNT


@dataclass(frozen=True)
class FrameChanges:
    volumes: Mapping[int, Volume] = field(default_factory=dict)
    """By the index of the grid that each replaces. The density comes first."""
    added: Mapping[str, Volume] = field(default_factory=dict)
    points: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """Attributes of all the frame's points, with "P" for the positions."""
    surface_offsets: Volume | None = None
    """The world displacement that a surface took under all its limits, fading out with the distance from it."""

    def restore_to_file(self, frame: FrameData, displacement_name: str | None) -> FrameChanges:
        """Return the changes to `get_stored_file(frame)`, in that file's own space."""
        if not isinstance(frame, AssembledFrame):
            return self
        return FrameChanges(
            frame.restore_volumes(frame.file, self.volumes),
            {name: frame.restore_added_volume(each, name == displacement_name) for name, each in self.added.items()},
            frame.restore_points(self.points, [displacement_name]),
        )


@dataclass(frozen=True)
class FrameSource(ABC):
    """Frames are indexed from 0, regardless of their files' numbers."""

    has_particles: ClassVar[bool] = False
    is_surface: ClassVar[bool] = False

    file_openers: Sequence[Callable[[], FrameData]]
    numbers: Sequence[int]
    fields: FieldSettings
    notify: Callable[[str], None]
    path: Path
    """The path of the first non-empty frame."""
    grid_name: str
    """The name of the grid that is stylized."""
    layout: ShotLayout = field(default=ShotLayout(), kw_only=True)

    def __len__(self) -> int:
        return len(self.file_openers)

    @cached_property
    def openers(self) -> list[Callable[[], FrameData]]:
        """Each opens a frame with the grids of its other files, in world space."""
        openers, numbers, layout = self.file_openers, self.numbers, self.layout

        @lru_cache(CACHED_FILE_COUNT)
        def open_frame(index: int) -> FrameData:
            return layout.assemble_frame(openers[index](), numbers[index])

        return [partial(open_frame, index) for index in range(len(self))]

    def place_like(self, source: FrameSource) -> Self:
        """Return this stylized shot in the Blender domain of its `source`, whose configurations it may lack."""
        paths = source.layout.domain_paths
        if paths and len(self) == len(source) == 1:
            paths = {self.numbers[0]: paths[source.numbers[0]]}
        return replace(self, layout=replace(self.layout, domain_paths=paths))

    def sample_indices(self, count: int) -> list[int]:
        """Return up to `count` indices, evenly spaced from the first frame to the last."""
        return sorted(set(np.linspace(0, len(self) - 1, count).round().astype(int).tolist()))

    def check_displacement_name(self, file: FrameData, names: Sequence[str], field_kind: str) -> None:
        """Reject a `displacement` among `names`, unless the file's provenance lists that field as a displacement."""
        name = self.fields.displacement_name
        attribute = {"Cd": "colour", "pscale": "density", "density": "density"}.get(name or "")
        if name and (attribute in self.fields.attributes or {name, f"{name}.x"} & set(names)):
            provenance = read_provenance(stored) if isinstance(stored := get_stored_file(file), Cache) else None
            if not provenance or provenance["settings"].get("displacement") != name:
                cause = f"it would replace the {field_kind} {name!r} of {file.path}"
                raise SettingsError("displacement", cause, "Choose an unused name, such as 'offset'")

    def prefetch_frame(self, index: int, reader: Executor) -> None:  # noqa: B027
        """Start decoding a frame on `reader`, where the format allows it."""

    @abstractmethod
    def read_density(self, index: int) -> list[Volume]:
        """Return a frame's density pieces. Particles are splatted."""

    @abstractmethod
    def validate_frame(self, index: int) -> None:
        """Raise any error that reading the frame would raise, without decoding its voxels."""

    @abstractmethod
    def hash_frame(self, index: int) -> str:
        """Return a fingerprint of the frame's contents that does not depend on the file format."""


@dataclass(frozen=True)
class Shot:
    source: FrameSource
    settings: ResolvedSettings
