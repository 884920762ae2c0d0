"""Training models, and listing those that come with the package."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vfx_stylize.api.arguments import OnNotice, OnProgress, PathLike
from vfx_stylize.outputs.lock import lock_output
from vfx_stylize.progress import ProgressReporter

if TYPE_CHECKING:
    import torch

SIMULATED_VOXELS, SIMULATED_FRAMES = 112, 40
"""The size of the shot that is simulated where none is given."""


def train(
    sources: PathLike | Sequence[PathLike] = (),
    *,
    output: PathLike,
    overwrite: bool = False,
    on_progress: OnProgress = None,
    on_notice: OnNotice = None,
    **options: Any,
) -> None:
    """Train a network to give any smoke one look, and write it to `output`, a .safetensors file for `model`.

    It trains on `sources`, which are files or frame patterns, or else on a built-in simulation. `options` are the
    fields of `TrainingSettings` and the names in `USED_SETTINGS`, both in `vfx_stylize.training_settings`.
    A repeated call resumes from the last checkpoint, or does nothing if training has finished.
    """
    from vfx_stylize.training.config import TrainingConfig

    reporter = ProgressReporter(on_progress, on_notice)
    shots = [sources] if isinstance(sources, str | os.PathLike) else sources
    config = TrainingConfig.from_request(shots, output, options, reporter, overwrite)
    if config.open_matching_model(config.output_path):
        reporter.notify(f"Finished already, and kept: {config.output_path}")
        return

    def simulate_shot(directory: Path, device: torch.device) -> str:
        from vfx_stylize_sims.fire import write_fire
        from vfx_stylize_sims.plume import write_plume

        is_fire, seed = config.settings.renderer == "fire", config.settings.seed + 1
        reporter.notify(f"Simulating a {'fire' if is_fire else 'plume'} to learn from")
        write_shot = write_fire if is_fire else write_plume
        return write_shot(
            directory, resolution=SIMULATED_VOXELS, frames=SIMULATED_FRAMES, seed=seed, device=str(device)
        )

    from vfx_stylize.training.run import run_training  # Loads PyTorch, which bad input should not wait for.

    with lock_output(config.output_path, [], config.config_hash):
        run_training(config, simulate_shot)


def builtin_models() -> dict[str, str]:
    """Return the description of each built-in model, by name."""
    from vfx_stylize.sources.builtin_styles import BUILTIN_STYLES
    from vfx_stylize.sources.model_file import ModelFile, list_builtin_model_files

    trained = {name: ModelFile.from_path(path).settings for name, path in list_builtin_model_files().items()}
    return {
        name: f"{'For fire. ' * (settings.renderer == 'fire')}{BUILTIN_STYLES[str(settings.style)].__doc__}"
        for name, settings in trained.items()
    }
