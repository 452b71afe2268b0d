"""The ways in which docs/nccl.md uses PyTorch, CuPy and JAX. These need a real GPU."""

import os

import numpy as np
import pytest
from numpy.testing import assert_equal

from tests.harness.pool import ON_REAL_GPU
from tests.nccl.devices import on_nccl

pytestmark = pytest.mark.skipif(not ON_REAL_GPU, reason="the CUDA runtime needs a real GPU")
BUSY_CYCLES = 10**8


def torch_on(comm):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    torch.cuda.set_device(comm.device)
    return torch


@on_nccl(2)
async def test_a_torch_stream_produces_and_another_consumes(comm):
    torch = torch_on(comm)
    producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
    x = torch.zeros(2**20, device="cuda", dtype=torch.bfloat16)
    # A kernel's first launch can wait for a running collective.
    (x.add_(0) * 2).sum().item()
    with torch.cuda.stream(producer):
        torch.cuda._sleep(BUSY_CYCLES)
        x.add_(comm.rank + 1)
        work = comm.all_reduce(x)
    await work.chain(consumer)
    with torch.cuda.stream(consumer):
        doubled = x * 2
    await work
    consumer.synchronize()
    assert_equal(doubled.float().unique().tolist(), [6])
    gathered = await comm.all_gather_object({"weights": x[:2] + comm.rank})
    assert_equal([each["weights"].tolist() for each in gathered], [[3, 3], [4, 4]])
    assert all(each["weights"].is_cuda for each in gathered)


@on_nccl(2, ordering="direct")
async def test_a_torch_graph_replays_a_collective(comm):
    torch = torch_on(comm)
    x = torch.ones(1024, device="cuda")
    await comm.all_reduce(x.add_(0))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        comm.all_reduce(x.add_(1))
    for _ in range(2):
        graph.replay()
    torch.cuda.synchronize()
    del graph
    assert_equal(x.unique().tolist(), [14])


@on_nccl(2)
async def test_a_jax_array_on_the_gpu_is_an_input(comm):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    x = jax.device_put(np.arange(4, dtype=np.float32), jax.devices()[comm.device]) + comm.rank
    with pytest.raises(ValueError, match="read-only"):
        comm.all_reduce(x)
    gathered = await comm.all_gather(x)
    assert_equal(np.asarray(jax.dlpack.from_dlpack(gathered)), [0, 1, 2, 3, 1, 2, 3, 4])
