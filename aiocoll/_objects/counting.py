"""Refuses an object that is sure to pass a limit, in far less time than encoding it would take."""

import contextlib
import itertools
from collections.abc import Collection
from typing import Any

from aiocoll._errors import LimitError
from aiocoll._objects import classes
from aiocoll._objects.builtin_types import Piece
from aiocoll._objects.nodes import ATOMS, MAX_BYTES, MAX_CONTAINERS, MAX_DEPTH, SEQUENCE_TAGS


def too_large() -> LimitError:
    return LimitError(f"passes the limit of {MAX_BYTES} bytes in one object, arrays not counted")


def too_many() -> LimitError:
    return LimitError(
        f"passes the limit of {MAX_CONTAINERS} containers in one object, or contains itself"
    )


def count_ahead(whole: object) -> None:
    """It counts no more than encoding does."""
    level, containers, items = [whole], 0, 0
    for _ in range(MAX_DEPTH):
        containers += len(level)
        if containers > MAX_CONTAINERS:
            raise too_many()
        contents = _contents_of(level)
        items += sum(map(len, contents))
        if items > MAX_BYTES:
            raise too_large()
        every = itertools.chain.from_iterable(contents)
        nested = (each for each in every if type(each) not in ATOMS)
        level = list(itertools.islice(nested, MAX_CONTAINERS + 1 - containers))


def _contents_of(values: list[Any]) -> list[Collection[Any]]:
    by_kind: dict[type, list[Any]] = {kind: [] for kind in set(map(type, values))}
    for value in values:
        by_kind[type(value)].append(value)
    contents: list[Collection[Any]] = []
    for kind, alike in by_kind.items():
        if kind in SEQUENCE_TAGS:
            contents += alike
        elif kind is dict:
            contents += alike
            contents += map(dict.values, alike)
        elif form := classes.form_of(kind):
            # Encoding will say what is wrong with it, and where.
            with contextlib.suppress(TypeError):
                for piece in form.pieces:
                    contents += _pieces_of(alike, piece)
    return contents


def _pieces_of(alike: list[Any], piece: Piece) -> list[Collection[Any]]:
    """One for each distinct value: getting a piece may copy it, and an object may repeat one."""
    found = {}
    for key, value in dict(zip(map(id, alike), alike, strict=True)).items():
        if isinstance(got := piece.get(value), dict):
            found[key] = got.values() if piece.is_attributes else [*got, *got.values()]
        else:
            found[key] = got
    return list(map(found.__getitem__, map(id, alike)))
