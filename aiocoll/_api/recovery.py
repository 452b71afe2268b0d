"""`shrink` and `grow`. On every backend, both connect afresh."""

import asyncio
import hashlib
import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING

import msgspec

from aiocoll._api.choice import obstacle_to
from aiocoll._api.procedure import Procedure, Recipe
from aiocoll._api.request import Request
from aiocoll._api.splitting import confer
from aiocoll._api.work import Work
from aiocoll._backends.records import Label, unpack_entry
from aiocoll._backends.runtime import Runtime
from aiocoll._control import lobby
from aiocoll._control.council import Pulse, Sitting
from aiocoll._control.door import Door
from aiocoll._control.messages import Contact, Plan
from aiocoll._control.settings import as_int, check_size_limit, parse_address
from aiocoll._errors import ClosedError, OperationTimeoutError, PeerLostError, name_ranks
from aiocoll._native.constants import EntryType

if TYPE_CHECKING:
    from aiocoll._api.communicator import Communicator
    from aiocoll._api.job import Job

logger = logging.getLogger("aiocoll")
# How often the very same ranks try to connect before the failure is reported.
_MOST_ATTEMPTS = 3


def _need_contacts(comm: "Communicator", name: str) -> None:
    if not comm._runtime.plan.members:
        raise ValueError(f"{name}: ranks that met through a unique id cannot reach each other")


def _successor_name(plan: Plan, suffix: object) -> str:
    return hashlib.blake2b(f"{plan.name}/{suffix}".encode(), digest_size=16).hexdigest()


async def _own_address(job: "Job", old: Plan, own: Contact) -> str:
    """On the new rank 0: take over the job's address, so that newcomers find it."""
    if not (job.door and job.door.is_open):
        moved = own.ip if own.host != old.members[0].host else None
        job.door = await Door.take_over(job.agent, parse_address(old.address), moved)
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
        self._plan, self._old_ranks, self._lost = runtime.plan, list(range(runtime.size)), lost

    async def run(self) -> "Communicator":
        try:
            comm = await self._job.unless(self._try_until_formed(), self._closed_meanwhile())
        except BaseException:
            if self._plan is not self._runtime.plan:
                self._job.council.leave(self._plan.name)
            raise
        logger.info("Shrank from %d ranks to %d", self._old.size, comm.size)
        self._old._start_closing()
        return comm

    async def _closed_meanwhile(self) -> Exception:
        while not self._runtime.closing:
            await asyncio.sleep(0.05)
        return ClosedError("shrink: the communicator was closed meanwhile")

    async def _try_until_formed(self) -> "Communicator":
        job, runtime, attempts = self._job, self._runtime, 0
        while True:
            plan, rank = self._plan, self._old_ranks.index(runtime.rank)
            with job.council.attend(plan, rank, job.settings.peer_timeout, self._pulses) as sitting:
                members = await self._agree(sitting)
                attempts = attempts + 1 if len(members) == len(plan.members) else 1
                self._narrow_to(members)
                try:
                    return await job.unless(self._form(), _silence_among(sitting, members))
                except (PeerLostError, OperationTimeoutError) as error:
                    if attempts >= _MOST_ATTEMPTS:
                        raise
                    logger.info("Shrinking again, since the survivors could not connect: %s", error)

    def _pulses(self) -> list[Pulse]:
        root, peers = self._runtime.root_ranks, self._runtime.root.engine.peers()
        states = [
            peers[root[rank]] if peers else (0, False, True, True) for rank in self._old_ranks
        ]
        return [Pulse(None if finished else silence, dead) for silence, dead, finished, _ in states]

    def _died_first(self) -> list[int]:
        """Only a shared log proves that a rank died before anyone could start to shrink."""
        runtime, fault = self._runtime, self._runtime.engine.fault()
        if self._plan is not runtime.plan or runtime.root is not runtime or not fault:
            return []
        entry = unpack_entry(fault[0])
        is_proof = entry.type == EntryType.DIED and not runtime.seat.is_relayed
        return entry.accused if is_proof and not runtime.engine.departure(entry.subject) else []

    async def _agree(self, sitting: Sitting) -> list[int]:
        membership, engine = sitting.membership, self._runtime.engine
        if not engine.is_excluded():
            membership.join(self._lost, self._died_first())
            sitting.announce_change()
        while membership.decision is None and not (membership.has_left or engine.is_excluded()):
            if membership.lacks_quorum:
                silent = [self._old_ranks[rank] for rank in sorted(membership.silent)]
                raise PeerLostError(
                    f"shrink: too few ranks can be reached to go on without {name_ranks(silent)}, "
                    "which may be alive and going on too. It takes a majority, or exactly half "
                    f"with the lowest rank. If you know better, call shrink(lost={silent})",
                    silent,
                )
            await sitting.change(0.2)
        if engine.is_excluded() or membership.rank not in (membership.decision or ()):
            membership.leave()
            sitting.announce_change()
            raise PeerLostError(
                f"shrink: the others have gone on without this rank ({self._runtime.rank}), "
                "which they took for lost. It can come back through aiocoll.join",
                set(self._old_ranks) - {self._runtime.rank},
            )
        assert membership.decision is not None
        return membership.decision

    def _narrow_to(self, members: list[int]) -> None:
        old = self._plan
        for rank, old_rank in enumerate(self._old_ranks):
            if rank not in members:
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
            self._old_ranks.index(runtime.rank),
            "shrink",
            self._old_ranks,
            find_address=lambda: _own_address(job, runtime.plan, plan.members[0]),
        )


async def _silence_among(sitting: Sitting, members: list[int]) -> Exception:
    while not (silent := sitting.membership.silent.intersection(members)):
        await sitting.change(1)
    return PeerLostError("a survivor became unresponsive", silent)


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
        growing = job.run(
            lambda: job.unless(
                _admit(job, runtime, name, count, request.timeout), job.end_of(runtime, "grow")
            )
        )
        return (yield growing)  # type: ignore[no-any-return]

    return Procedure(runtime, recipe())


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
    else:
        plan = await job.lobby.admit(old, name, count, timeout, draw_up, objection)
    return await job.form(plan, runtime.rank, "grow", [*range(runtime.size), *[None] * count])
