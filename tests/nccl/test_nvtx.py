"""Launches show as ranges in a profiler, through NVIDIA's own NVTX library."""

import os
import re
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np

import aiocoll
from aiocoll._backends.nccl import nvtx
from tests import standins
from tests.standins import processes


def launch_three():
    with aiocoll.connect(size=1, backend="nccl") as comm:
        comm.all_reduce(np.ones(2)).wait()
        comm.all_to_all(np.ones(2)).wait()
        with comm.group() as group:
            group.broadcast(np.ones(2))
            group.all_gather(np.ones(2))
        group.wait()


def test_each_launch_is_a_range_named_for_its_operation(tmp_path):
    profiler, source = tmp_path / "profiler.so", Path(__file__).with_name("profiler.c")
    includes = [f"-isystem{path}" for path in standins.nvidia_include_dirs()]
    subprocess.run(["cc", "-shared", "-fPIC", *includes, source, "-o", profiler], check=True)
    variables = standins.environment() | {"NVTX_INJECTION64_PATH": str(profiler)}
    status, output = processes.run(launch_three, variables=variables)
    assert status == 0, output
    ranges = re.findall(r"^range (.*)", output, re.MULTILINE)
    assert ranges[::2] == ["aiocoll.all_reduce", "aiocoll.all_to_all", "aiocoll.group"]
    assert ranges[1::2] == ["ends"] * 3


def test_a_profiler_without_the_library_gets_advice(caplog):
    with (
        mock.patch.dict(os.environ, NVTX_INJECTION64_PATH="profiler.so"),
        mock.patch.object(nvtx, "_LIBRARIES", ["libabsent.so"]),
    ):
        assert nvtx.functions.__wrapped__() == (0, 0)
    assert "pip install nvidia-nvtx" in caplog.text
