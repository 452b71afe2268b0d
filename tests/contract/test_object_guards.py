"""Damaged bytes, and objects that would run code, are refused with no effect."""

import contextlib
import copyreg
import dataclasses
import importlib.util
import pickle
import random
import resource
import struct
import sys
import types
import zlib
from unittest import mock

import msgspec
import pytest

import aiocoll
from aiocoll._objects import nodes, serialization
from tests.contract.checks import MIB, assert_equal, assert_works, during, raises
from tests.contract.objects import assert_alike, random_built_in, random_object
from tests.contract.test_limits import kibibytes_in
from tests.harness import on_ranks

CALLS = []


def record(*_):
    CALLS.append(sys._getframe(1).f_code.co_name)
    return 1


@dataclasses.dataclass
class Watchful:
    """It can be sent, but none of these may be called."""

    __call__ = __setstate__ = __setattr__ = __setitem__ = __getitem__ = __iter__ = record
    __len__ = __index__ = __float__ = __fspath__ = __bool__ = __post_init__ = record
    append = extend = add = keys = items = decode = record


class Unlisted:
    __new__ = __init__ = record


def header_of(value):
    sender = types.SimpleNamespace(name="", describe_inside=None, can_read_now=lambda: True)
    return serialization.pack(value, sender)[0]


def sealed(data, tail=b""):
    """With a checksum that is right."""
    rest = struct.pack("=I?I", 0, False, len(data)) + data + tail
    return struct.pack("=I", zlib.crc32(rest)) + rest


def written(node, *names, layouts=()):
    tables = [[*layouts], list(range(len(layouts)))] if layouts else None
    return sealed(msgspec.msgpack.encode([node, names, tables]), bytes(8 * len(layouts)))


async def delivered(comm, header):
    with mock.patch.object(serialization, "pack", return_value=(header, [])):
        sending = comm.send_object(None, 0)
    try:
        return await comm.recv_object(0)
    finally:
        await sending


def small_headers(count):
    for seed in range(count):
        dice = random.Random(seed)
        with contextlib.suppress(TypeError):  # it has an array that would have to be described
            yield dice, header_of(random_object(dice, 40))
        if seed % 3 == 0:
            yield dice, header_of([random_built_in(dice, 3)])


def damage(dice, data):
    at, data = dice.randrange(len(data)), bytearray(data)
    match dice.randrange(4):
        case 0:
            data[at] ^= 1 << dice.randrange(8)
        case 1:
            data[at] = (data[at] + dice.randrange(1, 256)) % 256
        case 2:
            del data[at : at + dice.choice([1, len(data)])]
        case 3:
            data[at:at] = dice.choice([b"\xdd\x7f\xff\xff\xff", b"\xdf\x7f\xff\xff\xff", b"\x91"])
    return bytes(data)


@contextlib.contextmanager
def no_effects():
    usual, modules = resource.getrlimit(resource.RLIMIT_AS), set(sys.modules)
    most = 1024 * kibibytes_in("/proc/self/status", "VmSize") + 256 * MIB
    resource.setrlimit(resource.RLIMIT_AS, (most, usual[1]))
    CALLS.clear()
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, usual)
    assert_equal(CALLS, [])
    assert_equal({name for name in sys.modules.keys() - modules if "ml_dtypes" not in name}, set())


@pytest.mark.slow
@on_ranks(1, backends=["shm"])
async def test_damaged_bytes_are_refused(comm):
    headers = list(small_headers(150))
    assert len(headers) > 150
    with no_effects():
        for dice, header in headers:
            await delivered(comm, header)
            for _ in range(8):
                broken = damage(dice, header)
                with during(broken), raises(aiocoll.MismatchError, "damaged"):
                    await delivered(comm, broken)
    await assert_works(comm)


@pytest.mark.slow
@on_ranks(1, backends=["shm"])
async def test_damage_that_the_checksum_misses_gives_an_object_or_an_error(comm):
    headers, refusals = list(small_headers(150)), 0
    with no_effects():
        for dice, header in headers:
            end = 13 + struct.unpack_from("=I", header, 9)[0]
            for _ in range(8):
                broken = sealed(damage(dice, header[13:end]), header[end:])
                with during(broken):
                    try:
                        await delivered(comm, broken)
                    except aiocoll.MismatchError:
                        refusals += 1
                    except ValueError as error:
                        assert "is not a valid" in str(error) or "invalid value" in str(error)
                    except TypeError as error:
                        assert "is not a valid" in str(error)
    assert refusals > 450
    await assert_works(comm)


def plain(data):
    return [nodes.PLAIN, data]


@on_ranks(1, backends=["shm"])
async def test_a_peer_can_have_nothing_imported_or_called(comm):
    watchful = [nodes.INSTANCE, 0, plain({})]
    name = [f"{__name__}:Watchful", "the fields []"]
    assert type(await delivered(comm, written(watchful, name))) is Watchful
    records = [nodes.RECORDS, 0, ["a", "__class__"], plain([1, 2]), {}, {}]
    CALLS.clear()
    assert_equal(vars(*await delivered(comm, written(records, name))), {"a": 1, "__class__": 2})
    assert_equal(CALLS, [])

    def holding(**given):
        return [nodes.DICT, dict.fromkeys(given), given]

    spec = importlib.util.find_spec("colorsys")
    spec.loader = importlib.util.LazyLoader(spec.loader)
    spec.loader.exec_module(lazy := importlib.util.module_from_spec(spec))
    in_list, no_fields = [nodes.LIST, [None], {0: watchful}], "the fields []"
    headers = [
        sealed(pickle.dumps(mock.sentinel.anything)),
        sealed(b"\x91" * 100_000),
        *[
            written([nodes.INSTANCE, 0, plain({})], [target, no_fields])
            for target in ("this:s", "lazy:X", f"{__name__}:record", f"{__name__}:Unlisted")
        ],
        written([nodes.INSTANCE, 0, plain([f"{__name__}:Unlisted"])], ["builtins:type", ""]),
        written([nodes.INSTANCE, 0, plain(["No/Where"])], ["zoneinfo:ZoneInfo", ""]),
        written([nodes.ARRAY, 0], layouts=[(0, "object", 8, [1])]),
        written([nodes.ARRAY, 0], layouts=[(0, "uint8", 1, [2**40])]),
        written(
            [nodes.SUBCLASSED_ARRAY, 0, f"{__name__}:Unlisted", False, plain({}), plain({})],
            layouts=[(0, "int64", 8, [1])],
        ),
        written([nodes.PICKLED, 2**40]),
        written(plain(msgspec.msgpack.Ext(1, b"x"))),
        written([nodes.SPLIT, [2, -2, 2], plain([1, 2])]),
        written([nodes.MEMBERS, 0, plain([0, 0])], name),
        written([nodes.RECORDS, 0, ["a"], plain([0]), {}, {0: 0}], name),
        written([nodes.RECORDS, 0, ["a", "b"], plain([0, 0, 0]), {}, {}], name),
        written([nodes.RECORDS, 0, ["a"], plain([0]), {}, {}], ["decimal:Decimal", ""]),
        written([nodes.SIMPLE, {}, {}, 0], ["decimal:Decimal", ""]),
    ]
    # An instance in each place where data belongs.
    for node, *other in [
        ([nodes.CAST, nodes.TUPLE, watchful],),
        ([nodes.PAIRS, watchful, watchful],),
        ([nodes.SEQUENCES, nodes.TUPLE, in_list],),
        ([nodes.SPLIT, [1], watchful],),
        ([nodes.DICTS, [1], watchful, watchful],),
        ([nodes.TABLE, [{}], {"a": watchful}],),
        ([nodes.SIMPLE, [None], {0: watchful}, 0],),
        ([nodes.RECORDS, 0, ["a"], watchful, {}, {}],),
        ([nodes.RECORDS, 0, ["a"], plain([0]), {0: watchful}, {}],),
        ([nodes.INSTANCE, 0, watchful],),
        ([nodes.INSTANCES, 0, in_list],),
        ([nodes.INSTANCE, 1, in_list], ["decimal:Decimal", ""]),
        ([nodes.INSTANCE, 1, holding(real=watchful, imag=watchful)], ["builtins:complex", ""]),
        ([nodes.INSTANCE, 1, holding(args=watchful), plain({})], ["builtins:KeyError", no_fields]),
        ([nodes.INSTANCE, 1, watchful, plain({})], ["collections:OrderedDict", no_fields]),
        (
            [nodes.INSTANCE, 1, plain([]), holding(maxlen=watchful)],
            ["collections:deque", no_fields],
        ),
        (
            [nodes.INSTANCE, 1, plain({}), holding(default_factory=watchful)],
            ["collections:defaultdict", no_fields],
        ),
    ]:
        headers.append(written(node, name, *other))
    with mock.patch.dict(sys.modules, lazy=lazy), no_effects():
        for header in headers:
            with during(header[:300]), raises(aiocoll.MismatchError):
                await delivered(comm, header)
    assert type(lazy) is not types.ModuleType, "it was loaded"
    await assert_works(comm)


class Calling:
    def __reduce__(self):
        return record, ()


@on_ranks(1, backends=["shm"])
async def test_a_pickle_can_have_nothing_imported_or_called(comm):
    name = f"{__name__}\nrecord\n".encode()
    pickles = [
        *[pickle.dumps([Calling()], protocol) for protocol in range(6)],
        pickle.GLOBAL + b"this\ns\n" + pickle.STOP,
        pickle.MARK + pickle.INST + name + pickle.STOP,
        pickle.NONE + pickle.BINPERSID + pickle.STOP,
        pickle.NEXT_BUFFER + pickle.STOP,
        pickle.EXT1 + b"\xf0" + pickle.EMPTY_TUPLE + pickle.REDUCE + pickle.STOP,
        pickle.UNICODE + b"a\n",
        # A frame that ends inside an int. If its rest is dropped, the bytes after it are a call.
        pickle.FRAME + struct.pack("<Q", 3) + b"J\0\0\0\0C\x07\x82\xf0K\x07\x85R..",
        # Each asks for more memory than there is.
        pickle.BYTEARRAY8 + struct.pack("<Q", 2**40) + pickle.STOP,
        pickle.BINBYTES8 + struct.pack("<Q", 2**40) + pickle.STOP,
        pickle.NONE + pickle.LONG_BINPUT + struct.pack("<I", 2**32 - 1),
    ]

    async def assert_refused():
        with no_effects():
            for data in pickles:
                for header in (sealed(b"\x80\x05" + data), written([nodes.PICKLED, data])):
                    with during(header), raises(aiocoll.MismatchError, "damaged"):
                        await delivered(comm, header)
        value = [[1, 2**70, "é\udc80", b"", bytearray(1), 0.5, None, True], {(): {frozenset()}}]
        value += [list(range(30_000)), b"a" * 70_000, bytearray(70_000), 2**3000, "a" * 300]
        assert_alike(await delivered(comm, header_of(value)), value)

    await assert_refused()
    # Once a program has unpickled an extension, the unpickler no longer asks about it.
    copyreg.add_extension(__name__, "record", 240)
    try:
        assert pickle.loads(pickle.dumps(record)) is record
        await assert_refused()
    finally:
        copyreg.remove_extension(__name__, "record", 240)
