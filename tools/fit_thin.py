"""Fit the factors of the low-rank feature network, on built-in and generated styles.

python tools/fit_thin.py vfx_stylize/losses/thin.safetensors

Smooth random images are optimised toward each style. Each layer keeps the directions that maximise the product of
its input activations and the Gram loss's gradient at its output.
"""

from itertools import zip_longest
from pathlib import Path

import click
import numpy as np
import torch
import torch.nn.functional as F
from generated_styles import generate_style
from torch import Tensor

from vfx_stylize.caches.tensor_file import write_arrays
from vfx_stylize.losses.feature_network import FEATURE_LAYERS, POOLED_LAYERS, FeatureNetwork, flatten_kernel
from vfx_stylize.losses.gram import GramLoss
from vfx_stylize.losses.inputs import FeatureImage, LossInputs
from vfx_stylize.sources.builtin_styles import BUILTIN_STYLES
from vfx_stylize.sources.style_image import Style
from vfx_stylize.sources.weights import VGG_LAYER_CHANNELS, Weights, load_weights

RANKS = {0: 8, 2: 16, 5: 32, 7: 48, 10: 64, 12: 64, 14: 64, 17: 128}
KEPT_CHANNEL_COUNTS = {0: 32, 2: 32}
GENERATED_STYLE_COUNT, STEP_COUNT, IMAGE_SIZE = 60, 16, 64
SAMPLED_STEPS = (3, 15)
RIDGE = 1e-3

type Moments = dict[int, list[Tensor]]
"""By layer, the second moments of its inputs in 3x1 windows and of its output gradients in 1x3 windows."""


def upsample_image(pixels: Tensor) -> Tensor:
    return F.interpolate(pixels[None, None], scale_factor=2, mode="bilinear")[0, 0]


def compute_second_moment(batch: Tensor, window: tuple[int, int]) -> Tensor:
    samples = F.unfold(batch.detach(), window)[0]
    moment = samples @ samples.T
    return moment / moment.trace()


def accumulate_moments(moments: Moments, weights: Weights, term: GramLoss, inputs: LossInputs) -> None:
    """Add the moments of one pass of VGG under autograd, which exposes every layer's gradient."""
    network = inputs.image.network
    x = ((inputs.image.pixels.detach() - network.mean) / network.std).movedim(2, 0)[None].requires_grad_()
    mask, layer_inputs, layer_outputs, losses = inputs.mask[None], [], [], []
    for layer in VGG_LAYER_CHANNELS:
        layer_inputs.append(x)
        weight, bias = (torch.from_numpy(weights[f"features.{layer}.{name}"]) for name in ("weight", "bias"))
        layer_outputs.append(x := F.conv2d(x, weight, bias, padding=1))
        x = x.relu()
        if layer in FEATURE_LAYERS:
            features, feature_index = x[0].flatten(1), FEATURE_LAYERS.index(layer)
            gram = features * mask.flatten() @ features.T / mask.sum()
            losses.append((gram - term.targets[feature_index]).square().sum() / term.squared_norms[feature_index])
        if layer in POOLED_LAYERS:
            x, mask = F.max_pool2d(x, 2), F.avg_pool2d(mask, 2)
    gradients = torch.autograd.grad(sum(losses), layer_outputs)
    for layer, layer_input, gradient in zip(VGG_LAYER_CHANNELS, layer_inputs, gradients, strict=True):
        # The flip is because a kernel's left column contributes to the output on its right.
        increments = compute_second_moment(layer_input, (3, 1)), compute_second_moment(gradient.flip(3), (1, 3))
        moments[layer] = [old + new for old, new in zip(moments.get(layer, (0, 0)), increments, strict=True)]


def collect_moments(weights: Weights) -> Moments:
    network, rng, moments = FeatureNetwork(weights, torch.device("cpu")), np.random.default_rng(0), {}
    styles = [Style.from_path_or_name(name) for name in BUILTIN_STYLES]
    styles += [generate_style(rng) for _ in range(GENERATED_STYLE_COUNT)]
    for style in styles:
        width = int(rng.choice([128, 256, 256, 384]))
        pixels, alpha = map(torch.tensor, style.resize_to_width(width, style.compute_safe_contrast(width)))
        term = GramLoss(FeatureImage(pixels, network), alpha)
        noise = torch.tensor(rng.normal(0.6, 0.7, (1, 1, 5, 5)), dtype=torch.float32)
        source = -torch.expm1(-F.interpolate(noise, IMAGE_SIZE, mode="bicubic")[0, 0].clamp_min(0))
        mask, x = (upsample_image(source) > 0.03).float(), source.clone().requires_grad_()
        optimiser = torch.optim.Adam([x], 0.05, betas=(0.7, 0.95))
        for step in range(STEP_COUNT):
            image = FeatureImage(upsample_image(x.clamp(0, 1) * (source > 0))[..., None], network)
            inputs = LossInputs(image, mask, image)
            if step in SAMPLED_STEPS:
                accumulate_moments(moments, weights, term, inputs)
            optimiser.zero_grad()
            term(inputs).backward()
            optimiser.step()
    return moments


def select_channels(moment: Tensor, error_metric: Tensor, count: int) -> Tensor:
    """Greedily select the `count` channels of second `moment` that best predict the rest under `error_metric`."""
    selected, residual, epsilon = [], moment.clone(), 1e-5 * moment.diagonal().mean()
    for _ in range(count):
        gains = (residual * (error_metric @ residual)).sum(0) / (residual.diagonal() + epsilon)
        gains[selected] = -1
        selected.append(best := int(gains.argmax()))
        residual -= torch.outer(residual[best], residual[best]) / (residual[best, best] + epsilon)
    return torch.tensor(sorted(selected))


def compute_cholesky_factor(moment: Tensor, channels: Tensor | None) -> Tensor:
    """Factorise a second `moment` of three-pixel windows, restricted to `channels` if they are given."""
    rows = slice(None) if channels is None else (3 * channels[:, None] + torch.arange(3)).flatten()
    moment = moment[rows][:, rows].double()
    return torch.linalg.cholesky(moment + RIDGE * moment.diagonal().mean() * torch.eye(len(moment)))


def fit_factors(weights: Weights, moments: Moments) -> dict[str, Tensor]:
    """Return the fields of each layer's `LowRankFactors`, by LAYER.FIELD."""
    factors, kept, estimate = {}, None, None
    for layer, next_layer in zip_longest(VGG_LAYER_CHANNELS, list(VGG_LAYER_CHANNELS)[1:]):
        input_factor, input_reconstruction = compute_cholesky_factor(moments[layer][0], kept), estimate
        kept, estimate = None, None
        if layer in KEPT_CHANNEL_COUNTS:
            moment = moments[next_layer][0][1::3, 1::3]
            next_weight = torch.from_numpy(weights[f"features.{next_layer}.weight"]).transpose(0, 1).flatten(1)
            metrics = [next_weight @ next_weight.T, *[moment] * (layer in FEATURE_LAYERS)]
            error_metric = sum(metric / (metric * moment).sum() for metric in metrics)
            kept = select_channels(moment, error_metric, KEPT_CHANNEL_COUNTS[layer])
            estimate = torch.linalg.solve(moment[kept][:, kept].double(), moment[kept].double()).float()
            factors |= {f"{layer}.kept": kept, f"{layer}.estimate": estimate}
        weight = torch.from_numpy(weights[f"features.{layer}.weight"])
        matrix = flatten_kernel(weight, kept, input_reconstruction).double()
        gradient_factor = compute_cholesky_factor(moments[layer][1], kept)
        basis = torch.linalg.svd(input_factor.T @ matrix @ gradient_factor, full_matrices=False).Vh[: RANKS[layer]]
        into, out = gradient_factor @ basis.T, basis @ gradient_factor.inverse()
        norms = into.norm(dim=0)
        factors |= {f"{layer}.into": (into / norms).half(), f"{layer}.out": (out * norms[:, None]).half()}
    return factors


@click.command(help=__doc__)
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
def main(output: Path) -> None:
    weights = load_weights(None)
    factors = fit_factors(weights, collect_moments(weights))
    write_arrays(output, {key: tensor.numpy() for key, tensor in factors.items()}, {})


if __name__ == "__main__":
    main()
