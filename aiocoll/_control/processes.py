"""What `spawn` and `aiocoll run` share about starting ranks."""

import ctypes
import os
import signal

from aiocoll._control.settings import Address

_PR_SET_PDEATHSIG = 1


def rank_variables(rank: int, size: int, address: Address, token: str) -> dict[str, str]:
    """Return the environment of one rank in a job on this host alone."""
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(size),
        "LOCAL_RANK": str(rank),
        "LOCAL_WORLD_SIZE": str(size),
        "MASTER_ADDR": address.host,
        "MASTER_PORT": str(address.port),
        "AIOCOLL_TOKEN": token,
        # Under torchrun, this would make the job take its own port for torchrun's store.
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }


def die_with_parent(parent: int) -> None:
    """In a child: have the kernel kill it when the thread that started it ends, however."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != parent:
        os.kill(os.getpid(), signal.SIGKILL)


def describe_exit(code: int) -> str:
    """Put a `returncode` into words that follow "rank 1"."""
    if code >= 0:
        return f"exited with status {code}"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"
