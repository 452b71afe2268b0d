"""Loses a rank, goes on without it, and takes a replacement, while it fits a line to data.

aiocoll run -n 4 --on-failure replace examples/elastic.py
"""

import argparse
import asyncio
import os
import signal

import numpy as np

import aiocoll

TRUTH = np.array([1.0, -2.0, 3.0])
STEPS, CRASH_AT = 200, 50


class Trainer:
    def __init__(self, crashes: bool) -> None:
        self.step, self.weights = 0, np.zeros(3)
        self._crashes, self._data = crashes, np.random.default_rng()

    async def catch_up(self, comm: aiocoll.Communicator) -> None:
        """A step that fails here may have succeeded elsewhere, so all take rank 0's state."""
        self.step, self.weights = await comm.broadcast_object((self.step, self.weights))

    async def take_step(self, comm: aiocoll.Communicator) -> None:
        if self._crashes and self.step == CRASH_AT:
            os.kill(os.getpid(), signal.SIGKILL)
        x = self._data.normal(size=(32, 3))
        # Not in the weights themselves, since a failure leaves the output undefined.
        gradient = await comm.all_reduce(x.T @ (x @ (self.weights - TRUTH)) / len(x), op="avg")
        self.step, self.weights = self.step + 1, self.weights - 0.1 * gradient


async def train(comm: aiocoll.Communicator, trainer: Trainer, full_size: int) -> None:
    def say(news: str) -> None:
        if comm.rank == 0:
            print(f"step {trainer.step}: {news}")

    while True:
        try:
            await trainer.catch_up(comm)
            if comm.size < full_size:
                say(f"going on with {comm.size} ranks")
                # The last steps are kept for after the replacements have come.
                while trainer.step < STEPS // 2:
                    await trainer.take_step(comm)
                smaller, comm = comm, await comm.grow(full_size - comm.size, timeout=60)
                await smaller.aclose()
                say(f"back to {comm.size} ranks")
                continue
            while trainer.step < STEPS:
                await trainer.take_step(comm)
            return
        except aiocoll.PeerLostError as error:
            print(error)
            comm = await comm.shrink()


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--victim", type=int, default=0, help="the rank that kills itself")
    victim = parser.parse_args().victim

    is_replacement = "AIOCOLL_REPLACEMENT" in os.environ
    # Leaving this block closes all the communicators that shrink and grow have made.
    async with aiocoll.join() if is_replacement else aiocoll.connect() as comm:
        trainer = Trainer(crashes=comm.rank == victim and not is_replacement)
        await train(comm, trainer, int(os.environ["WORLD_SIZE"]))
        print(f"finished {trainer.step} steps with weights {trainer.weights.round(3).tolist()}")


if __name__ == "__main__":
    asyncio.run(main())
