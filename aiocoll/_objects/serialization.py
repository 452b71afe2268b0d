"""An object to a *header* and further *parts*, and back.

The header has all that is not an array and, if they can be read at once, the small arrays. The
parts are the other arrays and the bundles, and each is an operation of its own.
"""

import pickle
import secrets
import struct
import zlib
from collections.abc import Sequence
from typing import Any, Protocol

import msgspec

from aiocoll._arrays import create
from aiocoll._arrays.array import Array, Family
from aiocoll._engine.records import KEY_BYTES
from aiocoll._errors import LimitError, MismatchError
from aiocoll._objects import class_table, pickling
from aiocoll._objects.arrays import Small, copy_in, copy_out
from aiocoll._objects.careful_encoder import CarefulEncoder
from aiocoll._objects.counting import too_large
from aiocoll._objects.decoder import Decoder
from aiocoll._objects.encoder import Encoder, Refusal
from aiocoll._objects.nodes import MAX_BYTES, MAX_DEPTH, PLAIN, SEQUENCE_TAGS, Raised, damaged

# The checksum of all that follows it; then the number of parts, whether the object needs PyTorch,
# and the length of the nodes. The nodes follow, then any small arrays, then the parts' key.
_CHECKSUM = struct.Struct("=I")
_FIELDS = struct.Struct("=I?I")
_START = struct.Struct("=II?I")
# An object of built-in types alone may have its pickle in place of nodes, which start otherwise.
_PICKLE = pickle.PROTO[0]
_CONTAINERS = {dict, *SEQUENCE_TAGS}

Part = Array | list[Small]
Header = bytes | memoryview

_encode = msgspec.msgpack.Encoder().encode


def _refuse_extension(code: int, _: memoryview) -> None:
    raise ValueError(f"it holds MessagePack's extension type {code}")


_decode = msgspec.msgpack.Decoder(tuple[Any, msgspec.Raw, Any], ext_hook=_refuse_extension).decode


class Sender(Protocol):
    name: str

    def describe_inside(self, x: object) -> Array:
        """Its errors lack a subject."""

    def can_read_now(self) -> bool:
        """Return whether the arrays already hold what they will at the object's place in order."""


def pack(value: object, sender: Sender) -> tuple[bytes, list[Part]]:
    writer = pickling.Writer()
    if type(value) in _CONTAINERS and (data := writer.dump(value, MAX_DEPTH)):
        return _header(data), []
    try:
        try:
            return _pack(Encoder(value, sender.describe_inside, writer), sender)
        except (Refusal, OverflowError, TypeError, UnicodeEncodeError):  # three are msgspec's
            writer.stop()
            return _pack(CarefulEncoder(value, sender.describe_inside, writer), sender)
    except Refusal as refusal:
        raise refusal.error(f"{sender.name}: obj") from refusal.__cause__
    except LimitError as error:
        raise LimitError(f"{sender.name}: obj {error}") from None
    except Raised as raised:
        own = raised.error
    raise own


def _pack(encoder: Encoder, sender: Sender) -> tuple[bytes, list[Part]]:
    node, table = encoder.encode()
    parts: list[Part] = []
    layouts, needs_torch, tail = None, encoder.needs_torch or table.needs_torch, b""
    if arrays := encoder.arrays:
        layouts = arrays.layouts, arrays.layout_of
        needs_torch |= arrays.needs_torch
        parts += arrays.alone
        if len(arrays.bundles) == 1 and sender.can_read_now():
            tail = copy_out(arrays.bundles[0])
        else:
            parts += arrays.bundles
        tail += secrets.token_bytes(KEY_BYTES) if parts else b""
    if len(data := _encode((node, table.encoded, layouts))) > MAX_BYTES:
        raise too_large()
    return _header(data, tail, len(parts), needs_torch), parts


def _header(data: bytes, tail: bytes = b"", parts: int = 0, needs_torch: bool = False) -> bytes:
    rest = _FIELDS.pack(parts, needs_torch, len(data)) + data + tail
    return _CHECKSUM.pack(zlib.crc32(rest)) + rest


def is_complete(header: Header) -> bool:
    """Return whether it can be unpacked with no further operation and no import."""
    if len(header) < _START.size:
        return True  # and refused there
    _, parts, needs_torch, _ = _START.unpack_from(header)
    return not (parts or (needs_torch and create.needs_import(Family.TORCH)))


def _check(header: memoryview) -> tuple[int, bool, int]:
    if len(header) < _START.size:
        raise damaged("they are cut short")
    checksum, parts, needs_torch, length = _START.unpack_from(header)
    if zlib.crc32(header[_CHECKSUM.size :]) != checksum:
        raise damaged("the checksum differs")
    return parts, needs_torch, length


def parts_after(header: Header) -> tuple[int, bytes]:
    """Return how many there are, and the key of their scope."""
    return _check(memoryview(header))[0], bytes(header[-KEY_BYTES:])


def needs_import(header: Header) -> bool:
    """Return whether PyTorch is to be imported first, which can take seconds."""
    return _START.unpack_from(header)[2] and create.needs_import(Family.TORCH)


def unpack(header: memoryview, parts: Sequence[Any] = ()) -> Any:
    count, _, length = _check(header)
    end = _START.size + length
    try:
        if (data := header[_START.size : end])[0] == _PICKLE:
            return pickling.load(data)
        node, names, layouts = _decode(data)
        if node[0] == PLAIN:
            return node[1]
        arrays = []
        if layouts:
            bundle = header[end : -KEY_BYTES if count else None]
            arrays = copy_in(layouts[0], layouts[1], [*parts, bundle])
        return Decoder(class_table.received(bytes(names)).forms, arrays).build(node)
    except (MismatchError, MemoryError):
        raise
    except Raised as raised:
        own = raised.error
    except Exception as error:
        if not _is_damage(error):
            raise
        raise damaged(f"{type(error).__name__}: {error}") from error
    raise own


def _is_damage(error: Exception) -> bool:
    """Others come from a signal handler, or from a class's own `__hash__` or `__eq__`."""
    usual = ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError
    pickles = BufferError, DeprecationWarning, EOFError, pickle.UnpicklingError, struct.error
    return isinstance(error, (*usual, *pickles, SyntaxError, SystemError, msgspec.DecodeError))
