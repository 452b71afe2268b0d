"""Measures a live communicator, and picks sizes for it."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from aiocoll import Channel, Communicator, Work
from aiocoll.pipeline._checks import need_communicator
from aiocoll.pipeline._piece import open_channel
from aiocoll.pipeline._profile import Profile, set_up_of

_SMALL = 64
# Below the first, the Python around a bucket or a chunk would cost more than its transfer.
_SIZES = [2**power for power in range(18, 26)]
_REPEATS, _REPEATS_WHEN_SMALL = 5, 25
# Larger sizes are not tried once an operation takes this many seconds.
_LONG_ENOUGH = 0.02
# Smaller parts overlap better, so take the smallest that comes this near the best bandwidth.
_NEAR_THE_BEST = 0.8
_DTYPE = np.dtype(np.float32)

_Operation = Callable[[Any], Work[Any]]


async def _seconds(channel: Channel, operation: _Operation, x: Any, repeats: int) -> float:
    """Return the slowest rank's median."""
    await operation(x)  # connects, and touches the pages
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        await operation(x)
        times.append(time.perf_counter() - start)
    return float((await channel.all_reduce(np.array([statistics.median(times)]), op="max"))[0])


async def _bandwidths(channel: Channel, operation: _Operation, memory: Any) -> dict[int, float]:
    bandwidths = {}
    for size in _SIZES:
        seconds = await _seconds(channel, operation, memory[: size // _DTYPE.itemsize], _REPEATS)
        bandwidths[size] = size / seconds
        if seconds > _LONG_ENOUGH:
            break
    return bandwidths


def smallest_efficient(bandwidths: dict[int, float]) -> int:
    enough = _NEAR_THE_BEST * max(bandwidths.values())
    return min(size for size, bandwidth in bandwidths.items() if bandwidth >= enough)


async def tune(comm: Communicator) -> Profile:
    """Time all-reduces and broadcasts, and return the same `Profile` on every rank.

    Every rank calls it, with no other traffic under way. On NCCL it measures device memory, which
    it allocates with `comm.empty`: that takes one place in `comm`'s order.
    """
    need_communicator("tune", comm)
    items = _SIZES[-1] // _DTYPE.itemsize
    with open_channel(comm, "tuning", "") as channel:
        if comm.device is None:
            memory = np.zeros(items, _DTYPE)
        else:
            memory = await comm.empty(items, _DTYPE, device=True)
        set_up = await set_up_of(comm, channel)
        small = memory[: _SMALL // _DTYPE.itemsize]
        latency = await _seconds(channel, channel.all_reduce, small, _REPEATS_WHEN_SMALL)
        reducing = await _bandwidths(channel, channel.all_reduce, memory)
        broadcasting = await _bandwidths(channel, channel.broadcast, memory)
    return Profile(
        **set_up,
        latency=latency,
        bandwidth=max(reducing.values()),
        bucket_bytes=smallest_efficient(reducing),
        chunk_bytes=smallest_efficient(broadcasting),
    )
