"""Ctrl-C, cancellation and closing at the worst moments."""

import asyncio
import contextlib
import os
import signal
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_equal

import aiocoll
from aiocoll._arrays import create
from tests.harness import on_ranks


@on_ranks(2)
def test_a_result_survives_an_interrupt_while_it_is_being_made(comm):
    work = comm.broadcast(None if comm.rank else np.full(6, 7))
    if comm.rank:
        # No public call is slow enough at this point to be hit every time.
        adopt = mock.patch.object(create, "adopt", side_effect=KeyboardInterrupt)
        with adopt, pytest.raises(KeyboardInterrupt):
            work.wait()
    assert_equal(work.wait(), [7] * 6)


@on_ranks(2, backends=["shm"])
def test_interrupting_the_wait_for_an_object_leaves_it_running(comm):
    def interrupt(*_):
        raise KeyboardInterrupt

    arrays = [np.full(3, index) for index in range(1000)]
    work = comm.broadcast_object(None if comm.rank else arrays)
    before = signal.signal(signal.SIGALRM, interrupt)
    try:
        while comm.rank and not work.done():
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.003)
                work.wait()
                signal.setitimer(signal.ITIMER_REAL, 0)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert_equal(work.wait(), arrays)


@on_ranks(2, peer_timeout=3600)
async def test_closing_withdraws_an_object_receive_on_a_split_communicator(comm):
    child = await comm.split(0)
    receive = child.recv_object(child.rank)
    await comm.aclose()
    with pytest.raises(aiocoll.ClosedError, match="withdrawn"):
        await receive


@on_ranks(3, backends=["shm"])
@pytest.mark.parametrize("send_comes_first", [True, False])
async def test_a_receive_cancelled_while_its_timeout_is_on_its_way(comm, send_comes_first):
    """A stopped rank lets the log fill, which holds back rank 0's later entries."""
    pids = await comm.all_gather_object(os.getpid())
    if comm.rank == 0:
        await comm.recv(2)
        waiter = asyncio.create_task(comm.recv(1, timeout=0.2))
        os.kill(pids[2], signal.SIGSTOP)
        with comm.channel("filler", ranks=[0]) as channel:
            for _ in range(600):
                channel.send(np.zeros(256), 0), channel.recv(0, out=np.zeros(256))
        await asyncio.sleep(0.4)
        waiter.cancel()
        await asyncio.wait([waiter])
        with contextlib.suppress(aiocoll.OperationTimeoutError, asyncio.CancelledError):
            waiter.result()
        os.kill(pids[1], signal.SIGUSR1)
        assert_equal([await comm.recv(1), await comm.recv(1)], [1, 2])
    elif comm.rank == 1:
        told = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, told.set)
        await comm.send(np.zeros(0), 2)
        await told.wait()
        if not send_comes_first:
            os.kill(pids[2], signal.SIGCONT)
            await asyncio.sleep(0.2)
        comm.send(np.array(1), 0), comm.send(np.array(2), 0)
        os.kill(pids[2], signal.SIGCONT)
    else:
        await comm.recv(1)
        comm.send(np.zeros(0), 0)
    await comm.barrier()
