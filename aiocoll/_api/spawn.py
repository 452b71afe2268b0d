"""Runs a function on several ranks, each in a new process."""

import asyncio
import contextlib
import inspect
import os
import pickle
import secrets
import time
import traceback
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from aiocoll._api.connect import connect, reserve_port
from aiocoll._control import settings
from aiocoll._control.processes import describe_exit, die_with_parent, rank_variables
from aiocoll._errors import ClosedError, PeerLostError, summarize

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

T = TypeVar("T")

# Once a rank has failed, the others get this long to notice and end by themselves.
_GRACE = 5.0


class RankTraceback(Exception):
    """The cause of an exception that was raised in another process: its traceback there."""


def _run_rank(variables: dict[str, str], parent: int, call: bytes, pipe: "Connection") -> None:
    die_with_parent(parent)
    os.environ.update(variables)

    async def main() -> Any:
        function, args = pickle.loads(call)
        async with connect() as comm:
            return await function(comm, *args)

    try:
        outcome = pickle.dumps((True, asyncio.run(main()), ""))
    except BaseException as error:
        text = traceback.format_exc()
        try:
            outcome = pickle.dumps((False, error, text))
            pickle.loads(outcome)
        except Exception:
            outcome = pickle.dumps((False, RuntimeError(summarize(error)), text))
    pipe.send_bytes(outcome)


def spawn(fn: Callable[..., Awaitable[T]], n: int, *args: Any) -> list[T]:
    """Run `async fn(comm, *args)` in `n` new processes, and return their results by rank.

    It blocks until all have ended. If any fails, it raises the exception that started the trouble,
    with that rank's traceback as its cause. As with `multiprocessing`, `fn` must be importable, it
    and its arguments and result are pickled, and a script needs `if __name__ == "__main__":`.
    """
    import multiprocessing

    if not callable(fn) or inspect.isasyncgenfunction(fn) or _is_plain_function(fn):
        raise TypeError(f"spawn: fn must be an async function, not {fn!r}")
    if (n := settings.as_int("spawn: n", n)) < 1:
        raise ValueError(f"spawn: n is {n}, but must be at least 1")
    settings.check_size_limit(n)
    try:
        call = pickle.dumps((fn, args))
    except Exception as error:
        raise TypeError(
            f"spawn: fn and args must be picklable, so fn belongs at the top of a module: {error}"
        ) from error

    context, token = multiprocessing.get_context("spawn"), secrets.token_hex(16)
    reservation, address = reserve_port()
    processes: list[Any] = []
    pipes: list[Connection] = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(reservation)
        stack.callback(_end, processes)
        for rank in range(n):
            ours, theirs = context.Pipe(duplex=False)
            pipes.append(stack.enter_context(ours))
            with theirs:
                arguments = rank_variables(rank, n, address, token), os.getpid(), call, theirs
                process = context.Process(target=_run_rank, args=arguments, name=f"rank {rank}")
                process.start()
            processes.append(process)
        results, errors = _collect(processes, pipes)
        for process in processes:
            process.join(0 if errors else None)
    if errors:
        # The others' errors only tell of the first.
        raise min(errors, key=lambda error: error[0])[1]
    return [results[rank] for rank in range(n)]


def _is_plain_function(fn: object) -> bool:
    return inspect.isfunction(fn) and not inspect.iscoroutinefunction(inspect.unwrap(fn))


def _end(processes: list[Any]) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.join()
        process.close()


def _collect(
    processes: list[Any], pipes: "list[Connection]"
) -> tuple[dict[int, Any], list[tuple[bool, BaseException]]]:
    """Return the results, and each error with whether it merely follows from another."""
    from multiprocessing.connection import wait

    results: dict[int, Any] = {}
    errors: list[tuple[bool, BaseException]] = []
    running = set(range(len(processes)))
    give_up_at = None
    while running and (give_up_at is None or time.monotonic() < give_up_at):
        wait([pipes[rank] for rank in running], 0.2)
        for rank in sorted(running):
            # A child that the rank forked may hold its pipe open.
            if processes[rank].is_alive() and not pipes[rank].poll():
                continue
            running.remove(rank)
            try:
                data = pipes[rank].recv_bytes() if pipes[rank].poll() else b""
            except (EOFError, OSError):
                data = b""
            if not data:
                processes[rank].join()
                how = describe_exit(processes[rank].exitcode)
                errors.append((False, PeerLostError(f"spawn: rank {rank} {how}", [rank])))
                continue
            succeeded, value, text = pickle.loads(data)
            if succeeded:
                results[rank] = value
            else:
                value.__cause__ = RankTraceback(f"on rank {rank}:\n{text}")
                errors.append((isinstance(value, PeerLostError | ClosedError), value))
        if errors and give_up_at is None:
            give_up_at = time.monotonic() + _GRACE
    return results, errors
