import random

import anyio
import anyio.abc
import numpy as np
import pytest

import aiocoll
from aiocoll.pipeline import StageReceiver, StageSender
from tests.contract.checks import assert_equal, assert_same, assert_works, give_up_on, meet, raises
from tests.harness import on_ranks
from tests.pipeline.common import LOOPS, table


@on_ranks(3, loops=LOOPS)
async def test_items_pass_down_a_pipeline_in_order_and_then_it_ends(comm):
    if comm.rank == 0:
        async with StageSender(comm, 1) as outbox:
            assert isinstance(outbox, anyio.abc.ObjectSendStream)
            for number in range(20):
                await outbox.send({"number": number, "x": table(number)})
        with raises(anyio.ClosedResourceError):
            await outbox.send(1)
    elif comm.rank == 1:
        async with StageReceiver(comm, 0) as inbox, StageSender(comm, 2, depth=1) as outbox:
            async for item in inbox:
                await outbox.send(item["x"] + item["number"])
            await outbox.send(None)
    else:
        async with StageReceiver(comm, 1) as inbox:
            assert isinstance(inbox, anyio.abc.ObjectReceiveStream)
            *items, last = [item async for item in inbox]
            with raises(anyio.EndOfStream):
                await inbox.receive()
        assert_equal((len(items), last), (20, None))
        for number, item in enumerate(items):
            assert_same(item, table(number) + number)


@on_ranks(2, loops=LOOPS)
async def test_a_full_stream_holds_the_sender_and_a_cancelled_send_is_not_sent(comm):
    if comm.rank == 0:
        async with StageSender(comm, 1, depth=3) as outbox:
            for number in range(4):
                await outbox.send(number)
            await give_up_on(outbox.send("cancelled"))
            with raises(TypeError):
                await meet(comm)
                await outbox.send(object())
            await outbox.send(4)
    else:
        async with StageReceiver(comm, 0) as inbox:
            await meet(comm)
            assert_equal([item async for item in inbox], [0, 1, 2, 3, 4])


@on_ranks(2, loops=LOOPS)
async def test_cancelled_receives_lose_and_reorder_nothing(comm):
    jitter = random.Random(comm.rank)
    if comm.rank == 0:
        async with StageSender(comm, 1) as outbox:
            for number in range(60):
                await anyio.sleep(jitter.uniform(0, 0.001))
                await outbox.send(np.full(1000, number))
        return
    got = []
    async with StageReceiver(comm, 0) as inbox:
        with raises(anyio.EndOfStream):
            while True:
                with anyio.move_on_after(jitter.choice([0, 0.0001, 0.0003, 0.002])):
                    got.append(int((await inbox.receive())[0]))
    assert_equal(got, list(range(60)))


@on_ranks(2, loops=LOOPS)
@pytest.mark.parametrize("culprit", [0, 1])
async def test_an_error_at_one_end_reaches_the_other(comm, culprit):
    kind = KeyError if comm.rank == culprit else anyio.BrokenResourceError
    with raises(kind, "unlucky") as caught:
        async with StageReceiver(comm, 0) if comm.rank else StageSender(comm, 1) as end:
            for number in range(20):
                await (end.receive() if comm.rank else end.send(number))
                if number == 5 and comm.rank == culprit:
                    raise KeyError("unlucky")
    assert comm.rank == culprit or isinstance(caught.value.__cause__, aiocoll.ClosedError)
    await assert_works(comm)


@on_ranks(2, loops=LOOPS)
async def test_a_receiver_may_leave_after_the_last_item_but_not_before(comm):
    async def send(count):
        async with StageSender(comm, 1, depth=count) as outbox:
            for number in range(count):
                await outbox.send(number)

    if comm.rank == 0:
        await send(2)
        with raises(anyio.BrokenResourceError, "closed its end"):
            await send(4)
        return
    for _ in range(2):
        async with StageReceiver(comm, 0) as inbox:
            assert_equal([await inbox.receive(), await inbox.receive()], [0, 1])


@on_ranks(2, loops=LOOPS)
async def test_closing_forcefully_wakes_other_tasks_and_is_no_clean_end(comm):
    async def blocked(call, *args):
        with raises(anyio.ClosedResourceError):
            while True:
                await call(*args)

    inbox = StageReceiver(comm, 1 - comm.rank, name="silent")
    outbox = StageSender(comm, 1 - comm.rank, name="silent")
    end = StageReceiver(comm, 0) if comm.rank else StageSender(comm, 1)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(blocked, inbox.receive)
        if comm.rank == 0:
            tasks.start_soon(blocked, end.send, 1)
        await anyio.wait_all_tasks_blocked()
        await inbox.aclose()
        if comm.rank == 0:
            await anyio.aclose_forcefully(end)
    await meet(comm)
    await outbox.aclose()
    if comm.rank == 1:
        with raises(anyio.BrokenResourceError):
            async for item in end:
                assert_equal(item, 1)
