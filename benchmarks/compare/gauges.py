"""Small helpers that the other benchmarks share with the comparison."""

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


def watch_stolen_time() -> Callable[[], float]:
    """Return a function for the share of busy time that a hypervisor has taken away since now."""

    def read() -> tuple[int, int]:
        ticks = [int(each) for each in Path("/proc/stat").read_text().split()[1:9]]
        return ticks[7], sum(ticks) - ticks[3] - ticks[4]

    def share() -> float:
        stolen, busy = read()
        return (stolen - stolen_before) / max(1, busy - busy_before)

    stolen_before, busy_before = read()
    return share


def against(value: float, limit: float, unit: str) -> str:
    return f"{'met' if value <= limit else 'MISSED'}: the limit is {limit:g} {unit}"
