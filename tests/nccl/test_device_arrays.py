"""Operations on arrays that lie on the GPU."""

import asyncio
import contextlib
import gc
import types
import weakref

import ml_dtypes
import numpy as np
import pytest

import aiocoll
from tests.nccl import operations
from tests.nccl.arrays import KINDS, Arrays, Interface, Producer, fake_torch
from tests.nccl.devices import Gpu, on_nccl
from tests.nccl.operations import total_of, values_of


@on_nccl(1, 2, 3)
@pytest.mark.parametrize("kind", KINDS)
async def test_every_operation(comm, kind):
    with Arrays(comm, kind) as arrays:
        await operations.run_those_of_known_shape(comm, arrays)
        await operations.run_those_that_need_matching(comm, arrays)


def test_the_fake_tensor_invents_nothing():
    import torch

    fake = fake_torch(None)
    for ours, real in [(fake, torch), (fake.cuda, torch.cuda), (fake.Tensor, torch.Tensor)]:
        assert {name for name in dir(ours) if not name.startswith("_")} <= set(dir(real))
    assert (str(fake.float32), fake.float32.itemsize) == (str(torch.float32), 4)


@on_nccl(2)
async def test_host_and_device_arrays_meet_in_one_operation(comm):
    with Arrays(comm, "interface" if comm.rank else "host") as arrays:
        arrays.check(await comm.all_reduce(await arrays.make(values_of(comm.rank))), total_of(2))
        # The input on one side and the output on the other.
        on_device = Interface(arrays.upload(values_of(comm.rank)), (3, 2), np.float32)
        x, out = (on_device, values_of(9)) if comm.rank else (values_of(0), on_device)
        arrays.check(await comm.all_reduce(x, out=out), total_of(2))


@on_nccl(2)
async def test_managed_memory_through_dlpack_is_on_this_ranks_gpu(comm):
    with Gpu(comm.device) as gpu:
        address = gpu.upload(values_of(comm.rank), managed=True)
        x = Producer(gpu, address, (3, 2), np.float32, managed=True)
        gpu.check(await comm.all_reduce(x), total_of(2))


@on_nccl(2)
async def test_types_that_numpy_lacks_keep_their_name(comm):
    with Arrays(comm, "aiocoll") as arrays:
        x = await arrays.make(np.full(4, comm.rank + 1, ml_dtypes.bfloat16))
        arrays.check(await comm.reduce_scatter(x), np.full(2, 3, ml_dtypes.bfloat16))


@on_nccl(2)
@pytest.mark.parametrize("kind", ["interface", "torch", "cupy"])
async def test_objects_hold_device_arrays(comm, kind):
    with Arrays(comm, kind) as arrays:
        mine = {"weights": await arrays.make(values_of(comm.rank)), "step": np.arange(comm.rank)}
        arrived = [await comm.broadcast_object(mine), *await comm.all_gather_object(mine)]
        for each, sender in zip(arrived, [0, 0, 1], strict=True):
            arrays.check(each["weights"], values_of(sender))
            assert each["step"].tolist() == list(range(sender)), each
            assert sender == comm.rank or type(each["weights"]) is arrays.result_type, each


@on_nccl(2)
@pytest.mark.parametrize("kind", ["interface", "torch"])
async def test_a_receive_cancelled_after_its_match_hands_its_message_on(comm, kind):
    with Arrays(comm, kind) as arrays:
        for donor_has_out, heir_has_out in [(0, 0), (0, 1), (1, 0), (1, 1)]:
            messages = [values_of(1), values_of(2)]
            if comm.rank == 0:
                sends = [comm.send(await arrays.make(each), 1) for each in messages]
                await comm.barrier()
                await asyncio.gather(*sends)
                continue
            first, second = [await arrays.make(values_of(9)) for _ in range(2)]
            await comm.barrier()
            donor = comm.recv(0, out=first if donor_has_out else None)
            task = asyncio.create_task(donor)
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task
            with pytest.raises(aiocoll.ClosedError, match="consumed nothing"):
                await donor
            # Its `out` is the user's again.
            arrays.copy_on(stream := arrays.stream(), first, await arrays.make(values_of(9)))
            heir = comm.recv(0, out=second if heir_has_out else None, stream=stream)
            arrays.check(await heir, messages[0])
            arrays.check(await comm.recv(0), messages[1])


@on_nccl(2)
async def test_an_array_is_held_until_its_work_is_done(comm):
    """A caching allocator would hand a dropped array's memory to someone else at once."""
    with Arrays(comm, "interface") as arrays, comm.channel("go") as go:
        x = await arrays.make(values_of(comm.rank))
        if comm.rank == 1:
            await go.barrier()
            arrays.check(await comm.all_reduce(x), total_of(2))
            await comm.barrier()
            return
        alive = weakref.ref(x)
        comm.all_reduce(x)
        del x
        gc.collect()
        assert alive() is not None, "it was dropped before its operation ran"
        await go.barrier()
        await comm.barrier()
        while alive() is not None:
            await asyncio.sleep(0.01)


@on_nccl(1, 2)
@pytest.mark.parametrize("kind", ["interface", "dlpack", "torch"])
async def test_a_device_scalar_is_read_when_the_operation_runs(comm, kind):
    with Arrays(comm, kind) as arrays:
        stream = arrays.stream()
        x = await arrays.make(values_of(comm.rank))
        factor = await arrays.make(np.float32([comm.rank + 2]))
        scalar = await arrays.make(np.float32([0]))
        arrays.delay(stream)
        arrays.copy_on(stream, scalar, factor)
        await comm.all_reduce(x, op=aiocoll.PreMulSum(scalar), stream=stream)
        arrays.check(x, sum((rank + 2) * values_of(rank) for rank in range(comm.size)))
        with pytest.raises(TypeError, match="scalar has dtype float64, but x has float32"):
            comm.all_reduce(x, op=aiocoll.PreMulSum(await arrays.make(np.float64([1]))))


@on_nccl(2)
async def test_what_would_fault_the_gpu_is_refused_in_the_call(comm):
    with Gpu(comm.device) as gpu:
        address, on_host = gpu.upload(values_of(comm.rank)), np.zeros(4, np.float32)
        for x, message in [
            (Interface(address, (3,), "f4", strides=(8,)), "x is a strided device array"),
            (Interface(address + 2, (3,), "f4"), "not aligned to 4 bytes"),
            (Interface(on_host.ctypes.data, (4,), "f4"), "x is not memory that CUDA knows"),
            (Interface(address, (3,), "f4", data=(address, True)), "x is read-only"),
            (types.SimpleNamespace(__dlpack__=0, __dlpack_device__=lambda: (10, 0)), "type 10"),
        ]:
            with pytest.raises(ValueError, match=message):
                comm.all_reduce(x)
        gpu.check(await comm.all_reduce(Interface(address, (3, 2), "f4")), total_of(2))


@pytest.mark.standins
@on_nccl(1)
async def test_an_array_on_another_gpu_is_refused(comm):
    with Gpu(5) as other:
        address = other.allocate(8)
        for x in Interface(address, (2,), "f4"), Producer(other, address, (2,), "f4"):
            with pytest.raises(ValueError, match="x is on GPU 5, but this rank uses GPU 0"):
                comm.all_reduce(x)
