"""The declaration of every setting, and TOML settings files. Flags and the reference page derive from it."""

import math
import os
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal, Self

from vfx_stylize import notation
from vfx_stylize.errors import SettingsError
from vfx_stylize.notation import CACHE_FILE_PATTERN, CAMERA_FILE_PATTERN, Curve, Mask
from vfx_stylize.setting_spec import Spec as Spec
from vfx_stylize.setting_spec import check_names, declare_setting, validate_fields

NAMED_VIEWS = {"front": (0, 0), "right": (90, 0), "back": (180, 0), "left": (-90, 0), "top": (0, 90)}
"""Yaw and pitch in degrees."""
ATTRIBUTES = ("position", "density", "colour")
ANIMATED = ("strength", "outline", "interior", "style_size", "blend", "angle")
AFTER_SOLVING = (
    *("strength", "mask", "outline", "interior", "animate", "collider", "displacement"),
    *("frames", "device", "threads"),
)
"""The settings that `apply` can change."""
VIEW_SETTINGS = (
    *("grid", "group", "camera", "scene", "transform", "fov", "up", "extinction", "fps"),
    *("renderer", "custom_renderer", "light_direction", "albedo", "sky", "scattering", "ramp", "sharpness"),
)
"""The settings that a preview uses."""
MAIN_GROUP = "Main"
"""The group that comes first in `--help`, on each Houdini node and on the reference page. It has at most 8 settings."""
SETTINGS_FORMAT_VERSION = 1
MAX_SETTINGS_FILE_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The requested settings, validated on construction. None selects a default that depends on the shot."""

    style: str | None = declare_setting(
        None, str, MAIN_GROUP, "An image file, or a built-in style.", metavar="PICTURE_OR_NAME"
    )
    model: str | None = declare_setting(
        None, str, MAIN_GROUP, "A built-in model, or a file from `train`.", metavar="FILE_OR_NAME"
    )
    strength: float = declare_setting(1.0, float, MAIN_GROUP, "Scales the edit; 0 returns the input.", low=0, high=2)
    style_size: float | None = declare_setting(
        None, float, MAIN_GROUP, "The style image's width.", low=1e-12, metavar="WORLD_UNITS"
    )
    camera: str | None = declare_setting(
        None,
        str,
        MAIN_GROUP,
        "front (the default), back, left, right, top, YAW,PITCH in degrees, or a JSON, USD or Alembic file.",
        metavar="VIEW",
    )
    mask: tuple[str, ...] = declare_setting(
        (),
        str,
        MAIN_GROUP,
        "Where the look applies: NAME, NAME:LOW..HIGH or NAME:VALUE of a grid, attribute, group or FILE[:GRID]. "
        "Masks multiply.",
        metavar="MASK",
        many=True,
    )
    quality: Literal["draft", "standard", "final"] = declare_setting(
        "standard", str, MAIN_GROUP, "A draft lays out the same motifs, softer.", ("draft", "standard", "final")
    )
    frames: str | None = declare_setting(
        None, str, MAIN_GROUP, "Such as 1-24, 1-99x2 or 7. By default all.", metavar="RANGE"
    )

    contrast: float | None = declare_setting(
        None,
        float,
        "Look",
        "Scales the style image's contrast. By default 1, or less for high-contrast images such as line art.",
        low=0,
        high=4,
    )
    angle: float = declare_setting(
        0.0, float, "Look", "Rotates the style image anticlockwise.", low=-360, high=360, metavar="DEGREES"
    )
    direction: Literal["fixed", "flow"] = declare_setting(
        "fixed", str, "Look", "With flow, the image's up axis follows the velocity.", ("fixed", "flow")
    )
    seed: int = declare_setting(0, int, "Look", "Picks another arrangement of the motifs.", low=0)
    style_for: tuple[str, ...] = declare_setting(
        (),
        str,
        "Look",
        "Another style, applied under a mask or by a weight.",
        metavar="MASK=PICTURE_OR_NAME",
        many=True,
    )
    blend: float = declare_setting(1.0, float, "Look", "Scales the weight of every --style-for.", low=0, high=1)
    pattern: str | None = declare_setting(
        None, str, "Look", "A pattern that needs no image: a preset, or LAYER:CHANNEL of Inception.", metavar="NAME"
    )
    prompt: str | None = declare_setting(None, str, "Look", "A text description of the look.", metavar="TEXT")
    paint_over: tuple[str, ...] = declare_setting(
        (), str, "Look", "A painted preview, whose shape that frame takes.", metavar="FRAME=PICTURE", many=True
    )
    edit_from: str | None = declare_setting(
        None,
        str,
        "Look",
        "A stylized surface of the same shot, with saved edits. The input moves with it, and needs no style.",
        metavar="SOLVED",
    )

    outline: float = declare_setting(1.0, float, "Region", "Scales the strength near the silhouette.", low=0, high=2)
    interior: float = declare_setting(1.0, float, "Region", "Scales the strength inside the silhouette.", low=0, high=2)
    group: str | None = declare_setting(
        None, str, "Region", "The particles to stylize: a group, or NAME:VALUE of an attribute.", metavar="MASK"
    )
    collider: str | None = declare_setting(
        None,
        str,
        "Region",
        "A level set that smoke and particles stay out of: a file, a sequence, or the name of a grid in the input. "
        "By default, for volumes, the input's level set named collision or collider.",
        metavar="FILE_OR_NAME",
    )

    attributes: str | None = declare_setting(
        None,
        str,
        "Edit",
        "What changes, separated by commas: position, density, colour. "
        "By default position for particles, and what --mode says for volumes.",
        metavar="NAMES",
    )
    mode: Literal["both", "displace", "gain"] = declare_setting(
        "both", str, "Edit", "Move the smoke, scale its density in place, or both.", ("both", "displace", "gain")
    )
    reach: float = declare_setting(4.0, float, "Edit", "The maximum displacement.", low=0, high=16, metavar="CELLS")
    max_gain: float | None = declare_setting(
        None,
        float,
        "Edit",
        "The most by which density is multiplied, after mass is restored. By default 8 for relief, and else 3.5.",
        low=1,
        high=16,
    )
    divergence: float = declare_setting(
        1.0, float, "Edit", "How much the edit may compress and expand smoke; 0 is divergence-free.", low=0, high=1
    )

    scene: str | None = declare_setting(
        None,
        str,
        "View",
        "A USD stage that gives the camera, the lights, the sky, the up axis and the transform, unless they are set.",
        metavar="FILE",
    )
    cone: float | None = declare_setting(
        None,
        float,
        "View",
        "How far from the camera's direction the look must hold; 180 is all round. "
        "By default 180 for lit smoke with no camera given, and else 20.",
        low=0,
        high=180,
        metavar="DEGREES",
    )
    fov: float = declare_setting(
        0.0, float, "View", "The angle that the whole shot fills; 0 is orthographic.", low=0, high=90, metavar="DEGREES"
    )
    up: Literal["y", "z"] | None = declare_setting(
        None, str, "View", "The up axis. By default the producer's, or that along which the smoke rises.", ("y", "z")
    )
    transform: str | None = declare_setting(
        None,
        str,
        "View",
        "Places the cache in the world: a translation, rotations in degrees and a scale, or a matrix's 16 numbers "
        "in USD's order. By default 'producer', which places a Blender cache as its domain; 'none' does not.",
        metavar="X,Y,Z[:RX,RY,RZ[:SCALE]]",
    )

    renderer: Literal["unlit", "lit", "fire", "liquid"] | None = declare_setting(
        None,
        str,
        "Render",
        "The renderer that the look is solved for. By default lit for smoke, fire for a cache with flame, "
        "liquid for evenly packed particles, "
        "and unlit for other particles, colour alone, plug-ins and networks.",
        ("unlit", "lit", "fire", "liquid"),
    )
    custom_renderer: str | None = declare_setting(
        None, str, "Render", "A plug-in's renderer, which may build on the one above.", metavar="NAME"
    )
    extinction: float | None = declare_setting(
        None, float, "Render", "The smoke's extinction at a density of 1.", low=1e-20, metavar="PER_WORLD_UNIT"
    )
    light_direction: tuple[str, ...] = declare_setting(
        (),
        str,
        "Render",
        "A light's direction of travel. By default the look is made for any light, and previews have one "
        "from above the camera's left.",
        metavar="X,Y,Z[:INTENSITY[:R,G,B]]",
        many=True,
    )
    albedo: float = declare_setting(
        0.7, float, "Render", "The fraction of light that lit smoke scatters.", low=0.01, high=1
    )
    sky: float = declare_setting(
        0.0, float, "Render", "Uniform sky light, relative to a light of intensity 1.", low=0, high=8
    )
    scattering: float = declare_setting(
        1.0, float, "Render", "Scales light that scatters more than once; 0 leaves it out.", low=0, high=4
    )
    ramp: str | None = declare_setting(
        None, str, "Render", "Fire's linear colours from cold to hot.", metavar="R,G,B:R,G,B:..."
    )
    sharpness: float = declare_setting(1.0, float, "Render", "How much fire's outlines are sharpened.", low=0, high=4)

    animate: tuple[str, ...] = declare_setting(
        (), str, "Time", f"Keys for {', '.join(ANIMATED)}.", metavar="SETTING=FRAME:VALUE,...", many=True
    )
    travel: float = declare_setting(
        1.0, float, "Time", "The pattern's speed relative to the flow's; 0 holds it still.", low=0, high=4
    )
    keyframe_spacing: int | None = declare_setting(
        None,
        int,
        "Time",
        "Frames from one full solve to the next. By default 4 for particles, and else 1.",
        low=1,
        high=8,
    )
    smoothing: float | None = declare_setting(
        None,
        float,
        "Time",
        "Widens the window that blends keyframes: steadier, and softer. "
        "By default 0 for particles. For volumes 0.5, or less if unlit with a cone under 20, "
        "plus 0.25 where the motion is estimated. For a model 1, or 0.05 if it has no motifs.",
        low=0,
        high=8,
        metavar="FRAMES",
    )
    fps: float = declare_setting(24.0, float, "Time", "Frames per second.", low=0.01, high=100_000)

    grid: str | None = declare_setting(
        None,
        str,
        "Fields",
        "The grid to stylize, or 'mesh' for a file's polygons. By default the only likely one.",
        metavar="NAME",
    )
    velocity: str | None = declare_setting(
        None,
        str,
        "Fields",
        "The velocity grid, another file or sequence as FILE or FILE:GRID, or 'estimate' to infer motion from the "
        "density. By default the input's, if it has one.",
        metavar="NAME_OR_FILE",
    )
    velocity_scale: float | None = declare_setting(
        None, float, "Fields", "World units per second for a stored velocity of 1. By default it is fitted.", low=0
    )
    companions: str | None = declare_setting(
        None,
        str,
        "Fields",
        "Grids that move with the density, separated by commas, or 'none'. "
        "By default temperature, flame, heat, fuel and colour.",
        metavar="NAMES",
    )
    upres: int = declare_setting(1, int, "Fields", "Writes voxels this many times finer.", low=1, high=4)
    displacement: str | None = declare_setting(
        None, str, "Fields", "Also writes the displacement, as a vector grid or attribute of this name.", metavar="NAME"
    )
    save_edits: bool = declare_setting(False, bool, "Fields", "Keeps each frame's edit beside its output, for `apply`.")

    method: Literal["transport", "lagrangian", "network"] | None = declare_setting(
        None,
        str,
        "Solver",
        "The solver. By default transport for volumes, lagrangian for particles and network with a model.",
        ("transport", "lagrangian", "network"),
    )
    steps: int | None = declare_setting(
        None,
        int,
        "Solver",
        "Steps at each keyframe. For smoke the default grows with the cone: 18 to 40 if lit, and else 15 to 80. "
        "After decals it is 10 with a camera or a light, and else 0.",
        low=2,
        high=1000,
    )
    detail: int = declare_setting(
        128,
        int,
        "Solver",
        "About the most cells across the style image. Finer caches are solved on cells of several voxels.",
        low=32,
        high=512,
        metavar="CELLS",
    )
    gram: float = declare_setting(1.0, float, "Solver", "The weight of the Gram-matrix loss.", low=0, high=100)
    nearest: float = declare_setting(
        0.0, float, "Solver", "The weight of the nearest-feature loss, for crisp strokes.", low=0, high=100
    )
    histogram: float = declare_setting(0.0, float, "Solver", "The weight of the histogram loss.", low=0, high=100)
    content: float = declare_setting(
        0.0, float, "Solver", "The weight of the loss that keeps the source's forms.", low=0, high=100
    )
    smoothness: float = declare_setting(
        0.0, float, "Solver", "The weight of the image smoothness loss.", low=0, high=100
    )
    loss: tuple[str, ...] = declare_setting(
        (),
        str,
        "Solver",
        "A plug-in's loss, with a weight of 1 unless one is given.",
        metavar="NAME[=WEIGHT]",
        many=True,
    )

    device: Literal["cpu", "cuda"] | None = declare_setting(
        None, str, "Machine", "By default CUDA, where there is a device.", ("cpu", "cuda")
    )
    threads: int | None = declare_setting(
        None, int, "Machine", "CPU threads. By default one per core.", low=1, high=1024
    )
    weights: str | None = declare_setting(
        None, str, "Machine", "A directory from fetch-weights, for offline machines.", metavar="DIRECTORY"
    )

    def __post_init__(self) -> None:
        validate_fields(self)
        # Parsing everything now rejects malformed text before any work starts.
        self.parse_view_angles()
        self.get_attributes(False)
        self.parse_paintings()
        self.parse_curves()
        self.parse_fire_ramp()
        self.parse_masks()
        if CACHE_FILE_PATTERN.fullmatch(self.group or ""):
            raise SettingsError("group", f"{self.group} is a file", "Name a group or an attribute, or use --mask")
        self.parse_losses()
        notation.parse_transform(self.transform or "none")
        for text in self.light_direction:
            notation.parse_light(text)
        # No shell expands the "~" in --style=~/ink.png. Readers and the check of outputs must see the same path.
        for name, value in map_paths(vars(self), os.path.expanduser).items():
            object.__setattr__(self, name, tuple(value) if isinstance(value, list) else value)

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Construct from `values`. An unknown name raises a `SettingsError` that suggests the closest match."""
        check_names(values, SPECS, "there is no such setting")
        return cls(**values)

    def parse_view_angles(self) -> tuple[float, float]:
        """Return the camera's yaw and pitch in degrees, or those of the front view for a camera file."""
        if self.camera is None or CAMERA_FILE_PATTERN.fullmatch(self.camera):
            return 0, 0
        if self.camera in NAMED_VIEWS:
            return NAMED_VIEWS[self.camera]
        if self.camera.partition(":/")[0].lower().endswith(".fbx"):
            cause = f"{self.camera} is FBX, which is not supported"
            raise SettingsError("camera", cause, "Export the camera as JSON, USD or Alembic")
        try:
            yaw, pitch = map(float, self.camera.split(","))
        except ValueError:
            yaw = pitch = math.nan
        if not math.isfinite(yaw + pitch):
            remedy = f"Use {', '.join(NAMED_VIEWS)}, two angles such as 30,10, or a .json, .usd or .abc file"
            raise SettingsError("camera", f"{self.camera!r} is not a view", remedy)
        return yaw, pitch

    def get_attributes(self, has_particles: bool) -> frozenset[str]:
        """Return the members of `ATTRIBUTES` that the edit changes."""
        if self.attributes is None:
            both = ["position"] if has_particles else ["position", "density"]
            return frozenset({"both": both, "displace": ["position"], "gain": ["density"]}[self.mode])
        names = frozenset(name.strip().lower().replace("color", "colour") for name in self.attributes.split(","))
        if unknown := sorted(names - set(ATTRIBUTES)):
            raise SettingsError("attributes", f"{unknown[0]!r} cannot be changed", f"Use {', '.join(ATTRIBUTES)}")
        if self.mode != "both":
            raise SettingsError("attributes", "it conflicts with --mode", "Give only one of them")
        return names

    def parse_masked_styles(self) -> list[tuple[Mask, str]]:
        """Return the mask and the style of each item of `style_for`."""
        pairs = (notation.parse_pair(text, "style_for", "water=swirls or 0.5=ink.png") for text in self.style_for)
        return [(Mask.parse(mask, "style_for"), style) for mask, style in pairs]

    def parse_masks(self) -> list[tuple[str, Mask]]:
        """Return every mask in the settings, with its flag."""
        texts = [*(("mask", text) for text in self.mask), ("group", self.group)]
        masks = [(f"--{name}", Mask.parse(text, name)) for name, text in texts if text]
        return masks + [("--style-for", mask) for mask, _ in self.parse_masked_styles()]

    def parse_losses(self) -> dict[str, float]:
        weights = {}
        for name, _, text in (item.partition("=") for item in self.loss):
            (weight,) = notation.parse_numbers(text or "1", 1, "loss", "bands=0.5")
            weights[name.strip()] = SPECS["gram"].validate_value(f"loss {name}", weight)
        return weights

    def parse_paintings(self) -> dict[int, str]:
        paths = {}
        for frame, path in (notation.parse_pair(text, "paint_over", "12=painted.png") for text in self.paint_over):
            if not frame.removeprefix("-").isdecimal() or int(frame) in paths:
                raise SettingsError("paint_over", f"{frame!r} is no frame number, or is repeated", "Write 12=paint.png")
            paths[int(frame)] = path
        return paths

    def parse_curves(self) -> dict[str, Curve]:
        curves = {}
        for name, keys in (notation.parse_pair(text, "animate", "strength=1:0,24:1") for text in self.animate):
            if (name := name.replace("-", "_")) not in ANIMATED:
                raise SettingsError("animate", f"{name!r} takes no keys", f"Use {', '.join(ANIMATED)}")
            curves[name] = Curve.parse(keys)
            for value in curves[name].values:
                SPECS[name].validate_value(f"animate: {name}", value)
        return curves

    def parse_fire_ramp(self) -> tuple[notation.Triple, ...] | None:
        example = "0.5,0,0:1,0.4,0:1,1,0.7"
        if self.ramp is not None and ":" not in self.ramp:
            raise SettingsError("ramp", "it needs two colours or more", f"Write it as in {example}")
        if not self.ramp:
            return None
        return tuple(notation.parse_colour(colour, "ramp", example) for colour in self.ramp.split(":"))


SPECS: dict[str, Spec] = {setting.name: setting.metadata["spec"] for setting in fields(Settings)}
DEFAULTS: dict[str, Any] = {setting.name: setting.default for setting in fields(Settings)}


def is_file_name(text: str) -> bool:
    """Return whether `text`, which may be a path or a name, is a path."""
    return bool(Path(text).suffix)


def get_non_default_values(settings: Settings) -> dict[str, Any]:
    return {name: value for name, value in asdict(settings).items() if value != DEFAULTS[name]}


def get_absolute_path(path: str | os.PathLike[str]) -> str:
    return str(Path(os.path.expanduser(path)).absolute())  # noqa: PTH111 (Path's method can raise)


def map_paths(values: Mapping[str, Any], transform: Callable[[str], str]) -> dict[str, Any]:
    """Return validated settings with `transform` applied to every file and directory path in them."""

    def map_style(text: str) -> str:
        from vfx_stylize.sources.builtin_styles import BUILTIN_STYLES

        return text if text in BUILTIN_STYLES else transform(text)

    def map_camera(text: str) -> str:
        return transform(match[1]) + (match[2] or "") if (match := CAMERA_FILE_PATTERN.fullmatch(text)) else text

    def map_cache(text: str) -> str:
        return transform(match[1]) + (match[2] or "") if (match := CACHE_FILE_PATTERN.fullmatch(text)) else text

    def map_collider(text: str) -> str:
        return transform(text) if is_file_name(text) and not CACHE_FILE_PATTERN.fullmatch(text) else map_cache(text)

    def map_pairs(map_key: Callable[[str], str], map_value: Callable[[str], str]) -> Callable[[Any], list[str]]:
        return lambda texts: [f"{map_key(k)}={map_value(v)}" for k, v in (text.split("=", 1) for text in texts)]

    mappers: dict[str, Callable[[Any], Any]] = {
        "style": map_style,
        "weights": transform,
        "edit_from": transform,
        "model": lambda text: transform(text) if is_file_name(text) else text,
        "camera": map_camera,
        "scene": map_camera,
        "collider": map_collider,
        "velocity": map_cache,
        "mask": lambda texts: [map_cache(text) for text in SPECS["mask"].validate_value("mask", texts)],
        "style_for": map_pairs(map_cache, map_style),
        "paint_over": map_pairs(str, transform),
    }
    return {name: mappers[name](value) if value and name in mappers else value for name, value in values.items()}


def list_input_paths(settings: Settings) -> list[Path]:
    paths = []

    def collect_path(text: str) -> str:
        paths.append(Path(text))
        return text

    map_paths(asdict(settings), collect_path)
    return paths


def list_side_patterns(settings: Settings) -> list[str]:
    """Return the files and sequences of grids that `settings` name beside the input."""
    references = [settings.velocity, settings.collider, *(mask.name for _, mask in settings.parse_masks())]
    patterns = [parts[0] for text in references if (parts := notation.split_cache_reference(text or ""))]
    patterns += [settings.edit_from] if settings.edit_from else []
    is_plugin_format = is_file_name(collider := settings.collider or "") and not CACHE_FILE_PATTERN.fullmatch(collider)
    return list(dict.fromkeys(patterns + [collider] * is_plugin_format))


def read_settings(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the file's validated settings by name. Relative paths are resolved against its directory."""
    path = Path(get_absolute_path(path))
    try:
        if path.stat().st_size > MAX_SETTINGS_FILE_BYTES:
            raise SettingsError(path, "it is over 1 MiB, too large for a settings file", "Check the path")
        stored = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise SettingsError(path, f"it cannot be read ({error.strerror})", "Check the path") from error
    except UnicodeDecodeError as error:
        raise SettingsError(path, "it is not UTF-8 text", "Save it as UTF-8") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        remedy = "Write each setting as name = value, with text in straight quotes and Windows paths in single ones"
        raise SettingsError(path, f"it is not valid TOML: {error}", remedy) from error
    if (version := stored.pop("version", SETTINGS_FORMAT_VERSION)) != SETTINGS_FORMAT_VERSION:
        remedy = f"Write version = {SETTINGS_FORMAT_VERSION}, or upgrade vfx-stylize"
        raise SettingsError(path, f"it has version {version!r}", remedy)
    if sections := [name for name, value in stored.items() if isinstance(value, dict)]:
        raise SettingsError(path, f"it has a section [{sections[0]}]", "Delete that line: settings need no sections")
    values = {name.replace("-", "_"): value for name, value in stored.items()}
    if len(values) < len(stored):
        raise SettingsError(path, "it gives a setting twice, with hyphens and with underscores", "Delete one")
    try:
        settings = Settings.from_mapping(values)
    except SettingsError as error:
        raise SettingsError(f"{path}: {error.subject}", error.cause, error.remedy) from error
    values = {name: getattr(settings, name) for name in values}
    return map_paths(values, lambda text: str(path.parent / os.path.expanduser(text)))  # noqa: PTH111
