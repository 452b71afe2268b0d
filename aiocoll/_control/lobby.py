"""How newcomers wait at a job's address until it grows, and how its members hear of them."""

import asyncio
import contextlib
from collections.abc import Callable

from aiocoll._control import door, network
from aiocoll._control.agent import Agent
from aiocoll._control.formation import Refused, blaming, collect, expect
from aiocoll._control.messages import Contact, Enlist, Join, Plan, Refusal
from aiocoll._control.settings import Settings
from aiocoll._control.wire import Wire, WireError
from aiocoll._errors import OperationTimeoutError


class Lobby:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._waiting: dict[Wire, Contact] = {}
        self._arrival = asyncio.Event()
        agent.handlers[Join] = self._seat

    async def _seat(self, wire: Wire, join: Join) -> None:
        self._waiting[wire] = join.contact
        self._arrival.set()
        try:
            await wire.receive_until_closed()
        finally:
            self._waiting.pop(wire, None)

    async def _pick(self, count: int, objection: Callable[[Contact], str | None]) -> list[Wire]:
        while True:
            for wire, contact in list(self._waiting.items()):
                if reason := objection(contact):
                    del self._waiting[wire]
                    wire.tell(
                        Refusal("unavailable", f"join: the job cannot take this rank: {reason}")
                    )
            if len(self._waiting) >= count:
                return list(self._waiting)[:count]
            self._arrival.clear()
            await self._arrival.wait()

    async def admit(
        self,
        old: Plan,
        name: str,
        count: int,
        timeout: float | None,
        draw_up: Callable[[list[Contact]], Plan],
        objection: Callable[[Contact], str | None],
    ) -> Plan:
        """On rank 0: wait for newcomers, and give everyone the plan that `draw_up` makes."""
        members: dict[int, Wire] = {}
        with self._agent.mailbox(f"{name}/plan") as take:
            try:
                await collect(self._agent, old, take, members, set(range(1, len(old.members))))
                newcomers = await self._wait(members, count, timeout, objection)
            except Refused as refused:
                for wire in members.values():
                    wire.tell(refused.refusal)
                raise refused.refusal.error() from None
            contacts = [*old.members, *(self._waiting.pop(wire) for wire in newcomers)]
            plan = draw_up(network.make_reachable(contacts, newcomers))
            for wire in (*members.values(), *newcomers):
                with contextlib.suppress(WireError):
                    await wire.send(plan)
        return plan

    async def _wait(
        self,
        members: dict[int, Wire],
        count: int,
        timeout: float | None,
        objection: Callable[[Contact], str | None],
    ) -> list[Wire]:
        spawn = self._agent.spawn
        picking = spawn(self._pick(count, objection))
        leaving = {spawn(wire.receive_until_closed()): rank for rank, wire in members.items()}
        tasks: list[asyncio.Task[object]] = [picking, *leaving]
        try:
            done, _ = await asyncio.wait(
                tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            for task in tasks:
                task.cancel()
        if left := [rank for task, rank in leaving.items() if task in done]:
            raise Refused(Refusal("lost", f"grow: rank {left[0]} stopped waiting for it", left))
        if picking not in done or not self._waiting.keys() >= set(picking.result()):
            if picking in done:
                return await self._wait(members, count, timeout, objection)
            first, came = len(members) + 1, len(self._waiting)
            reason = f"grow timed out after {timeout:g} s: {came} of {count} newcomers had come"
            raise Refused(Refusal("timeout", reason, list(range(first + came, first + count))))
        return picking.result()


async def await_plan(agent: Agent, old: Plan, name: str, rank: int) -> Plan:
    """On the other members."""
    try:
        with blaming(0), await agent.dial(old.members[0], Enlist(f"{name}/plan", rank)) as wire:
            plan: Plan = expect(await wire.receive(), Plan)
    except Refused as refused:
        raise refused.refusal.error() from None
    return plan


async def apply(agent: Agent, settings: Settings) -> Plan:
    """On a newcomer. It tries again if rank 0 goes, since the next one takes the address over."""
    detail = ""
    limit = asyncio.timeout(settings.connect_timeout)
    try:
        async with limit:
            while True:
                try:
                    with await door.knock(agent, settings) as wire:
                        detail = ": it never called grow"
                        await wire.send(Join(agent.contact))
                        answer = await wire.receive()
                    break
                except OSError as error:
                    detail = f": the last attempt to reach it ended with: {error.strerror or error}"
                await asyncio.sleep(0.02)
    except TimeoutError:
        raise OperationTimeoutError(
            f"join timed out after {settings.connect_timeout:g} s, waiting for the job at "
            f"{settings.address}{detail}"
        ) from None
    if isinstance(answer, Refusal):
        raise answer.error()
    plan: Plan = expect(answer, Plan)
    return plan
