"""Allocates, fills and reads arrays in each kind of memory."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiocoll import Communicator, DeviceArray
from aiocoll._backends.nccl import cuda


async def allocate(comm: Communicator, memory: str, count: int, dtype: np.dtype[Any]) -> Any:
    if memory == "plain":
        return np.empty(count, dtype)
    return await comm.empty(count, dtype, device=memory == "device")


@contextlib.contextmanager
def _on_device_of(array: DeviceArray) -> Iterator[None]:
    context = cuda.Context(array.device)
    try:
        with context.current():
            yield
    finally:
        context.release()


def fill(array: Any, values: NDArray[Any]) -> None:
    if not isinstance(array, DeviceArray):
        array[:] = values
        return
    with _on_device_of(array):
        cuda.call("cuMemcpyHtoD", array.ptr, values.ctypes.data, array.nbytes)
        # A copy from pageable memory returns before the data has arrived.
        cuda.call("cuStreamSynchronize", 0)


def read(array: Any) -> NDArray[Any]:
    if not isinstance(array, DeviceArray):
        return np.asarray(array)
    values = np.empty(array.shape, array.dtype)
    with _on_device_of(array):
        cuda.call("cuMemcpyDtoH", values.ctypes.data, array.ptr, array.nbytes)
    return values
