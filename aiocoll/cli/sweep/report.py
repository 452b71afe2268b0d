"""What rank 0 prints: a table or JSON on stdout, and a progress bar on stderr."""

import dataclasses
import json
import sys
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from aiocoll.cli.sweep import Row

_LINE = "{:<15}{:>10}{:>11}{:>12}{:>14}{:>14}{:>7}"
_HEADINGS = ("operation", "size", "count", "time (us)", "algbw (GB/s)", "busbw (GB/s)", "wrong")


def _size(nbytes: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >> shift:
            return f"{nbytes / 2**shift:.4g} {unit}"
    return f"{nbytes} B"


class Report:
    def __init__(self, setting: dict[str, Any], total: int, as_json: bool) -> None:
        self._setting, self._as_json = setting, as_json
        self._rows: list[Row] = []
        console = Console(stderr=True)
        self._progress = Progress(
            "{task.description:<24}",
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=console,
            # A thread that redrew it would take the GIL from the operations being timed.
            auto_refresh=False,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
            disable=not console.is_terminal,
        )
        self._task = self._progress.add_task("", total=total)

    def __enter__(self) -> Self:
        if not self._as_json:
            print(", ".join(f"{key} {value}" for key, value in self._setting.items()))
            print(_LINE.format(*_HEADINGS), flush=True)
        self._progress.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not self._progress.disable:
            self._progress.stop()
        if self._as_json and kind is None:
            rows = [dataclasses.asdict(row) for row in self._rows]
            print(json.dumps({**self._setting, "results": rows}, indent=2), flush=True)

    def begin(self, name: str, nbytes: int) -> None:
        description, done = f"{name} {_size(nbytes)}", len(self._rows)
        self._progress.update(self._task, description=description, completed=done, refresh=True)

    def add(self, row: Row) -> None:
        self._rows.append(row)
        if not self._as_json:
            figures = f"{row.time_us:.1f}", f"{row.algbw_gb_s:.3f}", f"{row.busbw_gb_s:.3f}"
            print(_LINE.format(row.op, _size(row.bytes), row.count, *figures, row.wrong))
            sys.stdout.flush()
