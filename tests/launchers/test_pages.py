"""Runs the programs in the pages on hosts, launchers and migrating."""

import contextlib
import io
import os
import re

import pytest

from tests.harness import pool_for
from tests.harness.pool import ROOT

PROGRAMS = {
    f"{page}-{number}": source
    for page in ("hosts", "launchers", "migrating")
    for number, source in enumerate(
        re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)
    )
}


def run_program(rank, name):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(PROGRAMS[name], {"__name__": "__main__"})
    return output.getvalue()


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_prints_what_the_page_says(name):
    printed = "".join(pool_for("gloo").run(run_program, 4, name, connect=False))
    assert printed.splitlines() == re.findall("# prints: (.*)", PROGRAMS[name])
