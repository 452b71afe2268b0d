"""The least that a result on a GPU needs, when no array library is there to hold it."""

from typing import Any

import numpy as np

from aiocoll._arrays import dlpack
from aiocoll._arrays.array import Array, Family, Shape
from aiocoll._arrays.dtypes import DType


class DeviceArray:
    """Contiguous GPU memory with a shape and a dtype. It does no arithmetic.

    View it with `torch.from_dlpack`, `cupy.asarray` or any other consumer of DLPack or the CUDA
    array interface. The memory is freed when the last view is dropped. aiocoll makes these;
    the constructor is not public.
    """

    __slots__ = ("__weakref__", "_array")

    def __init__(self, owner: object, address: int, shape: Shape, dtype: DType, device: int):
        self._array = Array(owner, address, shape, None, dtype, Family.OTHER, device=device)

    @property
    def shape(self) -> Shape:
        return self._array.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._array.dtype.numpy

    @property
    def nbytes(self) -> int:
        return self._array.nbytes

    @property
    def device(self) -> int:
        """The index of its GPU."""
        return self._array.device or 0

    @property
    def ptr(self) -> int:
        """The address of its first byte."""
        return self._array.address

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a DeviceArray with no axes has no length")
        return self.shape[0]

    def __getitem__(self, rows: slice) -> "DeviceArray":
        """Return a view of consecutive rows, as in `x[a:b]`."""
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            raise TypeError(f"a DeviceArray takes only a slice of consecutive rows, not {rows!r}")
        chosen, array = range(len(self))[rows], self._array
        # The CUDA array interface wants a null pointer for an empty array.
        address = self.ptr + chosen.start * (self.nbytes // len(self)) if chosen else 0
        shape = len(chosen), *self.shape[1:]
        return DeviceArray(array.owner, address, shape, array.dtype, self.device)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "data": (self.ptr, False),
            "shape": self.shape,
            "strides": None,
            "typestr": self.dtype.str,
            "descr": self.dtype.descr,
            "stream": None,
            "version": 3,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.device

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """Export it. `stream` needs no ordering, since results are complete once awaited."""
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a DeviceArray is exported where it lies, never copied")
        return dlpack.write(self._array, max_version)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device})"
