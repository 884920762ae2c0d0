"""The declaration of every option of `train`. Its flags, and the nodes and jobs that train, derive from it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from vfx_stylize.errors import SettingsError
from vfx_stylize.setting_spec import Spec, check_names, declare_setting, validate_fields
from vfx_stylize.settings import Settings

USED_SETTINGS = (
    *("style", "style_size", "extinction", "contrast", "reach"),
    *("pattern", "prompt", "angle", "gram", "nearest", "histogram", "content", "smoothness"),
    *("renderer", "light_direction", "albedo", "sky", "scattering", "ramp", "sharpness"),
    *("camera", "up", "frames", "fps", "velocity_scale", "grid", "velocity", "seed", "device", "threads", "weights"),
)
"""The fields of `Settings` that `train` takes too. `steps`, `cone` and `max_gain` are declared here instead."""
DEFAULT_MOTIF_COUNT, DEFAULT_WIDTH = 6, 32
DEFAULT_MOTIF_STEPS, DEFAULT_VOLUME_STEPS = 300, 4000


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    steps: int | None = declare_setting(
        None,
        int,
        "Training",
        f"The number of patches to train on. By default {DEFAULT_MOTIF_STEPS}, or {DEFAULT_VOLUME_STEPS} with a U-net.",
        low=1,
        high=10**8,
    )
    minutes: float | None = declare_setting(
        None, float, "Training", "The training time, instead of a number of steps.", low=0.001, high=10**6
    )
    cone: float = declare_setting(
        180.0,
        float,
        "Training",
        "How far from the camera's direction the look must hold. A narrow cone gives a sharper look.",
        low=0,
        high=180,
        metavar="DEGREES",
    )
    max_gain: float = declare_setting(
        12.0, float, "Training", "The maximum density multiplier; the minimum is 1 over its square.", low=1.1, high=16
    )
    steadiness: float = declare_setting(
        12.0, float, "Training", "The weight of the temporal loss: steadier, and softer.", low=0, high=100
    )
    start_from: str | None = declare_setting(
        None, str, "Training", "A model to fine-tune, which is faster than a new one.", metavar="FILE_OR_NAME"
    )
    motifs: int | None = declare_setting(
        None,
        int,
        "Training",
        f"Motifs that ride the surface. By default {DEFAULT_MOTIF_COUNT} for a picture on lit smoke, and else 0.",
        low=0,
        high=12,
    )
    width: int | None = declare_setting(
        None,
        int,
        "Training",
        f"The U-net's channels, or 0 for none. By default those of --start-from, or {DEFAULT_WIDTH} without motifs.",
        low=0,
        high=128,
    )
    patch: int = declare_setting(
        56, int, "Training", "The width of a patch. The style image covers 128.", low=16, high=256, metavar="CELLS"
    )
    views: int = declare_setting(3, int, "Training", "Views rendered of each patch.", low=1, high=32)
    rate: float = declare_setting(1.0, float, "Training", "Scales the learning rate.", low=0.001, high=10)
    checkpoint_every: float = declare_setting(
        60.0, float, "Training", "The time between checkpoints.", low=0, high=10**6, metavar="SECONDS"
    )
    preview_every: int = declare_setting(
        500, int, "Training", "Steps between preview images; 0 disables them.", low=0, high=10**8, metavar="STEPS"
    )

    def __post_init__(self) -> None:
        validate_fields(self)
        if self.steps and self.minutes:
            raise SettingsError("minutes", "it conflicts with --steps", "Give only one of them")

    def resolve_defaults(self, settings: Settings, initial: TrainingSettings | None) -> TrainingSettings:
        """Return a copy with `motifs`, `width` and `steps` decided. `initial` are those of the `start_from` model."""
        motifs, width = self.motifs, initial.width if initial and initial.width else self.width
        if motifs is None:
            has_motifs = settings.style and settings.renderer in (None, "lit")
            motifs = (initial.motifs if initial else DEFAULT_MOTIF_COUNT) if has_motifs else 0
        if motifs and not settings.style:
            raise SettingsError("motifs", "they are cut from a picture, and none is given", "Give --style, or 0")
        if self.width not in (None, width):
            cause = f"it is {self.width}, but {self.start_from} has width {width}"
            raise SettingsError("width", cause, "Omit --width with --start-from")
        if width == 0 == motifs:
            raise SettingsError("width", "it is 0 and there are no motifs, so nothing can be trained", "Raise it")
        width = width or (0 if motifs else DEFAULT_WIDTH)
        steps = None if self.minutes else self.steps or (DEFAULT_VOLUME_STEPS if width else DEFAULT_MOTIF_STEPS)
        return replace(self, motifs=motifs, width=width, steps=steps)


TRAINING_SPECS: dict[str, Spec] = {option.name: option.metadata["spec"] for option in fields(TrainingSettings)}
TRAINING_DEFAULTS: dict[str, Any] = {option.name: option.default for option in fields(TrainingSettings)}


def split_options(options: Mapping[str, Any]) -> tuple[TrainingSettings, Settings]:
    """Validate the options of `train`, and split them into the two kinds of settings."""
    check_names(options, [*TRAINING_SPECS, *USED_SETTINGS], "training has no such setting")
    training = TrainingSettings(**{name: value for name, value in options.items() if name in TRAINING_SPECS})
    shared = {name: value for name, value in options.items() if name in USED_SETTINGS}
    return training, Settings(**shared, cone=training.cone, max_gain=training.max_gain)
