"""TNST's semantic loss (Kim et al. 2019), which maximises one channel of Inception v3 (Szegedy et al. 2016)."""

import copy
import re
from functools import lru_cache
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vfx_stylize.losses.feature_network import select_fastest_dtype
from vfx_stylize.losses.inputs import LossInputs
from vfx_stylize.losses.pattern_presets import parse_pattern
from vfx_stylize.sources.weights import Weights, load_weights

INPUT_SCALE = 0.7
"""Network pixels per image pixel. Motifs are then about 16 to 40 pixels across."""
JITTER_PIXELS = 8
"""The network's largest stride. Each step shifts the image by less than this, to avoid grid artefacts."""
PROBE_SIZE = 64
TARGET_GRADIENT_NORM = 15.0
"""The gradient norm on the probe image, times `PROBE_SIZE`. The Gram loss has about this value."""
REDUCTION_BLOCK = "Mixed_6a"


class PatternLoss:
    """The negated masked mean of the channel, before its ReLU. TNST also suppresses the other channels."""

    def __init__(self, pattern: str, weights_directory: str | None, device: torch.device) -> None:
        """`pattern` is a preset's name, or LAYER:CHANNEL."""
        target = parse_pattern(pattern)
        weights = load_weights(weights_directory, "inception")
        self.network = InceptionChannel(weights, target.layer, target.channel, device)
        self.input_scale = INPUT_SCALE
        self.loss_scale = TARGET_GRADIENT_NORM / self._measure_gradient_norm(device)

    def scale_motifs(self, factor: float) -> Self:
        """Return a copy that shares the network and has motifs `factor` times as many pixels across."""
        scaled = copy.copy(self)
        scaled.input_scale /= factor
        return scaled

    def __call__(self, inputs: LossInputs) -> Tensor:
        planes = torch.cat([inputs.image.pixels.float(), inputs.mask.detach()[..., None]], 2).permute(2, 0, 1)[None]
        height, width = (max(1, round(size * self.input_scale)) for size in inputs.mask.shape)
        row_weights = _build_resize_matrix(planes.shape[2], height, planes.device)
        planes = row_weights.T @ planes @ _build_resize_matrix(planes.shape[3], width, planes.device)
        top, left = np.random.default_rng(inputs.seed).integers(JITTER_PIXELS, size=2).tolist()
        # The padded size does not depend on the shift, since each new size needs new convolution plans.
        right, bottom = JITTER_PIXELS - left + -width % JITTER_PIXELS, JITTER_PIXELS - top + -height % JITTER_PIXELS
        planes = F.pad(planes, (left, right, top, bottom))
        activation = self.network(planes[:, :-1])[0]
        stride = planes.shape[2] // len(activation)
        mask = F.avg_pool2d(planes[:, -1].detach(), stride, padding=stride // 2)[0, :-1, :-1]
        return -self.loss_scale * (mask * activation).sum() / mask.sum().clamp_min(1e-6)

    def _measure_gradient_norm(self, device: torch.device) -> float:
        """Measure the channel's gradient norm on grey noise. It differs by large factors between channels."""
        noise = np.random.default_rng(0).normal(0.5, 0.08, (1, 1, PROBE_SIZE // 2, PROBE_SIZE // 2))
        with torch.enable_grad():
            probe = F.interpolate(torch.tensor(noise, device=device).float(), PROBE_SIZE, mode="bilinear")
            (gradient,) = torch.autograd.grad(self.network(probe.requires_grad_()).mean(), probe)
        return max(float(gradient.norm()) * PROBE_SIZE, 1e-3)


@lru_cache(8)
@torch.inference_mode(False)
def _build_resize_matrix(size: int, new_size: int, device: torch.device) -> Tensor:
    """Return (size, new_size) weights. On CUDA, the adjoint of `F.interpolate` sums in no fixed order."""
    identity = torch.eye(size, device=device)[None, None]
    return F.interpolate(identity, (size, new_size), mode="bilinear", antialias=True)[0, 0]


class InceptionChannel:
    """timm's Inception v3, truncated at the branch of block `layer` that contains `channel`."""

    def __init__(
        self, weights: Weights, layer: str, channel: int, device: torch.device, dtype: torch.dtype | None = None
    ) -> None:
        self.dtype = dtype or select_fastest_dtype(device)
        *layers, last_block = _load_layers(weights, layer).values()
        branches = last_block.branches if layer == REDUCTION_BLOCK else _split_branches(last_block)
        for branch in branches:
            convolutions = [module for module in branch.modules() if isinstance(module, nn.Conv2d)]
            if not convolutions or channel < convolutions[-1].out_channels:
                break
            channel -= convolutions[-1].out_channels
        if convolutions:
            branch[-1] = convolutions[-1]  # Omit the final ReLU.
        self.channel_index = channel
        self.layers: Any = nn.Sequential(*layers, branch).requires_grad_(False)
        self.layers.to(device, self.dtype).to(memory_format=torch.channels_last)

    def __call__(self, images: Tensor) -> Tensor:
        """Return the (B, h, w) channel before its ReLU, at stride 4 or 8, for (B, 1 or 3, H, W) images in 0..1."""
        batch = (2 * images - 1).expand(-1, 3, -1, -1).to(self.dtype).contiguous(memory_format=torch.channels_last)
        features: Tensor = self.layers(batch)
        return features[:, self.channel_index].float()


class _ParallelBranches(nn.Module):
    def __init__(self, branches: list[nn.Sequential]) -> None:
        super().__init__()
        self.branches = nn.ModuleList(branches)

    def forward(self, batch: Tensor) -> Tensor:
        return torch.cat([branch(batch) for branch in self.branches], 1)


def _load_layers(weights: Weights, last_layer: str) -> dict[str, Any]:
    """Return timm's layers up to `last_layer`, by name, with batch normalisation folded into the convolutions.

    Every layer is padded, so that an image of any size works and the features are aligned with it.
    """
    from timm.models.inception_v3 import InceptionV3

    with torch.device("meta"):  # Random initialisation would take time and advance the global RNG.
        model: Any = InceptionV3().eval()
    model.Conv2d_1a_3x3.conv.stride = (1, 1)  # As in TNST. The published network has stride 2.
    model.Pool1.padding = model.Pool2.padding = 1
    layer_names = model.layer_names[: model.layer_names.index(last_layer) + 1]
    for name, unit in list(model.named_modules()):
        if hasattr(unit, "bn") and name.split(".")[0] in layer_names:
            keys = unit.state_dict().keys() - {"bn.num_batches_tracked"}
            unit.load_state_dict({key: torch.from_numpy(weights[f"{name}.{key}"]) for key in keys}, assign=True)
            convolution = nn.utils.fusion.fuse_conv_bn_eval(unit.conv, unit.bn)
            convolution.padding = (convolution.kernel_size[0] // 2, convolution.kernel_size[1] // 2)
            model.set_submodule(name, nn.Sequential(convolution, nn.ReLU(inplace=True)))
    layers = {name: model.get_submodule(name) for name in layer_names}
    if REDUCTION_BLOCK in layers:  # Its forward method calls a max pooling with no padding option.
        layers[REDUCTION_BLOCK] = _ParallelBranches(_split_branches(layers[REDUCTION_BLOCK]))
    return layers


def _split_branches(block: nn.Module) -> list[nn.Sequential]:
    """Return the branches of a timm block in channel order. Their layers are named BRANCH or BRANCH_NUMBER."""
    branches: dict[str, nn.Sequential] = {}
    for name, unit in block.named_children():
        branches.setdefault(re.sub(r"_\d$", "", name), nn.Sequential()).append(unit)
    if "branch_pool" in branches:
        branches["branch_pool"].insert(0, nn.AvgPool2d(3, 1, 1))
        return list(branches.values())
    return [*branches.values(), nn.Sequential(nn.MaxPool2d(3, 2, 1))]
