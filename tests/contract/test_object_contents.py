"""An object arrives whole, or is refused with the path to the offending part."""

import collections
import dataclasses
import enum
import fractions
import functools
import importlib
import itertools
import json
import os
import pickle
import random
import subprocess
import sys
import threading
import typing
from unittest import mock

import msgspec
import numpy as np
import pytest

import aiocoll
from tests.contract.checks import MIB, assert_equal, assert_works, during, meet, raises
from tests.contract.objects import (
    Access,
    Batch,
    Colour,
    Config,
    Guarded,
    Labelled,
    Pair,
    Point,
    Word,
    assert_alike,
    having,
    looped_back,
    random_built_in,
    random_object,
)
from tests.contract.test_limits import nested
from tests.harness import on_ranks

T = typing.TypeVar("T")
# More than is pickled of one object, so that what follows it is checked in Python.
FILLER = [bytes(30_000)] * 20


@on_ranks(2)
async def test_random_objects_arrive_as_they_were_sent(comm):
    for seed in range(250 if comm.backend == "shm" else 40):
        with during(seed):
            value = random_object(random.Random(seed))
            # With this in flight, small arrays cannot be read in the call.
            earlier = comm.all_reduce(np.ones(1)) if seed % 3 == 0 else None
            assert_alike(await comm.broadcast_object(value, root=seed % 2), value)
            if earlier:
                await earlier


@on_ranks(1, backends=["shm"])
async def test_built_in_data_arrives_as_it_was_sent_wherever_it_is(comm):
    for seed in range(100):
        dice = random.Random(seed)
        items = [random_built_in(dice, 3) for _ in range(5)]
        for value in (items, Pair(items, ...), [Pair(Colour.RED, each) for each in items]):
            with during(seed):
                assert_alike(await looped_back(comm, value), value)
                assert_alike((await looped_back(comm, [FILLER, value]))[1], value)
    too_long_to_pickle = [(n, "a") for n in range(70_000)], [bytes(MIB), [0] * 300]
    for value in too_long_to_pickle:
        assert await looped_back(comm, value) == value
    # Some versions of the pickler lose count of their depth at each frozenset.
    for count in range(45, 55):
        sets = [frozenset({n}) for n in range(count)]
        for value in (sets, sets[:1] * count, dict.fromkeys(sets), [Pair(0, x) for x in sets]):
            assert_alike(await looped_back(comm, value), value)


@on_ranks(1, backends=["shm"])
async def test_what_appears_twice_arrives_as_two_unless_it_is_an_array(comm):
    row = [0]
    for count in (2, 30):
        rows = await looped_back(comm, [row] * count)
        pairs = await looped_back(comm, [Pair(row, row)] * count)
        rows += [each for pair in pairs for each in (pair.first, pair.second)]
        assert_equal((rows, len(set(map(id, rows)))), ([row] * 3 * count, 3 * count))
        arrays = await looped_back(comm, [np.zeros(1), np.ones(1)] * count)
        assert_equal((np.ravel(arrays).tolist(), len(set(map(id, arrays)))), ([0, 1] * count, 2))


@on_ranks(1, backends=["shm"])
async def test_instances_in_a_list_need_not_be_alike(comm):
    def lacking(value, name):
        delattr(value, name)
        return value

    usual = [Colour.RED, Access.READ | Access.WRITE, Planet.EARTH, np.ones(1), None, Pair(1, 2)]
    for each in usual:
        odd_ones = [
            *[Pair(0, other) for other in (*usual, Colour.GREEN, Word.A, 1)],
            having(Pair(0, each), third=3),
            having(lacking(Pair(0, each), "first"), third=3),
            lacking(Pair(0, each), "second"),
        ]
        for odd, at in itertools.product(odd_ones, (0, 2, 5)):
            value = [Pair(index, each) for index in range(6)]
            value[at] = odd
            with during((each, vars(odd), at)):
                assert_alike(await looped_back(comm, value), value)
    value = [Pair(0, 1) for _ in range(4)]
    value[3].__dict__ = collections.defaultdict(int, first=0, third=3)
    arrived = await looped_back(comm, value)
    assert_equal([dict(vars(x[3])) for x in (arrived, value)], [{"first": 0, "third": 3}] * 2)


@on_ranks(1, backends=["shm"])
async def test_one_odd_value_among_many_keeps_its_type(comm):
    odd_ones = [True, 1.0, Colour.RED, np.int64(1), 2**64, "\udc80", bytearray(1), Word.A, (1,)]
    for odd in odd_ones:
        for usual, at in [(1, 0), (1, 7), ("a", 7), (b"\0", 119), ([1], 7)]:
            items = [usual] * 120
            items[at] = odd
            shapes = [items, [[1, each] for each in items], [{"a": each} for each in items]]
            shapes.append([("a", [1], [2, each, 3]) for each in items])
            shapes.append([{"a": [1, each], "b": 0.5} for each in items])
            shapes += [items * 3, [Pair(1, each) for each in items], [Pair(1, [0, *items])] * 4]
            if isinstance(usual, typing.Hashable) and isinstance(odd, typing.Hashable):
                shapes.append([{each: 0} for each in items])
            for value in shapes:
                with during(value):
                    assert_alike(await looped_back(comm, value), value)
                    assert_alike((await looped_back(comm, [FILLER, value]))[1], value)


class Frozen(msgspec.Struct, frozen=True, kw_only=True):
    value: object


class Planet(enum.Enum):
    EARTH = (5.97, "rock")


@on_ranks(1, backends=["shm"])
async def test_errors_keep_their_text_and_their_details(comm):
    def raised_by(function, *args):
        with pytest.raises(Exception) as caught:
            function(*args)
        return caught.value

    errors = [
        raised_by(b"\xff".decode),
        raised_by("é".encode, "ascii"),
        raised_by(json.loads, "{"),
        raised_by(compile, "a b", "file.py", "exec"),
        raised_by(getattr, threading.Lock(), "lacking"),
        raised_by(importlib.import_module, "aiocoll.lacking"),
        raised_by(os.rename, "/lacking/a", "/lacking/b"),
        BlockingIOError(11, "again", 5),
        subprocess.CalledProcessError(3, ["ls"]),
        aiocoll.PeerLostError("rank 1 died", [1]),
        aiocoll.OperationTimeoutError("late"),
        aiocoll.LimitError("too many"),
        MemoryError(),
        SystemExit(3),
    ]
    for error in errors:
        with during(error):
            arrived = await looped_back(comm, error)
            assert_equal(str(arrived), str(error))
            assert_alike(arrived, error)
    others = [Frozen(value=(1,)), Planet.EARTH, [Planet.EARTH] * 5, [...] * 5, Frozen(value=0)]
    assert_equal(await looped_back(comm, others), others)


@dataclasses.dataclass
class Box(typing.Generic[T]):
    item: T

    @functools.cached_property
    def cached(self):
        return threading.Lock()


@on_ranks(1, backends=["shm"])
async def test_only_a_cache_or_a_type_hint_is_left_behind(comm):
    box = Box[int](1)
    assert box.cached
    assert_equal(vars(await looped_back(comm, box)), {"item": 1})
    assert_equal(vars(await looped_back(comm, having(box, cached=2))), {"item": 1, "cached": 2})
    too_deep = [nested(150), *[[]] * 20]
    arrived, _ = await looped_back(comm, [having(box, cached=too_deep), 2**70])
    assert_equal(vars(arrived), {"item": 1})


class Settings(dict):
    __getattr__ = dict.__getitem__


@dataclasses.dataclass
class Lenient:
    item: int

    def __getattr__(self, name):
        return None


@on_ranks(1, backends=["shm"])
async def test_a_class_that_answers_for_any_attribute_is_not_taken_for_an_array(comm):
    for value in Lenient(1), [Lenient(n) for n in range(40)]:
        assert await looped_back(comm, value) == value
    with pytest.raises(TypeError, match=r"obj\[0\] is a .*Settings, which cannot be sent"):
        comm.broadcast_object([Settings(a=1)])


@on_ranks(1, backends=["shm"])
async def test_an_exception_that_a_receiver_would_refuse_is_not_sent(comm):
    with pytest.raises(TypeError, match="obj has a negative start"):
        comm.broadcast_object(UnicodeEncodeError("ascii", "é", -1, 1, "no"))


@dataclasses.dataclass
class Presented:
    item: int

    @property
    def __dict__(self):
        return {"shown": str(self.item)}


@dataclasses.dataclass
class PresentedError(Presented, Exception):
    pass


@aiocoll.register_type
class ByAttribute(dict):
    __getattr__ = dict.__getitem__


@on_ranks(1, backends=["shm"])
@pytest.mark.parametrize("kind", [Presented, PresentedError, ByAttribute])
async def test_how_a_class_presents_its_attributes_does_not_matter(comm, kind):
    for count in (1, 5):
        value = [kind(item=index) for index in range(count)]
        assert_equal(await looped_back(comm, value), value)


class Measured(np.float64):
    pass


@on_ranks(1, backends=["shm"])
@pytest.mark.parametrize("case", ["recarray", "fraction", "zeros", "attributes"])
async def test_numpys_rarer_values_arrive_whole_or_are_refused(comm, case):
    if case == "recarray":
        with mock.patch.dict(sys.modules):
            sys.modules.pop("numpy.rec", None)  # NumPy imports it only when it is asked for
            arrived = await looped_back(comm, np.ones(2, "i4,f4").view(np.recarray))
        assert_equal(arrived.f0.tolist(), [1, 1])
    elif case == "fraction":
        assert_equal(await looped_back(comm, fractions.Fraction(np.int64(3), 4)), 0.75)
    elif case == "zeros":
        for value in (np.bytes_(b"a\0"), np.str_("\ufeff\udc80\0"), np.bytes_(), np.str_()):
            arrived = await looped_back(comm, value)
            assert_equal((type(arrived), list(arrived)), (type(value), list(value)))
    else:
        with raises(TypeError, "Measured", "attributes"):
            comm.send_object(having(Measured(1), unit="m"), 0)


class Opaque:
    def __reduce__(self):
        raise AssertionError("pickle was used")


class Text(str):
    pass


@dataclasses.dataclass
class Pattern(functools.partial):
    pass


@on_ranks(2)
async def test_what_cannot_be_sent_is_refused_in_the_call_with_its_path(comm):
    @dataclasses.dataclass
    class Local:
        value: int

    class LocalArray(np.ndarray):
        pass

    refused = [
        (Opaque(), "", "Opaque"),
        (print, "", "builtin_function_or_method"),
        (Local(1), "", "Local"),
        ([*[Config(0)] * 9, *[Local(1)] * 9], "[9]", "could not find by name"),
        (np.array([None]), "", "dtype"),
        ([*[np.ones(1)] * 9, np.array([None])], "[9]", "dtype"),
        (np.ma.masked_array([1]), "", "mask"),
        (Batch, "", "type"),
        (Text("a"), "", "Text"),
        ([*range(300), pickle.PickleBuffer(b"a")], "[300]", "PickleBuffer"),
        ([*range(300), pickle.PickleBuffer(memoryview(b"abcd")[::2])], "[300]", "PickleBuffer"),
        ([Pair(0, [n]) for n in (*range(40), print)], "[40].second[0]", "cannot be sent"),
        (Pattern.__new__(Pattern, print), "", "Pattern"),
        (having(np.ones(1).view(LocalArray), unit="m"), "", "LocalArray"),
        (np.dtype("i4", metadata={"a": 1}), "", "metadata"),
        (collections.defaultdict(lambda: 0), "", "default_factory"),
        (having(Config(1), cfg=threading.Lock()), ".cfg", "lock"),
        (Batch("a", {5: Point(1, print)}), ".tokens[5][1]", "cannot be sent"),
        ({("k", Opaque()): 1}, ".keys()[0][1]", "Opaque"),
        ([Config(n) for n in (*range(40), print)], "[40].size", "cannot be sent"),
        (KeyError(1, Opaque()), ".args[1]", "Opaque"),
        (having(np.ones(1).view(Labelled), label=print), ".label", "cannot be sent"),
        (Guarded(print), ".<encoded>", "cannot be sent"),
    ]
    for value, path, word in refused if comm.rank == 0 else []:
        with during(word), raises(TypeError, word) as caught:
            comm.all_gather_object({"a": [0, 1, 2, value]})
        assert str(caught.value).startswith(f'all_gather_object: obj["a"][3]{path} '), caught.value
    await assert_works(comm)


def operations_so_far(comm):
    return sum(stats.count for stats in comm.stats().values())


@on_ranks(2)
async def test_small_objects_take_one_operation_and_many_small_arrays_few(comm):
    many = [np.full(4, index) for index in range(2000)]
    cases = [(Config(1), 1), ({"a": many[0], "b": many[1]}, 1), (many, 1)]
    cases += [([np.full(2000, index) for index in range(100)], 3), ([many, np.ones(MIB)], 2)]
    for value, count in cases:
        for call in (comm.broadcast_object, comm.all_gather_object, comm.gather_object):
            if count == 1 or call == comm.broadcast_object:
                before = operations_so_far(comm)
                result = await call(value)
                assert_equal(operations_so_far(comm) - before, count)
        if comm.rank == 0 and count == 1:
            assert_alike(result, [value] * 2)
    posted = comm.recv_object(1 - comm.rank)
    before = operations_so_far(comm)
    first, again, second = await comm.broadcast_object([many[1], many[1], many[2]])
    assert operations_so_far(comm) - before <= 2  # the receive may have ended too
    assert first is again and first.flags.writeable and not np.may_share_memory(first, second)
    await meet(comm)
    await comm.send_object(None, 1 - comm.rank)
    await posted


class Temperature:
    def __init__(self, degrees):
        self.degrees = degrees


@on_ranks(2, backends=["shm"])
async def test_a_type_must_be_registered_in_the_same_way_on_both_sides(comm):
    class Local(Temperature):
        pass

    def refuse(_):
        raise OverflowError("its own error")

    if comm.rank == 0:
        with raises(TypeError, "register_type"):
            comm.broadcast_object(Local(1))
    assert aiocoll.register_type(Local) is Local
    assert_equal(vars(await comm.broadcast_object(Local(comm.rank))), {"degrees": 0})
    if comm.rank == 0:
        aiocoll.register_type(Temperature)
        await comm.broadcast_object(Temperature(1))
        aiocoll.register_type(Local, encode=vars, decode=print)
        await comm.broadcast_object(Local(1))
        await comm.broadcast_object(Local(1))
        aiocoll.register_type(Local, encode=refuse, decode=print)
        with raises(OverflowError, "its own error"):
            comm.broadcast_object([Local(1)] * 9)
    else:
        with raises(aiocoll.MismatchError, "Temperature", "register_type"):
            await comm.broadcast_object(None)
        with raises(aiocoll.MismatchError, "Local", "registered functions"):
            await comm.broadcast_object(None)
        aiocoll.register_type(Local, encode=vars, decode=refuse)
        with raises(OverflowError, "its own error"):
            await comm.broadcast_object(None)
    await assert_works(comm)


def test_register_type_refuses_what_could_not_work():
    with raises(TypeError, "must be a class"):
        aiocoll.register_type(1)
    for kind in (list, bytearray):
        with raises(ValueError, kind.__name__):
            aiocoll.register_type(kind, encode=tuple, decode=kind)
    with raises(TypeError, "both"):
        aiocoll.register_type(Opaque, encode=vars)
    with raises(TypeError, "pass encode and decode"):
        aiocoll.register_type(functools.partial)
