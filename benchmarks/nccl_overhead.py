"""What aiocoll itself costs for each NCCL operation, beside NVIDIA's `nccl.core`.

    python -m benchmarks.nccl_overhead

It runs on the no-op stand-ins for libcuda and libnccl, so it measures the host-side code of the two
libraries, and nothing of a GPU or of the real NCCL. It needs nccl4py.
"""

import argparse
import functools
import os
import statistics
import sys
import time

import numpy as np

import aiocoll
import aiocoll.nccl
from tests import standins
from tests.standins import control

BURST = 50


class Foreign:
    """Another library's array, which shows only the CUDA array interface."""

    def __init__(self, array):
        self.owner, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


def measure(calls, bursts):
    """Return the median µs of CPU for each call: the caller's to issue it, and the process's."""
    issuing, overall = [], []
    for _ in range(bursts):
        process, thread = time.process_time(), time.thread_time()
        issued = [call() for _ in range(BURST) for call in calls]
        issuing.append(time.thread_time() - thread)
        for work in filter(None, reversed(issued)):
            work.wait()
        overall.append(time.process_time() - process)
    return [1e6 * statistics.median(times) / len(issued) for times in (issuing, overall)]


def new_stream(index):
    from cuda.core import Device

    device = Device(index)
    device.set_current()
    return device.create_stream()


def run(bursts):
    # Otherwise nccl.core imports PyTorch and asks it about each array, which is slower.
    sys.modules["torch"] = None
    import nccl.core as nccl

    # Two ranks, since one alone would skip the bookkeeping for peers. Both are in this process.
    streams = [new_stream(1), new_stream(0)][::-1]
    theirs = nccl.Communicator.init(1, 0, nccl.UniqueId.from_bytes(aiocoll.nccl.unique_id()))
    with (
        aiocoll.connect_all([0, 1], backend="nccl", ordering="direct") as direct,
        aiocoll.connect_all([0, 1], backend="nccl") as matched,
    ):
        own = [work.wait() for work in [c.empty(1024, np.float32, device=True) for c in direct]]
        print("all_reduce of 4 KiB on NO-OP STAND-INS: no GPU and no real NCCL took part.")
        print("Median µs of CPU time for each operation and rank.\n")
        print(f"{'Array':<22}{'Library':<18}{'To issue':>9}{'Ratio':>7}{'All threads':>13}")
        for kind, xs in ("DeviceArray", own), ("CUDA array interface", list(map(Foreign, own))):
            their_call = functools.partial(
                theirs.allreduce, xs[0], xs[0], nccl.SUM, stream=streams[0]
            )
            rows = {"nccl.core": measure([their_call], bursts)}
            for ordering, comms in ("direct", direct), ("matched", matched):
                calls = [
                    functools.partial(comm.all_reduce, x, stream=stream)
                    for comm, x, stream in zip(comms, xs, streams, strict=True)
                ]
                rows[f"aiocoll, {ordering}"] = measure(calls, bursts)
            for name, (issuing, overall) in rows.items():
                ratio = issuing / rows["nccl.core"][0]
                print(f"{kind:<22}{name:<18}{issuing:>9.1f}{ratio:>7.2f}{overall:>13.1f}")
    theirs.destroy()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bursts", type=int, default=200, help=f"of {BURST} operations each")
    arguments = parser.parse_args()
    if not control.active():
        os.execve(sys.executable, sys.orig_argv, os.environ | standins.environment(noop=True))
    run(arguments.bursts)


if __name__ == "__main__":
    main()
