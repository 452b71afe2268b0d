"""What each launcher's variables say about this process."""

import contextlib
import hashlib
import os
import socket
import struct
from typing import NamedTuple


class Launch(NamedTuple):
    rank: int | None = None
    size: int | None = None
    local_rank: int | None = None
    on_one_host: bool = False
    job: str | None = None  # names the job among those on this host
    how_to_pass: str = ""  # the variables that give an address


def integer(name: str) -> int | None:
    if not (text := os.environ.get(name)):
        return None
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"the variable {name} is {text!r}, which is not an integer") from None


def _from(rank: str, size: str, local_rank: str, local_size: str) -> Launch:
    count = integer(size)
    on_one_host = count is not None and count == integer(local_size)
    return Launch(integer(rank), count, integer(local_rank), on_one_host)


def _hydra_proxy() -> int:
    """MPICH names no job, but one proxy starts all its ranks of a host and holds their sockets."""
    if (fd := integer("PMI_FD")) is not None:
        with contextlib.suppress(OSError), socket.fromfd(fd, socket.AF_UNIX, 0) as pmi:
            credentials = pmi.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            return int(struct.unpack("iII", credentials)[0]) or os.getppid()
    return os.getppid()


def detect() -> Launch:
    """The innermost launcher wins: torchrun may run under mpiexec, and either under Slurm."""
    variables = os.environ
    if variables.get("RANK") or variables.get("WORLD_SIZE"):
        return _from("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    if "OMPI_COMM_WORLD_RANK" in variables:
        names = (f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
        job = variables.get("PMIX_NAMESPACE") or variables.get("OMPI_MCA_ess_base_jobid")
        return _from(*names)._replace(
            job=f"openmpi/{job or os.getppid()}",
            how_to_pass="mpiexec -x MASTER_ADDR=host -x MASTER_PORT=29500 -x AIOCOLL_TOKEN",
        )
    # A batch script has SLURM_PROCID too, but is no rank: only the tasks of a step are.
    under_srun = "SLURM_PROCID" in variables and "SLURM_STEP_NUM_TASKS" in variables
    if "PMI_RANK" in variables and ("MPI_LOCALRANKID" in variables or not under_srun):
        return _from("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")._replace(
            job=f"mpich/{_hydra_proxy()}",
            how_to_pass="mpiexec -genv MASTER_ADDR host -genv MASTER_PORT 29500",
        )
    if under_srun:
        return Launch(
            integer("SLURM_PROCID"),
            integer("SLURM_STEP_NUM_TASKS"),
            integer("SLURM_LOCALID"),
            integer("SLURM_STEP_NUM_NODES") == 1,
            f"slurm/{variables.get('SLURM_JOB_ID')}.{variables.get('SLURM_STEP_ID')}",
            'export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1) '
            "MASTER_PORT=29500",
        )
    return Launch(local_rank=integer("LOCAL_RANK"))


def socket_name(job: str) -> str:
    return f"@aiocoll-{hashlib.blake2b(f'{os.getuid()}/{job}'.encode(), digest_size=8).hexdigest()}"


def is_on_first_host(rank: int) -> bool:
    """True only if the launcher shows that `rank` shares rank 0's host."""
    launch = detect()
    return launch.rank == launch.local_rank == rank


def agent_holds_the_port() -> bool:
    """torchrun keeps a store of its own at MASTER_PORT."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
