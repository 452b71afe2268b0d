"""Takes the Python blocks out of the documentation, so that tests run what readers see."""

import ast
import inspect
import re

from tests.harness.pool import ROOT


def blocks_of(page):
    """Return the Python blocks of a page, such as "docs/guide.md", by their nearest heading."""
    blocks, heading = {}, None
    parts = r"^#+ ([^\n]*)|^```(\w*)\n(.*?)^```"
    for title, language, source in re.findall(parts, (ROOT / page).read_text(), re.M | re.S):
        heading = title or heading
        if language == "python":
            assert heading not in blocks, f"{page} has two Python blocks under {heading!r}"
            blocks[heading] = source
    return blocks


def promised_by(program):
    """Return the lines that a whole program says it prints."""
    return re.findall("# prints: (.*)", program)


async def run_fragment(source, /, **names):
    """Run a block that may await, given the names that it takes for granted. Return all names."""
    code = compile(source, "<documentation>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if inspect.iscoroutine(started := eval(code, names)):
        await started
    return names
