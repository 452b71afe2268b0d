"""A tour of aiocoll. Run it with `aiocoll run -n 4 examples/quickstart.py`."""

import asyncio

import numpy as np

import aiocoll


async def handle(comm: aiocoll.Communicator, request: int) -> int:
    # Requests get here in a different order on each rank. A channel keeps each to itself.
    await asyncio.sleep(0.01 * ((request + comm.rank) % 3))
    with comm.channel(request) as channel:
        total = await channel.all_reduce(np.array(request))
    return int(total)


async def main() -> None:
    async with aiocoll.connect() as comm:  # rank, size and address come from the launcher

        def show(what: str, value: object) -> None:
            if comm.rank == 0:
                print(f"{what}: {value}")

        print(f"rank {comm.rank} of {comm.size} on {comm.backend}")

        x = np.full(4, comm.rank + 1, np.float32)
        await comm.all_reduce(x)  # in place
        show("all_reduce", x)

        work = comm.all_gather(np.array([comm.rank]))  # issued now
        norm = np.linalg.norm(x)  # computed while the data moves
        show("all_gather", await work)
        show("meanwhile, the norm", norm)

        # Only the root needs to know the shape and dtype.
        weights = await comm.broadcast(np.arange(6).reshape(2, 3) if comm.rank == 0 else None)
        show("broadcast", weights.tolist())

        with comm.group() as group:  # issued together, like ncclGroupStart and ncclGroupEnd
            group.send(np.array(comm.rank), (comm.rank + 1) % comm.size)
            group.recv((comm.rank - 1) % comm.size)
        _, neighbour = await group
        show("received from rank", neighbour)

        show("channels", await asyncio.gather(*(handle(comm, request) for request in (1, 2, 3))))
        show("objects", await comm.gather_object({"rank": comm.rank}))


if __name__ == "__main__":
    asyncio.run(main())
