"""What `connect` was told, completed from the launcher's variables and checked."""

import ipaddress
import math
import numbers
import operator
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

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
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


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


def parse_address(address: object) -> Address:
    if not isinstance(address, str):
        raise TypeError(f"address must be a str of the form 'host:port', not {address!r}")
    host, _, port = address.rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    if not host or not (port.isascii() and port.isdigit()) or (":" in host and not bracketed):
        raise ValueError(f"address is {address!r}, but must be 'host:port' or '[IPv6]:port'")
    if int(port) > 65535:
        raise ValueError(f"address is {address!r}, but ports end at 65535")
    return Address(host[1:-1] if bracketed else host, int(port))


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


def _int_variable(name: str) -> int | None:
    if not (text := os.environ.get(name)):
        return None
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"the variable {name} is {text!r}, which is not an integer") from None


def _address_variable() -> str | None:
    host, port = os.environ.get("MASTER_ADDR"), _int_variable("MASTER_PORT")
    return str(Address(host.strip("[]"), port)) if host and port is not None else None


def local_rank(rank: int) -> int:
    found = _int_variable("LOCAL_RANK")
    return rank if found is None else found


def find_place(address: object, rank: object, size: object) -> dict[str, Any]:
    """Return the fields of `Settings` that say who this rank is and where the ranks meet."""
    size = _int_variable("WORLD_SIZE") if size is None else as_int("size", size)
    # Someone who asks for a communicator of one does not mean the launcher's.
    alone = size == 1 and _int_variable("WORLD_SIZE") != 1
    if rank is None:
        rank = 0 if size == 1 else _int_variable("RANK")
    rank = None if rank is None else as_int("rank", rank)
    if address is None and not alone:
        address = _address_variable()
    parsed = None if address is None else parse_address(address)
    if size is None or rank is None:
        unknown = "size (WORLD_SIZE)" if size is None else "rank (RANK)"
        raise ValueError(f"connect does not know its {unknown}. {_HOW_TO_LAUNCH}")
    check_place(rank, size)
    check_size_limit(size)
    if size > 1 and parsed is None:
        raise ValueError(
            f"connect does not know its address (MASTER_ADDR and MASTER_PORT). {_HOW_TO_LAUNCH}"
        )
    if size > 1 and parsed is not None and not parsed.port:
        raise ValueError(f"address is '{parsed}', but the other ranks could not find port 0")
    return {
        "address": parsed or Address("127.0.0.1", 0),
        "rank": rank,
        "size": size,
        "local_rank": local_rank(rank),
    }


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
    return {
        "backend": backend,
        "device": device,
        "token": token,
        "ordering": _one_of("ordering", ordering, ORDERINGS),
        "timeout": None if timeout is None else as_seconds("timeout", timeout),
        "nccl_config": dict(nccl_config or {}),
        **{name: as_seconds(name, value) for name, value in patience.items()},
    }
