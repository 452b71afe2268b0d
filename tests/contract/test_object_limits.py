"""The limits on an object hold whatever its shape, and whichever way it is written."""

import collections
import functools
import sys

import aiocoll
from tests.contract.checks import MIB, assert_equal, during, raises
from tests.contract.objects import (
    Batch,
    Config,
    Pair,
    Point,
    looped_back,
)
from tests.contract.test_limits import nested
from tests.harness import on_ranks


@on_ranks(1, backends=["shm"])
async def test_the_limits_are_the_same_however_an_object_is_shaped(comm):
    wrappers = [
        lambda x: [x],
        lambda x: [x, [], [], []],
        lambda x: ({(): x}),
        lambda x: collections.OrderedDict(a=x),
        lambda x: Batch("", x, None),
        lambda x: (x, (0, 1), (0, 1), (0, 1)),
        lambda x: [Point(0, x), *[Point(0, 0)] * 3],
    ]
    for wrap, levels in zip(wrappers, [1, 1, 1, 1, 1, 1, 2], strict=True):
        for leaf in (0, 2**64):
            value = leaf
            for _ in range(100 // levels - 2):
                value = wrap(value)
            value = functools.reduce(lambda x, _: [x], range(2 * levels - 1), value)
            if wrap not in (wrappers[1], wrappers[2], wrappers[5]):
                value = [value]
            with during((wrappers.index(wrap), leaf)):
                assert_equal(await looped_back(comm, value), value)
                with raises(aiocoll.LimitError, "limit", "depth"):
                    comm.send_object([[value]], 0)
    text, numbers = "x" * MIB, [0] * MIB
    rows = [{text: 0}, Config(text), numbers, [text, 0], (0, numbers, 0.5), {"a": [0, numbers]}]
    for row in rows:
        with raises(aiocoll.LimitError, "limit", "bytes"):
            comm.send_object([row] * 300, 0)


@on_ranks(1, backends=["shm"])
async def test_pickled_data_counts_towards_the_limits(comm):
    # Depth is not searched for below a wide level, but a cycle is still refused.
    wide = [*range(20), nested(150)]
    assert_equal(await looped_back(comm, wide), wide)
    wide.append(wide)
    with raises(aiocoll.LimitError, "limit", "depth"):
        comm.send_object(wide, 0)
    doubling = functools.reduce(lambda x, _: [x, x], range(60), 0)
    # The first list is pickled. The second is too long for that, and alone is within the limit.
    many = Pair([()] * 200_000, [()] * 900_000)
    as_keys = Pair(many.first, collections.OrderedDict.fromkeys(zip(range(900_000))))
    for value in (doubling, many, as_keys):
        with raises(aiocoll.LimitError, "limit", "containers"):
            comm.send_object(value, 0)
    size = sys.getsizeof(text := "é" * (257 * MIB))
    for value in ({"text": text}, {text: 0}):
        with raises(aiocoll.LimitError, "limit", "bytes"):
            comm.send_object(value, 0)
    assert sys.getsizeof(text) == size, "it was encoded, and keeps its UTF-8"
    usual = sys.getrecursionlimit()
    sys.setrecursionlimit(10**6)
    try:
        with raises(aiocoll.LimitError, "limit", "depth"):
            comm.send_object([*range(20), nested(200_000)], 0)
    finally:
        sys.setrecursionlimit(usual)
