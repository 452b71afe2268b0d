"""The ratios that aiocoll aims for, computed from a run."""

import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks.compare.plan import (
    COLLECTIVES,
    CONTENDERS,
    KIB,
    MIB,
    SIZES,
    Cell,
    Result,
    size_name,
)

_PEERS = [name for name, each in CONTENDERS.items() if not (each.ours or each.on_gpu)]
_RIVALS = {
    "any peer": _PEERS,
    "awaited peers": [name for name in _PEERS if CONTENDERS[name].awaited],
    "blocking MPI": ["mpich-blocking", "openmpi-blocking"],
    "plain NCCL": ["nccl"],
}
_SMALL = [size for size in SIZES if size < 64 * KIB]
_LARGE = [size for size in SIZES if size >= 64 * KIB]
_SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "worst": min,
    "geomean": statistics.geometric_mean,
}


class Target(NamedTuple):
    """The time of the best of `rivals` over that of `contender` must reach `goal`."""

    contender: str
    rivals: str
    sizes: list[int]
    summary: str
    goal: float


class Verdict(NamedTuple):
    ranks: int
    op: str
    dtype: str
    claim: str
    goal: float
    speedup: float | None
    outcome: str  # "met", "missed", "not measured" or "rehearsed on stand-ins"
    lacking: list[str]  # sizes and contenders that the claim covers, but the run does not


def _targets(ranks: int, op: str) -> Iterator[Target]:
    small, large = ([0], []) if op == "barrier" else (_SMALL, _LARGE)
    if ranks == 2 and op == "all_reduce":
        for size in small:
            yield Target("aiocoll", "awaited peers", [size], "worst", 2)
            yield Target("aiocoll", "blocking MPI", [size], "worst", 1 / 2)
        for contender, goal in ("aiocoll", 1.5), ("aiocoll-empty", 4):
            yield Target(contender, "any peer", large, "geomean", goal)
            yield Target(contender, "any peer", large, "worst", 1 / 1.1)
    elif ranks == 2:
        yield Target("aiocoll", "awaited peers", small + large, "worst", 1)
        yield Target("aiocoll", "blocking MPI", large, "geomean", 1)
    elif ranks in (4, 8):
        yield Target("aiocoll", "awaited peers", small, "worst", 1)
        yield Target("aiocoll", "any peer", large, "geomean", 1)
    if op in COLLECTIVES:
        sizes = [size for size in SIZES if size >= 16 * MIB]
        yield Target("aiocoll-nccl", "plain NCCL", sizes, "worst", 0.97)


def _judge(
    table: dict[tuple[Cell, str], Result], ranks: int, op: str, dtype: str, target: Target
) -> Verdict | None:
    cells = [Cell(ranks, op, dtype, size) for size in target.sizes]
    if not any((cell, target.contender) in table for cell in cells):
        return None
    speedups, lacking = [], []
    for cell in cells:
        ours, times = table.get((cell, target.contender)), []
        if not (ours and ours.median_us):
            lacking.append(size_name(cell.size))
            continue
        for name in _RIVALS[target.rivals]:
            if (theirs := table.get((cell, name))) and theirs.median_us:
                times.append(theirs.median_us)
            elif not (theirs and theirs.status == "unsupported"):
                lacking.append(name)
        if times:
            speedups.append(min(times) / ours.median_us)

    claim = f"{target.contender} against {target.rivals}"
    if len(cells) > 1:
        claim += f", {target.summary} of {size_name(cells[0].size)} to {size_name(cells[-1].size)}"
    elif op != "barrier":
        claim += f", {size_name(cells[0].size)}"
    speedup, outcome = None, "not measured"
    if speedups:
        speedup = _SUMMARIES[target.summary](speedups)
        outcome = "met" if speedup >= target.goal else "missed"
    return Verdict(
        ranks, op, dtype, claim, target.goal, speedup, outcome, [*dict.fromkeys(lacking)]
    )


def judge(results: list[Result], stand_ins: bool = False) -> list[Verdict]:
    """Return a verdict on every target of which the run covers some part."""
    table = {(result.cell, result.contender): result for result in results}
    verdicts = []
    for ranks, op, dtype in sorted({result.cell[:3] for result in results}):
        for target in _targets(ranks, op):
            if verdict := _judge(table, ranks, op, dtype, target):
                if stand_ins and verdict.speedup and CONTENDERS[target.contender].on_gpu:
                    verdict = verdict._replace(outcome="rehearsed on stand-ins")
                verdicts.append(verdict)
    return verdicts
