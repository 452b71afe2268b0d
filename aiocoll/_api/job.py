"""All that one `connect` gave this rank: an agent, and the communicators that it has formed."""

import asyncio
import dataclasses
import threading
import types
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from aiocoll._api.choice import Survey, choose_backend
from aiocoll._api.communicator import Communicator
from aiocoll._api.procedure import Promise
from aiocoll._backends.nccl import library
from aiocoll._backends.nccl.backend import NcclBackend
from aiocoll._backends.protocol import Backend
from aiocoll._backends.runtime import Runtime
from aiocoll._backends.shm.backend import ShmBackend
from aiocoll._control import formation, rendezvous
from aiocoll._control.agent import Agent, in_thread
from aiocoll._control.door import Door
from aiocoll._control.messages import Plan
from aiocoll._control.seat import Seat, Table
from aiocoll._control.settings import Address, Settings
from aiocoll._errors import AiocollError, ClosedError, summarize
from aiocoll._native.constants import Poll
from aiocoll._wakeup import Flag, wait_for

T = TypeVar("T")

# A rank that cannot use the backend that it named tries this long to tell the others.
_PATIENCE_WITH_BAD_NEWS = 2.0


@types.coroutine
def _until(flag: Flag) -> Any:
    yield from wait_for(flag, Poll.PENDING)


class Job:
    """Its coroutines run on the agent's thread, which stops when nothing holds the job."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.address: Address | None = None
        self.communicators: list[Communicator] = []
        self.agent = Agent(settings.token)
        self._holds = 0
        self._lock = threading.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()

    def _hold(self) -> None:
        with self._lock:
            self._holds += 1

    def _let_go(self, then: Callable[[], object] = lambda: None) -> None:
        with self._lock:
            self._holds -= 1
            is_last = not self._holds
        if is_last:
            self.agent.after_stopping.append(then)
            self.agent.stop()
        else:
            then()

    def run(self, start: Callable[[], Coroutine[Any, Any, T]], quiet: bool = False) -> Promise[T]:
        """From any thread. A failure is reported only once its sockets have been closed."""
        promise: Promise[T] = Promise(quiet=quiet)

        def conclude(task: asyncio.Task[T]) -> None:
            self._tasks.discard(task)
            error = (
                ClosedError("connecting was cancelled") if task.cancelled() else task.exception()
            )
            if isinstance(error, Exception):
                self._let_go(lambda: promise.fail(error))
            else:
                self._let_go(lambda: promise.succeed(task.result()))

        def begin() -> None:
            task = self.agent.spawn(start())
            self._tasks.add(task)
            task.add_done_callback(conclude)

        self._hold()
        self.agent.call(begin)
        return promise

    def cancel(self, reason: str) -> None:
        """From any thread: stop connecting, and abort whatever has been connected."""

        def cancel() -> None:
            for task in self._tasks:
                task.cancel()
            for communicator in self.communicators.copy():
                communicator.abort(reason)

        self.agent.call(cancel)

    async def meet(self) -> Communicator:
        """Meet the other ranks at the address."""
        self._survey = survey = await in_thread(Survey, self.settings)
        self.agent.introduce(survey.wishes)
        settings = self.settings
        if survey.error:
            patience = min(settings.connect_timeout, _PATIENCE_WITH_BAD_NEWS)
            settings = dataclasses.replace(settings, connect_timeout=patience)
        try:
            plan = await self._gather(settings)
            backend = choose_backend(plan.members, survey)
        except AiocollError:
            if not survey.error:
                raise
        if survey.error:
            # The others learn why from the plan, which the agent has yet to send them.
            await asyncio.sleep(0.05)
            raise survey.error
        return await self.form(plan, settings.rank, backend)

    async def _gather(self, settings: Settings) -> Plan:
        self.address = settings.address
        if settings.rank:
            return await rendezvous.Guest(self.agent, settings).gather()
        door = await Door.open(self.agent, settings.address)
        self.address = door.address
        plan = await rendezvous.Host(self.agent, settings).gather()
        door.may_be_taken_over = True
        return plan

    async def meet_by_id(self, unique_id: bytes) -> Communicator:
        """With no address there is no shared log, so this rank keeps one of its own."""
        self._survey = survey = await in_thread(Survey, self.settings)
        if survey.error:
            raise survey.error
        table = Table(1, with_slots=False)
        try:
            seat = table.seat(0)
        finally:
            table.close()
        seat.rank, seat.size, seat.parcel = self.settings.rank, self.settings.size, unique_id
        return await self._open(self._start(seat, "nccl"))

    async def form(self, plan: Plan, rank: int, backend: str) -> Communicator:
        async def make_parcel() -> bytes:
            return await in_thread(library.unique_id) if backend == "nccl" else b""

        runtime = None
        try:
            async with formation.take_seat(
                self.agent,
                plan,
                rank,
                with_slots=backend == "shm",
                make_parcel=make_parcel,
                patience=self.settings.connect_timeout,
            ) as seat:
                runtime = self._start(seat, backend)
        except BaseException as error:
            if runtime:
                await self._discard(runtime, error)
            raise
        return await self._open(runtime)

    def _start(self, seat: Seat, name: str) -> Runtime:
        gpu = self._survey.gpu
        backend: Backend = NcclBackend(gpu.index) if name == "nccl" and gpu else ShmBackend()
        try:
            runtime = Runtime(seat, backend, self.settings)
        except BaseException:
            seat.close()
            raise
        self._hold()
        runtime.before_closed.append(self._let_go)
        return runtime

    async def _open(self, runtime: Runtime) -> Communicator:
        try:
            await _until(runtime.opened)
            if runtime.open_error:
                raise runtime.open_error
        except BaseException as error:
            await self._discard(runtime, error)
            raise
        communicator = Communicator(runtime, self)
        self.communicators.append(communicator)
        runtime.before_closed.insert(0, lambda: self.communicators.remove(communicator))
        return communicator

    async def _discard(self, runtime: Runtime, error: BaseException) -> None:
        cancelled = isinstance(error, asyncio.CancelledError)
        runtime.abort("it stopped connecting" if cancelled else summarize(error))
        await _until(runtime.closed)
