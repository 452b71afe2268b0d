"""Runs a program of model.py on real ranks."""

import anyio
import numpy as np

import aiocoll
from tests.contract.checks import (
    PATIENCE,
    assert_equal,
    assert_same,
    cancel_unstarted,
    during,
    until,
)
from tests.contract.model import Program


def _issue(scope, call):
    x = np.full(call.length, call.number)
    match call.kind:
        case "send":
            return scope.send(x, call.peer)
        case "recv":
            return scope.recv(call.peer, out=x if call.has_out else None)
        case "broadcast":
            return scope.broadcast(x, root=call.peer)
    return getattr(scope, call.kind)(x)


async def _perform(comm, action, scopes, works):
    match action.what, action.argument:
        case "open", _:
            scopes[action.key] = comm.channel(action.key)
        case "close", _:
            scopes.pop(action.key).close()
        case "cancel", call:
            await cancel_unstarted(works[call])
        case "issue", [call]:
            works[call] = _issue(scopes[action.key], call)
        case "issue", calls:
            with scopes[action.key].group() as group:
                works.update({call: _issue(group, call) for call in calls})


async def _settle_heirs(program, works, but):
    """Until it is done, a receive may yet take an earlier message that is handed on."""
    heirs = [work for call, work in works.items() if call in program.heirs and call != but]
    await until(lambda: all(work.done() for work in heirs))


async def _check(work, call, expected):
    with during(call), anyio.fail_after(PATIENCE):
        try:
            result = await work
        except aiocoll.AiocollError as error:
            assert type(error).__name__ == expected, f"got {error!r}, expected {expected}"
        else:
            if isinstance(expected, list):
                assert_same(result, np.repeat(expected, call.length))
            else:
                assert_equal(result, expected)


async def check_programs(comm, seeds, length):
    with comm.channel("lock step") as lock_step:
        for seed in seeds:
            program, scopes, works = Program(seed, comm.size, length), {None: comm}, {}
            with during(f"Program({seed}, {comm.size}, {length})"):
                actor = None
                for action in program.actions:
                    if action.what != "open" and actor != (actor := action.rank):
                        await lock_step.barrier()
                    if action.rank == comm.rank:
                        if action.what == "cancel":
                            await _settle_heirs(program, works, but=action.argument)
                        await _perform(comm, action, scopes, works)
                for call, work in works.items():
                    await _check(work, call, program.outcomes[call.number])
                await lock_step.barrier()
