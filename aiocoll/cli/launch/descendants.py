"""Finds and ends all that the ranks started, even processes that left their session."""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Set
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36
# Long enough for a helper such as multiprocessing's resource tracker to clean up.
_TIME_TO_TIDY = 1.0
# A process that belongs to another user, or is stuck in a driver, cannot be ended.
_TIME_TO_DIE = 10.0


def adopt_orphans() -> None:
    """Become the parent of each descendant whose own parent ends."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def children() -> set[int]:
    found: set[int] = set()
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return found
    # Not all kernels have /proc/PID/task/TID/children.
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            after_command = Path("/proc", name, "stat").read_bytes().rpartition(b")")[2]
            if int(after_command.split()[1]) == os.getpid():
                found.add(int(name))
    return found


def end_all(sparing: Set[int] = frozenset()) -> None:
    """End a generation at a time. Only children are signalled, since their ids cannot be reused."""
    start = time.monotonic()
    asked: set[int] = set()
    while (left := children() - sparing) and (waited := time.monotonic() - start) < _TIME_TO_DIE:
        for pid in left:
            with contextlib.suppress(PermissionError):
                if waited > _TIME_TO_TIDY:
                    os.kill(pid, signal.SIGKILL)
                elif pid not in asked:
                    os.kill(pid, signal.SIGTERM)
        asked |= left
        time.sleep(0.01)
        for pid in left:
            os.waitpid(pid, os.WNOHANG)
