"""Benchmarks. Run them from the root of a checkout, as in `python -m benchmarks.compare`."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# `python -m` puts this checkout ahead of PYTHONPATH, which would hide the aiocoll that it names.
if os.environ.get("PYTHONPATH") and sys.argv[0] == "-m" and Path(sys.path[0]).resolve() == ROOT:
    sys.path.append(sys.path.pop(0))
