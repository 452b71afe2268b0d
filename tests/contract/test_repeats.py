"""A call that repeats an earlier one skips Python's checks, and must behave just as that did."""

import numpy as np
import pytest
from numpy.testing import assert_equal

import aiocoll
from tests.harness import on_ranks


@on_ranks(2)
@pytest.mark.parametrize("given", [False, True], ids=["new", "out"])
async def test_every_operation_gives_fresh_results_when_repeated(comm, given):
    rank, earlier = comm.rank, []

    def out(length):
        return np.zeros(length, np.int64) if given else None

    for step in range(4):
        both = np.arange(8).reshape(2, 4) + 100 * step
        x, total, root = both[rank], both.sum(0), step // 2
        sending = comm.send(x, 1 - rank)
        results = [
            (comm.all_reduce(x.copy(), out=out(4)), total),
            (comm.all_reduce(x.copy(), op="max", out=out(4)), both[1]),
            (comm.reduce(x.copy(), root=root, out=out(4)), total if rank == root else None),
            (comm.reduce_scatter(x, out=out(2)), total.reshape(2, 2)[rank]),
            (comm.broadcast(x if rank == root else out(4), root=root), both[root]),
            (comm.all_gather(x, out=out(8)), both.ravel()),
            (comm.gather(x, root=root, out=out(8)), both.ravel() if rank == root else None),
            (comm.scatter(x, root=root, out=out(2)), both[root].reshape(2, 2)[rank]),
            (comm.all_to_all(x, out=out(4)), both.reshape(2, 2, 2)[:, rank].ravel()),
            (comm.recv(1 - rank, out=out(4)), both[1 - rank]),
            (comm.barrier(), None),
        ]
        earlier += [(await work, expected) for work, expected in results]
        await sending
        for result, expected in earlier:
            assert_equal(result, expected)


@on_ranks(2)
async def test_a_repeat_with_a_bad_argument_is_still_refused(comm):
    x, whole = np.ones(4), np.ones(9)
    for _ in range(2):
        await comm.all_reduce(x)
        await comm.all_gather(x, out=whole[:8])
        await comm.broadcast(x, root=1)
    frozen = np.ones(4)
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        comm.all_reduce(frozen)
    with pytest.raises(ValueError, match="overlaps"):
        comm.all_gather(whole[1:5], out=whole[:8])
    with pytest.raises(TypeError, match="root must be an int"):
        comm.broadcast(x, root=True)
    with pytest.raises(TypeError, match="masked"):
        comm.all_reduce(np.ma.ones(4))
    with comm.channel("closed") as channel:
        await channel.all_reduce(x)
    with pytest.raises(aiocoll.ClosedError):
        channel.all_reduce(x)
    with pytest.raises(aiocoll.MismatchError):
        await comm.all_reduce(x.view(np.int64) if comm.rank else x)
    columns = np.ones((4, 2))
    await comm.all_reduce(columns[:, 0])
    assert_equal(columns, [[2, 1]] * 4)
