"""The inputs of a checked call, and the result that it must give."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from benchmarks.compare.plan import Cell

Array = NDArray[Any]

DTYPES = {"float32": np.dtype(np.float32), "bfloat16": np.dtype(ml_dtypes.bfloat16)}
# Inputs repeat, so that 64 MiB is quick to fill and check. A prime shows up a misplaced chunk.
_PERIOD = 8191


def bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def counts(cell: Cell) -> tuple[int, int]:
    """Return the number of elements in `x` and in `out`."""
    count = max(1, cell.size // DTYPES[cell.dtype].itemsize)
    part = max(1, count // cell.ranks)
    whole = part * cell.ranks
    divided = {
        "all_gather": (part, whole),
        "reduce_scatter": (whole, part),
        "all_to_all": (whole, whole),
    }
    return divided.get(cell.op, (count, 0))


def _period(cell: Cell, ranks: list[int], start: int = 0) -> Array:
    """Return one period of the sum of these ranks' inputs. Sums are exact even in bfloat16."""
    most = max(1, 256 // cell.ranks)
    total = sum(np.random.default_rng(rank).integers(1, most + 1, _PERIOD) for rank in ranks)
    return bits(np.roll(total, -start).astype(np.float32).astype(DTYPES[cell.dtype]))


def _in_periods(array: Array) -> tuple[Array, Array]:
    whole = len(array) - len(array) % _PERIOD
    return bits(array)[:whole].reshape(-1, _PERIOD), bits(array)[whole:]


def fill(cell: Cell, rank: int, x: Array) -> None:
    (rows, rest), period = _in_periods(x), _period(cell, [rank])
    rows[:], rest[:] = period, period[: len(rest)]


def count_wrong(cell: Cell, rank: int, result: Array) -> int:
    """Check what the first call left: in `out` if the operation has one, or else in `x`."""
    everyone = list(range(cell.ranks))
    match cell.op:
        case "all_reduce":
            parts = [_period(cell, everyone)]
        case "reduce_scatter":
            parts = [_period(cell, everyone, rank * len(result))]
        case "all_gather":
            parts = [_period(cell, [source]) for source in everyone]
        case "all_to_all":
            start = rank * len(result) // cell.ranks
            parts = [_period(cell, [source], start) for source in everyone]
        case "broadcast":
            parts = [_period(cell, [0])]
        case _:
            parts = [_period(cell, [0 if (cell.op, rank) == ("ping_pong", 1) else rank])]
    wrong = 0
    for part, period in zip(np.split(result, len(parts)), parts, strict=True):
        rows, rest = _in_periods(part)
        wrong += np.count_nonzero(rows != period) + np.count_nonzero(rest != period[: len(rest)])
    return int(wrong)
