"""Promise 7: the loop stays free, and work advances without it. Shown by order, not by time."""

import ctypes
import os
import select
import struct

import anyio
import numpy as np
import pytest

from tests.contract.checks import MIB, PATIENCE, assert_filled, block_until, meet, own, until
from tests.harness import ALL_LOOPS, on_ranks


@on_ranks(2, loops=ALL_LOOPS)
async def test_the_loop_runs_while_a_peer_is_late(comm):
    """The late rank calls only after a ticker on the other has got somewhere."""

    async def tick():
        for _ in range(10):
            await anyio.sleep(0.001)
        await meet(comm)

    waits = [
        lambda: comm.all_reduce(own(comm)),
        lambda: comm.broadcast(own(comm, 300_000) if comm.rank else None, root=1),
        lambda: comm.send(own(comm), 0) if comm.rank else comm.recv(1),
        lambda: comm.all_gather_object(own(comm)),
        lambda: comm.empty(MIB, np.uint8),
    ]
    for wait in waits:
        async with anyio.create_task_group() as tasks:
            if comm.rank:
                await meet(comm)
            else:
                tasks.start_soon(tick)
            with anyio.fail_after(PATIENCE):
                await wait()


@on_ranks(1, 2, loops=ALL_LOOPS)
async def test_a_run_of_small_operations_lets_other_tasks_run(comm):
    async def tick():
        for _ in range(10):
            await anyio.sleep(0.001)
        ticked[0] = 1

    ticked, give_up_at = np.zeros(1, np.int8), anyio.current_time() + PATIENCE
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(tick)
        while not await comm.all_reduce(ticked.copy(), op="min"):
            assert anyio.current_time() < give_up_at, "the other task never ran"


@on_ranks(1, loops=ALL_LOOPS)
async def test_a_run_of_awaits_that_never_have_to_wait_can_be_cancelled(comm):
    finished = comm.all_gather_object(1)
    for issue in (comm.barrier, lambda: comm.all_reduce(own(comm)), lambda: finished):
        give_up_at = anyio.current_time() + PATIENCE
        with anyio.move_on_after(0.005):
            while True:
                await issue()
                assert anyio.current_time() < give_up_at, "the cancellation never came"


def hold_the_gil_until_readable(fd):
    request = ctypes.create_string_buffer(struct.pack("ihh", fd, select.POLLIN, 0))
    return ctypes.PyDLL(None).poll(request, 1, 1000 * PATIENCE) == 1


async def exchange_with_a_rank_that_holds_the_gil(comm, folder):
    signal = os.open(folder / "fifo", os.O_RDWR)
    shared = await comm.empty(MIB, np.int64)
    shared[:] = comm.rank + 1
    arrays = [own(comm), own(comm, 3000), own(comm, MIB), own(comm, 2 * MIB)[::2], shared]
    out = np.zeros(MIB, np.int64)
    if comm.rank == 1:
        await until((folder / "issued").exists)
        await anyio.sleep(0.02)
    works = [comm.all_reduce(x) for x in arrays]
    works += [comm.recv(1 - comm.rank, out=out), comm.send(own(comm, MIB), 1 - comm.rank)]
    if comm.rank == 0:
        (folder / "issued").touch()
        assert hold_the_gil_until_readable(signal), "the peer's work did not finish"
    for work in works:
        await work
    os.write(signal, b"!")
    os.close(signal)
    for x in arrays:
        assert_filled(x, 3)
    assert_filled(out, 2 - comm.rank)


def test_work_advances_without_the_gil(ranks, tmp_path):
    if ranks.backend == "gloo":
        pytest.skip("Gloo is driven from Python")
    os.mkfifo(tmp_path / "fifo")
    ranks.run(exchange_with_a_rank_that_holds_the_gil, 2, tmp_path)


async def exchange_with_a_rank_whose_loop_is_blocked(comm, folder):
    x, peer = own(comm, 300_000), 1 - comm.rank
    works = [comm.broadcast(x if comm.rank else None, root=1), comm.all_to_all(x)]
    works += [comm.send(x, peer), comm.recv(peer)]
    works += [comm.send_object([x], peer), comm.recv_object(peer), comm.all_gather_object([x])]
    if comm.rank == 0:
        block_until((folder / "done").exists)
    results = [await work for work in works]
    (folder / "done").touch()
    for received in (results[3], results[5][0], results[6][peer][0]):
        assert_filled(received, peer + 1)


def test_work_with_several_steps_advances_while_the_loop_is_blocked(ranks, tmp_path):
    ranks.run(exchange_with_a_rank_whose_loop_is_blocked, 2, tmp_path)
