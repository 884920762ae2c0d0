"""The colour network against the colour optimiser and a ramp over density, on one frame of the small shot.

The optimiser's results stay in WORK, and are reused.
"""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import vfx_stylize
from benchmarks.common import print_header, print_row, work_directory_argument
from benchmarks.yardstick.compare import get_style_key, styles_option
from benchmarks.yardstick.scores import ALL_ROUND_VIEWS, OFF_AXIS_VIEWS
from benchmarks.yardstick.shot import FPS, Shot, get_frame_path
from benchmarks.yardstick.style import EXTINCTION, FRONT, PIXELS_PER_VOXEL, View, compute_coverage
from vfx_stylize.kernels.cells import DensityField
from vfx_stylize.kernels.colour_ramp import sample_colour_ramp
from vfx_stylize.kernels.grid import Grid
from vfx_stylize.losses.feature_network import FeatureNetwork
from vfx_stylize.losses.gram import GramLoss
from vfx_stylize.losses.inputs import FeatureImage, LossInputs
from vfx_stylize.methods.colour_network import create_colouriser
from vfx_stylize.methods.views import upsample_image
from vfx_stylize.render.camera import Camera, Viewport
from vfx_stylize.render.renderer import GAMMA, Medium, encode_gamma
from vfx_stylize.render.unlit import AlbedoRenderer, UnlitRenderer
from vfx_stylize.sources.style_image import LUMA_WEIGHTS, Style
from vfx_stylize.sources.weights import load_weights
from vfx_stylize.temporal.flow import sample_velocity

CPU = torch.device("cpu")
VIEWS = {"cone": OFF_AXIS_VIEWS, "front": (FRONT,), "all round": ALL_ROUND_VIEWS}
RAMP_STOP_COUNT = 16

type Colouriser = Callable[[DensityField], Tensor]


class SourceFrame:
    def __init__(self, path: Path) -> None:
        self.volumes = vfx_stylize.read(path)
        density = self.volumes["density"]
        self.field = DensityField.from_volumes([replace(density, active=density.values > 0)], 0, 0, CPU)

    def render_albedo(self, colours: Tensor, view: View) -> tuple[Tensor, Tensor]:
        """Return the (H, W, 3) albedo image of the cells' display `colours`, and the (H, W, 1) opacity."""
        cells = self.field.cells
        camera = Camera().snap_to_lattice(cells.world_from_voxel).rotate_yaw_pitch(*view)
        viewport = Viewport.from_points(self.field.bounding_points, camera, cells.cell_size)
        medium = Medium(cells, self.field.density)
        albedo = AlbedoRenderer(EXTINCTION)(replace(medium, colour=colours**GAMMA), viewport)
        return albedo, UnlitRenderer(EXTINCTION)(medium, viewport)

    def optimise_colours(self, **settings: object) -> Tensor:
        source = {"density": self.volumes["density"]}
        result = vfx_stylize.stylize(source, attributes="colour", extinction=EXTINCTION, device="cpu", **settings)
        return encode_gamma(self.field.cells.sample_grid(Grid.from_volume(result["Cd"], CPU)))


class AlbedoDistance:
    """The colour optimiser's own Gram loss, for a style that is `width_cells` wide."""

    def __init__(self, frame: SourceFrame, style: Style, width_cells: int) -> None:
        self.frame, self.network = frame, FeatureNetwork(load_weights(None), CPU)
        width = PIXELS_PER_VOXEL * width_cells
        pixels, alpha = map(torch.tensor, style.resize_to_width(width, style.compute_safe_contrast(width), colour=True))
        self.loss = GramLoss(FeatureImage(pixels, self.network), alpha)

    def measure_views(self, colours: Tensor, views: Sequence[View]) -> float:
        distances = []
        for view in views:
            albedo, opacity = map(upsample_image, self.frame.render_albedo(colours, view))
            image = FeatureImage(albedo, self.network)
            distances.append(float(self.loss(LossInputs(image, compute_coverage(opacity[..., 0]), image))))
        return float(np.mean(distances))


def build_ramps(reference: DensityField, pixels: Tensor) -> list[Colouriser]:
    """Map cumulative mass to the colours of `pixels` in order of luma: in both directions, at four contrasts."""
    colours = pixels.flatten(0, 1)
    colours = colours[(colours @ torch.tensor(LUMA_WEIGHTS)).argsort()]
    stops = torch.stack([chunk.mean(0) for chunk in colours.chunk(RAMP_STOP_COUNT)])
    levels = reference.density.sort().values

    def apply_ramp(ramp_stops: Tensor, field: DensityField) -> Tensor:
        fractions = np.interp(field.density, levels, levels.cumsum(0) / levels.sum())
        return sample_colour_ramp(torch.tensor(fractions).float(), ramp_stops)

    variants = itertools.product((stops, stops.flip(0)), (0.6, 1.0, 1.6, 2.5))
    return [partial(apply_ramp, stops.mean(0).lerp(ordered, contrast).clamp(0, 1)) for ordered, contrast in variants]


def measure_flicker(previous: SourceFrame, current: SourceFrame, colouriser: Colouriser) -> float:
    """The image's distance from that of the previous frame's advected colours, relative to its own contrast."""
    previous_colours, colours, cells = colouriser(previous.field), colouriser(current.field), current.field.cells
    displacement = sample_velocity(cells, [(previous.volumes["vel"], None)], 1) / FPS
    advected = cells.sample_grid(previous.field.cells.to_grid(F.pad(previous_colours, (0, 1), value=1)), -displacement)
    expected, _ = current.render_albedo((advected[:, :3] + (1 - advected[:, 3:]) * colours).clamp(0, 1), FRONT)
    pixels, opacity = current.render_albedo(colours, FRONT)
    mean = (pixels * opacity).sum((0, 1)) / opacity.sum()
    return float(((pixels - expected) * opacity).norm() / ((pixels - mean) * opacity).norm())


def measure_style(shot: Shot, frame_number: int, style_name: str, cone: int) -> list[list[float]]:
    """Return the values in each cell of one table row."""
    previous, frame = (SourceFrame(get_frame_path(shot.directory, n)) for n in (frame_number - 1, frame_number))
    optimised_path = shot.get_result_directory(f"colour-{frame_number}-{get_style_key(style_name)}-cone{cone}.npy")
    if not optimised_path.exists():
        np.save(optimised_path, frame.optimise_colours(style=style_name, style_size=shot.style_size, cone=cone).numpy())
    style, width_cells = Style.from_path_or_name(style_name), round(shot.style_size / frame.field.cells.cell_size)
    distance = AlbedoDistance(frame, style, width_cells)
    ramps = build_ramps(frame.field, torch.tensor(style.resize_to_width(width_cells, colour=True)[0]))
    ramp = min(ramps, key=lambda candidate: distance.measure_views(candidate(frame.field), VIEWS["cone"][:2]))
    network = create_colouriser(style, style_size=shot.style_size, extinction=EXTINCTION, seed=0, device=CPU)
    flickers = [measure_flicker(previous, frame, colouriser) for colouriser in (network, ramp)]
    start = time.process_time()
    colours, seconds = network(frame.field), time.process_time() - start
    results = colours, torch.from_numpy(np.load(optimised_path)), ramp(frame.field)
    distances = [[distance.measure_views(result, views) for result in results] for views in VIEWS.values()]
    return [*distances, flickers, [seconds]]


@click.command(help=__doc__)
@work_directory_argument
@styles_option
@click.option("--frame", "frame_number", type=click.IntRange(2, 24), default=12, show_default=True)
@click.option("--cone", default=20, show_default=True, help="The optimiser's cone.")
def main(work_directory: Path, styles: list[str], frame_number: int, cone: int) -> None:
    shot = Shot.load_or_create(work_directory, "small")
    rows = {Path(style).name: measure_style(shot, frame_number, style, cone) for style in styles}
    rows["mean"] = [np.mean(column, 0) for column in zip(*rows.values(), strict=True)]
    click.echo("Style distances are those of the network / the optimiser / the best ramp.")
    print_header("Style", *VIEWS, "flicker, network / ramp", "CPU seconds")
    for name, row in rows.items():
        print_row(name, *(" / ".join(f"{value:.2f}" for value in cell) for cell in row))


if __name__ == "__main__":
    main()
