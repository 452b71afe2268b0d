"""Groups: issued when the block ends, matched together, and awaited as one."""

import numpy as np

import aiocoll
from tests.contract.checks import (
    assert_equal,
    assert_filled,
    assert_pending,
    assert_works,
    give_up_on,
    meet,
    own,
    raises,
    triangle,
    until,
)
from tests.harness import ALL_LOOPS, on_ranks


@on_ranks(1, 3, loops=ALL_LOOPS)
async def test_awaiting_a_group_gives_its_members_results_in_order(comm):
    a, b = own(comm, 100_000), own(comm)
    with comm.group() as group:
        members = [group.all_reduce(a), group.send(own(comm), (comm.rank + 1) % comm.size)]
        members += [group.barrier(), group.broadcast(b, root=comm.size - 1)]
        members += [group.recv((comm.rank - 1) % comm.size), group.gather(own(comm))]
    results = await group
    assert_equal([type(each) for each in results[1:3]], [type(None)] * 2)
    assert results[0] is a and results[3] is b and (results[5] is None) == (comm.rank > 0)
    assert_filled(a, triangle(comm.size))
    assert_filled(b, comm.size)
    assert_filled(results[4], (comm.rank - 1) % comm.size + 1)
    assert group.done()
    for again in ([await each for each in members], await group, group.result(), group.wait()):
        assert_equal(list(map(id, again)), list(map(id, results)))


@on_ranks(2)
async def test_an_empty_group_takes_no_place_in_the_order(comm):
    if comm.rank:
        with comm.group() as group:
            pass
        assert_equal(await group, [])
    await assert_works(comm)


@on_ranks(2)
async def test_a_group_is_issued_when_its_block_ends(comm):
    x = np.zeros(2, np.int64)
    with comm.group() as group:
        member = group.all_reduce(x)
        await assert_works(comm)
        await assert_pending(member)
        x[:] = comm.rank + 1
    await group
    assert_filled(x, 3)


@on_ranks(2, loops=("asyncio", "trio"))
async def test_waiting_inside_the_block_is_an_error_that_harms_nothing(comm):
    with comm.group() as group:
        members = [group.all_reduce(own(comm)), group.recv(1 - comm.rank)]
        members.append(group.send(own(comm), 1 - comm.rank))
        for work in (*members, group):
            with raises(RuntimeError, "block"):
                await work
            with raises(RuntimeError, "block"):
                work.wait()
    assert_equal([each.item() for each in (await group)[:2]], [3, 2 - comm.rank])
    with raises(RuntimeError, "block"):
        group.barrier()


@on_ranks(2)
async def test_nothing_is_issued_if_the_block_raises(comm):
    if comm.rank == 0:
        x = own(comm, 3)
        with raises(KeyError), comm.group() as group:
            members = [group.all_reduce(x), group.send(np.array([9]), 1), group.recv(1)]
            raise KeyError
        for work in (*members, group):
            with raises(aiocoll.ClosedError, "KeyError"):
                await work
        assert_filled(x, 1)
    await assert_works(comm)
    send = comm.send(own(comm), 1 - comm.rank)
    assert_filled(await comm.recv(1 - comm.rank), 2 - comm.rank)
    await send


@on_ranks(2)
async def test_a_bad_argument_that_is_caught_leaves_the_other_members(comm):
    with comm.group() as group:
        if comm.rank:
            with raises(ValueError, "root"):
                group.broadcast(own(comm), root=2)
        group.all_reduce(own(comm))
    assert_equal([each.item() for each in await group], [3])


@on_ranks(2)
async def test_an_output_may_not_overlap_another_members_arrays(comm):
    x, y = np.ones(8), np.ones(8)
    for first, second in [
        (lambda g: g.all_reduce(x), lambda g: g.all_reduce(x)),
        (lambda g: g.all_reduce(x[:5]), lambda g: g.all_gather(x[4:])),
        (lambda g: g.send(x[::-1], 0), lambda g: g.all_reduce(y, out=x)),
        (lambda g: g.recv(0, out=x[::2]), lambda g: g.recv(1, out=x[::4])),
        (lambda g: g.all_to_all(y, out=x), lambda g: g.send(x.view(np.uint8)[-1:], 1)),
    ]:
        with raises(ValueError, "overlaps"), comm.group() as group:
            first(group)
            second(group)
    await assert_works(comm)
    assert_filled(x, 1)


@on_ranks(2)
async def test_members_may_share_inputs_and_write_side_by_side(comm):
    x, matrix = own(comm, 5000), np.zeros((5000, 3), np.int64)
    with comm.group() as group:
        for column, op in enumerate(["sum", "min", "max"]):
            group.all_reduce(x, op=op, out=matrix[:, column])
    await group
    assert (matrix == [3, 1, 2]).all(), matrix


@on_ranks(2)
async def test_collectives_fail_together_while_sends_and_receives_match_singly(comm):
    peer, fine, out = 1 - comm.rank, own(comm), np.zeros(300_000, np.int64)
    with comm.group() as group:
        collectives = [group.all_reduce(fine), group.all_reduce(own(comm, 1 + comm.rank))]
        group.recv(peer, out=out)
    await meet(comm)
    await assert_pending(group)
    await meet(comm)
    await comm.send(own(comm, len(out)), peer)
    with raises(aiocoll.MismatchError, "rank 0", "rank 1"):
        await group
    assert_filled(out, peer + 1)
    for work in collectives:
        with raises(aiocoll.MismatchError):
            await work
    assert_filled(fine, comm.rank + 1)
    await assert_works(comm)


@on_ranks(2)
async def test_a_group_takes_one_place_so_ranks_must_group_alike(comm):
    with comm.group() as group:
        for _ in range(2 + comm.rank):
            group.all_reduce(own(comm))
    with raises(aiocoll.MismatchError):
        await group
    await assert_works(comm)


@on_ranks(2)
async def test_sends_in_a_group_do_not_count_toward_its_collectives(comm):
    if comm.rank == 0:
        with comm.group() as group:
            group.send(np.array([5]), 1)
            total = group.all_reduce(own(comm))
        assert_filled(await total, 3)
        await meet(comm)
        await group
    else:
        assert_filled(await comm.all_reduce(own(comm)), 3)
        await meet(comm)
        assert_filled(await comm.recv(0), 5)


@on_ranks(2)
async def test_the_error_of_the_first_member_is_raised_not_the_earliest(comm):
    with comm.group() as group:
        slow = group.recv(1 - comm.rank, timeout=0.02)
        group.all_reduce(own(comm, 1 + comm.rank))
    with raises(aiocoll.OperationTimeoutError):
        await group
    assert slow.done()
    await meet(comm)


@on_ranks(2, loops=("asyncio", "trio"))
async def test_cancelling_a_group_withdraws_its_receives_and_nothing_else(comm):
    if comm.rank:
        await meet(comm)
        assert_filled(await comm.all_reduce(own(comm)), 3)
        assert_filled(await comm.recv(0), 1)
        return await comm.send(own(comm), 0)
    with comm.group() as group:
        total, receive = group.all_reduce(own(comm)), group.recv(1)
        group.send(own(comm), 1)
    await give_up_on(group)
    await meet(comm)
    assert_filled(await comm.recv(1), 2)
    assert_filled(await total, 3)
    await until(group.done)
    with raises(aiocoll.ClosedError):
        await receive


@on_ranks(2)
async def test_a_group_of_a_thousand_members(comm):
    arrays = [own(comm, 1 + index % 700) * index for index in range(1000)]
    with comm.group() as group:
        for x in arrays:
            group.all_reduce(x)
    for index, result in enumerate(await group):
        assert_filled(result, 3 * index)
