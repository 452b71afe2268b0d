"""For an object that `Encoder` has failed on: it takes each value alone, and knows its path."""

import reprlib
from collections.abc import Callable
from typing import Any

from aiocoll._objects import classes, nodes
from aiocoll._objects.classes import Form
from aiocoll._objects.encoder import Encoder, Refusal, not_found
from aiocoll._objects.nodes import LIST, Node

_SMALL_INTS = range(-(2**63), 2**64)


class CarefulEncoder(Encoder):
    def _atom(self, value: Any, kind: type) -> Node | None:
        if kind is int and value not in _SMALL_INTS:
            length = value.bit_length() // 8 + 1
            self.bytes += length
            self._check_limits()
            return [nodes.BIG_INT, value.to_bytes(length, signed=True)]
        super()._atom(value, kind)
        if kind is str and not value.isascii():
            self._check_limits()
            try:
                value.encode()
            except UnicodeEncodeError:
                return [nodes.SURROGATES, value.encode(errors="surrogatepass")]
        return None

    def _list(self, items: list[Any], depth: int) -> Node | None:
        return self._stepwise(items, depth, "[{}]".format)

    def _dict(self, items: dict[Any, Any], depth: int) -> Node | None:
        keys = list(items)
        return self._keyed(items, depth, lambda index: f"[{_literal(keys[index])}]")

    def _attributes(self, kind: type, attributes: dict[str, Any], depth: int) -> Node:
        kept = attributes.copy()
        for name, value in attributes.items():
            if type(name) is str and classes.is_derived(kind, name):
                try:
                    Encoder(value, self._describe, self._writer).encode(depth)
                except Refusal:
                    del kept[name]
        names = list(kept)
        return self._keyed(kept, depth, lambda index: f".{names[index]}")

    def _class_number(self, form: Form) -> int:
        if form not in self._class_numbers and classes.find(form.name) is not form.kind:
            raise not_found(form.kind)
        return super()._class_number(form)

    def _keyed(self, items: dict[Any, Any], depth: int, step: Callable[[int], str]) -> Node:
        keys = self._stepwise(list(items), depth, ".keys()[{}]".format)
        return [nodes.PAIRS, keys, self._stepwise(list(items.values()), depth, step)]

    def _stepwise(self, items: list[Any], depth: int, step: Callable[[int], str]) -> Node:
        self.bytes += len(items)
        rest, inner = items.copy(), {}
        for index, item in enumerate(items):
            try:
                if node := self._value(item, type(item), depth):
                    inner[index], rest[index] = node, None
            except Refusal as refusal:
                refusal.steps.append(step(index))
                raise
        return [LIST, rest, inner]


def _literal(key: object) -> str:
    return f'"{key}"' if type(key) is str and key.isprintable() else reprlib.repr(key)
