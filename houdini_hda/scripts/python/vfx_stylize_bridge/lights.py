"""Conversion of light objects to the `light_direction` and `sky` settings, by the rules of a USD scene's lights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import hou

from vfx_stylize_bridge.errors import BridgeError
from vfx_stylize_bridge.parms import eval_parm_tuple, get_parm, list_picked_nodes, read_local_transform

_UNIFORM_NODE_TYPES = ("envlight", "ambient")
_DISTANT_LIGHT_TYPES = ("distant", "sun")
_MIN_LIGHT_FRACTION = 0.01
"""A light with less of the total power is left out, as each costs a shadow pass."""


@dataclass(frozen=True)
class Light:
    """In the space of the node's object. A uniform light has neither a direction nor a position."""

    emission: list[float]
    """Linear RGB."""
    direction: list[float] | None = None
    position: list[float] | None = None
    attenuation: str = "none"
    half_distance: float = 1.0
    world_scale: float = 1.0
    """World units per unit of the object, since attenuation is in world units."""

    def compute_incidence(self, target: Sequence[float]) -> tuple[list[float] | None, float]:
        """Return the direction of travel at `target`, and the factor from `emission` to relative power."""
        if self.position is None:
            return self.direction, 1 if self.direction else 4  # A sphere's area is 4 times its cross-section.
        offset = [end - start for start, end in zip(self.position, target, strict=True)]
        if not (distance := math.hypot(*offset) * self.world_scale):
            return None, 1
        factors = {"physical": distance**-2, "half": self.half_distance / (self.half_distance + distance)}
        return offset, factors.get(self.attenuation, 1)


def read_lights(node: hou.OpNode, frame: int) -> list[Light]:
    """Return the enabled lights that `node`'s Lights parameter picks. Cooks no geometry."""
    lights = (_read_light(light, node.creator(), frame) for light in list_picked_nodes(node, "lights"))
    return [light for light in lights if light]


def format_lights(lights: Sequence[Light], target: Sequence[float]) -> tuple[list[str], float]:
    """Return `light_direction`, strongest first, and `sky` at `target`. Their intensities sum to 1."""
    incidences = [(*light.compute_incidence(target), light.emission) for light in lights]
    powers = [(factor * max(emission), direction, emission) for direction, factor, emission in incidences]
    total, texts, sky = sum(power for power, _, _ in powers), [], 0.0
    for power, direction, emission in sorted(powers, key=lambda item: -item[0]):
        if direction is None:
            sky += power / total
        elif power > _MIN_LIGHT_FRACTION * total:
            vectors = (direction, math.hypot(*direction)), (emission, max(emission))
            unit_direction, colour = (
                ",".join(f"{round(x / norm, 4) + 0.0:g}" for x in vector) for vector, norm in vectors
            )
            texts.append(f"{unit_direction}:{power / total:.4g}:{colour}")
    return texts, round(sky, 4)


def _read_light(light: hou.Node, container: hou.Node, frame: int) -> Light | None:
    node_type = light.type().name().partition("::")[0]
    if not isinstance(light, hou.ObjNode) or node_type not in ("hlight", *_UNIFORM_NODE_TYPES):
        remedy = "For LOP lights use USD Scene, and for another renderer's use More Lights."
        raise BridgeError(f"Lights: {light.path()} is not a Light, Environment Light or Ambient Light. {remedy}")

    def evaluate(name: str, default: Any) -> Any:
        return eval_parm_tuple(light, name, frame)[0] if light.parm(name) else default

    intensity = evaluate("light_intensity", 1) * 2 ** evaluate("light_exposure", 0)
    emission = [max(channel * intensity, 0) for channel in eval_parm_tuple(light, "light_color", frame)]
    if not (evaluate("light_enable", 1) and any(emission)):
        return None
    if node_type in _UNIFORM_NODE_TYPES:
        return Light(emission)
    transform = read_local_transform(light, container, frame)
    if get_parm(light, "light_type").evalAsString() in _DISTANT_LIGHT_TYPES:
        direction = [-number for number in transform[8:11]]
        return Light(emission, direction) if any(direction) else None
    world_scale = 1.0
    if isinstance(container, hou.ObjNode):
        world_scale = abs(container.worldTransformAtTime(hou.frameToTime(frame)).determinant()) ** (1 / 3)
    attenuation = get_parm(light, "atten_type").evalAsString()
    return Light(emission, None, transform[12:15], attenuation, evaluate("atten_dist", 1), round(world_scale, 9))
