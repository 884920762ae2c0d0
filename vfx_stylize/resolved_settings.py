"""The settings as the packages below `pipeline` receive them: parsed, with defaults decided, and grouped by consumer.

None means that a feature is off, except in `Overrides` and where a field says otherwise.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from vfx_stylize.notation import Curve, Mask, Triple

if TYPE_CHECKING:
    from vfx_stylize.sources.camera_track import CameraTrack

type MethodName = Literal["transport", "lagrangian", "network"]
type RendererName = Literal["unlit", "lit", "fire", "liquid"]


@dataclass(frozen=True, kw_only=True)
class FieldSettings:
    """Which grids or attributes are read and written."""

    attributes: frozenset[str]
    """What the edit changes, of "position", "density" and "colour"."""
    velocity_name: str | None
    """None selects each frame's velocity by its conventional names."""
    velocity_is_file: bool
    estimates_motion: bool
    needs_motion: bool
    """False where no edit is advected between frames, so that no velocity is read."""
    companion_names: tuple[str, ...] | None
    """None selects each frame's companions by their conventional names."""
    group: Mask | None
    masks: tuple[tuple[str, Mask], ...]
    """Every mask in the settings with its flag, for validation."""
    collider: str | None
    collider_is_file: bool
    displacement_name: str | None
    upres: int


@dataclass(frozen=True, kw_only=True)
class RenderSettings:
    renderer: RendererName
    custom_renderer: str | None
    lights: tuple[tuple[Triple, float, Triple], ...]
    """Direction of travel, intensity and colour. Empty selects a key light relative to the camera."""
    albedo: float
    sky: float
    scattering: float
    ramp: tuple[Triple, ...]
    """Empty selects the built-in ramp."""
    sharpness: float
    up: Literal["y", "z"]
    view_angles: tuple[float, float]
    """Yaw and pitch in degrees from the front."""
    fov: float
    camera_tracks: tuple[CameraTrack, ...]
    """The cameras from a file, which replace `view_angles` and `fov`."""


@dataclass(frozen=True, kw_only=True)
class ObjectiveSettings:
    has_main_style: bool
    """Without one, whatever no mask in `style_masks` covers is left unchanged."""
    style_masks: tuple[Mask, ...]
    blend: Curve
    angle: Curve
    follows_flow: bool
    contrast: float | None
    """None selects a safe contrast for each style at each size."""
    pattern: str | None
    prompt: str | None
    gram: float
    nearest: float
    histogram: float
    content: float
    smoothness: float
    plugin_losses: Mapping[str, float]
    weights_directory: str | None
    """None selects the user's cache."""

    @property
    def has_style(self) -> bool:
        """Without one there are only paint-overs, and nothing to solve."""
        return self.has_main_style or bool(self.style_masks)

    @property
    def uses_only_gram(self) -> bool:
        """Whether no other loss term needs a network's features."""
        return not (self.nearest or self.histogram or self.content or self.pattern or self.prompt)


@dataclass(frozen=True, kw_only=True)
class SolverSettings:
    method: MethodName
    model: str | None
    attributes: frozenset[str]
    carves_relief: bool
    """Whether the optimiser takes the objective for lit smoke, which has a new light at each step."""
    divergence: float
    max_displacement: float
    """In cells."""
    margin_cells: int
    """Empty cells around the source's outline, into which the edit may move it."""
    max_gain: float
    cone: float
    """Half-angle in degrees."""
    quality: Literal["draft", "standard", "final"]
    step_count: int | None
    """None selects a count for each kind of solve from `cone`."""
    detail: int
    seed: int


@dataclass(frozen=True, kw_only=True)
class TemporalSettings:
    fps: float
    frame_seconds: float
    """The time between consecutive frames of the source, which may be several frame numbers apart."""
    keyframe_spacing: int
    smoothing: float
    travel: float
    has_memory: bool = True
    """Whether a keyframe starts from the previous one."""


@dataclass(frozen=True, kw_only=True)
class ControlSettings:
    """What scales a solved edit. Changing these needs no new solve."""

    strength: Curve
    outline: Curve
    interior: Curve
    masks: tuple[Mask, ...]
    """Their product is the weight."""
    save_edits: bool
    is_identity: bool
    """Whether the output is certain to equal the input."""

    @property
    def needs_outline(self) -> bool:
        return self.save_edits or self.outline != self.interior


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """The user's values for what is otherwise measured from voxels. `ShotStatistics` holds the final ones."""

    extinction: float | None
    style_size: Curve | None
    velocity_scale: float | None


@dataclass(frozen=True, kw_only=True)
class ResolvedSettings:
    fields: FieldSettings
    render: RenderSettings
    objective: ObjectiveSettings
    solver: SolverSettings
    temporal: TemporalSettings
    controls: ControlSettings
    overrides: Overrides
    paintings: Mapping[int, str]
    """Paint-over images by frame number."""
    edit_from: str | None
    device: Literal["cpu", "cuda"] | None
    """None selects CUDA where it is available."""
    thread_count: int | None
    """None selects one per core."""
    values: Mapping[str, Any]
    """The same settings under their public names, as the output's record stores them."""

    @property
    def nominal_world_per_unit(self) -> float:
        """The distance that a stored velocity of 1 covers in one frame, unless a fit finds another."""
        return self.temporal.frame_seconds * (self.overrides.velocity_scale or 1)
