"""Smoke under one sun, path-traced by Mitsuba 3."""

import numpy as np
import torch
from torch import Tensor

from benchmarks.yardstick.style import PIXELS_PER_VOXEL

EXTINCTION = 40.0
ALBEDO = 0.7
SUN_DIRECTION = (-1.0, -0.8, -0.6)  # the direction in which light travels
SUN_IRRADIANCE = 16.0


def render_lit(density: Tensor, sample_count: int = 512) -> Tensor:
    """The same framing as `render_opacity`, with a display gamma of 2.2."""
    import mitsuba as mi

    mi.set_variant("scalar_rgb")
    size = [n / density.shape[0] for n in density.shape]
    centre = [side / 2 for side in size]
    transform = mi.ScalarTransform4f
    voxels = mi.VolumeGrid(density.permute(2, 1, 0).contiguous().numpy()[..., None])
    medium = {
        "type": "heterogeneous",
        "albedo": ALBEDO,
        "scale": EXTINCTION,
        "sigma_t": {"type": "gridvolume", "grid": voxels, "to_world": transform().scale(size)},
    }
    columns, rows = (PIXELS_PER_VOXEL * n for n in density.shape[:2])
    camera = {
        "type": "orthographic",
        "to_world": transform().look_at([*centre[:2], 5], centre, [0, 1, 0]).scale([0.5, 0.5, 1]),
        "film": {"type": "hdrfilm", "width": columns, "height": rows, "rfilter": {"type": "box"}},
    }
    box = transform().translate(centre).scale(centre)
    scene = {
        "type": "scene",
        "integrator": {"type": "volpath", "max_depth": 6},
        "sun": {"type": "directional", "direction": list(SUN_DIRECTION), "irradiance": SUN_IRRADIANCE},
        "camera": camera,
        "box": {"type": "cube", "bsdf": {"type": "null"}, "to_world": box, "interior": medium},
    }
    radiance = np.array(mi.render(mi.load_dict(scene), spp=sample_count))[..., 0]
    return torch.from_numpy(radiance.clip(0, 1) ** (1 / 2.2))[None, None]
