"""Each object gets the classes that their names stand for now, whatever was sent before it."""

import contextlib
import dataclasses
import functools
import sys
import types
import uuid

import aiocoll
from tests.contract.checks import assert_equal, raises
from tests.contract.objects import having, looped_back
from tests.harness import on_ranks

SOURCE = """
import dataclasses

@dataclasses.dataclass
class Job:
    id: int

    @dataclasses.dataclass
    class Part:
        id: int
"""


def define(module):
    """As a reload does, or a notebook's cell that is run again."""
    exec(SOURCE, vars(module))


@contextlib.contextmanager
def imported(name):
    module = sys.modules[name] = types.ModuleType(name)
    try:
        define(module)
        yield module
    finally:
        del sys.modules[name]


@on_ranks(1, backends=["shm"])
async def test_a_class_that_is_defined_anew_replaces_the_old_one(comm):
    for _ in range(2):
        with imported("jobs") as jobs:
            for _ in range(2):
                values = [jobs.Job(1), jobs.Job.Part(2)]
                for value in values:
                    assert_equal(await looped_back(comm, value), value)
                define(jobs)
                for value in values:
                    with raises(TypeError, "obj[0] is a Job", "could not find by name"):
                        comm.send_object([value], 0)


@on_ranks(1, backends=["shm"])
async def test_a_class_that_is_no_longer_imported_is_refused(comm):
    with imported("jobs") as jobs:
        assert_equal(await looped_back(comm, jobs.Job(1)), jobs.Job(1))
        sending = comm.send_object(jobs.Job(1), 0)
    with raises(aiocoll.MismatchError, "jobs.Job", "has not imported"):
        await comm.recv_object(0)
    await sending


@on_ranks(2, backends=["shm"])
async def test_a_receiver_follows_the_senders_name_for_a_class(comm):
    with imported("old") as old, imported("new") as new:
        for kind in (new.Job, old.Job):
            if comm.rank == 1:
                old.Job = kind
            assert type(await comm.broadcast_object(old.Job(1))) is old.Job


@on_ranks(2, backends=["shm"])
async def test_registering_a_class_applies_to_the_next_object(comm):
    # A registration lasts as long as the process, which other tests share.
    with imported(await comm.broadcast_object(f"late_{uuid.uuid4().hex}")) as late:
        assert_equal(await comm.broadcast_object(late.Job(1)), late.Job(1))
        if comm.rank == 0:
            await comm.broadcast_object(late.Job(1))
            return
        aiocoll.register_type(late.Job, encode=dataclasses.astuple, decode=late.Job)
        with raises(aiocoll.MismatchError, "registered functions"):
            await comm.broadcast_object(None)


@dataclasses.dataclass
class Document:
    text: str

    @functools.cached_property
    def index(self):
        return None


class Closed:
    pass


def fail(_):
    raise OSError("it is closed")


aiocoll.register_type(Closed, encode=fail, decode=fail)


@on_ranks(1, backends=["shm"])
async def test_a_class_with_no_name_is_refused_whatever_its_instance_holds(comm):
    @dataclasses.dataclass(eq=False)
    class Node:
        held: object

    cyclic = Node([])
    cyclic.held += [Node(cyclic) for _ in range(30)]
    for node in (Node(0), cyclic, Node(Closed())):
        with raises(TypeError, 'obj["a"] is a', "could not find by name"):
            comm.send_object({"a": node}, 0)
        arrived = await looped_back(comm, having(Document("a"), index=node))
        assert_equal(vars(arrived), {"text": "a"})
