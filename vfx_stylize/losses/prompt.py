"""The directional CLIP loss (Gal et al. 2021) on augmented patches (Kwon and Ye 2022).

The model is open_clip's ViT-B/32 (Radford et al. 2021). open_clip is slow to import, so functions import it on use.
"""

import copy
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from vfx_stylize.errors import SettingsError
from vfx_stylize.kernels.project import Projection, project_values
from vfx_stylize.losses.feature_network import select_fastest_dtype
from vfx_stylize.losses.inputs import LossInputs
from vfx_stylize.sources.weights import Weights, load_weights

ARCHITECTURE = "ViT-B-32-quickgelu"
PIXELS_PER_TOKEN = 32
CONTEXT_LENGTH = 77
NEUTRAL_PROMPT = "smoke"
PROMPT_TEMPLATES = ("a photo of {}", "a black and white photo of {}", "{}")
PATCH_SIZE = 160.0
"""In image pixels. Motifs are about a third of this size."""
TOKEN_GRID_SIZE = 5
"""Tokens along a patch's side. At CLIP's pretrained 7, a patch costs twice as much and the result is no better."""
PATCH_AREA_RATIO = 2.5
"""The total area of the patches divided by the mask's area."""
MIN_PATCH_COUNT, MAX_PATCH_COUNT = 3, 32
PATCH_SET_COUNT = 512
"""Views before the patches of a solve repeat."""
MASK_LEVEL_COUNT = 1024
MAX_LOG_STRETCH = 0.25
"""The largest logarithm of a patch's scale factor along each axis."""
MAX_ROTATION_RADIANS = 0.3
COSINE_EPSILON = 0.3
"""Embedding differences with a smaller norm are down-weighted, since an unedited image has no direction."""
LOSS_SCALE = 0.25
"""Makes the gradient norm about equal to the Gram loss's."""


class PromptLoss:
    """Aligns each patch's embedding difference from the reference with the prompt's from `NEUTRAL_PROMPT`."""

    def __init__(self, text: str, weights_directory: str | None, device: torch.device) -> None:
        if not text.strip():
            raise SettingsError("prompt", "the text is empty", "Describe a look in a few words, such as roses")
        weights = load_weights(weights_directory, "clip")
        texts = [template.format(subject) for subject in (text, NEUTRAL_PROMPT) for template in PROMPT_TEMPLATES]
        token_ids = tokenise_texts(texts)
        if (excess_count := max(map(len, token_ids)) - CONTEXT_LENGTH) > 0:
            cause = f"the text is {excess_count} tokens longer than CLIP's context length of {CONTEXT_LENGTH}"
            raise SettingsError("prompt", cause, "Keep it under 50 words")
        if token_ids[: len(PROMPT_TEMPLATES)] == token_ids[len(PROMPT_TEMPLATES) :]:
            cause = f"{NEUTRAL_PROMPT!r} is the neutral prompt, which the loss moves away from"
            raise SettingsError("prompt", cause, "Describe another look")
        target, neutral = embed_texts(weights, token_ids).unflatten(0, (2, -1)).mean(1)
        self.direction: Tensor = F.normalize(target - neutral, dim=0).to(device)
        self.encoder, self.patch_size = ImageEncoder(weights, TOKEN_GRID_SIZE, device), PATCH_SIZE

    def scale_motifs(self, factor: float) -> Self:
        """Return a copy that shares the network and has motifs `factor` times as many pixels across."""
        scaled = copy.copy(self)
        scaled.patch_size *= factor
        return scaled

    def __call__(self, inputs: LossInputs) -> Tensor:
        if self not in inputs.term_state:
            inputs.term_state[self] = inputs.seed, draw_patches(inputs.mask, self.patch_size, inputs.seed)
        first_seed, patches = inputs.term_state[self]
        grids = build_patch_grids(
            patches[(inputs.seed - first_seed) % len(patches)], inputs.mask, self.encoder.input_size
        )
        with torch.no_grad():
            reference_embeddings = self.encoder(_extract_patches(inputs.reference.pixels, grids))
        # A patch extends far outside the mask. The encoder sees those pixels, but the gradient is masked.
        pixels, mask = inputs.image.pixels.float(), inputs.mask.detach()
        pixels = torch.lerp(pixels.detach(), pixels, mask[..., None] / mask.max().clamp_min(1e-6))
        differences = self.encoder(_extract_patches(pixels, grids)) - reference_embeddings
        cosines = differences @ self.direction / (differences.square().sum(1) + COSINE_EPSILON**2).sqrt()
        return LOSS_SCALE * (1 - cosines).mean() * mask.any()


def draw_patches(mask: Tensor, patch_size: float, seed: int) -> Tensor:
    """Return (PATCH_SET_COUNT, N, 2, 3): each patch's linear map to the image's -1..1, then its centre's quantiles.

    N depends on the area of `mask`, which is read on the host. A solve draws all its patches before its first step.
    """
    rng, (height, width) = np.random.default_rng(seed), mask.shape
    count = int(np.clip(round(PATCH_AREA_RATIO * float(mask.sum()) / patch_size**2), MIN_PATCH_COUNT, MAX_PATCH_COUNT))
    shape = PATCH_SET_COUNT, count
    # Latin hypercube sampling: one patch in each stratum of the rows, and in each shuffled stratum of its row.
    rows, columns = (np.arange(count) + 1 - rng.random((2, *shape))) / count
    quantiles = np.stack([rng.permuted(columns, axis=1), rows], 2)
    angles = rng.uniform(-MAX_ROTATION_RADIANS, MAX_ROTATION_RADIANS, shape)
    rotations = np.array([[np.cos(angles), -np.sin(angles)], [np.sin(angles), np.cos(angles)]]).transpose(2, 3, 0, 1)
    scales = patch_size * np.exp(rng.uniform(-MAX_LOG_STRETCH, MAX_LOG_STRETCH, (*shape, 1, 2)))
    scales[..., 0, 0] *= rng.choice([-1, 1], shape)
    return mask.new_tensor(np.concatenate([rotations * scales / [[width], [height]], quantiles[..., None]], 3))


def build_patch_grids(patches: Tensor, mask: Tensor, resolution: int) -> Tensor:
    """Return (N, resolution, resolution, 2) sample coordinates in -1..1 for one set of `draw_patches`, on `mask`."""
    weights = (mask.detach() * MASK_LEVEL_COUNT).long()  # On CUDA, only an integer prefix sum is repeatable.
    row_cdf = weights.sum(1).cumsum(0)
    rows = (row_cdf < patches[:, 1, 2:] * row_cdf[-1]).sum(1).clamp_max(len(mask) - 1)
    column_cdfs = weights.index_select(0, rows).cumsum(1)
    columns = (column_cdfs < patches[:, 0, 2:] * column_cdfs[:, -1:]).sum(1)
    centres = torch.stack([(2 * columns + 1) / mask.shape[1], (2 * rows + 1) / len(mask)], 1) - 1
    transforms = torch.cat([patches[..., :2], centres[..., None]], 2)
    return F.affine_grid(transforms, [len(patches), 1, resolution, resolution], False)


def _extract_patches(pixels: Tensor, grids: Tensor) -> Tensor:
    """Return (N, C, resolution, resolution) patches, which are zero outside the image."""
    stacked: Tensor = _SampleImageFunction.apply(pixels.float().permute(2, 0, 1), grids.flatten(0, 2))
    return stacked.reshape(-1, *grids.shape[:3]).transpose(0, 1)


class _SampleImageFunction(torch.autograd.Function):
    """Samples (C, H, W) planes at (P, 2) points. On CUDA, the adjoint of `F.grid_sample` sums in no fixed order."""

    @staticmethod
    def forward(ctx: Any, planes: Tensor, points: Tensor) -> Tensor:
        ctx.save_for_backward(points)
        ctx.size = planes.shape[1:]
        return F.grid_sample(planes[None], points[None, None], align_corners=False)[0, :, 0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (points,), (height, width) = ctx.saved_tensors, ctx.size
        x, y = points.unbind(1)
        positions = torch.stack([x * (width / 2), y * (height / 2), torch.zeros_like(x)], 1)
        matrix = np.array([[1, 0, 0, (width - 1) / 2], [0, 1, 0, (height - 1) / 2], [0, 0, 0, 1]])
        projection = Projection(matrix, height, width)
        return torch.stack([project_values(channel, positions, projection) for channel in gradient]), None


def tokenise_texts(texts: list[str]) -> list[list[int]]:
    """Return each text's token IDs, with the start and end tokens, neither padded nor truncated."""
    from open_clip import SimpleTokenizer

    tokeniser = SimpleTokenizer()
    return [tokeniser.encode(text, add_special_tokens=True) for text in texts]


def embed_texts(weights: Weights, token_ids: list[list[int]]) -> Tensor:
    """Return (B, 512) unit vectors on the CPU."""
    # Attention is causal, so a context that ends with the longest text gives the same result in less time.
    length = max(map(len, token_ids))
    model = _build_empty_model(context_length=length)
    del model.visual, model.logit_scale
    state = {name: torch.from_numpy(weights[name]).float() for name in model.state_dict()}
    state["positional_embedding"] = state["positional_embedding"][:length]
    model.load_state_dict(state, assign=True)
    model.attn_mask = torch.full((length, length), -torch.inf).triu(1)  # This buffer is not in the state dict.
    padded = torch.tensor([ids + [0] * (length - len(ids)) for ids in token_ids])
    embeddings: Tensor = model.requires_grad_(False).encode_text(padded, normalize=True)
    return embeddings


class ImageEncoder:
    """CLIP's image tower, for square images of `grid_size` tokens a side. A smaller grid costs less."""

    def __init__(
        self, weights: Weights, grid_size: int, device: torch.device, dtype: torch.dtype | None = None
    ) -> None:
        from open_clip import OPENAI_DATASET_MEAN, OPENAI_DATASET_STD
        from open_clip.model import resize_pos_embed

        self.input_size, self.dtype = grid_size * PIXELS_PER_TOKEN, dtype or select_fastest_dtype(device)
        self.mean = torch.tensor(OPENAI_DATASET_MEAN, device=device)[:, None, None]
        self.std = torch.tensor(OPENAI_DATASET_STD, device=device)[:, None, None]
        model = _build_empty_model(image_size=self.input_size)
        state: dict[str, Tensor] = {}
        for name in model.visual.state_dict(prefix="visual."):
            state[name] = torch.from_numpy(weights[name]).to(device, self.dtype)
        resize_pos_embed(state, model, antialias=False)
        model.visual.load_state_dict({name.removeprefix("visual."): state[name] for name in state}, assign=True)
        self.transformer = model.visual.requires_grad_(False)

    def __call__(self, images: Tensor) -> Tensor:
        """Return (B, 512) unit vectors for (B, 1 or 3, input_size, input_size) images in 0..1."""
        normalised = (images - self.mean) / self.std
        with sdpa_kernel(SDPBackend.MATH):  # The adjoints of CUDA's fused attention kernels sum in no fixed order.
            return F.normalize(self.transformer(normalised.to(self.dtype)).float(), dim=1)


def _build_empty_model(image_size: int = 224, context_length: int = CONTEXT_LENGTH) -> Any:
    """Build CLIP on the meta device, which allocates no parameters and does not advance the global RNG."""
    from open_clip import CLIP, get_model_config

    config = get_model_config(ARCHITECTURE)
    config["vision_cfg"]["image_size"] = image_size
    config["text_cfg"]["context_length"] = context_length
    with torch.device("meta"):
        return CLIP(**config).eval()
