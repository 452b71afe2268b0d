import pytest

from tests.harness import pool_for


def pytest_configure(config):
    config.addinivalue_line("markers", "standins: needs the stand-ins, so not for a real GPU")


@pytest.fixture
def nccl_ranks():
    return pool_for("nccl")
