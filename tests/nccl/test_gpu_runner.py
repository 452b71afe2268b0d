"""What `make test-gpu` runs, rehearsed on stand-ins that pose as one GPU."""

import os
import subprocess
import sys

import pytest

from tests import standins
from tests.harness.pool import ROOT

PYTEST = "-m", "pytest", "-p", "tests.harness.gpu", "-p", "no:cacheprovider", "-v"


def python(*arguments, **variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("AIOCOLL_TEST")}
    done = subprocess.run(
        [sys.executable, *arguments],
        env=inherited | {"AIOCOLL_TEST_GPU": "1"} | variables,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=100,
    )
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize("command", [("-m", "tests.harness.gpu"), PYTEST], ids=["check", "pytest"])
def test_without_a_gpu_it_fails(command):
    status, output = python(*command, CUDA_VISIBLE_DEVICES="")
    assert status != 0
    assert "The GPU tests cannot run" in output


@pytest.mark.parametrize("version", ["2.27", "newest"])
def test_one_gpu_runs_two_ranks(version):
    status, output = python(
        *PYTEST,
        "tests/nccl/test_direct.py::test_every_operation_of_known_shape",
        "tests/nccl/test_direct.py::test_a_kernel_that_never_ends_is_given_stall_timeout",
        **standins.environment(devices=1, nccl_version=version),
    )
    assert status == 0, output
    assert output.count("-2-nccl] PASSED") == 2, output
    assert "2 passed, 8 deselected" in output
    assert "Ran on STAND-INS, not hardware, posing as 1 GPU(s)" in output
