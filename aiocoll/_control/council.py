"""Runs `Membership` between agents: carries its notes, and tells it who is gone or silent."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from aiocoll._control.agent import Agent
from aiocoll._control.membership import Membership
from aiocoll._control.messages import Confer, Leaving, Letter, Ping, Plan
from aiocoll._control.wire import Wire, WireError

_SHORTEST_TICK = 0.001


class Pulse(NamedTuple):
    """What the heartbeats say of a rank. They go on while it holds the GIL; its agent does not."""

    silence: float | None  # None if they have ended in good order
    dead: bool


class Sitting:
    """One communicator's deliberation. It answers for as long as the agent lives."""

    def __init__(self, rank: int, size: int) -> None:
        self.membership = Membership(rank, size)
        self.heard_from: set[int] = set()
        self._expected = [0] * size
        self._changed = asyncio.Event()

    def announce_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def change(self, patience: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await self._changed.wait()

    async def converse(self, wire: Wire, peer: int, tick: float) -> None:
        """Until the connection ends. Any number may be open, since notes are numbered."""
        writing = asyncio.create_task(self._write(wire, peer, tick))
        try:
            while True:
                message = await wire.receive()
                self.heard_from.add(peer)
                if isinstance(message, Letter) and message.number == self._expected[peer]:
                    self._expected[peer] += 1
                    self.membership.receive(peer, message.note)
                    self.announce_change()
        except WireError:
            pass
        finally:
            writing.cancel()
            await asyncio.wait([writing])

    async def _write(self, wire: Wire, peer: int, tick: float) -> None:
        outbox, sent, loop = self.membership.outboxes[peer], 0, asyncio.get_running_loop()
        ping_at = 0.0
        with contextlib.suppress(WireError):
            while True:
                if sent < len(outbox):
                    await wire.send(Letter(sent, outbox[sent]))
                    sent += 1
                elif loop.time() >= ping_at:
                    await wire.send(Ping())
                    ping_at = loop.time() + tick
                else:
                    await self.change(ping_at - loop.time())


class Council:
    """All of one agent's sittings."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._sittings: dict[str, Sitting] = {}
        self._left: set[str] = set()
        # By the name of a communicator, a larger one that may or may not have grown from it.
        self.doubts: dict[str, Plan] = {}
        agent.handlers[Confer] = self._answer

    def sitting(self, plan: str, rank: int, size: int) -> Sitting:
        if plan not in self._sittings:
            self._sittings[plan] = Sitting(rank, size)
        return self._sittings[plan]

    def leave(self, plan: str) -> None:
        """This rank has closed that communicator, so nobody should wait for it."""
        if sitting := self._sittings.get(plan):
            sitting.membership.leave()
            sitting.announce_change()
        else:
            self._left.add(plan)
        if grown := self.doubts.pop(plan, None):
            self.leave(grown.name)

    def dissolve(self, plan: str, rank: int, size: int) -> None:
        sitting = self.sitting(plan, rank, size)
        sitting.membership.dissolve()
        sitting.announce_change()

    async def _answer(self, wire: Wire, confer: Confer) -> None:
        if confer.plan in self._left or confer.agent != self._agent.contact.agent:
            await wire.send(Letter(0, Leaving()))
            await wire.receive_until_closed()
        elif max(confer.sender, confer.rank) < confer.size:
            sitting = self.sitting(confer.plan, confer.rank, confer.size)
            if len(sitting.membership.outboxes) == confer.size:
                await sitting.converse(wire, confer.sender, max(confer.tick, _SHORTEST_TICK))

    @contextlib.contextmanager
    def attend(
        self, plan: Plan, rank: int, peer_timeout: float, pulses: Callable[[], list[Pulse]]
    ) -> Iterator[Sitting]:
        """Keep in touch with all members for the length of the block."""
        sitting = self.sitting(plan.name, rank, len(plan.members))
        # Those that were silent at an earlier attempt may be back.
        sitting.membership.observe((), ())
        tick = max(_SHORTEST_TICK, min(0.2, peer_timeout / 8))
        peers = [peer for peer in range(len(plan.members)) if peer != rank]
        tasks = [self._agent.spawn(self._call(sitting, plan, peer, tick)) for peer in peers]
        tasks.append(self._agent.spawn(_watch(sitting, peers, peer_timeout, tick, pulses)))
        try:
            yield sitting
        finally:
            for task in tasks:
                task.cancel()

    async def _call(self, sitting: Sitting, plan: Plan, peer: int, tick: float) -> None:
        membership, contact = sitting.membership, plan.members[peer]
        opening = Confer(plan.name, len(plan.members), membership.rank, peer, contact.agent, tick)
        try:
            while True:
                with await self._agent.dial(contact, opening) as wire:
                    await sitting.converse(wire, peer, tick)
                await asyncio.sleep(0.002)
        except ConnectionRefusedError:
            membership.observe([peer], membership.silent)
            sitting.announce_change()


async def _watch(
    sitting: Sitting,
    peers: Iterable[int],
    peer_timeout: float,
    tick: float,
    pulses: Callable[[], list[Pulse]],
) -> None:
    # Counted in ticks, so that time which this process slept through is held against nobody.
    first = pulses()
    quiet = {peer: first[peer].silence or 0.0 for peer in peers}
    while True:
        now = pulses()
        for peer in quiet:
            silence = now[peer].silence
            quiet[peer] = 0 if peer in sitting.heard_from else quiet[peer]
            quiet[peer] = quiet[peer] if silence is None else min(quiet[peer], silence)
        sitting.heard_from.clear()
        sitting.membership.observe(
            [peer for peer in quiet if now[peer].dead],
            [peer for peer in quiet if quiet[peer] >= peer_timeout],
        )
        sitting.announce_change()
        await asyncio.sleep(tick)
        for peer in quiet:
            quiet[peer] += tick
