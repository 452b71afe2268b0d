"""The communicator itself, or one of its channels: one order of operations."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from aiocoll._backends.records import ROOT_KEY, pack_reason, scope_name
from aiocoll._backends.runtime import Runtime
from aiocoll._errors import ClosedError
from aiocoll._native import _core
from aiocoll._native.constants import EntryType

if TYPE_CHECKING:
    from aiocoll._api.receive import Route


class Scope:
    __slots__ = (
        "__weakref__",
        "closed",
        "key",
        "members",
        "native",
        "parent",
        "routes",
        "runtime",
        "timeout",
        "where",
    )

    def __init__(
        self,
        runtime: Runtime,
        key: bytes = ROOT_KEY,
        members: Sequence[int] | None = None,
        where: str = "",
        timeout: float | None = None,
    ) -> None:
        self.runtime = runtime
        self.members = members  # None for all ranks
        self.where = where  # completes an operation's name in messages
        self.timeout = timeout or runtime.settings.timeout
        self.key: str | int | None = None  # a channel's
        self.parent: Scope | None = None  # held, since a communicator closes once it is dropped
        self.closed = False
        self.routes: dict[int, Route] = {}
        everyone = range(runtime.log_size)
        self.native = _core.Scope(
            runtime.engine, scope_name(key, members or everyone), self.timeout
        )
        runtime.scopes[id(self)] = self

    @classmethod
    def private(cls, runtime: Runtime, key: bytes, members: Sequence[int] | None) -> "Scope":
        """For the later steps of an operation that has been matched, and cannot time out."""
        scope = cls(runtime, key, members, timeout=math.inf)
        del runtime.scopes[id(scope)]  # it outlasts the start of closing
        return scope

    def close(self, reason: str = "") -> None:
        self.closed = True
        self.runtime.engine.announce(EntryType.CLOSE, pack_reason(reason), self.native)

    def closed_error(self, name: str) -> ClosedError:
        if self.runtime.forked:
            return ClosedError(f"{name}: a forked child cannot use its parent's communicator")
        if self.closed and self.where and not self.runtime.closing:
            return ClosedError(f"{name}{self.where}: the channel is closed")
        reason = self.runtime.abort_reason
        how = "is closed" if reason is None else f"was aborted: {reason}"
        return ClosedError(f"{name}{self.where}: the communicator {how}")
