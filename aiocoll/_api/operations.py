"""The operations, which communicators, channels and groups all have."""

from collections.abc import Sequence
from typing import Any, TypeVar

from numpy import ndarray

from aiocoll._api.operation import Exchange, Operation, settle_refusal, submit
from aiocoll._api.receive import Receive
from aiocoll._api.reductions import Op
from aiocoll._api.request import Request
from aiocoll._api.scope import Scope
from aiocoll._api.work import Work
from aiocoll._arrays.array import Array, Shape
from aiocoll._backends.records import pack_call
from aiocoll._native.constants import Kind, Submit

A = TypeVar("A")
Counts = Sequence[int] | None

_MOST_PLAIN_CALLS = 1024


def _as_rows(x: Array) -> Shape:
    return x.shape or (1,)


class Operations:
    """Each method checks its arguments, issues the operation and returns a `Work`.

    A bad argument raises `TypeError` or `ValueError` before anything is sent. `timeout` limits the
    wait for the other ranks' calls, and `stream` is the CUDA stream on which the arrays become
    ready. Arrays are joined and cut along axis 0; `counts` gives the rows for each rank.
    """

    _scope: Scope
    _plain: dict[tuple[object, ...], bytes]  # the runtime's, or empty where it does not apply

    def _issue(self, request: Request, operation: Operation[Any]) -> Work[Any]:
        submit((operation,), (request.streams,))
        return operation

    def _reduction(
        self, request: Request, kind: int, op: Op, shape: Shape | None = None, **fields: Any
    ) -> Operation[Any]:
        reduction, number, scalar, _ = request.arithmetic(op)
        request.check_alignment()
        fields.update(reduction=reduction, number=number, scalar=scalar)
        return request.operation(pack_call(kind, request.source, shape=shape, **fields))

    def all_reduce(
        self,
        x: A,
        *,
        op: Op = "sum",
        out: Any = None,
        timeout: float | None = None,
        stream: object = None,
    ) -> Work[A]:
        """Reduce `x` over all ranks. The result is `x`, or `out` with `x` untouched."""
        plain = type(x) is ndarray and out is None and timeout is None and stream is None
        if plain and isinstance(op, str):
            key = x.dtype, x.shape, op  # type: ignore[attr-defined]
            if record := self._plain.get(key):
                work: Operation[A] = Operation()
                work._value = x
                work._scope = scope = self._scope
                status = work._submit_plain(scope.native, record, scope.timeout, x)
                if status > 0:
                    settle_refusal((work,), status)
                if status != Submit.NOT_PLAIN:
                    return work

        request = Request(self._scope, "all_reduce", timeout, stream)
        array = request.read(x)
        if out is None:
            request.write("x", x, array)
        else:
            request.write_like_source(out, array.shape, in_place_at=0)
        operation = self._reduction(request, Kind.ALL_REDUCE, op)
        if plain and isinstance(op, str):
            self._remember(key, operation._record())
        return self._issue(request, operation)

    def _remember(self, key: tuple[object, ...], record: bytes) -> None:
        if len(self._plain) >= _MOST_PLAIN_CALLS:
            self._plain.clear()
        if not (self._scope.runtime.tally or self._scope.runtime.lent):
            self._plain[key] = record

    def reduce(
        self,
        x: A,
        *,
        root: int = 0,
        op: Op = "sum",
        out: Any = None,
        timeout: float | None = None,
        stream: object = None,
    ) -> Work[A | None]:
        """Like `all_reduce` at `root`. Elsewhere the result is None, and nothing is written."""
        request = Request(self._scope, "reduce", timeout, stream)
        root, array = request.peer("root", root), request.read(x)
        if root == request.rank:
            if out is None:
                request.write("x", x, array)
            else:
                request.write_like_source(out, array.shape, in_place_at=0)
        return self._issue(request, self._reduction(request, Kind.REDUCE, op, peer=root))

    def reduce_scatter(
        self,
        x: A,
        *,
        op: Op = "sum",
        out: Any = None,
        counts: Counts = None,
        timeout: float | None = None,
        stream: object = None,
    ) -> Work[A]:
        """Reduce `x` over all ranks. The result is this rank's rows of that."""
        request = Request(self._scope, "reduce_scatter", timeout, stream)
        array, counts = request.read(x), request.counts(counts)
        start, rows = request.cut(array, counts)
        request.write_like_source(out, (rows, *array.shape[1:]), in_place_at=-start)
        shape = _as_rows(array)
        operation = self._reduction(request, Kind.REDUCE_SCATTER, op, shape, counts=counts)
        return self._issue(request, operation)

    def broadcast(
        self, x: Any, *, root: int = 0, timeout: float | None = None, stream: object = None
    ) -> Work[Any]:
        """Copy the root's `x` into everyone's. Other ranks may pass None and get a new array."""
        request = Request(self._scope, "broadcast", timeout, stream)
        root = request.peer("root", root)
        array: Array | None
        if root == request.rank:
            array, request.value = request.read(x), x
        else:
            array = request.write_unknown("x", x)
        return self._issue(request, request.operation(pack_call(Kind.BROADCAST, array, peer=root)))

    def _gather(
        self, request: Request, kind: int, x: object, root: int, out: object, counts: Counts
    ) -> Work[Any]:
        array, counts = request.read(x), request.counts(counts)
        start, rows = request.join(array, counts)
        if kind == Kind.ALL_GATHER or root == request.rank:
            request.write_like_source(out, (rows, *array.shape[1:]), in_place_at=start)
        record = pack_call(kind, array, shape=_as_rows(array), peer=root, counts=counts)
        return self._issue(request, request.operation(record))

    def all_gather(
        self,
        x: A,
        *,
        out: Any = None,
        counts: Counts = None,
        timeout: float | None = None,
        stream: object = None,
    ) -> Work[A]:
        """Join every rank's `x`, in rank order."""
        request = Request(self._scope, "all_gather", timeout, stream)
        return self._gather(request, Kind.ALL_GATHER, x, 0, out, counts)

    def gather(
        self,
        x: A,
        *,
        root: int = 0,
        out: Any = None,
        counts: Counts = None,
        timeout: float | None = None,
        stream: object = None,
    ) -> Work[A | None]:
        """Like `all_gather` at `root`. Elsewhere the result is None, and `out` is ignored."""
        request = Request(self._scope, "gather", timeout, stream)
        return self._gather(request, Kind.GATHER, x, request.peer("root", root), out, counts)

    def scatter(
        self,
        x: Any,
        *,
        root: int = 0,
        out: Any = None,
        counts: Counts = None,
        timeout: float | None = None,
        stream: object = None,
    ) -> Work[Any]:
        """Cut the root's `x` into a part for each rank. Other ranks pass None."""
        request = Request(self._scope, "scatter", timeout, stream)
        root, counts = request.peer("root", root), request.counts(counts)
        array: Array | None
        shape: Shape | None = None
        if root == request.rank:
            array = request.read(x)
            start, rows = request.cut(array, counts)
            request.write_like_source(out, (rows, *array.shape[1:]), in_place_at=-start)
            shape = _as_rows(array)
        elif (array := request.write_unknown("out", out)) and request.runtime.unmatched:
            shape = _whole_of_part(request, array, counts)
        items = array.items if array and root != request.rank else -1
        record = pack_call(
            Kind.SCATTER, array, shape=shape, peer=root, counts=counts, out_items=items
        )
        return self._issue(request, request.operation(record))

    def all_to_all(
        self,
        x: A,
        *,
        out: Any = None,
        counts: Counts = None,
        timeout: float | None = None,
        stream: object = None,
    ) -> Work[A]:
        """Send each rank its part of `x`, and join the parts that were sent to this one.

        `counts` is what this rank sends; the work's `counts` is what it received.
        """
        request = Request(self._scope, "all_to_all", timeout, stream)
        array, counts = request.read(x), request.counts(counts)
        if counts:
            request.need_matching("counts")
        request.cut(array, counts)
        shape = _as_rows(array)
        # Otherwise another rank may pass counts, even if this one does not.
        request.write_like_source(out, shape if request.runtime.direct else None, in_place_at=None)
        items = request.target.items if request.target else -1
        record = pack_call(Kind.ALL_TO_ALL, array, shape=shape, counts=counts, out_items=items)
        return self._issue(request, request.operation(record, Exchange))

    def barrier(self, *, timeout: float | None = None, stream: object = None) -> Work[None]:
        """Arrive now. The work is done when all ranks have."""
        request = Request(self._scope, "barrier", timeout, stream)
        return self._issue(request, request.operation(_BARRIER))

    def send(
        self, x: object, dst: int, *, timeout: float | None = None, stream: object = None
    ) -> Work[None]:
        """Send `x` to rank `dst`. The work is done only once that rank has called `recv`."""
        request = Request(self._scope, "send", timeout, stream, collective=False)
        record = pack_call(Kind.SEND, request.read(x), peer=request.peer("dst", dst))
        return self._issue(request, request.operation(record))

    def recv(
        self, src: int, *, out: Any = None, timeout: float | None = None, stream: object = None
    ) -> Work[Any]:
        """Receive the next array from rank `src`, into `out` or a new array.

        If its last waiter is cancelled it consumes nothing: the message goes to the next `recv`.
        """
        request = Request(self._scope, "recv", timeout, stream, collective=False)
        src, array = request.peer("src", src), request.write_unknown("out", out)
        transfer = request.operation(pack_call(Kind.RECV, array, peer=src))
        self._issue(request, transfer)
        return self._receiving(Receive(transfer, src, array, request.streams))

    def _receiving(self, receive: Receive[Any]) -> Work[Any]:
        return receive


_BARRIER = pack_call(Kind.BARRIER)


def _whole_of_part(request: Request, part: Array, counts: Sequence[int]) -> Shape:
    """Without matching, this rank's own call has to stand for the root's."""
    if not counts:
        return request.size, part.items
    rows = counts[request.rank]
    if part.items % rows if rows else part.items:
        raise ValueError(f"scatter: out holds {part.items} elements, which are not {rows} rows")
    return sum(counts), part.items // rows if rows else 0
