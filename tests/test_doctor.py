"""`doctor`, on the real machine and with mocked faults."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import huggingface_hub
import pytest
import torch
from platformdirs import user_cache_path

import vfx_stylize
import vfx_stylize_sims
from commands import invoke_command, run_command
from vfx_stylize import doctor
from vfx_stylize.kernels import launch
from vfx_stylize.sources.weights import VGG_FILE_NAME, WEIGHTS_DIRECTORY_VARIABLE, fetch_weights


@pytest.fixture(autouse=True)
def offline_vgg_weights(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("weights")
    (directory / VGG_FILE_NAME).symlink_to(
        fetch_weights(os.environ.get(WEIGHTS_DIRECTORY_VARIABLE) or user_cache_path("vfx-stylize"))
    )
    monkeypatch.setenv(WEIGHTS_DIRECTORY_VARIABLE, str(directory))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: pytest.fail("it downloaded"))


def get_checks(**options):
    return {check.name: check for check in doctor(**options)}


def get_failures(**options):
    return {
        name: f"{each.found}. {each.remedy}" for name, each in get_checks(**options).items() if each.state == "failed"
    }


def test_all_required_checks_pass():
    results = json.loads(run_command("doctor", "--json", "--device", "cpu").stdout)
    by_name = {check["name"]: check for check in results["checks"]}
    assert results["ok"]
    assert {by_name[name]["state"] for name in ("device", "weights: vgg", "kernel cache", "kernels")} == {"ok"}
    # The distribution's version may lack the local segment of torch.__version__, such as +cu132.
    assert by_name["torch"]["found"].partition("+")[0] == torch.__version__.partition("+")[0]
    assert sys.executable in by_name["python"]["found"]
    assert all(bool(check["remedy"]) == (check["state"] != "ok") for check in results["checks"])


def test_missing_gpu_fails_only_with_device_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert get_checks()["device"].state == "warning"
    result = invoke_command("doctor", "--device", "cuda")
    assert result.exit_code == 4
    assert "finds no CUDA device" in result.output
    assert "Install a CUDA build" in result.output


def test_missing_and_damaged_weights_fail(tmp_path):
    assert "fetch-weights" in get_failures(weights=tmp_path)["weights: vgg"]
    (tmp_path / VGG_FILE_NAME).write_bytes(b"truncated")
    assert "Delete it" in get_failures(weights=tmp_path)["weights: vgg"]


@pytest.mark.parametrize(("offline", "state"), [(False, "warning"), (True, "failed")])
def test_empty_weights_cache_triggers_no_download(offline, state, tmp_path, monkeypatch):
    monkeypatch.delenv(WEIGHTS_DIRECTORY_VARIABLE, raising=False)
    monkeypatch.setattr("vfx_stylize.sources.weights.user_cache_path", lambda _: tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
    results = get_checks()
    assert (results["weights: vgg"].state, results["weights: clip"].state) == (state, "absent")
    assert not list(tmp_path.iterdir())


def test_outdated_library_fails_and_missing_extra_does_not(monkeypatch):
    get_real_version = metadata.version

    def get_version(name):
        if name == "usd-core":
            raise metadata.PackageNotFoundError(name)
        return "1.9.3" if name == "scipy" else get_real_version(name)

    monkeypatch.setattr(metadata, "version", get_version)
    assert list(get_failures()) == ["scipy"]
    assert get_checks()["usd-core"].state == "absent"


def test_plugin_import_error_fails(monkeypatch):
    monkeypatch.setenv("VFX_STYLIZE_PLUGINS", "no_such_studio_module")
    assert "no_such_studio_module" in get_failures()["plug-ins"]


def test_wrong_kernel_result_fails(monkeypatch):
    monkeypatch.setattr("vfx_stylize.kernels.cells.Cells.sample_grid", lambda cells, grid: torch.zeros(len(cells), 1))
    assert "wrong values" in get_failures()["kernels"]


def test_warm_loads_every_kernel_module(monkeypatch):
    get_checks()
    loaded = set()
    monkeypatch.setattr(launch, "load_kernel_module", lambda module, device: loaded.add(module.name))
    assert get_checks(warm=True)["kernels"].state == "ok"
    expected = {
        ".".join(file.relative_to(directory.parent).with_suffix("").parts)
        for directory in (Path(package.__file__).parent for package in (vfx_stylize, vfx_stylize_sims))
        for file in directory.rglob("*.py")
        if "\n@kernel" in file.read_text()
    }
    assert loaded >= expected > {"vfx_stylize.kernels.march", "vfx_stylize.kernels.grid"}


def test_slow_libraries_are_located_without_being_imported(monkeypatch):
    libraries = ["fileseq", "filelock", "timm", "open_clip_torch"]
    requirements = [*metadata.requires("vfx-stylize"), *(f"{name}>=1" for name in libraries)]
    monkeypatch.setattr(metadata, "requires", lambda _: requirements)
    for module in ("timm", "open_clip"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    results = get_checks()
    assert [results[name].state for name in libraries] == ["ok"] * 4
    assert not {"timm", "open_clip"} & sys.modules.keys()
    monkeypatch.setitem(sys.modules, "open_clip", None)
    assert "open_clip is not found" in get_failures()["open_clip_torch"]


def test_unwritable_kernel_cache_fails(tmp_path, monkeypatch):
    get_checks()
    (tmp_path / "file").touch()
    monkeypatch.setattr(launch.wp.config, "kernel_cache_dir", str(tmp_path / "file"))
    assert "WARP_CACHE_PATH" in get_failures()["kernel cache"]


def test_torch_import_error_is_reported_as_a_failed_check(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9: cannot open shared object file')")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-c", "from vfx_stylize_cli.main import main; main()", "doctor", "--json"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    results = {check["name"]: check for check in json.loads(result.stdout)["checks"]}
    assert result.returncode == 4
    assert "libcudnn" in results["torch"]["found"]
    assert (results["numpy"]["state"], results["weights: vgg"]["state"]) == ("ok", "ok")
