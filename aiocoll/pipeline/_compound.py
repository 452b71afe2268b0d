"""Groups that have been issued, and the copying that remains once they are done."""

import contextlib
import hashlib
import threading
from collections.abc import Callable, Coroutine, Generator, Iterator
from typing import Any, TypeVar

import anyio.lowlevel
import numpy as np

from aiocoll import AiocollError, Group, MismatchError

T = TypeVar("T")


def stamp(description: str) -> np.ndarray[Any, Any]:
    """Return an empty array whose shape is a digest.

    As a member of a group it moves nothing, but the group matches only if the descriptions do.
    """
    digest = hashlib.blake2b(description.encode(), digest_size=7).digest()
    return np.empty((0, int.from_bytes(digest)), np.uint8)


def _error_of(group: Group) -> AiocollError | None:
    try:
        group.result()
    except AiocollError as error:
        return error
    return None


class CompoundWork(Coroutine[Any, Any, T]):
    """Like a `Work`, for a call that was issued as groups. The constructor is not public.

    Cancelling ends the wait, not the operations, and it can be awaited again. Its arrays hold the
    result only once an await, `done`, `result` or `wait` has seen it finish.
    """

    def __init__(
        self,
        groups: list[Group],
        value: Callable[[], T],
        copies: Iterator[bool] | None = None,
        mismatch: Callable[[], str] | None = None,
    ) -> None:
        """`copies` yields True between short steps. `mismatch` explains unequal stamps."""
        self._groups, self._value, self._mismatch = groups, value, mismatch
        self._copies = copies or iter(())
        self._lock = threading.Lock()
        self._steps: Generator[Any, Any, T] | None = None

    def _differs(self, group: Group) -> bool:
        """Later groups would then fail alike, if the other ranks have them at all."""
        return self._mismatch is not None and isinstance(_error_of(group), MismatchError)

    def _raise_if_failed(self) -> None:
        errors = [error for group in self._groups if group.done() and (error := _error_of(group))]
        if errors and self._mismatch and isinstance(errors[0], MismatchError):
            raise MismatchError(self._mismatch()) from errors.pop(0)
        if errors:
            raise errors.pop(0)

    def _needed(self) -> Iterator[Group]:
        for group in self._groups:
            yield group
            if group is not self._groups[-1] and self._differs(group):
                return

    def _copy_some(self) -> bool:
        with self._lock:
            return next(self._copies, False)

    def _conclude(self) -> T:
        self._raise_if_failed()
        while self._copy_some():
            pass
        return self._value()

    async def _finish(self) -> T:
        for group in self._needed():
            with contextlib.suppress(AiocollError):
                await group
        self._raise_if_failed()
        while self._copy_some():
            await anyio.lowlevel.checkpoint()
        return self._value()

    def __await__(self) -> Generator[Any, Any, T]:
        return self._finish().__await__()

    def wait(self) -> T:
        """Block this thread until it is done, and return its result."""
        for group in self._needed():
            with contextlib.suppress(AiocollError):
                group.wait()
        return self._conclude()

    def done(self) -> bool:
        """Return whether it has succeeded or failed, so that its arrays are the caller's again."""
        if not all(group.done() for group in self._needed()):
            return False
        with contextlib.suppress(AiocollError):
            self._conclude()
        return True

    def result(self) -> T:
        """Return its result or raise its error. Raises `RuntimeError` if it is not done."""
        if not self.done():
            raise RuntimeError("the work is not done: await it, or call wait() on a thread")
        return self._conclude()

    # ---- The coroutine protocol, so that one task at a time can run it. ----

    def send(self, value: Any, /) -> Any:
        steps, self._steps = self._steps or self.__await__(), None
        request = steps.send(value)
        self._steps = steps
        return request

    def throw(self, *error: Any) -> Any:
        steps, self._steps = self._steps or self.__await__(), None
        request = steps.throw(*error)
        self._steps = steps
        return request

    def close(self) -> None:
        steps, self._steps = self._steps, None
        if steps is not None:
            steps.close()

    # Event loops look at these to learn whether a task has started.
    cr_running = False
    cr_frame = None

    @property
    def cr_suspended(self) -> bool:
        return self._steps is not None
