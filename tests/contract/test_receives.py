"""Promise 3 for receives: a cancelled one consumes nothing."""

import itertools
import random

import anyio
import numpy as np
import pytest

import aiocoll
from tests.contract.checks import (
    assert_equal,
    assert_filled,
    assert_same,
    cancel_unstarted,
    during,
    give_up_on,
    meet,
    raises,
    until,
)
from tests.harness import ALL_LOOPS, on_ranks

LENGTHS = (0, 2, 3000, 300_000)


async def send_all(comm, messages):
    """As rank 0, issue the sends and meet the receiver."""
    sends = [comm.send(x, 1) for x in messages]
    await meet(comm)
    for send in sends:
        await send


@on_ranks(2)
async def test_a_receive_cancelled_after_its_match_hands_the_message_on(comm):
    for length, first_out, second_out, finishes in itertools.product(LENGTHS, *[[False, True]] * 3):
        a, b = np.arange(2 * length).reshape(length, 2), np.arange(3.0)
        if comm.rank == 0:
            await send_all(comm, [a, b])
            continue
        with during((length, first_out, second_out, finishes)):
            await meet(comm)
            out = np.empty((2, length), a.dtype).T if first_out else None
            abandoned = comm.recv(0, out=out)
            if finishes:
                await until(abandoned.done)
            await cancel_unstarted(abandoned)
            with raises(aiocoll.ClosedError, "cancelled"):
                await abandoned
            if first_out:
                out[...] = -1  # it is the caller's again
            out = np.empty_like(a) if second_out else None
            result = await comm.recv(0, out=out)
            assert out is None or result is out
            assert_same(result, a)
            assert_same(await comm.recv(0), b)


@on_ranks(2)
async def test_the_next_receive_may_use_the_same_out_at_once(comm):
    for length in LENGTHS:
        if comm.rank == 0:
            await send_all(comm, [np.full(length, 1), np.full(length, 2)])
            continue
        await meet(comm)
        out = np.zeros(length, np.int64)
        for _ in range(3):
            await cancel_unstarted(comm.recv(0, out=out))
        assert_filled(await comm.recv(0, out=out), 1)
        assert_filled(await comm.recv(0, out=out), 2)


@on_ranks(2)
async def test_messages_keep_their_order_whatever_the_order_of_cancelling(comm):
    for order in itertools.permutations(range(4)):
        if comm.rank == 0:
            await send_all(comm, [np.full(LENGTHS[1 + value % 2], value) for value in range(5)])
            continue
        await meet(comm)
        for _ in range(2):
            receives = [comm.recv(0) for _ in order]
            for index in order:
                await cancel_unstarted(receives[index])
        with during(order):
            assert_equal([(await comm.recv(0))[0] for _ in range(5)], list(range(5)))


@on_ranks(2)
async def test_the_message_goes_to_the_next_receive_called_and_not_to_one_that_waits(comm):
    if comm.rank == 0:
        await send_all(comm, [np.array([1])])
        await meet(comm)
        return await comm.send(np.array([2]), 1)
    await meet(comm)
    first, second = comm.recv(0), comm.recv(0)
    await cancel_unstarted(first)
    third = comm.recv(0)
    await meet(comm)
    assert_equal([(await second).item(), (await third).item()], [2, 1])


@on_ranks(2, loops=ALL_LOOPS)
async def test_a_receive_stays_while_it_has_another_waiter(comm):
    async def wait_it_out():
        results.append(await receive)

    if comm.rank == 0:
        await meet(comm)
        return await comm.send(np.array([7]), 1)
    receive, results = comm.recv(0), []
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(wait_it_out)
        await anyio.wait_all_tasks_blocked()
        await give_up_on(receive)
        await meet(comm)
    assert_filled(results[0], 7)


@on_ranks(2)
async def test_a_message_that_was_delivered_is_not_handed_on_again(comm):
    if comm.rank == 0:
        return await send_all(comm, [np.array([value]) for value in range(4)])
    await meet(comm)
    for value, take in enumerate([aiocoll.Work.wait, aiocoll.Work.result, None]):
        receive = comm.recv(0)
        await until(receive.done)
        assert_filled(take(receive) if take else await receive, value)
        await cancel_unstarted(receive)
        assert_filled(await receive, value)
    assert_filled(await comm.recv(0), 3)


@on_ranks(2)
async def test_a_message_that_was_handed_on_outlives_its_sender(comm):
    if comm.rank == 0:
        return await send_all(comm, [np.arange(5)])
    await meet(comm)
    abandoned = comm.recv(0)
    with raises(aiocoll.PeerLostError):
        await comm.barrier()
    await cancel_unstarted(abandoned)
    assert_same(await comm.recv(0), np.arange(5))
    with raises(aiocoll.PeerLostError):
        await comm.recv(0)


@on_ranks(2)
async def test_a_message_that_was_handed_on_is_checked_against_the_next_out(comm):
    if comm.rank == 0:
        return await send_all(comm, [np.arange(5)])
    await meet(comm)
    await cancel_unstarted(comm.recv(0))
    out = np.zeros(4, np.int64)
    with raises(aiocoll.MismatchError, 4, 5):
        await comm.recv(0, out=out)
    assert_filled(out, 0)
    assert_same(await comm.recv(0), np.arange(5))


@on_ranks(2)
async def test_an_object_is_handed_on_whole(comm):
    if comm.rank == 0:
        sends = [comm.send_object({"n": n, "x": np.full(100_000, n)}, 1) for n in range(3)]
        await meet(comm)
        return [await send for send in sends]
    await meet(comm)
    for n in range(3):
        for _ in range(n):
            await cancel_unstarted(comm.recv_object(0))
        message = await comm.recv_object(0)
        assert_equal(message["n"], n)
        assert_filled(message["x"], n)


@on_ranks(2, loops=ALL_LOOPS)
@pytest.mark.parametrize("objects", [False, True], ids=["arrays", "objects"])
async def test_cancellations_that_race_with_sends_lose_and_repeat_nothing(comm, objects):
    dice, count = random.Random(comm.rank), 60
    lengths = random.Random(2).choices([1, 3000, 100_000], [6, 3, 1], k=count)
    if comm.rank == 0:
        for value, length in enumerate(lengths):
            await anyio.sleep(dice.choice([0, 0, 0.001]))
            await (comm.send_object if objects else comm.send)(np.full(length, value), 1)
        return
    for value, length in enumerate(lengths):
        message, patience = None, 1e-5
        while message is None:
            out = dice.choice([None, np.empty(length, np.int64)])
            with anyio.move_on_after(dice.uniform(0, patience := 3 * patience)):
                message = await (comm.recv_object(0) if objects else comm.recv(0, out=out))
        assert_same(message, np.full(length, value))
    with raises(aiocoll.PeerLostError):
        await comm.recv(0)


@on_ranks(2)
async def test_a_receive_in_a_group_takes_a_message_that_was_handed_on(comm):
    x = np.arange(100_000)
    sends = [] if comm.rank else [comm.send(x, 1), comm.send(x + 1, 1)]
    await meet(comm)
    if comm.rank:
        await cancel_unstarted(comm.recv(0, out=np.empty_like(x)))
    with comm.group() as group:
        group.barrier()
        for _ in range(2 * comm.rank):
            group.recv(0, out=np.empty_like(x))
    for offset, message in enumerate((await group)[1:]):
        assert_same(message, x + offset)
    for send in sends:
        await send


@on_ranks(2)
async def test_a_cancelled_receive_is_done_only_when_its_out_is_the_callers_again(comm):
    x = np.arange(2**20)
    if comm.rank == 0:
        return await send_all(comm, [x])
    await meet(comm)
    outs = [np.zeros_like(x) for _ in range(4)]
    for out in outs:
        abandoned = comm.recv(0, out=out)
        await cancel_unstarted(abandoned)
        await until(abandoned.done)
        out[::-1] = -1
    assert_same(await comm.recv(0), x)
    for out in outs:
        assert_filled(out, -1)
