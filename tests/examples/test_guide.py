"""Runs the programs in docs/guide.md."""

import re

import pytest

from tests.cli.jobs import aiocoll
from tests.harness.pool import ROOT

PROGRAMS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guide.md").read_text(), re.DOTALL)


@pytest.mark.parametrize("source", PROGRAMS, ids=range(len(PROGRAMS)))
def test_a_program_prints_what_the_guide_says(source, tmp_path):
    (path := tmp_path / "program.py").write_text(source)
    job = aiocoll("run", "-n", 2, path, env={"AIOCOLL_BACKEND": "shm"})
    assert {line[4:] for line in job.lines} == set(re.findall("# prints: (.*)", source))
