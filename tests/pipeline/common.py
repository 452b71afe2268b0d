"""What several of these test files need."""

import numpy as np

LOOPS = ("asyncio", "trio")


async def to_device(comm, gpu, values):
    array = await comm.empty(values.shape, values.dtype, device=True)
    gpu.write(array.ptr, values)
    return array


async def blocks(*items, then=None):
    """Yield `items`, and raise `then` if it is given."""
    for item in items:
        yield item
    if then:
        raise then


def table(rows, rank=0):
    return np.arange(rows * 4, dtype=np.float32).reshape(rows, 4) + 1000 * rank
