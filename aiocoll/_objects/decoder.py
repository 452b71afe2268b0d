"""Nodes to an object. A peer wrote them, so nothing about them is taken on trust.

Each node is read once, and what is built is never read as a node.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from aiocoll._errors import MismatchError
from aiocoll._objects import classes, nodes, pickling
from aiocoll._objects.arrays import with_extra_state
from aiocoll._objects.classes import Form
from aiocoll._objects.nodes import (
    DICT,
    LIST,
    PLAIN,
    SEQUENCE_TAGS,
    SIMPLE,
    Node,
    are_all,
    damaged,
    expect,
)

_SEQUENCES = {tag: kind for kind, tag in SEQUENCE_TAGS.items()}
_new: Callable[[type], Any] = object.__new__
_set: Callable[[Any, str, Any], Any] = object.__setattr__


class Decoder:
    __slots__ = ("_arrays", "_forms", "_subclassed")

    def __init__(self, forms: tuple[Form, ...], arrays: list[Any]) -> None:
        self._forms, self._arrays = forms, arrays
        self._subclassed: dict[int, Any] = {}

    def build(self, node: Node) -> Any:
        tag = node[0]
        if tag > SIMPLE:
            return _BUILDERS[tag](self, *node[1:])
        items = node[1]
        if tag == PLAIN:
            return items
        if inner := node[2]:
            for key, each in inner.items():
                items[key] = self.build(each)
        if tag != SIMPLE:
            return items if tag in (LIST, DICT) else _SEQUENCES[tag](items)
        if not (form := self._forms[node[3]]).is_simple:
            return _from_dict(form, items)
        value = _new(form.kind)
        _set(value, "__dict__", items)
        return value

    def _column(self, node: Node) -> list[Any]:
        column: list[Any] = expect(self.build(node), list)
        return column

    def _all(self, kind: type, node: Node) -> list[Any]:
        column = self._column(node)
        if not are_all(kind, column):
            raise damaged(f"a row is not a {kind.__name__}")
        return column

    def _cast(self, tag: int, node: Node) -> Any:
        return _SEQUENCES[tag](self._column(node))

    def _pairs(self, keys: Node, values: Node) -> dict[Any, Any]:
        both = expect(self.build(keys), list), expect(self.build(values), list)
        return dict(zip(*both, strict=True))

    def _enum(self, number: int) -> type:
        if not (form := self._forms[number]).is_enum:
            raise _other_layout(form)
        return form.kind

    def _member(self, number: int, value: object) -> Any:
        return classes.member_of(self._enum(number), value)

    def _instance(self, number: int, *pieces: Node) -> Any:
        form = self._forms[number]
        if len(pieces) != len(form.pieces):
            raise _other_layout(form)
        return form.make(form.kind, *map(self.build, pieces))

    def _array(self, number: int) -> Any:
        return self._arrays[number]

    def _subclassed_array(self, number: int, name: str, requires_grad: bool, *state: Node) -> Any:
        if number not in self._subclassed:
            attributes, slots = [self.build(each) for each in state]
            self._subclassed[number] = with_extra_state(
                self._arrays[number], name, requires_grad, attributes, slots
            )
        return self._subclassed[number]

    def _big_int(self, data: bytes) -> int:
        return int.from_bytes(data, signed=True)

    def _surrogates(self, data: bytes) -> str:
        return data.decode(errors="surrogatepass")

    def _pickled(self, data: bytes) -> Any:
        return pickling.load(data)

    def _sequences(self, tag: int, node: Node) -> list[Any]:
        return list(map(_SEQUENCES[tag], self._all(list, node)))

    def _split(self, lengths: list[int], node: Node) -> list[list[Any]]:
        items = self._column(node)
        # Or the rows could overlap, and be far larger than the message.
        if min(lengths) < 0 or sum(lengths) != len(items):
            raise damaged("the rows do not add up")
        ends = itertools.accumulate(lengths, initial=0)
        return [items[start:end] for start, end in itertools.pairwise(ends)]

    def _rows(self, columns: tuple[Node, ...]) -> Iterator[tuple[Any, ...]]:
        return zip(*[self._column(column) for column in columns], strict=True)

    def _interleaved(self, *columns: Node) -> list[Any]:
        return list(itertools.chain.from_iterable(self._rows(columns)))

    def _table(self, rows: list[dict[str, Any]], inner: dict[str, Node]) -> list[dict[str, Any]]:
        for key, node in inner.items():
            for row, value in zip(rows, self._column(node), strict=True):
                row[key] = value
        return rows

    def _dicts(self, lengths: list[int], keys: Node, values: Node) -> list[dict[Any, Any]]:
        return list(map(dict, map(zip, self._split(lengths, keys), self._split(lengths, values))))

    def _instances(self, number: int, *pieces: Node) -> list[Any]:
        form = self._forms[number]
        if len(pieces) != len(form.pieces):
            raise _other_layout(form)
        if not form.is_simple:
            return [form.make(form.kind, *row) for row in self._rows(pieces)]
        dicts = self._all(dict, pieces[0])
        values = list(map(_new, itertools.repeat(form.kind, len(dicts))))
        list(map(_set, values, itertools.repeat("__dict__"), dicts))
        return values

    def _records(
        self,
        number: int,
        names: list[str],
        rest: Node,
        inner: dict[int, Node],
        enums: dict[int, int],
    ) -> list[Any]:
        form, items, period = self._forms[number], self._column(rest), len(names)
        for start, node in inner.items():
            items[start::period] = self._column(node)
        for start, each in enums.items():
            items[start::period] = classes.members_of(self._enum(each), items[start::period])
        count, left_over = divmod(len(items), period)
        if left_over:
            raise damaged("the rows do not add up")
        if not form.is_simple:
            rows = [items[at : at + period] for at in range(0, len(items), period)]
            return [_from_dict(form, dict(zip(names, row, strict=True))) for row in rows]
        values, left = list(map(_new, itertools.repeat(form.kind, count))), iter(items)
        for value in values:
            attributes = value.__dict__
            for name in names:
                attributes[name] = next(left)
        return values

    def _many_arrays(self, numbers: list[int]) -> list[Any]:
        return [self._arrays[number] for number in numbers]

    def _members(self, number: int, node: Node) -> list[Any]:
        return classes.members_of(self._enum(number), self._column(node))


def _from_dict(form: Form, attributes: Any) -> Any:
    """For a class that is simple on the sender, but not here."""
    if len(form.pieces) != 1:
        raise _other_layout(form)
    return form.make(form.kind, attributes)


def _other_layout(form: Form) -> MismatchError:
    return MismatchError(f"{form.kind.__qualname__} has other bases or slots on the sender")


_BUILDERS: dict[int, Callable[..., Any]] = {
    nodes.MEMBER: Decoder._member,
    nodes.CAST: Decoder._cast,
    nodes.PAIRS: Decoder._pairs,
    nodes.INSTANCE: Decoder._instance,
    nodes.ARRAY: Decoder._array,
    nodes.SUBCLASSED_ARRAY: Decoder._subclassed_array,
    nodes.BIG_INT: Decoder._big_int,
    nodes.SURROGATES: Decoder._surrogates,
    nodes.PICKLED: Decoder._pickled,
    nodes.SEQUENCES: Decoder._sequences,
    nodes.SPLIT: Decoder._split,
    nodes.INTERLEAVED: Decoder._interleaved,
    nodes.TABLE: Decoder._table,
    nodes.DICTS: Decoder._dicts,
    nodes.INSTANCES: Decoder._instances,
    nodes.MEMBERS: Decoder._members,
    nodes.RECORDS: Decoder._records,
    nodes.ARRAYS: Decoder._many_arrays,
}
