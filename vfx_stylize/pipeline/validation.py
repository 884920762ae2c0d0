"""Refusing settings that do not apply to a shot or name unusable files, before PyTorch loads."""

from collections.abc import Collection
from pathlib import Path

from vfx_stylize import plugins
from vfx_stylize.errors import SettingsError
from vfx_stylize.notation import split_cache_reference
from vfx_stylize.settings import DEFAULTS, Settings
from vfx_stylize.sources.image_file import read_image
from vfx_stylize.sources.model_file import ModelFile, list_builtin_model_files
from vfx_stylize.sources.style_image import Style
from vfx_stylize.training_settings import TrainingSettings

VOLUME_SETTINGS = ("grid", "companions", "upres", "travel")
PARTICLE_SETTINGS = ("group",)
NON_SURFACE_SETTINGS = ("companions", "upres", "group", "model", "paint_over", "divergence")
LOOK_SETTINGS = ("style", "style_for", "pattern", "prompt", "model", "loss", "paint_over")
TRAINING_TIME_SETTINGS = (
    *("contrast", "pattern", "prompt", "gram", "nearest", "histogram", "content", "smoothness"),
    *("cone", "max_gain", "steps"),
)
OPTIMISER_SETTINGS = ("style_for", "blend", "direction", "divergence", "travel", "quality")


def check_domain_settings(settings: Settings, path: Path, has_particles: bool) -> None:
    domains = ("volumes", "particles") if has_particles else ("particles", "a volume")
    cause = f"it is for {domains[0]}, and {path} is stylized as {domains[1]}"
    for name in VOLUME_SETTINGS if has_particles else PARTICLE_SETTINGS:
        if getattr(settings, name) != DEFAULTS[name]:
            raise SettingsError(name, cause, "Leave it out")
    if has_particles and split_cache_reference(settings.velocity or ""):
        raise SettingsError("velocity", f"a file: {cause}", "Name one of the particles' attributes")
    if settings.edit_from and not has_particles:
        raise SettingsError("edit_from", f"it is for particles and surfaces, and {path} is smoke", "Give --style")
    if settings.edit_from and settings.get_attributes(True) != {"position"}:
        raise SettingsError("edit_from", "it changes only positions", "Leave out --attributes and --mode")
    method = settings.method or ("network" if settings.model else None)
    if has_particles and method in ("transport", "network"):
        raise SettingsError("method", f"{method}: {cause}", "Use lagrangian, with a style")
    if settings.model and method != "network":
        raise SettingsError("model", f"the {method} method takes none", "Leave it out, or use --method network")
    if not has_particles and settings.renderer == "liquid":
        raise SettingsError("renderer", f"liquid: {cause}", "Use unlit, lit or fire")


def check_surface_settings(settings: Settings, path: Path, is_mesh: bool) -> None:
    cause = f"{path} is stylized as a surface"
    if is_mesh and split_cache_reference(settings.velocity or ""):
        raise SettingsError("velocity", f"a file: {path} is a mesh", "Name one of its point attributes")
    for name in NON_SURFACE_SETTINGS:
        if getattr(settings, name) != DEFAULTS[name]:
            raise SettingsError(name, f"it is for smoke or particles, and {cause}", "Leave it out")
    if settings.method not in (None, "transport"):
        raise SettingsError("method", f"{settings.method}: {cause}", "Leave it out")
    if settings.renderer not in (None, "liquid"):
        raise SettingsError("renderer", f"{settings.renderer}: {cause}", "Use liquid, or leave it out")
    if settings.get_attributes(True) != {"position"}:
        name = "attributes" if settings.attributes else "mode"
        raise SettingsError(name, f"{cause}, of which only the position changes", "Leave it out")


def check_network_settings(settings: Settings, trained: TrainingSettings | None) -> None:
    """`trained` are the model's settings. One with motifs has its picture's colours."""
    has_motifs = bool(trained and trained.motifs)
    attributes, curves = settings.get_attributes(False), settings.parse_curves()
    changes_colour, changes_shape = "colour" in attributes, attributes != {"colour"}
    if changes_shape and not settings.model:
        names = ", ".join(list_builtin_model_files())
        remedy = f"Give --model one of {names} or a file from `train`, or use --attributes colour"
        raise SettingsError("model", "a network needs one to change the smoke's shape", remedy)
    if settings.model and not changes_shape:
        raise SettingsError("model", "it changes shape, and only colour is asked for", "Leave it out")
    if trained and not trained.width and "density" not in attributes:
        name, remedy = "attributes" if settings.attributes else "mode", "Leave it out, or use --style"
        raise SettingsError(name, f"{settings.model} changes only the density, which this excludes", remedy)
    if changes_colour and not (settings.style or has_motifs):
        raise SettingsError("style", "colour comes from a picture, and none is given", "Give --style one")
    if settings.style and not changes_colour:
        remedy = "Leave it out, or take colour from it with --attributes position,density,colour"
        raise SettingsError("style", "a model's look is fixed when it is trained", remedy)

    def refuse_settings(names: tuple[str, ...], cause: str, remedy: str) -> None:
        for name in names:
            if getattr(settings, name) != DEFAULTS[name] or name in curves:
                raise SettingsError(name, cause, remedy)

    give_to_train = "Leave it out, or give it to `train`"
    refuse_settings(TRAINING_TIME_SETTINGS, "a network's is fixed when it is trained", give_to_train)
    use_transport = "Leave it out, or use --method transport"
    refuse_settings(OPTIMISER_SETTINGS, "the network method has no use for it", use_transport)
    if settings.style:
        remedy = "Leave it out, or rotate the image itself"
        refuse_settings(("angle",), "the colour network cannot turn its picture", remedy)
        if "style_size" in curves:
            raise SettingsError("animate", "the colour network takes no keys for style_size", "Give --style-size")
    elif not has_motifs:
        refuse_settings(("seed",), "this model's look follows from the smoke", give_to_train)


def check_paintings(settings: Settings, frame_numbers: Collection[int]) -> None:
    """`frame_numbers` are all the shot's, whichever are written."""
    for number, path in settings.parse_paintings().items():
        if number not in frame_numbers:
            remedy = f"Name the frame that {path} shows; they run from {min(frame_numbers)} to {max(frame_numbers)}"
            raise SettingsError("paint_over", f"the shot has no frame {number}", remedy)
        read_image(path)


def list_plugins(settings: Settings) -> list[plugins.Plugin]:
    renderers = [plugins.get_plugin("renderer", settings.custom_renderer)] if settings.custom_renderer else []
    return renderers + [plugins.get_plugin("loss", name) for name in settings.parse_losses()]


def load_styles(settings: Settings) -> list[Style | None]:
    """Check all that defines the look, and return the main style, if any, and then each of `style_for`."""
    has_style_image = settings.style or settings.style_for
    look_names = [name for name in LOOK_SETTINGS if getattr(settings, name)]
    if settings.edit_from and look_names:
        raise SettingsError(look_names[0], "the look comes from --edit-from", "Give only one of them")
    if not (look_names or settings.edit_from):
        from vfx_stylize.sources.builtin_styles import BUILTIN_STYLES

        raise SettingsError("style", "none is given", f"Give --style a picture, or one of {', '.join(BUILTIN_STYLES)}")
    list_plugins(settings)
    if settings.model:
        ModelFile.from_path_or_name(settings.model)
    if settings.pattern:
        from vfx_stylize.losses.pattern_presets import parse_pattern

        parse_pattern(settings.pattern)
    if has_style_image and not (settings.gram or settings.nearest or settings.histogram):
        raise SettingsError("gram", "with it at 0, nothing compares with the style", "Raise it, or --nearest")
    names = settings.style, *(name for _, name in settings.parse_masked_styles())
    return [Style.from_path_or_name(name) if name else None for name in names]
