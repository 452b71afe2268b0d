import anyio
import numpy as np

import aiocoll
from aiocoll.pipeline import SplitBarrier
from tests.contract.checks import assert_equal, assert_works, give_up_on, meet, raises
from tests.harness import on_ranks
from tests.pipeline.common import LOOPS


@on_ranks(1, 3, loops=LOOPS)
async def test_phases_count_up_and_ranks_are_elected_in_turn(comm):
    async with SplitBarrier(comm) as barrier:
        phases = [barrier.arrive() for _ in range(7)]
        assert_equal(phases, list(range(7)))
        elected = [await barrier.wait(phase) for phase in reversed(phases)]
        assert_equal(elected, [phase % comm.size for phase in reversed(phases)])
        assert_equal(await barrier.wait(barrier.arrive()), 7 % comm.size)
        assert_equal(await barrier.wait(0), 0)


@on_ranks(2, loops=LOOPS)
async def test_a_phase_needs_every_arrival_of_every_rank(comm):
    async with SplitBarrier(comm, arrivals=1 + 2 * comm.rank) as barrier:
        for phase in range(2):
            for _ in range(1 + comm.rank):
                assert_equal(barrier.arrive(), phase)
            await meet(comm)
            await give_up_on(barrier.wait(phase))
            await meet(comm)
            async with anyio.create_task_group() as tasks:
                for _ in range(3):
                    tasks.start_soon(barrier.wait, phase)
                if comm.rank == 1:
                    await anyio.wait_all_tasks_blocked()
                    assert_equal(barrier.arrive(), phase)


@on_ranks(2, loops=LOOPS)
async def test_an_arrival_tied_to_work_holds_back_its_phase_and_the_next(comm):
    x = np.zeros(3)
    async with SplitBarrier(comm) as barrier:
        barrier.arrive(after=comm.recv(1, out=x) if comm.rank == 0 else None)
        barrier.arrive()
        await meet(comm)
        await give_up_on(barrier.wait(0))
        await give_up_on(barrier.wait(1))
        await meet(comm)
        if comm.rank == 1:
            await comm.send(np.ones(3), 0)
            await barrier.wait(1)
    # Rank 0 never waited, but leaving its block saw its arrivals through.
    assert_equal(x.sum(), 3 * (comm.rank == 0))


@on_ranks(2, loops=LOOPS)
async def test_tied_work_that_fails_is_an_error_on_all_ranks(comm):
    for waits in (True, False):
        with raises([aiocoll.MismatchError, aiocoll.ClosedError][comm.rank], "disagree"):
            async with SplitBarrier(comm) as barrier:
                await barrier.wait(barrier.arrive())
                work = comm.all_reduce(np.ones(1 + comm.rank))
                phase = barrier.arrive(after=None if comm.rank else work)
                if waits or comm.rank:
                    await barrier.wait(phase)
        with raises(aiocoll.MismatchError):
            await work
    await assert_works(comm)


@on_ranks(1)
async def test_misuse_is_named(comm):
    with raises(ValueError, "arrivals"):
        SplitBarrier(comm, 0)
    with raises(TypeError, "Communicator"), comm.channel("a") as channel:
        SplitBarrier(channel)
    async with SplitBarrier(comm) as barrier:
        with raises(TypeError, "after"):
            barrier.arrive(after=3)
        with raises(ValueError, "phase"):
            await barrier.wait(-1)
    with raises(aiocoll.ClosedError, "ended"):
        barrier.arrive()
