"""Promise 5: a timeout cannot put ranks out of step."""

import random

import anyio
import numpy as np

import aiocoll
from tests.contract.checks import (
    PATIENCE,
    assert_equal,
    assert_filled,
    assert_works,
    meet,
    meet_by_files,
    own,
    raises,
)
from tests.harness import ALL_LOOPS, on_ranks


@on_ranks(2, loops=ALL_LOOPS)
async def test_a_send_or_receive_that_times_out_is_withdrawn(comm):
    peer, out = 1 - comm.rank, np.array([-1])
    calls = [
        lambda limit: comm.recv(peer, out=out, timeout=limit),
        lambda limit: comm.recv_object(peer, timeout=limit),
        lambda limit: comm.send(np.array([13]), peer, timeout=limit),
        lambda limit: comm.send_object([np.array([13])], peer, timeout=limit),
    ]
    for call in calls:
        for limit in (0, 0.005):
            with raises(aiocoll.OperationTimeoutError, f"rank {peer}") as caught:
                await call(limit)
            assert isinstance(caught.value, TimeoutError)
            assert_equal(list(caught.value.missing), [peer])
        await meet(comm)
    send = comm.send(own(comm), peer)
    assert_filled(await comm.recv(peer), peer + 1)
    await send
    assert_filled(out, -1)


@on_ranks(2)
async def test_a_timeout_is_never_early_and_needs_no_waiter(comm):
    start = anyio.current_time()
    slow, quick = comm.recv(comm.rank, timeout=3600), comm.recv(comm.rank, timeout=0.05)
    while not quick.done():
        await anyio.sleep(0.001)
    assert anyio.current_time() - start >= 0.049
    with raises(aiocoll.OperationTimeoutError):
        quick.result()
    await comm.send(own(comm), comm.rank)
    assert_filled(await slow, comm.rank + 1)


@on_ranks(2)
async def test_a_timeout_limits_only_the_wait_for_the_match(comm):
    x = own(comm, 2**21)
    if comm.rank:
        await meet(comm)
    works = [comm.all_reduce(x, timeout=0 if comm.rank else None) for _ in range(3)]
    if not comm.rank:
        await meet(comm)
    for work in works:
        await work
    assert_filled(x, 12)


@on_ranks(2)
async def test_a_limit_of_any_size_is_taken(comm):
    for limit in (float("inf"), 1e300, 10**12, np.float32(60)):
        await anyio.sleep(0.005 * comm.rank)
        assert_filled(await comm.all_reduce(own(comm), timeout=limit), 3)


@on_ranks(4)
async def test_a_collective_that_times_out_ends_its_channel_on_every_rank(comm):
    with comm.channel("late") as channel, comm.channel("other") as other:
        x, receive = own(comm), channel.recv((comm.rank + 1) % 4)
        work = channel.all_reduce(x) if comm.rank == 1 else None
        await meet(comm)
        if comm.rank == 3:
            work = channel.all_reduce(x, timeout=0.01)
        for failed in (receive, work):
            with raises(aiocoll.OperationTimeoutError) as caught:
                await (failed or channel.all_reduce(x))
        assert_equal(list(caught.value.missing), [0, 2])
        assert "0, 2" in str(caught.value), caught.value
        assert_filled(x, comm.rank + 1)
        with raises(aiocoll.AiocollError):
            await channel.barrier()
        await assert_works(other)
    await assert_works(comm)
    with comm.channel("late") as channel:
        await assert_works(channel)


async def skip_a_call(rank, folder):
    async with aiocoll.connect() as comm:
        with comm.channel("other") as channel:
            receive = channel.recv((rank + 1) % 4)
            work = comm.barrier() if rank in (1, 3) else None
            with raises(aiocoll.OperationTimeoutError, "rank 2") as caught:
                await meet(comm)
                if rank == 2:
                    await receive
                await (work or comm.barrier(timeout=0.05))
            assert_equal(list(caught.value.missing), [2])
            for ended in (lambda: receive, comm.barrier, lambda: comm.send(own(comm), 0)):
                with raises(aiocoll.OperationTimeoutError, "rank 2"):
                    await ended()
        await meet_by_files(folder, rank, 4)
    async with aiocoll.connect() as comm:
        await assert_works(comm)


def test_a_timeout_on_the_communicator_ends_it_but_not_the_process(ranks, tmp_path):
    ranks.run(skip_a_call, 4, tmp_path, connect=False)


@on_ranks(2, timeout=0.01)
async def test_the_timeout_of_connect_is_the_default_and_can_be_overridden(comm):
    with comm.channel("a") as channel:
        for scope in (comm, channel):
            with raises(aiocoll.OperationTimeoutError):
                await scope.recv(comm.rank)
    await anyio.sleep(0.05 * comm.rank)
    await comm.barrier(timeout=60)


@on_ranks(3)
async def test_all_ranks_agree_whether_the_match_or_the_timeout_came_first(comm):
    dice, outcomes = random.Random(comm.rank), []
    for key in range(80):
        x = own(comm, 1 + 1000 * (key % 2))
        await comm.barrier()
        await anyio.sleep(dice.choice([0, 0, 0.001]))
        with comm.channel(key) as channel:
            try:
                await channel.all_reduce(x, timeout=dice.uniform(0, 0.003))
            except aiocoll.OperationTimeoutError as error:
                outcomes.append(list(error.missing))
            else:
                outcomes.append(None)
        assert_filled(x, 6 if outcomes[-1] is None else comm.rank + 1)
    assert_equal(await comm.all_gather_object(outcomes), [outcomes] * 3)


@on_ranks(2)
async def test_sends_and_receives_that_race_their_timeouts_lose_and_repeat_nothing(comm):
    dice, passed = random.Random(comm.rank), []
    for value in range(200):
        await anyio.sleep(dice.choice([0, 0, 0.001]))
        try:
            if comm.rank:
                passed.append((await comm.recv(0, timeout=dice.uniform(0, 0.001))).item())
            else:
                await comm.send(np.array(value), 1, timeout=dice.uniform(0, 0.001))
                passed.append(value)
        except aiocoll.OperationTimeoutError:
            continue
    assert_equal(await comm.all_gather_object(passed), [passed] * 2)


@on_ranks(2)
async def test_objects_and_groups_time_out_as_collectives_do(comm):
    def in_a_group(channel):
        with channel.group() as group:
            group.all_reduce(own(comm))
            group.barrier(timeout=0.005)
        return group

    calls = [
        in_a_group,
        lambda channel: channel.broadcast_object([own(comm)], timeout=0.005),
        lambda channel: channel.all_gather_object([own(comm)], timeout=0.005),
        lambda channel: channel.gather_object([own(comm)], root=1, timeout=0.005),
    ]
    for call in calls:
        with comm.channel("a") as channel:
            with raises(aiocoll.OperationTimeoutError, "rank 1"), anyio.fail_after(PATIENCE):
                await (channel.recv(0) if comm.rank else call(channel))
            await meet(comm)
