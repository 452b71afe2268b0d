"""What many contract tests need inside a rank. None of it depends on how fast the machine is."""

import asyncio
import contextlib
import logging
import math
import re
import time

import anyio
import numpy as np
import pytest

from tests.harness import Pool

# Only a failing test ever waits this long.
PATIENCE = 20
KIB, MIB = 2**10, 2**20


def as_bits(array):
    """Return a view that copies and compares as raw bytes, padding and NaN payloads included."""
    width = array.dtype.itemsize
    return array.view(f"u{width}" if width in (1, 2, 4, 8) else f"V{width}")


def assert_same(actual, expected):
    """Require a NumPy array of the same dtype, shape and bits."""
    assert type(actual) is np.ndarray, f"got {actual!r}"
    got, wanted = (actual.dtype, actual.shape), (expected.dtype, expected.shape)
    assert got == wanted, f"got {got}, expected {wanted}"
    if len(wrong := np.flatnonzero(as_bits(actual) != as_bits(expected))):
        first = wrong[:4]
        raise AssertionError(
            f"{len(wrong)} of {actual.size} items differ. At {first}: got {actual.flat[first]}, "
            f"expected {expected.flat[first]}"
        )


def assert_filled(array, value):
    assert_same(array, np.full(array.shape, value, array.dtype))


def assert_equal(actual, expected):
    assert actual == expected, f"got {actual!r}, expected {expected!r}"


@contextlib.contextmanager
def raises(kind, *words):
    """Like `pytest.raises`, for a message that holds each of `words`, and not as part of one."""
    with pytest.raises(kind) as caught:
        yield caught
    for word in words:
        found = re.search(rf"(?<!\w){re.escape(str(word))}(?!\w)", str(caught.value))
        assert found, f"{word!r} is not in the message of {caught.value!r}"


@contextlib.contextmanager
def during(case):
    """Say which case of a loop failed."""
    try:
        yield
    except BaseException as error:
        error.add_note(f"in the case {case!r}"[:2000])
        raise


def triangle(size):
    return size * (size + 1) // 2


def own(scope, length=1):
    """Return an array whose sum over the ranks is `triangle(size)`."""
    return np.full(length, scope.rank + 1, np.int64)


async def assert_works(scope):
    assert_filled(await scope.all_reduce(own(scope, 3)), triangle(scope.size))


async def meet(comm):
    """Return once all ranks' earlier calls are in, taking no place in any scope under test."""
    with comm.channel("meet") as channel:
        await channel.barrier()


async def until(condition):
    give_up_at = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < give_up_at, f"{condition} never came true"
        await anyio.sleep(0.001)


def block_until(condition):
    give_up_at = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < give_up_at, f"{condition} never came true"
        time.sleep(0.001)


async def meet_by_files(folder, rank, size):
    """A barrier for ranks whose communicator has ended. It serves once for each folder."""
    (folder / f"rank {rank}").touch()
    await until(lambda: all((folder / f"rank {each}").exists() for each in range(size)))


async def assert_pending(*works):
    await anyio.sleep(0.02)
    assert not any(work.done() for work in works), f"done too early: {works}"


async def give_up_on(work):
    """Wait for work that cannot finish yet, and be cancelled."""
    with anyio.move_on_after(0.002) as scope:
        await work
    assert scope.cancelled_caught, f"{work} finished"


async def cancel_unstarted(work):
    """Be a waiter that asyncio cancels before its first step, however far the work has come."""
    task = asyncio.create_task(work)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled(), task


@contextlib.contextmanager
def logged():
    """Yield the list of the warnings and errors that aiocoll logs."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("aiocoll").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("aiocoll").removeHandler(handler)


def kibibytes_in(path, field):
    """Read a line of /proc/meminfo or /proc/self/status."""
    with open(path) as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def skip_without_memory(needed):
    if kibibytes_in("/proc/meminfo", "MemAvailable") * KIB < needed:
        pytest.skip(f"needs {math.ceil(needed / 2**30)} GiB of memory")


def fresh_pool(like, **variables):
    """Return new processes for a pool's backend, for what must not linger in the shared ones."""
    return Pool(like.backend, lambda rank: like._environment(rank) | variables)
