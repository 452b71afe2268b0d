"""From a plan to a seat for each member: the leader makes the shared log and deals it out."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from aiocoll._control.agent import Agent
from aiocoll._control.messages import Contact, Enlist, Offer, Plan, Ready, Refusal
from aiocoll._control.seat import Seat, Table, seat_on
from aiocoll._control.wire import Wire, WireError
from aiocoll._errors import name_ranks, summarize


def _cpu_quota() -> float:
    try:
        with open("/sys/fs/cgroup/cpu.max") as limit:
            quota, period = limit.read().split()
        return int(quota) / int(period)
    except (OSError, ValueError):
        return math.inf


def _may_spin(members: list[Contact], own: Contact) -> bool:
    """Spinning pays only if the rank that is waited for can run meanwhile."""
    neighbours = [member for member in members if member.host == own.host]
    cores = min(len({cpu for member in neighbours for cpu in member.cpus}), _cpu_quota())
    return len({member.process for member in neighbours}) == len(neighbours) <= cores


def _lost(rank: int, how: str = "died or gave up") -> Refusal:
    return Refusal("lost", f"rank {rank} {how} while the ranks were connecting", [rank])


def _late(ranks: list[int], patience: float) -> Refusal:
    reason = f"{name_ranks(ranks)} did not finish connecting within {patience:g} s"
    return Refusal("timeout", reason, ranks)


class _Refused(Exception):
    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


@contextlib.asynccontextmanager
async def take_seat(
    agent: Agent,
    plan: Plan,
    rank: int,
    *,
    with_slots: bool,
    make_parcel: Callable[[], Awaitable[bytes]],
    patience: float,
) -> AsyncIterator[Seat]:
    """Yield a seat for the block to own and start an engine on, then wait until all have."""
    if rank == 0:
        forming = _lead(agent, plan, with_slots, make_parcel, patience)
    else:
        forming = _follow(agent, plan, rank, patience)
    async with forming as seat:
        seat.may_spin = _may_spin(plan.members, agent.contact)
        seat.shortest_peer_timeout = min(member.wishes.peer_timeout for member in plan.members)
        yield seat


@contextlib.asynccontextmanager
async def _lead(
    agent: Agent,
    plan: Plan,
    with_slots: bool,
    make_parcel: Callable[[], Awaitable[bytes]],
    patience: float,
) -> AsyncIterator[Seat]:
    wires: dict[int, Wire] = {}
    awaited = set(range(1, len(plan.members)))
    limit = asyncio.timeout(patience)
    with agent.mailbox(plan.name) as take:
        try:
            async with limit:
                await _collect(agent, plan, take, wires, awaited)
                parcel = await make_parcel()
                with contextlib.closing(Table(len(plan.members), with_slots)) as table:
                    for rank, wire in wires.items():
                        fds = table.descriptors_for(rank)
                        with _blaming(rank):
                            await wire.send(Offer(len(fds), parcel))
                            await wire.send_descriptors(fds)
                    seat = table.seat(0)
                seat.parcel = parcel
                yield seat
                awaited.update(wires)
                for rank, wire in wires.items():
                    with _blaming(rank):
                        _expect(await wire.receive(), Ready)
                    awaited.remove(rank)
        except BaseException as error:
            if isinstance(error, _Refused):
                refusal = error.refusal
            elif limit.expired():
                refusal = _late(sorted(awaited or [0]), patience)
            else:
                refusal = _lost(0, f"failed ({summarize(error)})")
            for wire in wires.values():
                wire.tell(refusal)
            if isinstance(error, _Refused) or limit.expired():
                raise refusal.error() from None
            raise
        for wire in wires.values():
            wire.tell(Ready())


async def _collect(
    agent: Agent, plan: Plan, take: Any, wires: dict[int, Wire], awaited: set[int]
) -> None:
    """Wait for every member's connection, or for one of them to be gone."""

    async def take_all() -> None:
        while awaited:
            wire, enlist = await take()
            if enlist.rank in awaited:
                wires[enlist.rank] = wire
                awaited.remove(enlist.rank)

    taking = agent.spawn(take_all())
    watches: dict[asyncio.Task[None], int] = {}
    try:
        await asyncio.wait([taking], timeout=0.02)
        watches = {agent.spawn(agent.until_gone(plan.members[rank])): rank for rank in awaited}
        await asyncio.wait([taking, *watches], return_when=asyncio.FIRST_COMPLETED)
        for watch, rank in watches.items():
            if watch.done():
                raise _Refused(_lost(rank))
    finally:
        for task in (taking, *watches):
            task.cancel()


@contextlib.contextmanager
def _blaming(rank: int) -> Any:
    try:
        yield
    except (WireError, ConnectionRefusedError):
        raise _Refused(_lost(rank)) from None


def _expect(message: Any, kind: type) -> Any:
    if isinstance(message, Refusal):
        raise _Refused(message)
    if not isinstance(message, kind):
        raise WireError(f"expected {kind.__name__}, not {type(message).__name__}")
    return message


@contextlib.asynccontextmanager
async def _follow(agent: Agent, plan: Plan, rank: int, patience: float) -> AsyncIterator[Seat]:
    # Longer than the leader's, whose verdict names the right ranks.
    limit = asyncio.timeout(patience + min(1, patience))
    try:
        async with limit:
            with _blaming(0), await agent.dial(plan.members[0], Enlist(plan.name, rank)) as wire:
                offer = _expect(await wire.receive(), Offer)
                try:
                    seat = seat_on(await wire.receive_descriptors(offer.descriptors), rank)
                    seat.parcel = offer.parcel
                    yield seat
                except Exception as error:
                    wire.tell(_lost(rank, f"failed ({summarize(error)})"))
                    raise
                wire.tell(Ready())
                _expect(await wire.receive(), Ready)
    except _Refused as refused:
        raise refused.refusal.error() from None
    except TimeoutError:
        if limit.expired():
            raise _late([0], patience).error() from None
        raise
