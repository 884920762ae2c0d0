"""The settings as typed keywords, for editors and type checkers. `make docs` generates it from settings.py."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypedDict

type Text = str | os.PathLike[str]
type Texts = Text | Iterable[Any] | Mapping[Any, Any]


class Keywords(TypedDict, total=False):
    style: Text | None
    model: Text | None
    strength: float
    style_size: float | None
    camera: Text | None
    mask: Texts | None
    quality: Literal["draft", "standard", "final"]
    frames: str | int | None
    contrast: float | None
    angle: float
    direction: Literal["fixed", "flow"]
    seed: int
    style_for: Texts
    blend: float
    pattern: Text | None
    prompt: Text | None
    paint_over: Texts
    edit_from: Text | None
    outline: float
    interior: float
    group: Text | None
    collider: Text | None
    attributes: Text | None
    mode: Literal["both", "displace", "gain"]
    reach: float
    max_gain: float | None
    divergence: float
    scene: Text | None
    cone: float | None
    fov: float
    up: Literal["y", "z"] | None
    transform: Text | None
    renderer: Literal["unlit", "lit", "fire", "liquid"] | None
    custom_renderer: Text | None
    extinction: float | None
    light_direction: Texts
    albedo: float
    sky: float
    scattering: float
    ramp: Text | None
    sharpness: float
    animate: Texts
    travel: float
    keyframe_spacing: int | None
    smoothing: float | None
    fps: float
    grid: Text | None
    velocity: Text | None
    velocity_scale: float | None
    companions: Text | None
    upres: int
    displacement: Text | None
    save_edits: bool
    method: Literal["transport", "lagrangian", "network"] | None
    steps: int | None
    detail: int
    gram: float
    nearest: float
    histogram: float
    content: float
    smoothness: float
    loss: Texts
    device: Literal["cpu", "cuda"] | None
    threads: int | None
    weights: Text | None
