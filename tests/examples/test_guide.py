"""Runs the programs in docs/guide.md."""

import pytest

from tests.cli.jobs import aiocoll
from tests.examples.pages import blocks_of, promised_by

PROGRAMS = blocks_of("docs/guide.md")


@pytest.mark.parametrize("source", PROGRAMS.values(), ids=PROGRAMS)
def test_a_program_prints_what_the_guide_says(source, tmp_path):
    (path := tmp_path / "program.py").write_text(source)
    job = aiocoll("run", "-n", 2, path, env={"AIOCOLL_BACKEND": "shm"})
    assert {line[4:] for line in job.lines} == set(promised_by(source))
