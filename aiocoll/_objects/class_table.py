"""The classes that an object names. Its nodes refer to them by their place in the table.

Most objects have the same classes as an earlier one, so a table is used again while it is current.
"""

import itertools
import sys
from collections.abc import Iterable
from types import ModuleType

import msgspec

from aiocoll._objects import classes
from aiocoll._objects.classes import Form

_MOST_TABLES, _LONGEST_KEY = 256, 2**14
_decode = msgspec.msgpack.Decoder(list[tuple[str, str]]).decode


class ClassTable:
    __slots__ = ("_places", "_registrations", "encoded", "forms", "needs_torch")

    def __init__(self, entries: list[tuple[str, str]], forms: Iterable[Form]) -> None:
        """An entry is a name and a signature."""
        self._registrations = classes.registrations  # before `forms` looks anything up
        self.forms = tuple(forms)
        self.encoded = msgspec.Raw(msgspec.msgpack.encode(entries))
        self.needs_torch = any(name.startswith(("torch:", "torch.")) for name, _ in entries)
        self._places = [
            (name, *name.partition(":")[::2], form.kind)
            for (name, _), form in zip(entries, self.forms, strict=True)
        ]

    def is_current(self) -> bool:
        """A class may since have been registered, or defined anew."""
        for name, module_name, attribute, kind in self._places:
            module = sys.modules.get(module_name)
            is_at_top = type(module) is ModuleType and module.__dict__.get(attribute) is kind
            if not is_at_top and classes.find(name) is not kind:
                return False
        return self._registrations == classes.registrations


_tables: dict[tuple[Form, ...] | bytes, ClassTable] = {}


def _keep(key: tuple[Form, ...] | bytes, table: ClassTable) -> ClassTable:
    if len(_tables) >= _MOST_TABLES:
        _tables.clear()
    if len(key) <= _LONGEST_KEY:
        _tables[key] = table
    return table


def to_send(forms: tuple[Form, ...]) -> ClassTable | None:
    """Return None if a class cannot be found by its name."""
    if (table := _tables.get(forms)) and table.is_current():
        return table
    if any(classes.find(form.name) is not form.kind for form in forms):
        return None
    return _keep(forms, ClassTable([(form.name, form.signature) for form in forms], forms))


def received(encoded: bytes) -> ClassTable:
    if (table := _tables.get(encoded)) and table.is_current():
        return table
    entries = _decode(encoded)
    return _keep(encoded, ClassTable(entries, itertools.starmap(classes.form_named, entries)))
