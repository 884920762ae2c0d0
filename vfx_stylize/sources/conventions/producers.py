"""The one table of producers' conventions: grid names, up axis, velocity units and origin."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

type UpAxis = Literal["y", "z"]
NOISE_SUFFIX = "_noise"
"""Ends the names of the finer grids that Blender's Noise option writes."""
FLAME_NAMES = ("flame", "heat", "burn")
"""Standard names, in order of preference: Houdini's `heat` is its flame only in files that have no `flame`."""


@dataclass(frozen=True, kw_only=True)
class Producer:
    name: str
    signature: str
    """A regular expression that matches one of a file's hints. A grid gives the hint "grid NAME"."""
    up: UpAxis
    is_up_fixed: bool = False
    """False where the host program or an export option can change `up`, so that the smoke's motion overrides it."""
    standard_names: Mapping[str, str] = field(default_factory=dict)
    """By the lower-case stored name."""
    flame_names: tuple[str, ...] = ("flame",)
    """The standard names of the grids that make a cache fire."""
    velocity_unit: tuple[float, Literal["second", "frame"]] | None = None
    """The voxels that a stored velocity of 1 covers in that time. None is one world unit per second."""
    origin: Literal["world", "domain corner"] = "world"
    has_reversed_axes: bool = False
    """Whether arrays are indexed [z, y, x]. Vectors still have the components x, y, z."""


PRODUCERS = (
    Producer(name="Houdini", signature=".*houdini.*", up="y", is_up_fixed=True, flame_names=("flame", "heat")),
    Producer(
        name="Blender (Mantaflow)",
        signature="file_base_resolution",
        up="z",
        is_up_fixed=True,
        velocity_unit=(2.5, "second"),
        origin="domain corner",
    ),
    Producer(name="Blender", signature="blender.*|grid shadow", up="z"),
    Producer(
        name="Bifrost",
        signature=".*bifrost.*|grid voxel_.+",
        up="y",
        standard_names={
            "voxel_fog_density": "density",
            "voxel_temperature": "temperature",
            "voxel_velocity": "velocity",
            "voxel_color": "color",
        },
    ),
    Producer(
        name="Phoenix",
        signature=".*phoenix.*|grid .+_phx",
        up="z",
        standard_names={"smoke_phx": "density", "temperature_phx": "temperature", "fuel_phx": "fuel"},
    ),
    Producer(name="FumeFX", signature=".*fumefx.*", up="z", standard_names={"smoke": "density", "fire": "flame"}),
    Producer(
        name="EmberGen",
        signature=".*embergen.*|simulation_time|grid flames",
        up="z",
        standard_names={"flames": "flame"},
    ),
    Producer(
        name="Mantaflow (npz)",
        signature="channel axis|npz grid x",
        up="y",
        velocity_unit=(1.0, "frame"),
        origin="domain corner",
        has_reversed_axes=True,
    ),
)
"""The first whose signature matches is the producer."""
_STANDARD_NAMES = {"temp": "temperature"} | {k: v for each in PRODUCERS for k, v in each.standard_names.items()}


def get_standard_name(name: str) -> str:
    """Return the lower-case name that most producers use for a grid, such as "density" for "voxel_fog_density"."""
    name = name.lower().removesuffix(NOISE_SUFFIX)
    return _STANDARD_NAMES.get(name, name)


def match_producer(hints: Collection[str]) -> Producer | None:
    return next((each for each in PRODUCERS if any(re.fullmatch(each.signature, hint) for hint in hints)), None)
