"""Runs tests on real ranks. See `on_ranks`, and the `ranks` fixture in tests/conftest.py."""

from tests.harness.decorator import ALL_LOOPS, on_ranks
from tests.harness.pool import Pool, backends, pool_for

__all__ = ["ALL_LOOPS", "Pool", "backends", "on_ranks", "pool_for"]
