"""Appends finished operations to a trace that all ranks share, in the JSON that Perfetto opens."""

import fcntl
import itertools
import json
import logging
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from aiocoll._backends.records import unpack_call

if TYPE_CHECKING:
    from aiocoll._backends.runtime import Runtime

_START, _END = b'{"aiocoll":1,"traceEvents":[\n', b"\n]}\n"
_numbers = itertools.count()


class Trace:
    def __init__(self, path: str, runtime: "Runtime") -> None:
        self._path: str | None = os.path.abspath(path)
        self._communicator = f"rank {runtime.rank} of {runtime.size}"
        # Wall time, so that hosts line up as well as their clocks do.
        self._offset = time.time_ns() - time.monotonic_ns()
        name = f"{self._communicator} on {os.uname().nodename}"
        self._unwritten = [{"ph": "M", "name": "process_name", "args": {"name": name}}]
        if runtime.parent:
            self._unwritten.clear()

    def _events(self, work: Any) -> Iterator[dict[str, Any]]:
        call = unpack_call(work._record())
        issued, matched, finished, nbytes = work._timing()
        details = {
            "call": str(call),
            "bytes": nbytes,
            "communicator": self._communicator + work._scope.where,
            "failed": bool(work._outcome()),
        }
        common = {"cat": "aiocoll", "id2": {"local": hex(next(_numbers))}}
        for phase, name, at in (
            ("b", call.name, issued),
            ("b", "waiting for peers", issued),
            ("e", "waiting for peers", matched or finished),
            ("e", call.name, finished),
        ):
            event = {"ph": phase, "name": name, "ts": (at + self._offset) // 1000, **common}
            yield event | {"args": details} if (phase, name) == ("b", call.name) else event

    def add(self, works: list[Any]) -> None:
        if self._path is None:
            return
        events = [*self._unwritten, *(event for work in works for event in self._events(work))]
        self._unwritten.clear()
        whose = {"pid": os.getpid(), "tid": os.getpid()}
        try:
            _append(self._path, ",\n".join(json.dumps(event | whose) for event in events).encode())
        except OSError as error:
            logging.getLogger("aiocoll").error("Stopped tracing to %s: %s", self._path, error)
            self._path = None


def _append(path: str, events: bytes) -> None:
    """The file is whole JSON after each write."""
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not (start := file.read(len(_START))):
            file.write(_START + events + _END)
            return
        if start != _START:
            raise OSError("it exists and is not a trace of aiocoll's, so it is left alone")
        # After a rank was killed in mid-write, go back to the last whole event.
        tail_at = file.seek(max(0, file.seek(0, os.SEEK_END) - 2**16))
        tail = file.read()
        keep = len(tail) - len(_END) if tail.endswith(_END) else tail.rfind(b",\n")
        file.seek(tail_at + keep if keep > 0 else len(_START))
        file.write(b",\n" * (keep > 0) + events + _END)
        file.truncate()
