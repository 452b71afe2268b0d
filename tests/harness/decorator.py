"""Turns a function for one rank into a test."""

import inspect

import pytest

from tests.harness import pool

ALL_LOOPS = ("asyncio", "uvloop", "trio")


def on_ranks(*sizes, loops=("asyncio",), backends=None, **options):
    """Run `test(comm, ...)` on each number of ranks, on each loop and backend.

    Further parameters come from `pytest.mark.parametrize`. `backends` narrows the usual ones, and
    `options` are those of `Pool.run`.
    """
    chosen = [each for each in pool.backends() if backends is None or each in backends]

    def decorate(function):
        extra = list(inspect.signature(function).parameters)[1:]

        def test(backend, size, loop, **given):
            arguments = [given[name] for name in extra]
            pool.pool_for(backend).run(function, size, *arguments, loop=loop, **options)

        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        names = ["backend", "size", "loop", *extra]
        test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        test.__name__, test.__doc__ = function.__name__, function.__doc__
        test.pytestmark = list(getattr(function, "pytestmark", []))
        test.on_each_rank = function
        for name, values in (("loop", loops), ("size", sizes), ("backend", chosen)):
            test = pytest.mark.parametrize(name, values)(test)
        return test

    return decorate
