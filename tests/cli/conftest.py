import functools

import pytest

from tests.cli.jobs import write_script


@pytest.fixture
def script(tmp_path):
    return functools.partial(write_script, tmp_path)
