"""Small helpers that `benchmarks.loop` and `benchmarks.serving` share with the comparison."""

import argparse
import contextlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

N = TypeVar("N", int, float)


def positive(kind: type[N]) -> Callable[[str], N]:
    """Return a `type` for argparse."""

    def parse(text: str) -> N:
        with contextlib.suppress(ValueError):
            if 0 < (value := kind(text)) < math.inf:
                return value
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive {kind.__name__}")

    return parse


def resident_bytes(peak: bool = False) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    fields = dict(line.split(":", 1) for line in lines)
    return 1024 * int(fields["VmHWM" if peak else "VmRSS"].split()[0])


def against(value: float, limit: float, unit: str) -> str:
    return f"{'met' if value <= limit else 'MISSED'}: the limit is {limit:g} {unit}"
