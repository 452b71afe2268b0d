"""Promise 1: nothing moves until all have called and agree, and a mismatch harms nothing."""

import itertools

import numpy as np
import pytest

import aiocoll
from tests.contract.checks import (
    assert_filled,
    assert_pending,
    assert_same,
    assert_works,
    during,
    meet,
    raises,
)
from tests.harness import on_ranks

LENGTHS = (6, 6000, 300_000)

# Given `x` and an `out` of its shape.
COLLECTIVES = {
    "all_reduce": lambda scope, x, out: scope.all_reduce(x),
    "reduce": lambda scope, x, out: scope.reduce(x, out=out),
    "broadcast": lambda scope, x, out: scope.broadcast(x),
    "all_gather": lambda scope, x, out: scope.all_gather(x[: len(x) // 3], out=out),
    "gather": lambda scope, x, out: scope.gather(x[: len(x) // 3], out=out),
    "scatter": lambda scope, x, out: scope.scatter(None if scope.rank else x, out=out[::3]),
    "reduce_scatter": lambda scope, x, out: scope.reduce_scatter(x, out=out[: len(x) // 3]),
    "all_to_all": lambda scope, x, out: scope.all_to_all(x, out=out),
    "barrier": lambda scope, x, out: scope.barrier(),
}


def buffers(comm, length):
    return np.full(length, comm.rank + 1, np.float32), np.full(length, -1, np.float32)


def assert_untouched(comm, x, out):
    assert_filled(x, comm.rank + 1)
    assert_filled(out, -1)


@on_ranks(3)
@pytest.mark.parametrize("late", [0, 2])
async def test_nothing_is_written_or_done_until_the_last_rank_has_called(comm, late):
    cases = list(itertools.product(COLLECTIVES, (0, *LENGTHS)))
    arrays = [buffers(comm, length) for _, length in cases]

    def issue_all():
        works = []
        for key, ((name, _), (x, out)) in enumerate(zip(cases, arrays, strict=True)):
            with comm.channel(key) as channel:
                works.append(COLLECTIVES[name](channel, x, out))
        return works

    works = [] if comm.rank == late else issue_all()
    await meet(comm)
    await assert_pending(*works)
    for x, out in arrays:
        assert_untouched(comm, x, out)
    await meet(comm)
    for work in works or issue_all():
        await work


@on_ranks(2)
async def test_a_send_waits_for_its_recv_however_small(comm):
    messages = [np.arange(length) for length in (0, 1, *LENGTHS)]
    sends = [comm.send(x, 1) for x in messages] if comm.rank == 0 else []
    await meet(comm)
    await assert_pending(*sends)
    await meet(comm)
    for index, x in enumerate(messages):
        if comm.rank:
            assert_same(await comm.recv(0), x)
        else:
            assert await sends[index] is None


@on_ranks(3)
async def test_calls_of_different_kinds_fail_on_all_ranks_and_show_who_passed_what(comm):
    for turn, (usual, other) in enumerate(itertools.permutations(COLLECTIVES, 2)):
        odd_one, (x, out) = turn % 3, buffers(comm, LENGTHS[turn % 2])
        with during((usual, other, odd_one)):
            with raises(aiocoll.MismatchError, usual, other, f"rank {odd_one}"):
                await COLLECTIVES[other if comm.rank == odd_one else usual](comm, x, out)
            assert_untouched(comm, x, out)
    await assert_works(comm)


def disagreements(scope, x, out, odd):
    """Yield a call that differs on the rank for which `odd` holds, and words for the error."""
    n, third = len(x), len(x) // 3
    yield scope.all_reduce(x[: n - odd]), [n, n - 1]
    yield scope.all_reduce(x[: 0 if odd else n]), [n, 0]
    yield scope.all_reduce(x.reshape((2, -1) if odd else (-1, 2))), [n // 2]
    yield scope.all_reduce(x.view(np.int32) if odd else x), ["int32", "float32"]
    yield scope.all_reduce(x.view(np.complex64) if odd else x), ["complex64", "float32"]
    yield scope.all_reduce(x.view(bool if odd else np.uint8), op="max"), ["bool", "uint8"]
    yield scope.all_reduce(x, op="max" if odd else "sum"), ["max", "sum"]
    yield scope.all_reduce(x, op="avg" if odd else "sum"), ["avg", "sum"]
    yield scope.all_reduce(x, op=aiocoll.PreMulSum(1) if odd else "sum"), ["sum"]
    yield scope.reduce(x, root=int(odd)), ["root"]
    yield scope.reduce_scatter(x, op="min" if odd else "prod"), ["min", "prod"]
    yield scope.reduce_scatter(x, counts=[n - odd, int(odd), 0]), ["counts"]
    yield scope.broadcast(x, root=scope.rank), ["root"]
    yield scope.broadcast(None, root=(scope.rank + 1) % 3), ["root"]
    yield scope.broadcast(x.view(">f4") if odd else x), [">f4", "float32"]
    yield scope.broadcast(x[: n - odd]), [n, n - 1]
    yield scope.broadcast(x.view("S4" if odd else "V4")), []
    yield scope.all_gather(x[: n - odd]), [n, n - 1]
    yield scope.all_gather(x.reshape(1, -1)[:, odd:], counts=[1, 1, 1]), [n, n - 1]
    yield scope.gather(x[:third], root=2 * odd, out=out), ["root"]
    yield scope.gather(x[: 1 + odd], counts=[1 + odd] * 3), ["counts"]
    yield scope.scatter(None if scope.rank else x, counts=[n - odd, 0, int(odd)]), ["counts"]
    yield scope.scatter(None if scope.rank else x, out=out[: third + (scope.rank == 1)]), ["out"]
    yield scope.all_to_all(x.view(np.int32) if odd else x), ["int32", "float32"]
    yield scope.all_to_all(x.reshape(3, -1)[:, odd:]), []
    yield scope.all_to_all(x, out=out[odd:], counts=[third] * 3), ["out"]
    yield scope.broadcast_object(1) if odd else scope.broadcast(x), ["broadcast_object"]
    yield (scope.gather_object if odd else scope.all_gather_object)(x), ["gather_object"]


@on_ranks(3)
async def test_any_difference_in_the_arguments_is_a_mismatch_that_touches_nothing(comm):
    for length, odd_one in itertools.product(LENGTHS, [0, 2]):
        x, out = buffers(comm, length)
        for index, (work, words) in enumerate(disagreements(comm, x, out, comm.rank == odd_one)):
            with during((length, odd_one, index, work)), raises(aiocoll.MismatchError, *words):
                await work
        assert_untouched(comm, x, out)
        await assert_works(comm)


@on_ranks(2)
async def test_a_mismatch_takes_one_place_in_the_order(comm):
    x = np.ones(4)
    before, wrong = comm.all_reduce(x), comm.all_reduce(x[comm.rank :])
    assert_filled(await comm.all_reduce(x), 4)
    assert await before is x
    with raises(aiocoll.MismatchError):
        await wrong


@on_ranks(3)
async def test_a_send_and_a_recv_that_disagree_fail_just_that_pair(comm):
    for length in LENGTHS:
        x, out = buffers(comm, length)
        for wrong in (out[1:], out.view(np.int32), out.reshape(2, -1), out[:0]):
            if comm.rank < 2:
                with raises(aiocoll.MismatchError, "rank 0", "rank 1", length):
                    await (comm.recv(0, out=wrong) if comm.rank else comm.send(x, 1))
        assert_untouched(comm, x, out)
        if comm.rank == 0:
            await comm.send(x + 5, 1)
        elif comm.rank == 1:
            assert_filled(await comm.recv(0), 6)
    await assert_works(comm)


@on_ranks(2)
async def test_sends_match_in_order_and_apart_from_the_collectives(comm):
    """On bare NCCL, these orders deadlock."""
    messages = [np.full(length, index) for index, length in enumerate(LENGTHS[::-1] * 3)]
    peer = 1 - comm.rank
    if comm.rank:
        await assert_works(comm)
    sends = [comm.send(x, peer) for x in messages]
    if not comm.rank:
        await assert_works(comm)
    receives = [comm.recv(peer) for _ in messages]
    for x, receive in reversed(list(zip(messages, receives, strict=True))):
        assert_same(await receive, x)
    for send in sends:
        await send


@on_ranks(3)
async def test_a_send_that_is_not_received_holds_up_no_other_peer(comm):
    if comm.rank == 0:
        early = comm.send(np.full(300_000, 1), 1)
        await comm.send(np.full(300_000, 2), 2)
    elif comm.rank == 2:
        assert_filled(await comm.recv(0), 2)
    await assert_works(comm)
    if comm.rank == 0:
        await early
    elif comm.rank == 1:
        assert_filled(await comm.recv(0), 1)
