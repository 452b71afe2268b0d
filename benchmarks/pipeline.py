"""Each piece of aiocoll.pipeline beside its plain version, in one run.

AIOCOLL_BACKEND=shm aiocoll run -n 2 benchmarks/pipeline.py [fusion staging balancing memory tuning]

Compute is a timed wait here, as it is for a GPU's host: real arithmetic would compete with the
transfers for the cores. Arrays are on the host. Times are the slowest rank's, and medians.
"""

import argparse
import asyncio
import os
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable

import numpy as np

import aiocoll
from aiocoll import Communicator
from aiocoll.pipeline import (
    Balancer,
    FusionPlan,
    all_reduce_fused,
    move_rows,
    staged_broadcast,
    tune,
)

MIB = 2**20
Version = Callable[[], Awaitable[object]]


def report(comm: Communicator, what: str, figure: str) -> None:
    if comm.rank == 0:
        print(f"  {what:<46}{figure}", flush=True)


async def largest(comm: Communicator, value: float) -> float:
    return float((await comm.all_reduce(np.array([value], float), op="max"))[0])


async def seconds(comm: Communicator, version: Version) -> float:
    await comm.barrier()
    start = time.perf_counter()
    await version()
    return await largest(comm, time.perf_counter() - start)


async def medians(comm: Communicator, repeats: int, *versions: Version) -> list[float]:
    """Run the versions in turn, so that a change in the machine's load hits them alike."""
    rounds = [[await seconds(comm, version) for version in versions] for _ in range(1 + repeats)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


async def fusion(comm: Communicator) -> None:
    """1,000 float32 arrays of 1 to 256 elements"""
    arrays = [np.zeros(n, np.float32) for n in np.random.default_rng(0).integers(1, 257, 1000)]

    async def one_by_one() -> None:
        for array in arrays:
            await comm.all_reduce(array)

    async def all_in_flight() -> None:
        for work in [comm.all_reduce(array) for array in arrays]:
            await work

    async with FusionPlan(comm, arrays) as plan:
        versions = {
            "one by one": one_by_one,
            "one by one, all issued before any is awaited": all_in_flight,
            "all_reduce_fused": lambda: all_reduce_fused(comm, arrays),
            "FusionPlan.all_reduce": lambda: plan.all_reduce(arrays),
        }
        times = await medians(comm, 9, *versions.values())
    for what, taken in zip(versions, times, strict=True):
        report(comm, what, f"{taken * 1e3:8.2f} ms {times[0] / taken:7.1f} times as fast")


async def staging(comm: Communicator) -> None:
    """a 512 MiB broadcast, then as long a time of compute"""
    x = np.ones(512 * MIB, np.uint8)
    transfer = 0.0

    async def serial() -> None:
        # Timed anew in each round, so that the two lengths stay equal when the load changes.
        nonlocal transfer
        transfer = await seconds(comm, lambda: comm.broadcast(x))
        time.sleep(transfer)

    async def staged(**options: int) -> None:
        async with staged_broadcast(comm, x, **options) as chunks:
            async for chunk in chunks:
                time.sleep(transfer * chunk.data.nbytes / x.nbytes)

    versions = {
        "serial": serial,
        "staged_broadcast": staged,
        "staged_broadcast, 8 MiB chunks": lambda: staged(chunk_bytes=8 * MIB),
    }
    times = await medians(comm, 7, *versions.values())
    for what, taken in zip(versions, times, strict=True):
        report(comm, what, f"{taken * 1e3:8.1f} ms {taken / times[0]:7.0%} of serial")


async def balancing(comm: Communicator) -> None:
    """a step over 1,000 rows, with rank 0 three times as slow"""
    rows, speeds = 1000, [2000] + [6000] * (comm.size - 1)
    ideal = rows / sum(speeds)

    async def step() -> None:
        nonlocal x
        start = time.perf_counter()
        time.sleep(len(x) / speed)
        old = balancer.counts
        x = await move_rows(comm, x, old, await balancer.update(time.perf_counter() - start))

    for case, warm_up in (("slow from the start", 0), ("slows down after 3 rounds", 3)):
        async with Balancer(comm, rows) as balancer:
            x, speed = np.zeros((balancer.counts[comm.rank], 64)), max(speeds)
            for _ in range(warm_up):
                await step()
            speed = speeds[comm.rank]
            excess = [await seconds(comm, step) / ideal - 1 for _ in range(5)]
        report(comm, f"{case}: even shares", f"{excess[0]:+6.0%} over the ideal time")
        report(comm, "  Balancer, rounds 2 to 5", " ".join(f"{e:+6.0%}" for e in excess[1:]))


def peak_mebibytes() -> float:
    with open("/proc/self/status") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024


async def memory(comm: Communicator) -> None:
    """growth of a rank's peak memory, for a 2 GiB broadcast"""
    block = np.ones(4 * MIB, np.uint8)

    async def reader() -> AsyncIterator[np.ndarray]:
        for _ in range(512):
            yield block

    async def staged() -> None:
        async with staged_broadcast(comm, reader(), chunk_bytes=4 * MIB, depth=3) as chunks:
            async for _ in chunks:
                pass

    async def whole() -> None:
        # The root's pages are never written, so only the receivers pay for the array.
        await comm.broadcast(np.zeros(2048 * MIB, np.uint8) if comm.rank == 0 else None)

    for what, version in (("staged_broadcast, with a ring of 12 MiB", staged), ("whole", whole)):
        with open("/proc/self/clear_refs", "w") as peak:
            peak.write("5")
        before = peak_mebibytes()
        await version()
        report(comm, what, f"{await largest(comm, peak_mebibytes() - before):8.0f} MiB")


async def tuning(comm: Communicator) -> None:
    """tuned sizes against the defaults, for 128 MiB"""
    start, profile = time.perf_counter(), await tune(comm)
    report(comm, "tune", f"{(time.perf_counter() - start) * 1e3:8.1f} ms")
    x = np.ones(32 * MIB, np.float32)
    arrays = np.split(x, 512)

    async def broadcast(**options: int) -> None:
        async with staged_broadcast(comm, x, **options) as chunks:
            async for _ in chunks:
                pass

    async with (
        FusionPlan(comm, arrays, op="max") as plain,
        FusionPlan(comm, arrays, op="max", bucket_bytes=profile.bucket_bytes, name="b") as tuned,
    ):
        versions = {
            "FusionPlan, default": lambda: plain.all_reduce(arrays),
            f"FusionPlan, {profile.bucket_bytes // 1024} KiB buckets": lambda: tuned.all_reduce(
                arrays
            ),
            "staged_broadcast, default": broadcast,
            f"staged_broadcast, {profile.chunk_bytes // 1024} KiB chunks": lambda: broadcast(
                chunk_bytes=profile.chunk_bytes
            ),
        }
        times = await medians(comm, 5, *versions.values())
    for what, taken in zip(versions, times, strict=True):
        report(comm, what, f"{taken * 1e3:8.1f} ms")


BENCHMARKS = {each.__name__: each for each in (fusion, staging, balancing, memory, tuning)}


async def main(names: list[str]) -> None:
    async with aiocoll.connect() as comm:
        if comm.rank == 0:
            cores, load = len(os.sched_getaffinity(0)), os.getloadavg()[0]
            print(f"{comm.size} ranks on {comm.backend}; {cores} cores, load average {load:.1f}")
            print("Compute is a timed wait, as it is for a GPU's host.")
        for name in names:
            if comm.rank == 0:
                print(f"\n{name}: {BENCHMARKS[name].__doc__}")
            await BENCHMARKS[name](comm)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; default: all")
    names = parser.parse_args().names
    if unknown := [name for name in names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark named {unknown[0]!r}")
    asyncio.run(main(names or list(BENCHMARKS)))
