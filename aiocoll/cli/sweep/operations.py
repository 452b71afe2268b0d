"""For each operation: how to issue it, what it should give, and its bus bandwidth.

As in nccl-tests, an operation's size is that of the *whole*: the larger of a rank's two arrays.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiocoll import Communicator

ROOT = 0
# A prime, so that data which is out of place by a power of two does not look right.
_PERIOD = 1021
# With terms up to 2, sums stay within the whole numbers that even float8_e5m2 holds exactly.
_MOST_TERMS = 4


class Data:
    """Every rank's input, which any rank can work out, and so what the results should be."""

    def __init__(self, rank: int, size: int, count: int, dtype: np.dtype[Any], seed: int) -> None:
        self.rank, self.size, self.count, self.part = rank, size, count, count // size
        self._dtype = dtype
        self._periods = np.random.default_rng(seed).integers(1, 3, (size, _PERIOD))
        self._periods *= (np.arange(_PERIOD) - np.arange(size)[:, None]) % size < _MOST_TERMS

    def _repeat(self, period: NDArray[Any], start: int, count: int) -> NDArray[Any]:
        period = np.roll(period, -start).astype(self._dtype)
        return np.tile(period, count // _PERIOD + 1)[:count]

    def input(self, rank: int, count: int, start: int = 0) -> NDArray[Any]:
        return self._repeat(self._periods[rank], start, count)

    def sum(self, count: int, start: int = 0) -> NDArray[Any]:
        return self._repeat(self._periods.sum(axis=0), start, count)

    def joined(self, start: int = 0) -> NDArray[Any]:
        return np.concatenate([self.input(rank, self.part, start) for rank in range(self.size)])


@dataclass(frozen=True, kw_only=True)
class Operation:
    issue: Callable[[Communicator, Any, Any], Awaitable[Any]]
    expected: Callable[[Data], NDArray[Any] | None]  # None if this rank gets no result
    bus_factor: Callable[[int], float]
    # Each is "whole", or "part" for one rank's share of that. Without `out` it works in place.
    x: str = "whole"
    out: str | None = None
    divides: bool = False


def _send_recv(comm: Communicator, x: Any, out: Any) -> Awaitable[Any]:
    with comm.group() as group:
        group.send(x, (comm.rank + 1) % comm.size)
        group.recv((comm.rank - 1) % comm.size, out=out)
    return group


def _all_but_own(size: int) -> float:
    return (size - 1) / size


OPERATIONS = {
    "all_reduce": Operation(
        issue=lambda comm, x, _: comm.all_reduce(x),
        expected=lambda data: data.sum(data.count),
        bus_factor=lambda size: 2 * _all_but_own(size),
    ),
    "reduce": Operation(
        issue=lambda comm, x, _: comm.reduce(x, root=ROOT),
        expected=lambda data: data.sum(data.count) if data.rank == ROOT else None,
        bus_factor=lambda _: 1,
    ),
    "broadcast": Operation(
        issue=lambda comm, x, _: comm.broadcast(x, root=ROOT),
        expected=lambda data: data.input(ROOT, data.count),
        bus_factor=lambda _: 1,
    ),
    "all_gather": Operation(
        issue=lambda comm, x, out: comm.all_gather(x, out=out),
        expected=Data.joined,
        bus_factor=_all_but_own,
        x="part",
        out="whole",
        divides=True,
    ),
    "gather": Operation(
        issue=lambda comm, x, out: comm.gather(x, root=ROOT, out=out),
        expected=lambda data: data.joined() if data.rank == ROOT else None,
        bus_factor=_all_but_own,
        x="part",
        out="whole",
        divides=True,
    ),
    "scatter": Operation(
        issue=lambda comm, x, out: comm.scatter(
            x if comm.rank == ROOT else None, root=ROOT, out=out
        ),
        expected=lambda data: data.input(ROOT, data.part, data.rank * data.part),
        bus_factor=_all_but_own,
        out="part",
        divides=True,
    ),
    "reduce_scatter": Operation(
        issue=lambda comm, x, out: comm.reduce_scatter(x, out=out),
        expected=lambda data: data.sum(data.part, data.rank * data.part),
        bus_factor=_all_but_own,
        out="part",
        divides=True,
    ),
    "all_to_all": Operation(
        issue=lambda comm, x, out: comm.all_to_all(x, out=out),
        expected=lambda data: data.joined(data.rank * data.part),
        bus_factor=_all_but_own,
        out="whole",
        divides=True,
    ),
    "send_recv": Operation(
        issue=_send_recv,
        expected=lambda data: data.input((data.rank - 1) % data.size, data.count),
        bus_factor=lambda _: 1,
        out="whole",
    ),
}
