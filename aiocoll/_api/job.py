"""All that one `connect` gave this rank: an agent, and the communicators that it has formed."""

import asyncio
import contextlib
import os
import threading
import types
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, TypeVar

import msgspec

from aiocoll._api import insight
from aiocoll._api.choice import Survey
from aiocoll._api.communicator import Communicator
from aiocoll._api.procedure import Promise
from aiocoll._backends.gloo.backend import GlooBackend
from aiocoll._backends.nccl import library
from aiocoll._backends.nccl.backend import NcclBackend
from aiocoll._backends.protocol import Backend
from aiocoll._backends.runtime import Runtime, Team
from aiocoll._backends.shm.backend import ShmBackend
from aiocoll._control import formation, noticeboard
from aiocoll._control.agent import Agent, in_thread
from aiocoll._control.council import Council
from aiocoll._control.door import Door
from aiocoll._control.lobby import Lobby
from aiocoll._control.messages import Plan
from aiocoll._control.seat import Seat
from aiocoll._control.settings import Settings
from aiocoll._errors import ClosedError, summarize
from aiocoll._native.constants import Poll
from aiocoll._wakeup import Flag, wait_for

T = TypeVar("T")


@types.coroutine
def until(flag: Flag) -> Any:
    yield from wait_for(flag, Poll.PENDING)


class Job:
    """Its coroutines run on the agent's thread, which stops when nothing holds the job."""

    survey: Survey

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.agent = Agent(settings.token)
        self.door: Door | None = None
        self.runtimes: dict[Runtime, str] = {}  # with how each came about
        self._communicators: weakref.WeakSet[Communicator] = weakref.WeakSet()
        self._pid = os.getpid()
        self._holds = 0
        self._is_over = False
        self._lock = threading.RLock()
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def forked(self) -> bool:
        return os.getpid() != self._pid

    async def start(self) -> Survey:
        self.survey = await in_thread(Survey, self.settings)
        self.agent.introduce(self.survey.wishes)
        self.council, self.lobby = Council(self.agent), Lobby(self.agent)
        self._noticeboards = noticeboard.Noticeboards(self.agent)
        insight.answer_inspections(self)
        return self.survey

    def _hold(self) -> None:
        with self._lock:
            if self._is_over:
                raise ClosedError("the communicator is closed")
            self._holds += 1

    def _let_go(self, then: Callable[[], object] = lambda: None) -> None:
        with self._lock:
            self._holds -= 1
            is_last = not self._holds
            self._is_over |= is_last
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
                self._let_go(lambda: promise._fail(error))
            else:
                self._let_go(lambda: promise._succeed(task.result()))

        def begin() -> None:
            task = self.agent.spawn(start())
            self._tasks.add(task)
            task.add_done_callback(conclude)

        self._hold()
        self.agent.call(begin)
        return promise

    def _cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()

    def cancel(self, reason: str) -> None:
        """From any thread: stop connecting, and abort whatever has been connected."""

        def cancel() -> None:
            self._cancel_tasks()
            for runtime in self.runtimes.copy():
                runtime.abort(reason)

        self.agent.call(cancel)

    def close_down(self) -> list[Communicator]:
        """From any thread: form no more communicators, and return those to be closed."""
        if self.forked:
            return []
        with self._lock:
            self._is_over = True
            self.agent.call(self._cancel_tasks)
            return list(self._communicators)

    async def unless(self, task: Coroutine[Any, Any, T], sign: Awaitable[Exception]) -> T:
        """Run `task`, but cancel it and raise the error that `sign` gives, if that comes first."""
        running, watching = self.agent.spawn(task), asyncio.ensure_future(sign)
        both: list[asyncio.Future[Any]] = [running, watching]
        try:
            await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
        finally:
            running.cancel()
            watching.cancel()
            await asyncio.wait(both)
        if running.cancelled():
            raise watching.result()
        return running.result()

    async def end_of(self, runtime: Runtime, name: str) -> Exception:
        await until(runtime.ends)
        return runtime.ending() or ClosedError(f"{name}: the communicator was closed meanwhile")

    # ---- Forming communicators ----

    async def form(
        self,
        plan: Plan,
        rank: int,
        origin: str,
        parent_ranks: Sequence[int | None] = (),
        parent: Runtime | None = None,
        find_address: Callable[[], Awaitable[str]] | None = None,
    ) -> Communicator:
        """`parent` is what it is split from. The leader calls `find_address`, if there is one."""

        async def make_parcel() -> tuple[bytes, str]:
            address = await find_address() if find_address else plan.address
            return await in_thread(library.unique_id) if plan.backend == "nccl" else b"", address

        runtime = None
        board = noticeboard.Reader(self.agent, plan)
        forming = formation.take_seat(
            self.agent,
            plan,
            rank,
            with_slots=plan.backend == "shm",
            make_parcel=make_parcel,
            patience=self.settings.connect_timeout,
        )
        try:
            with self._noticeboards.put_up(plan):
                async with contextlib.aclosing(board), forming as seat:
                    settled = msgspec.structs.replace(plan, address=seat.address)
                    backend = self._backend_for(plan, rank, board)
                    runtime = self.start_runtime(
                        seat, backend, settled, origin, parent, parent_ranks
                    )
                    await self.until_open(runtime)
            runtime.engine.start_watching()
            return self.adopt(runtime, parent_ranks)
        except BaseException as error:
            if runtime:
                await self.discard(runtime, error)
            raise

    def _backend_for(self, plan: Plan, rank: int, board: noticeboard.Reader) -> Backend:
        if plan.backend == "nccl" and self.survey.gpu:
            return NcclBackend(self.survey.gpu.index)
        if plan.backend == "gloo":
            spans_hosts = formation.spans_hosts(plan.members)
            return GlooBackend(board, plan.members[rank].ip if spans_hosts else "127.0.0.1")
        return ShmBackend()

    def start_runtime(
        self,
        place: Seat | Team,
        backend: Backend,
        plan: Plan,
        origin: str,
        parent: Runtime | None = None,
        parent_ranks: Sequence[Any] = (),
    ) -> Runtime:
        """From any thread, while something else holds the job."""
        with self._lock:
            self._holds += 1
        try:
            runtime = Runtime(place, backend, self.settings, plan, parent, parent_ranks)
        except BaseException:
            if isinstance(place, Seat):
                place.close()
            self._let_go()
            raise
        self.runtimes[runtime] = origin

        def forget() -> None:
            del self.runtimes[runtime]
            if runtime.was_adopted:
                self.agent.call(self.council.leave, plan.name)
            self._let_go()

        runtime.service.when_closed(forget)
        return runtime

    def adopt(self, runtime: Runtime, parent_ranks: Sequence[int | None]) -> Communicator:
        with self._lock:
            communicator = Communicator(runtime, self, parent_ranks)
            runtime.was_adopted = True
            if self._is_over:
                raise ClosedError("the block of its connect has ended")
            self._communicators.add(communicator)
        return communicator

    async def until_open(self, runtime: Runtime) -> None:
        await until(runtime.opened)
        if runtime.open_error:
            raise runtime.open_error

    async def discard(self, runtime: Runtime, error: BaseException) -> None:
        cancelled = isinstance(error, asyncio.CancelledError)
        runtime.abort("it stopped connecting" if cancelled else summarize(error))
        await until(runtime.closed)
