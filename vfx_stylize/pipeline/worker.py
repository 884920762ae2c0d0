"""A process that `workers` starts. It reads one request and writes events, each as a line of JSON."""

import _thread
import json
import os
import signal
import sys
import threading
from typing import Any

from vfx_stylize.errors import StylizeError
from vfx_stylize.pipeline.file_job import FileJob
from vfx_stylize.pipes import detach_standard_pipes
from vfx_stylize.progress import ProgressReporter
from vfx_stylize.settings import Settings
from vfx_stylize.sources.shot_files import ShotFiles


def main() -> None:
    requests, events = detach_standard_pipes()
    request = json.loads(requests.readline())

    def send_event(**event: Any) -> None:
        events.write(json.dumps(event).encode() + b"\n")
        events.flush()

    def stop_on_end_of_input() -> None:
        os.read(requests.fileno(), 1)
        _thread.interrupt_main(signal.SIGTERM)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    threading.Thread(target=stop_on_end_of_input, daemon=True).start()
    reporter = ProgressReporter(
        lambda progress: send_event(fraction=progress.done / progress.total), lambda text: send_event(notice=text)
    )
    try:
        files, settings = ShotFiles.from_pattern(request["input"]), Settings(**request["settings"])
        job = FileJob(files, request["output"], settings, reporter)
        job.run_frames(request["frames"], request["keyframes"], set(request["retained_keyframes"]))
    except StylizeError as error:
        send_event(error=type(error).__name__, parts=[str(error.subject), error.cause, error.remedy])
        sys.exit(1)
    except BrokenPipeError:
        os._exit(1)


if __name__ == "__main__":
    main()
