"""Run the body of a test in a new process, on the stand-ins."""

import contextlib
import faulthandler
import functools
import importlib
import inspect
import os
import pickle
import signal
import subprocess
import sys
import tempfile

from . import SOURCES, control, environment

TIME_LIMIT = 30


def start(function, /, *args, **kwargs) -> subprocess.Popen:
    """Call `function` in a peer process, from a process that is on the stand-ins already."""
    return subprocess.Popen(_command(function, args, kwargs))


def run(function, /, *args, variables, **kwargs) -> tuple[int, str]:
    """Call `function` with extra environment `variables`; return the exit status and output.

    The process fails if it leaves a violation behind, and its peers end with it.
    """
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(
            _command(function, args, kwargs),
            cwd=SOURCES.parents[1],
            env=os.environ | variables,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(TIME_LIMIT)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        return process.returncode, output.read()


def on_standins(**settings):
    """Make a test run in its own process, started with `environment(**settings)`.

    A test parameter named `nccl_version` is a setting too.
    """

    def decorate(body):
        @functools.wraps(body)
        def test(**parameters):
            posed = {"nccl_version": parameters.get("nccl_version")}
            status, output = run(body, variables=environment(**posed | settings), **parameters)
            assert status == 0, output

        return test

    return decorate


def _command(function, args, kwargs) -> list[str]:
    call = pickle.dumps((function.__module__, function.__name__, args, kwargs))
    return [sys.executable, "-m", __spec__.name, call.hex()]


def _main() -> None:
    faulthandler.dump_traceback_later(TIME_LIMIT - 2)
    module, name, args, kwargs = pickle.loads(bytes.fromhex(sys.argv[1]))
    inspect.unwrap(getattr(importlib.import_module(module), name))(*args, **kwargs)
    assert not control.violations(), control.violations()


if __name__ == "__main__":
    _main()
