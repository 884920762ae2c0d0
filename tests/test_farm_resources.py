"""Tasks declare their memory, use what their scheduler booked, and are long enough to repay their start-up."""

import numpy as np
import pytest

import shot_fixtures
import vfx_stylize
from vfx_stylize import Volume
from vfx_stylize_cli.process import use_booked_resources


def write_cube(directory, side, frame_count=1):
    for number in range(1, frame_count + 1):
        density = np.pad(np.ones((side,) * 3, np.float32), (0, 1))
        density[-1, -1, -1] = 1
        vfx_stylize.write(directory / f"cube.{number}.vdb", {"density": Volume.from_dense(density)})
    return directory / "cube.#.vdb"


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, {}),
        ({"CUE_THREADS": "4"}, {"OMP_NUM_THREADS": "4"}),
        ({"CUE_THREADS": "4", "OMP_NUM_THREADS": "2"}, {}),
        ({"CUE_GPU_CORES": "2"}, {"CUDA_VISIBLE_DEVICES": "2", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}),
        (
            {"CUE_GPU_CORES": "2", "CUDA_VISIBLE_DEVICES": "0,1,2"},
            {"CUDA_VISIBLE_DEVICES": "2", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"},
        ),
        ({"CUE_GPU_CORES": "2", "CUDA_VISIBLE_DEVICES": "GPU-5f1c"}, {}),
    ],
)
def test_opencue_booking_limits_threads_and_gpus(environment, expected):
    result = dict(environment)
    use_booked_resources(result)
    assert result == environment | expected


def test_memory_grows_with_output_voxels_and_solver_steps(tmp_path):
    source = write_cube(tmp_path, 100)

    def estimate_mib(**settings):
        return vfx_stylize.plan(source, tmp_path / "out.#.vdb", style="swirls", **settings).stages[0].memory_mib

    default_mib = estimate_mib()
    assert 1024 < default_mib < estimate_mib(camera="front") < estimate_mib(upres=2)
    assert estimate_mib(upres=4) > 64 * 100**3 * 4 * 8 / 2**20, "eight float arrays of the output's size"


def test_memory_option_replaces_the_estimate(tmp_path):
    source = shot_fixtures.write_liquid(tmp_path, 2)
    job = vfx_stylize.farm(
        source, tmp_path / "o.#.h5", style="swirls", scheduler="openjd", job=tmp_path / "j", memory=6
    )
    assert {stage.memory_mib for stage in job.stages} == {6144}


def test_frames_without_solver_steps_get_longer_tasks(tmp_path):
    source = write_cube(tmp_path, 8, 64)

    def count_tasks(**settings):
        job = vfx_stylize.plan(source, tmp_path / "out.#.vdb", style="swirls", **settings)
        return [len(stage.tasks) for stage in job.stages[:-1]]

    assert count_tasks(camera="front") == count_tasks(chunk=10) == [4, 4]
    assert count_tasks() == [1, 1]
    assert count_tasks(frames="1-32") == [1]
