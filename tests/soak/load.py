"""The work that ranks do while they are struck. Every result is checked."""

import asyncio
import random

import numpy as np

LENGTHS = (1, 5, 300, 5_000, 70_000, 400_000)


def data(pid, length):
    return np.arange(length) * 3 + pid


def issue(scope, pids, dice):
    """Start one operation. Return its works, the array that it writes and what that should hold."""
    length, rank, size = dice.choice(LENGTHS), scope.rank, scope.size
    own, root = data(pids[rank], length), dice.randrange(size)
    match dice.choice(("all_reduce", "all_reduce", "all_gather", "broadcast", "ring")):
        case "all_reduce":
            return [scope.all_reduce(own)], own, data(0, length) * size + sum(pids)
        case "all_gather":
            out, parts = np.zeros(size * length, own.dtype), [data(pid, length) for pid in pids]
            return [scope.all_gather(own, out=out)], out, np.concatenate(parts)
        case "broadcast":
            return [scope.broadcast(own, root=root)], own, data(pids[root], length)
        case _:
            out = np.zeros_like(own)
            works = [scope.recv((rank - 1) % size, out=out), scope.send(own, (rank + 1) % size)]
            return works, out, data(pids[rank - 1], length)


async def step(comm, pids, seed, abandoned):
    """Run several operations at once. Arrays of those that fail go to `abandoned`, with a copy."""
    dice, issued, errors = random.Random(seed), [], []
    with comm.channel("load") as channel:
        try:
            for _ in range(dice.randint(1, 4)):
                issued.append(issue(dice.choice((comm, channel)), pids, dice))
        finally:
            for works, array, expected in issued:
                outcomes = await asyncio.gather(*works, return_exceptions=True)
                errors += [each for each in outcomes if isinstance(each, Exception)]
                if isinstance(outcomes[0], Exception):
                    abandoned.append((array, array.copy()))
                else:
                    np.testing.assert_array_equal(array, expected, "a wrong result")
    if errors:
        raise errors[0]
