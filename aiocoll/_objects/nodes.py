"""What the encoder and the decoder agree on: the limits, and the nodes of an encoded object.

*Plain* data is what MessagePack gives back unchanged: atoms, and lists and dicts of plain data.
Anything else is a *node*, a list that starts with one of the tags below. A *column* is a node that
gives a list, and holds values of one type in a form that needs no Python step for each.
"""

import operator
from typing import Any

from aiocoll._errors import MismatchError

MAX_BYTES = 2**28
MAX_DEPTH = 100
MAX_CONTAINERS = 2**20
MAX_ARRAYS = 2**16

Node = list[Any]

PLAIN = 0  # data
# These have a list, or for DICT a dict, and then the nodes that go into it, by index or key.
LIST, TUPLE, SET, FROZENSET, DICT = range(1, 6)
SIMPLE = 6  # as DICT, for a `__dict__`, and then a class's number
MEMBER = 7  # an enum's number, its member's value, which is an atom
CAST = 8  # a sequence's tag, a column
PAIRS = 9  # a column of keys, a column of values
INSTANCE = 10  # a class's number, then a node for each piece of its `Form`
ARRAY = 11  # an array's number
SUBCLASSED_ARRAY = 12  # an array's number, a class's name, requires_grad, __dict__, slots
BIG_INT = 13  # bytes
SURROGATES = 14  # the bytes of a str that is not valid Unicode
PICKLED = 15  # the pickle of data that has built-in types alone

# Columns
SEQUENCES = 16  # a sequence's tag, a column of lists
SPLIT = 17  # lengths, a column of all the lists' items
INTERLEAVED = 18  # columns that take turns
TABLE = 19  # plain dicts, and by key the columns that go into them
DICTS = 20  # lengths, a column of all the keys, a column of all the values
INSTANCES = 21  # a class's number, then a column for each piece
MEMBERS = 22  # an enum's number, a column of its members' values
# Simple instances with the same attributes: a class's number, the names, a column of one instance's
# values after another's, and by a name's index the column that goes there or the enum's number.
RECORDS = 23
ARRAYS = 24  # the numbers of NumPy arrays

NUMBERS = frozenset({type(None), bool, int, float})
ATOMS = NUMBERS | {str, bytes}
SEQUENCE_TAGS: dict[type, int] = {list: LIST, tuple: TUPLE, set: SET, frozenset: FROZENSET}
BUILT_IN = ATOMS | {bytearray, dict, *SEQUENCE_TAGS}


class Raised(Exception):
    """Holds what a class's own code raised, which must not be taken for damage or a refusal."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def damaged(why: object) -> MismatchError:
    return MismatchError(f"the object's bytes are damaged, or not from this version: {why}")


def are_all(kind: type, values: list[Any]) -> bool:
    return operator.countOf(map(type, values), kind) == len(values)


def expect(value: Any, *kinds: type) -> Any:
    """Exact types, so that rebuilding calls no method of an object that a peer has chosen."""
    if type(value) not in kinds:
        raise damaged(f"a {type(value).__name__} stands for a {kinds[0].__name__}")
    return value
