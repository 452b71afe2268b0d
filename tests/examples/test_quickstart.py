import pytest

from tests import standins
from tests.cli.jobs import aiocoll
from tests.harness.pool import ROOT


@pytest.mark.parametrize(("backend", "size"), [("shm", 1), ("shm", 4), ("nccl", 3)])
def test_quickstart(backend, size):
    env = standins.environment() if backend == "nccl" else {"AIOCOLL_BACKEND": backend}
    job = aiocoll("run", "-n", size, ROOT / "examples/quickstart.py", env=env)
    total = size * (size + 1) // 2
    assert job.err == ""
    assert set(job.lines) >= {
        *(f"[{rank}] rank {rank} of {size} on {backend}" for rank in range(size)),
        f"[0] all_reduce: [{total}. {total}. {total}. {total}.]",
        f"[0] received from rank: {size - 1}",
        f"[0] channels: {[size, 2 * size, 3 * size]}",
        f"[0] objects: {[{'rank': rank} for rank in range(size)]}",
    }
