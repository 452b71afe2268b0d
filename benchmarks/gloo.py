"""An all-reduce on the Gloo backend, beside torch.distributed's on Gloo, awaited by hand.

    python benchmarks/gloo.py -n 2

Both run in the same processes and take turns, over loopback. It needs PyTorch.
"""

import argparse
import asyncio
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist

import aiocoll

SIZES = [8, 2**10, *(2**power for power in range(14, 27, 2))]
TURNS = 10


async def by_hand(x):
    loop = asyncio.get_running_loop()
    done = loop.create_future()
    future = dist.all_reduce(x, async_op=True).get_future()
    future.add_done_callback(lambda _: loop.call_soon_threadsafe(done.set_result, None))
    await done
    future.wait()


async def time_calls(all_reduce, x, count):
    times = []
    for _ in range(count + 1):
        started = time.perf_counter()
        await all_reduce(x)
        times.append(time.perf_counter() - started)
    # The first call waits for the slowest rank.
    return times[1:]


async def compare(comm, nbytes, seconds):
    """Return the median time of each."""
    contenders = comm.all_reduce, by_hand
    x = torch.empty(nbytes // 4)
    for all_reduce in contenders:
        await all_reduce(x.fill_(comm.rank + 1))
        assert (x == comm.size * (comm.size + 1) // 2).all()
    estimate = statistics.median(await time_calls(by_hand, x.zero_(), 3))
    count = await comm.broadcast_object(max(1, int(seconds / estimate / 2 / TURNS)))
    samples = [[], []]
    for _ in range(TURNS):
        for times, all_reduce in zip(samples, contenders, strict=True):
            times += await time_calls(all_reduce, x, count)
    return [statistics.median(times) for times in samples]


async def measure(comm, path, seconds):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{path}", rank=comm.rank, world_size=comm.size)
    rows = [await compare(comm, nbytes, seconds) for nbytes in SIZES]
    dist.destroy_process_group()
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-n", type=int, default=2, help="ranks")
    parser.add_argument("--seconds", type=float, default=2, help="for each size")
    arguments = parser.parse_args()
    os.environ.update(AIOCOLL_BACKEND="gloo", GLOO_SOCKET_IFNAME="lo")
    load = os.getloadavg()[0]
    with tempfile.TemporaryDirectory() as folder:
        by_rank = aiocoll.spawn(measure, arguments.n, f"{folder}/store", arguments.seconds)
    cores = len(os.sched_getaffinity(0))
    print(f"float32 sums on {arguments.n} ranks and {cores} cores, torch {torch.__version__}.")
    print(f"The load was {load:.1f} at the start. Median µs, averaged over the ranks.\n")
    print(f"{'Bytes':>10}{'aiocoll':>10}{'By hand':>10}{'Added':>10}{'Ratio':>7}")
    for nbytes, *medians in zip(SIZES, *by_rank, strict=True):
        ours, theirs = (1e6 * statistics.mean(each) for each in zip(*medians, strict=True))
        print(
            f"{nbytes:>10}{ours:>10.0f}{theirs:>10.0f}{ours - theirs:>10.0f}{ours / theirs:>7.2f}"
        )


if __name__ == "__main__":
    main()
