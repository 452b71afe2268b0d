"""Without matching, a rank that closes says how far it came, so that peers need not wait for it."""

import json
from collections import Counter
from collections.abc import Iterable

from aiocoll._backends.records import unpack_entry
from aiocoll._errors import PeerLostError
from aiocoll._native import _core
from aiocoll._native.constants import Kind


class Tally:
    def __init__(self, engine: _core.Engine, rank: int, size: int) -> None:
        self._engine, self._rank, self._size = engine, rank, size
        self._collectives = 0
        self._messages: Counter[tuple[int, int]] = Counter()  # by kind and peer
        self._farewells: dict[int, tuple[int, list[int], list[int]]] = {}

    def farewell(self) -> bytes:
        sent, received = (
            [self._messages[kind, peer] for peer in range(self._size)]
            for kind in (Kind.SEND, Kind.RECV)
        )
        return json.dumps([self._collectives, sent, received], separators=(",", ":")).encode()

    def count(self, calls: Iterable[tuple[int, int]], step: int = 1) -> None:
        for kind, peer in calls:
            if kind < Kind.SEND:
                self._collectives += step
            else:
                self._messages[kind, peer] += step

    def hear_departures(self) -> None:
        for rank in range(self._size):
            if rank not in self._farewells and (entry := self._engine.departure(rank)):
                self._farewells[rank] = json.loads(unpack_entry(entry).reason)

    def desertion(self) -> PeerLostError | None:
        """Return an error if what has been counted needs a rank that has closed."""
        for rank, (collectives, sent, received) in self._farewells.copy().items():
            if rank != self._rank and (
                self._collectives > collectives
                or self._messages[Kind.RECV, rank] > sent[self._rank]
                or self._messages[Kind.SEND, rank] > received[self._rank]
            ):
                message = f"rank {rank} closed the communicator without joining this rank's work"
                return PeerLostError(message, [rank])
        return None
