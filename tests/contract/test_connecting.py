"""Connecting: in each manner, without blocking the loop, and with a clear error if it cannot."""

import asyncio
import contextlib
import gc
import itertools
import os
import socket
from unittest import mock

import anyio
import numpy as np
import pytest

import aiocoll
from aiocoll._control import rendezvous
from aiocoll._control.kv_store import KvClient
from aiocoll._control.messages import KeyValue
from tests.contract.checks import (
    assert_equal,
    assert_filled,
    assert_works,
    block_until,
    during,
    meet_by_files,
    own,
    raises,
    triangle,
    until,
)
from tests.harness import ALL_LOOPS, backends, gpu, pool_for
from tests.harness.leaks import holdings


@pytest.fixture
def any_ranks():
    """For what happens before a backend is chosen."""
    return pool_for(backends()[0])


def launcher_address():
    return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


async def connect_in_every_manner(rank):
    async with aiocoll.connect() as comm:
        await assert_works(comm)
    with aiocoll.connect() as comm:
        assert_filled(comm.all_reduce(own(comm)).wait(), 3)
    async with aiocoll.connect(size=1) as alone:
        assert_equal((alone.rank, alone.size), (0, 1))
        await assert_works(alone)
    address = "{}:{}".format(*launcher_address())
    os.environ.update(RANK="7", WORLD_SIZE="9", MASTER_PORT="0")
    comm = await aiocoll.connect(address, rank=rank, size=2)
    assert_equal((comm.rank, comm.size, comm.address), (rank, 2, address))
    assert_equal(comm.backend, os.environ["AIOCOLL_BACKEND"])
    await assert_works(comm)
    await comm.aclose()


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_one_address_serves_one_communicator_after_another(ranks, loop):
    ranks.run(connect_in_every_manner, 2, loop=loop, connect=False)


async def join_late(rank, late, folder):
    async def tick():
        for _ in range(20):
            await anyio.sleep(0.001)
        (folder / "ticked").touch()

    async with anyio.create_task_group() as tasks:
        if rank == late:
            await until((folder / "ticked").exists)
        else:
            tasks.start_soon(tick)
        async with aiocoll.connect() as comm:
            await assert_works(comm)


@pytest.mark.parametrize(("loop", "late"), [("asyncio", 0), ("uvloop", 1), ("trio", 1)])
def test_the_loop_runs_while_a_rank_is_late_to_connect(ranks, loop, late, tmp_path):
    ranks.run(join_late, 2, late, tmp_path, loop=loop, connect=False)


async def cancel_connecting(rank, folder):
    for patience in (0, 0.001, 0.05):
        with anyio.move_on_after(patience) as scope:
            await aiocoll.connect(size=3)
        assert scope.cancelled_caught
        if rank == 0:
            socket.create_server(launcher_address()).close()
    await meet_by_files(folder, rank, 2)
    async with aiocoll.connect() as comm:
        await assert_works(comm)


@pytest.mark.parametrize("loop", ALL_LOOPS)
def test_cancelling_connect_frees_the_port_for_another_attempt(ranks, loop, tmp_path):
    ranks.run(cancel_connecting, 2, tmp_path, loop=loop, connect=False)


async def come_again_before_the_bye_is_read(rank, times, folder):
    says_bye, greet, hellos = rendezvous._says_bye, rendezvous.Coordinator._greet, itertools.count()

    def has_heard(hello):
        return (folder / f"hello {hello}").exists

    async def be_slow_to_read(wire):
        await until(has_heard(1))
        return await says_bye(wire)

    async def note_and_greet(*args):
        (folder / f"hello {next(hellos)}").touch()
        await greet(*args)

    for attempt in range(times * (rank == 1)):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_connect_with, 3)
            await until(has_heard(attempt))
            tasks.cancel_scope.cancel()
    if rank == 2:
        await until(has_heard(times))
    with (
        mock.patch.object(rendezvous, "_says_bye", be_slow_to_read),
        mock.patch.object(rendezvous.Coordinator, "_greet", note_and_greet),
    ):
        async with aiocoll.connect() as comm:
            await assert_works(comm)


@pytest.mark.parametrize("times", [1, 2])
def test_a_rank_that_gives_up_and_comes_again_is_not_its_own_duplicate(any_ranks, times, tmp_path):
    any_ranks.run(come_again_before_the_bye_is_read, 3, times, tmp_path, connect=False)


async def come_as_rank_0_gives_up(rank, folder):
    gather = rendezvous.Coordinator.gather

    async def be_slow_to_close(coordinator):
        try:
            (folder / "waiting").touch()
            await gather(coordinator)
        finally:
            (folder / "cancelled").touch()
            await asyncio.sleep(0.3)

    with mock.patch.object(rendezvous.Coordinator, "gather", be_slow_to_close):
        if rank == 0:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_connect_with, 3)
                await until((folder / "waiting").exists)
                tasks.cancel_scope.cancel()
            return
    await until((folder / "cancelled").exists)
    with raises(aiocoll.OperationTimeoutError, "rank 0"):
        await aiocoll.connect(size=3, connect_timeout=0.6)


async def _connect_with(size):
    await aiocoll.connect(size=size)


def test_a_rank_0_that_has_just_stopped_waiting_is_not_called_dead(tmp_path):
    pool_for("shm").run(come_as_rank_0_gives_up, 2, tmp_path, connect=False)


async def cancel_at_every_stage(rank):
    """The harness then looks for what was left behind."""
    patience, connected = 0.0002, False
    while not connected:
        with anyio.move_on_after(patience := 1.4 * patience):
            async with aiocoll.connect_all(usable_devices(2)):
                connected = True


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_connect_may_be_cancelled_at_any_stage(ranks, loop):
    ranks.run(cancel_at_every_stage, 1, loop=loop, connect=False)


async def cancel_while_giving_up(rank):
    """As when a rank has heard of its peer's cancellation just before its own."""
    ask, aclose, waiting = KvClient._ask, KvClient.aclose, []

    async def wait_in_vain(client, pair):
        if pair.value is None:
            waiting.append(client)
            pair = KeyValue("never set", None)
        return await ask(client, pair)

    async def be_cancelled_again(client):
        asyncio.current_task().cancel()
        await aclose(client)

    async def connect():
        await aiocoll.connect_all(range(2))

    with mock.patch.multiple(KvClient, _ask=wait_in_vain, aclose=be_cancelled_again):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(connect)
            await until(lambda: waiting)
            tasks.cancel_scope.cancel()
    await until(lambda: all(client._wire.socket.fileno() == -1 for client in waiting))


@pytest.mark.parametrize("backend", [each for each in backends() if each in ("ucx", "gloo")])
def test_a_connect_that_is_cancelled_while_it_gives_up_closes_its_sockets(backend):
    pool_for(backend).run(cancel_while_giving_up, 1, connect=False)


def usable_devices(count):
    return range(min(count, gpu.count()) if os.environ["AIOCOLL_BACKEND"] == "nccl" else count)


async def drive_all_ranks(rank):
    async with aiocoll.connect_all(devices := usable_devices(3)) as comms:
        size = len(devices)
        assert_equal([(comm.rank, comm.size) for comm in comms], [(n, size) for n in devices])
        if comms[0].backend == "nccl":
            assert_equal([comm.device for comm in comms], list(devices))
        for length in (1, 300_000):
            for work in [comm.all_reduce(own(comm, length)) for comm in comms]:
                assert_filled(await work, triangle(size))
        send = comms[0].send_object([np.arange(3)], size - 1)
        assert_equal((await comms[-1].recv_object(0))[0].tolist(), [0, 1, 2])
        await send
        unawaited = [comm.all_reduce(own(comm)) for comm in comms]
    for comm, work in zip(comms, unawaited, strict=True):
        assert_filled(work.result(), triangle(size))
        with raises(aiocoll.ClosedError):
            await comm.barrier()

    with raises(KeyError), aiocoll.connect_all(devices) as comms:
        stranded = comms[0].recv(size - 1)
        raise KeyError
    with raises(aiocoll.AiocollError, "KeyError"):
        await stranded


def test_connect_all_gives_one_process_a_rank_for_each_device(ranks):
    ranks.run(drive_all_ranks, 1, connect=False)


def test_with_no_launcher_the_error_says_how_to_launch():
    for arguments in ({}, {"size": 2}, {"size": 2, "rank": 0}, {"address": "127.0.0.1:1"}):
        with raises(ValueError, "aiocoll run", "size=1"):
            aiocoll.connect(**arguments)


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"size": 0}, ValueError, ["size", 0]),
        ({"size": 1.0}, TypeError, ["size", 1.0]),
        ({"size": 10**6, "rank": 0}, ValueError, ["limit", "ranks"]),
        ({"rank": 1}, ValueError, ["rank", 1]),
        ({"rank": -1}, ValueError, ["rank", -1]),
        ({"address": "127.0.0.1"}, ValueError, ["address", "host:port"]),
        ({"address": "127.0.0.1:70000"}, ValueError, ["address", 70000]),
        ({"address": ("127.0.0.1", 1)}, TypeError, ["address", "host:port"]),
        ({"backend": "mpi"}, ValueError, ["backend", "mpi", "shm"]),
        ({"ordering": "any"}, ValueError, ["ordering", "any", "direct"]),
        ({"device": -1}, ValueError, ["device", -1]),
        ({"token": 5}, TypeError, ["token"]),
        ({"timeout": -1}, ValueError, ["timeout", -1]),
        ({"connect_timeout": float("nan")}, ValueError, ["connect_timeout", "nan"]),
        ({"peer_timeout": 0}, ValueError, ["peer_timeout", 0]),
        ({"stall_timeout": "long"}, TypeError, ["stall_timeout", "long"]),
    ],
    ids=str,
)
def test_a_bad_argument_to_connect_is_named_in_the_call(arguments, kind, words):
    with raises(kind, *words):
        aiocoll.connect(**{"size": 1} | arguments)


def test_a_bad_variable_is_named(monkeypatch):
    for name, value in {"WORLD_SIZE": "two", "AIOCOLL_BACKEND": "mpi"}.items():
        with monkeypatch.context() as patch, during(name), raises(ValueError, name, value):
            patch.setenv(name, value)
            aiocoll.connect(size=1)


async def error_of_connect(rank, arguments, folder):
    # Rank 0 waits only a moment to tell those who are still starting.
    await meet_by_files(folder, rank, len(arguments))
    with pytest.raises(aiocoll.AiocollError) as caught, aiocoll.connect(**arguments[rank]):
        pass
    return caught.value


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([{}, {"rank": 1}, {"rank": 1}], ["two processes", "rank 1"]),
        ([{}, *[{"rank": 1}] * 3], ["two processes", "rank 1"]),
        ([{"size": 2}, {"size": 2, "ordering": "direct"}], ["ordering", "direct", "rank 1"]),
        ([{"size": 3}, {"size": 2}, {"size": 3}], ["size", 2, 3, "rank 1"]),
    ],
    ids=["a duplicate rank", "three of one rank", "orderings", "sizes"],
)
def test_every_rank_of_a_bad_launch_is_told_the_cause(any_ranks, arguments, words, tmp_path):
    for error in any_ranks.run(
        error_of_connect, len(arguments), arguments, tmp_path, connect=False
    ):
        with raises(aiocoll.MismatchError, *words):
            raise error


@pytest.mark.skipif("nccl" not in backends(), reason="needs two backends that both work")
def test_ranks_that_name_different_backends_are_told(tmp_path):
    arguments = [{"backend": "shm"}, {"backend": "nccl"}]
    for error in pool_for("nccl").run(error_of_connect, 2, arguments, tmp_path, connect=False):
        with raises(aiocoll.MismatchError, "shm", "nccl", "rank 1"):
            raise error


def test_a_rank_that_never_comes_is_named(any_ranks, tmp_path):
    # The second to give up is told by the first.
    arguments = [{"size": 4, "rank": 0, "connect_timeout": 1}, {"size": 4, "rank": 2}]
    for error in any_ranks.run(error_of_connect, 2, arguments, tmp_path, connect=False):
        with raises(aiocoll.OperationTimeoutError, "1, 3"):
            raise error
        assert list(error.missing) == [1, 3]

    arguments = [{"size": 2, "rank": 1, "connect_timeout": 0.05}]
    (error,) = any_ranks.run(error_of_connect, 1, arguments, tmp_path, connect=False)
    with raises(TimeoutError, "rank 0", "127.0.0.1"):
        raise error
    assert list(error.missing) == [0]


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        port = squatter.getsockname()[1]
        with raises(aiocoll.AiocollError, port, "taken"):
            aiocoll.connect(f"127.0.0.1:{port}", rank=0, size=2, backend="shm").wait()


def be_rank_zero_twice(rank, folder):
    """Whichever comes second is refused, and then joins as the rank that was missing."""
    try:
        comm = aiocoll.connect(rank=0).wait()
    except aiocoll.AiocollError as error:
        (folder / "error").write_text(str(error))
        comm = aiocoll.connect(rank=1).wait()
    with comm:
        block_until((folder / "error").exists)
        assert_filled(comm.all_reduce(own(comm)).wait(), 3)


def test_a_second_rank_zero_is_told_of_the_first(any_ranks, tmp_path):
    any_ranks.run(be_rank_zero_twice, 2, tmp_path, connect=False)
    assert "two processes were given rank 0" in (tmp_path / "error").read_text()


def ask_for_a_gpu_that_is_not_there(rank):
    with raises(aiocoll.BackendUnavailableError):
        aiocoll.connect(backend="nccl", device=10_000 if rank else None).wait()
    del os.environ["AIOCOLL_BACKEND"]
    with aiocoll.connect(device=10_000 if rank else None) as comm:
        assert_filled(comm.all_reduce(own(comm)).wait(), 3)
        return comm.backend


def test_a_named_backend_never_falls_back_but_auto_does_on_all_ranks_alike(ranks):
    assert ranks.run(ask_for_a_gpu_that_is_not_there, 2, connect=False) == ["shm", "shm"]


def holds_nothing():
    gc.collect()
    return not holdings()


def connect_over_and_over(rank):
    def descriptors_after(times):
        for time in range(times):
            with contextlib.suppress(KeyError, aiocoll.PeerLostError), aiocoll.connect() as comm:
                comm.all_gather_object(comm.empty(1, int).wait()).wait()
                if time % 2:
                    comm.barrier().wait()
                    raise KeyError
        del comm
        block_until(holds_nothing)
        gc.collect()  # what the last thread left as it ended
        return len(os.listdir("/proc/self/fd"))

    assert_equal(descriptors_after(2), descriptors_after(6))


def test_connecting_over_and_over_uses_up_no_descriptors(ranks):
    ranks.run(connect_over_and_over, 2, connect=False)
