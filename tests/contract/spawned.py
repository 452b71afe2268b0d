"""What test_spawn.py runs. It is apart so that each new process has little to import."""

import os
import signal
import threading

import numpy as np


async def describe(comm, factor, label):
    total = await comm.all_reduce(np.array([factor * (comm.rank + 1)]))
    return comm.rank, comm.size, comm.backend, total.item(), label, os.getpid()


async def misbehave(comm, how, folder):
    (folder / str(os.getpid())).touch()
    await comm.barrier()
    if comm.rank == 0:
        return await comm.recv(1)
    if how == "raise":
        raise KeyError("on purpose")
    if how == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    await comm.send(np.zeros(1), 0)
    return threading.Lock()
