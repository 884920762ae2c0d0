import os
import shutil
from pathlib import Path

import pytest


def require_executable(name, command, remedy):
    """Return the path of `command`. If it is missing, skip the calling test, or fail it when CI=true."""
    if path := shutil.which(command):
        return path
    reason = f"{name} is not installed ({command} was not found). {remedy}"
    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def shared():
    """The directory of third-party caches and styles, which is outside the repository."""
    directory = Path(os.environ.get("VFX_STYLIZE_SHARED", Path(__file__).parents[2] / "shared"))
    if not directory.is_dir():
        pytest.skip(f"{directory} is absent")
    return directory


@pytest.fixture(scope="session", autouse=True)
def reuse_measurements():
    from memoised import memoise_measurements

    with memoise_measurements():
        yield


def pytest_addoption(parser):
    parser.addoption("--emulate-cuda", action="store_true", help="without a CUDA device, run its tests on the emulator")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    import torch

    if request.param == "cpu" or torch.cuda.is_available():
        yield torch.zeros(0, device=request.param).device
    elif request.config.getoption("--emulate-cuda"):
        from emulated_cuda import CUDA, emulate_cuda

        with emulate_cuda():
            yield CUDA
    else:
        pytest.skip("no CUDA device")
