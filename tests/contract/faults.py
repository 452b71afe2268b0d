"""Ways for a rank to fail, once its peers are ready for that."""

import os
import signal

import numpy as np


def die():
    os.kill(os.getpid(), signal.SIGKILL)


async def strike(comm, victims, number=signal.SIGKILL):
    """The lowest of the other ranks signals the victims, once all have finished earlier work.

    It returns the process ids of all ranks.
    """
    pids = (await comm.all_gather(np.array([os.getpid()]))).tolist()
    striker = min(set(range(comm.size)) - set(victims))
    if comm.rank != striker:
        comm.send(np.zeros(0), striker)
        return pids
    for peer in set(range(comm.size)) - {striker}:
        await comm.recv(peer)
    for victim in victims:
        os.kill(pids[victim], number)
    return pids
