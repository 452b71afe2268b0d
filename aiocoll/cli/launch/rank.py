"""One rank's process."""

import contextlib
import os
import subprocess
from pathlib import Path

from aiocoll._control.processes import die_with_parent


class Rank:
    def __init__(
        self,
        number: int,
        command: list[str],
        environment: dict[str, str],
        output: list[int] | None,
        replacement: bool,
    ) -> None:
        """Start it. `output` is its stdout and stderr, which are closed here, or None for ours."""
        self.number, self.replacement = number, replacement
        self.dismissed = False  # the launcher ended it, for another's failure
        self._joined = not replacement
        supervisor = os.getpid()
        try:
            self._process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL if number else None,
                stdout=output[0] if output else None,
                stderr=output[1] if output else None,
                process_group=0,
                preexec_fn=lambda: die_with_parent(supervisor),
            )
        finally:
            for pipe in output or ():
                os.close(pipe)
        self.pid = self._process.pid

    def __str__(self) -> str:
        return f"{'the replacement for ' * self.replacement}rank {self.number}"

    def signal(self, number: int) -> None:
        """Signal its group, as a terminal would."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    def reap(self) -> int:
        return self._process.wait()

    def has_joined(self) -> bool:
        """Tell a replacement that is part of the job from one that is still waiting to be let in.

        On every backend, a communicator has a thread of this name.
        """
        if not self._joined:
            with contextlib.suppress(OSError):
                names = Path(f"/proc/{self.pid}/task").glob("*/comm")
                self._joined = any(name.read_bytes() == b"aiocoll-engine\n" for name in names)
        return self._joined
