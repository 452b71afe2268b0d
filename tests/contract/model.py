"""A model of the promises, and random programs to hold the library against it.

A program is one list of actions for all ranks, which take them in lock step. So no race is left,
and the model knows how each piece of work must end: with a value, or with the name of an error.
"""

import collections
import dataclasses
import random
from typing import NamedTuple

KEYS = ("a", 7)
COLLECTIVES = ("all_reduce", "all_gather", "broadcast")


class Call(NamedTuple):
    """Its arrays are filled with its `number`, which grows from each call to the next."""

    number: int
    kind: str
    peer: int  # or root
    length: int
    has_out: bool = False


class Action(NamedTuple):
    """`what` is "open", "close", "issue" (calls, as a group if several) or "cancel" (a number)."""

    rank: int
    what: str
    key: object  # None for the communicator
    argument: object = None


@dataclasses.dataclass
class Route:
    sends: list = dataclasses.field(default_factory=list)
    receives: list = dataclasses.field(default_factory=list)
    handed_on: list = dataclasses.field(default_factory=list)


class Opening:
    """One opening of a channel, or the communicator itself."""

    def __init__(self, size, outcomes, heirs):
        self.places = [[] for _ in range(size)]
        self.routes = collections.defaultdict(Route)
        self.closed = set()
        self._outcomes, self._heirs = outcomes, heirs

    def issue(self, rank, calls):
        if collectives := [call for call in calls if call.kind in COLLECTIVES]:
            self.places[rank].append(collectives)
        for call in calls:
            if call.kind == "send":
                self.routes[rank, call.peer].sends.append(call)
            elif call.kind == "recv":
                route = self.routes[call.peer, rank]
                if route.handed_on:
                    self._outcomes[call.number] = route.handed_on.pop(0)
                    self._heirs.add(call)
                else:
                    route.receives.append(call)
        self._settle()

    def cancel(self, rank, call):
        if call.kind != "recv":
            return
        route = self.routes[call.peer, rank]
        if call in route.receives:
            route.receives.remove(call)
        elif isinstance(message := self._outcomes[call.number], list):
            route.handed_on = sorted([*route.handed_on, message])
        self._fail([call])

    def close(self, rank):
        self.closed.add(rank)
        self._settle()

    def _fail(self, calls, error="ClosedError"):
        self._outcomes.update(dict.fromkeys([call.number for call in calls], error))

    def _settle(self):
        for (source, target), route in self.routes.items():
            while route.sends and route.receives:
                send, receive = route.sends.pop(0), route.receives.pop(0)
                self._outcomes[send.number], self._outcomes[receive.number] = None, [send.number]
            if target in self.closed:
                self._fail(route.sends)
                route.sends = []
            if self.closed & {source, target}:
                self._fail(route.receives)
                route.receives = []
        for place in range(max(map(len, self.places))):
            came = [each[place] for each in self.places if place < len(each)]
            if len(came) == len(self.places):
                self._match(came)
            elif any(len(self.places[rank]) <= place for rank in self.closed):
                self._fail([call for calls in came for call in calls])

    def _match(self, came):
        if len({tuple(call[1:] for call in calls) for calls in came}) > 1:
            return self._fail([call for calls in came for call in calls], "MismatchError")
        for calls in zip(*came, strict=True):
            numbers = [call.number for call in calls]
            results = {"all_reduce": [sum(numbers)], "all_gather": numbers}
            result = results.get(calls[0].kind, [numbers[calls[0].peer]])
            self._outcomes.update(dict.fromkeys(numbers, result))


class Program:
    """`outcomes` maps each call's number to an error's name, None, or the value of each part."""

    def __init__(self, seed, size, length):
        self.actions, self.outcomes = [], {}
        self.heirs = set()  # the receives that get a message from a cancelled one
        self._seed, self._size, self._dice = seed, size, random.Random(seed)
        self._openings = collections.defaultdict(lambda: Opening(size, self.outcomes, self.heirs))
        self._times_closed = collections.Counter()
        self._open = [[None] for _ in range(size)]
        self._cancellable = collections.defaultdict(list)
        self._numbers = iter(range(1, 10**9))
        for _ in range(length):
            self._add_something(self._dice.randrange(size))
        self._wind_up()

    def _scope(self, rank, key):
        return key, self._times_closed[rank, key]

    def _add(self, rank, what, key, argument=None):
        scope = self._scope(rank, key)
        opening = self._openings[scope]
        if what == "open":
            self._open[rank].append(key)
        elif what == "close":
            self._open[rank].remove(key)
            self._times_closed[rank, key] += 1
            opening.close(rank)
        elif what == "issue":
            self._cancellable[rank, scope] += argument
            opening.issue(rank, argument)
        else:
            self._cancellable[rank, scope].remove(argument)
            opening.cancel(rank, argument)
        self.actions.append(Action(rank, what, key, argument))

    def _collectives(self, rank, key, may_stray=True):
        """Every rank draws the same for a place, unless it strays."""
        scope = self._scope(rank, key)
        place = len(self._openings[scope].places[rank])
        strays = may_stray and self._dice.random() < 0.07
        dice = self._dice if strays else random.Random(f"{self._seed} {scope} {place}")
        kinds = dice.choices(COLLECTIVES, k=dice.choice([1, 1, 2]))
        return [
            Call(
                next(self._numbers),
                kind,
                dice.randrange(self._size) * (kind == "broadcast"),
                dice.choice([1, 300, 5000]),
            )
            for kind in kinds
        ]

    def _half(self, rank, key, kind, peer):
        """A route's messages have one length, so that any receive's `out` fits."""
        route = (rank, peer) if kind == "send" else (peer, rank)
        length = random.Random(f"{self._seed} {key} {route}").choice([1, 1, 300, 40_000])
        return Call(next(self._numbers), kind, peer, length, self._dice.random() < 0.5)

    def _add_something(self, rank):
        dice = self._dice
        key = dice.choice([None, *KEYS])
        cancellable = self._cancellable[rank, self._scope(rank, key)]
        (what,) = dice.choices(["close", "cancel", "collective", "half", "group"], [1, 5, 4, 8, 3])
        if key not in self._open[rank]:
            self._add(rank, "open", key)
        elif what == "close" and key is not None:
            self._add(rank, "close", key)
        elif what == "cancel" and cancellable:
            holding = [c for c in cancellable if c.kind == "recv" and c.number in self.outcomes]
            self._add(rank, "cancel", key, dice.choice(dice.choice([holding, []]) or cancellable))
        else:
            calls = self._collectives(rank, key) if what in ("collective", "group") else []
            for _ in range({"collective": 0, "group": 3}.get(what, 1)):
                kind, peer = dice.choice(["send", "recv"]), dice.randrange(self._size)
                calls.insert(dice.randint(0, len(calls)), self._half(rank, key, kind, peer))
            self._add(rank, "issue", key, [c._replace(number=next(self._numbers)) for c in calls])

    def _wind_up(self):
        """Leave nothing pending, and collect every message that was handed on."""
        ranks, root = range(self._size), self._openings[None, 0]
        for rank in ranks:
            while len(root.places[rank]) < max(map(len, root.places)):
                self._add(rank, "issue", None, self._collectives(rank, None, may_stray=False))
            for key in self._open[rank]:
                for peer in ranks:
                    route = self._openings[self._scope(rank, key)].routes[peer, rank]
                    while route.handed_on or (key is None and route.sends):
                        self._add(rank, "issue", key, [self._half(rank, key, "recv", peer)])
                    while key is None and route.receives:
                        self._add(rank, "cancel", key, route.receives[0])
        for key in KEYS:
            openings = max(self._times_closed[r, key] + (key in self._open[r]) for r in ranks)
            for rank in ranks:
                while self._times_closed[rank, key] < openings:
                    self._add(rank, "close" if key in self._open[rank] else "open", key)
