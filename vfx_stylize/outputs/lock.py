"""An exclusive lock on an output, shared only by writers of the same input and settings.

Each writer publishes a claim file beside the output, and holds an operating-system lock while it runs. A claim whose
lock is free belongs to a killed process, and is removed by the next writer.
"""

import json
import os
import platform
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from vfx_stylize.errors import DiskError, OutputError

PREFIX = ".vfx-stylize-claim-"
WITHDRAWAL_SECONDS = 3.0
"""How long a writer waits for a conflicting claim that is newer than its own to be withdrawn."""


@contextmanager
def lock_output(name: Path, files: Collection[Path], look_key: str) -> Iterator[None]:
    """Lock the sequence or file `name`, of which this job writes `files`. Writers with one `look_key` share it."""
    from filelock import FileLock

    claim_path = name.with_name(f"{PREFIX}{time.time_ns():020d}-{uuid.uuid4().hex}.json")
    names = [name.name, *(path.name for path in files)]
    claim = {"look": look_key, "names": names, "owner": f"process {os.getpid()} on {platform.node()}"}
    lock = FileLock(claim_path.with_suffix(".lock"))
    new_directories = [directory for directory in name.parents if not os.path.exists(directory)]  # noqa: PTH110
    try:
        try:
            name.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire()
            claim_path.write_text(json.dumps(claim))
        except OSError as error:
            cause = f"cannot be written ({error.strerror})"
            raise DiskError(name, cause, "Choose a writable directory that has free space") from error
        deadline = time.monotonic() + WITHDRAWAL_SECONDS
        while conflicts := _find_conflicts(claim_path, claim):
            oldest = min(conflicts)
            if oldest < claim_path or time.monotonic() > deadline:
                cause = f"{conflicts[oldest]['owner']} is writing it with another input or other settings"
                raise OutputError(name, cause, "Wait for that run to end, stop it, or choose another name")
            time.sleep(0.05)
        yield
    finally:
        lock.release()
        _remove_claim(claim_path)
        with suppress(OSError):  # A job that wrote nothing leaves no empty directory.
            for directory in new_directories:
                directory.rmdir()


def _find_conflicts(own_path: Path, own_claim: dict[str, Any]) -> dict[Path, dict[str, Any]]:
    """Return the live claims on the same names for another look. One that is half written will see ours instead."""
    from filelock import FileLock, Timeout

    conflicts = {}
    for path in set(own_path.parent.glob(f"{PREFIX}*.json")) - {own_path}:
        with suppress(OSError, ValueError):
            try:
                with FileLock(path.with_suffix(".lock"), blocking=False):
                    pass
            except Timeout:
                claim = json.loads(path.read_bytes())
                if claim["look"] != own_claim["look"] and not set(claim["names"]).isdisjoint(own_claim["names"]):
                    conflicts[path] = claim
            else:
                _remove_claim(path)
    return conflicts


def _remove_claim(path: Path) -> None:
    for file in (path, path.with_suffix(".lock")):
        with suppress(OSError):
            file.unlink()
