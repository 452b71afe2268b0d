"""Waking a thread that waits for a send or a receive.

When a connection fails, Gloo tells the transfers that have yet to start, but not one that is part
of the way: its wait lasts until it times out. `Work::abort` ends that wait, and PyTorch exports it
but does not bind it, so it is called here through its C++ name.
"""

import ctypes
import functools
import logging
from typing import Any

import torch

_CLASSES = [f"N4c10d16ProcessGroupGloo8{kind}Work" for kind in ("Send", "Recv")]
_WORD = ctypes.sizeof(ctypes.c_void_p)


@functools.cache
def _aborts_by_vtable() -> dict[int | None, Any]:
    library = ctypes.CDLL(torch._C.__file__)
    found: dict[int | None, Any] = {}
    for name in _CLASSES:
        table = ctypes.cast(library[f"_ZTV{name}E"], ctypes.c_void_p).value or 0
        # An object points past its table's offset and type information.
        found[table + 2 * _WORD] = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(
            (f"_Z{name}5abortEv", library)
        )
    return found


def _pointer_at(address: int | None) -> int | None:
    return ctypes.c_void_p.from_address(address).value if address else None


def interrupt(transfer: Any) -> None:
    """Make its wait return False, now or when it is called."""
    try:
        if not any(base.__name__ == "pybind11_object" for base in type(transfer).__mro__):
            raise TypeError(f"{type(transfer)} is not pybind11's")
        # pybind11 keeps the C++ object's address right after Python's header.
        work = _pointer_at(id(transfer) + object.__basicsize__)
        abort = _aborts_by_vtable()[_pointer_at(work)]
    except (AttributeError, KeyError, OSError, TypeError) as error:
        logging.getLogger("aiocoll").warning(
            "With PyTorch %s, a transfer that was cut short may not end until stall_timeout: %r",
            torch.__version__,
            error,
        )
    else:
        abort(work)
