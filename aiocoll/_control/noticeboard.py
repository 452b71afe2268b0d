"""A few keys and values on a plan's leader, through which a backend's ranks find each other."""

import asyncio
import collections
import contextlib
from collections.abc import Iterator

from aiocoll._control.agent import Agent
from aiocoll._control.messages import Consult, Notice, Plan
from aiocoll._control.wire import Wire, WireError, settle


class Noticeboards:
    """The leader's side."""

    def __init__(self, agent: Agent) -> None:
        self._boards: dict[str, dict[str, asyncio.Future[bytes]]] = {}
        self._wires: dict[str, list[asyncio.Task[None]]] = {}
        agent.handlers[Consult] = self._answer

    @contextlib.contextmanager
    def put_up(self, plan: Plan) -> Iterator[None]:
        self._boards[plan.name] = collections.defaultdict(asyncio.Future)
        self._wires[plan.name] = []
        try:
            yield
        finally:
            del self._boards[plan.name]
            for task in self._wires.pop(plan.name):
                task.cancel()

    async def _answer(self, wire: Wire, consult: Consult) -> None:
        if (board := self._boards.get(consult.plan)) is None:
            return
        self._wires[consult.plan].append(asyncio.current_task())  # type: ignore[arg-type]
        while isinstance(notice := await wire.receive(), Notice):
            if notice.value is not None:
                settle(board[notice.key], notice.value)
            await wire.send(Notice(notice.key, await asyncio.shield(board[notice.key])))


class Reader:
    """Any member's side. Its calls block, and are for threads other than the agent's."""

    def __init__(self, agent: Agent, plan: Plan) -> None:
        self._agent, self._plan = agent, plan
        self._wire: Wire | None = None
        self._closed = False
        self._tasks: set[asyncio.Task[bytes]] = set()

    async def _ask(self, notice: Notice) -> bytes:
        if self._closed:
            raise WireError("connecting has ended")
        self._tasks.add(task := asyncio.current_task())  # type: ignore[arg-type]
        try:
            if self._wire is None:
                self._wire = await self._agent.dial(self._plan.members[0], Consult(self._plan.name))
            await self._wire.send(notice)
            answer = await self._wire.receive()
        finally:
            self._tasks.discard(task)
        if not isinstance(answer, Notice) or answer.value is None:
            raise WireError("the leader did not answer with a value")
        return answer.value

    def set(self, key: str, value: bytes) -> None:
        self._agent.block_on(lambda: self._ask(Notice(key, value)))

    def get(self, key: str) -> bytes:
        """Wait until some rank has set `key`."""
        return self._agent.block_on(lambda: self._ask(Notice(key, None)))

    async def aclose(self) -> None:
        self._closed = True
        if tasks := list(self._tasks):
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if self._wire:
            self._wire.close()
