"""Ranks made of bare NCCL and CUDA calls, for the tests of the stand-ins themselves."""

import contextlib
import ctypes
import time

import numpy as np
from cuda.bindings import driver

from aiocoll.nccl import ConfigStruct, UniqueId, raw

from . import control

SUCCESS, CUDA_ERROR, SYSTEM_ERROR, INVALID_ARGUMENT, INVALID_USAGE = 0, 1, 2, 4, 5
REMOTE_ERROR, IN_PROGRESS = 6, 7
SUM, PROD, MAX, MIN, AVG = range(5)
INT32, FLOAT32 = 2, 7
COUNT = 4
# Long enough for any delay that the stand-ins draw, so that what has not happened is stuck.
A_WHILE = 0.1


def cuda(result):
    """Return the value of a successful driver call, if it has one."""
    status, *values = result
    assert status == 0, status
    return values[0] if values else None


def wait_until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline, f"timed out, with violations {control.violations()}"
        time.sleep(0.001)


@contextlib.contextmanager
def caught(reason):
    """Check that nothing was flagged before the block, and that the block is, with `reason`."""
    assert not control.violations(), control.violations()
    yield
    wait_until(lambda: any(reason in violation for violation in control.violations()))
    control.clear_violations()


@contextlib.contextmanager
def group():
    assert raw.ncclGroupStart() == SUCCESS
    yield
    assert raw.ncclGroupEnd() in (SUCCESS, IN_PROGRESS)


def unique_id():
    made = UniqueId()
    assert raw.ncclGetUniqueId(ctypes.byref(made)) == SUCCESS
    return made


class Rank:
    """A device with a stream, a buffer of COUNT floats equal to its number plus 1, and a handle."""

    def __init__(self, device):
        cuda(driver.cuInit(0))
        self.device = device
        self.context = cuda(driver.cuDevicePrimaryCtxRetain(device))
        self.slot = ctypes.c_void_p()
        self.stream = self.new_stream()
        self.buffer = self.upload(np.full(COUNT, device + 1, np.float32))

    @property
    def comm(self):
        return self.slot.value

    def use(self):
        cuda(driver.cuCtxSetCurrent(self.context))

    def new_stream(self):
        self.use()
        return int(cuda(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))

    def upload(self, array):
        self.use()
        address = int(cuda(driver.cuMemAlloc(array.nbytes)))
        cuda(driver.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, self.stream))
        cuda(driver.cuStreamSynchronize(self.stream))
        return address

    def read(self, address=None, count=COUNT, dtype=np.float32):
        """Return what memory holds once the stream has drained."""
        array = np.empty(count, dtype)
        address = address or self.buffer
        cuda(driver.cuMemcpyDtoHAsync(array.ctypes.data, address, array.nbytes, self.stream))
        return array

    def record(self):
        self.use()
        event = cuda(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        cuda(driver.cuEventRecord(event, self.stream))
        return event

    def init(self, size, shared_id, rank):
        self.use()
        config = ctypes.byref(ConfigStruct(blocking=0))
        return raw.ncclCommInitRankConfig(ctypes.byref(self.slot), size, shared_id, rank, config)

    def state(self):
        state = ctypes.c_int(-1)
        assert raw.ncclCommGetAsyncError(self.comm, ctypes.byref(state)) == SUCCESS
        return state.value

    def all_reduce(self, address=None, count=COUNT, dtype=FLOAT32, op=SUM):
        address = address or self.buffer
        return raw.ncclAllReduce(address, address, count, dtype, op, self.comm, self.stream)

    def send(self, peer, count=COUNT):
        return raw.ncclSend(self.buffer, count, FLOAT32, peer, self.comm, self.stream)

    def recv(self, peer, address=None):
        return raw.ncclRecv(address or self.buffer, COUNT, FLOAT32, peer, self.comm, self.stream)


def fired(event):
    (status,) = driver.cuEventQuery(event)
    assert status in (0, driver.CUresult.CUDA_ERROR_NOT_READY), status
    return status == 0


def settle(*ranks):
    """Poll until the ranks have launched what they were given."""
    wait_until(lambda: IN_PROGRESS not in [rank.state() for rank in ranks])
    assert [rank.state() for rank in ranks] == [SUCCESS] * len(ranks)


def connect(size=2):
    """Return the ranks of a new non-blocking communicator, all in this process."""
    ranks = [Rank(device) for device in range(size)]
    shared_id = unique_id()
    with group():
        for rank in ranks:
            rank.init(size, shared_id, rank.device)
    settle(*ranks)
    return ranks


def all_reduce(ranks):
    """All-reduce the ranks' buffers by the rules, and check the result."""
    expected = sum(rank.read() for rank in ranks)
    with group():
        for rank in ranks:
            rank.all_reduce()
    settle(*ranks)
    assert all((rank.read() == expected).all() for rank in ranks)


def connect_and_use(size=2):
    """As `connect`, but after a correct all-reduce, so that later ones launch without peers."""
    ranks = connect(size)
    all_reduce(ranks)
    return ranks


def abort(*ranks):
    with group():
        for rank in ranks:
            assert raw.ncclCommAbort(rank.comm) == SUCCESS
