"""aiocoll on NCCL, and plain NCCL calls as nccl-tests makes them. Both use registered memory."""

import asyncio
import ctypes
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver

from aiocoll import nccl
from benchmarks.compare.data import Array
from benchmarks.compare.libraries import Call, Library
from benchmarks.compare.libraries.ours import Aiocoll
from benchmarks.compare.plan import Contender


def _cuda(outcome: tuple[Any, ...]) -> Any:
    status, *values = outcome
    if status:
        raise RuntimeError(f"CUDA failed: {status!r}")
    return values[0] if values else None


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"NCCL failed: {nccl.Result(status).name}")


def _use_gpu(rank: int) -> None:
    _cuda(driver.cuInit(0))
    device = _cuda(driver.cuDeviceGet(rank % _cuda(driver.cuDeviceGetCount())))
    _cuda(driver.cuCtxSetCurrent(_cuda(driver.cuDevicePrimaryCtxRetain(device))))


def _nccl_version() -> str:
    return f"NCCL {'.'.join(map(str, nccl.version()))}"


class OnDevice(Library):
    in_flight = 20

    def read(self, array: Any) -> Array:
        values = np.empty(array.shape, array.dtype)
        _cuda(driver.cuMemcpyDtoH(values.ctypes.data, array.ptr, values.nbytes))
        return values

    def write(self, array: Any, fill: Callable[[Array], object]) -> None:
        fill(values := np.empty(array.shape, array.dtype))
        _cuda(driver.cuMemcpyHtoD(array.ptr, values.ctypes.data, values.nbytes))
        # A copy from pageable memory returns before the data has arrived.
        _cuda(driver.cuStreamSynchronize(0))


class AiocollNccl(OnDevice, Aiocoll):
    backend = "nccl"

    async def open(self) -> None:
        await super().open()
        _use_gpu(self.rank)
        self.version += f", {_nccl_version()}"

    def burst(self, call: Call, count: int) -> Call:
        async def burst() -> None:
            for work in [call() for _ in range(count)]:
                await work

        return burst


@dataclass
class _Buffer:
    ptr: int
    shape: tuple[int]
    dtype: np.dtype[Any]


class PlainNccl(OnDevice):
    async def open(self) -> None:
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.version = _nccl_version()
        _use_gpu(self.rank)
        path = Path(os.environ["COMPARE_DIRECTORY"], "unique-id")
        if self.rank == 0:
            path.with_suffix(".new").write_bytes(nccl.unique_id())
            path.with_suffix(".new").rename(path)
        while not path.exists():
            await asyncio.sleep(0.01)
        unique_id, self._comm = nccl.UniqueId.from_buffer_copy(path.read_bytes()), ctypes.c_void_p()
        _check(nccl.raw.ncclCommInitRank(ctypes.byref(self._comm), self.size, unique_id, self.rank))
        self._stream = _cuda(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._frees: list[Callable[[], object]] = []
        self._token = await self.allocate(None, 1, np.dtype(np.float32))

    async def close(self) -> None:
        for free in self._frees:
            free()
        _check(nccl.raw.ncclCommDestroy(self._comm))

    async def allocate(self, contender: Contender | None, count: int, dtype: np.dtype[Any]) -> Any:
        raw, nbytes = nccl.raw, count * dtype.itemsize
        address, registration = ctypes.c_void_p(), ctypes.c_void_p()
        _check(raw.ncclMemAlloc(ctypes.byref(address), nbytes))
        _check(raw.ncclCommRegister(self._comm, address, nbytes, ctypes.byref(registration)))

        def free() -> None:
            if registration:
                _check(raw.ncclCommDeregister(self._comm, registration))
            _check(raw.ncclMemFree(address))

        buffer = _Buffer(address.value or 0, (count,), dtype)
        self._frees.append(weakref.finalize(buffer, free))
        return buffer

    def call(self, contender: Contender, op: str, x: Any, out: Any, peer: int) -> Call:
        if op == "barrier":
            op, x = "all_reduce", self._token
        raw, where = nccl.raw, (self._comm, int(self._stream))
        source, target = x.ptr, (out or x).ptr
        count, part, add = x.shape[0], x.shape[0] // self.size, nccl.Op.SUM
        kind = nccl.DataType[x.dtype.name.upper()]

        def all_to_all() -> int:
            _check(raw.ncclGroupStart())
            for rank in range(self.size):
                offset = rank * part * x.dtype.itemsize
                _check(raw.ncclSend(source + offset, part, kind, rank, *where))
                _check(raw.ncclRecv(target + offset, part, kind, rank, *where))
            return raw.ncclGroupEnd()

        return {
            "all_reduce": lambda: raw.ncclAllReduce(source, target, count, kind, add, *where),
            "all_gather": lambda: raw.ncclAllGather(source, target, count, kind, *where),
            "reduce_scatter": lambda: raw.ncclReduceScatter(
                source, target, part, kind, add, *where
            ),
            "broadcast": lambda: raw.ncclBroadcast(source, target, count, kind, peer, *where),
            "all_to_all": all_to_all,
            "send": lambda: raw.ncclSend(source, count, kind, peer, *where),
            "recv": lambda: raw.ncclRecv(target, count, kind, peer, *where),
        }[op]

    def burst(self, call: Call, count: int) -> Call:
        def burst() -> None:
            for _ in range(count):
                _check(call())
            _cuda(driver.cuStreamSynchronize(self._stream))

        return burst
