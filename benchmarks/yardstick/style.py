"""The unlit renderer and the VGG-16 style distance."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from benchmarks.yardstick.simulation import make_index_grid, sample_field
from vfx_stylize import builtin_styles
from vfx_stylize.sources.style_image import Style
from vfx_stylize.sources.weights import load_weights

EXTINCTION = 6.0  # per unit density, over one domain width
PIXELS_PER_VOXEL = 2
STYLE_WIDTH_VOXELS = 128
CONVOLUTION_LAYERS = (0, 2, 5, 7, 10, 12, 14, 17)  # VGG-16 up to conv4_1
POOL_BEFORE = (5, 10, 17)
FEATURE_LAYERS = (0, 5, 10, 17)  # relu1_1, relu2_1, relu3_1, relu4_1

View = tuple[float, float]  # yaw about +y and pitch about +x, in degrees, away from looking down -z
FRONT: View = (0.0, 0.0)


def rotate_pair(a: Tensor, b: Tensor, degrees: float) -> tuple[Tensor, Tensor]:
    c, s = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return c * a + s * b, c * b - s * a


def render_opacity(density: Tensor, view: View = FRONT) -> Tensor:
    """Orthographic opacity image [1, 1, rows, columns]."""
    if view != FRONT:
        yaw, pitch = view
        centre = (density.new_tensor(density.shape).view(3, 1, 1, 1) - 1) / 2
        x, y, z = make_index_grid(density.shape, density.device) - centre
        y, z = rotate_pair(y, z, pitch)
        x, z = rotate_pair(x, z, yaw)
        density = sample_field(density[None], torch.stack([x, y, z]) + centre)[0]
    opacity = 1 - torch.exp(-EXTINCTION / density.shape[0] * density.sum(2))
    return F.interpolate(opacity.T.flip(0)[None, None], scale_factor=PIXELS_PER_VOXEL, mode="bilinear")


def compute_coverage(source_opacity: Tensor) -> Tensor:
    """The mask of scored pixels: those where the unstylized image shows smoke."""
    return (source_opacity > 0.03).float()


def load_style_image(style: str) -> Image.Image:
    """Return the 8-bit grey image of `style`, which is a built-in style's name or a picture's path."""
    if style in builtin_styles():
        return Image.fromarray(np.round(255 * Style.from_path_or_name(style).grey.clip(0, 1)).astype(np.uint8))
    return Image.open(style).convert("L")


class StyleDistance:
    """Gram distance under a coverage mask, each layer relative to the style's own Gram norm."""

    def __init__(self, style: str, device: torch.device | str = "cpu", width_voxels: int = STYLE_WIDTH_VOXELS) -> None:
        """The weights come from the directory in VFX_STYLIZE_WEIGHTS, or else from the user's cache."""
        weights = load_weights(None)
        self.convolutions = {
            i: [torch.tensor(weights[f"features.{i}.{part}"], device=device) for part in ("weight", "bias")]
            for i in CONVOLUTION_LAYERS
        }
        self.mean = torch.tensor([0.485, 0.456, 0.406], device=device).view(1, 3, 1, 1)
        self.std = torch.tensor([0.229, 0.224, 0.225], device=device).view(1, 3, 1, 1)
        grey = load_style_image(style)
        width = width_voxels * PIXELS_PER_VOXEL
        grey = grey.resize((width, round(width * grey.height / grey.width)), Image.Resampling.LANCZOS)
        target = torch.from_numpy(np.array(grey)).to(device)[None, None] / 255
        self.style_mean = target.mean().item()
        self.targets = self.compute_gram_matrices(target, torch.ones_like(target))

    def compute_gram_matrices(self, image: Tensor, mask: Tensor) -> list[Tensor]:
        x, grams = (image - self.mean) / self.std, []
        for i in CONVOLUTION_LAYERS:
            if i in POOL_BEFORE:
                x, mask = F.max_pool2d(x, 2), F.avg_pool2d(mask, 2)
            x = F.relu(F.conv2d(x, *self.convolutions[i], padding=1))
            if i in FEATURE_LAYERS:
                features = x[0].flatten(1)
                grams.append((features * mask.flatten()) @ features.T / mask.sum())
        return grams

    def __call__(self, image: Tensor, mask: Tensor) -> Tensor:
        pairs = zip(self.compute_gram_matrices(image, mask), self.targets, strict=True)
        return torch.stack([(g - t).square().sum() / t.square().sum() for g, t in pairs]).mean()
