"""What counts as an array, and what type a new result has."""

import array
import ctypes
import importlib.util
import mmap
import sys

import numpy as np
import pytest

import aiocoll
from tests.contract import reference
from tests.contract.checks import (
    assert_equal,
    assert_filled,
    assert_same,
    assert_works,
    during,
    fresh_pool,
    raises,
)
from tests.harness import backends, on_ranks, pool_for


class OnlyDLPack:
    def __init__(self, wrapped):
        self._wrapped = wrapped

    def __dlpack__(self, **options):
        return self._wrapped.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._wrapped.__dlpack_device__()


class OnlyOldDLPack(OnlyDLPack):
    def __dlpack__(self, stream=None):
        return self._wrapped.__dlpack__(stream=stream)


class Subclass(np.ndarray):
    pass


async def new_results(comm, x):
    """Return this rank's result of each operation that makes one, for the same `x` on 2 ranks."""
    peer = 1 - comm.rank
    send = comm.send(x, peer)
    works = [comm.recv(peer), comm.all_gather(x), comm.reduce_scatter(x), comm.all_to_all(x)]
    works += [comm.scatter(None if comm.rank else x)]
    for root in range(2):
        copy = comm.broadcast(x if comm.rank == root else None, root=root)
        gathered = comm.gather(x, root=1 - root)
        works += [] if comm.rank == root else [copy, gathered]
    await send
    return [await work for work in works]


def expected_results(comm, values):
    half, twice = np.split(values, 2)[comm.rank], np.concatenate([values, values])
    return [values, twice, 2 * half, np.concatenate([half, half]), half, values, twice]


@on_ranks(2)
async def test_dlpack_and_buffers_are_written_in_place_and_give_numpy_results(comm):
    wrappers = {
        "DLPack": OnlyDLPack,
        "old DLPack": OnlyOldDLPack,
        "memoryview": memoryview,
        "subclass": lambda x: x.view(Subclass),
    }
    for name, wrap in wrappers.items():
        for layout in (np.s_[:], np.s_[::-1, 1:]):
            with during((name, layout)):
                values = np.arange(12, dtype=np.int32).reshape(4, 3)[layout]
                x, before = wrap(values), values.copy()
                results = await new_results(comm, x)
                for result, expected in zip(results, expected_results(comm, before), strict=True):
                    assert_same(result, expected)
                assert await comm.all_reduce(x) is x
                assert_same(values, 2 * before)


@on_ranks(2)
async def test_the_buffers_of_the_standard_library(comm):
    with mmap.mmap(-1, 3) as mapped:
        mapped[:] = b"\1\2\3"
        buffers = [array.array("d", [1, 2, 3]), (ctypes.c_int32 * 3)(1, 2, 3), bytearray(b"\1\2\3")]
        for x in [*buffers, mapped]:
            assert await comm.all_reduce(x) is x
            assert_equal(list(x[:]), [2, 4, 6])
        await comm.aclose()


@on_ranks(2)
async def test_immutable_buffers_and_scalars_serve_as_inputs(comm):
    assert_equal((await comm.all_gather(b"ab" if comm.rank else b"cd")).tobytes(), b"cdab")
    assert_same(await comm.all_gather(np.float16(comm.rank)), np.float16([0, 1]))
    frozen = np.ones(2)
    frozen.flags.writeable = False
    with raises(ValueError, "read-only"):
        comm.all_reduce(OnlyDLPack(frozen))
    assert_filled(await comm.all_reduce(OnlyDLPack(frozen), out=np.empty(2)), 2)


@on_ranks(1)
async def test_a_buffer_cannot_be_resized_under_its_work(comm):
    out = bytearray(3)
    work = comm.recv(0, out=out)
    with pytest.raises(BufferError):
        out.extend(bytes(10_000))
    await comm.send(b"abc", 0)
    assert_equal(await work, bytearray(b"abc"))


@pytest.fixture(scope="module", params=backends())
def own_ranks(request):
    """PyTorch and JAX start threads and slow every later test, so they get their own processes."""
    with fresh_pool(pool_for(request.param), JAX_PLATFORMS="cpu") as pool:
        yield pool


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


async def receive_a_tensor_unprepared(comm):
    if comm.rank == 0:
        import torch

        return await comm.send(torch.arange(6.0).reshape(2, 3), 1)
    result = await comm.recv(0)
    assert type(result) is sys.modules["torch"].Tensor, result
    assert_equal(result.tolist(), [[0, 1, 2], [3, 4, 5]])


@needs("torch")
def test_a_receiver_imports_the_senders_library(own_ranks):
    own_ranks.run(receive_a_tensor_unprepared, 2)


async def use_tensors(comm):
    import torch

    for shape, layout in [((4, 3), np.s_[:]), ((4, 6), np.s_[:, 1::2]), ((0, 2), np.s_[:])]:
        x = torch.arange(np.prod(shape), dtype=torch.float32).reshape(shape)[layout]
        before = x.numpy().copy()
        results = await new_results(comm, x)
        for result, expected in zip(results, expected_results(comm, before), strict=True):
            assert type(result) is torch.Tensor, result
            assert_same(result.numpy(), expected)
        assert await comm.all_reduce(x) is x
        assert_same(x.numpy(), 2 * before)

    for name, ops in reference.OPS_BY_DTYPE.items():
        inputs = [reference.sample(name, (3, 50), rank, ops[0]) for rank in range(2)]
        tensor = torch.from_numpy(inputs[comm.rank].view(np.uint8).copy()).view(
            getattr(torch, name)
        )
        with during(name):
            # The ranks need not use the same library.
            x = tensor if comm.rank else inputs[0].copy()
            copy = await comm.broadcast(x if comm.rank else None, root=1)
            assert_equal((type(copy), copy.dtype), (torch.Tensor, tensor.dtype))
            if reference.can_reduce(comm, name):
                await comm.all_reduce(x, op=ops[0])
                bits = x.view(torch.uint8).numpy() if comm.rank else x.view(np.uint8)
                assert_same(bits, reference.reduced(inputs, ops[0]).view(np.uint8))

    weight = torch.nn.Parameter(torch.full((), comm.rank + 1.0))
    assert await comm.all_reduce(weight, op=aiocoll.PreMulSum(torch.tensor(2.0))) is weight
    assert_equal(weight.item(), 6)
    out = np.empty(2, np.float32)
    assert await comm.all_gather(weight, out=out) is out
    assert_filled(out, 6)

    for unusable in (torch.eye(2).to_sparse(), torch.ones(2, device="meta")):
        with raises((TypeError, ValueError), "x"):
            comm.all_reduce(unusable)
    with raises(ValueError, "x"):
        comm.all_reduce(torch.ones(1).expand(4))
    await assert_works(comm)


@needs("torch")
def test_pytorch_tensors(own_ranks):
    own_ranks.run(use_tensors, 2)


async def send_a_state_dict(comm):
    import torch

    def model(seed):
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Linear(300, 200).bfloat16(), torch.nn.BatchNorm1d(3))

    ours, roots = model(comm.rank), model(1).state_dict()
    state = await comm.broadcast_object(ours.state_dict(), root=1)
    assert_equal((type(state), list(state)), (type(roots), list(roots)))
    ours.load_state_dict(state)
    torch.testing.assert_close(ours.state_dict(), roots, rtol=0, atol=0)
    mixed = await comm.all_gather_object([torch.ones(2, 3).T, np.ones(2)])
    assert_equal([[type(x) for x in each] for each in mixed], [[torch.Tensor, np.ndarray]] * 2)


@needs("torch")
def test_tensors_inside_an_object_stay_tensors(own_ranks):
    own_ranks.run(send_a_state_dict, 2)


async def use_jax_on_one_rank(comm):
    values = np.arange(12).reshape(4, 3).astype(reference.dtype_of("bfloat16"))
    x = importlib.import_module("jax.numpy").asarray(values) if comm.rank else values
    with_jax = comm.rank == 1
    results = await new_results(comm, x)
    for result, expected in zip(results, expected_results(comm, values), strict=True):
        assert_same(np.asarray(result) if with_jax else result, expected.astype(values.dtype))
    if with_jax:
        with raises(ValueError, "x", "read-only", "out="):
            comm.all_reduce(x)
    assert_same(await comm.all_reduce(x, out=np.empty_like(values)), values + values)
    assert_same(np.asarray(x), values)


@needs("jax")
def test_jax_arrays_are_inputs_and_are_never_written(own_ranks):
    own_ranks.run(use_jax_on_one_rank, 2)
