"""The one script that every launcher runs. Given a path, its last rank fails the first time."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np

import aiocoll

with aiocoll.connect(connect_timeout=60) as comm:
    total = comm.all_reduce(np.array(comm.rank + 1)).wait()
    if sys.argv[1:] and comm.rank == comm.size - 1 and not Path(sys.argv[1]).exists():
        Path(sys.argv[1]).touch()
        os._exit(3)
    try:
        comm.barrier().wait()
    except aiocoll.PeerLostError:
        # So that only one of torchrun's agents sees a failure, and they count restarts differently.
        signal.pause()
    report = {"rank": comm.rank, "sum": int(total), "backend": comm.backend, "gpu": comm.device}
    os.write(1, f"{json.dumps(report)}\n".encode())
