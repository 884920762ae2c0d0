"""Turns a frame's decals into relief in smoke, and blends that with the previous keyframe's.

Under a decal the smoke becomes a dense shell, with grooves where the image is dark, over a thinner interior that
supplies the shell's mass. That profile's constants were fitted by gradient descent on the relief objective. Training
adds learnt channels to the motifs, and a perceptron that corrects each cell's gain and retention.
"""

from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vfx_stylize.decals.motifs import MotifAtlas
from vfx_stylize.methods.decal_layout import DecalCover
from vfx_stylize.methods.edit import COLOUR_CHANNELS, Edit

# Depths are in decal radii, and heights in standard deviations.
GROOVE_DEPTH, GROOVE_SLOPE, HEIGHT_DEPTH, SURFACE_OFFSET = 1.0, 2.3, 0.06, 0.12
EDGE_WIDTH_CELLS = 0.7
SHELL_DEPTH, SHELL_FALLOFF = 0.4, 0.06
INTERIOR_LOG_GAIN, HEIGHT_LOG_GAIN, GROOVE_LOG_GAIN = -2.5, 0.3, -6.0
"""Relative to the shell's."""
WISP_ENVELOPE_RANGE = 0.05, 0.25
"""Carving fades in over this range of the surface's envelope, so wisps stay soft."""
RETENTION, MAX_RETENTION = 0.5, 0.55
"""The previous keyframe's fraction of an edit, untrained and at most. Advection blurs it, so more fills the grooves."""
RETENTION_BIAS = 1.0
LEARNT_CHANNELS, CELL_FEATURE_COUNT, HIDDEN_SIZE = 4, 8, 24
"""The atlas's channels, the first of which is the height; the perceptron's other inputs; and its width."""


class MotifNetwork(nn.Module):
    def __init__(self, atlas: MotifAtlas, device: torch.device, is_trainable: bool = False) -> None:
        """Without `is_trainable`, the network is the fitted profile alone."""
        super().__init__()
        self.motif_centres = atlas.centres
        self.contrast = nn.Buffer(torch.tensor([min(2 * float(atlas.heights.std()), 1)]))
        features = F.pad(torch.tensor(atlas.heights)[..., None], (0, (LEARNT_CHANNELS - 1) * is_trainable))
        self.atlas = nn.Parameter(features)
        self.mean_colour = nn.Buffer(torch.tensor(atlas.mean_colour))
        self.colour_offsets = nn.Buffer(torch.tensor(atlas.colour_offsets).movedim(0, 2))
        sizes = [LEARNT_CHANNELS + CELL_FEATURE_COUNT, HIDDEN_SIZE, HIDDEN_SIZE, 3] if is_trainable else []
        self.weights = nn.ParameterList(torch.zeros(outputs, inputs) for inputs, outputs in pairwise(sizes))
        self.biases = nn.ParameterList(torch.zeros(outputs, 1) for outputs in sizes[1:])
        self.to(device)

    def initialise_weights(self, rng: np.random.Generator) -> None:
        """The last layer stays 0, so training starts from the fitted profile."""
        for weight in list(self.weights)[:-1]:
            weight.copy_(torch.from_numpy(rng.normal(0, (2 / weight.shape[1]) ** 0.5, tuple(weight.shape))))

    def predict_values(
        self,
        cover: DecalCover,
        density: Tensor,
        previous: Edit,
        contrast: float | None = None,
        base: Tensor | None = None,
    ) -> Tensor:
        """Return an edit's values. `previous` is advected onto the frame's cells.

        The relief keeps the mass. It is composed with the (M, 4) edit `base`, if there is one.
        """
        projection, values = cover.project_image(self.atlas.shape, self.motif_centres), previous.values
        features, depths = projection.sample_image(self.atlas).T.contiguous(), projection.depths
        heights, previous_log_gain = features[0], values[:, 3]
        floors = GROOVE_DEPTH * torch.sigmoid(-GROOVE_SLOPE * heights) - HEIGHT_DEPTH * heights - SURFACE_OFFSET
        solid = F.logsigmoid((depths - floors) * (cover.radius / cover.cells.cell_size / EDGE_WIDTH_CELLS))
        shell = torch.sigmoid((SHELL_DEPTH - depths) / SHELL_FALLOFF)
        layers = INTERIOR_LOG_GAIN + shell * (HEIGHT_LOG_GAIN * heights.clamp_max(1) - INTERIOR_LOG_GAIN)
        log_gain = (solid + layers).clamp_min(GROOVE_LOG_GAIN)

        low, high = WISP_ENVELOPE_RANGE
        surface, contrast = cover.surface, 1 if contrast is None else contrast
        amount = ((surface.envelope - low) / (high - low)).clamp(0, 1) * (self.contrast * contrast).clamp_max(1)
        retention, displacement = depths.new_full((1,), RETENTION * previous.previous_weight), 0 * values[:1, :3]
        if len(self.weights):
            inputs = [4 * depths - 1.5, 4 * depths.clamp_max(0.25) ** 0.5 - 1, 2 * surface.occupancy - 1]
            inputs += [4 * surface.envelope - 2, surface.relative_density.log1p() - 1]
            inputs += [solid.exp() - 0.5, shell - 0.5, log_gain / 2 + 1]
            correction, bias, slope = self._apply_perceptron(torch.cat([features, torch.stack(inputs)]))
            log_gain = (log_gain + correction).clamp_max(4)
        gain, mass = log_gain.exp(), density * amount
        gain = 1 + amount * (gain * mass.sum() / mass.dot(gain).clamp_min(1e-30) - 1)
        if base is not None:
            displacement, gain = base[:, :3], gain * base[:, 3].exp()
        if len(self.weights):
            change = (gain.detach().log1p() - F.softplus(previous_log_gain)).abs()
            retention = MAX_RETENTION * previous.previous_weight * (bias + slope * change + RETENTION_BIAS).sigmoid()
        log_gain = gain.lerp(previous_log_gain.exp(), retention).clamp_min(1e-9).log()
        parts = [displacement.lerp(values[:, :3], retention[:, None]), log_gain[:, None]]
        if values.shape[1] > 4:
            colours = self.mean_colour + contrast * projection.sample_image(self.colour_offsets)
            colours, old_colours = F.pad(colours.clamp(0, 1), (0, 1), value=1), values[:, COLOUR_CHANNELS]
            parts.append(colours + retention.detach()[:, None] * (old_colours - old_colours[:, 3:] * colours))
        return torch.cat(parts, 1)

    def _apply_perceptron(self, x: Tensor) -> Tensor:
        """With channels first, each operation is vectorised over cells."""
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = torch.addmm(bias, weight, F.silu(x) if layer else x)
        return x
