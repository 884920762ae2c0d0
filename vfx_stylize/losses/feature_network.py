"""VGG-16's features at relu1_1, relu2_1, relu3_1 and relu4_1, differentiable with respect to the image only.

A low-rank layer keeps a subset of VGG's channels and estimates the others from them (He et al. 2017). Its 3x3
convolution is factorised into a 3x1 with fewer outputs, then a 1x3 (Jaderberg et al. 2014). `tools/fit_thin.py` fits
the factors, which contain no pretrained weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from vfx_stylize.caches.tensor_file import read_arrays
from vfx_stylize.kernels.threads import map_with_intraop_threads
from vfx_stylize.sources.weights import VGG_LAYER_CHANNELS, Weights

LOW_RANK_FACTORS_PATH = Path(__file__).with_name("thin.safetensors")
FEATURE_LAYERS = (0, 5, 10, 17)
POOLED_LAYERS = (2, 7, 14)
MAX_FEATURE_STRIDE = 8
"""The stride of the deepest feature layer, in pixels."""
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

type _PoolingState = dict[int, tuple[Tensor, torch.Size]]
"""By layer depth, the argmax indices of a max pooling and the size of its input."""


def select_fastest_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if the hardware supports it natively. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
    return torch.bfloat16 if is_native else torch.float32


@dataclass(frozen=True)
class LowRankFactors:
    """The factors of one layer. The field names are the keys in the stored file."""

    into: Tensor
    """(3 * K, rank) projection from the K kept channels, by kernel column, to the intermediate channels."""
    out: Tensor
    """(rank, 3 * K) projection from the intermediate channels back to the kept channels."""
    kept: Tensor | None = None
    """(K,) channel indices, or None if all C channels are kept."""
    estimate: Tensor | None = None
    """(K, C) matrix that reconstructs all channels from the kept channels."""

    def factorise_weights(
        self, weight: Tensor, bias: Tensor, input_reconstruction: Tensor | None
    ) -> tuple[list[Tensor], Tensor]:
        """Return both kernels and the second's bias. `input_reconstruction` is the previous layer's `estimate`."""
        rank = len(self.out)
        vertical = flatten_kernel(weight, self.kept, input_reconstruction) @ self.into.float()
        horizontal = self.out.float().reshape(rank, -1, 1, 3).transpose(0, 1)
        return [vertical.T.reshape(rank, -1, 3, 1), horizontal], bias if self.kept is None else bias[self.kept]


def read_low_rank_factors() -> dict[int, LowRankFactors]:
    arrays, _ = read_arrays(LOW_RANK_FACTORS_PATH)
    tensors: dict[int, dict[str, Tensor]] = {layer_index: {} for layer_index in VGG_LAYER_CHANNELS}
    for key, array in arrays.items():
        layer_name, field_name = key.split(".")
        tensors[int(layer_name)][field_name] = torch.tensor(array)
    return {layer_index: LowRankFactors(**fields) for layer_index, fields in tensors.items()}


def flatten_kernel(weight: Tensor, kept_channels: Tensor | None, input_reconstruction: Tensor | None) -> Tensor:
    """Return an (outputs, inputs, 3, 3) weight as a (kept inputs * kernel rows, kept outputs * columns) matrix."""
    if kept_channels is not None:
        weight = weight[kept_channels]
    if input_reconstruction is not None:
        weight = torch.einsum("oirc,ki->okrc", weight, input_reconstruction)
    return weight.permute(1, 2, 0, 3).reshape(3 * weight.shape[1], -1)


class _Convolution:
    def __init__(self, weight: Tensor, bias: Tensor | None, device: torch.device, dtype: torch.dtype) -> None:
        weight = weight.to(device, dtype)
        self.weight: Tensor = weight.contiguous(memory_format=torch.channels_last)
        self.adjoint_weight: Tensor = weight.flip(2, 3).transpose(0, 1).contiguous(memory_format=torch.channels_last)
        self.bias: Tensor | None = None if bias is None else bias.to(device, dtype)
        self.padding: tuple[int, int] = weight.shape[2] // 2, weight.shape[3] // 2


@dataclass(frozen=True)
class _Layer:
    convolutions: list[_Convolution]
    is_feature_layer: bool
    is_pooled: bool


class FeatureNetwork:
    def __init__(
        self, weights: Weights, device: torch.device, dtype: torch.dtype | None = None, *, low_rank: bool = False
    ) -> None:
        """With `low_rank`, the network approximates VGG on greyscale images, with a sixth of the arithmetic."""
        self.device, self.is_low_rank = device, low_rank
        self.dtype: torch.dtype = dtype or select_fastest_dtype(device)
        self._full_network: FeatureNetwork | None = FeatureNetwork(weights, device, dtype) if low_rank else None
        self.mean: Tensor = torch.tensor(IMAGENET_MEAN, device=device)
        self.std: Tensor = torch.tensor(IMAGENET_STD, device=device)
        self.layers: list[_Layer] = []
        self.reconstruction_matrices: list[Tensor | None] = []
        """For each feature layer that keeps K of VGG's C channels, the (K, C) matrix that estimates them all."""
        layer_factors: dict[int, LowRankFactors] = read_low_rank_factors() if low_rank else {}
        reconstruction: Tensor | None = None
        for layer_index in VGG_LAYER_CHANNELS:
            kernels: list[Tensor] = [torch.from_numpy(weights[f"features.{layer_index}.weight"])]
            bias: Tensor = torch.from_numpy(weights[f"features.{layer_index}.bias"])
            if factors := layer_factors.get(layer_index):
                kernels, bias = factors.factorise_weights(kernels[0], bias, reconstruction)
                reconstruction = factors.estimate
            convolutions = [_Convolution(kernel, None, device, self.dtype) for kernel in kernels[:-1]]
            convolutions.append(_Convolution(kernels[-1], bias, device, self.dtype))
            self.layers.append(_Layer(convolutions, layer_index in FEATURE_LAYERS, layer_index in POOLED_LAYERS))
            if layer_index in FEATURE_LAYERS:
                self.reconstruction_matrices.append(None if reconstruction is None else reconstruction.to(device))
        self.offset, self.scale = -self.mean / self.std, 1 / self.std
        # The first adjoint then gives the gradient of the image itself, and not of the standardised one.
        self.layers[0].convolutions[0].adjoint_weight *= self.scale[:, None, None, None]

    @property
    def full_network(self) -> FeatureNetwork:
        return self._full_network or self

    def __call__(self, image: Tensor) -> tuple[Tensor, ...]:
        """Return each feature layer's (H / stride, W / stride, C) features of an (H, W, 1 or 3) image in 0..1."""
        return self.extract_features([image])[0]

    def extract_features(self, images: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
        """Return the features of each of `images`, which are processed in parallel."""
        features: tuple[Tensor, ...] = _ExtractFeatures.apply(self, *images)
        layer_count = len(FEATURE_LAYERS)
        return [features[start : start + layer_count] for start in range(0, len(features), layer_count)]


class _ExtractFeatures(torch.autograd.Function):
    """Unlike autograd, stays channels-last throughout. Pools before each ReLU, to save a quarter of the activations."""

    @staticmethod
    def forward(ctx: Any, network: FeatureNetwork, *images: Tensor) -> tuple[Tensor, ...]:
        layers = network.layers

        def run_image(image: Tensor) -> tuple[list[Tensor], _PoolingState]:
            standardised = image.new_empty(*image.shape[:2], len(network.scale), dtype=network.dtype)
            return _run_forward_pass(torch.addcmul(network.offset, image, network.scale, out=standardised), layers)

        results: list[tuple[list[Tensor], _PoolingState]]
        results = map_with_intraop_threads(run_image, images, images[0].device)
        saved_activations: list[Tensor] = []
        features: list[Tensor] = []
        ctx.layers, ctx.pooling_states = layers, []
        for activations, pooling_state in results:
            saved_activations += activations
            features += [activations[depth] for depth, layer in enumerate(layers) if layer.is_feature_layer]
            ctx.pooling_states.append(pooling_state)
        ctx.save_for_backward(*saved_activations)
        return tuple(features)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved_activations, layer_count = ctx.saved_tensors, len(ctx.layers)

        def compute_gradient(image_index: int) -> Tensor:
            feature_gradients = list(upstream[image_index * len(FEATURE_LAYERS) :][: len(FEATURE_LAYERS)])
            activations = saved_activations[image_index * layer_count :][:layer_count]
            return _run_backward_pass(feature_gradients, activations, ctx.pooling_states[image_index], ctx.layers)

        image_indices = range(len(ctx.pooling_states))
        gradients: list[Tensor] = map_with_intraop_threads(compute_gradient, image_indices, upstream[0].device)
        return None, *gradients


def _run_forward_pass(image: Tensor, layers: list[_Layer]) -> tuple[list[Tensor], _PoolingState]:
    batch = _to_nchw(image)
    activations: list[Tensor] = []
    pooling_state: _PoolingState = {}
    for depth, layer in enumerate(layers):
        for convolution in layer.convolutions:
            batch = _convolve(batch, convolution.weight, convolution.bias, convolution.padding)
        if layer.is_pooled:
            input_size = batch.shape[2:]
            batch, indices = F.max_pool2d(batch, 2, return_indices=True)
            pooling_state[depth] = (indices, input_size)
        activations.append(_to_hwc(batch.relu_()))
    return activations, pooling_state


def _run_backward_pass(
    feature_gradients: list[Tensor], activations: Sequence[Tensor], pooling_state: _PoolingState, layers: list[_Layer]
) -> Tensor:
    gradient = torch.ops.aten.threshold_backward(feature_gradients.pop(), activations[-1], 0)
    for depth in reversed(range(len(layers))):
        layer = layers[depth]
        if layer is not layers[-1]:
            if layer.is_feature_layer:
                gradient += feature_gradients.pop()
            torch.ops.aten.threshold_backward(gradient, activations[depth], 0, grad_input=gradient)
        batch = _to_nchw(gradient)
        if layer.is_pooled:
            indices, input_size = pooling_state[depth]
            batch = torch.ops.aten.max_unpool2d(batch, indices, input_size)  # F.max_unpool2d imports SymPy.
        for convolution in reversed(layer.convolutions):
            batch = _convolve(batch, convolution.adjoint_weight, None, convolution.padding)
        gradient = _to_hwc(batch)
    return cast(Tensor, gradient)


def _convolve(batch: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int]) -> Tensor:
    """On CPU, `F.conv2d` gives a small float32 image to BLAS, whose sums depend on the thread count."""
    if batch.is_cpu and batch.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return torch.mkldnn_convolution(batch, weight, bias, padding, (1, 1), (1, 1), 1)
    return F.conv2d(batch, weight, bias, padding=padding)


def _to_nchw(pixels: Tensor) -> Tensor:
    return pixels.contiguous()[None].permute(0, 3, 1, 2)


def _to_hwc(batch: Tensor) -> Tensor:
    return batch[0].permute(1, 2, 0)
