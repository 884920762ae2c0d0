"""The files that a frame reads and writes besides its own.

An output with Blender's directory and file name gets the rest of its frame too, so that the fluid domain loads it.
"""

import filecmp
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import cast

from vfx_stylize.caches.atomic import atomic_path
from vfx_stylize.caches.bobj import get_speed_vector_path
from vfx_stylize.caches.cache import Cache
from vfx_stylize.caches.formats import list_referenced_files, save_cache
from vfx_stylize.caches.sequence import find_frames
from vfx_stylize.fields.volume import Volume
from vfx_stylize.outputs.ownership import OutputKind, check_outputs, get_cache_kind
from vfx_stylize.settings import Settings, list_input_paths, list_side_patterns
from vfx_stylize.sources.conventions.assembled_frame import AssembledFrame
from vfx_stylize.sources.conventions.blender_cache import get_config_path, get_sibling_path, list_related_paths
from vfx_stylize.sources.conventions.producers import NOISE_SUFFIX
from vfx_stylize.sources.selection import FrameData
from vfx_stylize.sources.shot_files import ShotFiles


def list_shot_inputs(files: ShotFiles, settings: Settings) -> list[Path]:
    """Return every frame's own file, the rest of a Blender cache, and the settings' files, with their USD layers."""
    related = [each for path in files.files.values() for each in list_related_paths(path)]
    side_paths = [path for pattern in list_side_patterns(settings) for path in find_frames(pattern).values()]
    setting_paths = list_input_paths(settings)
    layers = [each for path in setting_paths for each in list_referenced_files(path, skips_outputs=True)]
    return [*files.files.values(), *related, *side_paths, *setting_paths, *layers]


def get_side_outputs(source: Path, output: Path) -> dict[Path, Path]:
    """Map each further output of a frame to the input that it comes from."""
    if output.name != source.name:
        return {}
    getters = get_config_path, get_sibling_path, get_speed_vector_path
    pairs = [(get_path(output), get_path(source)) for get_path in getters]
    return {target: origin for target, origin in pairs if target and origin and origin.is_file()}


def check_side_outputs(source: Path, output: Path, overwrite: bool, notify: Callable[[str], None]) -> None:
    """An exact copy of its input may be replaced, and so may the .uni files of a frame that is replaceable."""
    kind, side_outputs = get_cache_kind("stylize"), get_side_outputs(source, output)
    if get_config_path(output) not in side_outputs:
        directory = source.absolute().parent.name
        name = f"fluid_{directory}_####{''.join(source.suffixes)}"
        notify(f"Blender's fluid domain loads a result only from DIRECTORY/{directory}/{name}")
    for target, origin in side_outputs.items():
        if not overwrite and not (target.is_file() and filecmp.cmp(target, origin, shallow=False)):
            part = "configuration" if target == get_config_path(output) else "Speed Vectors"
            uni_kind = OutputKind(f"the {part} of a stylized frame", lambda _: kind.matches(output))
            check_outputs([target], [], uni_kind if target.suffix == ".uni" else kind)


def write_side_outputs(
    frame: FrameData, volumes: Mapping[int, Volume], output: Path, provenance: str
) -> dict[str, Volume]:
    """Write them, and return the edited Noise grids by name if there is no file for them, to be added to `output`."""
    if not isinstance(frame, AssembledFrame) or not frame.is_in_domain:
        return {}
    side_outputs = get_side_outputs(frame.path, output)
    if (config_path := get_config_path(output)) in side_outputs and config_path:
        with atomic_path(config_path) as partial_path:
            shutil.copyfile(side_outputs[config_path], partial_path)
    if not (sibling := frame.sibling):
        return {}
    sibling_volumes = frame.restore_volumes(sibling, volumes)
    if (sibling_path := get_sibling_path(output)) in side_outputs and sibling_path:
        save_cache(cast(Cache, sibling), sibling_path, sibling_volumes, provenance)
        return {}
    names = {index: grid.name for index, grid in enumerate(sibling.grids) if grid.name.endswith(NOISE_SUFFIX)}
    return {name: sibling_volumes.get(index) or sibling.read_volume(index) for index, name in names.items()}
