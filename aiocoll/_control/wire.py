"""A control connection: both ends prove the token, then exchange framed messages."""

import array
import asyncio
import contextlib
import errno
import hmac
import os
import secrets
import socket
import struct
from collections.abc import Callable, Iterable
from typing import Any, Self

import msgspec

from aiocoll._control import descriptors, messages
from aiocoll._errors import MismatchError
from aiocoll._resources import ResourceError, out_of_descriptors, raise_if_shortage

PROTOCOL_VERSION = 7
MAX_MESSAGE_BYTES = 4 * 2**20
HANDSHAKE_TIMEOUT = 10

_MAGIC = b"aiocoll\0"
_GREETING = struct.Struct("!8sI16s")
_PROOF_BYTES = 32
_DESCRIPTORS_AT_ONCE = 250
_MESSAGES_IN_ONE_TURN = 64
# Carries descriptors. No message starts with it, since none is that long.
_CARRIER = b"."
# How long other processes of this user may take to receive the descriptors that they were sent.
_ROOM_TIMEOUT = 5.0


class WireError(ConnectionError):
    """The other end hung up, or does not speak the protocol."""


class TokenError(MismatchError):
    """The other end has another token."""


def settle(future: asyncio.Future[Any], value: object = None) -> None:
    if not future.done():
        future.set_result(value)


def frame(message: messages.Message) -> bytes:
    body = messages.encode(message)
    return len(body).to_bytes(4) + body


class Wire:
    def __init__(self, sock: socket.socket) -> None:
        self.socket = descriptors.private_socket(sock)
        self._loop = asyncio.get_running_loop()
        self._sending = asyncio.Lock()
        self._received = 0
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.socket.close()

    async def _until(self, add: Callable[..., None], remove: Callable[[int], bool]) -> None:
        ready, fd = self._loop.create_future(), self.socket.fileno()
        add(fd, settle, ready)
        try:
            await ready
        finally:
            remove(fd)

    async def _retrying(self, call: Callable[..., Any], *args: Any, reading: bool) -> Any:
        loop = self._loop
        while True:
            try:
                return call(*args)
            except BlockingIOError:
                if reading:
                    await self._until(loop.add_reader, loop.remove_reader)
                else:
                    await self._until(loop.add_writer, loop.remove_writer)
            except OSError as error:
                raise_if_shortage(error)
                raise WireError(error.strerror or "the connection failed") from error

    async def _read(self, count: int) -> bytes:
        # Never past what is asked for: the next byte may carry descriptors.
        data = bytearray()
        while len(data) < count:
            part = await self._retrying(self.socket.recv, count - len(data), reading=True)
            if not part:
                raise WireError("the other end hung up")
            data += part
        return bytes(data)

    async def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        async with self._sending:
            while rest:
                sent = await self._retrying(
                    self.socket.send, rest, socket.MSG_NOSIGNAL, reading=False
                )
                rest = rest[sent:]

    async def send(self, message: messages.Message) -> None:
        await self._write(frame(message))

    def tell(self, message: messages.Message) -> None:
        """Send something short without waiting, to a peer that may have gone."""
        self.tell_all([message])

    def tell_all(self, told: Iterable[messages.Message]) -> None:
        """Hang up unless all can be sent at once, so that none is lost unnoticed."""
        data, sent = b"".join(map(frame, told)), 0
        with contextlib.suppress(OSError):
            sent = 0 if self._sending.locked() else self.socket.send(data, socket.MSG_NOSIGNAL)
        if sent < len(data):
            self.hang_up()

    def hang_up(self) -> None:
        """End the connection, and leave closing it to its owner."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    async def receive(self) -> messages.Message:
        self._received += 1
        if self._received % _MESSAGES_IN_ONE_TURN == 0:
            await asyncio.sleep(0)  # or a peer that never pauses would keep the agent to itself
        length = int.from_bytes(await self._read(4))
        if length > MAX_MESSAGE_BYTES:
            raise WireError(f"a message of {length} bytes is past the limit of {MAX_MESSAGE_BYTES}")
        try:
            message: messages.Message = messages.decode(await self._read(length))
        except (msgspec.MsgspecError, ValueError, RecursionError) as error:
            raise WireError(f"a message was damaged: {error}") from error
        return message

    async def receive_until_closed(self) -> None:
        with contextlib.suppress(WireError):
            while True:
                await self.receive()

    def detach(self) -> int:
        """Return a descriptor for the connection, which outlives this object."""
        return descriptors.keep_private(os.dup(self.socket.fileno()))

    async def send_descriptors(self, fds: list[int]) -> None:
        give_up_at = self._loop.time() + _ROOM_TIMEOUT
        while fds:
            batch = array.array("i", fds[:_DESCRIPTORS_AT_ONCE])
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, batch)]
            try:
                await self._retrying(
                    self.socket.sendmsg, [_CARRIER], rights, socket.MSG_NOSIGNAL, reading=False
                )
            except ResourceError as error:
                if error.code != errno.ETOOMANYREFS or self._loop.time() > give_up_at:
                    raise
                await asyncio.sleep(0.005)
            else:
                fds = fds[_DESCRIPTORS_AT_ONCE:]

    async def receive_descriptors(self, count: int) -> list[int] | messages.Message:
        """Return them, or the message that came in their place."""
        fds = array.array("i")
        room = socket.CMSG_SPACE(_DESCRIPTORS_AT_ONCE * fds.itemsize)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(lambda: list(map(os.close, fds)))
            while len(fds) < count:
                ahead = await self._retrying(self.socket.recv, 1, socket.MSG_PEEK, reading=True)
                if ahead != _CARRIER:
                    return await self.receive()
                _, rights, flags, _ = await self._retrying(
                    self.socket.recvmsg, 1, room, socket.MSG_CMSG_CLOEXEC, reading=True
                )
                for _, _, packed in rights:
                    fds.frombytes(packed)
                if flags & socket.MSG_CTRUNC:
                    raise out_of_descriptors()
            on_failure.pop_all()
        return list(fds)

    async def shake_hands(self, token: str | None, *, accepting: bool) -> None:
        """Raise `MismatchError` if the other end is aiocoll with another version or token."""
        if not token and self.socket.family == socket.AF_UNIX:
            # An abstract socket has no permissions, so without a token only the user's own pass.
            credentials = self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            if struct.unpack("iII", credentials)[1] != os.geteuid():
                raise MismatchError("the other end belongs to another user, and there is no token")
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                await self._shake_hands((token or "").encode(errors="surrogateescape"), accepting)
        except TimeoutError:
            raise WireError("the other end did not answer") from None

    async def _shake_hands(self, key: bytes, accepting: bool) -> None:
        ours = _GREETING.pack(_MAGIC, PROTOCOL_VERSION, secrets.token_bytes(16))
        await self._write(ours)
        theirs = await self._read(_GREETING.size)
        magic, version, _ = _GREETING.unpack(theirs)
        if magic != _MAGIC:
            raise WireError("the other end is not aiocoll")
        if version != PROTOCOL_VERSION:
            raise MismatchError(
                f"the other end speaks version {version} of aiocoll's protocol, and this process "
                f"version {PROTOCOL_VERSION}. Install the same release for all ranks"
            )
        greetings = ours + theirs if accepting else theirs + ours
        caller, answerer = (hmac.digest(key, role + greetings, "sha256") for role in (b"c", b"a"))
        if accepting:
            # A stranger gets nothing that it could test guesses against.
            proven = hmac.compare_digest(await self._read(_PROOF_BYTES), caller)
            await self._write(answerer if proven else bytes(_PROOF_BYTES))
        else:
            await self._write(caller)
            proven = hmac.compare_digest(await self._read(_PROOF_BYTES), answerer)
        if not proven:
            raise TokenError(
                "the token was refused. All ranks need the same `token` or AIOCOLL_TOKEN"
            )
