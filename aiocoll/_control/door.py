"""The job's address: listening on it, and knocking at it."""

import asyncio
import errno
import ipaddress
import logging
import socket
from typing import Any

from aiocoll._control.agent import Agent, in_thread
from aiocoll._control.settings import Address
from aiocoll._control.wire import Wire
from aiocoll._errors import AiocollError, MismatchError

logger = logging.getLogger("aiocoll")


async def resolve(address: Address) -> list[tuple[int, Any]]:
    """Return the socket families and addresses to try, IPv4 first."""
    if address.host == "localhost":
        address = address._replace(host="127.0.0.1")
    try:
        version = ipaddress.ip_address(address.host).version
    except ValueError:
        found = await in_thread(socket.getaddrinfo, *address, 0, socket.SOCK_STREAM)
        return sorted({(entry[0], entry[4]) for entry in found})
    return [(socket.AF_INET if version == 4 else socket.AF_INET6, tuple(address))]


async def knock(agent: Agent, address: Address) -> Wire:
    """Make one attempt to reach whoever listens at `address`. Raises `OSError`."""
    *others, last = await resolve(address)
    try:
        for candidate in others:
            try:
                return await agent.connect(*candidate)
            except OSError:
                continue
        return await agent.connect(*last)
    except MismatchError as error:
        raise MismatchError(f"cannot join the job at {address}: {error}") from None


class Door:
    """Rank 0's listener. It stays open with the communicator, for those who come later."""

    _open: dict[Address, "Door"] = {}  # noqa: RUF012

    def __init__(self, agent: Agent, address: Address, answering: asyncio.Task[None]) -> None:
        self.address = address
        self.may_be_taken_over = False
        self._agent, self._answering = agent, answering
        self._open[address] = self
        answering.add_done_callback(self._forget)

    def _forget(self, _: object) -> None:
        if self._open.get(self.address) is self:
            del self._open[self.address]

    def close(self) -> None:
        self._agent.call(self._answering.cancel)

    @classmethod
    async def open(cls, agent: Agent, address: Address) -> "Door":
        # A program may connect again at an address whose earlier communicator it still has open.
        while (earlier := cls._open.get(address)) and earlier.may_be_taken_over:
            earlier.close()
            await asyncio.sleep(0.002)
        try:
            family, place = (await resolve(address))[0]
            listener = socket.socket(family)
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            answering = agent.listen(listener, place)
        except OSError as error:
            raise await _explain(agent, address, error) from error
        if not address.is_loopback and not agent.token:
            logger.warning(
                "Listening on %s without a token: anyone who can reach it can join. "
                "Set AIOCOLL_TOKEN to the same secret for all ranks",
                address,
            )
        return cls(agent, address._replace(port=listener.getsockname()[1]), answering)


async def _explain(agent: Agent, address: Address, error: OSError) -> AiocollError:
    if error.errno != errno.EADDRINUSE:
        return AiocollError(f"rank 0 cannot listen on {address}: {error.strerror or error}")
    try:
        async with asyncio.timeout(0.5):
            (await knock(agent, address)).close()
    except (OSError, MismatchError):
        return AiocollError(
            f"rank 0 cannot listen on {address}: port {address.port} is taken by another "
            "program. Choose another, or let `aiocoll run` pick one"
        )
    return MismatchError(
        f"rank 0 cannot listen on {address}: port {address.port} is taken by another rank 0. "
        "Either two processes were given rank 0, or an earlier job is still running"
    )
