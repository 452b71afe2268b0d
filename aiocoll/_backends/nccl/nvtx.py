"""Finds NVTX, so that a profiler shows each launch as a range."""

import contextlib
import ctypes
import functools
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_LIBRARIES = ("libnvtx3interop.so.1", "libnvToolsExt.so.1")


def _candidates() -> Iterator[str]:
    yield from _LIBRARIES
    for entry in sys.path:
        for name in _LIBRARIES:
            yield from map(str, Path(entry).glob(f"nvidia/*/lib/{name}"))


@functools.cache
def functions() -> tuple[int, int]:
    """Return the addresses of `nvtxRangePushA` and `nvtxRangePop`, or zeros."""
    # Profilers set this. Without one, the calls would do nothing.
    if not os.environ.get("NVTX_INJECTION64_PATH"):
        return 0, 0
    for path in _candidates():
        with contextlib.suppress(OSError, AttributeError):
            library = ctypes.CDLL(path)
            push, pop = library.nvtxRangePushA, library.nvtxRangePop
            return tuple(ctypes.cast(each, ctypes.c_void_p).value for each in (push, pop))  # type: ignore[return-value]
    logging.getLogger("aiocoll").warning(
        "A profiler is attached, but launches get no ranges: %s was not found. "
        "`pip install nvidia-nvtx` provides it",
        _LIBRARIES[0],
    )
    return 0, 0
