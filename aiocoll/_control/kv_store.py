"""A few keys and values on a plan's leader, through which a backend's ranks find each other."""

import asyncio
import collections
import contextlib
from collections.abc import Iterator

from aiocoll._control.agent import Agent
from aiocoll._control.messages import KeyValue, OpenKvStore, Plan
from aiocoll._control.wire import Wire, WireError, settle


class KvServer:
    """The leader's side."""

    def __init__(self, agent: Agent) -> None:
        self._tables: dict[str, dict[str, asyncio.Future[bytes]]] = {}
        self._wires: dict[str, list[asyncio.Task[None]]] = {}
        agent.handlers[OpenKvStore] = self._answer

    @contextlib.contextmanager
    def serve(self, plan: Plan) -> Iterator[None]:
        self._tables[plan.name] = collections.defaultdict(asyncio.Future)
        self._wires[plan.name] = []
        try:
            yield
        finally:
            del self._tables[plan.name]
            for task in self._wires.pop(plan.name):
                task.cancel()

    async def _answer(self, wire: Wire, opening: OpenKvStore) -> None:
        if (table := self._tables.get(opening.plan)) is None:
            return
        self._wires[opening.plan].append(asyncio.current_task())  # type: ignore[arg-type]
        while isinstance(pair := await wire.receive(), KeyValue):
            if pair.value is not None:
                settle(table[pair.key], pair.value)
            await wire.send(KeyValue(pair.key, await asyncio.shield(table[pair.key])))


class KvClient:
    """Any member's side. Its calls block, and are for threads other than the agent's."""

    def __init__(self, agent: Agent, plan: Plan) -> None:
        self._agent, self._plan = agent, plan
        self._wire: Wire | None = None
        self._closed = False
        self._tasks: set[asyncio.Task[bytes]] = set()

    async def _ask(self, pair: KeyValue) -> bytes:
        if self._closed:
            raise WireError("connecting has ended")
        self._tasks.add(task := asyncio.current_task())  # type: ignore[arg-type]
        try:
            if self._wire is None:
                self._wire = await self._agent.dial(
                    self._plan.members[0], OpenKvStore(self._plan.name)
                )
            await self._wire.send(pair)
            answer = await self._wire.receive()
        finally:
            self._tasks.discard(task)
            self._close_if_unused()
        if not isinstance(answer, KeyValue) or answer.value is None:
            raise WireError("the leader did not answer with a value")
        return answer.value

    def set(self, key: str, value: bytes) -> None:
        self._agent.block_on(lambda: self._ask(KeyValue(key, value)))

    def get(self, key: str) -> bytes:
        """Wait until some rank has set `key`."""
        return self._agent.block_on(lambda: self._ask(KeyValue(key, None)))

    def _close_if_unused(self) -> None:
        """The last request does this too, since `aclose` may be cancelled while it waits."""
        if self._closed and self._wire and not self._tasks:
            self._wire.close()

    async def aclose(self) -> None:
        self._closed = True
        self._close_if_unused()
        if tasks := list(self._tasks):
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
