"""Whether a long-lived server stays flat, and what idle channels cost.

    python -m benchmarks.serving [--only requests|channels]

It runs on shared memory, unless AIOCOLL_BACKEND names another backend.
"""

import argparse
import asyncio
import contextlib
import gc
import os
import statistics
import sys
import time
from typing import NamedTuple

import numpy as np

import aiocoll
from aiocoll import Channel, Communicator
from aiocoll.serving import Service
from benchmarks.compare.gauges import against, positive, resident_bytes
from benchmarks.compare.plan import MIB

SAMPLES = 10
FEW_CHANNELS = 10
BATCHES = 10


class Sample(NamedTuple):
    resident: int
    blocks: int  # of Python's allocator, which show a small leak sooner than pages do
    descriptors: int
    threads: int


def _sample() -> Sample:
    gc.collect()
    descriptors, threads = (len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task"))
    return Sample(resident_bytes(), sys.getallocatedblocks(), descriptors, threads)


async def _serve(comm: Communicator, stage: int, clients: int) -> tuple[list[Sample], float]:
    """Serve `stage` requests between samples, and one stage more to warm up."""
    samples, seconds = [], []

    async def handler(channel: Channel, number: int | None) -> int | None:
        if number is None:
            await channel.barrier()
            return samples.append(_sample())
        return int((await channel.all_reduce(np.array([number + channel.rank])))[0])

    async def client(numbers: range) -> None:
        for number in numbers:
            expected = sum(number + rank for rank in range(comm.size))
            if (answer := await service.call(number)) != expected:
                raise RuntimeError(f"request {number} gave {answer}, not {expected}")

    async with Service(comm, handler, max_in_flight=clients) as service:
        for _ in range(1 + SAMPLES if comm.rank == 0 else 0):
            start = time.perf_counter()
            await asyncio.gather(*(client(range(n, stage, clients)) for n in range(clients)))
            seconds.append(time.perf_counter() - start)
            await service.call(None)
    return samples, sum(seconds[1:])


def requests(arguments: argparse.Namespace) -> None:
    stage = -(-arguments.requests // SAMPLES)
    ranks = aiocoll.spawn(_serve, arguments.ranks, stage, arguments.clients)
    total, seconds = stage * SAMPLES, ranks[0][1]
    print(
        f"\n{total:,} requests of one all-reduce, from {arguments.clients} clients, after {stage:,}"
        f" to warm up: {total / seconds:,.0f} a second"
    )
    for rank, (samples, _) in enumerate(ranks):
        print(f"\n  Rank {rank}: requests  Resident MiB  Python blocks  Descriptors  Threads")
        for index, (resident, blocks, descriptors, threads) in enumerate(samples):
            memory = f"{resident / MIB:>14.2f}{blocks:>15,}"
            print(f"{index * stage:>18,}{memory}{descriptors:>13}{threads:>9}")
        growth = Sample(*np.subtract(samples[-1], samples[0]).tolist())
        # An allocator wavers by some pages, but the smallest leak is 16 bytes a request.
        flat = growth.resident < MIB and max(growth.descriptors, growth.threads) <= 0
        print(
            f"{'growth':>18}{growth.resident / MIB:>+14.2f}{growth.blocks:>+15,}"
            f"{growth.descriptors:>+13}{growth.threads:>+9}  {'flat' if flat else 'NOT FLAT'}"
        )


async def _among_idle_channels(comm: Communicator, idle: int, calls: int) -> list[list[float]]:
    """Return each batch's seconds for a call: on an open channel, and on one opened for it."""
    x = np.zeros(2, np.float32)

    async def on_a_new_channel() -> None:
        with comm.channel("new") as new:
            await new.all_reduce(x)

    with contextlib.ExitStack() as stack:
        for key in range(idle):
            # The matcher hears of a channel only when it is used.
            await stack.enter_context(comm.channel(key)).all_reduce(x)
        busy = stack.enter_context(comm.channel("busy"))
        times: list[list[float]] = []
        for call in lambda: busy.all_reduce(x), on_a_new_channel:
            times.append([])
            for _ in range(1 + BATCHES):
                await comm.barrier()
                start = time.perf_counter()
                for _ in range(calls):
                    await call()
                times[-1].append((time.perf_counter() - start) / calls)
    return [batches[1:] for batches in times]


def channels(arguments: argparse.Namespace) -> None:
    counts = FEW_CHANNELS, arguments.channels
    medians: list[list[np.ndarray]] = [[], []]
    # New processes each time, since tables that have grown may stay grown. They take turns, so
    # that a change in the machine's load hits both counts alike.
    for _ in range(arguments.rounds):
        for found, idle in zip(medians, counts, strict=True):
            ranks = aiocoll.spawn(_among_idle_channels, arguments.ranks, idle, arguments.calls)
            found.append(np.median(np.max(ranks, axis=0), axis=1))
    print(
        f"\n{'Median µs for an 8 B all-reduce':<36}{counts[0]:>7,} idle{counts[1]:>9,} idle  Ratio"
    )
    for index, what in enumerate(["on an open channel", "with opening and closing its own"]):
        few, many = (1e6 * statistics.median(run[index] for run in runs) for runs in medians)
        verdict = against(many / few, 1.5, "times")
        print(f"  {what:<34}{few:>12.2f}{many:>14.2f}{many / few:>7.2f}  {verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["requests", "channels"])
    for flag, default, meaning in [
        ("--ranks", 2, "processes"),
        ("--requests", 100_000, "to serve"),
        ("--clients", 32, "requests in flight"),
        ("--channels", 10_000, f"idle channels, to compare with {FEW_CHANNELS}"),
        ("--calls", 500, "in each timed batch among them"),
        ("--rounds", 3, "runs with each number of channels"),
    ]:
        parser.add_argument(flag, type=positive(int), default=default, help=f"{meaning}: {default}")
    arguments = parser.parse_args()
    backend = os.environ.setdefault("AIOCOLL_BACKEND", "shm")
    os.environ["OMP_NUM_THREADS"] = "1"
    print(f"{arguments.ranks} ranks on {backend}, of the aiocoll in {aiocoll.__path__[0]}")
    for part in requests, channels:
        if arguments.only in (None, part.__name__):
            part(arguments)


if __name__ == "__main__":
    main()
