"""The training loop, from step 0 or a checkpoint to the model file, and its preview image."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image

from vfx_stylize.decals.motifs import DECAL_RADIUS_FRACTION, MotifAtlas
from vfx_stylize.domains.statistics import ShotStatistics, measure_network_space, measure_shot
from vfx_stylize.domains.volume_upload import VolumeUploader
from vfx_stylize.errors import CacheError
from vfx_stylize.kernels.deform import deform_density
from vfx_stylize.kernels.device import describe_device, use_device
from vfx_stylize.losses.feature_network import FeatureNetwork
from vfx_stylize.methods.decal_layout import DecalLayout
from vfx_stylize.methods.edit import Edit, to_cell_units
from vfx_stylize.methods.stylizer import Stylizer
from vfx_stylize.outputs.images import save_image
from vfx_stylize.pipeline.inputs.parsing import resolve_settings
from vfx_stylize.render.camera import Camera, Viewport
from vfx_stylize.render.fire import FireRenderer
from vfx_stylize.sources.model_file import STYLE_IMAGE_KEY, STYLE_WIDTH_CELLS, write_model
from vfx_stylize.sources.shot_files import ShotFiles
from vfx_stylize.sources.source import Shot
from vfx_stylize.sources.weights import load_weights
from vfx_stylize.training.config import TrainingConfig
from vfx_stylize.training.dataset import FramePair, PatchSampler, load_frame_pairs
from vfx_stylize.training.trainer import Trainer

PREVIEW_YAW_DEGREES = (0, 60, 120)
"""Scaled down to fit a narrower cone."""
PREVIEW_SCALE = 2
STYLE_INDEPENDENT_WEIGHTS = ("shape.", "motifs.weights.", "motifs.biases.")
PROGRESS_TOTAL = 1000
"""The units of progress in a run, because one that is limited by --minutes has no known step count."""

type SimulateFunction = Callable[[Path, torch.device], str]
"""Writes a shot into a directory, and returns its frame pattern."""


class TrainingPreview:
    """Renders one whole frame: the source, and then the network's result from several angles."""

    def __init__(self, shot: Shot, statistics: ShotStatistics, device: torch.device) -> None:
        self.settings, self.network_space = shot.settings.solver, measure_network_space(shot.source, statistics)
        uploader = VolumeUploader(shot, statistics, self.settings.margin_cells, device)
        self.frame = uploader.upload_frame(statistics.frame_indices[-1])
        self.layout = DecalLayout.from_settings(shot.settings, statistics.rig, statistics.style_size_curve)
        self.renderer = statistics.create_renderer(shot.settings.render)

    def write_image(self, network: Stylizer, path: Path) -> None:
        field, cells, source = self.frame.density_field, self.frame.density_field.cells, self.frame.medium
        max_displacement = self.settings.max_displacement * min(self.network_space.cell_size, cells.cell_size)
        base = network.shape.predict_edit(field, self.network_space, max_displacement) if network.shape else None
        edit = network.add_motifs(self.frame, self.layout, Edit(cells.positions.new_zeros(len(cells), 4)), base).values
        density = deform_density(field.grid, cells.positions, to_cell_units(edit, cells))
        if isinstance(self.renderer, FireRenderer):
            density = density.minimum(field.density.max())
        stylized = replace(source, density=density * (field.density.sum() / density.sum()))
        yaw_scale, images = min(self.settings.cone / PREVIEW_YAW_DEGREES[-1], 1), []
        for medium, yaw in [(source, 0.0), *((stylized, yaw * yaw_scale) for yaw in PREVIEW_YAW_DEGREES)]:
            camera = Camera(self.network_space.axes).rotate_yaw_pitch(yaw, 0)
            images.append(self.renderer(medium, Viewport.from_points(field.bounding_points, camera, cells.cell_size)))
        sheet = Image.fromarray((torch.cat(images, 1).clamp(0, 1) * 255).round().byte().expand(-1, -1, 3).cpu().numpy())
        size = PREVIEW_SCALE * sheet.width, PREVIEW_SCALE * sheet.height
        save_image(path, sheet.resize(size, Image.Resampling.BICUBIC))


def run_training(config: TrainingConfig, simulate: SimulateFunction) -> None:
    """Each pair of steps is seeded by its step number, so a resumed run equals an uninterrupted one."""
    training, settings, reporter = config.training_settings, config.settings, config.reporter
    with use_device(settings.device, settings.threads) as device, torch.inference_mode(False), torch.no_grad():
        reporter.notify(f"Running on {describe_device(device)}")
        trainer, step, seconds = _initialise_trainer(config, device)
        pairs, preview = _load_dataset(config, simulate, device)
        sampler = PatchSampler(training.patch, resolve_settings(settings).solver.margin_cells, device)

        def get_progress() -> float:
            return min(seconds / (60 * training.minutes) if training.minutes else step / (training.steps or 1), 1)

        reporter.set_total(PROGRESS_TOTAL)
        reporter.advance(reported := int(PROGRESS_TOTAL * get_progress()))
        checkpoint_seconds = seconds
        while get_progress() < 1:
            start_time, rng = time.monotonic(), np.random.default_rng([settings.seed, step + 1])
            trainer.train_on_pair(sampler(pairs[rng.integers(len(pairs))], rng), step, get_progress(), rng)
            step, seconds = step + 2, seconds + time.monotonic() - start_time
            if seconds - checkpoint_seconds >= training.checkpoint_every:
                state = trainer.network.state_dict() | trainer.get_state()
                arrays = {name: tensor.cpu().numpy() for name, tensor in state.items()}
                write_model(config.checkpoint_path, arrays, config.build_metadata(step, seconds))
                checkpoint_seconds = seconds
            if training.preview_every and (step % training.preview_every < 2 or get_progress() == 1):
                preview.write_image(trainer.network, config.preview_path)
                reporter.notify(f"Writing previews to {config.preview_path}")
            previous, reported = reported, int(PROGRESS_TOTAL * get_progress())
            reporter.advance(reported - previous)
        _write_final_model(config, trainer.network, step, seconds)


def _initialise_trainer(config: TrainingConfig, device: torch.device) -> tuple[Trainer, int, float]:
    """Return the trainer, and the step count and seconds of training completed so far."""
    training, settings = config.training_settings, config.settings
    checkpoint = config.open_matching_model(config.checkpoint_path)
    network = Stylizer.from_file(checkpoint, device) if checkpoint else _create_stylizer(config, device)
    features = FeatureNetwork(load_weights(settings.weights), device)
    resolved = resolve_settings(replace(settings, renderer=config.renderer))
    trainer = Trainer(network, config.style, features, training, resolved)
    if checkpoint is None:
        if config.checkpoint_path.exists():
            cause = "is damaged or from another training"
            config.reporter.notify(f"{config.checkpoint_path} {cause}, so this one starts from step 0")
        return trainer, 0, 0.0
    trainer.load_state({name: torch.tensor(array) for name, array in checkpoint.read_arrays().items()})
    config.reporter.notify(f"Resuming from step {checkpoint.metadata['steps']}")
    return trainer, checkpoint.metadata["steps"], checkpoint.metadata["seconds"]


def _create_stylizer(config: TrainingConfig, device: torch.device) -> Stylizer:
    """Take the initial model's weights where it has them, and its motifs too if they are of the same picture."""
    training, style, model, atlas = config.training_settings, config.style, config.initial_model, None
    if style and training.motifs:
        cell_size = 1 / (DECAL_RADIUS_FRACTION * STYLE_WIDTH_CELLS)
        atlas = MotifAtlas.from_style(style, cell_size).crop_tiles(training.motifs)
    stylizer, rng = Stylizer(training, device, atlas), np.random.default_rng([config.settings.seed, 0])
    for network in (stylizer.shape, stylizer.motifs):
        if network:
            network.initialise_weights(rng)
    if model:
        state = Stylizer.from_file(model, device).state_dict()
        if (model.metadata.get("style_sha256"), model.training_settings.motifs) != (
            style and style.digest,
            training.motifs,
        ):
            state = {name: each for name, each in state.items() if name.startswith(STYLE_INDEPENDENT_WEIGHTS)}
        stylizer.load_state_dict(state, strict=False)
    return stylizer


def _load_dataset(
    config: TrainingConfig, simulate: SimulateFunction, device: torch.device
) -> tuple[list[FramePair], TrainingPreview]:
    pairs, previews = [], list[TrainingPreview]()
    with TemporaryDirectory(prefix="vfx-stylize-") as directory:
        for shot in config.sources or [config.open_source(ShotFiles.from_pattern(simulate(Path(directory), device)))]:
            if (statistics := measure_shot(shot, device)) is None:
                cause = "the shot holds no smoke to train on"
                raise CacheError(shot.source.path, cause, "Give another shot, or another --grid")
            pairs += load_frame_pairs(shot, statistics, config.frame_pairs_per_shot, device)
            previews = previews or [TrainingPreview(shot, statistics, device)]
    return pairs, previews[0]


def _write_final_model(config: TrainingConfig, network: Stylizer, step: int, seconds: float) -> None:
    arrays = {name: tensor.half().cpu().numpy() for name, tensor in network.state_dict().items()}
    if config.style:
        thumbnail, _ = config.style.resize_to_width(STYLE_WIDTH_CELLS, colour=True)
        arrays[STYLE_IMAGE_KEY] = (thumbnail * 255).round().astype(np.uint8)
    write_model(config.output_path, arrays, config.build_metadata(step, seconds))
    config.checkpoint_path.unlink(missing_ok=True)
    config.reporter.notify(f"Wrote {config.output_path} after {step} steps in {seconds / 60:.1f} minutes")
