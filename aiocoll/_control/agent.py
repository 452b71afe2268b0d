"""A rank's control thread. It has a loop of its own, so it answers while the user's is stuck."""

import asyncio
import collections
import concurrent.futures
import contextlib
import logging
import os
import secrets
import socket
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import msgspec

from aiocoll._control import descriptors, messages, network
from aiocoll._control.messages import Contact, Message, Wishes
from aiocoll._control.obituaries import pid_namespace
from aiocoll._control.wire import HANDSHAKE_TIMEOUT, Wire, WireError, settle
from aiocoll._errors import MismatchError
from aiocoll._wakeup import Flag

T = TypeVar("T")
logger = logging.getLogger("aiocoll")

_MOST_STRANGERS = 256
_process_salt = secrets.token_hex(8)


def _host_identity() -> str:
    """One kernel and one network namespace: what it takes to reach an abstract Unix socket."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return f"{boot.read().strip()}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return socket.gethostname()


async def in_thread(function: Callable[..., T], *args: Any) -> T:
    """Like `asyncio.to_thread`, but a call that never returns does not keep the agent alive."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[tuple[Any, Exception | None]] = loop.create_future()

    def run() -> None:
        outcome: tuple[Any, Exception | None]
        try:
            outcome = function(*args), None
        except Exception as error:
            outcome = None, error
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(settle, future, outcome)

    threading.Thread(target=run, name="aiocoll-call", daemon=True).start()
    value, error = await future
    if error:
        raise error
    return value  # type: ignore[no-any-return]


class Agent:
    """All methods but `call`, `block_on` and `stop` belong to its own thread."""

    contact: Contact

    def __init__(self, token: str | None) -> None:
        self.token = token
        self.handlers: dict[type, Callable[[Wire, Any], Awaitable[None]]] = {
            messages.Watch: self._be_watched,
            messages.Enlist: self._pass_on,
        }
        self.after_stopping: list[Callable[[], object]] = []
        self.stopped = Flag()
        self._loop = asyncio.SelectorEventLoop()
        self._stopping = self._loop.create_future()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._strangers: dict[asyncio.Task[Any], None] = {}
        self._mailboxes: dict[str, asyncio.Queue[Any]] = collections.defaultdict(asyncio.Queue)
        self._emptied: collections.deque[str] = collections.deque(maxlen=1024)
        self._thread = threading.Thread(target=self._run, name="aiocoll-agent", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(self._stopping)
            while tasks := asyncio.all_tasks(self._loop):
                for task in tasks:
                    task.cancel()
                self._loop.run_until_complete(asyncio.wait(tasks))
        finally:
            self._loop.close()
            self.handlers.clear()
            while self.after_stopping:
                self.after_stopping.pop()()
            self.stopped.set()

    def call(self, function: Callable[..., object], *args: Any) -> bool:
        """Run `function` on the agent's thread, unless that has stopped."""
        try:
            self._loop.call_soon_threadsafe(function, *args)
        except RuntimeError:
            return False
        return True

    def block_on(self, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run a coroutine on the agent's thread, and return its result on this one."""
        outcome: concurrent.futures.Future[asyncio.Task[T]] = concurrent.futures.Future()
        self.call(lambda: self.spawn(start()).add_done_callback(outcome.set_result))
        while not concurrent.futures.wait([outcome], 0.1).done:
            if self.stopped.is_set():
                raise WireError("connecting has ended")
        if outcome.result().cancelled():
            raise WireError("connecting has ended")
        return outcome.result().result()

    def stop(self) -> None:
        """Close all sockets. On any thread but the agent's own, wait for that."""
        self.call(settle, self._stopping)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = self._loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def introduce(self, wishes: Wishes) -> None:
        """Start listening for the ranks of this host."""
        name = secrets.token_hex(16)
        self.contact = Contact(
            agent=name,
            process=f"{_process_salt}/{os.getpid()}",
            pid=os.getpid(),
            pid_namespace=pid_namespace(),
            host=_host_identity(),
            hostname=socket.gethostname(),
            cpus=sorted(os.sched_getaffinity(0)),
            wishes=wishes,
        )
        listener = socket.socket(socket.AF_UNIX)
        self.listen(listener, f"\0aiocoll-{name}")

    def open_to_network(self, ip: str) -> None:
        """Listen for other hosts too. Given loopback, listen everywhere: rank 0 will say where."""
        if not self.contact.port:
            is_known = not network.is_loopback(ip)
            listener, place = network.listener_for(ip if is_known else network.EVERYWHERE, 0)
            self.listen(listener, place)
            ip, port = ip if is_known else "127.0.0.1", listener.getsockname()[1]
            self.contact = msgspec.structs.replace(self.contact, ip=ip, port=port)
            if not self.token:
                logger.warning(
                    "Listening beyond loopback without a token: anyone who can reach this host "
                    "can join. Set AIOCOLL_TOKEN to the same secret for all ranks"
                )

    def listen(self, listener: socket.socket, address: Any) -> asyncio.Task[None]:
        """Take over a new socket, and answer on it until the returned task is cancelled."""
        try:
            descriptors.private_socket(listener).bind(address)
            listener.listen(1024)
        except OSError:
            listener.close()
            raise
        task = self.spawn(self._accept(listener))
        task.add_done_callback(lambda _: listener.close())
        return task

    async def _accept(self, listener: socket.socket) -> None:
        def take() -> None:
            try:
                wire = Wire(listener.accept()[0])
            except (BlockingIOError, ConnectionError):
                return
            except OSError:
                self._loop.remove_reader(listener)
                exhausted.set()
                return
            if len(self._strangers) >= _MOST_STRANGERS:
                oldest = next(iter(self._strangers))
                del self._strangers[oldest]
                oldest.cancel()
            task = self.spawn(self._answer(wire))
            task.add_done_callback(lambda _: wire.close())
            self._strangers[task] = None

        exhausted = asyncio.Event()
        try:
            while True:
                self._loop.add_reader(listener, take)
                await exhausted.wait()
                exhausted.clear()
                await asyncio.sleep(0.1)
        finally:
            self._loop.remove_reader(listener)

    async def _answer(self, wire: Wire) -> None:
        try:
            try:
                await wire.shake_hands(self.token, accepting=True)
            finally:
                self._strangers.pop(asyncio.current_task(), None)  # type: ignore[arg-type]
            async with asyncio.timeout(6 * HANDSHAKE_TIMEOUT):
                message = await wire.receive()
            if handler := self.handlers.get(type(message)):
                await handler(wire, message)
        except MismatchError as error:
            logger.info("Refused a connection: %s", error)
        except (WireError, TimeoutError) as error:
            logger.debug("Dropped a connection: %s", error)

    async def connect(self, family: int, address: Any) -> Wire:
        wire = Wire(socket.socket(family))
        try:
            if family == socket.AF_UNIX:
                wire.socket.connect(address)
            else:
                await self._loop.sock_connect(wire.socket, address)
                # With nobody listening, TCP can connect a port to itself.
                if wire.socket.getsockname() == wire.socket.getpeername():
                    wire.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, b"\1" + bytes(7))
                    raise ConnectionRefusedError("Connection refused")
            await wire.shake_hands(self.token, accepting=False)
        except BaseException:
            wire.close()
            raise
        return wire

    async def dial(self, contact: Contact, opening: Message) -> Wire:
        """Reach another agent, however long it takes. `ConnectionRefusedError` means it is gone."""
        family, place = network.family_of(contact.ip), (contact.ip, contact.port)
        if contact.host == self.contact.host:
            family, place = socket.AF_UNIX, f"\0aiocoll-{contact.agent}"  # type: ignore[assignment]
        pause = 0.002
        while True:
            try:
                async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                    wire = await self.connect(family, place)
            except MismatchError:
                raise ConnectionRefusedError("another job listens there now") from None
            except ConnectionRefusedError:
                raise
            except OSError:
                await asyncio.sleep(pause := min(2 * pause, 0.2))
            else:
                wire.tell(opening)
                return wire

    async def until_gone(self, contact: Contact) -> None:
        with contextlib.suppress(ConnectionRefusedError):
            while True:
                with await self.dial(contact, messages.Watch()) as wire:
                    await self._be_watched(wire, None)

    async def _be_watched(self, wire: Wire, _: object) -> None:
        await wire.receive_until_closed()

    async def _pass_on(self, wire: Wire, message: messages.Enlist) -> None:
        """Lend the connection to whoever reads the plan's mailbox, now or later."""
        if message.plan in self._emptied:
            return
        returned = asyncio.Event()
        self._mailboxes[message.plan].put_nowait((wire, message, returned))
        await returned.wait()

    @contextlib.contextmanager
    def mailbox(self, plan: str) -> Any:
        """Yield a function that awaits the next connection made for `plan`. All close on exit."""
        queue, lent = self._mailboxes[plan], []

        async def take() -> tuple[Wire, Any]:
            wire, message, returned = await queue.get()
            lent.append(returned)
            return wire, message

        try:
            yield take
        finally:
            del self._mailboxes[plan]
            self._emptied.append(plan)
            while not queue.empty():
                lent.append(queue.get_nowait()[2])
            for returned in lent:
                returned.set()
