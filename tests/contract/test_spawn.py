"""`spawn`."""

import os
import traceback

import pytest

import aiocoll
from tests import standins
from tests.contract import spawned
from tests.contract.checks import raises
from tests.harness import backends


def use_backend(monkeypatch, backend):
    variables = standins.environment() if backend == "nccl" else {}
    for name, value in (variables | {"AIOCOLL_BACKEND": backend}).items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("backend", backends())
def test_results_come_back_by_rank_from_new_processes(monkeypatch, backend):
    use_backend(monkeypatch, backend)
    before = dict(os.environ)
    results = aiocoll.spawn(spawned.describe, 3, 10, "label")
    assert [each[:-1] for each in results] == [(n, 3, backend, 60, "label") for n in range(3)]
    assert len({os.getpid(), *(each[-1] for each in results)}) == 4
    assert dict(os.environ) == before


@pytest.mark.parametrize(
    ("how", "kind", "words"),
    [
        ("raise", KeyError, ["on purpose", "rank 1", "misbehave"]),
        ("die", aiocoll.PeerLostError, ["rank 1"]),
        ("return what cannot be pickled", TypeError, ["pickle", "rank 1"]),
    ],
)
def test_the_first_cause_is_raised_and_no_process_is_left(monkeypatch, tmp_path, how, kind, words):
    use_backend(monkeypatch, "shm")
    with pytest.raises(kind) as caught:
        aiocoll.spawn(spawned.misbehave, 2, how, tmp_path)
    report = "".join(traceback.format_exception(caught.value))
    assert [word for word in words if word not in report] == []
    processes = [path.name for path in tmp_path.iterdir()]
    assert len(processes) == 2 and not any(os.path.exists(f"/proc/{pid}") for pid in processes)


def test_bad_arguments_are_refused_before_anything_starts():
    async def local(comm):
        pass

    with raises(TypeError, "fn", "async"):
        aiocoll.spawn(use_backend, 2)
    with raises(TypeError, "fn", "module"):
        aiocoll.spawn(local, 2)
    with raises(ValueError, "n", 0):
        aiocoll.spawn(spawned.describe, 0)
    with raises(TypeError, "n", 2.0):
        aiocoll.spawn(spawned.describe, 2.0)
