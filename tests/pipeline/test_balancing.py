import itertools
import random

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import aiocoll
from aiocoll.pipeline import Balancer, move_rows
from aiocoll.pipeline._balancing import apportion
from tests.contract.checks import assert_equal, assert_same, assert_works, raises
from tests.harness import on_ranks
from tests.pipeline.common import LOOPS, table


async def run_rounds(comm, balancer, costs, rounds):
    """Report the times that `costs` imply, and return the last round's time over the ideal."""
    for _ in range(rounds):
        times = np.multiply(balancer.counts, costs)
        counts = await balancer.update(times[comm.rank])
        assert_equal(await comm.all_gather_object(counts), [counts] * comm.size)
    return times.max() / (sum(counts) / sum(1 / cost for cost in costs))


@on_ranks(3, loops=LOOPS)
async def test_shares_follow_a_rank_that_slows_down_and_recovers(comm):
    async with Balancer(comm, 1001) as balancer:
        assert max(balancer.counts) - min(balancer.counts) == 1, balancer.counts
        for cost, rounds in ((3, 5), (1, 7), (3, 5), (100, 7), (1, 14)):
            ratio = await run_rounds(comm, balancer, [cost] + [1] * (comm.size - 1), rounds)
            assert ratio < 1.15, f"at {cost} times the cost, {ratio} times the ideal"
            assert_equal(sum(balancer.counts), 1001)


@on_ranks(3)
async def test_noise_and_one_hiccup_do_not_make_shares_swing(comm):
    noise = random.Random(comm.rank)
    async with Balancer(comm, 900) as balancer:
        for _ in range(20):
            assert_equal(await balancer.update(noise.uniform(0.98, 1.02)), [300] * 3)
        counts = await balancer.update(100.0 if comm.rank == 1 else 1.0)
        assert 200 < counts[1] < 300, counts


@on_ranks(3)
async def test_few_rows_and_no_time_at_all(comm):
    for rows in (0, 2, 3):
        async with Balancer(comm, rows) as balancer:
            for seconds in (0, 5 * (comm.rank == 0), 5 * (comm.rank == 0)):
                assert_equal(sum(await balancer.update(seconds)), rows)
    assert_equal(balancer.counts, [1, 1, 1])


@settings(deadline=None, max_examples=50)
@given(st.integers(3, 25), st.lists(st.floats(1e-3, 1e3), min_size=3, max_size=3))
def test_no_other_counts_end_sooner(rows, costs):
    splits = [(a, b - a, rows - b) for a, b in itertools.combinations(range(1, rows), 2)]
    counts = tuple(apportion(rows, costs))
    assert counts in splits
    assert np.multiply(counts, costs).max() == np.multiply(splits, costs).max(axis=1).min()


@on_ranks(3, loops=LOOPS)
async def test_rows_move_to_their_new_owners_in_order(comm):
    def share(counts):
        return table(12)[sum(counts[: comm.rank]) :][: counts[comm.rank]]

    x = share([4, 4, 4])
    for old, new in itertools.pairwise([[4, 4, 4], [1, 2, 9], [12, 0, 0], [0, 7, 5], [0, 7, 5]]):
        assert_same(x := await move_rows(comm, x, old, new), share(new))


@on_ranks(2)
async def test_disagreement_and_bad_arguments(comm):
    with raises(aiocoll.MismatchError, "rows", 10, 11):
        async with Balancer(comm, 10 + comm.rank):
            pass
    with raises(aiocoll.MismatchError, "move_rows"):
        await move_rows(comm, table(2), [2, 2], [[1, 3], [3, 1]][comm.rank])
    for word, old, new in [
        ("adds up", [2, 2], [2, 3]),
        ("entries", [4], [4]),
        ("x", [3, 3], [3, 3]),
    ]:
        with raises(ValueError, word):
            move_rows(comm, table(2), old, new)
    async with Balancer(comm, 10) as balancer:
        for kind, seconds in ((ValueError, -1), (ValueError, float("nan")), (TypeError, "1")):
            with raises(kind, "seconds"):
                await balancer.update(seconds)
        assert_equal(await balancer.update(1), [5, 5])
    await assert_works(comm)
