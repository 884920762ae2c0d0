"""The worker process of a Houdini session. It persists between cooks, so PyTorch is imported once.

It reads one JSON request per line and replies with events: accepted, any progress and notice, then done or error.
It exits when stdin closes, or after the idle timeout, which releases all GPU memory.
"""

import _thread
import json
import os
import queue
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, is_dataclass
from typing import IO, Any

import vfx_stylize
from vfx_stylize import encoded
from vfx_stylize.pipes import detach_standard_pipes
from vfx_stylize_cli.process import configure_process

PROTOCOL = 2
_IDLE_VARIABLE, _DEFAULT_IDLE_SECONDS = "VFX_STYLIZE_IDLE_SECONDS", 300
_CLEANUP_SECONDS = 1.0
"""How long an interrupted job has to delete its partial file before the process exits."""
_SHELL_SAFE = re.compile(r"[\w./:=,+-]+", re.ASCII)
_PLANNERS: dict[str, Callable[..., vfx_stylize.Job]] = {
    "stylize": vfx_stylize.plan,
    "apply": vfx_stylize.plan_apply,
    "train": vfx_stylize.plan_training,
}


def _plan_job(name: str, arguments: list[Any], options: dict[str, Any], on_notice: Any) -> vfx_stylize.Job:
    return _PLANNERS[name](*arguments, on_notice=on_notice, **options)


def _serialize_stage(stage: vfx_stylize.Stage) -> dict[str, Any]:
    arguments = [text if _SHELL_SAFE.fullmatch(text) else encoded(text) for text in stage.arguments]
    return asdict(stage) | {"arguments": arguments}


def _dispatch_call(name: str, arguments: list[Any], options: dict[str, Any], callbacks: dict[str, Any]) -> Any:
    on_notice = callbacks["on_notice"]
    match name, arguments:
        case "stylize" | "apply" | "train" | "preview", _:
            return getattr(vfx_stylize, name)(*arguments, **options, **callbacks)
        case "check_output" | "info" | "status", _:
            return getattr(vfx_stylize, name)(*arguments, **options)
        case "check", [settings]:
            return vfx_stylize.Settings.from_mapping(settings)
        case "farm", [call_name, files, settings]:
            return vfx_stylize.farm(_plan_job(call_name, files, settings, on_notice), on_notice=on_notice, **options)
        case "stages", [call_name, files, settings]:
            return list(map(_serialize_stage, _plan_job(call_name, files, settings, on_notice).stages))
    raise ValueError(f"unknown call {name!r} with {len(arguments)} arguments")


def _serve_request(request: dict[str, Any], send_event: Callable[..., None], cancelled: threading.Event) -> None:
    def send_unless_cancelled(event: str, **fields: Any) -> None:
        if cancelled.is_set():
            raise vfx_stylize.Cancelled
        send_event(event, **fields)

    callbacks = {
        "on_progress": lambda step: send_unless_cancelled("progress", done=step.done, total=step.total),
        "on_notice": lambda text: send_unless_cancelled("notice", text=text),
    }
    if request.get("protocol") != PROTOCOL:
        remedy = "Run `vfx-stylize houdini install`, and restart Houdini."
        send_event("error", text=f"The assets are from a different release. {remedy}")
        return
    send_event("accepted")
    try:
        os.chdir(request["directory"])
        send_event("done", result=_dispatch_call(request["name"], request["arguments"], request["options"], callbacks))
    except vfx_stylize.Cancelled:
        send_event("error", text="The job was cancelled.")
    except vfx_stylize.StylizeError as error:
        send_event("error", text=str(error))
    except MemoryError:
        send_event("error", text="Out of memory. Lower --detail, or use a machine with more.", is_fatal=True)
    except Exception as error:
        send_event("error", text=f"vfx-stylize failed: {error!r}\n{traceback.format_exc()}", is_fatal=True)


def _read_requests(pipe: IO[bytes], requests: queue.SimpleQueue[Any]) -> None:
    cancelled = threading.Event()
    with suppress(OSError, ValueError):
        for message in map(json.loads, pipe):
            if message.get("cancel"):
                cancelled.set()
            else:
                requests.put((message, cancelled := threading.Event()))
    requests.put(None)
    _thread.interrupt_main()
    time.sleep(_CLEANUP_SECONDS)
    os._exit(0)


def _serialize_value(value: Any) -> Any:
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else str(value)


def main() -> None:
    configure_process()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Houdini may start the worker with SIGINT ignored
    idle_seconds = float(os.environ.get(_IDLE_VARIABLE) or _DEFAULT_IDLE_SECONDS)
    (request_pipe, event_pipe), requests = detach_standard_pipes(), queue.SimpleQueue[Any]()

    def send_event(event: str, **fields: Any) -> None:
        event_pipe.write(b"\n" + json.dumps({"event": event, **fields}, default=_serialize_value).encode() + b"\n")
        event_pipe.flush()

    with suppress(queue.Empty, KeyboardInterrupt, BrokenPipeError):
        threading.Thread(target=_read_requests, args=(request_pipe, requests), daemon=True).start()
        while queued := requests.get(timeout=idle_seconds):
            _serve_request(queued[0], send_event, queued[1])
            if torch := sys.modules.get("torch"):
                torch.cuda.empty_cache()
    os._exit(0)  # A normal exit would block on the thread that is reading the pipe.


if __name__ == "__main__":
    main()
