"""`shrink` and `grow`. On every backend, both connect afresh."""

import asyncio
import contextlib
import hashlib
import logging
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import msgspec

from aiocoll._api.choice import obstacle_to
from aiocoll._api.procedure import Procedure, Recipe
from aiocoll._api.request import Request
from aiocoll._api.splitting import confer
from aiocoll._api.work import Work
from aiocoll._backends.failures import prefixed
from aiocoll._backends.records import Label, unpack_entry
from aiocoll._backends.runtime import Runtime
from aiocoll._control import lobby
from aiocoll._control.council import Pulse, Sitting
from aiocoll._control.door import Door
from aiocoll._control.membership import Membership
from aiocoll._control.messages import Contact, Plan
from aiocoll._control.settings import as_int, check_size_limit, parse_address
from aiocoll._errors import (
    AiocollError,
    ClosedError,
    OperationTimeoutError,
    PeerLostError,
    name_ranks,
)
from aiocoll._native.constants import EntryType

if TYPE_CHECKING:
    from aiocoll._api.communicator import Communicator
    from aiocoll._api.job import Job

logger = logging.getLogger("aiocoll")
# How often the very same ranks try to connect before the failure is reported.
_MOST_ATTEMPTS = 3
# Connecting notices most failures by itself. If it takes this long, the others are looked for.
_PATIENCE_WITH_CONNECTING = 0.5
# A rank that dies hangs up on the agents a moment before the engines hear of it.
_PATIENCE_FOR_A_CAUSE = 0.25
_PATIENCE_WITH_NEWCOMERS = 1.0


def _need_contacts(comm: "Communicator", name: str) -> None:
    if not comm._runtime.plan.members:
        raise ValueError(f"{name}: ranks that met through a unique id cannot reach each other")


def _successor_name(plan: Plan, suffix: object) -> str:
    return hashlib.blake2b(f"{plan.name}/{suffix}".encode(), digest_size=16).hexdigest()


async def _own_address(job: "Job", old: Runtime, own: Contact) -> str:
    """On the new rank 0: take over the job's address, so that newcomers find it."""
    if not (job.door and job.door.is_open):
        address = parse_address(old.plan.address)
        if own.host != (old.parent or old).plan.members[0].host:
            address = address._replace(host=own.ip)
        # The address of one that was split from another is that other's.
        if old.parent:
            job.door = Door.beside(job.agent, address)
        else:
            job.door = await Door.take_over(job.agent, address)
    return str(job.door.address)


# ---- Shrinking ----


def shrink(comm: "Communicator", lost: Iterable[int]) -> "Work[Communicator]":
    runtime = comm._runtime
    _need_contacts(comm, "shrink")
    if not isinstance(lost, Iterable):
        raise TypeError(f"shrink: lost must be a collection of ranks, not {lost!r}")
    vouched = sorted({as_int("shrink: each of lost", rank) for rank in lost})
    for rank in vouched:
        if rank == runtime.rank or not 0 <= rank < runtime.size:
            raise ValueError(
                f"shrink: lost holds {rank}, but this is rank {runtime.rank} of {runtime.size}"
            )
    if runtime.closing or runtime.forked:
        raise comm._scope.closed_error("shrink")
    earlier = comm._shrinking
    if earlier and not earlier.done():
        return earlier
    for child in runtime.children.copy():
        if runtime.engine.fault() is None:
            child.close()
    runtime.leave("it called shrink")
    shrinking = _Shrinking(comm, vouched)
    comm._shrinking = comm._job.run(shrinking.run)
    return comm._shrinking


class _Shrinking:
    def __init__(self, old: "Communicator", lost: list[int]) -> None:
        self._old, self._job = old, old._job
        self._runtime = runtime = old._runtime
        # These change if the survivors must shrink again, having lost another while connecting.
        self._plan, self._lost = runtime.plan, lost
        self._old_ranks: list[int | None] = [*range(runtime.size)]

    async def run(self) -> "Communicator":
        try:
            comm = await self._job.unless(self._try_until_formed(), self._closed_meanwhile())
        except BaseException:
            if self._plan not in (self._runtime.plan, self._doubt()):
                self._job.council.leave(self._plan.name)
            raise
        old = self._old
        logger.info(
            "Shrank from %d ranks to %d; rank %d is now %d",
            old.size,
            comm.size,
            old.rank,
            comm.rank,
        )
        old._start_closing()
        return comm

    async def _closed_meanwhile(self) -> Exception:
        while not self._runtime.closing:
            await asyncio.sleep(0.05)
        return ClosedError("shrink: the communicator was closed meanwhile")

    @property
    def _rank(self) -> int:
        return self._old_ranks.index(self._runtime.rank)

    def _doubt(self) -> Plan | None:
        return self._job.council.doubts.get(self._runtime.plan.name)

    def _attend(self) -> contextlib.AbstractContextManager[Sitting]:
        patience = self._job.settings.peer_timeout
        return self._job.council.attend(self._plan, self._rank, patience, self._pulses)

    async def _try_until_formed(self) -> "Communicator":
        members, attempts = await self._follow_growth(), 0
        while True:
            members = members or await self._agree()
            if self._rank not in members:
                raise self._left_out()
            attempts = attempts + 1 if len(members) == len(self._plan.members) else 1
            self._narrow_to(members)
            try:
                return await self._job.unless(self._form(), self._defection())
            except (PeerLostError, OperationTimeoutError) as error:
                if attempts >= _MOST_ATTEMPTS:
                    raise
                logger.info("Shrinking again, since the survivors could not connect: %s", error)
            members = []

    async def _follow_growth(self) -> list[int]:
        """A `grow` that failed here may have succeeded elsewhere. If so, shrink what it made."""
        if (grown := self._doubt()) is None:
            return []
        council, runtime, old_ranks = self._job.council, self._runtime, self._old_ranks
        old = council.sitting(runtime.plan.name, runtime.rank, runtime.size).membership
        self._plan = grown
        self._old_ranks = old_ranks + [None] * (len(grown.members) - runtime.size)
        newcomers, started_at = set(range(runtime.size, len(grown.members))), time.monotonic()

        def is_pointless(new: Membership) -> bool:
            absent = newcomers - new.present - new.gone - new.silent
            # They answer but do not come, so they never connected. They hear that they are out.
            if absent and time.monotonic() > started_at + _PATIENCE_WITH_NEWCOMERS:
                new.join(absent)
            return bool(old.present)

        if members := await self._agree(is_pointless):
            council.dissolve(runtime.plan.name, runtime.rank, runtime.size)
        else:
            self._plan, self._old_ranks = runtime.plan, old_ranks
        return members

    def _pulses(self) -> list[Pulse]:
        root, peers = self._runtime.root_ranks, self._runtime.root.engine.peers()
        states = [
            peers[root[rank]] if peers and rank is not None else (0, False, True, True)
            for rank in self._old_ranks
        ]
        return [Pulse(None if finished else silence, dead) for silence, dead, finished, _ in states]

    def _as_old(self, ranks: Iterable[int]) -> list[int]:
        return [old for rank in sorted(ranks) if (old := self._old_ranks[rank]) is not None]

    def _died_first(self) -> list[int]:
        """Only a shared log proves that a rank died before anyone could start to shrink."""
        runtime, fault = self._runtime, self._runtime.engine.fault()
        if self._plan is not runtime.plan or runtime.root is not runtime or not fault:
            return []
        entry = unpack_entry(fault[0])
        is_proof = entry.type == EntryType.DIED and not runtime.seat.is_relayed
        return entry.accused if is_proof and not runtime.engine.departure(entry.subject) else []

    async def _agree(self, unless: Callable[[Membership], bool] = lambda _: False) -> list[int]:
        """Return the ranks that go on, or none if this one has dropped out."""
        engine = self._runtime.engine
        with self._attend() as sitting:
            membership = sitting.membership
            if not engine.is_excluded():
                membership.join(self._lost, self._died_first())
                sitting.announce_change()
            while not (membership.has_left or engine.is_excluded()):
                if membership.decision is not None:
                    return membership.decision
                if unless(membership):
                    break
                if membership.lacks_quorum:
                    raise _no_quorum(self._as_old(membership.silent))
                await sitting.change(0.2)
            membership.leave()
            sitting.announce_change()
        return []

    def _left_out(self) -> PeerLostError:
        rank = self._runtime.rank
        return PeerLostError(
            f"shrink: the others have gone on without this rank ({rank}), "
            "which they took for lost. It can come back through aiocoll.join",
            set(range(self._runtime.size)) - {rank},
        )

    def _narrow_to(self, members: list[int]) -> None:
        old = self._plan
        for old_rank in self._as_old(set(range(len(old.members))).difference(members)):
            self._runtime.engine.exclude(old_rank)
        contacts = [old.members[rank] for rank in members]
        self._plan = Plan(_successor_name(old, "shrunk"), contacts, old.backend, old.address)
        self._old_ranks, self._lost = [self._old_ranks[rank] for rank in members], []

    async def _form(self) -> "Communicator":
        job, runtime, plan = self._job, self._runtime, self._plan
        # On a GPU, the old communicator's kernels must be gone first.
        while runtime.on_gpu and not runtime.quiet.is_set() and runtime.engine.unfinished():
            await asyncio.sleep(0.002)
        return await job.form(
            plan,
            self._rank,
            "shrink",
            self._old_ranks,
            find_address=lambda: _own_address(job, runtime, plan.members[0]),
        )

    async def _defection(self) -> Exception:
        """Return once connecting is hopeless, since a member is silent or has stopped trying."""
        await asyncio.sleep(min(_PATIENCE_WITH_CONNECTING, self._job.settings.peer_timeout / 4))
        with self._attend() as sitting:
            seen, engine = sitting.membership, self._runtime.engine
            while (
                not (ranks := seen.silent | seen.gone | seen.present) and not engine.is_excluded()
            ):
                await sitting.change(0.2)
        # Unless they have connected, and the news is still on its way here.
        await asyncio.sleep(0 if seen.silent else _PATIENCE_FOR_A_CAUSE)
        reason = "shrink: a survivor became unresponsive, or gave up, while they were connecting"
        return PeerLostError(reason, self._as_old(ranks))


def _no_quorum(silent: list[int]) -> PeerLostError:
    return PeerLostError(
        f"shrink: too few ranks can be reached to go on without {name_ranks(silent)}, "
        "which may be alive and going on too. It takes a majority, or exactly half "
        f"with the lowest rank. If you know better, call shrink(lost={silent})",
        silent,
    )


# ---- Growing ----


def grow(comm: "Communicator", n: object, timeout: float | None) -> "Work[Communicator]":
    request = Request(comm._scope, "grow", timeout, None)
    job, runtime = comm._job, comm._runtime
    _need_contacts(comm, "grow")
    if runtime.parent:
        raise ValueError(
            "grow: a communicator that was split from another cannot grow; that one can"
        )
    if (count := as_int("grow: n", n)) < 1:
        raise ValueError(f"grow: n is {count}, but must be at least 1")
    check_size_limit(runtime.size + count)
    conference = confer(comm, request, Label.GROW, str(count), [(0, 0)])

    def recipe() -> "Recipe[Communicator]":
        name = _successor_name(runtime.plan, (yield from conference)[0][0][2])
        growing = job.run(lambda: _grow(job, runtime, name, count, request.timeout))
        return (yield growing)  # type: ignore[no-any-return]

    return Procedure(runtime, recipe())


async def _grow(
    job: "Job", runtime: Runtime, name: str, count: int, timeout: float | None
) -> "Communicator":
    """Rank 0 tells the others one by one that all have connected, so a failure can divide them.

    A rank that may have missed that word stays in doubt, which its next `shrink` settles.
    """
    council, old = job.council, runtime.plan.name

    def forget_doubt() -> None:
        if old in council.doubts and council.doubts[old].name == name:
            del council.doubts[old]

    try:
        admitting = _admit(job, runtime, name, count, timeout)
        comm = await job.unless(admitting, job.end_of(runtime, "grow"))
    except AiocollError as error:
        if isinstance(error, PeerLostError) and min(error.ranks, default=0) < runtime.size:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(job.end_of(runtime, "grow"), _PATIENCE_FOR_A_CAUSE)
        cause = runtime.ending()
        if runtime.closing or isinstance(error, ClosedError):
            council.leave(name)
        elif not (cause and old in council.doubts):
            forget_doubt()
            council.dissolve(name, runtime.rank, runtime.size + count)
        if cause:
            raise prefixed("grow", cause) from None
        raise
    forget_doubt()
    logger.info("Grew from %d ranks to %d", runtime.size, comm.size)
    return comm


def _backend_for(old: Plan, members: list[Contact]) -> str:
    """Shared memory gives way to Gloo for a newcomer from another host, unless it was named."""
    may_change = old.backend == "shm" and all(each.wishes.backend == "auto" for each in old.members)
    return "gloo" if may_change and obstacle_to("shm", members) else old.backend


async def _admit(
    job: "Job", runtime: Runtime, name: str, count: int, timeout: float | None
) -> "Communicator":
    old = runtime.plan

    def objection(newcomer: Contact) -> str | None:
        members = [*old.members, newcomer]
        return obstacle_to(_backend_for(old, members), members)

    def draw_up(members: list[Contact]) -> Plan:
        # A newcomer takes the job's ordering, whichever rank leads later.
        wishes = {"ordering": job.settings.ordering, "backend": members[0].wishes.backend}
        replace = msgspec.structs.replace
        members = [replace(each, wishes=replace(each.wishes, **wishes)) for each in members]
        return Plan(name, members, _backend_for(old, members), old.address, len(old.members))

    if runtime.rank:
        plan = await lobby.await_plan(job.agent, old, name, runtime.rank)
        job.council.doubts[old.name] = plan
    else:
        plan = await job.lobby.admit(old, name, count, timeout, draw_up, objection)
    return await job.form(plan, runtime.rank, "grow", [*range(runtime.size), *[None] * count])
