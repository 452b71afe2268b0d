"""Operations on objects.

An object travels as a *header*, in its scope's order. If it has further *parts*, such as large
arrays, those follow in a private scope. So it takes one place in the order, whatever it holds.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar, overload

import numpy as np

from aiocoll._api import object_parts
from aiocoll._api.operations import Operations
from aiocoll._api.request import Request
from aiocoll._arrays import dtypes
from aiocoll._arrays.array import Array, Family
from aiocoll._arrays.describe import describe
from aiocoll._arrays.streams import CallerStreams
from aiocoll._engine.records import Label, pack_call
from aiocoll._native import _core
from aiocoll._native.constants import Kind
from aiocoll._objects import serialization
from aiocoll._objects.serialization import Part
from aiocoll._work.announcement import Announcement
from aiocoll._work.multistep import MultiStep, Steps, all_or_abort
from aiocoll._work.operation import Operation
from aiocoll._work.receive import Receive
from aiocoll._work.work import Work

T = TypeVar("T")

_BYTE = dtypes.from_numpy(np.dtype(np.uint8))
_INSIDE = "an array in obj"
# With more operations in flight than this, it is not worth asking what each is.
_MOST_TO_INSPECT = 256


@functools.lru_cache(maxsize=1024)
def _record(kind: int, peer: int, length: int | None = None) -> bytes:
    array = None if length is None else Array(None, 0, (length,), None, _BYTE, Family.NUMPY)
    return pack_call(kind, array, peer=peer, label=Label.OBJECT)


class _Sending(Operation[Any]):
    __slots__ = ()


class _Request(Request):
    __slots__ = ()

    def describe_inside(self, x: object) -> Array:
        try:
            array = self.describe(_INSIDE, x)
        except (TypeError, ValueError) as error:
            reason = str(error).removeprefix(f"{self.name}: {_INSIDE} ")
            raise type(error)(reason) from error.__cause__
        if self.given_stream and array.device is not None and array.stream is None:
            array.stream = self.streams[0]
        return array

    def can_read_now(self) -> bool:
        """An operation that is in flight may have yet to write the arrays, unless it has none."""
        engine = self.runtime.engine
        if not (count := engine.unfinished()):
            return True
        return count <= _MOST_TO_INSPECT and all(
            isinstance(work, _Sending | Announcement) or work._extents() == ((0, 0), (0, 0))
            for work, _, _ in engine.pending(_MOST_TO_INSPECT)
        )

    def pack(self, obj: object) -> tuple[bytes, list[Part]]:
        header, parts = serialization.pack(obj, self)
        for part in parts:
            if isinstance(part, list):
                part[:] = map(describe, part)
        return header, parts

    # These two do what `operation` does, for a header alone and in half the time.

    def sending(self, kind: int, peer: int, header: bytes, result: object) -> Operation[Any]:
        work, scope, length = _Sending(), self.scope, len(header)
        work._scope, work._arrays, work._value = scope, header, result
        view = _core.address_of(header), length, False, None
        work._prepare(scope.native, _record(kind, peer, length), self.timeout, view, None, None)
        return work

    def arriving(self, kind: int, peer: int) -> Announcement[Any]:
        work: Announcement[Any] = Announcement()
        work._scope = scope = self.scope
        if (device := self.runtime.backend.device) is not None:
            self.caller_streams = self.caller_streams or CallerStreams(self.stream, device)
        work._prepare(scope.native, _record(kind, peer), self.timeout, None, None, None)
        return work


class _OneObject:
    """Reads the header that a broadcast or a receive has brought."""

    __slots__ = ("_fetch", "_request")

    def __init__(self, request: Request, fetch: Callable[..., Steps[list[Any]]]) -> None:
        self._request, self._fetch = request, fetch

    def further_steps(self, done: Announcement[Any]) -> Steps[Any] | None:
        header = done._memory()
        return None if serialization.is_complete(header) else self._steps(header, done._peer())

    def _steps(self, header: memoryview, source: int) -> Steps[Any]:
        parts = yield from self._fetch(self._request, header, source)
        return (yield from object_parts.rebuild(self._request, header, parts))

    def result(self, done: Announcement[Any]) -> Any:
        return serialization.unpack(done._memory())


class _Gathered:
    """Reads the headers of a gather. `root` is None for an all-gather."""

    def __init__(
        self, request: Request, obj: object, header: bytes, parts: list[Part], root: int | None
    ) -> None:
        self._request, self._obj, self._header, self._root = request, obj, header, root
        self._parts = [] if root == request.rank else parts
        self._receives = root in (None, request.rank)
        self._headers: dict[int, memoryview] = {}  # the other ranks'

    def further_steps(self, done: Announcement[Any]) -> Steps[Any] | None:
        if self._receives:
            memory, ends = done._memory(), itertools.accumulate(done._received_rows(), initial=0)
            for rank, (start, end) in enumerate(itertools.pairwise(ends)):
                if rank != self._request.rank:
                    self._headers[rank] = memory[start:end]
        if self._parts or not all(map(serialization.is_complete, self._headers.values())):
            return self._steps()
        return None

    def _steps(self) -> Steps[list[Any] | None]:
        request, root, parts = self._request, self._root, {}
        if root is not None and not self._receives:
            yield from object_parts.give(request, self._header, root, self._parts)
            return None
        # All parts first: senders must not be left waiting by an object that cannot be built.
        fetch = object_parts.share if root is None else object_parts.take
        for rank in range(request.size):
            if rank != request.rank:
                parts[rank] = yield from fetch(request, self._headers[rank], rank)
            elif self._parts:
                yield from object_parts.share(request, self._header, rank, self._parts)
        objects = [self._obj] * request.size
        for rank, header in self._headers.items():
            objects[rank] = yield from object_parts.rebuild(request, header, parts[rank])
        return objects

    def result(self, done: Announcement[Any]) -> list[Any] | None:
        objects = [self._obj] * self._request.size
        for rank, header in self._headers.items():
            objects[rank] = serialization.unpack(header)
        return objects if self._receives else None


class ObjectOperations(Operations):
    """Objects are plain data, arrays, dataclasses and the like, nested.

    The arrays inside keep their type. Leave them alone until the work is done: an operation that
    would write to one before it has been read is refused.
    """

    def _request(
        self, name: str, timeout: float | None, stream: object, collective: bool = True
    ) -> _Request:
        request = _Request(self._scope, name, timeout, stream, collective)
        request.need_matching("an object's unknown size")
        return request

    def _start(
        self, request: Request, header: Operation[Any], parts: list[Part], steps: Steps[Any]
    ) -> Work[Any]:
        """Issue `header` and run `steps`. Meanwhile refuse what would write to the parts."""
        runtime = request.runtime
        arrays: list[Any] = []
        for part in parts:
            arrays += part if isinstance(part, list) else [part]

        def guarded(key: object) -> Steps[Any]:
            try:
                return (yield from steps)
            finally:
                runtime.unsent.remove(key)
                runtime.engine.suspend_repeats(False)

        with all_or_abort(runtime):
            header._submit((), None)
            key = runtime.unsent.add(request.name, arrays)
            runtime.engine.suspend_repeats(True)
            return MultiStep(runtime, guarded(key))

    @overload
    def broadcast_object(
        self, obj: None, *, root: int = 0, timeout: float | None = None, stream: object = None
    ) -> Work[Any]: ...
    @overload
    def broadcast_object(
        self, obj: T | None, *, root: int = 0, timeout: float | None = None, stream: object = None
    ) -> Work[T]: ...
    def broadcast_object(
        self, obj: Any, *, root: int = 0, timeout: float | None = None, stream: object = None
    ) -> Work[Any]:
        """Give every rank the root's `obj`. What the others pass is ignored."""
        request = self._request("broadcast_object", timeout, stream)
        root = request.peer("root", root)
        if root != request.rank:
            arriving = request.arriving(Kind.BROADCAST, root)
            return arriving._issue(_OneObject(request, object_parts.share))
        header, parts = request.pack(obj)
        sending = request.sending(Kind.BROADCAST, root, header, obj)
        if not parts:
            sending._submit((), None)
            return sending

        def steps() -> Steps[Any]:
            yield sending
            yield from object_parts.share(request, header, root, parts)
            return obj

        return self._start(request, sending, parts, steps())

    def _gather_objects(
        self, request: _Request, obj: Any, label: int, root: int | None
    ) -> Work[Any]:
        header, parts = request.pack(obj)
        counts = [len(header) * (root in (None, rank)) for rank in range(request.size)]
        copies = request.size if root is None else 1
        request.read(np.broadcast_to(np.frombuffer(header, np.uint8), (copies, len(header))))
        request.write_like_source(None, None, None)
        record = pack_call(
            Kind.ALL_TO_ALL,
            request.source,
            shape=(sum(counts),),
            peer=root or 0,
            label=label,
            counts=counts,
        )
        exchange: Any = request.operation(record, Announcement)
        reader = _Gathered(request, obj, header, parts, root)
        if not parts:
            return exchange._issue(reader)  # type: ignore[no-any-return]

        def steps() -> Steps[Any]:
            exchange._follow(reader)
            return (yield exchange)

        return self._start(request, exchange, parts, steps())

    def all_gather_object(
        self, obj: Any, *, timeout: float | None = None, stream: object = None
    ) -> Work[list[Any]]:
        """Give every rank the list of all ranks' objects. Its own entry is `obj` itself."""
        request = self._request("all_gather_object", timeout, stream)
        return self._gather_objects(request, obj, Label.ALL_GATHER_OBJECT, None)

    def gather_object(
        self, obj: Any, *, root: int = 0, timeout: float | None = None, stream: object = None
    ) -> Work[list[Any] | None]:
        """Like `all_gather_object` at `root`. Elsewhere the result is None."""
        request = self._request("gather_object", timeout, stream)
        return self._gather_objects(request, obj, Label.GATHER_OBJECT, request.peer("root", root))

    def send_object(
        self, obj: Any, dst: int, *, timeout: float | None = None, stream: object = None
    ) -> Work[None]:
        """Send `obj` to rank `dst`, which must call `recv_object`."""
        request = self._request("send_object", timeout, stream, collective=False)
        dst = request.peer("dst", dst)
        header, parts = request.pack(obj)
        sending = request.sending(Kind.SEND, dst, header, None)
        if not parts:
            sending._submit((), None)
            return sending

        def steps() -> Steps[None]:
            yield sending
            yield from object_parts.give(request, header, dst, parts)

        return self._start(request, sending, parts, steps())

    def recv_object(
        self, src: int | None, *, timeout: float | None = None, stream: object = None
    ) -> Work[Any]:
        """Receive the next object from rank `src`, or from any. It is cancelled as `recv` is."""
        request = self._request("recv_object", timeout, stream, collective=False)
        src = request.sender(src)
        transfer = request.arriving(Kind.RECV, src)
        with all_or_abort(request.runtime):
            return Receive(transfer._issue(_OneObject(request, object_parts.take)), src)
