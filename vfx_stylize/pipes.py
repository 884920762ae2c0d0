"""The message pipes of a worker process."""

import os
from typing import IO


def detach_standard_pipes() -> tuple[IO[bytes], IO[bytes]]:
    """Return private duplicates of standard input and output, and point those at the null device and standard error.

    Libraries then cannot print into the protocol. On Windows, loading one would also block on a pending read of stdin.
    """
    pipes = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return pipes
