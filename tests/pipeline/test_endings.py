"""Every piece ends with an error on all ranks when one is cancelled or dies."""

import asyncio
import os
import signal

import anyio
import numpy as np
import pytest

import aiocoll
from aiocoll import pipeline
from tests.contract.checks import PATIENCE, assert_works, during, raises
from tests.harness import on_ranks
from tests.pipeline.common import LOOPS, table

# Each uses a piece without end, and awaits `step` whenever it has made progress.


async def plan(comm, step):
    arrays = [np.zeros(4), np.zeros(4)]
    async with pipeline.FusionPlan(comm, arrays, bucket_bytes=32) as plan:
        while True:
            plan.add(0, arrays[0])
            await step()
            plan.add(1, arrays[1])
            await plan.finish()


async def balancer(comm, step):
    async with pipeline.Balancer(comm, 10) as balancer:
        while True:
            await balancer.update(1)
            await step()


async def barrier(comm, step):
    async with pipeline.SplitBarrier(comm) as barrier:
        while True:
            await barrier.wait(barrier.arrive())
            await step()


async def endless():
    while True:
        yield table(3)


async def consume(transfer, step):
    async with transfer as chunks:
        async for _ in chunks:
            await step()


async def broadcast(comm, step):
    await consume(pipeline.staged_broadcast(comm, endless(), chunk_bytes=64), step)


async def all_gather(comm, step):
    await consume(pipeline.staged_all_gather(comm, table(100), chunk_bytes=16, name="g"), step)


async def all_reduce(comm, step):
    await consume(pipeline.staged_all_reduce(comm, table(100), chunk_bytes=16, name="r"), step)


async def send(comm, step):
    async def source():
        while True:
            yield table(3)
            await step()

    if comm.rank == 0:
        await pipeline.staged_send(comm, source(), 1, chunk_bytes=48)
    else:
        await consume(pipeline.staged_recv(comm, 0), step)


async def stream(comm, step):
    async with (
        pipeline.StageReceiver(comm, 0) if comm.rank else pipeline.StageSender(comm, 1) as end
    ):
        while True:
            await (end.receive() if comm.rank else end.send(table(3)))
            await step()


async def tuning(comm, step):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(step)
        try:
            while True:
                await pipeline.tune(comm)
        except aiocoll.AiocollError as raised:
            error = raised
    raise error


PIECES = [plan, balancer, barrier, broadcast, all_gather, all_reduce, send, stream, tuning]


async def assert_ends_with(kind, culprit, piece, comm, step=anyio.lowlevel.checkpoint):
    outer = anyio.BrokenResourceError if piece is stream else kind
    with during(piece.__name__), anyio.fail_after(PATIENCE):
        with raises(outer, f"rank {culprit}") as caught:
            await piece(comm, step)
        assert piece is not stream or isinstance(caught.value.__cause__, kind)


@on_ranks(2, loops=LOOPS)
@pytest.mark.parametrize("culprit", [0, 1])
async def test_a_cancelled_rank_ends_each_piece_and_nothing_else(comm, culprit):
    for piece in PIECES:
        for at_once in (True, False):
            if comm.rank == culprit:
                with anyio.CancelScope() as scope:

                    async def cancel(scope=scope):
                        scope.cancel()

                    if at_once:
                        await cancel()
                    await piece(comm, cancel)
                assert scope.cancelled_caught, piece
            else:
                await assert_ends_with(aiocoll.ClosedError, culprit, piece, comm)
            await assert_works(comm)


@on_ranks(2)
async def test_so_does_a_task_that_asyncio_cancels_through_any_shield(comm):
    for piece in PIECES:
        if comm.rank == 1:
            started = asyncio.Event()

            async def step(started=started):
                started.set()
                await asyncio.sleep(0)

            task = asyncio.create_task(piece(comm, step))
            await started.wait()
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled(), task
        else:
            await assert_ends_with(aiocoll.ClosedError, 1, piece, comm)
        await assert_works(comm)


async def run_all_until_one_dies(comm, victim):
    running = set()

    async def fused(comm, step):
        while True:
            await pipeline.all_reduce_fused(comm, [np.zeros(2)])
            await pipeline.move_rows(comm, table(1), [1, 1], [2, 0])
            await step()

    async def run(piece, scope):
        async def step():
            running.add(piece)
            if len(running) == len(pieces) and comm.rank == victim:
                os.kill(os.getpid(), signal.SIGKILL)
            await anyio.sleep(0.005)

        await assert_ends_with(aiocoll.PeerLostError, victim, piece, scope, step)

    pieces = [*PIECES, fused]
    with comm.channel("fused") as channel:
        async with anyio.create_task_group() as tasks:
            for piece in PIECES:
                tasks.start_soon(run, piece, comm)
            tasks.start_soon(run, fused, channel)


@pytest.mark.parametrize(("victim", "loop"), [(0, "asyncio"), (1, "trio")])
def test_a_dead_peer_ends_every_piece(ranks, victim, loop):
    ranks.run(run_all_until_one_dies, 2, victim, loop=loop, lost=[victim])
