import pytest

from tests.hosts.cluster import Cluster


def pytest_configure(config):
    config.addinivalue_line("markers", "launchers: slow, or needs Ray or Open MPI")


@pytest.fixture
def cluster():
    with Cluster(2) as cluster:
        yield cluster
