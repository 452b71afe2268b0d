"""The life of one non-blocking NCCL communicator."""

import ctypes
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from aiocoll._backends.nccl import abi, cuda, library


def make_config(fields: Mapping[str, Any]) -> abi.ConfigStruct:
    if "blocking" in fields:
        raise ValueError("nccl_config cannot set 'blocking': communicators are always non-blocking")
    if fields.get("splitShare"):
        raise ValueError(
            "nccl_config cannot set 'splitShare': aborting one of the communicators that share "
            "would end the others' kernels unnoticed"
        )
    return abi.ConfigStruct(blocking=0, **fields)


def poll_until(is_over: Callable[[], object], check: Callable[[], None]) -> None:
    """Poll ever more slowly. `check` raises to end the wait."""
    started = time.monotonic()
    while not is_over():
        check()
        time.sleep(min(0.005, (time.monotonic() - started) / 8))


def _on_spare_threads(calls: Iterable[Callable[[], None]]) -> None:
    errors: list[Exception] = []

    def run(call: Callable[[], None]) -> None:
        try:
            call()
        except Exception as error:
            errors.append(error)

    threads = []
    for call in calls:
        thread = threading.Thread(target=run, args=[call], name="aiocoll-call", daemon=True)
        try:
            thread.start()
            threads.append(thread)
        except RuntimeError:  # the interpreter is exiting
            run(call)
    for thread in threads:
        thread.join()
    if errors:
        raise errors.pop()


class Handle:
    """Its user must see to it that only one call is made at a time."""

    def __init__(self, context: cuda.Context, value: int | None = None) -> None:
        self._context = context
        self._unclaimed = threading.Lock()
        # NCCL may write here from a thread of its own, until the communicator is freed.
        self._slot = ctypes.c_void_p(value)

    def claim(self) -> bool:
        """Return True to the first who asks, who must then end the communicator."""
        return self._unclaimed.acquire(blocking=False)

    @property
    def value(self) -> int:
        return self._slot.value or 0

    def init(self, unique_id: bytes, rank: int, size: int, fields: Mapping[str, Any]) -> None:
        config = make_config(fields)
        for name in fields:
            library.require(f"The config field {name}", abi.CONFIG_FIELDS[name][1])
        identity = abi.UniqueId.from_buffer_copy(unique_id)
        arguments = ctypes.byref(self._slot), size, identity, rank, ctypes.byref(config)
        # Before 2.27 its job lives in this thread's own storage, so the thread must stay.
        library.call("ncclCommInitRankConfig", *arguments)

    def settle(self, call: str, check: Callable[[], None]) -> None:
        """Wait for what `call` started in the background."""

        def has_settled() -> bool:
            state = ctypes.c_int()
            library.call("ncclCommGetAsyncError", self.value, ctypes.byref(state))
            if state.value not in (abi.Result.SUCCESS, abi.Result.IN_PROGRESS):
                raise library.failure(call, state.value)
            return state.value == abi.Result.SUCCESS

        poll_until(has_settled, check)
        # Before 2.26 a poll leaves the finished job uncollected, but this call collects it.
        library.call("ncclCommCount", self.value, ctypes.byref(ctypes.c_int()))

    def destroy(self) -> None:
        def call() -> None:
            cuda.call("cuCtxSetCurrent", self._context.handle)
            library.call("ncclCommDestroy", self.value)

        try:
            # If it fails, it leaves a group open on its thread, which would swallow the abort.
            _on_spare_threads([call])
        except Exception:
            self.abort()
            raise
        self._slot.value = None

    def abort(self) -> None:
        if self.value:
            try:
                library.call("ncclCommAbort", self.value)
            finally:
                self._slot.value = None


def abort_together(handles: list[Handle]) -> None:
    if len(handles) == 1:
        handles[0].abort()
    else:
        _on_spare_threads(handle.abort for handle in handles)


class SplitRequest(ctypes.Structure):
    """What the launcher needs for `ncclCommSplit`; see `_native/nccl/launcher.h`."""

    _fields_ = (
        ("color", ctypes.c_int),
        ("key", ctypes.c_int),
        ("config", ctypes.POINTER(abi.ConfigStruct)),
        ("child", ctypes.c_void_p),
    )
