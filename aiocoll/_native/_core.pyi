"""The compiled core, as Python sees it. The numbers that it uses are named in `constants`."""

from mmap import mmap
from typing import Any, TypeAlias

# Address, bytes, whether on a device, and strides as `Array.view` packs them.
View: TypeAlias = tuple[int, int, bool, bytes | None]

BOUNCE_BYTES: int
GPU_FUNCTIONS: tuple[str, ...]
KERNELS: str
MAX_ENTRY_BYTES: int
MAX_IN_FLIGHT: int
MAX_RANKS: int
MAX_REASON_BYTES: int

def segment_bytes(size: int, with_slots: bool, /) -> int: ...
def address_of(buffer: Any, /) -> int: ...
def new_turn() -> None:
    """Note that this thread's event loop has just had a turn."""

class CudaCallFailed(Exception):
    """Its arguments are the call's name and its status."""

class Memory:
    """A result that the engine allocated, with the buffer protocol."""

    def __buffer__(self, flags: int, /) -> memoryview: ...

class Notifier:
    """A descriptor that is readable while watched tickets are due."""

    def fileno(self) -> int: ...
    def due(self) -> list[int]: ...

class Scope:
    def __init__(self, engine: Engine, name: bytes, /) -> None: ...

class Ticket:
    """An operation or, if never submitted, a flag that `_finish` raises."""

    def _prepare(
        self,
        scope: Scope,
        record: bytes,
        timeout: float | None,
        input: View | None,
        output: View | None,
        device_scalar: int | None,
        /,
    ) -> None: ...
    def _submit(
        self, others: tuple[Ticket, ...], streams: tuple[tuple[int, ...], ...] | None, /
    ) -> int:
        """Issue this and `others` as one group, each after its own `streams`."""
    def _submit_plain(
        self, scope: Scope, record: bytes, timeout: float | None, array: Any, /
    ) -> int:
        """Prepare and submit in place, or return -1 if `array` is strided or read-only."""
    def _poll(self) -> int:
        """Advance on this thread, if its event loop has had a turn lately."""
    def _advance(self, spin: bool, /) -> bool: ...
    def _stage(self) -> int: ...
    def _outcome(self) -> int: ...
    def _watch(self, notifier: Notifier, token: int, stage: int, /) -> bool:
        """Have `token` come due at `stage`, or return False if that has been reached."""
    def _unwatch(self, notifier: Notifier, token: int, /) -> None: ...
    def _finish(self) -> None: ...
    def _withdraw(self) -> bool:
        """Take a receive back. If it is too late, the next one ends as `INHERITS`."""
    def _is_submitted(self) -> bool: ...
    def _record(self) -> bytes: ...
    def _calls(self) -> list[bytes | None]:
        """Return each rank's record, once matched."""
    def _evidence(self) -> tuple[list[bytes | None], bytes | None, list[int], int]:
        """Return each rank's entry, the entry that ended this, who was missing, and its place."""
    def _take_result(self) -> Memory | None: ...

class Engine:
    def __init__(
        self,
        *,
        segment: mmap,
        log_rank: int,
        doorbells: list[int],
        lifelines: list[int],
        service_fd: int,
        rank: int,
        size: int,
        on_gpu: bool,
        direct: bool,
        may_spin: bool,
        peer_timeout: float,
        shortest_peer_timeout: float,
    ) -> None: ...
    def reap(self) -> list[Any]:
        """Let go of finished tickets, and return those that failed."""
    def announce(self, entry_type: int, reason: bytes, scope: Scope = ..., /) -> None: ...
    def fault(self) -> tuple[bytes, list[int]] | None:
        """Return the entry that ended the communicator, and who was missing if it timed out."""
    def trouble(self) -> tuple[str, int] | None:
        """Return a local failure that Python must put into words and abort with."""
    def departure(self, rank: int, /) -> bytes | None: ...
    def unfinished(self) -> int: ...
    def set_heap(self, address: int, bytes: int, /) -> None: ...
    def close(self) -> None: ...

    # For NCCL alone.
    def start_launcher(
        self,
        functions: list[int],
        context: int,
        stream: int,
        comm: int,
        bounce: int,
        token: int,
        stall_timeout: float,
        /,
    ) -> None: ...
    def take_handle(self, patience: float | None, /) -> bool: ...
    def return_handle(self) -> None: ...
    def halt_launcher(self) -> None: ...
    def join_launcher(self) -> None: ...
    def fail_launched(self) -> None: ...
    def destroy_events(self) -> None: ...
    def take_lacking(self) -> Any:
        """Return a ticket that waits for a result to be allocated on the device, or None."""
    def provide(self, ticket: Ticket, address: int, streams: tuple[int, ...], /) -> None: ...
    def chain(self, ticket: Ticket, stream: int, /) -> None: ...
