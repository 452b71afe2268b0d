"""An object to nodes. A method returns None for plain data, which is then sent as it is."""

import functools
import gc
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from aiocoll._arrays.array import Array
from aiocoll._arrays.describe import is_array
from aiocoll._errors import LimitError
from aiocoll._objects import class_table, classes, nodes
from aiocoll._objects.arrays import Arrays, extra_state
from aiocoll._objects.builtin_types import name_of
from aiocoll._objects.class_table import ClassTable
from aiocoll._objects.classes import Form
from aiocoll._objects.counting import count_ahead, too_large, too_many
from aiocoll._objects.nodes import (
    ATOMS,
    BUILT_IN,
    DICT,
    LIST,
    MAX_BYTES,
    MAX_CONTAINERS,
    MAX_DEPTH,
    NUMBERS,
    PLAIN,
    SEQUENCE_TAGS,
    Node,
    Raised,
    are_all,
)
from aiocoll._objects.pickling import Writer

_CUDA_INTERFACE = "__cuda_array_interface__"
# Past so many containers that were taken one at a time, or so many bytes, count them all first.
_MANY_STEPS, _MANY_BYTES = 2**14, 2**23
# From these lengths on, a column is quicker than a loop.
_MANY_ATOMS, _MANY_CONTAINERS = 24, 4
# From this length on, the pickler is quicker than a column of atoms.
_MANY_TO_PICKLE = 256
# A level of columns takes more frames than a level of values, and Python has only so many.
_DEEPEST_COLUMN = 16
_LONGEST_PATH = 12
_TOO_DEEP = f"passes the limit of {MAX_DEPTH} levels of depth, or contains itself"


class Refusal(Exception):
    """Gathers the path to the offending part on its way out."""

    def __init__(self, kind: type[Exception], reason: str) -> None:
        self.kind, self.reason = kind, reason
        self.steps: list[str] = []

    def error(self, subject: str) -> Exception:
        steps = self.steps[::-1]
        if len(steps) > _LONGEST_PATH and self.kind is LimitError:
            steps[_LONGEST_PATH:] = ["..."]
        return self.kind(f"{subject}{''.join(steps)} {self.reason}")


def _or_plain(node: Node | None, value: Any) -> Node:
    return node or [PLAIN, value]


def not_found(kind: type) -> Refusal:
    return Refusal(
        TypeError,
        f"is a {kind.__qualname__}, which other ranks could not find by name; "
        "define it at the top level of a module",
    )


def _any_is_array(values: Iterable[Any], form: Form) -> bool:
    """An instance's own attribute can make it one. A class's `__getattr__` is not asked."""
    if form.is_enum or classes.is_registered(form.kind) or not form.kind.__dictoffset__:
        return False
    for value in values:
        if _CUDA_INTERFACE in (value.__dict__ if form.is_simple else classes.dict_of(value)):
            return True
    return False


def _is_array(value: object) -> bool:
    try:
        return is_array(value)
    except KeyError:  # from a dict whose keys are its attributes
        return False


def _joined(containers: Iterable[Any]) -> list[Any]:
    return functools.reduce(operator.iadd, containers, [])


class Encoder:
    """Assumes that ints fit in 64 bits and strs are valid, and does not know where it is."""

    def __init__(self, whole: object, describe: Callable[[Any], Array], writer: Writer) -> None:
        self._whole, self._describe, self._writer = whole, describe, writer
        self._containers = 0
        self._count_ahead_at, self._check_at = _MANY_STEPS, _MANY_BYTES
        self.bytes = 0  # never more than the encoding will have
        self.arrays: Arrays | None = None
        self.needs_torch = False  # for the classes of arrays
        self._class_numbers: dict[Form, int] = {}

    def encode(self, depth: int = 0) -> tuple[Node, ClassTable]:
        whole = self._whole
        try:
            node = self._value(whole, type(whole), depth) or [PLAIN, whole]
            if self.bytes > MAX_BYTES:
                raise too_large()
            # Each byte of a pickle may be a container.
            if self._containers + self._writer.spent > MAX_CONTAINERS:
                count_ahead(whole)
        except (LimitError, Raised):
            self._class_table()  # a class that cannot be sent comes before what its instances hold
            raise
        return node, self._class_table()

    def _class_table(self) -> ClassTable:
        if table := class_table.to_send(tuple(self._class_numbers)):
            return table
        raise Refusal(TypeError, "holds a class that other ranks could not find by name")

    # ---- One value at a time ----

    def _value(self, value: Any, kind: type, depth: int) -> Node | None:
        if kind in ATOMS:
            return self._atom(value, kind)
        self._containers = count = self._containers + 1
        if depth >= MAX_DEPTH:
            raise Refusal(LimitError, _TOO_DEEP)
        if count >= self._count_ahead_at or count > MAX_CONTAINERS or self.bytes > self._check_at:
            self._check_limits()
        if kind is list:
            return self._list(value, depth + 1)
        if kind is dict:
            return self._dict(value, depth + 1)
        if kind in SEQUENCE_TAGS:
            tag, items = SEQUENCE_TAGS[kind], list(value)
            if (node := self._list(items, depth + 1)) is None:
                return [tag, items, None]
            return [tag, node[1], node[2]] if node[0] == LIST else [nodes.CAST, tag, node]
        if kind is np.ndarray:
            return [nodes.ARRAY, self._array_number(value)]
        form = classes.form_of(kind)
        if form and form.is_simple and _CUDA_INTERFACE not in (attributes := value.__dict__):
            number = self._class_number(form)
            if (node := self._attributes(kind, attributes, depth + 1)) is None:
                return [nodes.SIMPLE, attributes, {}, number]
            if node[0] == DICT:
                return [nodes.SIMPLE, node[1], node[2], number]
            return [nodes.INSTANCE, number, node]
        if form and not _any_is_array((value,), form):
            return self._instance(value, form, depth + 1)
        if _is_array(value):
            return self._array(value, depth + 1)
        raise Refusal(
            TypeError,
            f"is a {kind.__module__}.{kind.__qualname__}, which cannot be sent. Send plain data "
            "or a dataclass in its place, or see aiocoll.register_type",
        )

    def _atom(self, value: Any, kind: type) -> Node | None:
        if kind is str or kind is bytes:
            self.bytes += len(value)
        return None

    def _check_limits(self) -> None:
        if self.bytes > MAX_BYTES:
            raise too_large()
        if self._containers > MAX_CONTAINERS:
            raise too_many()
        if self._containers >= self._count_ahead_at or self.bytes > self._check_at:
            self._count_ahead_at, self._check_at = 2 * MAX_CONTAINERS, MAX_BYTES
            count_ahead(self._whole)

    def _list(self, items: list[Any], depth: int) -> Node | None:
        """Here and below, `depth` is that of the items."""
        length = len(items)
        self.bytes += length
        if length >= _MANY_ATOMS or (length >= _MANY_CONTAINERS and type(items[0]) not in ATOMS):
            return self._column(items, depth)
        for item in items:
            if type(item) is not int:
                return self._each(items, depth)
        return None

    def _each(self, items: list[Any], depth: int) -> Node | None:
        inner, index = None, -1
        for item in items:
            index += 1  # quicker than enumerate
            if (kind := type(item)) in NUMBERS:
                continue
            if kind is str:
                self.bytes += len(item)
            elif node := self._value(item, kind, depth):
                if inner is None:
                    inner, rest = {}, items.copy()
                inner[index], rest[index] = node, None
        return [LIST, rest, inner] if inner else None

    def _dict(self, items: dict[Any, Any], depth: int) -> Node | None:
        if len(items) >= _MANY_ATOMS:
            return self._pairs(items, depth)
        size = len(items)
        for key in items:
            if type(key) is str:
                size += len(key)
            elif type(key) is not int:
                return self._pairs(items, depth)
        inner = None
        for key, item in items.items():
            if (kind := type(item)) in NUMBERS:
                continue
            if kind is str:
                size += len(item)
            elif node := self._value(item, kind, depth):
                if inner is None:
                    inner, rest = {}, items.copy()
                inner[key], rest[key] = node, None
        self.bytes += size
        return [DICT, rest, inner] if inner else None

    def _pairs(self, items: dict[Any, Any], depth: int) -> Node | None:
        keys, values = list(items), list(items.values())
        key_node, value_node = self._list(keys, depth), self._list(values, depth)
        if key_node or value_node:
            return [nodes.PAIRS, _or_plain(key_node, keys), _or_plain(value_node, values)]
        return None

    def _instance(self, value: Any, form: Form, depth: int) -> Node:
        number = self._class_number(form)
        if (
            form.is_enum
            and (kind := type(own := value._value_)) in ATOMS
            and not self._atom(own, kind)
        ):
            return [nodes.MEMBER, number, own]
        node: Node = [nodes.INSTANCE, number]
        for piece in form.pieces:
            try:
                got: Any = piece.get(value)
            except TypeError as error:
                raise Refusal(TypeError, str(error)) from None
            if piece.is_attributes:
                inner = self._attributes(form.kind, got, depth)
            else:
                inner = self._dict(got, depth) if type(got) is dict else self._list(got, depth)
            node.append(_or_plain(inner, got))
        return node

    def _attributes(self, kind: type, attributes: dict[str, Any], depth: int) -> Node | None:
        return self._dict(attributes, depth)

    def _class_number(self, form: Form) -> int:
        return self._class_numbers.setdefault(form, len(self._class_numbers))

    def _array_number(self, x: Any) -> int:
        if self.arrays is None:
            self.arrays = Arrays(self._describe)
        try:
            return self.arrays.number_of(x)
        except LimitError:
            raise
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise Refusal(kind, str(error)) from error.__cause__

    def _array(self, x: Any, depth: int) -> Node:
        number, kind = self._array_number(x), type(x)
        if (state := extra_state(x)) is None:
            return [nodes.ARRAY, number]
        if classes.find(name := name_of(kind)) is not kind:
            raise not_found(kind)
        self.needs_torch |= not isinstance(x, np.ndarray)
        attributes = [_or_plain(self._attributes(kind, each, depth), each) for each in state[1:]]
        return [nodes.SUBCLASSED_ARRAY, number, name, state[0], *attributes]

    # ---- Many values at a time ----

    def _column(self, values: list[Any], depth: int, period: int = 0) -> Node | None:
        """If the values come from rows, and may repeat their types, `period` says how often."""
        if not (length := len(values)):
            return None
        kind: type = type(values[0])
        is_worth_pickling = kind in BUILT_IN and (kind not in ATOMS or length >= _MANY_TO_PICKLE)
        if is_worth_pickling and (node := self._pickled(values, depth)):
            return node
        if kind is not type(values[-1]) or not are_all(kind, values):
            return self._mixed(values, depth, period)
        if kind in ATOMS:
            self.bytes += 0 if kind in NUMBERS else sum(map(len, values))
            return None
        is_native = kind is dict or kind is np.ndarray or kind in SEQUENCE_TAGS
        form = None if is_native else classes.form_of(kind)  # type: ignore[arg-type]
        if depth > _DEEPEST_COLUMN or not (is_native or form):
            return self._each(values, depth)
        if form and form.is_simple and (node := self._records(values, form, depth + 1)):
            return node
        if form and _any_is_array(values, form):
            return self._each(values, depth)
        self._count_containers(length)
        if form:
            return self._instances(values, form, depth + 1)
        if kind is np.ndarray:
            return [nodes.ARRAYS, list(map(self._array_number, values))]
        if kind is dict:
            return self._dicts(values, depth + 1)
        node = self._lists(values, depth + 1)
        if kind is list:
            return node
        # MessagePack writes any of them as a list.
        return [nodes.SEQUENCES, SEQUENCE_TAGS[kind], _or_plain(node, values)]

    def _pickled(self, values: list[Any], depth: int) -> Node | None:
        data = self._writer.dump(values, MAX_DEPTH + 1 - depth)
        return [nodes.PICKLED, data] if data else None

    def _mixed(self, values: list[Any], depth: int, period: int) -> Node | None:
        if depth > _DEEPEST_COLUMN or not 1 < period <= len(values) // _MANY_CONTAINERS:
            return None if NUMBERS.issuperset(map(type, values)) else self._each(values, depth)
        columns = [values[start::period] for start in range(period)]
        found = [self._column(column, depth) for column in columns]
        return [nodes.INTERLEAVED, *map(_or_plain, found, columns)] if any(found) else None

    def _count_containers(self, count: int) -> None:
        self._containers += count
        self._count_ahead_at += count
        if self._containers > MAX_CONTAINERS:
            raise too_many()

    def _count_items(self, containers: list[Any]) -> int:
        """Before they are copied: one large container may be here many times."""
        self.bytes += (total := sum(map(len, containers)))
        if self.bytes > MAX_BYTES:
            raise too_large()
        return total

    def _lists(self, rows: list[Any], depth: int) -> Node | None:
        period, left_over = divmod(self._count_items(rows), len(rows))
        node = self._column(_joined(rows), depth, 0 if left_over else period)
        return node and [nodes.SPLIT, list(map(len, rows)), node]

    def _dicts(self, rows: list[dict[Any, Any]], depth: int) -> Node | None:
        total, first = self._count_items(rows), rows[0]
        # A dict refers to its keys as well as its values, unless each key is exactly a str.
        values = gc.get_referents(*rows)
        if 0 < total == len(values) == len(rows) * len(set().union(*rows)):
            self.bytes += sum(map(len, first)) * len(rows)
            inner = {}
            for key in first:
                if node := self._column([row[key] for row in rows], depth):
                    inner[key] = node
            if not inner:
                return None
            blanks = dict.fromkeys(inner)
            return [nodes.TABLE, [row | blanks for row in rows], inner]
        keys, values = _joined(rows), _joined(map(dict.values, rows))
        key_node, value_node = self._column(keys, depth), self._column(values, depth)
        if not (key_node or value_node):
            return None
        both = _or_plain(key_node, keys), _or_plain(value_node, values)
        return [nodes.DICTS, list(map(len, rows)), *both]

    def _records(self, values: list[Any], form: Form, depth: int) -> Node | None:
        """Return None unless these simple instances have the same attributes, two or more."""
        rows = [row for value in values if type(row := value.__dict__) is dict]
        if len(rows) < len(values):
            return None
        names, total = list(rows[0]), sum(map(len, rows))
        if total != (period := len(names)) * len(rows) or self.bytes + total > MAX_BYTES:
            return None
        if period < 2 or not are_all(str, names) or _CUDA_INTERFACE in names:
            return None
        try:
            items = _joined(map(operator.itemgetter(*names), rows))
        except KeyError:
            return None
        self.bytes += total
        self._count_containers(len(values))
        inner, enums = {}, {}
        for start in range(period):
            if (kind := type(items[start])) in BUILT_IN:
                continue
            column, own = items[start::period], classes.form_of(kind)  # type: ignore[arg-type]
            if own and own.is_enum and are_all(kind, column):
                self._count_containers(len(column))
                enums[start] = self._class_number(own)
                items[start::period] = [member._value_ for member in column]
            else:
                inner[start] = self._column(column, depth)
                items[start::period] = [None] * len(column)
        rest = self._pickled(items, depth) or self._mixed(items, depth, period) or [PLAIN, items]
        return [nodes.RECORDS, self._class_number(form), names, rest, inner, enums]

    def _instances(self, values: list[Any], form: Form, depth: int) -> Node:
        number = self._class_number(form)
        if form.is_enum:
            own = [value._value_ for value in values]
            return [nodes.MEMBERS, number, _or_plain(self._column(own, depth), own)]
        if form.is_simple:
            dicts = [value.__dict__ for value in values]
            return [nodes.INSTANCES, number, _or_plain(self._dicts(dicts, depth), dicts)]
        # With no pieces, no column would say how many there are. And copies of one large container
        # could take any memory before they were counted.
        if not form.pieces or len(set(map(id, values))) < len(values):
            made = []
            for each in values:
                made.append(self._instance(each, form, depth))
                self._check_limits()
            return [LIST, [None] * len(made), dict(enumerate(made))]
        node: Node = [nodes.INSTANCES, number]
        for piece in form.pieces:
            try:
                got: list[Any] = list(map(piece.get, values))
            except TypeError as error:
                raise Refusal(TypeError, str(error)) from None
            inner = self._dicts(got, depth) if type(got[0]) is dict else self._lists(got, depth)
            node.append(_or_plain(inner, got))
        return node
