"""What a user's own CUDA code would do, on a real GPU or on the stand-ins."""

import contextlib
import ctypes
import functools

import numpy as np
from numpy.testing import assert_array_equal

from aiocoll._arrays.describe import describe
from tests.harness import on_ranks
from tests.standins import control

on_nccl = functools.partial(on_ranks, backends=["nccl"])
# Long enough that work which fails to wait for it comes first. No test needs it to be short.
A_WHILE = 0.05
LEGACY_STREAM, PER_THREAD_STREAM = 1, 2


def cuda(name, *args):
    from cuda.bindings import driver

    status, *outputs = getattr(driver, name)(*args)
    assert status == 0, f"{name}: {status!r}"
    return outputs[0] if outputs else None


class Gpu(contextlib.ExitStack):
    """Makes a device current, and frees what it has made when its block ends."""

    def __init__(self, index):
        super().__init__()
        self.index = index
        cuda("cuInit", 0)
        device = cuda("cuDeviceGet", index)
        self._context = cuda("cuDevicePrimaryCtxRetain", device)
        self.callback(cuda, "cuDevicePrimaryCtxRelease", device)
        cuda("cuCtxPushCurrent", self._context)
        self.callback(cuda, "cuCtxPopCurrent")
        self._copier = self.stream()

    def stream(self):
        """Return a stream that is ordered after no other."""
        stream = int(cuda("cuStreamCreate", 1))
        self.callback(cuda, "cuStreamDestroy", stream)
        return stream

    def allocate(self, nbytes, managed=False):
        if not nbytes:
            return 0
        call = ("cuMemAllocManaged", nbytes, 1) if managed else ("cuMemAlloc", nbytes)
        address = int(cuda(*call))
        self.callback(cuda, "cuMemFree", address)
        return address

    def _copy_now(self, target, source, nbytes):
        if nbytes:
            cuda("cuMemcpyAsync", target, source, nbytes, self._copier)
            cuda("cuStreamSynchronize", self._copier)

    def write(self, address, values):
        values = np.ascontiguousarray(values)
        self._copy_now(address, values.ctypes.data, values.nbytes)
        return address

    def upload(self, values, managed=False):
        return self.write(self.allocate(values.nbytes, managed), values)

    def read(self, x):
        """Return what an array holds at this moment, whatever is still to run on any stream."""
        array = describe(x, stream_is_given=True)
        values = np.empty(array.shape, array.dtype.numpy)
        self._copy_now(values.ctypes.data, array.address, values.nbytes)
        return values

    def check(self, x, expected):
        assert_array_equal(self.read(x), expected, strict=True)

    def delay(self, stream, seconds=A_WHILE):
        if control.active():
            return control.delay(stream, seconds)
        # libc's own function, so that the driver's thread needs no GIL.
        launch = ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc
        microseconds = ctypes.c_void_p(round(seconds * 1e6))
        assert launch(ctypes.c_void_p(stream), ctypes.CDLL(None).usleep, microseconds) == 0

    def copy_on(self, stream, target, source):
        target, source = (describe(each, stream_is_given=True) for each in (target, source))
        cuda("cuMemcpyAsync", target.address, source.address, source.nbytes, stream)

    def order(self, stream, after):
        event = cuda("cuEventCreate", 2)
        cuda("cuEventRecord", event, after)
        cuda("cuStreamWaitEvent", stream, event, 0)
        cuda("cuEventDestroy", event)
