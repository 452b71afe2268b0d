"""Built-in data to bytes and back, with pickle's C code and none of its imports or calls.

The pickler checks each value's exact type as it writes it, far quicker than Python code can.
"""

import copyreg
import gc
import io
import pickle
import pickletools
from typing import Any, NoReturn

from aiocoll._objects.nodes import damaged

# The pickler counts no containers, so a large object is left to the encoder, which does.
_MOST_BYTES = 2**19
# An attempt that fails counts as so many, or an object could be read again at each of its levels.
_FAILURE_BYTES = 2**15
# To look below a wider level for depth would take as long as the pickler saves.
_WIDEST_LEVEL = 16
# Those that `Writer` gives rise to. The others name a class, call something or use the memo.
_OPCODES = {
    *("PROTO", "FRAME", "STOP", "MARK", "NONE", "NEWTRUE", "NEWFALSE", "BINFLOAT"),
    *("BININT", "BININT1", "BININT2", "LONG1", "LONG4", "SHORT_BINUNICODE", "BINUNICODE"),
    *("SHORT_BINBYTES", "BINBYTES", "BYTEARRAY8", "EMPTY_LIST", "APPEND", "APPENDS"),
    *("EMPTY_TUPLE", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3", "EMPTY_DICT", "SETITEM", "SETITEMS"),
    *("EMPTY_SET", "ADDITEMS", "FROZENSET"),
}
# The unpickler takes what is in here without asking `find_class`.
_extensions: dict[int, Any] = vars(copyreg)["_extension_cache"]


class _GiveUp(Exception):
    pass


def _give_up(*_: object) -> NoReturn:
    raise _GiveUp


class _Pickler(pickle.Pickler):
    __slots__ = ()
    reducer_override = _give_up


class Writer:
    """Pickles parts of one object, up to `_MOST_BYTES` in all."""

    spent = 0
    _chunks: list[bytes]

    def dump(self, container: Any, most_levels: int) -> bytes | None:
        """Return None unless it has built-in types alone, fits, and is not seen to be too deep."""
        if self.spent >= _MOST_BYTES:
            return None
        self._chunks = []
        pickler = _Pickler(self, 5, buffer_callback=_give_up)
        pickler.fast = True  # no memo, so what appears twice arrives as two
        try:
            pickler.dump(container)
        except (_GiveUp, RecursionError, ValueError):
            # The last is for a cycle, which the pickler also sees in a repeated frozenset.
            self.spent = min(self.spent + _FAILURE_BYTES, _MOST_BYTES)
            return None
        level = gc.get_referents(container) if len(container) <= _WIDEST_LEVEL else []
        while 0 < len(level) <= _WIDEST_LEVEL:
            if not (most_levels := most_levels - 1):
                return None
            level = gc.get_referents(*level)
        return b"".join(self._chunks)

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


def load(data: bytes | memoryview) -> Any:
    """With no class, it can make only built-in data, and so call only that data's methods."""
    if _extensions:
        _check_opcodes(data)
    try:
        return _Unpickler(io.BytesIO(data)).load()
    except MemoryError:
        _check_opcodes(data)  # a wrong length or index may have asked for it
        raise


def _check_opcodes(data: bytes | memoryview) -> None:
    for opcode, _, _ in pickletools.genops(bytes(data)):
        if opcode.name not in _OPCODES:
            raise damaged(f"they hold pickle's opcode {opcode.name}")
