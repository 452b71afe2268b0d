"""Classes to send, random objects of all the supported types, and a strict comparison."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import pathlib
import threading
import types
import typing
import uuid
import zoneinfo

import msgspec
import numpy as np

import aiocoll
from tests.contract.checks import assert_equal, assert_same


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    name: str
    tokens: object
    children: tuple = ()


@dataclasses.dataclass
class Config:
    size: object

    def __post_init__(self):
        self.derived = [self.size]


@dataclasses.dataclass
class Output(collections.OrderedDict):
    logits: object = None

    def __post_init__(self):
        self["logits"] = self.logits


@dataclasses.dataclass
class Extended:
    __slots__ = ("__dict__", "__hidden", "never_set")

    def hide(self, value):
        self.__hidden = self.shown = value
        return self


@dataclasses.dataclass
class Pair:
    first: object
    second: object


class Point(typing.NamedTuple):
    x: float
    y: object


class Options(msgspec.Struct, dict=True):
    limit: object = 0

    def __post_init__(self):
        self.limit = [self.limit]


class Colour(enum.IntEnum):
    RED = 1
    GREEN = 2


class Word(enum.StrEnum):
    A = "a"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Encoded(collections.UserDict):
    pass


class Rejected(ValueError):
    def __init__(self, *, code):
        super().__init__("rejected", code)
        self.code = code


class Labelled(np.ndarray):
    pass


@aiocoll.register_type
class Registered(list):
    __slots__ = ("note",)


class Guarded:
    def __init__(self, value):
        self.value, self._lock = value, threading.Lock()


aiocoll.register_type(Guarded, encode=lambda guarded: guarded.value, decode=Guarded)


def having(value, **attributes):
    for name, each in attributes.items():
        setattr(value, name, each)
    return value


async def looped_back(comm, value):
    sending = comm.send_object(value, comm.rank)
    arrived = await comm.recv_object(comm.rank)
    await sending
    return arrived


def assert_alike(actual, expected):
    """Require equal values of the same types and with the same attributes, all the way down."""
    assert type(actual) is type(expected), f"got {actual!r}, expected {expected!r}"
    if isinstance(expected, Guarded):
        return assert_alike(actual.value, expected.value)
    if isinstance(expected, enum.Enum | type):
        return assert_equal(id(actual), id(expected))
    if isinstance(expected, np.ndarray):
        assert_same(np.asarray(actual), np.asarray(expected))
    elif isinstance(expected, dict):
        assert_alike(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple | collections.deque):
        assert_equal(len(actual), len(expected))
        for pair in zip(actual, expected, strict=True):
            assert_alike(*pair)
    elif isinstance(expected, set | frozenset):
        assert_equal(actual, expected)
        own = {each: each for each in actual}
        for each in expected:
            assert_alike(own[each], each)
    elif not (hasattr(expected, "__dict__") or isinstance(expected, Batch | slice)):
        assert_equal(repr(actual), repr(expected))
    for name in (
        *("__dict__", "name", "tokens", "children", "_Extended__hidden", "never_set", "note"),
        *("limit", "maxlen", "default_factory", "start", "stop", "step", "is_safe"),
        *("args", "__cause__", "__suppress_context__", "errno", "filename", "exceptions"),
    ):
        assert hasattr(actual, name) == hasattr(expected, name), f"{name} of {expected!r}"
        if hasattr(expected, name):
            assert_alike(getattr(actual, name), getattr(expected, name))


def _text(dice):
    return "".join(dice.choices("ab é\0😀", k=dice.randrange(6)))


def _zone(dice):
    named = datetime.timezone(datetime.timedelta(minutes=dice.randrange(-99, 99)), "named")
    return dice.choice([None, datetime.UTC, named, zoneinfo.ZoneInfo("Europe/Paris")])


def _array(dice):
    dtype = dice.choice(["u1", ">i4", "f2", "c16", "?", "U2", "M8[ms]", "i2,f8"])
    shape = dice.choice([(), (0,), (4,), (3, 5), (2, 0, 2), (4,), (90, 100)])
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
    return dice.choice([array, array.T, array[::-2] if shape else array])


HASHABLE = [
    lambda dice: None,
    lambda dice: dice.random() < 0.5,
    lambda dice: dice.randrange(-300, 70_000),
    lambda dice: dice.choice([-(2**63), 2**64 - 1]),
    lambda dice: dice.choice([dice.random(), -0.0, 1.0, float("inf")]),
    _text,
    lambda dice: dice.randbytes(dice.randrange(4)),
    lambda dice: complex(dice.random(), -0.0),
    lambda dice: dice.choice([*Colour, Word.A, Access.READ | Access.WRITE]),
    lambda dice: dice.choice(list(Colour)),
    lambda dice: dice.choice([pathlib.Path, pathlib.PureWindowsPath])("a", "b.txt"),
    lambda dice: datetime.date.fromordinal(dice.randrange(1, 10**6)),
    lambda dice: datetime.time(1, 2, 3, 4, _zone(dice), fold=dice.randrange(2)),
    lambda dice: datetime.datetime(2020, 6, 5, 2, 30, 0, 7, _zone(dice), fold=dice.randrange(2)),
    lambda dice: datetime.timedelta(dice.uniform(-9, 9)),
    lambda dice: decimal.Decimal(dice.choice(["1.10", "-0", "1E+50", "Infinity"])),
    lambda dice: fractions.Fraction(dice.randrange(99), 7),
    lambda dice: uuid.UUID(int=dice.randrange(2**128), is_safe=dice.choice(list(uuid.SafeUUID))),
    lambda dice: range(1, dice.randrange(9), 2),
    lambda dice: dice.choice([np.float32, np.int64, np.bool_, np.str_])(dice.randrange(2)),
    lambda dice: dice.choice([np.float32, list, ...]),
]
RARE = [
    lambda dice: dice.choice([-(2**63) - 1, 2**64, 10**50]),
    lambda dice: "a\udcff\ud800",
]
LEAVES = [
    *HASHABLE,
    lambda dice: float("nan"),
    lambda dice: bytearray(dice.randbytes(3)),
    lambda dice: np.dtype(dice.choice(["f2", ">u4", "O", "S3", "(2,)f4"])),
    lambda dice: np.dtype("u1,f8", align=dice.random() < 0.5),
    _array,
]


def _caused(error, cause):
    error.__cause__ = cause
    return error


# Each is given functions that make any value, several of them, and a dict of them.
CONTAINERS = [
    *[lambda one, many, keyed: many()] * 4,
    *[lambda one, many, keyed: keyed()] * 3,
    *[lambda one, many, keyed: tuple(many())] * 2,
    lambda one, many, keyed: {"a": one(), "b": one()},
    lambda one, many, keyed: (one(), one(), one()),
    lambda one, many, keyed: set(keyed()),
    lambda one, many, keyed: frozenset(keyed()),
    lambda one, many, keyed: having(collections.OrderedDict(keyed()), _metadata=one()),
    lambda one, many, keyed: collections.defaultdict(list, keyed()),
    lambda one, many, keyed: collections.Counter(list(keyed())),
    lambda one, many, keyed: collections.deque(many(), 50),
    lambda one, many, keyed: having(Encoded(keyed()), extra=one()),
    lambda one, many, keyed: collections.UserList(many()),
    lambda one, many, keyed: types.SimpleNamespace(a=one()),
    lambda one, many, keyed: argparse.Namespace(a=one(), b=one()),
    lambda one, many, keyed: slice(one(), None, 2),
    lambda one, many, keyed: Batch("b", one(), tuple(many())),
    lambda one, many, keyed: Config(one()),
    lambda one, many, keyed: Output(one()),
    lambda one, many, keyed: Extended().hide(one()),
    lambda one, many, keyed: Point(0.5, one()),
    lambda one, many, keyed: having(Options(one()), extra=one()),
    lambda one, many, keyed: _caused(Rejected(code=one()), KeyError(one())),
    lambda one, many, keyed: FileNotFoundError(2, "gone", "a.txt"),
    lambda one, many, keyed: ExceptionGroup("all", [OSError(1, 2), StopIteration(one())]),
    lambda one, many, keyed: having(np.arange(3).view(Labelled), label=one()),
    lambda one, many, keyed: having(Registered(many()), note=one()),
    lambda one, many, keyed: Guarded(one()),
]


def random_object(dice, budget=200):
    """Long runs of one type, which travel as columns, are as common as mixtures."""
    rare = RARE if dice.random() < 0.2 else []
    return _maker(dice, rare, budget)()


def _maker(dice, rare, budget):
    """Return a function that makes values of one structure, with an exception now and then."""
    if budget < 2 or dice.random() < 0.1:
        leaf = dice.choice(dice.choice([LEAVES, HASHABLE[:7], HASHABLE[:7] + rare]))
        return lambda: leaf(dice)
    container, key = dice.choice(CONTAINERS), dice.choice(HASHABLE + HASHABLE[:7] * 3 + rare)
    length = min(budget, dice.choice([1, 2, 5, 8, 30]))
    makers = [_maker(dice, rare, budget // max(3, length)) for _ in range(3)]
    spread, odd = dice.choice([0, 0, 1]), dice.choice([0, 0, 0.05, 0.7])

    def one(turn=0):
        return (dice.choice(makers) if dice.random() < odd else makers[turn % 3])()

    def make():
        count, turns = dice.randint(length * (1 - spread), length), iter(range(9))
        return container(
            lambda: one(next(turns)),
            lambda: [one() for _ in range(count)],
            lambda: {(key if dice.random() > odd else _text)(dice): one() for _ in range(count)},
        )

    return make


def random_built_in(dice, depth):
    """Of those types alone that pickle writes without naming a class."""
    atoms = HASHABLE[:7] + RARE
    if depth == 0 or dice.random() < 0.2:
        return dice.choice([*atoms, lambda dice: bytearray(dice.randbytes(3))])(dice)
    keys = [dice.choice(atoms)(dice) for _ in range(dice.choice([0, 1, 2, 3, 5, 9]))]
    kind = dice.choice([list, list, tuple, dict, dict, set, frozenset])
    if kind in (set, frozenset):
        return kind(keys)
    values = [random_built_in(dice, depth - 1) for _ in keys]
    return dict(zip(keys, values, strict=True)) if kind is dict else kind(values)
