"""MPICH or Open MPI, whichever this environment holds, through mpi4py."""

import os
from asyncio import sleep
from typing import Any

import mpi4py

from benchmarks.compare.data import bits
from benchmarks.compare.libraries import Call, Library
from benchmarks.compare.plan import Contender

# Without locks MPI is at its fastest.
mpi4py.rc.thread_level = "single"

from mpi4py import MPI  # noqa: E402

# MPICH's MPIX_BFLOAT16, which mpi4py's wheels do not name.
_MPICH_BFLOAT16 = 0x4C00024C


async def _poll(request: MPI.Request) -> None:
    while not request.Test():
        await sleep(0)


async def _poll_and_give_way(request: MPI.Request) -> None:
    while not request.Test():
        os.sched_yield()
        await sleep(0)


class Mpi(Library):
    async def open(self) -> None:
        self.rank, self.size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
        vendor, version = MPI.get_vendor()
        self.version = f"{vendor} {'.'.join(map(str, version))}, mpi4py {mpi4py.__version__}"
        self._types = {"float32": MPI.FLOAT}
        if MPI.BFLOAT16_T:
            self._types["bfloat16"] = MPI.BFLOAT16_T
        elif vendor == "MPICH" and version >= (5,):
            self._types["bfloat16"] = MPI.Datatype.fromhandle(_MPICH_BFLOAT16)
        self.dtypes = tuple(self._types)

        cores = sorted(os.sched_getaffinity(0))
        crowded = self.size > len(cores)
        if not crowded:
            os.sched_setaffinity(0, {cores[self.rank]})
        # Open MPI is told to give way inside Test. MPICH would poll for its whole time slice.
        self._poll = _poll_and_give_way if crowded and vendor == "MPICH" else _poll

    async def close(self) -> None:
        MPI.Finalize()

    def call(self, contender: Contender, op: str, x: Any, out: Any, peer: int) -> Call:
        comm, in_place, poll = MPI.COMM_WORLD, MPI.IN_PLACE, self._poll
        datatype = self._types[x.dtype.name]
        x, out = [bits(x), datatype], None if out is None else [bits(out), datatype]
        if contender.awaited:
            return {
                "all_reduce": lambda: poll(comm.Iallreduce(in_place, x)),
                "all_gather": lambda: poll(comm.Iallgather(x, out)),
                "reduce_scatter": lambda: poll(comm.Ireduce_scatter_block(x, out)),
                "broadcast": lambda: poll(comm.Ibcast(x, peer)),
                "all_to_all": lambda: poll(comm.Ialltoall(x, out)),
                "send": lambda: poll(comm.Isend(x, peer)),
                "recv": lambda: poll(comm.Irecv(x, peer)),
                "barrier": lambda: poll(comm.Ibarrier()),
            }[op]
        return {
            "all_reduce": lambda: comm.Allreduce(in_place, x),
            "all_gather": lambda: comm.Allgather(x, out),
            "reduce_scatter": lambda: comm.Reduce_scatter_block(x, out),
            "broadcast": lambda: comm.Bcast(x, peer),
            "all_to_all": lambda: comm.Alltoall(x, out),
            "send": lambda: comm.Send(x, peer),
            "recv": lambda: comm.Recv(x, peer),
            "barrier": lambda: comm.Barrier(),
        }[op]
