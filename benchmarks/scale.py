"""Time and peak memory of whole commands on large inputs, unlit and at default settings unless a row says otherwise.

By default, every PART runs. The inputs are generated once, and stay in WORK.
"""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
from scipy.ndimage import zoom

import vfx_stylize
from benchmarks.common import COMMAND, measure_command, print_header, print_row, work_directory_argument
from vfx_stylize import Volume

BRICK_SIZE = 8
TRAIL_RADIUS = 22
LOOP_SHAPE = 88, 160, 72


def sample_noise(positions: np.ndarray, wavelength: float) -> np.ndarray:
    """Smooth noise of about unit amplitude at (..., 3) `positions`."""
    rng, total = np.random.default_rng(0), np.zeros(positions.shape[:-1], np.float32)
    for octave in np.repeat([1, 2, 4], 3):
        wave_vector = rng.normal(0, 3.6 * octave / wavelength, 3).astype(np.float32)
        total += np.sin(positions @ wave_vector + np.float32(rng.uniform(0, 7))) / np.float32(1.4 * octave)
    return total


def make_cloud(shape: tuple[int, int, int], drift: int = 0) -> np.ndarray:
    """A noisy ellipsoid that nearly fills its box."""
    positions = np.moveaxis(np.indices([side // 4 for side in shape], np.float32), 0, -1) * 4
    inside = 0.9 - np.linalg.norm(2 * positions / np.float32(shape) - 1, axis=-1)
    noise = sample_noise(positions - np.float32([0, drift, 0]), min(shape[:2]) / 3)
    return zoom((4 * inside + 0.25 * noise) * (1 + 0.3 * noise).clip(0.2), 4, order=1).clip(0, 1).astype(np.float32)


def make_trail(side: int) -> Volume:
    """A thin, noisy tube from one corner of a cube to the opposite one."""
    line = np.arange(0, side // BRICK_SIZE)[:, None, None] + np.indices((9,) * 3).reshape(3, -1).T - 4
    origins = np.unique(line.reshape(-1, 3), axis=0) * BRICK_SIZE
    origins = origins[((origins >= 0) & (origins < side)).all(1)]
    positions = (origins[:, None] + np.indices((BRICK_SIZE,) * 3).reshape(3, -1).T).astype(np.float32)
    distance = np.linalg.norm(positions - positions.mean(-1, keepdims=True), axis=-1)
    values = (2 - 2 * distance / TRAIL_RADIUS + 0.4 * sample_noise(positions, 60)).clip(0, 1)
    values = values.reshape(-1, *(BRICK_SIZE,) * 3)
    occupied = values.any(axis=(1, 2, 3))
    return Volume(origins[occupied].astype(np.int32), values[occupied], values[occupied] > 0, np.eye(4))


def write_if_missing(path: Path, make_frame: Callable[[], object]) -> Path:
    if not path.exists():
        vfx_stylize.write(path, make_frame())
    return path


def measure_run(title: str, source: Path, frame_path: Path, *flags: object, renderer: str = "unlit") -> None:
    voxel_count = int(vfx_stylize.read(frame_path)["density"].active.sum())
    result = source.parent / "out" / source.name
    usage = measure_command(
        COMMAND, "run", source, result, "--style=swirls", f"--renderer={renderer}", "--device=cpu", "--force", *flags
    )
    cells = title, " ".join(map(str, flags)).replace(f"{source.parent}/", ""), f"{voxel_count:,}"
    print_row(*cells, f"{usage.seconds:.1f}", f"{usage.cpu_seconds:.1f}", f"{usage.peak_gib:.2f}")


def measure_hero(directory: Path) -> None:
    path = write_if_missing(directory / "hero.vdb", lambda: {"density": make_cloud((400, 600, 400))})
    measure_run("A box of 400x600x400", path, path)
    measure_run("The same, one cell per voxel", path, path, "--style-size", 128, "--steps", 2)


def measure_default_look(directory: Path) -> None:
    """Each box has four times the surface of the one before, and eight times the volume."""
    for name, width in ("paper", 200), ("hero", 400):
        shape = width, 3 * width // 2, width
        path = write_if_missing(directory / f"{name}.vdb", lambda shape=shape: {"density": make_cloud(shape)})
        measure_run(f"The default look, in a box of {'x'.join(map(str, shape))}", path, path, renderer="lit")


def measure_trails(directory: Path) -> None:
    for side in (500, 1000, 2000):
        path = write_if_missing(directory / f"trail-{side}.vdb", lambda side=side: {"density": make_trail(side)})
        measure_run(f"A trail through a cube of {side}", path, path, "--style-size", 128, "--steps", 4)
    measure_run("The last, at default settings", path, path)


def measure_camera(directory: Path) -> None:
    """A slab of smoke that fills a 4K camera's image."""
    path = write_if_missing(
        directory / "wall.vdb", lambda: {"density": make_cloud((2400, 1352, 12))[240:2160, 136:1216]}
    )
    lens = {"version": 1, "projection": "ortho", "ortho_width": 1920, "resolution": [3840, 2160]}
    view = {"position": [960, 540, 1000], "look_at": [960, 540, 0]}
    (track := directory / "4k.json").write_text(json.dumps(lens | {"keys": [{"frame": 1} | view]}))
    measure_run("A 4K camera, filled", path, path, "--camera", track, "--cone", 0, "--style-size", 128, "--steps", 2)


def measure_length(directory: Path) -> None:
    """Loop eight frames of about the medium shot's size, so that both shots have equally large frames."""
    velocity = np.zeros((*LOOP_SHAPE, 3), np.float32) + np.float32([0, 24, 0])
    for count in (24, 240):
        for frame in range(count):
            frame_path = directory / f"still-{frame % 8}.vdb"
            write_if_missing(
                frame_path, lambda drift=frame: {"density": make_cloud(LOOP_SHAPE, drift), "vel": velocity}
            )
            shutil.copy(frame_path, directory / f"loop-{count}.{frame + 1:04d}.vdb")
        measure_run(f"{count} frames", directory / f"loop-{count}.####.vdb", frame_path, "--steps", 2)


PARTS = {
    "look": measure_default_look,
    "hero": measure_hero,
    "trail": measure_trails,
    "camera": measure_camera,
    "length": measure_length,
}


@click.command(help=__doc__)
@work_directory_argument
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
def main(work_directory: Path, parts: list[str]) -> None:
    work_directory.mkdir(parents=True, exist_ok=True)
    print_header("Input", "Flags", "Voxels of smoke", "Seconds", "CPU seconds", "Peak GiB")
    for part in parts or PARTS:
        PARTS[part](work_directory)


if __name__ == "__main__":
    main()
