"""From a plan to a seat for each member: the leader makes the shared log and deals it out.

Across hosts there is nothing to deal out, and every pair of members connects instead.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

from aiocoll._control.agent import Agent
from aiocoll._control.messages import Contact, Enlist, Offer, Plan, Ready, Refusal
from aiocoll._control.seat import Seat, Table, relayed_seat, seat_on
from aiocoll._control.settings import Address
from aiocoll._control.wire import Wire, WireError
from aiocoll._errors import PeerLostError, name_ranks, summarize
from aiocoll._native.constants import Cores

_PATIENCE_FOR_NEWS = 1.0


def _cpu_quota() -> float:
    try:
        with open("/sys/fs/cgroup/cpu.max") as limit:
            quota, period = limit.read().split()
        return int(quota) / int(period)
    except (OSError, ValueError):
        return math.inf


def _cores_for(members: list[Contact]) -> int:
    """Waiting awake pays only if the rank that is waited for can run meanwhile."""
    if spans_hosts(members) or len({member.process for member in members}) < len(members):
        return Cores.NO_USE
    # Under a quota, time spent waiting is taken from the work.
    if _cpu_quota() < min(len(members), cores := len({c for each in members for c in each.cpus})):
        return Cores.NO_USE
    return Cores.OWN if len(members) <= cores else Cores.SHARED


def _lost(rank: int, how: str = "died or gave up") -> Refusal:
    return Refusal("lost", f"rank {rank} {how} while the ranks were connecting", [rank])


def _late(ranks: list[int], patience: float) -> Refusal:
    reason = f"{name_ranks(ranks)} did not finish connecting within {patience:g} s"
    return Refusal("timeout", reason, ranks)


class Refused(Exception):
    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


def _refusal_for(error: BaseException, rank: int) -> Refusal:
    """Blame the rank that `error` blames, or else the one that raised it."""
    if isinstance(error, Refused):
        return error.refusal
    if isinstance(error, PeerLostError):
        return Refusal("lost", str(error), error.ranks)
    return _lost(rank, f"failed ({summarize(error)})")


def spans_hosts(members: list[Contact]) -> bool:
    return len({member.host for member in members}) > 1


@contextlib.asynccontextmanager
async def take_seat(
    agent: Agent,
    plan: Plan,
    rank: int,
    *,
    with_slots: bool,
    make_parcel: Callable[[], Awaitable[tuple[bytes, str]]],
    patience: float,
) -> AsyncIterator[Seat]:
    """Yield a seat for the block to own and start an engine on, then wait until all have."""
    if rank == 0:
        forming = _lead(agent, plan, with_slots, make_parcel, patience)
    else:
        forming = _follow(agent, plan, rank, patience)
    async with forming as seat:
        seat.cores = _cores_for(plan.members)
        seat.shortest_peer_timeout = min(member.wishes.peer_timeout for member in plan.members)
        yield seat


@contextlib.asynccontextmanager
async def _lead(
    agent: Agent,
    plan: Plan,
    with_slots: bool,
    make_parcel: Callable[[], Awaitable[tuple[bytes, str]]],
    patience: float,
) -> AsyncIterator[Seat]:
    wires: dict[int, Wire] = {}
    awaited = set(range(1, len(plan.members)))
    limit = asyncio.timeout(patience)
    with agent.mailbox(plan.name) as take:
        try:
            async with limit:
                await collect(agent, plan, take, wires, awaited)
                parcel, address = await make_parcel()
                if spans_hosts(plan.members):
                    for wire in wires.values():
                        wire.tell(Offer(0, parcel, address))
                    seat = await _link_up(agent, plan, 0, awaited, patience)
                    with _closing_on_failure(seat):
                        # So that a link that cannot be made is not taken for a death.
                        await _hear_ready(wires, awaited)
                    for wire in wires.values():
                        wire.tell(Ready())
                else:
                    seat = await _deal(wires, with_slots, parcel, address)
                seat.parcel, seat.address = parcel, address
                yield seat
                await _hear_ready(wires, awaited)
        except BaseException as error:
            refusal = _refusal_for(error, 0)
            if limit.expired():
                refusal = _late(sorted(awaited or [0]), patience)
            for wire in wires.values():
                wire.tell(refusal)
            if isinstance(error, Refused) or limit.expired():
                raise refusal.error() from None
            raise
        for wire in wires.values():
            wire.tell(Ready())


async def _hear_ready(wires: dict[int, Wire], awaited: set[int]) -> None:
    """From all at once, since one may be waiting for another that has bad news."""

    async def hear(rank: int) -> None:
        with blaming(rank):
            expect(await wires[rank].receive(), Ready)
        awaited.remove(rank)

    awaited.update(wires)
    try:
        async with asyncio.TaskGroup() as hearing:
            for rank in wires:
                hearing.create_task(hear(rank))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


@contextlib.contextmanager
def _closing_on_failure(seat: Seat) -> Iterator[None]:
    try:
        yield
    except BaseException:
        seat.close()
        raise


async def _dial(agent: Agent, plan: Plan, target: int, enlist: Enlist, patience: float) -> Wire:
    contact = plan.members[target]
    if contact.host == agent.contact.host:
        return await agent.dial(contact, enlist)
    attempt = f"rank {enlist.rank} could not reach rank {target} at "
    attempt += str(Address(contact.ip, contact.port))
    advice = "check the firewall, or choose another network with AIOCOLL_INTERFACE"
    try:
        # Sooner than the leader gives up, which cannot tell what went wrong.
        async with asyncio.timeout(patience / 2):
            return await agent.dial(contact, enlist)
    except ConnectionRefusedError:
        refusal = Refusal("lost", f"{attempt}. If it has not died, {advice}", [target])
    except TimeoutError:
        refusal = Refusal("timeout", f"{attempt} within {patience / 2:g} s: {advice}", [target])
    raise Refused(refusal)


async def _deal(wires: dict[int, Wire], with_slots: bool, parcel: bytes, address: str) -> Seat:
    with contextlib.closing(Table(len(wires) + 1, with_slots)) as table:
        for rank, wire in wires.items():
            fds = table.descriptors_for(rank)
            with blaming(rank):
                await wire.send(Offer(len(fds), parcel, address))
                await wire.send_descriptors(fds)
        return table.seat(0)


async def _link_up(agent: Agent, plan: Plan, rank: int, awaited: set[int], patience: float) -> Seat:
    """Call every lower rank, and be called by every higher one."""
    seat, name = relayed_seat(rank, len(plan.members)), f"{plan.name}/links"
    callers: dict[int, Wire] = {}
    with _closing_on_failure(seat), agent.mailbox(name) as take:
        for lower in range(rank):
            with (
                blaming(lower),
                await _dial(agent, plan, lower, Enlist(name, rank), patience) as wire,
            ):
                seat.lifelines[lower] = wire.detach()
        awaited.update(range(rank + 1, seat.size))
        await collect(agent, plan, take, callers, awaited)
        for higher, wire in callers.items():
            seat.lifelines[higher] = wire.detach()
    return seat


async def _link_up_unless_refused(
    agent: Agent, plan: Plan, rank: int, leader: Wire, patience: float
) -> Seat:
    """Return once the leader says that all ranks are linked."""
    linking = agent.spawn(_link_up(agent, plan, rank, set(), patience))
    verdict = agent.spawn(leader.receive())
    both: list[asyncio.Task[Any]] = [linking, verdict]
    try:
        await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
        if verdict.done():
            expect(verdict.result(), Refusal)
        if isinstance(failure := linking.exception(), Refused):
            # A rank that seems to have died may have left over news that is on its way here.
            if failure.refusal.kind != "lost":
                leader.tell(failure.refusal)
            if (await asyncio.wait([verdict], timeout=_PATIENCE_FOR_NEWS))[0]:
                expect(verdict.result(), Refusal)
        seat = linking.result()
        leader.tell(Ready())
        expect(await verdict, Ready)
        return seat
    except BaseException:
        if linking.done() and not linking.cancelled() and not linking.exception():
            linking.result().close()
        for task in both:
            task.cancel()
        await asyncio.gather(*both, return_exceptions=True)
        raise


async def collect(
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
                raise Refused(_lost(rank))
    finally:
        for task in (taking, *watches):
            task.cancel()


@contextlib.contextmanager
def blaming(rank: int) -> Any:
    try:
        yield
    except (WireError, ConnectionRefusedError):
        raise Refused(_lost(rank)) from None


def expect(message: Any, kind: type) -> Any:
    if isinstance(message, Refusal):
        raise Refused(message)
    if not isinstance(message, kind):
        raise WireError(f"expected {kind.__name__}, not {type(message).__name__}")
    return message


@contextlib.asynccontextmanager
async def _follow(agent: Agent, plan: Plan, rank: int, patience: float) -> AsyncIterator[Seat]:
    # Longer than the leader's, whose verdict names the right ranks.
    limit = asyncio.timeout(patience + min(1, patience))
    try:
        async with limit:
            with blaming(0), await _dial(agent, plan, 0, Enlist(plan.name, rank), patience) as wire:
                offer = expect(await wire.receive(), Offer)
                try:
                    if offer.descriptors:
                        seat = seat_on(await wire.receive_descriptors(offer.descriptors), rank)
                    else:
                        seat = await _link_up_unless_refused(agent, plan, rank, wire, patience)
                    seat.parcel, seat.address = offer.parcel, offer.address
                    yield seat
                except Exception as error:
                    wire.tell(_refusal_for(error, rank))
                    raise
                wire.tell(Ready())
                expect(await wire.receive(), Ready)
    except Refused as refused:
        raise refused.refusal.error() from None
    except TimeoutError:
        if limit.expired():
            raise _late([0], patience).error() from None
        raise
