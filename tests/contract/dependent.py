"""Runs of operations that read and write a few arrays, with no waiting between (promise 2)."""

from typing import NamedTuple

import numpy as np

from tests.contract import reference
from tests.contract.checks import MIB, assert_same, during
from tests.contract.layouts import Arena, Placed

REGISTERS = 3


class Step(NamedTuple):
    """The operation reads register `source`, and writes the one `distance` further on."""

    kind: str
    source: int
    distance: int
    root: int
    grouped: bool


def _arguments(step, registers, rank):
    """Return `x` and `out`. A part is the rank's own, so that with no distance it is in place."""
    distance = step.distance or int(step.kind == "all_to_all")
    x, out = registers[step.source], registers[(step.source + distance) % REGISTERS]
    if step.kind in ("all_gather", "gather"):
        return x[rank : rank + 1], out
    if step.kind in ("scatter", "reduce_scatter"):
        return x, out[rank : rank + 1]
    return x, x if step.kind == "broadcast" else out


def _simulate(steps, everyones):
    for step in steps:
        arguments = [_arguments(step, registers, rank) for rank, registers in enumerate(everyones)]
        inputs = [x.copy() for x, _ in arguments]
        for rank, (_, out) in enumerate(arguments):
            result = reference.result_of(step.kind, inputs, rank, root=step.root % len(inputs))
            if result is not None:
                out[...] = result


def _issue(scope, step, registers, rank, size):
    x, out = _arguments(step, registers, rank)
    options = {} if step.kind == "broadcast" else {"out": out}
    if step.kind in ("reduce", "broadcast", "gather", "scatter"):
        options["root"] = step.root % size
    if step.kind == "all_reduce" and out is x:
        options = {}
    if step.kind == "scatter" and rank != options["root"]:
        x = None
    if not step.grouped:
        return getattr(scope, step.kind)(x, **options)
    with scope.group() as group:
        getattr(group, step.kind)(x, **options)
        group.barrier()
    return group


async def check_run(comm, steps, length, layouts, late):
    """Rank `late` issues nothing until the others have issued everything."""
    shape, rank = (comm.size, length), comm.rank
    everyones = [
        [reference.sample("int64", shape, 10 * peer + index) for index in range(REGISTERS)]
        for peer in range(comm.size)
    ]
    arena = Arena(await comm.empty(8 * MIB, np.uint8)) if "shared" in layouts else None
    placed = [
        Placed(values, layouts[(rank + index) % len(layouts)], arena).set(values)
        for index, values in enumerate(everyones[rank])
    ]
    _simulate(steps, everyones)
    registers = [each.array for each in placed]
    with comm.channel("issued") as issued:
        if late is not None and rank == late % comm.size:
            await issued.barrier()
        works = [_issue(comm, step, registers, rank, comm.size) for step in steps]
        if late is not None and rank != late % comm.size:
            await issued.barrier()
    for work in reversed(works):
        await work
    for index, expected in enumerate(everyones[rank]):
        with during(f"register {index}"):
            assert_same(registers[index], expected)
            placed[index].assert_holds(expected)


async def check_runs(comm, runs):
    for run in runs:
        with during(run):
            await check_run(comm, *run)
