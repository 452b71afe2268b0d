"""Meeting through a torch-style store: rank 0 picks an address, and leaves it there."""

import asyncio
import collections
import contextlib
import datetime
import os
from typing import Any

from aiocoll._control import network
from aiocoll._control.agent import Agent, in_thread
from aiocoll._control.settings import Address, Settings, parse_address
from aiocoll._errors import AiocollError, OperationTimeoutError, name_ranks, summarize

# For stores that cannot count: how often each rank has met through each.
_meetings: collections.Counter[tuple[int, int]] = collections.Counter()


def _torchrun_store(address: Address, timeout: float) -> Any:
    from torch.distributed import TCPStore

    patience = datetime.timedelta(seconds=min(timeout, 10**6))
    return TCPStore(address.host, address.port, is_master=False, timeout=patience)


def _host_of(store: Any) -> str | None:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", None) or os.environ.get("MASTER_ADDR")


class Meeting:
    def __init__(self, agent: Agent, settings: Settings) -> None:
        self._agent, self._settings = agent, settings
        self._store = settings.store
        self._prefix = ""

    async def _call(self, function: Any, *args: Any) -> Any:
        try:
            return await in_thread(function, *args)
        except Exception as error:
            raise AiocollError(f"connect: the store failed: {summarize(error)}") from error

    def _begin(self) -> None:
        settings = self._settings
        if self._store is None:
            self._store = _torchrun_store(settings.address, settings.connect_timeout)
        # Keys outlive a restart, and an earlier connect.
        prefix = f"aiocoll/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        try:
            number = self._store.add(f"{prefix}/meetings/{settings.rank}", 1)
        except (AttributeError, NotImplementedError, RuntimeError):
            _meetings[id(self._store), settings.rank] += 1
            number = _meetings[id(self._store), settings.rank]
        self._prefix = f"{prefix}/{number}"
        self._store.set(f"{self._prefix}/{settings.rank}", self._agent.contact.host)

    def _has(self, key: object) -> bool:
        """A store that cannot say so is asked with a `get` that blocks."""
        with contextlib.suppress(AttributeError, NotImplementedError):
            return bool(self._store.check([f"{self._prefix}/{key}"]))
        return True

    def _read(self, key: object) -> str:
        if hasattr(self._store, "wait"):
            self._store.wait([f"{self._prefix}/{key}"])
        value = self._store.get(f"{self._prefix}/{key}")
        return value if isinstance(value, str) else bytes(value).decode()

    async def _get(self, key: object) -> str:
        pause = 0.002
        while not await self._call(self._has, key):
            await asyncio.sleep(pause := min(1.5 * pause, 0.1))
        return str(await self._call(self._read, key))

    async def find_address(self) -> Address:
        """Return where rank 0 listens. On that rank, `publish` must follow once it does."""
        settings = self._settings
        try:
            async with asyncio.timeout(settings.connect_timeout):
                await self._call(self._begin)
                if settings.rank:
                    return parse_address(await self._get("address"))
                hosts = {await self._get(rank) for rank in range(settings.size)}
        except TimeoutError:
            raise await self._timed_out() from None
        if len(hosts) == 1:
            return Address("127.0.0.1", 0)
        ip = settings.interface or await self._call(network.outward_ip, _host_of(self._store))
        return Address(ip, 0)

    async def publish(self, address: Address) -> None:
        await self._call(self._store.set, f"{self._prefix}/address", str(address))

    async def _timed_out(self) -> OperationTimeoutError:
        def absent() -> list[int]:
            return [rank for rank in range(self._settings.size) if not self._has(rank)]

        missing: list[int] = []
        with contextlib.suppress(TimeoutError, AiocollError):
            async with asyncio.timeout(1):
                missing = await self._call(absent) if self._prefix else []
        who = name_ranks(missing) if missing else "some rank"
        return OperationTimeoutError(
            f"connect timed out after {self._settings.connect_timeout:g} s: {who} of "
            f"{self._settings.size} never came to the store",
            missing,
        )
