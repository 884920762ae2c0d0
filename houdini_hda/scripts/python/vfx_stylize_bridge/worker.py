"""The client of the persistent worker process. Requests and events are JSON lines on its stdin and stdout."""

import atexit
import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import hou

from vfx_stylize_bridge.environment import PYTHON_FLAGS, strip_houdini_environment
from vfx_stylize_bridge.errors import BridgeError

PYTHON_VARIABLE = "VFX_STYLIZE_PYTHON"
PROTOCOL = 2
STOP_TIMEOUT = 1.5
"""Seconds that a worker has to cancel its job, or to exit, before it is killed."""
POLL_INTERVAL = 0.1


def get_python_path() -> str:
    path = os.environ.get(PYTHON_VARIABLE, "")
    if not os.path.isfile(path):  # noqa: PTH113
        cause = f"names {path}, which does not exist" if path else "is not set"
        raise BridgeError(f"{PYTHON_VARIABLE} {cause}. Run `vfx-stylize houdini install`, and restart Houdini.")
    return path


@dataclass(frozen=True)
class Call:
    """A request to the worker, which usually names a function of the public API."""

    name: str
    arguments: list[Any]
    options: dict[str, Any] = field(default_factory=dict)


class Worker:
    """A worker subprocess. It exits when its stdin closes, including when Houdini crashes."""

    def __init__(self) -> None:
        self.events: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [get_python_path(), *PYTHON_FLAGS, "-m", "vfx_stylize_cli.houdini_worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=strip_houdini_environment(os.environ),
            start_new_session=sys.platform != "win32",
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        self._reader = threading.Thread(target=self._read_events, daemon=True)
        self._reader.start()
        _live_workers.add(self)

    def send(self, message: dict[str, Any]) -> None:
        """Write errors are ignored, since `_read_events` reports a dead worker with an "exited" event."""
        assert self.process.stdin
        with suppress(OSError, ValueError):
            self.process.stdin.write(json.dumps(message).encode() + b"\n")
            self.process.stdin.flush()

    def stop(self) -> None:
        assert self.process.stdin
        with suppress(OSError):
            self.process.stdin.close()
        try:
            self.process.wait(STOP_TIMEOUT)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self._reader.join(STOP_TIMEOUT)
        _live_workers.discard(self)

    def _read_events(self) -> None:
        assert self.process.stdout
        with self.process.stdout as lines, self._log as log:
            for line in lines:
                # A site's start-up script may print to stdout before the worker redirects it.
                if line.startswith(b'{"event"') and line.endswith(b"\n"):
                    self.events.put(json.loads(line))
            code = self.process.wait()
            log.seek(0)
            log_tail = log.read()[-1500:].decode(errors="replace").strip()
            self.events.put({"event": "exited", "code": code, "log": log_tail})


_live_workers: set[Worker] = set()
_idle_workers: list[Worker] = []


class Task:
    """One call, on the idle worker or else a new one, so that a draft never waits for a background save."""

    def __init__(self, call: Call) -> None:
        self.fraction_done, self.finished, self._accepted = 0.0, False, False
        self.notices: list[str] = []
        self.result: Any = None
        self._request = {"protocol": PROTOCOL, "directory": str(Path.cwd()), **vars(call)}
        try:
            self._worker, self._can_retry = _idle_workers.pop(), True
        except IndexError:
            self._worker, self._can_retry = Worker(), False
        self._worker.send(self._request)

    def poll(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds and return `finished`. Raise BridgeError if the call failed."""
        deadline = time.monotonic() + timeout
        with suppress(queue.Empty):
            while not self.finished:
                self._handle_event(self._worker.events.get(timeout=max(0, deadline - time.monotonic())))
        return self.finished

    def cancel(self) -> None:
        """Cancel the call. The worker is reused if it replies within STOP_TIMEOUT, and is stopped otherwise."""
        if not self.finished:
            self._can_retry = False
            self._worker.send({"cancel": True})
            with suppress(BridgeError):
                self.poll(STOP_TIMEOUT)
        if not self.finished:
            self.finished = True
            self._worker.stop()

    def _handle_event(self, event: dict[str, Any]) -> None:
        kind = event["event"]
        if kind == "accepted":
            self._accepted = True
        elif kind == "progress":
            self.fraction_done = event["done"] / max(event["total"], 1)
        elif kind == "notice":
            self.notices.append(event["text"])
        elif kind == "exited":
            self._worker.stop()
            if self._accepted or not self._can_retry:
                self.finished = True
                remedy = "Cook again to start another; if memory ran out, lower --detail."
                raise BridgeError(f"The worker ended with code {event['code']}. {remedy}\n{event['log']}".strip())
            # The idle worker exited before it accepted the request.
            self._worker, self._can_retry = Worker(), False
            self._worker.send(self._request)
        elif kind in ("done", "error"):
            self.finished, self.result = True, event.get("result")
            if event.get("is_fatal") or _idle_workers:
                self._worker.stop()
            else:
                _idle_workers.append(self._worker)
            if kind == "error":
                raise BridgeError(event["text"])


@atexit.register
def stop_workers() -> None:
    _idle_workers.clear()
    for worker in list(_live_workers):
        worker.stop()


def run_call(call: Call, label: str) -> Task:
    """Run `call` to completion behind a progress bar. Esc cancels it and raises hou.OperationInterrupted."""
    task = Task(call)
    try:
        with hou.InterruptableOperation(label, open_interrupt_dialog=True) as operation:
            while not task.poll(POLL_INTERVAL):
                operation.updateProgress(task.fraction_done)
    finally:
        task.cancel()
    return task


def iter_with_progress(frames: Sequence[int], operation: hou.InterruptableOperation) -> Iterator[int]:
    for index, frame in enumerate(frames):
        operation.updateProgress(index / len(frames))
        yield frame
