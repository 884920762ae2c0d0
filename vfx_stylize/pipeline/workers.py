"""Running a shot's plan on local worker processes, one per task, as a farm would."""

import json
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vfx_stylize import errors
from vfx_stylize.pipeline.file_job import FileJob
from vfx_stylize.pipeline.tasks import Task
from vfx_stylize.settings import get_non_default_values

PROGRESS_PER_FRAME = 100
"""Progress steps per frame or keyframe."""

type EventQueue = queue.SimpleQueue[tuple[_Worker, dict[str, Any] | None]]


@dataclass(eq=False)
class _Worker:
    task: Task
    slot: int
    process: subprocess.Popen[bytes]
    done: int = 0


def run_workers(job: FileJob, frames: Sequence[int], worker_count: int) -> None:
    """Start each task as soon as a slot is free and its dependencies have finished."""
    pending = [task for stage in job.plan_stages(None, frames) for task in stage]
    thread_count, environments = _allocate_slots(job, min(worker_count, len(pending)))
    request: dict[str, Any] = {
        "input": str(job.files.pattern),
        "output": str(job.notes.pattern),
        "settings": get_non_default_values(job.settings) | {"threads": thread_count},
        "retained_keyframes": sorted(keyframe for task in pending for keyframe in task.shared_keyframes),
    }
    running: dict[int, _Worker] = {}
    finished: set[Task] = set()
    events: EventQueue = queue.SimpleQueue()
    job.notes.write_defaults(job.numbers[0], job.defaults)
    job.reporter.set_total(sum(map(_get_progress_weight, pending)))
    try:
        while pending or running:
            for slot in set(range(len(environments))) - set(running):
                if task := next((task for task in pending if task.dependencies <= finished), None):
                    pending.remove(task)
                    task_fields = {"frames": task.frames, "keyframes": sorted(task.shared_keyframes)}
                    running[slot] = _start_worker(task, slot, environments[slot], request | task_fields, events)
            worker, event = events.get()
            if event is not None:
                _handle_event(job, worker, event)
                continue
            if exit_code := _stop_worker(running.pop(worker.slot)):
                description = job.describe_frames(worker.task.frames or worker.task.keyframes)
                cause = f"the worker for {description} ended with exit code {exit_code}"
                raise errors.MachineError("workers", cause, "Run it again, with fewer if memory ran out")
            finished.add(worker.task)
            _handle_event(job, worker, {"fraction": 1})
    finally:
        for worker in running.values():
            _stop_worker(worker)


def _get_progress_weight(task: Task) -> int:
    return PROGRESS_PER_FRAME * max(len(task.keyframes), len(task.frames))


def _allocate_slots(job: FileJob, slot_count: int) -> tuple[int, list[dict[str, str]]]:
    """Return the thread count per worker, and each slot's environment, which exposes one GPU."""
    import torch

    from vfx_stylize.kernels import threads
    from vfx_stylize.kernels.device import use_device

    with use_device(job.settings.device, job.settings.threads) as device:
        thread_count = job.settings.threads or max(1, threads.get_thread_count() // slot_count)
    # Workers get this process's import path, which includes plug-ins.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    if device.type == "cpu":
        return thread_count, [environment] * slot_count
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = (visible.split(",") if visible else list(map(str, range(slot_count))))[: torch.cuda.device_count()]
    return thread_count, [
        environment | {"CUDA_VISIBLE_DEVICES": names[slot % len(names)]} for slot in range(slot_count)
    ]


def _start_worker(
    task: Task, slot: int, environment: dict[str, str], request: dict[str, Any], events: EventQueue
) -> _Worker:
    command = [sys.executable, "-P", "-m", f"{__package__}.worker"]
    process = subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
    worker = _Worker(task, slot, process)

    def relay_events() -> None:
        assert process.stdin
        assert process.stdout
        try:
            process.stdin.write(json.dumps(request).encode() + b"\n")
            for line in process.stdout:
                events.put((worker, json.loads(line)))
        finally:
            process.stdout.close()
            process.wait()
            events.put((worker, None))

    threading.Thread(target=relay_events, daemon=True).start()
    return worker


def _stop_worker(worker: _Worker) -> int:
    """Return the exit code. A worker stops when its stdin closes, which also happens if this process is killed."""
    assert worker.process.stdin
    worker.process.stdin.close()
    return worker.process.wait()


def _handle_event(job: FileJob, worker: _Worker, event: dict[str, Any]) -> None:
    if "error" in event:
        raise getattr(errors, event["error"])(*event["parts"])
    if "notice" in event:
        job.reporter.notify(event["notice"])
    else:
        before, worker.done = worker.done, int(event["fraction"] * _get_progress_weight(worker.task))
        job.reporter.advance(worker.done - before)
