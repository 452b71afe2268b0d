"""How soon the survivors of a SIGKILL raise, and how soon they work again.

    python -m benchmarks.recovery -n 4

The ranks run all-reduces until one is killed; each is the victim in turn. Times count from just
before the signal until the last survivor has raised an error that names the victim, and until the
last has finished an all-reduce on the shrunken communicator.
"""

import argparse
import asyncio
import multiprocessing
import os
import secrets
import signal
import statistics
import sys
import time

import numpy as np

import aiocoll
from aiocoll._api.connect import reserve_port


async def survive(pipe, victim, nbytes, **options):
    async with aiocoll.connect(**options) as comm:
        x = np.zeros(max(1, nbytes // 4), np.float32)
        await comm.all_reduce(x)
        pipe.send("working")
        try:
            while True:
                await comm.all_reduce(x)
        except aiocoll.PeerLostError as error:
            raised_at, blamed = time.monotonic(), error.ranks
        survivors = await comm.shrink()
        x[:] = 1
        await survivors.all_reduce(x)
        recovered_at = time.monotonic()
        assert blamed == [victim] and (x == comm.size - 1).all(), (blamed, x)
        await survivors.barrier()  # so that no rank's exit competes with another's recovery
        pipe.send((raised_at, recovered_at))


def run_rank(*args, **options):
    asyncio.run(survive(*args, **options))


def one_death(size, victim, nbytes, backend):
    """Return the seconds until the last error, and until the last all-reduce."""
    reservation, address = reserve_port()
    shared = {
        "address": str(address),
        "size": size,
        "backend": backend,
        "token": secrets.token_hex(16),
    }
    context, pipes, ranks = multiprocessing.get_context("forkserver"), [], []
    with reservation:
        for rank in range(size):
            ours, theirs = context.Pipe()
            pipes.append(ours)
            options = shared | {"rank": rank}
            ranks.append(
                context.Process(
                    target=run_rank, args=(theirs, victim, nbytes), kwargs=options, daemon=True
                )
            )
            ranks[-1].start()
            theirs.close()
        for pipe in pipes:
            pipe.recv()
        time.sleep(0.05)
        killed_at = time.monotonic()
        os.kill(ranks[victim].pid, signal.SIGKILL)
        times = [pipe.recv() for rank, pipe in enumerate(pipes) if rank != victim]
        for process in ranks:
            process.join()
    return [max(column) - killed_at for column in zip(*times, strict=True)]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recovery", description=__doc__)
    parser.add_argument("-n", type=int, default=4, help="ranks")
    parser.add_argument("--deaths", type=int, default=40)
    parser.add_argument("--bytes", type=int, default=2**20, help="of each all-reduce")
    parser.add_argument("--backend", choices=("shm", "gloo", "nccl"), default="shm")
    args = parser.parse_args()
    if args.n < 2 or args.deaths < 1:
        parser.error("it takes two ranks or more, and one death or more")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    multiprocessing.set_forkserver_preload(["aiocoll", *["torch"] * (args.backend == "gloo")])
    try:
        rows = [
            one_death(args.n, each % args.n, args.bytes, args.backend)
            for each in range(args.deaths)
        ]
    except EOFError:
        sys.exit("a rank failed: its error is above")
    print(f"{args.n} ranks on {args.backend}, {args.bytes} bytes, {args.deaths} deaths")
    print(f"{'ms from SIGKILL until':<36}{'median':>8}{'worst':>8}")
    labels = "every survivor has raised", "an all-reduce after shrink is done"
    for label, times in zip(labels, zip(*rows, strict=True), strict=True):
        print(f"{label:<36}{1000 * statistics.median(times):8.1f}{1000 * max(times):8.1f}")


if __name__ == "__main__":
    main()
