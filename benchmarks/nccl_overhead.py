"""What aiocoll itself costs for each NCCL operation, beside NVIDIA's `nccl.core`.

    python -m benchmarks.nccl_overhead

It runs on the no-op stand-ins for libcuda and libnccl, so it measures the host-side code of the two
libraries, and nothing of a GPU or of the real NCCL. It needs nccl4py.
"""

import argparse
import asyncio
import functools
import os
import statistics
import sys
import time
from collections import defaultdict

import numpy as np

import aiocoll
import aiocoll.nccl
from benchmarks.compare.gauges import watch_stolen_time
from tests import standins
from tests.standins import control

IN_FLIGHT = 20  # as in nccl-tests
CALLS_IN_A_TURN = 200


class Foreign:
    """Another library's array, which shows only the CUDA array interface."""

    def __init__(self, array):
        self.owner, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


async def take_turn(calls, in_flight):
    """Return the µs of CPU for each call: the caller's to issue it, and the whole process's."""
    issuing, process = 0, time.process_time()
    for _ in range(CALLS_IN_A_TURN // in_flight):
        thread = time.thread_time()
        issued = [call() for _ in range(in_flight) for call in calls]
        issuing += time.thread_time() - thread
        for work in filter(None, issued):
            await work
    overall = time.process_time() - process
    return [1e6 * each / CALLS_IN_A_TURN / len(calls) for each in (issuing, overall)]


async def measure(contenders, turns):
    """Return each one's median µs: to issue, on all threads, and that with one call in flight."""
    samples = defaultdict(list)
    for _ in range(turns):
        for name, calls in contenders.items():
            together, alone = await take_turn(calls, IN_FLIGHT), await take_turn(calls, 1)
            samples[name].append((*together, alone[1]))
            await asyncio.sleep(0.001)  # its threads' last polls are not the next one's cost
    return {
        name: [*map(statistics.median, zip(*rows, strict=True))] for name, rows in samples.items()
    }


def new_stream(index):
    from cuda.core import Device

    device = Device(index)
    device.set_current()
    return device.create_stream()


async def run(turns):
    # Otherwise nccl.core imports PyTorch and asks it about each array, which is slower.
    sys.modules["torch"] = None
    import nccl.core as nccl

    # Two ranks, since one alone would skip the bookkeeping for peers. Both are in this process.
    streams = [new_stream(1), new_stream(0)][::-1]
    theirs = nccl.Communicator.init(1, 0, nccl.UniqueId.from_bytes(aiocoll.nccl.unique_id()))
    async with (
        aiocoll.connect_all([0, 1], backend="nccl", ordering="direct") as direct,
        aiocoll.connect_all([0, 1], backend="nccl") as matched,
    ):
        own = await asyncio.gather(*[c.empty(1024, np.float32, device=True) for c in direct])
        print("all_reduce of 4 KiB on NO-OP STAND-INS: no GPU and no real NCCL took part.")
        print(f"Median µs of CPU time for each operation and rank, with {IN_FLIGHT} in flight.")
        print("'Alone' is all threads' with one in flight, where each call wakes the launcher and")
        print("the loop. nccl.core does not wait for its work.\n")
        print(f"{'Array':<22}{'Library':<18} To issue  Ratio  All threads   Alone")
        for kind, xs in ("DeviceArray", own), ("CUDA array interface", list(map(Foreign, own))):
            their_call = functools.partial(
                theirs.allreduce, xs[0], xs[0], nccl.SUM, stream=streams[0]
            )
            contenders = {"nccl.core": [their_call]}
            for ordering, comms in ("direct", direct), ("matched", matched):
                contenders[f"aiocoll, {ordering}"] = [
                    functools.partial(comm.all_reduce, x, stream=stream)
                    for comm, x, stream in zip(comms, xs, streams, strict=True)
                ]
            rows = await measure(contenders, turns)
            for name, (issuing, overall, alone) in rows.items():
                ratio = issuing / rows["nccl.core"][0]
                figures = f"{issuing:>9.1f}{ratio:>7.2f}{overall:>13.1f}{alone:>8.1f}"
                print(f"{kind:<22}{name:<18}{figures}")
    theirs.destroy()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--turns", type=int, default=60, help=f"of {CALLS_IN_A_TURN} calls each")
    arguments = parser.parse_args()
    if not control.active():
        os.execve(sys.executable, sys.orig_argv, os.environ | standins.environment(noop=True))
    stolen = watch_stolen_time()
    asyncio.run(run(arguments.turns))
    print(f"\nA hypervisor took {stolen():.0%} of the busy time.")


if __name__ == "__main__":
    main()
