"""The life of one non-blocking NCCL communicator."""

import ctypes
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from aiocoll._backends.nccl import abi, cuda, library


def make_config(fields: Mapping[str, Any]) -> abi.ConfigStruct:
    if "blocking" in fields:
        raise ValueError("nccl_config cannot set 'blocking': communicators are always non-blocking")
    return abi.ConfigStruct(blocking=0, **fields)


def poll_until(is_over: Callable[[], object], check: Callable[[], None]) -> None:
    """Poll ever more slowly. `check` raises to end the wait."""
    started = time.monotonic()
    while not is_over():
        check()
        time.sleep(min(0.005, (time.monotonic() - started) / 8))


def _on_a_spare_thread(context: cuda.Context, name: str, *args: Any) -> None:
    """Make a call that, if it fails, leaves a group open on its thread for good."""
    errors: list[Exception] = []

    def run() -> None:
        try:
            cuda.call("cuCtxSetCurrent", context.handle)
            library.call(name, *args)
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=run, name=f"aiocoll-{name}", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # the interpreter is exiting, so this thread has no later calls to spoil
        run()
    else:
        thread.join()
    if errors:
        raise errors.pop()


class Handle:
    """Its user must see to it that only one call is made at a time."""

    def __init__(self, context: cuda.Context) -> None:
        self._context = context
        # NCCL may write here from a thread of its own, until the communicator is freed.
        self._slot = ctypes.c_void_p()

    @property
    def value(self) -> int:
        return self._slot.value or 0

    def init(self, unique_id: bytes, rank: int, size: int, fields: Mapping[str, Any]) -> None:
        config = make_config(fields)
        for name in fields:
            library.require(f"The config field {name}", abi.CONFIG_FIELDS[name][1])
        identity = abi.UniqueId.from_buffer_copy(unique_id)
        arguments = ctypes.byref(self._slot), size, identity, rank, ctypes.byref(config)
        _on_a_spare_thread(self._context, "ncclCommInitRankConfig", *arguments)

    def settle(self, call: str, check: Callable[[], None]) -> None:
        """Wait for what `call` started in the background."""

        def has_settled() -> bool:
            state = ctypes.c_int()
            library.call("ncclCommGetAsyncError", self.value, ctypes.byref(state))
            if state.value not in (abi.Result.SUCCESS, abi.Result.IN_PROGRESS):
                raise library.failure(call, state.value)
            return state.value == abi.Result.SUCCESS

        poll_until(has_settled, check)

    def finalize(self, check: Callable[[], None]) -> None:
        library.call("ncclCommFinalize", self.value)
        self.settle("ncclCommFinalize", check)

    def destroy(self) -> None:
        try:
            _on_a_spare_thread(self._context, "ncclCommDestroy", self.value)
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
