"""The allow-list: which classes can be sent, in what form, and how a rank finds one by name."""

import argparse
import collections
import ctypes
import dataclasses
import enum
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import numpy as np

from aiocoll._errors import MismatchError
from aiocoll._objects import builtin_types
from aiocoll._objects.builtin_types import Piece, Recipe, name_of
from aiocoll._objects.nodes import BUILT_IN, Raised, damaged, expect

T = TypeVar("T")

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_UNSET = object()
_CONTAINERS = (
    *(collections.OrderedDict, collections.defaultdict, collections.Counter, collections.deque),
    types.SimpleNamespace,
)
# These travel as their attributes, and so do the classes that derive from them.
_FAMILIES = {
    *map(name_of, (BaseException, collections.UserDict, collections.UserList, argparse.Namespace)),
    "pydantic.main:BaseModel",
    "transformers.configuration_utils:PretrainedConfig",
    "transformers.generation.configuration_utils:GenerationConfig",
}

_registered: dict[type, Recipe | None] = {}
registrations = 0  # so far
# Those that need not be, or cannot be, found in their modules.
_by_name: dict[str, type] = {name_of(kind): kind for kind in (types.EllipsisType, np.recarray)}


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Form:
    """How the instances of one class travel."""

    kind: type
    name: str
    signature: str  # on which the sender and the receiver must agree
    pieces: tuple[Piece, ...]
    make: Callable[..., Any]  # from the class and the pieces
    is_simple: bool = False  # its `__dict__` is all that it has, and `vars` gives that
    is_enum: bool = False


def register_type(
    cls: type[T],
    *,
    encode: Callable[[T], Any] | None = None,
    decode: Callable[[Any], T] | None = None,
) -> type[T]:
    """Let objects hold instances of exactly `cls`, and return it. Call this on every rank.

    An instance travels as its attributes, and arrives without a call of `__init__`. Or else
    `encode` turns it into something that can be sent, and `decode` turns that back. `decode` is
    given whatever a peer sends.
    """
    global registrations
    if not isinstance(cls, type):
        raise TypeError(f"register_type: cls must be a class, not {cls!r}")
    if cls in BUILT_IN or cls is np.ndarray:
        raise ValueError(f"register_type: how a {cls.__name__} travels cannot be changed")
    recipe = None
    if encode is not None or decode is not None:
        if not (callable(encode) and callable(decode)):
            raise TypeError("register_type: pass functions as both encode and decode, or neither")
        recipe = Recipe(
            lambda _, given: _call(decode, expect(given, dict)["<encoded>"]),
            (Piece(lambda value: {"<encoded>": _call(encode, value)}, True),),
        )
    elif _usual_form(cls) is None and _base_recipe(cls) is None:
        raise TypeError(
            f"register_type: a {cls.__qualname__} may have state outside its attributes; "
            "pass encode and decode"
        )
    _registered[cls], _by_name[name_of(cls)] = recipe, cls
    form_of.cache_clear()
    registrations += 1
    return cls


def is_registered(kind: type) -> bool:
    return kind in _registered


def _call(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    try:
        return function(*args, **kwargs)
    except Exception as error:
        raise Raised(error) from None


@functools.lru_cache(maxsize=1024)
def form_of(kind: type) -> Form | None:
    """Return None for an array, and for a class that cannot be sent."""
    if recipe := _registered.get(kind):
        return Form(kind, name_of(kind), "registered functions", recipe.pieces, recipe.make)
    return _usual_form(kind) or (_by_attributes(kind) if kind in _registered else None)


def _usual_form(kind: type) -> Form | None:
    kind = next((base for base in (np.generic, np.dtype) if issubclass(kind, base)), kind)
    name = name_of(kind)
    if recipe := builtin_types.VALUES.get(name):
        return Form(kind, name, "", recipe.pieces, recipe.make)
    if _defines(kind, "__dlpack__") or _defines(kind, "__cuda_array_interface__"):
        return None
    if issubclass(kind, enum.Enum):
        value = Piece(lambda member: {"value": member._value_}, True)
        return Form(kind, name, "", (value,), _make_member, is_enum=True)
    is_admitted = (
        kind in _CONTAINERS
        or _fields_of(kind) is not None
        or not _FAMILIES.isdisjoint(map(name_of, kind.__mro__))
    )
    return _by_attributes(kind) if is_admitted else None


def _defines(kind: type, name: str) -> bool:
    """A peer may name any class, and `hasattr` would call its metaclass."""
    return any(name in vars(base) for base in kind.__mro__)


def _make_member(kind: type, given: Any) -> Any:
    return member_of(kind, expect(given, dict)["value"])


def member_of(kind: Any, value: object) -> Any:
    if type(value) in (int, str) and value in kind._value2member_map_:
        return kind._value2member_map_[value]
    return _call(kind, value)


def members_of(kind: Any, values: list[Any]) -> list[Any]:
    try:
        return list(map(kind._value2member_map_.__getitem__, values))
    except (KeyError, TypeError):  # flags that this rank has yet to combine, or values with no hash
        return [member_of(kind, value) for value in values]


def _fields_of(kind: Any) -> list[str] | None:
    if _defines(kind, "__dataclass_fields__"):
        return [field.name for field in dataclasses.fields(kind)]
    if issubclass(kind, msgspec.Struct):
        return list(kind.__struct_fields__)
    if issubclass(kind, tuple) and _defines(kind, "_fields"):
        return list(kind._fields)
    return None


# ---- Instances as their attributes ----


def _is_native(kind: type) -> bool:
    """Return whether it is written in C, and so may hold state that no attribute shows."""
    new = vars(kind).get("__new__")
    is_pythons = kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    return not is_pythons or type(new) is types.BuiltinFunctionType


def _base_recipe(kind: type) -> Recipe | None:
    if issubclass(kind, msgspec.Struct):
        return Recipe(_make_struct, (Piece(msgspec.structs.asdict, True),))
    # `Generic` is written in C from Python 3.12, and holds nothing.
    natives = [x for x in kind.__mro__ if _is_native(x) and name_of(x) != "typing:Generic"]
    if issubclass(kind, BaseException):
        if any(each.__module__ != "builtins" for each in natives):
            return None
        # Of several bases, the one that lays the instance out.
        return builtin_types.exception_recipe(max(natives, key=lambda each: each.__basicsize__))
    return builtin_types.BASES.get(natives[0])


def _make_struct(kind: Any, fields: Any) -> Any:
    if tuple(expect(fields, dict)) != kind.__struct_fields__:
        raise damaged(f"they are not the fields of {kind.__qualname__}")
    struct = _call(kind, **fields)
    # There is no way around `__post_init__`, which has changed the fields once already.
    for name, value in fields.items():
        getattr(kind, name).__set__(struct, value)
    return struct


def dict_of(value: object) -> dict[str, Any]:
    """Past any `__getattribute__`, which may not work until the attributes are there."""
    found: dict[str, Any] = object.__getattribute__(value, "__dict__")
    return found if type(found) is dict else dict(found)


class Slots:
    """Reads and writes the slots of a class, past any property or `__setattr__`."""

    def __init__(self, kind: type) -> None:
        self.members = {
            name: member
            for base in reversed(kind.__mro__)
            if "__slots__" in vars(base) and not issubclass(base, msgspec.Struct)
            for name, member in vars(base).items()
            if type(member) is types.MemberDescriptorType
        }

    def get(self, value: object) -> dict[str, Any]:
        return {
            name: found
            for name, member in self.members.items()
            if (found := builtin_types.get_or(member, value, _UNSET)) is not _UNSET
        }

    def set(self, value: object, given: Any) -> None:
        for name, each in expect(given, dict).items():
            self.members[name].__set__(value, each)


slots_of = functools.lru_cache(maxsize=1024)(Slots)


def set_dict(value: object, given: Any) -> None:
    object.__getattribute__(value, "__dict__").update(expect(given, dict))


_generic_get_dict = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)


def _hides_dict(kind: type) -> bool:
    """Return whether `__dict__` is a property, which leaves Python no way to the real one."""
    found = next(
        (vars(base)["__dict__"] for base in kind.__mro__ if "__dict__" in vars(base)), None
    )
    return type(found) not in (types.GetSetDescriptorType, types.MemberDescriptorType)


def _hidden_dict_of(value: object) -> dict[str, Any]:
    return dict(_generic_get_dict(ctypes.py_object(value), None))


def _set_hidden_dict(value: object, given: Any) -> None:
    _generic_get_dict(ctypes.py_object(value), None).update(expect(given, dict))


def _by_attributes(kind: type) -> Form | None:
    if (base := _base_recipe(kind)) is None:
        return None
    pieces, make = base.pieces, base.make
    is_hidden = _hides_dict(kind)
    if kind.__dictoffset__:
        get, fill = (_hidden_dict_of, _set_hidden_dict) if is_hidden else (dict_of, set_dict)
        pieces, make = (*pieces, Piece(get, True)), _and_then(make, fill)
    if (slots := slots_of(kind)).members:
        pieces, make = (*pieces, Piece(slots.get, True)), _and_then(make, slots.set)
    fields = _fields_of(kind) or list(inspect.getattr_static(kind, "__pydantic_fields__", ()))
    is_simple = base.make is object.__new__ and kind.__dictoffset__ != 0 and not slots.members
    is_simple &= kind.__getattribute__ is object.__getattribute__  # type: ignore[comparison-overlap]
    return Form(
        kind, name_of(kind), f"the fields {fields}", pieces, make, is_simple and not is_hidden
    )


def _and_then(make: Callable[..., Any], fill: Callable[[Any, Any], None]) -> Callable[..., Any]:
    def both(kind: type, *pieces: Any) -> Any:
        value = make(kind, *pieces[:-1])
        fill(value, pieces[-1])
        return value

    return both


def is_derived(kind: type, attribute: str) -> bool:
    """Return whether an instance is whole without it: it is a cache, or a note for `typing`."""
    cached = isinstance(getattr(kind, attribute, None), functools.cached_property)
    return cached or attribute == "__orig_class__"


# ---- Names ----


def find(name: str) -> type | None:
    """Look only in what has been registered or imported, and past any `__getattr__`."""
    if name in _by_name:
        return _by_name[name]
    module, path = _split(name)
    found: Any = sys.modules.get(module)
    for part in path:
        if type(found) is types.ModuleType:
            found = found.__dict__.get(part)
        elif issubclass(type(found), type):
            found = type.__getattribute__(found, "__dict__").get(part)
        elif issubclass(type(found), types.ModuleType):
            # Asking a lazily loaded module in the usual way would load it.
            found = object.__getattribute__(found, "__dict__").get(part)
        else:
            return None
    return found if issubclass(type(found), type) else None


@functools.lru_cache(maxsize=1024)
def _split(name: str) -> tuple[str, list[str]]:
    module, _, qualified = name.partition(":")
    return module, qualified.split(".")


def require(name: str) -> type:
    if (kind := find(name)) is None:
        raise _not_imported(name)
    return kind


def _not_imported(name: str) -> MismatchError:
    return MismatchError(
        f"the object holds a {name.replace(':', '.')}, which this rank has not imported"
    )


def form_named(name: str, signature: str) -> Form:
    if (kind := find(name)) is None:
        raise _not_imported(name)
    if (form := form_of(kind)) is None:
        raise MismatchError(
            f"the object holds a {name.replace(':', '.')}, which this rank has not registered "
            "with aiocoll.register_type"
        )
    if form.signature != signature:
        raise MismatchError(
            f"{form.kind.__qualname__} has {signature or 'no fields'} on the sender, "
            f"but {form.signature or 'none'} here"
        )
    return form
