"""What control connections carry."""

from typing import Annotated, Literal

import msgspec

from aiocoll._errors import (
    AiocollError,
    BackendUnavailableError,
    MismatchError,
    OperationTimeoutError,
    PeerLostError,
)

Rank = Annotated[int, msgspec.Meta(ge=0, lt=2**20)]


class Wishes(msgspec.Struct, frozen=True):
    """What a rank asked `connect` for, and what it is able to use."""

    backend: str
    ordering: str
    peer_timeout: float
    obstacles: dict[str, str]  # why it cannot use each backend that it cannot
    gpu: str | None = None  # equal for ranks that NCCL would refuse to run together


class Contact(msgspec.Struct, frozen=True):
    """Who a rank is, and how to reach its agent."""

    agent: str
    process: str
    pid: int
    host: str  # equal for ranks that can pass descriptors to each other
    hostname: str
    cpus: list[int]
    wishes: Wishes
    ip: str = ""
    port: int = 0


class _Message(msgspec.Struct, tag=True, frozen=True):
    pass


class Hello(_Message, frozen=True):
    """Opens a rendezvous."""

    rank: Rank
    size: Rank
    contact: Contact


class Waiting(_Message, frozen=True):
    missing: list[Rank]


class Busy(_Message, frozen=True):
    """Try again later."""

    reason: str


class Bye(_Message, frozen=True):
    """The sender has stopped waiting, and is not dead."""


class Plan(_Message, frozen=True):
    """The members of a new communicator, in rank order."""

    name: str
    members: list[Contact]


_ERRORS: dict[str, type[AiocollError]] = {
    "mismatch": MismatchError,
    "timeout": OperationTimeoutError,
    "lost": PeerLostError,
    "unavailable": BackendUnavailableError,
}


class Refusal(_Message, frozen=True):
    kind: Literal["mismatch", "timeout", "lost", "unavailable"]
    reason: str
    ranks: list[Rank] = []

    def error(self) -> AiocollError:
        if self.kind in ("timeout", "lost"):
            return _ERRORS[self.kind](self.reason, self.ranks)
        return _ERRORS[self.kind](self.reason)


class Enlist(_Message, frozen=True):
    """Asks a plan's leader for a seat."""

    plan: str
    rank: Rank


class Offer(_Message, frozen=True):
    """Comes before the seat's descriptors."""

    descriptors: Annotated[int, msgspec.Meta(ge=0, le=1024)]
    parcel: bytes


class Ready(_Message, frozen=True):
    """From a member: its heartbeat has started. From the leader: so has everyone's."""


class Watch(_Message, frozen=True):
    """Asks for nothing. The connection stays open for as long as both agents live."""


Message = Hello | Waiting | Busy | Bye | Plan | Refusal | Enlist | Offer | Ready | Watch

encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Message).decode
