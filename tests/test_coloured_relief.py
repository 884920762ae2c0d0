"""Colour together with shape: the smoke gets the same relief as without colour, and the style's colours."""

import numpy as np
import pytest
import torch
from PIL import Image

import vfx_stylize
from march_twins import make_ball
from vfx_stylize.render.renderer import GAMMA

LIGHT_COLOUR, DARK_COLOUR = (250, 200, 30), (20, 40, 160)


@pytest.fixture(scope="module")
def style(tmp_path_factory):
    """Yellow rings on blue."""
    radii = np.hypot(*(np.indices((240, 240)) % 60 - 29.5))
    pixels = np.where((radii % 20 < 10)[..., None], LIGHT_COLOUR, DARK_COLOUR).astype(np.uint8)
    Image.fromarray(pixels).save(path := tmp_path_factory.mktemp("style") / "rings.png")
    return str(path)


@pytest.mark.parametrize(("radius", "steps"), [(20, 2), (10, 4)], ids=["decals", "optimiser"])
def test_colour_leaves_the_relief_unchanged(style, radius, steps):
    source = make_ball((2 * radius + 8,) * 3, radius)
    settings = {"style": style, "style_size": 64, "steps": steps}
    grey = vfx_stylize.stylize(source, **settings)
    result = vfx_stylize.stylize({"density": source}, attributes="position,density,colour", **settings)
    assert (result["density"] - grey).abs().sum() < 0.05 * (grey - source).abs().sum()
    colours = result["Cd"][source > 0.5] ** (1 / GAMMA)
    assert colours.mean(0).tolist() == pytest.approx(np.asarray(Image.open(style)).mean((0, 1)) / 255, abs=0.15)
    assert colours.std(0).min() > 0.05
    if radius == 20:
        is_surface = (source > 0.5) & (make_ball(source.shape, radius - 3) < 0.5)
        density, red = result["density"][is_surface], result["Cd"][is_surface][:, 0]
        assert torch.corrcoef(torch.stack([density, red]))[0, 1] > 0.5, "the light colour lies on the ridges"
