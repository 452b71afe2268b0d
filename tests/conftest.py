import os

import pytest

from tests.harness import pool

# Tests choose their own ranks, whatever started pytest.
for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT", "AIOCOLL_BACKEND"):
    os.environ.pop(name, None)
# Ranks outnumber cores, and idle BLAS threads spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(params=pool.backends())
def ranks(request):
    """A `Pool` on each backend in turn, for tests that look at what the ranks return."""
    return pool.pool_for(request.param)


def pytest_sessionfinish():
    pool.close_pools()
