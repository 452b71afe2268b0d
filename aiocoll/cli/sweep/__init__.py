"""What the ranks of `aiocoll bench` do."""

from dataclasses import dataclass

MEMORIES = ("plain", "empty", "device")


@dataclass(frozen=True, kw_only=True)
class Sweep:
    ops: list[str]
    sizes: list[int]
    dtype: str
    backend: str
    ordering: str
    memory: str | None  # None leaves the choice to the backend
    in_flight: int
    seconds: float
    as_json: bool


@dataclass(frozen=True, kw_only=True)
class Row:
    """The field names are those of the JSON."""

    op: str
    bytes: int
    count: int
    iterations: int
    time_us: float
    algbw_gb_s: float
    busbw_gb_s: float
    wrong: int
