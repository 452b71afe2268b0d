"""Many arrays in few operations."""

import contextlib
import functools
import itertools
import operator
import secrets
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from aiocoll import Channel, ClosedError, Communicator, Group, PreMulSum, ReduceOp
from aiocoll.pipeline._buckets import (
    MOST_MEMBERS,
    Bucket,
    Buffers,
    Issue,
    cut_into_buckets,
    issue_group,
)
from aiocoll.pipeline._checks import at_least, need_communicator, need_scope, rank_of
from aiocoll.pipeline._compound import CompoundWork, stamp
from aiocoll.pipeline._piece import Piece, agree, dismiss, open_channel
from aiocoll.pipeline._views import HostArray, Spec, host_view, need_writable, spec_of

BUCKET_BYTES = 4 * 2**20

Op = str | ReduceOp | PreMulSum
# The fields of the arrays' specs, as three tuples: those are quick to make and to hash.
_Signature = tuple[tuple[Any, ...], ...]

_DTYPE, _SHAPE, _IS_PLAIN = map(operator.attrgetter, ("dtype", "shape", "flags.carray"))


def name_of_op(subject: str, op: object) -> str:
    if isinstance(op, PreMulSum):
        return "PreMulSum"  # its scalar may differ between ranks
    choices = [member.value for member in ReduceOp]
    if not isinstance(op, str) or op not in choices:
        kind = ValueError if isinstance(op, str) else TypeError
        raise kind(f"{subject}: op is {op!r}, but must be one of {choices} or a PreMulSum")
    return str(op)


def _as_list(subject: str, arrays: Any) -> list[Any]:
    if hasattr(arrays, "shape") or isinstance(arrays, Mapping) or not isinstance(arrays, Iterable):
        raise TypeError(
            f"{subject}: arrays must be a list of arrays, not a {type(arrays).__name__}"
        )
    return list(arrays)


def _inspect(subject: str, arrays: list[Any], written: bool) -> tuple[list[Any], _Signature]:
    """Return the arrays' host views and signature. There may be thousands, hence the `map`s."""
    if written and len(set(map(id, arrays))) < len(arrays):
        seen: dict[int, int] = {}
        for index, array in enumerate(arrays):
            if (first := seen.setdefault(id(array), index)) != index:
                spec_of(f"{subject}: arrays[{first}]", array, host_view(array))
                raise ValueError(f"{subject}: arrays[{first}] and arrays[{index}] are one array")
    views = arrays if set(map(type, arrays)) == {np.ndarray} else list(map(host_view, arrays))
    on_host = views is arrays or not any(view is None for view in views)
    if written and not (on_host and all(map(_IS_PLAIN, views))):
        for index, view in enumerate(views):
            if view is not None:
                need_writable(f"{subject}: arrays[{index}]", view)
    if on_host:
        return views, (tuple(map(_DTYPE, views)), tuple(map(_SHAPE, views)), (True,) * len(views))
    specs = [spec_of(f"{subject}: arrays[{i}]", arrays[i], view) for i, view in enumerate(views)]
    return views, tuple(zip(*specs, strict=True))


@functools.lru_cache(maxsize=16)
def _one_bucket(signature: _Signature) -> tuple[Bucket, HostArray]:
    specs = list(map(Spec, *signature))
    return Bucket(dict(enumerate(specs))), stamp("\n".join(map(str, specs)))


def _fuse(
    subject: str, comm: Communicator | Channel, given: Any, issue: Issue, sends: bool, gets: bool
) -> CompoundWork[list[Any]]:
    arrays = _as_list(subject, given)
    views, signature = _inspect(subject, arrays, gets)
    bucket, digest = _one_bucket(signature)
    buffers = bucket.allocate()
    if sends:
        for index, slot in buffers.slots.items():
            slot[...] = views[index]
    members = bucket.members(buffers, arrays)
    parts = [members[at : at + MOST_MEMBERS] for at in range(0, len(members) or 1, MOST_MEMBERS)]
    if len(parts) > 1:
        _rehearse(subject, comm, members, issue)
    groups = [issue_group(subject, comm, part, issue, digest) for part in parts]

    def mismatch() -> str:
        total = sum(spec.nbytes for spec in map(Spec, *signature))
        return (
            f"{subject}: the ranks' calls disagree. Rank {comm.rank} passed {len(arrays)} arrays "
            f"of {total} bytes in all; every rank must pass the same shapes and dtypes, in the "
            "same order and the same place (host or device), with the same op or root"
        )

    copies = bucket.unpack(buffers, views) if gets else None
    return CompoundWork(groups, lambda: arrays, copies, mismatch)


class _RehearsalOver(Exception):
    pass


def _rehearse(
    subject: str, scope: Communicator | Channel, members: list[tuple[int, Any]], issue: Issue
) -> None:
    """Have a bad array refused before the first of several groups is sent."""

    def check(group: Group, array: Any) -> None:
        if array is _RehearsalOver:
            raise _RehearsalOver
        issue(group, array)

    with contextlib.suppress(_RehearsalOver):
        issue_group(subject, scope, [*members, (-1, _RehearsalOver)], check)


def all_reduce_fused(
    comm: Communicator | Channel,
    arrays: Iterable[Any],
    *,
    op: Op = "sum",
    timeout: float | None = None,
    stream: object = None,
) -> CompoundWork[list[Any]]:
    """Reduce each of `arrays` in place. The result is the list of them.

    It is issued now, in `comm`'s order. Small host arrays are read now and written when it is
    awaited, so no other operation on them may be in flight meanwhile.
    """
    need_scope("all_reduce_fused", comm)
    name_of_op("all_reduce_fused", op)

    def issue(group: Group, array: Any) -> None:
        group.all_reduce(array, op=op, timeout=timeout, stream=stream)

    return _fuse("all_reduce_fused", comm, arrays, issue, sends=True, gets=True)


def broadcast_fused(
    comm: Communicator | Channel,
    arrays: Iterable[Any],
    *,
    root: int = 0,
    timeout: float | None = None,
    stream: object = None,
) -> CompoundWork[list[Any]]:
    """Copy each of the root's `arrays` into everyone's. Otherwise like `all_reduce_fused`."""
    need_scope("broadcast_fused", comm)
    is_root = rank_of(comm, "broadcast_fused: root", root) == comm.rank

    def issue(group: Group, array: Any) -> None:
        group.broadcast(array, root=root, timeout=timeout, stream=stream)

    return _fuse("broadcast_fused", comm, arrays, issue, sends=is_root, gets=not is_root)


class _Round:
    """One pass over a plan's arrays."""

    def __init__(self, buckets: list[Bucket], buffers: list[Buffers], count: int) -> None:
        self.buffers = buffers
        self.arrays: list[Any] = [None] * count
        self.views: list[Any] = [None] * count
        self.missing = [len(bucket.indices) for bucket in buckets]
        self.groups: list[Group] = []


class FusionPlan(Piece):
    """Reduces arrays like `arrays` again and again, in buckets of at most `bucket_bytes`.

    Every rank enters it with `async with`, which raises `MismatchError` if their plans differ. An
    array larger than a bucket gets one to itself. Each bucket has a channel, so the ranks may
    complete theirs in different orders.
    """

    def __init__(
        self,
        comm: Communicator,
        arrays: Iterable[Any],
        *,
        op: Op = "sum",
        bucket_bytes: int = BUCKET_BYTES,
        name: str = "",
    ) -> None:
        need_communicator("FusionPlan", comm)
        self._comm, self._op, self._name = comm, op, name
        self._op_name = name_of_op("FusionPlan", op)
        self._signature = _inspect("FusionPlan", _as_list("FusionPlan", arrays), False)[1]
        self._specs = list(map(Spec, *self._signature))
        self._bucket_bytes = at_least(1, "FusionPlan: bucket_bytes", bucket_bytes)
        self._buckets = cut_into_buckets(self._specs, self._bucket_bytes)
        self._bucket_of = [n for n, bucket in enumerate(self._buckets) for _ in bucket.indices]
        self._spare: list[list[Buffers]] = []
        self._round: _Round | None = None
        self._failure: str | None = None
        self._lock = threading.Lock()

    @property
    def buckets(self) -> list[tuple[int, ...]]:
        """For each bucket, the indices of its arrays."""
        return [bucket.indices for bucket in self._buckets]

    def __repr__(self) -> str:
        return f"<aiocoll FusionPlan of {len(self._specs)} arrays in {len(self._buckets)} buckets>"

    async def _open(self, stack: contextlib.AsyncExitStack) -> None:
        stack.callback(lambda: dismiss(self._round.groups if self._round else ()))
        channel = stack.enter_context(open_channel(self._comm, "fusion plan", self._name))
        facts = {
            "the number of arrays": len(self._specs),
            **{f"arrays[{index}]": str(spec) for index, spec in enumerate(self._specs)},
            "op": self._op_name,
            "bucket_bytes": self._bucket_bytes,
        }
        if channel.rank == 0:
            facts["key"] = secrets.token_hex(16)
        key = (await agree(channel, "FusionPlan", facts))["key"]
        self._channels = [
            stack.enter_context(open_channel(self._comm, "bucket", f"{key}/{number}"))
            for number in range(len(self._buckets))
        ]
        # A rank that was cancelled above has no buckets' channels to close, so find that out now.
        await channel.barrier()

    # ---- One array at a time ----

    def add(self, index: int, array: Any) -> None:
        """Hand over the array at `index`, in any order and from any thread.

        Its bucket is issued if this completes it. Leave it alone until `finish`'s work is done.
        """
        if (index := at_least(0, "add: index", index)) >= len(self._specs):
            raise ValueError(f"add: index is {index}, but the plan has {len(self._specs)} arrays")
        view = host_view(array)
        self._need_spec("add", index, spec_of(f"add: arrays[{index}]", array, view))
        if view is not None and not view.flags.carray:
            need_writable(f"add: arrays[{index}]", view)
        with self._lock:
            self._need_working()
            round = self._round = self._round or self._new_round()
            if round.arrays[index] is not None:
                raise RuntimeError(f"add: arrays[{index}] was added already; call finish() first")
            round.arrays[index], round.views[index] = array, view
            number = self._bucket_of[index]
            if (slot := round.buffers[number].slots.get(index)) is not None:
                slot[...] = view
            round.missing[number] -= 1
            if not round.missing[number]:
                self._issue("add", round, number, self._reduce)

    def finish(self) -> CompoundWork[list[Any]]:
        """End the round of `add`s. The work's result is the list of arrays, reduced in place."""
        with self._lock:
            self._need_working()
            round = self._round or self._new_round()
            if any(round.missing):
                missing = [index for index, array in enumerate(round.arrays) if array is None]
                raise RuntimeError(
                    f"finish: {len(missing)} of the plan's arrays have not been added, at indices "
                    f"{', '.join(map(str, missing[:10]))}{', ...' * (len(missing) > 10)}"
                )
            self._round = None
        return self._work_of(round, gets=True)

    # ---- All at once ----

    def all_reduce(self, arrays: Iterable[Any]) -> CompoundWork[list[Any]]:
        """Add every array, and finish."""
        return self._whole_round("all_reduce", arrays, self._reduce, sends=True, gets=True)

    def broadcast(self, arrays: Iterable[Any], *, root: int = 0) -> CompoundWork[list[Any]]:
        """Copy each of the root's `arrays` into everyone's."""
        is_root = rank_of(self._comm, "broadcast: root", root) == self._comm.rank

        def issue(group: Group, array: Any) -> None:
            group.broadcast(array, root=root)

        return self._whole_round("broadcast", arrays, issue, sends=is_root, gets=not is_root)

    def _whole_round(
        self, subject: str, given: Any, issue: Issue, sends: bool, gets: bool
    ) -> CompoundWork[list[Any]]:
        arrays = _as_list(subject, given)
        if len(arrays) != len(self._specs):
            raise ValueError(
                f"{subject}: got {len(arrays)} arrays for a plan of {len(self._specs)}"
            )
        views, signature = _inspect(subject, arrays, gets)
        if signature != self._signature:
            for index, spec in enumerate(map(Spec, *signature)):
                self._need_spec(subject, index, spec)
        with self._lock:
            self._need_working()
            if self._round:
                raise RuntimeError(f"{subject}: a round of add() is under way; call finish() first")
            round = self._new_round()
            round.arrays, round.views = arrays, views
            for number, buffers in enumerate(round.buffers):
                if sends:
                    for index, slot in buffers.slots.items():
                        slot[...] = views[index]
                self._issue(subject, round, number, issue)
        return self._work_of(round, gets)

    # ---- Both ----

    def _need_working(self) -> None:
        self._need_open()
        if self._failure:
            raise ClosedError(f"FusionPlan: it ended with {self._failure}")

    def _need_spec(self, subject: str, index: int, spec: Spec) -> None:
        if spec != (planned := self._specs[index]) and str(spec) != str(planned):
            raise ValueError(f"{subject}: arrays[{index}] is {spec}, but the plan has {planned}")

    def _new_round(self) -> _Round:
        # The kept buffers are missing only while an earlier round has not been awaited.
        buffers = self._spare.pop() if self._spare else [b.allocate() for b in self._buckets]
        return _Round(self._buckets, buffers, len(self._specs))

    def _reduce(self, group: Group, array: Any) -> None:
        group.all_reduce(array, op=self._op)

    def _issue(self, subject: str, round: _Round, number: int, issue: Issue) -> None:
        members = self._buckets[number].members(round.buffers[number], round.arrays)
        try:
            round.groups.append(issue_group(subject, self._channels[number], members, issue))
        except BaseException as error:
            # Other buckets may have gone, so this round can be neither finished nor repeated.
            self._failure = repr(error)
            for channel in self._channels:
                channel.close(self._failure)
            raise

    def _work_of(self, round: _Round, gets: bool) -> CompoundWork[list[Any]]:
        def copies() -> Iterator[bool]:
            for bucket, buffers in zip(self._buckets, round.buffers, strict=True):
                if gets and buffers.slots:
                    yield from itertools.chain(bucket.unpack(buffers, round.views), [True])
            self._spare = [round.buffers]

        return CompoundWork(round.groups, lambda: round.arrays, copies())
