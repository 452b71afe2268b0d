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


def pytest_collection_modifyitems(config, items):
    """A rank that these kill has to import PyTorch anew. tests/hosts has Gloo's faults too."""
    if os.environ.get("AIOCOLL_TEST_THOROUGH") or os.environ.get("AIOCOLL_TEST_BACKENDS"):
        return
    costly = ("tests/faults/", "tests/pipeline/")
    left_out = {item for item in items if item.nodeid.startswith(costly) and _is_on_gloo(item)}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def _is_on_gloo(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return "gloo" in (parameters.get("backend"), parameters.get("ranks"))


def pytest_sessionfinish():
    pool.close_pools()
