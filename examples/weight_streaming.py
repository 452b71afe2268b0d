"""Rank 0 trains, and streams new weights into running servers, which swap only complete sets.

aiocoll run -n 2 examples/weight_streaming.py --versions 5 --fail 3
"""

import argparse
import contextlib
import itertools
import sys
from collections.abc import AsyncIterator

import anyio
import numpy as np

import aiocoll
from aiocoll.pipeline import staged_broadcast

SHAPE = 512, 512
BLOCKS = 8
# The model is a linear map, which learns to imitate this one.
TEACHER = np.random.default_rng(0).standard_normal(SHAPE, np.float32)


def train_a_little(weights: np.ndarray, random: np.random.Generator) -> None:
    for _ in range(4):
        x = random.standard_normal((128, SHAPE[0]), np.float32)
        weights -= x.T @ (x @ weights - x @ TEACHER) / SHAPE[0]


async def export(weights: np.ndarray, fails: bool) -> AsyncIterator[np.ndarray]:
    """Yield the weights a block at a time, as a reader of a checkpoint would."""
    for number, block in enumerate(np.array_split(weights, BLOCKS)):
        await anyio.sleep(0.002)
        if fails and number == BLOCKS // 2:
            raise OSError("the checkpoint could not be read")
        yield block


async def trainer(comm: aiocoll.Communicator, versions: int, failing: int | None) -> None:
    weights, random = np.zeros(SHAPE, np.float32), np.random.default_rng(1)
    for version in range(1, versions + 1):
        await anyio.to_thread.run_sync(train_a_little, weights, random)
        await comm.broadcast_object(version)
        source = export(weights, fails=version == failing)
        with contextlib.suppress(OSError):  # the servers report it
            async with staged_broadcast(comm, source, chunk_bytes=64 * 1024) as chunks:
                async for _ in chunks:
                    pass
    await comm.broadcast_object(None)


class Server:
    def __init__(self) -> None:
        self.model = 0, np.zeros(SHAPE, np.float32)  # a version and its weights

    def answer(self, x: np.ndarray) -> tuple[int, np.ndarray]:
        version, weights = self.model
        return version, x @ weights

    async def follow(self, comm: aiocoll.Communicator) -> None:
        """Take each new version, until the trainer ends or is lost."""
        try:
            while (version := await comm.broadcast_object(None)) is not None:
                await self._update(comm, version)
        except aiocoll.PeerLostError as error:
            print(f"staying with version {self.model[0]}: {error}")

    async def _update(self, comm: aiocoll.Communicator, version: int) -> None:
        incoming = np.empty(SHAPE, np.float32)
        try:
            async with staged_broadcast(comm, None) as chunks:
                async for chunk in chunks:
                    incoming[chunk.rows] = chunk.data
        except aiocoll.ClosedError as error:
            print(f"dropped the part of version {version} that came: {error}")
        else:
            self.model = version, incoming


async def make_requests(
    server: Server, answers: list[tuple[int, np.ndarray]], x: np.ndarray
) -> None:
    while True:
        answers.append(server.answer(x))
        await anyio.sleep(0.001)


async def serve(comm: aiocoll.Communicator, x: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Ask a server about `x` all through its updates, and return its answers."""
    server, answers = Server(), []
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(make_requests, server, answers, x)
        await server.follow(comm)
        tasks.cancel_scope.cancel()
    return [*answers, server.answer(x)]


async def main(options: argparse.Namespace) -> None:
    async with aiocoll.connect() as comm:
        if comm.size < 2:
            raise ValueError("this needs 2 ranks or more: a trainer and its servers")
        if comm.rank == 0:
            return await trainer(comm, options.versions, options.fail)
        x = np.random.default_rng(comm.rank).standard_normal(SHAPE[0], np.float32)
        for version, run in itertools.groupby(await serve(comm, x), key=lambda answer: answer[0]):
            errors = [np.abs(y - x @ TEACHER).mean() for _, y in run]
            print(f"version {version}: {len(errors)} answered, with an error of {max(errors):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--versions", type=int, default=5, help="how many sets to send")
    parser.add_argument("--fail", type=int, help="a version whose source fails half-way")
    try:
        anyio.run(main, parser.parse_args())
    except (aiocoll.AiocollError, ValueError) as error:
        sys.exit(f"error: {error}")
