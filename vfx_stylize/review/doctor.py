"""Checks whether this machine can run a job. Checks are isolated, so that a broken library is reported, not raised."""

import importlib.util
import pkgutil
import platform
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from vfx_stylize.errors import StylizeError
from vfx_stylize.progress import ProgressReporter
from vfx_stylize.settings import Settings

if TYPE_CHECKING:
    from numpy.typing import NDArray

IMPORT_NAMES: dict[str, str | None] = {
    **{"openimageio": "OpenImageIO", "pillow": "PIL.Image", "warp-lang": "warp", "open-clip-torch": "open_clip"},
    **{"usd-core": "pxr.Usd", "alembic3d": "alembic3d.Abc", "opencue-pyoutline": "outline", "openjd-cli": None},
}
"""Import names that differ from the normalised distribution name. None is for a program, which is never imported."""
SLOW_IMPORTS = ("timm", "open_clip")
"""Modules that take seconds to import and that few runs need. They are located, but not imported."""
OPTIONAL_PACKAGES = {
    "usd-core": "USD cameras and caches need it",
    "alembic3d": "Alembic cameras and caches need it",
    "opencue-pyoutline": "--scheduler opencue needs it",
    "openjd-cli": "--scheduler openjd --submit needs it",
}
KERNEL_PACKAGES = ("vfx_stylize.kernels", "vfx_stylize.render", "vfx_stylize.methods", "vfx_stylize_sims")
"""The packages whose kernels --warm compiles. `train` runs those of the sample solvers if it is given no shot."""
OPTIONAL_NETWORKS = {"inception": "--pattern", "clip": "--prompt"}
KERNEL_REMEDY = "Empty the kernel cache while nothing uses it, and check the driver"
SOLVE_REMEDY = "Use --device cpu, and check the driver and PyTorch's build"
SOLVE_SETTINGS = {"style": "swirls", "renderer": "lit", "style_size": 32, "steps": 2}
MAX_SOLVE_DIFFERENCE = 0.5
"""Relative to the norm of the change. Another seed gives over 1, and bfloat16 features 0.02 to 0.16."""
_REQUIREMENT_PATTERN = re.compile(r"([\w.-]+)\s*(?:>=\s*([\d.]+))?[^;]*")

type CheckState = Literal["ok", "absent", "warning", "failed"]
type CheckResult = tuple[CheckState, str, str]


@dataclass(frozen=True)
class Check:
    name: str
    state: CheckState
    """Only "failed" means that a run would fail. "absent" is for optional components."""
    found: str
    remedy: str
    """Empty if `state` is "ok"."""


def run_checks(settings: Settings, warm: bool) -> Iterator[Check]:
    yield Check("vfx-stylize", "ok", f"{metadata.version('vfx-stylize')} in {Path(__file__).parents[1]}", "")
    yield Check("python", "ok", f"{platform.python_version()} at {sys.executable}, on {platform.platform()}", "")
    libraries = {}
    for match in filter(None, map(_REQUIREMENT_PATTERN.fullmatch, metadata.requires("vfx-stylize") or ())):
        remedy = f"Run `pip install --force-reinstall '{match[0]}'`, and look in PYTHONPATH for another copy"
        libraries[match[1]] = _run_check(match[1], partial(_check_package, match[1], match[2] or "0", remedy), remedy)
    yield from libraries.values()
    weights = {}
    for network in ("vgg", *OPTIONAL_NETWORKS):
        weights[network] = check = _run_check(
            f"weights: {network}", partial(_check_weights, settings, network), "Fix the failed libraries"
        )
        yield _downgrade_failure(check) if network in OPTIONAL_NETWORKS else check
    if libraries["torch"].state == libraries["warp-lang"].state == "ok":
        remedy = "Check the driver, and PyTorch's build"
        yield (device := _run_check("device", partial(_check_device, settings), remedy))
        remedy = "Set WARP_CACHE_PATH to a writable local directory"
        yield (cache := _run_check("kernel cache", _check_kernel_cache, remedy))
        if "failed" not in (device.state, cache.state):
            yield (kernels := _run_check("kernels", partial(_check_kernels, settings, warm), KERNEL_REMEDY))
            if settings.device != "cpu" and device.state == kernels.state == weights["vgg"].state == "ok":
                yield _run_check("solve", partial(_check_solve, settings), SOLVE_REMEDY)
    yield _run_check("plug-ins", _check_plugins, "Fix or remove that plug-in")
    for package, purpose in OPTIONAL_PACKAGES.items():
        remedy = f"Run `pip install --force-reinstall {package}`"
        yield _downgrade_failure(_run_check(package, partial(_check_optional_package, package, purpose), remedy))


def _run_check(name: str, check: Callable[[], CheckResult], remedy: str) -> Check:
    try:
        return Check(name, *check())
    except StylizeError as error:
        return Check(name, "failed", f"{error.subject}: {error.cause}", error.remedy)
    except Exception as error:  # a broken library may raise anything
        return Check(name, "failed", f"{type(error).__name__}: {error}", remedy)


def _downgrade_failure(check: Check) -> Check:
    return Check(check.name, "warning", check.found, check.remedy) if check.state == "failed" else check


def _check_package(name: str, min_version: str, remedy: str) -> CheckResult:
    version = metadata.version(name)
    if _parse_version(version) < _parse_version(min_version):
        return "failed", f"{version} is older than {min_version}", remedy
    normalised_name = re.sub(r"[-_.]+", "-", name).lower()
    module = IMPORT_NAMES.get(normalised_name, normalised_name.replace("-", "_"))
    if module in SLOW_IMPORTS:
        if importlib.util.find_spec(str(module)) is None:
            return "failed", f"{version} is installed, but its module {module} is not found", remedy
    elif module:
        importlib.import_module(module)
    return "ok", version, ""


def _parse_version(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version.partition("+")[0])]


def _check_optional_package(name: str, purpose: str) -> CheckResult:
    try:
        return _check_package(name, "0", "")
    except metadata.PackageNotFoundError:
        return "absent", f"only {purpose}", f"Run `pip install {name}`"


def _check_plugins() -> CheckResult:
    from vfx_stylize import plugins

    plugins.find_format_plugin(Path("any"))  # imports them all, as every run does
    return "ok", "any that are installed or listed can be imported", ""


def _check_device(settings: Settings) -> CheckResult:
    import torch

    from vfx_stylize.kernels.device import describe_device, use_device
    from vfx_stylize.losses.feature_network import select_fastest_dtype

    with use_device(settings.device, settings.threads) as device:
        dtype = select_fastest_dtype(device)
        ones = torch.ones(1, 1, 3, 3, dtype=dtype, device=device)
        if float(torch.conv2d(ones, ones)) != ones.numel():
            return (
                "failed",
                f"{describe_device(device)} gives a wrong convolution result",
                "Check the driver and the hardware",
            )
        summary = f"{describe_device(device)}, with features in {str(dtype).removeprefix('torch.')}"
        if device.type == "cuda":
            free, total = (count / 2**30 for count in torch.cuda.mem_get_info(device))
            return "ok", f"{summary}; {free:.1f} of {total:.1f} GiB free, CUDA {torch.version.cuda}", ""
    if settings.device == "cpu":
        return "ok", summary, ""
    cause = "PyTorch finds no CUDA device" if torch.version.cuda else "this PyTorch is built without CUDA"
    return "warning", f"{summary}; {cause}", "For a GPU, install its driver and a CUDA build of PyTorch"


def _check_solve(settings: Settings) -> CheckResult:
    """Stylize a small ellipsoid on CPU and twice on CUDA."""
    import numpy as np

    from vfx_stylize.pipeline.stylize import stylize_memory

    # A symmetric shape would leave ties for rounding to break.
    offsets = (np.moveaxis(np.indices((24, 24, 24)), 0, 3) - (11.3, 11.6, 11.8)) / (3.6, 3.3, 3.1)
    density = np.clip(3 - np.linalg.norm(offsets, axis=3), 0, 1).astype(np.float32)

    def compute_change(device: str) -> NDArray[np.float32]:
        values = SOLVE_SETTINGS | {"device": device, "weights": settings.weights}
        (result,) = stylize_memory([density], 1.0, Settings.from_mapping(values), ProgressReporter())
        return np.asarray(result - density)

    expected, actual, repeated = map(compute_change, ("cpu", "cuda", "cuda"))
    difference = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    found = f"a small frame's change on CUDA differs by {difference:.1%} from that on the CPU"
    if not difference <= MAX_SOLVE_DIFFERENCE:
        return "failed", found, SOLVE_REMEDY
    if not np.array_equal(actual, repeated):
        return "warning", f"{found}, and between two runs", "Solve each shot in one task, or use --device cpu"
    return "ok", f"{found}, and repeats exactly", ""


def _check_weights(settings: Settings, network: str) -> CheckResult:
    from huggingface_hub import is_offline_mode

    from vfx_stylize.sources.weights import PRETRAINED_MODELS, get_weights_path, load_weights

    kind = next(each for each in PRETRAINED_MODELS if each == network)
    file, is_cached = get_weights_path(settings.weights, kind)
    remedy = f"Run `vfx-stylize fetch-weights --network {network} '{file.parent}'` on a machine with internet access"
    if not file.is_file() and network in OPTIONAL_NETWORKS:
        return "absent", f"only {OPTIONAL_NETWORKS[network]} needs them", remedy
    if not file.is_file() and is_cached:
        if is_offline_mode():
            return "failed", f"{file} is missing, and HF_HUB_OFFLINE forbids a download", remedy
        return "warning", f"{file} is missing, so the first run will download it", remedy
    load_weights(str(file.parent), kind)
    return "ok", str(file), ""


def _check_kernel_cache() -> CheckResult:
    import warp as wp

    from vfx_stylize.kernels.launch import initialise_warp

    with wp.ScopedLogLevel(wp.LOG_WARNING):
        initialise_warp()
    with tempfile.TemporaryDirectory(dir=wp.config.kernel_cache_dir):
        return "ok", str(wp.config.kernel_cache_dir), ""


def _check_kernels(settings: Settings, warm: bool) -> CheckResult:
    import numpy as np
    import warp as wp

    from vfx_stylize.fields.volume import Volume
    from vfx_stylize.kernels.cells import DensityField
    from vfx_stylize.kernels.device import use_device
    from vfx_stylize.kernels.elementwise import ElementwiseOperator
    from vfx_stylize.kernels.launch import load_kernel_module

    with use_device(settings.device, settings.threads) as device:
        ramp = np.arange(1, 61, dtype=np.float32).reshape(3, 4, 5)
        field = DensityField.from_volumes([Volume.from_dense(ramp)], 1, 0, device)
        samples = np.sort(field.cells.sample_grid(field.grid)[:, 0].cpu().numpy())
        if len(samples) != ramp.size or not np.allclose(samples, ramp.ravel()):
            return "failed", f"a look-up on {device} gave wrong values", KERNEL_REMEDY
        if not warm:
            return "ok", f"a look-up ran on {device}", ""
        names = [
            each.name
            for package in KERNEL_PACKAGES
            for each in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
        ]
        members = [member for name in names for member in vars(importlib.import_module(name)).values()]
        members += [each.kernels[0] for each in members if isinstance(each, ElementwiseOperator)]
        modules = {member.module for member in members if isinstance(member, wp.Kernel)}
        for module in modules:
            load_kernel_module(module, str(device))
        return "ok", f"a look-up ran on {device}, and all {len(modules)} modules are in the cache", ""
