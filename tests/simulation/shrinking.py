"""Drives the real `Membership` of every rank through one shrink, on a network that a seed controls.

Time is in mean message delays. A rank does what `shrink` and the council do with its state machine:
it watches its peers only while it is in the call, and after finding no quorum it may call again.
"""

import collections
import heapq
import itertools
import math
import random

from aiocoll._control.membership import Membership

# All that is temporary has ended by CALM. A rank that finds no quorum after that closes.
STORM, CALM = 40, 100
MOST_EVENTS = 200_000


class Shrinking:
    def __init__(self, seed, machine=Membership):
        self._dice = dice = random.Random(seed)
        self.size = size = dice.choice((2, 3, 4, 4, 4, 5, 5, 6, 7))
        self.ranks = [machine(rank, size) for rank in range(size)]
        self.failures = collections.Counter()
        self._now, self._events, self._order = 0.0, [], itertools.count()
        self._links = collections.defaultdict(collections.deque)
        self._slowness = [[dice.choice((0.2, 1, 1, 4)) for _ in range(size)] for _ in range(size)]
        self._cut_until = [[0.0] * size for _ in range(size)]
        self._held_until = {}
        self._suspicions = [collections.Counter() for _ in range(size)]
        self._known_dead = [set() for _ in range(size)]
        self._steps_left = [math.inf] * size
        self._doomed_host = set()  # it goes down when one of its ranks decides
        self.dead, self.called, self.calling, self.closed = set(), set(), set(), set()
        self.suspected, self.quitters, self.sides = set(), set(), [set(range(size))]
        self._died_first = []
        self._plan_failures()
        for rank in range(size):
            is_late = dice.random() < 0.1
            self._at(dice.uniform(0, STORM if is_late else 3), self._call, rank)

    def _at(self, time, action, *args):
        heapq.heappush(self._events, (time, next(self._order), action, args))

    def run(self):
        for _ in range(MOST_EVENTS):
            if not self._events:
                return self._check_the_end()
            self._now, _, action, args = heapq.heappop(self._events)
            action(*args)
        raise AssertionError("the ranks never stopped talking")

    # ---- Failures ----

    def _plan_failures(self):
        dice, everyone = self._dice, range(self.size)
        if dice.random() < 0.4:
            self._died_first = [dice.choice(everyone)]
            self._crash(*self._died_first)
        if dice.random() < 0.3:
            self._doomed_host = set(range(dice.randint(1, self.size - 1)))
            for rank, peer in itertools.product(everyone, repeat=2):
                if {rank, peer} <= self._doomed_host:
                    self._slowness[rank][peer] = 0.01
        for _ in range(dice.randint(1, 5)):
            rank, start = dice.choice(everyone), dice.uniform(0, 14)
            end = start + dice.uniform(1, STORM)
            match dice.choice(("crash", "crash", "cut", "cut", "suspicion", "close", "hang")):
                case "crash":  # leaders are the ones whose death matters
                    victim = min(rank, dice.choice(everyone))
                    self._steps_left[victim] = dice.randint(1, 4 * self.size)
                case "cut":
                    lasts = dice.random() < 0.25 and len(self.sides) == 1
                    side = set(dice.sample(everyone, dice.randint(1, self.size - 1)))
                    if lasts:
                        self.sides = [side, set(everyone) - side]
                    self._at(start, self._cut, side, math.inf if lasts else end)
                case "suspicion":
                    self._at(start, self._suspect_wrongly, rank, dice.choice(everyone), end)
                case "close":
                    self._at(start, self._quit, rank)
                case "hang":
                    self._at(start, self._crash, rank, False)

    def _crash(self, rank, is_noticed=True):
        """If nobody notices, as when a host loses power, it is only silent."""
        if rank in self.dead:
            return
        self.dead.add(rank)
        linger = rank in self._doomed_host or self._dice.random() < 0.5  # its last words
        self.failures["crash" if is_noticed else "silent death"] += 1
        for peer in range(self.size):
            when = self._now + self._dice.expovariate(1)
            if is_noticed and self._cut_until[rank][peer] < math.inf:
                self._at(max(when, self._cut_until[rank][peer]), self._learn_of_death, peer, rank)
            else:
                self._at(when, self._suspect, peer, rank, 1)
            if linger:
                self._held_until[rank, peer] = self._now + self._dice.uniform(2, 12)

    def _cut(self, side, end):
        self.failures["partition"] += 1
        for pair in itertools.product(side, set(range(self.size)) - side):
            for rank, peer in (pair, pair[::-1]):
                self._cut_until[rank][peer] = max(end, self._cut_until[rank][peer])
                if (noticed := self._now + self._dice.uniform(0, 4)) < end:
                    self._at(noticed, self._suspect, rank, peer, 1)
                    if end < math.inf:
                        self._at(end, self._suspect, rank, peer, -1)

    def _suspect_wrongly(self, rank, peer, end):
        if rank != peer:
            self.failures["wrong suspicion"] += 1
            self._suspect(rank, peer, 1)
            self._at(end, self._suspect, rank, peer, -1)

    # ---- What happens to a rank ----

    def _suspect(self, rank, peer, change):
        self._suspicions[rank][peer] += change
        self.suspected.add(peer)
        self._observe(rank)

    def _learn_of_death(self, rank, peer):
        self._known_dead[rank].add(peer)
        self._observe(rank)

    def _observe(self, rank):
        if rank in self.calling:
            self._step(
                rank, self.ranks[rank].observe, self._known_dead[rank], +self._suspicions[rank]
            )

    def _call(self, rank):
        if rank in self.dead | self.closed:
            return
        dice, machine = self._dice, self.ranks[rank]
        lost = [peer for peer in self.dead if dice.random() < 0.3]
        self.called.add(rank)
        self.calling.add(rank)
        machine.observe((), ())
        self._step(rank, machine.join, lost, self._died_first if dice.random() < 0.7 else ())
        self._observe(rank)

    def _quit(self, rank):
        self.failures["close"] += rank not in self.dead | self.quitters
        self.quitters.add(rank)
        self._close(rank)

    def _close(self, rank):
        if rank not in self.dead | self.closed and self.ranks[rank].decision is None:
            self.closed.add(rank)
            self.calling.discard(rank)
            self._step(rank, self.ranks[rank].leave)

    def _opens_at(self, sender, rank):
        return max(self._cut_until[sender][rank], self._held_until.get((sender, rank), 0))

    def _deliver(self, sender, rank, in_flight):
        if self._opens_at(sender, rank) > self._now:
            return self._schedule(sender, rank, in_flight)
        self._step(rank, self.ranks[rank].receive, sender, in_flight.popleft())
        if in_flight:
            self._schedule(sender, rank, in_flight)

    def _schedule(self, sender, rank, in_flight):
        if (start := max(self._now, self._opens_at(sender, rank))) < math.inf:
            delay = self._dice.expovariate(2) * self._slowness[sender][rank]
            self._at(start + delay, self._deliver, sender, rank, in_flight)

    def _step(self, rank, event, *args):
        if rank in self.dead:
            return
        machine = self.ranks[rank]
        was_undecided = machine.decision is None
        event(*args)
        if was_undecided and machine.decision is not None:
            self._check_agreement()
        self._steps_left[rank] -= 1
        dies = self._steps_left[rank] <= 0
        for peer, outbox in enumerate(machine.outboxes):
            if outbox:
                # One that dies gets only some of its last words out.
                notes = outbox[: self._dice.randint(0, len(outbox))] if dies else outbox
                self._send(rank, peer, notes)
                outbox.clear()
        if rank in self._doomed_host and machine.decision is not None:
            for neighbour in self._doomed_host:
                self._crash(neighbour)
        elif dies:
            self._crash(rank)
        elif rank in self.calling and machine.lacks_quorum:
            self.calling.remove(rank)
            self.suspected.add(rank)  # the others need not wait for its next call
            later = max(self._now, self._dice.choice((0, CALM))) + self._dice.uniform(1, 20)
            self._at(later, self._close if self._now > CALM else self._call, rank)

    def _send(self, rank, peer, notes):
        in_flight = self._links[rank, peer]
        if notes and not in_flight:
            self._schedule(rank, peer, in_flight)
        in_flight.extend(notes)

    # ---- What must hold ----

    def decisions(self):
        return {
            rank: machine.decision
            for rank, machine in enumerate(self.ranks)
            if machine.decision is not None and rank not in self.dead
        }

    def _check_agreement(self):
        if len(decided := self.decisions()) > 1:
            assert len(set(map(tuple, decided.values()))) == 1, f"they disagree: {decided}"

    def _check_the_end(self):
        everyone, decided = set(range(self.size)), self.decisions()
        living = everyone - self.dead - self.closed
        assert living <= decided.keys(), f"{living - decided.keys()} wait for ever"
        for members in decided.values():
            assert members == sorted(set(members) & self.called), f"{members} never all called"
            assert living - self.suspected <= set(members), f"{members} lacks a healthy rank"
        for side in self.sides:
            able = side - self.dead - self.quitters
            if 2 * len(able) > self.size:
                assert able <= decided.keys(), f"the majority {able} did not go on"


def simulate(failures, first_seed=0, machine=Membership):
    """Run one seed after another until there have been that many failures, and count them."""
    seen = collections.Counter()
    for seed in itertools.count(first_seed):
        if seen.total() >= failures:
            return seed - first_seed, seen
        shrinking = Shrinking(seed, machine)
        try:
            shrinking.run()
        except Exception as error:
            again = f"python -m tests.simulation --failures 1 --runs 0 --sizes --seed {seed}"
            raise AssertionError(f"seed {seed}: {error}\nTo repeat it: {again}") from error
        seen += shrinking.failures
