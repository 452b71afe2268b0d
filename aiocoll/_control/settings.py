"""What `connect` was told, completed from the launcher's variables and checked."""

import math
import numbers
import operator
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aiocoll._control import launchers, network
from aiocoll._errors import LimitError
from aiocoll._native import _core

BACKENDS = ("auto", "nccl", "shm", "gloo")
ORDERINGS = ("matched", "direct")

_HOW_TO_LAUNCH = (
    "Start the program with `aiocoll run -n 4 script.py`, use aiocoll.spawn, or pass "
    "address, rank and size. For a communicator of one, pass size=1"
)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        if self.is_unix:
            return self.host
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_unix(self) -> bool:
        """An abstract Unix socket, for jobs on one host whose launcher gives no address."""
        return self.host.startswith("@")

    @property
    def is_local(self) -> bool:
        return self.is_unix or network.is_loopback(self.host)


@dataclass(frozen=True, kw_only=True)
class Settings:
    address: Address = field(default=Address("127.0.0.1", 0))
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    backend: str = "auto"
    device: int | None = None
    token: str | None = field(default=None, repr=False)
    ordering: str = "matched"
    timeout: float | None = None
    connect_timeout: float = 300
    peer_timeout: float = 30
    stall_timeout: float = 600
    nccl_config: Mapping[str, int | str] = field(default_factory=dict)
    interface: str | None = None  # its address
    store: Any = None
    meets_in_store: bool = False  # without `store`, in torchrun's, which is at `address`
    trace: str | None = None


def parse_address(address: object) -> Address:
    if not isinstance(address, str):
        raise TypeError(f"address must be a str of the form 'host:port', not {address!r}")
    if address.startswith("@") and 1 < len(address.encode()) <= 100:
        return Address(address, 0)
    host, _, port = address.rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    if not host or not (port.isascii() and port.isdigit()) or (":" in host and not bracketed):
        raise ValueError(f"address is {address!r}, but must be 'host:port' or '[IPv6]:port'")
    if int(port) > 65535:
        raise ValueError(f"address is {address!r}, but ports end at 65535")
    host = host[1:-1] if bracketed else host
    if not (network.is_ip(host) or network.is_name(host)):
        raise ValueError(f"address is {address!r}, but {host!r} is no host name or IP address")
    return Address(host, int(port))


def as_int(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, not {value!r}")
    return operator.index(value)


def as_seconds(name: str, value: Any, *, zero_is_fine: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    seconds = float(value)
    if math.isnan(seconds) or seconds < 0 or (seconds == 0 and not zero_is_fine):
        least = "zero or more" if zero_is_fine else "more than zero"
        raise ValueError(f"{name} is {value}, but must be {least} seconds")
    return seconds


def check_place(rank: int, size: int) -> None:
    if size < 1:
        raise ValueError(f"size is {size}, but must be at least 1")
    if not 0 <= rank < size:
        raise ValueError(f"rank is {rank}, but a size of {size} has ranks 0 to {size - 1}")


def check_size_limit(size: int) -> None:
    if size > _core.MAX_RANKS:
        raise LimitError(f"size is {size}, past the limit of {_core.MAX_RANKS} ranks")


def launcher_address(*, of_this_launch: bool = False) -> Address | None:
    """A newcomer's launcher says nothing about the job's hosts, unless it started the job too."""
    launch = launchers.detect()
    is_local = launch.on_one_host and (of_this_launch or os.environ.get("AIOCOLL_REPLACEMENT"))
    host, port = os.environ.get("MASTER_ADDR"), launchers.integer("MASTER_PORT")
    if host and port is not None:
        address = parse_address(str(Address(host.strip("[]"), port)))
        # A job on one host stays on loopback, whatever its launcher calls that host.
        is_named = not network.is_ip(address.host) and not launchers.agent_holds_the_port()
        return address._replace(host="127.0.0.1") if is_local and is_named else address
    if launch.job and launch.on_one_host:
        return Address(launchers.socket_name(launch.job), 0)
    return None


def local_rank(rank: int) -> int:
    found = launchers.detect().local_rank
    return rank if found is None else found


def _no_address() -> ValueError:
    unknown = "connect does not know its address (MASTER_ADDR and MASTER_PORT)."
    if how := launchers.detect().how_to_pass:
        return ValueError(
            f"{unknown} This launcher gives none, and the ranks are on several hosts. Set both "
            f"to a free port on rank 0's host, as in: {how}"
        )
    return ValueError(f"{unknown} {_HOW_TO_LAUNCH}")


def find_place(address: object, rank: Any, size: Any, store: object = None) -> dict[str, Any]:
    """Return the fields of `Settings` that say who this rank is and where the ranks meet."""
    launch = launchers.detect()
    size = launch.size if size is None else as_int("size", size)
    if rank is None:
        rank = 0 if size == 1 else launch.rank
    rank = None if rank is None else as_int("rank", rank)
    parsed = None if address is None else parse_address(address)
    if size is not None:
        check_place(0, size)
    if size is None or rank is None:
        unknown = "size (WORLD_SIZE)" if size is None else "rank (RANK)"
        raise ValueError(f"connect does not know its {unknown}. {_HOW_TO_LAUNCH}")
    check_place(rank, size)
    check_size_limit(size)
    place = {"rank": rank, "size": size, "local_rank": local_rank(rank)}
    if store is not None:
        if parsed:
            raise ValueError("connect takes an address or a store, not both")
        if not (callable(getattr(store, "set", None)) and callable(getattr(store, "get", None))):
            raise TypeError(f"store must have set and get, as torch's have, but it is {store!r}")
        return {**place, "store": store, "meets_in_store": True}
    # Someone who asks for a communicator of one does not mean the launcher's.
    if parsed is None and (size > 1 or launch.size == 1):
        parsed = launcher_address(of_this_launch=True)
        place["meets_in_store"] = parsed is not None and launchers.agent_holds_the_port()
    if parsed is None and size > 1:
        raise _no_address()
    if size > 1 and parsed and not (parsed.port or parsed.is_unix):
        raise ValueError(f"address is '{parsed}', but the other ranks could not find port 0")
    return {**place, "address": parsed or Address("127.0.0.1", 0)}


def _one_of(name: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, choices))}")
    return value


def check_options(
    *,
    backend: object = "auto",
    device: object = None,
    token: object = None,
    ordering: object = "matched",
    timeout: object = None,
    nccl_config: object = None,
    interface: object = None,
    **patience: object,
) -> dict[str, Any]:
    """Return the other fields of `Settings`."""
    backend = _one_of("backend", backend, BACKENDS)
    if backend == "auto":
        backend = _one_of("AIOCOLL_BACKEND", os.environ.get("AIOCOLL_BACKEND") or "auto", BACKENDS)
    if device is not None and (device := as_int("device", device)) < 0:
        raise ValueError(f"device is {device}, but GPUs are numbered from 0")
    if token is None:
        token = os.environ.get("AIOCOLL_TOKEN") or None
    elif not isinstance(token, str):
        raise TypeError(f"token must be a str, not a {type(token).__name__}")
    if nccl_config is not None and not isinstance(nccl_config, Mapping):
        raise TypeError(f"nccl_config must map NCCL's field names to values, not {nccl_config!r}")
    if interface is None:
        interface = os.environ.get("AIOCOLL_INTERFACE") or None
    elif not isinstance(interface, str):
        raise TypeError(f"interface must be a name or an address, not {interface!r}")
    return {
        "interface": interface and network.address_of(interface),
        "trace": os.environ.get("AIOCOLL_TRACE") or None,
        "backend": backend,
        "device": device,
        "token": token,
        "ordering": _one_of("ordering", ordering, ORDERINGS),
        "timeout": None if timeout is None else as_seconds("timeout", timeout),
        "nccl_config": dict(nccl_config or {}),
        **{name: as_seconds(name, value) for name, value in patience.items()},
    }
