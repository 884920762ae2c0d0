"""Particle shots, and the spacing statistics that determine each particle's rendered size."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from vfx_stylize.errors import CacheError
from vfx_stylize.fields.points import POSITION, Points
from vfx_stylize.fields.volume import Volume
from vfx_stylize.notation import Mask
from vfx_stylize.sources.masks import evaluate_mask_on_points, has_field
from vfx_stylize.sources.selection import VELOCITY_NAMES, FrameData
from vfx_stylize.sources.source import FrameSource

if TYPE_CHECKING:
    import torch

    from vfx_stylize.kernels.particles import DeviceParticles

SPACING_SAMPLE_COUNT = 3000
NEIGHBOUR_COUNT_RANGE = (12, 40)
"""The volume per particle is averaged over these neighbour counts, which smooths out a lattice's shells."""
MAX_LIQUID_SPACING_RATIO = 1.3
"""Particles are a liquid if the 70th percentile of their spacing is within this multiple of the 20th."""
MIN_LIQUID_RADIUS_RATIO = 0.25
"""Particles with a radius below this fraction of their spacing do not touch, so are not a liquid."""
MAX_VOXEL_COUNT = 4e6
"""In the bounding box without outliers, so that a dense core does not make a wide halo exceed memory."""
FILTER_WIDTH_RADII = 1.5
"""The half-width of a particle's triangle filter, in radii."""
LIQUID_FILTER_WIDTH_SPACINGS = 1.9
"""The minimum half-width for a liquid. Narrower filters let the solver use detail that a mesher removes."""
MAX_RADIUS_RATIO = 8
"""Radii are clamped to this multiple of the median."""

type FloatArray = NDArray[np.floating[Any]]
type Attributes = Mapping[str, NDArray[Any]]

STATISTICS_FRAME_COUNT = 3
MAX_DISTANCE_SPACINGS = 30_000
"""Particles farther than this from the median position have escaped the simulation, and are not edited."""


@dataclass(frozen=True)
class ParticleStatistics:
    spacing: float
    voxel_size: float
    """The smallest cell size that the particles can fill."""
    is_liquid: bool
    radius: float | None
    """The median `pscale`."""
    density: float
    """The median `density`."""

    @classmethod
    def measure(cls, frames: Sequence[tuple[FloatArray, Attributes]], is_liquid: bool | None) -> Self:
        """`frames` are the positions and attributes of a few non-empty frames. `is_liquid=None` detects a liquid."""
        spacings = np.concatenate([_sample_spacings(positions) for positions, _ in frames])
        radius, density = (
            _compute_positive_median([attributes.get(name) for _, attributes in frames])
            for name in ("pscale", "density")
        )
        samples = [positions[:: 1 + len(positions) // 50_000] for positions, _ in frames]
        boxes = [np.quantile(sample, [0.02, 0.98], axis=0) for sample in samples]
        extents = [high - low for low, high in boxes]
        fallback = 2 * radius if radius else float(np.max(extents)) / 8 or 1.0
        p20, p30, median, p70 = np.quantile(spacings, [0.2, 0.3, 0.5, 0.7]) if len(spacings) else [fallback] * 4
        if is_liquid is None:
            is_liquid = bool(
                len(spacings) > 100
                and p70 < MAX_LIQUID_SPACING_RATIO * p20
                and (radius or math.inf) > MIN_LIQUID_RADIUS_RATIO * p30
            )
        spacing = float(p30 if is_liquid else median)
        min_voxel_size = float(np.prod(extents, axis=1).max() / MAX_VOXEL_COUNT) ** (1 / 3)
        return cls(spacing, max(spacing, min_voxel_size), is_liquid, radius, density or 1.0)

    def compute_sizes(self, attributes: Attributes, count: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return each particle's (N,) volume, and the (N,) half-width of its triangle filter."""
        scale = _normalise_attribute(attributes.get("pscale"), self.radius, count).clip(max=MAX_RADIUS_RATIO)
        radius = self.radius or self.spacing / FILTER_WIDTH_RADII
        if self.is_liquid:
            width = max(FILTER_WIDTH_RADII * radius, LIQUID_FILTER_WIDTH_SPACINGS * self.spacing)
            return self.spacing**3 * scale**3, width * scale
        weight = _normalise_attribute(attributes.get("density"), self.density, count)
        return self.spacing**3 * scale**2 * weight, FILTER_WIDTH_RADII * radius * scale


def _sample_spacings(positions: FloatArray) -> NDArray[np.float64]:
    """Return the cube root of the volume per particle, for a sample. Coincident particles are omitted."""
    from scipy.spatial import KDTree

    max_count = min(NEIGHBOUR_COUNT_RANGE[1], len(positions) - 1)
    if max_count < 1:
        return np.zeros(0)
    sample_count = min(SPACING_SAMPLE_COUNT, len(positions))
    sample = positions[np.random.default_rng(0).integers(len(positions), size=sample_count)]
    tree = KDTree(positions, leafsize=64, balanced_tree=False, compact_nodes=False)
    counts = np.arange(min(NEIGHBOUR_COUNT_RANGE[0], max_count), max_count + 1)
    distances = np.asarray(tree.query(sample, k=(counts + 1).tolist())[0])
    spacings: NDArray[np.float64] = np.cbrt((4 / 3 * np.pi * distances**3 / counts).mean(axis=1))
    return spacings[spacings > 0]


def _compute_positive_median(arrays: Sequence[NDArray[Any] | None]) -> float | None:
    values = np.concatenate(
        [[], *(a[:: 1 + len(a) // SPACING_SAMPLE_COUNT] for a in arrays if a is not None and a.ndim == 1)]
    )
    values = values[np.isfinite(values) & (values > 0)]
    return float(np.median(values)) if len(values) else None


def _normalise_attribute(values: NDArray[Any] | None, median: float | None, count: int) -> NDArray[np.float32]:
    if values is None or median is None or values.ndim != 1:
        return np.ones(count, np.float32)
    return np.asarray(np.nan_to_num(values / median, nan=1, posinf=1).clip(min=0), np.float32)


def get_free_particle_mask(points: Points) -> NDArray[np.bool_]:
    """Return an (N,) mask of the points that are finite and belong to no mesh."""
    finite = np.isfinite(points.positions @ np.ones(3, np.float32))
    return np.asarray(finite if points.attached_mask is None else finite & ~points.attached_mask)


def find_velocity_name(file: FrameData, points: Points, requested: str | None) -> str | None:
    vectors = [name for name, values in points.attributes.items() if values.shape[1:] == (3,)]
    if requested:
        if requested not in vectors:
            cause = f"it has no vector attribute {requested!r}; it has {', '.join(map(repr, vectors)) or 'none'}"
            raise CacheError(file.path, cause, "Give --velocity one of them, or 'estimate'")
        return requested
    return next((name for name in vectors if name.lower() in VELOCITY_NAMES), None)


@dataclass(frozen=True)
class ParticleSource(FrameSource):
    has_particles = True

    statistics: ParticleStatistics | None = None
    """None in a shot with no particles to stylize, and until it is measured."""

    def get_statistics(self) -> ParticleStatistics:
        assert self.statistics
        return self.statistics

    def measure_particles(self, is_liquid: bool | None) -> Self:
        """Return a copy with `statistics`, once every mask's field is found in some frame. None detects a liquid."""
        sampled_indices = self.sample_indices(STATISTICS_FRAME_COUNT)
        missing = {mask.name: (flag, mask) for flag, mask in self.fields.masks if mask.name}
        samples: list[tuple[FloatArray, Attributes]] = []
        names: dict[str, None] = {}
        for index in [*sampled_indices, *(index for index in range(len(self)) if index not in sampled_indices)]:
            if samples and not missing and index not in sampled_indices:
                break
            frame = self.read_frame(index)
            missing = {k: each for k, each in missing.items() if not has_field(frame.file, frame.points, each[1])}
            names |= dict.fromkeys([*frame.points.groups, *frame.points.attributes, *frame.points.string_attributes])
            if len(frame) and len(samples) < STATISTICS_FRAME_COUNT:
                samples.append((frame.positions, frame.get_size_attributes()))
        for name, (flag, _) in missing.items():
            cause = f"no frame has a group or an attribute {name!r}; there are {', '.join(map(repr, names)) or 'none'}"
            raise CacheError(self.path, cause, f"Give {flag} one of them")
        if not samples:
            cause = f"no frame has a free particle in {self.fields.group and self.fields.group.name!r}"
            raise CacheError(self.path, cause, "Check --group")
        return replace(self, statistics=ParticleStatistics.measure(samples, is_liquid))

    def read_frame(self, index: int) -> ParticleFrame:
        file = self.openers[index]()
        if file.points_read_only_reason:
            cause = f"its particles cannot be edited: {file.points_read_only_reason}"
            raise CacheError(file.path, cause, "Cache it again")
        points = file.read_points() or Points(np.zeros((0, 3), np.float32))
        is_selected = get_free_particle_mask(points)
        if self.fields.group:
            is_selected &= evaluate_mask_on_points(file, points, self.fields.group) >= 0.5
        if self.statistics and is_selected.any():
            sampled_rows = np.flatnonzero(is_selected)[:: 1 + len(points) // 1000]
            sampled_positions = points.positions[sampled_rows]
            centre = np.median(sampled_positions, axis=0)
            distances = np.abs(points.positions - centre) @ np.ones(3, np.float32)
            is_selected &= distances < MAX_DISTANCE_SPACINGS * self.statistics.voxel_size
        return ParticleFrame(self, file, points, slice(None) if is_selected.all() else np.flatnonzero(is_selected))

    def read_density(self, index: int) -> list[Volume]:
        import torch

        particles = self.read_frame(index).upload_particles(self.get_statistics().voxel_size, 0, torch.device("cpu"))
        field = particles.density_field
        return [field.cells.to_volume(field.density, field.density > 0)]

    def validate_frame(self, index: int) -> None:
        frame = self.read_frame(index)
        _ = frame.velocity_name
        colour = frame.get_attribute("Cd") if "colour" in self.fields.attributes else None
        if colour is not None and colour.shape[1:] < (3,):
            cause = f"its attribute 'Cd' has shape {colour.shape}; expected at least 3 components"
            raise CacheError(frame.file.path, cause, "Delete or rename it")
        points = frame.points
        self.check_displacement_name(frame.file, [POSITION, *points.attributes, *points.string_attributes], "attribute")
        assert self.statistics
        output_names = {"density": "pscale" if self.statistics.is_liquid else "density", "colour": "Cd"}
        for change, name in output_names.items():
            stored = frame.get_attribute(name)
            if change in self.fields.attributes and (
                name in points.string_attributes or (change == "density" and stored is not None and stored.ndim > 1)
            ):
                cause = f"its attribute {name!r} has the wrong type for the {change} that would replace it"
                raise CacheError(frame.file.path, cause, "Delete or rename it")

    def hash_frame(self, index: int) -> str:
        positions = self.read_frame(index).positions
        return f"{len(positions)} particles, CRC {zlib.crc32(np.ascontiguousarray(positions, np.float32).data):08x}"


@dataclass(frozen=True)
class ParticleFrame:
    source: ParticleSource
    file: FrameData
    points: Points
    rows: slice | NDArray[np.int64]
    """The indices of the points that are stylized. The other members describe only those."""

    def __len__(self) -> int:
        return len(self.positions)

    @cached_property
    def positions(self) -> FloatArray:
        return self.points.positions[self.rows]

    def get_attribute(self, name: str | None) -> NDArray[Any] | None:
        return self.points.attributes[name][self.rows] if name and name in self.points.attributes else None

    @cached_property
    def velocity_name(self) -> str | None:
        return find_velocity_name(self.file, self.points, self.source.fields.velocity_name if len(self) else None)

    def evaluate_mask(self, mask: Mask) -> NDArray[np.float32]:
        return evaluate_mask_on_points(self.file, self.points, mask)[self.rows]

    def get_size_attributes(self) -> Attributes:
        return {name: values for name in ("pscale", "density") if (values := self.get_attribute(name)) is not None}

    def compute_sizes(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        return self.source.get_statistics().compute_sizes(self.get_size_attributes(), len(self))

    def upload_particles(self, cell_size: float, margin: int, device: torch.device) -> DeviceParticles:
        from vfx_stylize.kernels.particles import DeviceParticles

        return DeviceParticles.from_arrays(self.positions, *self.compute_sizes(), cell_size, margin, device)

    def merge_attribute(self, name: str, values: NDArray[Any], fill_value: float) -> NDArray[Any]:
        """Return an attribute of all points, with `values` in `rows`. A new attribute has `fill_value` elsewhere."""
        stored = self.points.positions if name == POSITION else self.points.attributes.get(name)
        result = (
            np.full((len(self.points), *values.shape[1:]), fill_value, np.float32) if stored is None else stored.copy()
        )
        (result[:, : values.shape[1]] if values.ndim == 2 else result)[self.rows] = values
        return result
