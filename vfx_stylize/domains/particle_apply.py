"""Applying an edit to a frame's point attributes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from vfx_stylize.fields.points import POSITION
from vfx_stylize.methods.edit import COLOUR_CHANNELS, decode_colour
from vfx_stylize.sources.particle_source import ParticleFrame
from vfx_stylize.sources.source import FrameChanges


def apply_particle_edit(frame: ParticleFrame, values: Tensor, velocity_change: NDArray[Any] | None) -> FrameChanges:
    """`values` are the edit's, with the controls applied. `velocity_change` is (N, 3), in the cache's own units."""
    fields, offsets = frame.source.fields, values[:, :3].cpu().numpy()
    attributes: dict[str, NDArray[Any]] = {}
    if "position" in fields.attributes:
        attributes[POSITION] = frame.merge_attribute(POSITION, frame.positions + offsets, 0)
        if (name := frame.velocity_name) and (velocity := frame.get_attribute(name)) is not None:
            attributes[name] = frame.merge_attribute(name, velocity + velocity_change, 0)
    if "density" in fields.attributes:
        attributes |= _apply_gain(frame, values[:, 3].exp().cpu().numpy())
    if "colour" in fields.attributes:
        stored = frame.get_attribute("Cd")
        base, weight = 1.0 if stored is None else stored[:, :3], values[:, 7:].clamp_max(1).cpu().numpy()
        colour = decode_colour(values[:, COLOUR_CHANNELS]).cpu().numpy()
        attributes["Cd"] = frame.merge_attribute("Cd", base + weight * (colour - base), 1)
    if name := fields.displacement_name:
        attributes[name] = frame.merge_attribute(name, offsets, 0)
    return FrameChanges(points=attributes)


def _apply_gain(frame: ParticleFrame, gain: NDArray[np.float32]) -> dict[str, NDArray[Any]]:
    """Scale a liquid's radii, which a mesher reads, or else the density. Mass is restored where the gain acts."""
    statistics = frame.source.get_statistics()
    masses, magnitude = frame.compute_sizes()[0].astype(np.float64), np.abs(np.log(gain))
    correction = magnitude * (masses @ (1 - gain)) / max(float(masses @ (gain * magnitude)), 1e-300)
    gain = gain * (1 + correction).clip(min=0)
    name, default, exponent = ("pscale", statistics.spacing / 2, 1 / 3) if statistics.is_liquid else ("density", 1.0, 1)
    stored = frame.get_attribute(name)
    return {name: frame.merge_attribute(name, (default if stored is None else stored) * gain**exponent, default)}
