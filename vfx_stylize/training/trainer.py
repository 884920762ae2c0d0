"""The training step of a model, its losses, and the state that a checkpoint stores."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vfx_stylize.errors import SettingsError
from vfx_stylize.kernels.deform import deform_density
from vfx_stylize.kernels.stencil import compute_gradient, smooth_values
from vfx_stylize.losses.feature_network import FeatureNetwork
from vfx_stylize.methods.decal_layout import DecalLayout
from vfx_stylize.methods.edit import DecalSource, Edit, to_cell_units, to_world_units
from vfx_stylize.methods.frame import DeviceFrame
from vfx_stylize.methods.network_layers import NodePyramid
from vfx_stylize.methods.shape_network import LOG_DENSITY_SCALE
from vfx_stylize.methods.stylizer import Stylizer
from vfx_stylize.methods.views import FINE, MAX_DIRECTED_CONE, ViewBatch, ViewSampler, ViewStage
from vfx_stylize.notation import Curve
from vfx_stylize.render.camera import Camera, FixedRig
from vfx_stylize.render.factory import sample_lightings
from vfx_stylize.resolved_settings import ResolvedSettings
from vfx_stylize.sources.model_file import STYLE_WIDTH_CELLS
from vfx_stylize.sources.style_image import LUMA_WEIGHTS, Style
from vfx_stylize.training.dataset import PatchPair
from vfx_stylize.training.losses import RunningGramObjective, compute_anisotropy, compute_motif_loss
from vfx_stylize.training_settings import TrainingSettings

MUON_LEARNING_RATE, ADAM_LEARNING_RATE = 0.015, 0.006
ATLAS_LEARNING_RATE, PERCEPTRON_LEARNING_RATE = 0.1, 0.012
ATLAS_GRADIENT_BLUR_PASSES = 2
"""An atlas has two pixels for each cell, and finer detail would alias."""
SHARED_LIGHT_CONE, PITCH_RANGE = 40, (-10, 25)
"""A patch's lit views share a light, so they are within this cone of one direction, whose pitch is in this range."""
ADAM_BETAS = 0.9, 0.99
WEIGHT_DECAY = 0.03
WARMUP_STEPS = 20
COOLDOWN_FRACTION = 0.7
"""The learning rate decays to zero over this final fraction of the run."""
LOSS_WEIGHTS = {
    "style": 1.0,
    "motif": 1.5,
    "flicker": 0.05,
    "mass": 0.05,
    "drift": 0.01,
    "saturation": 0.015,
    "roughness": 0.35,
    "anisotropy": 0.5,
}
MOTIF_GRAM_SCALE = 5.0
"""Scales the Gram loss of a model with motifs. Otherwise the form term flattens them, and blending erases them."""
FLICKER_WARMUP_STEPS = 2000
"""The flicker loss ramps up over these steps. At full weight from step 0, a new network is slow to learn any motif."""
MAX_FLICKER_RATIO = 0.5
"""Caps the flicker loss at this fraction of the style improvement, or a weak style would be dropped to reduce it."""
LOSS_EMA_RATE = 0.05
PREACTIVATION_THRESHOLD = 1.5
AXIS_VIEW_PROBABILITY = 0.3
"""With a wide cone, the probability that a step has a view along a lattice axis, where grid artefacts are visible."""


def _filter_atlas_gradient(gradient: Tensor) -> Tensor:
    """The heights stay the picture's."""
    planes = F.pad(gradient[..., 1:], (1, 0)).movedim(2, 0)
    for _ in range(ATLAS_GRADIENT_BLUR_PASSES):
        planes = F.avg_pool2d(F.avg_pool2d(planes, 2, 1, 1), 2, 1)
    return planes.movedim(0, 2).contiguous()


class Trainer:
    def __init__(
        self,
        network: Stylizer,
        style: Style | None,
        features: FeatureNetwork,
        training: TrainingSettings,
        settings: ResolvedSettings,
    ) -> None:
        self.network, self.training_settings, self.settings = network, training, settings
        gram = settings.objective.gram * (MOTIF_GRAM_SCALE if network.motifs else 1)
        self.objective = RunningGramObjective(
            style, replace(settings.objective, gram=gram), features, STYLE_WIDTH_CELLS
        )
        self.baseline_running_grams: list[Tensor] = []
        self.mean_style_improvement, self.mean_flicker_loss = 0.0, 1.0
        """Moving averages of the style loss of unedited patches minus that of edited ones, and of the flicker loss."""
        self.optimisers: dict[str, torch.optim.Optimizer] = {}
        if shape := network.shape:
            head = set(shape.head_weights)
            matrices = [each for each in shape.parameters() if each.ndim == 2 and each not in head]
            other_weights = [each for each in shape.parameters() if each.ndim != 2 or each in head]
            # Orthogonalised steps (Muon) need far fewer patches than Adam's do.
            self.optimisers["muon"] = torch.optim.Muon(matrices, MUON_LEARNING_RATE, WEIGHT_DECAY, momentum=0.9)
            self.optimisers["adam"] = torch.optim.Adam(other_weights, ADAM_LEARNING_RATE, ADAM_BETAS)
        if motifs := network.motifs:
            motifs.atlas.register_hook(_filter_atlas_gradient)
            perceptron = [*motifs.weights, *motifs.biases]
            self.optimisers["atlas"] = torch.optim.Adam([motifs.atlas], ATLAS_LEARNING_RATE, ADAM_BETAS)
            self.optimisers["perceptron"] = torch.optim.Adam(perceptron, PERCEPTRON_LEARNING_RATE, ADAM_BETAS)

    def train_on_pair(self, pair: PatchPair, step: int, progress: float, rng: np.random.Generator) -> dict[str, float]:
        """Take one step on each frame of `pair`, and return the second's losses. `progress` runs from 0 to 1.

        The flicker loss compares the second frame with the first one's result, so it needs no extra forward pass.
        """
        rate = self.training_settings.rate * min((step + 2) / WARMUP_STEPS, (1 - progress) / COOLDOWN_FRACTION, 1)
        for optimiser in self.optimisers.values():
            optimiser.param_groups[0]["lr"] = optimiser.defaults["lr"] * rate
        first, second = pair.frames
        is_new_unet = self.network.shape and not self.training_settings.start_from
        warmup = min((step / FLICKER_WARMUP_STEPS) ** 2, 1) if is_new_unet else 1
        flicker_limit = MAX_FLICKER_RATIO * max(self.mean_style_improvement, 0) / max(self.mean_flicker_loss, 1e-9)
        flicker_weight = self.training_settings.steadiness * warmup * min(flicker_limit, 1)
        empty = Edit(first.density.new_zeros(len(first.cells), 8 if self.network.motifs else 4))
        edit, change, _ = self._run_step(pair, first, empty, None, 0, step, rng)
        values, advected_change = (
            second.cells.sample_grid(first.cells.to_grid(each), pair.backward_flow)
            for each in (edit.values.detach(), change[:, None])
        )
        sources = [DecalSource(edit.decals, pair.backward_flow, 1)] if edit.decals else []
        previous = Edit(values, decal_sources=sources)
        return self._run_step(pair, second, previous, advected_change[:, 0], flicker_weight, step + 1, rng)[2]

    def _predict_edit(self, pair: PatchPair, frame: DeviceFrame, previous: Edit, seed: int) -> tuple[Edit, Tensor]:
        """Return the edit, and the loss on the U-net's saturated outputs. A patch's cells are 1 wide."""
        field, space, base, saturation = frame.density_field, pair.network_space, None, frame.density.new_zeros(())
        if shape := self.network.shape:
            with torch.no_grad():
                pyramid = NodePyramid.from_frame(field, space)
            output = shape.apply_head(
                shape.compute_features(pyramid), field, space, self.settings.solver.max_displacement
            )
            base = to_world_units(torch.column_stack([output.displacement, output.log_gain]), frame.cells)
            saturation = F.softshrink(output.preactivations, PREACTIVATION_THRESHOLD).square().mean()
        rig, size = FixedRig(Camera(space.axes)), Curve.from_constant(STYLE_WIDTH_CELLS)
        layout = replace(DecalLayout.from_settings(self.settings, rig, size), seed=seed)
        return self.network.add_motifs(frame, layout, previous, base), saturation

    def _run_step(
        self,
        pair: PatchPair,
        frame: DeviceFrame,
        previous: Edit,
        advected_change: Tensor | None,
        flicker_weight: float,
        step: int,
        rng: np.random.Generator,
    ) -> tuple[Edit, Tensor, dict[str, float]]:
        """Return the edit, the change in density and the losses. `advected_change` is the previous frame's change."""
        field, cells = frame.density_field, frame.cells
        if not field.density.any():
            return previous, field.density, {}
        with torch.enable_grad():
            edit, saturation = self._predict_edit(pair, frame, previous, step)
        if not edit.values.requires_grad:  # The patch has no surface for decals.
            return edit, torch.zeros_like(field.density), {}
        batch = self._sample_views(pair, frame, rng)
        with torch.enable_grad():
            values = to_cell_units(edit.values[:, :4], cells)
            density, displacement = deform_density(field.grid, cells.positions, values), values[:, :3]
            if self.settings.render.renderer == "fire":  # The output keeps flame within its range too.
                density = density.minimum(field.density.max())
            mass_ratio = (density.sum() / field.density.sum()).clamp_min(1e-6)
            medium = replace(frame.medium, density=density / mass_ratio)
            if frame.temperature is not None:
                temperature = cells.to_grid(frame.temperature[:, None])
                medium = replace(medium, temperature=temperature.sample(cells.positions - displacement.detach())[:, 0])
            images = batch.render_images(medium)
            style_losses = batch.compute_losses(images)
            if advected_change is None:
                improvement = self._compute_baseline_loss(batch) - float(style_losses.detach().mean())
                self.mean_style_improvement += LOSS_EMA_RATE * (improvement - self.mean_style_improvement)
            losses = {
                "style": style_losses.mean(),
                # Mass is renormalised per frame, but a masked region should roughly conserve its mass too.
                "mass": mass_ratio.log().square(),
                "drift": (density.detach() @ displacement / density.detach().sum()).square().sum(),
                "saturation": saturation,
                # Sheets thinner than a cell alias into rings and stair steps.
                "roughness": (density - smooth_values(density, cells, 1)).square().sum() / density.square().sum(),
            }
            if edit.decals:
                tones = edit.values[:, 4:7].detach() @ images.new_tensor(LUMA_WEIGHTS)
                losses["motif"] = compute_motif_loss(batch, images, tones)
            if self.network.shape and self.settings.solver.cone > MAX_DIRECTED_CONE:
                log_density = torch.log1p(medium.density / LOG_DENSITY_SCALE)
                losses["anisotropy"] = compute_anisotropy(compute_gradient(log_density, cells))
            if advected_change is not None:
                with torch.no_grad():
                    expected = batch.render_images(
                        replace(medium, density=(field.density + advected_change).clamp_min(0))
                    )
                    norm = (images - batch.render_images(frame.medium)).square().sum().clamp_min(1e-12)
                losses["flicker"] = (images - expected).square().sum() / norm
                flicker_loss = min(float(losses["flicker"].detach()), 1)
                self.mean_flicker_loss += LOSS_EMA_RATE * (flicker_loss - self.mean_flicker_loss)
            self.network.zero_grad()
            weights = LOSS_WEIGHTS | {"flicker": LOSS_WEIGHTS["flicker"] * flicker_weight}
            torch.stack([weights[name] * loss for name, loss in losses.items()]).sum().backward()
        if not (norm := torch.nn.utils.clip_grad_norm_(self.network.parameters(), 1.0)).isfinite():
            cause = f"the gradient norm is {float(norm)} at step {step} with rate={self.training_settings.rate:g}"
            raise SettingsError("rate", cause, "Lower --rate, or the loss weights")
        for optimiser in self.optimisers.values():
            optimiser.step()
        change = medium.density.detach() - field.density
        return edit, change, {name: float(loss.detach()) for name, loss in losses.items()}

    def _sample_views(self, pair: PatchPair, frame: DeviceFrame, rng: np.random.Generator) -> ViewBatch:
        front, render, cone = Camera(pair.network_space.axes), self.settings.render, self.settings.solver.cone
        renderer, extinction = pair.statistics.create_renderer(render), pair.statistics.extinction
        lightings, rig = None, FixedRig(front)
        if self.settings.solver.carves_relief:
            lightings = partial(sample_lightings, render, front, extinction, cone)
            if cone > MAX_DIRECTED_CONE:
                angles = rng.uniform(-cone, cone), rng.uniform(*PITCH_RANGE)
                rig, cone = FixedRig(front.rotate_yaw_pitch(*angles)), SHARED_LIGHT_CONE
        sampler = ViewSampler(self.objective, renderer, render.renderer, rig, cone, 1.0, extinction, lightings)
        (cameras,) = sampler.sample_cameras(frame, [self.training_settings.views], rng)
        if cone > MAX_DIRECTED_CONE and rng.random() < AXIS_VIEW_PROBABILITY:
            axis_rig = FixedRig(front.rotate_yaw_pitch(90 * int(rng.integers(4)), 0))
            cameras[-1] = axis_rig.get_cameras(frame.number, frame.density_field)[0]
        return ViewStage(sampler, frame, cameras, FINE, int(rng.integers(2**62))).get_batch(tuple(cameras))

    def _compute_baseline_loss(self, batch: ViewBatch) -> float:
        """Return the style loss of the unedited patch, with the running Gram matrices of unedited patches."""
        running_grams, self.objective.running_grams = self.objective.running_grams, self.baseline_running_grams
        loss = batch.compute_losses(batch.render_images(batch.stage.frame.medium).requires_grad_())
        self.baseline_running_grams, self.objective.running_grams = self.objective.running_grams, running_grams
        return float(loss.detach().mean())

    def get_state(self) -> dict[str, Tensor]:
        """Return all that a checkpoint stores besides the network's weights."""
        state = {"recent": torch.tensor([self.mean_style_improvement, self.mean_flicker_loss], dtype=torch.float64)}
        for name, running_grams in (("pool", self.objective.running_grams), ("plain", self.baseline_running_grams)):
            state |= {f"{name}.{layer}": gram for layer, gram in enumerate(running_grams)}
        for name, optimiser in self.optimisers.items():
            for index, tensors in optimiser.state_dict()["state"].items():
                state |= {f"{name}.{index}.{key}": value for key, value in tensors.items()}
        return state

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        device = self.objective.network.device
        if "recent" in state:
            self.mean_style_improvement, self.mean_flicker_loss = state["recent"].tolist()
        self.objective.running_grams, self.baseline_running_grams = (
            [state[key].to(device) for key in sorted(state) if key.startswith(prefix)] for prefix in ("pool.", "plain.")
        )
        for name, optimiser in self.optimisers.items():
            optimiser_state: dict[int, dict[str, Tensor]] = {}
            for key in (key for key in state if key.startswith(f"{name}.")):
                _, index, tensor_name = key.split(".")
                optimiser_state.setdefault(int(index), {})[tensor_name] = state[key]
            optimiser.load_state_dict(optimiser.state_dict() | {"state": optimiser_state})
