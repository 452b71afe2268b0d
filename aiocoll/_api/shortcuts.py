"""Teaches the core to repeat a call without Python's checks; see `_native/python/shortcuts.c`."""

import functools
from typing import Any

import numpy as np

from aiocoll._api.operation import LateOperation, Operation
from aiocoll._api.request import Request

_X, _OUT, _NEW, _NONE = range(4)
# The kind, two more arguments that are compared by identity, x and out.
Call = tuple[int, object, object, Any, Any]


def remember(call: Call, request: Request, operation: Operation[Any]) -> None:
    """`operation` has passed all checks, and its call gave no counts, timeout or stream."""
    runtime, source, target = request.runtime, request.source, request.target
    _, first, second, x, out = call
    if (
        not (x is None or type(x) is np.ndarray)
        or (isinstance(operation, LateOperation) and target is None)
        or not isinstance(first, str | int | None)
        or not isinstance(second, int | None)
        or runtime.tally
        or runtime.lent
        or (x is not None and x is out)
    ):
        return
    value = operation._value
    result = _NONE if value is None else _X if value is x else _OUT if value is out else _NEW
    make = functools.partial(np.empty, value.shape, value.dtype) if result == _NEW else None
    roles = _X if source else _NONE, result if target else _NONE, result
    sizes = (array.nbytes if array else 0 for array in (source, target))
    runtime.engine.remember(call, operation._record(), type(operation), make, roles, *sizes)
