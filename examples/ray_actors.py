"""Ray async actors that share a communicator and serve many requests at once.

    pip install ray
    python examples/ray_actors.py

Ray delivers the calls in any order, so each request has a channel of its own.
"""

import argparse
import secrets

import numpy as np
import ray

import aiocoll


@ray.remote(num_cpus=0)
class Board(dict):
    def put(self, key: str, value: str) -> None:
        self[key] = value

    def look_up(self, key: str) -> str | None:
        return self.get(key)


class Store:
    """What `connect(store=...)` needs. It saves choosing a host and a free port for rank 0."""

    def __init__(self) -> None:
        self._board = Board.remote()

    def set(self, key: str, value: str) -> None:
        ray.get(self._board.put.remote(key, value))

    def get(self, key: str) -> str | None:
        return ray.get(self._board.look_up.remote(key))


@ray.remote(num_cpus=0)
class Shard:
    async def connect(self, store: Store, rank: int, size: int, token: str) -> str:
        self.comm = await aiocoll.connect(store=store, rank=rank, size=size, token=token)
        return self.comm.backend

    async def answer(self, request: int) -> int:
        with self.comm.channel(request) as channel:
            return int(await channel.all_reduce(np.array(request * (self.comm.rank + 1))))

    async def close(self) -> None:
        await self.comm.aclose()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-n", type=int, default=2, help="actors")
    parser.add_argument("--gpu", action="store_true", help="give each actor a GPU")
    arguments = parser.parse_args()
    ray.init()

    size, store, token = arguments.n, Store(), secrets.token_hex(16)
    shards = [Shard.options(num_gpus=int(arguments.gpu)).remote() for _ in range(size)]
    backends = ray.get(
        [shard.connect.remote(store, i, size, token) for i, shard in enumerate(shards)]
    )
    print(f"{size} actors on {backends[0]}")

    requests = [1, 2, 3, 4]
    # The first actor gets them in the opposite order to the others.
    answers = [shards[0].answer.remote(request) for request in requests]
    others = [shard.answer.remote(request) for shard in shards[1:] for request in requests[::-1]]
    print("sums:", ray.get(answers))
    ray.get(others)
    ray.get([shard.close.remote() for shard in shards])


if __name__ == "__main__":
    main()
