"""The worker's process and its environment. None of these loads PyTorch."""

import ntpath
import os
import posixpath
import subprocess
import sys
import time
from pathlib import Path

import pytest

import volume_fixtures
from vfx_stylize_bridge import worker
from vfx_stylize_bridge.environment import strip_houdini_environment
from vfx_stylize_bridge.errors import BridgeError
from vfx_stylize_bridge.worker import Call, Task

CHECK = Call("check", [{"seed": 7}])
BLOCKING_WORKER = """
import vfx_stylize
from vfx_stylize_cli.houdini_worker import main
vfx_stylize.info = lambda path: open(path).read()
main()
"""
"""A worker whose `info` blocks on a named pipe, and so never checks for cancellation."""
needs_named_pipes = pytest.mark.skipif(sys.platform == "win32", reason="the job is held up by a named pipe")


@pytest.fixture(autouse=True)
def isolated_workers(monkeypatch):
    """Isolate these tests from the worker that the other tests share."""
    monkeypatch.setenv("VFX_STYLIZE_PYTHON", sys.executable)
    monkeypatch.setattr(worker, "_idle_workers", [])
    monkeypatch.setattr(worker, "_live_workers", set())
    yield
    worker.stop_workers()


def run_task(call):
    task = Task(call)
    while not task.poll(1):
        pass
    return task


def get_idle_process():
    (idle,) = worker._idle_workers
    return idle.process


@pytest.mark.parametrize(
    ("path_module", "houdini", "houdini_path", "other_path"),
    [
        (posixpath, "/opt/hfs21.0", "/opt/hfs21.0/dsolib", "/opt/hfs21.0-tools/lib"),
        (ntpath, "C:/Apps/Houdini 21.0", r"c:\apps\HOUDINI 21.0\bin", r"C:\Windows\System32"),
        (
            posixpath,
            "/Apps/H21/Frameworks/Houdini.framework/Versions/21.0/Resources",
            "/Apps/H21/Frameworks/Houdini.framework/Versions/21.0/Libraries",
            "/opt/brew/lib",
        ),
    ],
)
def test_houdini_paths_are_stripped_from_the_environment(path_module, houdini, houdini_path, other_path):
    kept = {"HFS": houdini, "CUDA_VISIBLE_DEVICES": "1", "SystemRoot": "C:", "VFX_STYLIZE_WEIGHTS": "/weights"}
    dropped = {"PYTHONHOME": houdini_path, "LD_PRELOAD": f"{houdini_path}/a.so"}
    dropped |= {"PYTHONPATH": other_path, "PXR_PLUGINPATH_NAME": other_path}
    search_path = path_module.pathsep.join([houdini_path, other_path])
    mixed = dict.fromkeys(["Path", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH"], search_path)
    assert strip_houdini_environment(kept | dropped | mixed, path_module) == kept | dict.fromkeys(mixed, other_path)


def test_worker_survives_errors_and_restarts_after_a_crash(tmp_path, monkeypatch):
    (tmp_path / "json.py").write_text("raise SystemExit('the wrong json')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONHOME", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert run_task(CHECK).result["seed"] == 7
    first = get_idle_process()
    with pytest.raises(BridgeError, match=r"^seed: -1 is out of range"):
        run_task(Call("check", [{"seed": -1}]))
    volume_fixtures.write_shot(tmp_path / "é", 1)
    assert run_task(Call("info", ["é/smoke.####.vdb"])).result["frame"] == 1
    assert get_idle_process() is first
    first.kill()
    assert run_task(CHECK).result["seed"] == 7
    assert get_idle_process() is not first


def test_unexpected_exception_is_reported_and_stops_the_worker():
    with pytest.raises(BridgeError, match=r"vfx-stylize failed(?s:.*)Traceback"):
        run_task(Call("info", []))
    assert not worker._live_workers


def test_missing_package_or_python_raises_a_bridge_error(monkeypatch):
    monkeypatch.setattr(worker, "PYTHON_FLAGS", ("-I", "-S"))
    with pytest.raises(BridgeError, match=r"ended with code 1(?s:.*)No module named 'vfx_stylize_cli'"):
        run_task(CHECK)
    monkeypatch.delenv("VFX_STYLIZE_PYTHON")
    with pytest.raises(BridgeError, match="houdini install"):
        run_task(CHECK)


def test_idle_worker_exits_and_is_replaced(monkeypatch):
    monkeypatch.setenv("VFX_STYLIZE_IDLE_SECONDS", "0.5")
    run_task(CHECK)
    assert get_idle_process().wait() == 0
    assert run_task(CHECK).result["seed"] == 7


@needs_named_pipes
def test_worker_that_ignores_cancellation_is_stopped(tmp_path, monkeypatch):
    os.mkfifo(fifo := tmp_path / "slow.vdb")
    monkeypatch.setattr(worker, "PYTHON_FLAGS", ("-c", BLOCKING_WORKER))
    monkeypatch.setattr(worker, "STOP_TIMEOUT", 0.1)
    task = Task(Call("info", [str(fifo)]))
    (busy,) = worker._live_workers
    with fifo.open("wb"):
        task.cancel()
        assert busy.process.poll() is not None
    assert not worker._idle_workers


@needs_named_pipes
def test_busy_worker_exits_when_houdini_crashes(tmp_path):
    """The worker blocks reading `fifo`. When it exits, writing to `fifo` raises BrokenPipeError."""
    os.mkfifo(fifo := tmp_path / "slow.vdb")
    code = """
import sys, types
sys.modules["hou"] = hou = types.ModuleType("hou")
hou.__getattr__ = lambda name: object
from vfx_stylize_bridge import worker
worker.PYTHON_FLAGS = ("-c", sys.argv[1])
worker.Task(worker.Call("info", [sys.argv[2]])).poll(1e6)
"""
    environment = os.environ | {"PYTHONPATH": str(Path(worker.__file__).parents[1])}
    houdini = subprocess.Popen([sys.executable, "-c", code, BLOCKING_WORKER, fifo], env=environment)
    with fifo.open("wb", buffering=0) as pipe:
        houdini.kill()
        houdini.wait()
        with pytest.raises(BrokenPipeError):  # noqa: PT012
            for _ in range(6000):
                pipe.write(b" ")
                time.sleep(0.05)
