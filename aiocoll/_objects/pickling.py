"""Built-in data to bytes and back, with pickle's C code and none of its imports or calls.

The pickler checks each value's exact type as it writes it, far quicker than Python code can.
"""

import copyreg
import gc
import io
import pickle
import sys
from typing import Any, NoReturn

from aiocoll._objects.nodes import BUILT_IN, NUMBERS, damaged

# The pickler counts no containers, so a large object is left to the encoder, which does.
_MOST_BYTES = 2**19
# An attempt that fails counts as so many, or an object could be read again at each of its levels.
_FAILURE_BYTES = 2**15
# To look into a wider level first would take as long as the pickler saves.
_WIDEST_LEVEL = 16
_STRINGS = frozenset({str, bytes, bytearray})
# Python 3.11 lets the pickler recurse as far as Python code may, which can overflow the stack.
_SAFE_RECURSION_LIMIT = 10_000 if sys.version_info < (3, 12) else sys.maxsize
# The C unpickler takes what is in here without asking `find_class`.
_extensions: dict[int, Any] = vars(copyreg)["_extension_cache"]
# What `Writer` gives rise to. The other opcodes name a class, call something or use the memo.
_OPCODES = b"".join(
    getattr(pickle, name)
    for name in (
        *("PROTO", "FRAME", "STOP", "MARK", "NONE", "NEWTRUE", "NEWFALSE", "BINFLOAT", "BININT"),
        *("BININT1", "BININT2", "LONG1", "LONG4", "SHORT_BINUNICODE", "BINUNICODE", "BINBYTES"),
        *("SHORT_BINBYTES", "EMPTY_LIST", "APPEND", "APPENDS", "EMPTY_TUPLE", "TUPLE", "TUPLE1"),
        *("TUPLE2", "TUPLE3", "EMPTY_DICT", "SETITEM", "SETITEMS", "EMPTY_SET", "ADDITEMS"),
        "FROZENSET",
    )
)


class _GiveUp(Exception):
    pass


def _give_up(*_: object) -> NoReturn:
    raise _GiveUp


class _Pickler(pickle.Pickler):
    __slots__ = ()
    reducer_override = _give_up


def _is_seen_not_to_suit(container: object, most_levels: int) -> bool:
    """The pickler has no limit on depth, and copies a whole str before it can be stopped."""
    level: list[Any] = [container]
    for _ in range(most_levels):
        width = 0
        for each in level:
            if (kind := type(each)) in NUMBERS:
                continue
            if kind not in BUILT_IN or (length := len(each)) > _MOST_BYTES:
                return True
            if kind not in _STRINGS:
                width += length
            if kind is dict and length <= _WIDEST_LEVEL:
                for key in each:  # a dict does not always refer to them
                    if type(key) is str and len(key) > _MOST_BYTES:
                        return True
        if not 0 < width <= _WIDEST_LEVEL:
            return False
        level = gc.get_referents(*level)
    return True


class Writer:
    """Pickles parts of one object, up to `_MOST_BYTES` in all."""

    spent = 0
    _chunks: list[bytes]

    def dump(self, container: object, most_levels: int) -> bytes | None:
        """Return None unless it has built-in types alone, fits, and is not seen to be too deep."""
        if self.spent >= _MOST_BYTES or sys.getrecursionlimit() > _SAFE_RECURSION_LIMIT:
            return None
        if _is_seen_not_to_suit(container, most_levels):
            return None
        self._chunks = []
        pickler = _Pickler(self, 5, buffer_callback=_give_up)
        pickler.fast = True  # no memo, so what appears twice arrives as two
        try:
            pickler.dump(container)
        except (_GiveUp, pickle.PicklingError, RecursionError, ValueError, KeyError):
            # The last two come from its search for cycles, which 50 frozensets can also upset.
            self.spent = min(self.spent + _FAILURE_BYTES, _MOST_BYTES)
            return None
        return b"".join(self._chunks)

    def stop(self) -> None:
        self.spent = _MOST_BYTES

    def write(self, chunk: bytes) -> None:
        """The pickler calls this for every 64 KiB."""
        self.spent += len(chunk)
        if self.spent > _MOST_BYTES:
            raise _GiveUp
        self._chunks.append(chunk)


class _Unpickler(pickle.Unpickler):
    __slots__ = ()

    def find_class(self, module: str, name: str) -> NoReturn:
        raise damaged(f"they name {module}.{name}")


_loaders: dict[int, Any] = pickle._Unpickler.dispatch


def _load_bytearray(unpickler: Any) -> None:
    _loaders[pickle.BINBYTES8[0]](unpickler)
    unpickler.stack[-1] = bytearray(unpickler.stack[-1])


class _CarefulUnpickler(pickle._Unpickler):
    """Slow, but it has no other opcodes, and allocates no more than it has read."""

    dispatch = {code: _loaders[code] for code in _OPCODES} | {pickle.BYTEARRAY8[0]: _load_bytearray}


def load(data: bytes | memoryview) -> Any:
    """With no class, it can make only built-in data, and so call only that data's methods."""
    if not _extensions:
        try:
            return _Unpickler(io.BytesIO(data)).load()
        except MemoryError:
            pass  # a wrong length or index may have asked for it
    return _CarefulUnpickler(io.BytesIO(data)).load()
