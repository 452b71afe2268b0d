"""Slurm is not run. These are the output variables of srun(1), with values as it describes them."""

import os
import socket

import pytest

import aiocoll
from tests.contract.checks import assert_works, raises
from tests.harness import pool_for

OURS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")


def become(variables):
    """Swap the harness's variables for a launcher's, and return those that were removed."""
    removed = {name: os.environ.pop(name) for name in OURS}
    os.environ.update({name: str(value) for name, value in variables.items()})
    return removed


def batch_script():
    return {
        "SLURM_JOB_ID": os.environ["MASTER_PORT"],
        "SLURM_NNODES": 3,
        "SLURM_NTASKS": 24,
        "SLURM_PROCID": 0,
        "SLURM_LOCALID": 0,
    }


def task(rank, size, *, local_rank, nodes=1, step=0):
    return batch_script() | {
        "SLURM_STEP_ID": step,
        "SLURM_STEP_NUM_NODES": nodes,
        "SLURM_STEP_NUM_TASKS": size,
        "SLURM_PROCID": rank,
        "SLURM_LOCALID": local_rank,
    }


async def place():
    async with aiocoll.connect(connect_timeout=30) as comm:
        await assert_works(comm)
        return comm.rank, comm.size, comm.device


async def be_in_one_of_two_steps(process):
    rank = process % 2
    # The second step is as under --mpi=pmi2.
    pmi = {"PMI_RANK": rank, "PMI_SIZE": 2} if process >= 2 else {}
    become(task(rank, 2, local_rank=rank, step=process // 2) | pmi)
    return await place()


def test_steps_on_one_node_need_no_address_and_keep_apart():
    places = pool_for("nccl").run(be_in_one_of_two_steps, 4, connect=False)
    assert places == [(0, 2, 0), (1, 2, 1)] * 2


async def be_on_two_nodes(rank):
    removed = become(task(rank, 2, local_rank=3 - rank, nodes=2))
    with raises(ValueError, "several hosts", "MASTER_ADDR", "MASTER_PORT", "scontrol"):
        aiocoll.connect()
    os.environ.update({name: removed[name] for name in ("MASTER_ADDR", "MASTER_PORT")})
    return await place()


def test_a_step_on_two_nodes_says_what_to_set_and_takes_the_gpus_of_its_local_ranks():
    assert pool_for("nccl").run(be_on_two_nodes, 2, connect=False) == [(0, 2, 3), (1, 2, 2)]


def be_no_task(rank, extra):
    become(batch_script() | extra)
    with raises(ValueError, "does not know its size"):
        aiocoll.connect()


@pytest.mark.parametrize("extra", [{}, {"SLURM_STEP_ID": 2**32 - 6}])
def test_a_script_or_shell_outside_srun_is_no_rank(extra):
    pool_for("shm").run(be_no_task, 1, extra, connect=False)


async def be_under_two_launchers(rank):
    os.environ.update({name: str(value) for name, value in task(0, 1, local_rank=0).items()})
    return await place()


def test_a_launcher_that_runs_under_srun_wins():
    assert pool_for("nccl").run(be_under_two_launchers, 2, connect=False) == [(0, 2, 0), (1, 2, 1)]


def call_this_host_by_name(rank):
    os.environ.update(MASTER_ADDR=socket.gethostname(), LOCAL_WORLD_SIZE="2")
    with aiocoll.connect() as comm:
        return comm.address.partition(":")[0]


def test_a_job_on_one_host_stays_on_loopback():
    assert pool_for("shm").run(call_this_host_by_name, 2, connect=False) == ["127.0.0.1"] * 2
