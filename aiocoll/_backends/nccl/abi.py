"""NCCL's constants, structs and signatures, as `nccl.h` declares them."""

import ctypes
import enum
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any, Self

UNSET = -(2**31)
CONFIG_MAGIC = 0xCAFEBEEF
CONFIG_VERSION = 23200
OLDEST_VERSION = 21900


class _OpenEnum(enum.IntEnum):
    """Takes values that it has no name for, since NCCL makes up some and adds others."""

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        if not isinstance(value, int):
            return None
        member = int.__new__(cls, value)
        member._name_ = f"{cls.__name__.upper()}_{value}"
        member._value_ = value
        return member


class Result(_OpenEnum):
    """`ncclResult_t`."""

    SUCCESS = 0
    UNHANDLED_CUDA_ERROR = 1
    SYSTEM_ERROR = 2
    INTERNAL_ERROR = 3
    INVALID_ARGUMENT = 4
    INVALID_USAGE = 5
    REMOTE_ERROR = 6
    IN_PROGRESS = 7
    TIMEOUT = 8


class DataType(enum.IntEnum):
    """`ncclDataType_t`."""

    INT8 = 0
    UINT8 = 1
    INT32 = 2
    UINT32 = 3
    INT64 = 4
    UINT64 = 5
    FLOAT16 = 6
    FLOAT32 = 7
    FLOAT64 = 8
    BFLOAT16 = 9
    FLOAT8_E4M3 = 10
    FLOAT8_E5M2 = 11


class Op(_OpenEnum):
    """`ncclRedOp_t`. It also takes the value that `ncclRedOpCreatePreMulSum` returns."""

    SUM = 0
    PROD = 1
    MAX = 2
    MIN = 3
    AVG = 4


class UniqueId(ctypes.Structure):
    """`ncclUniqueId`. Convert with `bytes(id)` and `UniqueId.from_buffer_copy(data)`."""

    _fields_ = (("internal", ctypes.c_ubyte * 128),)


CONFIG_FIELDS: dict[str, tuple[Any, int]] = {
    # The type, and the first version known to read the field.
    "blocking": (c_int, 21400),
    "cgaClusterSize": (c_int, 21700),
    "minCTAs": (c_int, 21700),
    "maxCTAs": (c_int, 21700),
    "netName": (c_char_p, 21700),
    "splitShare": (c_int, 21800),
    "trafficClass": (c_int, 22600),
    "commName": (c_char_p, 22700),
    "collnetEnable": (c_int, 22700),
    "CTAPolicy": (c_int, 22700),
    "shrinkShare": (c_int, 22700),
    "nvlsCTAs": (c_int, 22700),
    "nChannelsPerNetPeer": (c_int, 22800),
    "nvlinkCentricSched": (c_int, 22800),
    "graphUsageMode": (c_int, 22900),
    "numRmaCtx": (c_int, 22900),
    "maxP2pPeers": (c_int, 23000),
    "graphStreamOrdering": (c_int, 23005),
    "launchOrderImplicit": (c_int, 23200),
    "numRmaSig": (c_int, 23200),
    "rmaEagerInit": (c_int, 23200),
    "hostCftMode": (c_int, 23200),
    "nvlsHostMode": (c_int, 23200),
}


class ConfigStruct(ctypes.Structure):
    """`ncclConfig_t` as `NCCL_CONFIG_INITIALIZER` fills it, with the given fields set.

    An older library reads the fields that it knows.
    """

    _fields_ = (
        ("size", c_size_t),
        ("magic", c_uint),
        ("version", c_uint),
        *((name, kind) for name, (kind, _) in CONFIG_FIELDS.items()),
    )

    def __init__(self, **fields: int | str | bytes) -> None:
        super().__init__(ctypes.sizeof(ConfigStruct), CONFIG_MAGIC, CONFIG_VERSION)
        for name, (kind, _) in CONFIG_FIELDS.items():
            if kind is c_int:
                setattr(self, name, UNSET)
        for name, value in fields.items():
            if name not in CONFIG_FIELDS:
                raise ValueError(
                    f"NCCL's config has no field {name!r}; it has {', '.join(CONFIG_FIELDS)}"
                )
            is_number = CONFIG_FIELDS[name][0] is c_int
            if not isinstance(value, int if is_number else (str, bytes)):
                wanted = "an int" if is_number else "a str"
                raise TypeError(f"NCCL's config field {name} takes {wanted}, not {value!r}")
            if isinstance(value, int) and not UNSET <= value < 2**31:
                raise ValueError(f"NCCL's config field {name} has 32 bits, too few for {value}")
            setattr(self, name, value.encode() if isinstance(value, str) else value)


_P, _N, _I = c_void_p, c_size_t, c_int

SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ncclGetVersion": (_P,),
    "ncclGetUniqueId": (_P,),
    "ncclGetErrorString": (_I,),
    "ncclGetLastError": (_P,),
    "ncclCommInitRank": (_P, _I, UniqueId, _I),
    "ncclCommInitRankConfig": (_P, _I, UniqueId, _I, _P),
    "ncclCommInitAll": (_P, _I, _P),
    "ncclCommSplit": (_P, _I, _I, _P, _P),
    "ncclCommCount": (_P, _P),
    "ncclCommCuDevice": (_P, _P),
    "ncclCommUserRank": (_P, _P),
    "ncclCommGetAsyncError": (_P, _P),
    "ncclCommFinalize": (_P,),
    "ncclCommDestroy": (_P,),
    "ncclCommAbort": (_P,),
    "ncclCommRegister": (_P, _P, _N, _P),
    "ncclCommDeregister": (_P, _P),
    "ncclMemAlloc": (_P, _N),
    "ncclMemFree": (_P,),
    "ncclRedOpCreatePreMulSum": (_P, _P, _I, _I, _P),
    "ncclRedOpDestroy": (_I, _P),
    "ncclGroupStart": (),
    "ncclGroupEnd": (),
    "ncclAllReduce": (_P, _P, _N, _I, _I, _P, _P),
    "ncclReduce": (_P, _P, _N, _I, _I, _I, _P, _P),
    "ncclReduceScatter": (_P, _P, _N, _I, _I, _P, _P),
    "ncclBroadcast": (_P, _P, _N, _I, _I, _P, _P),
    "ncclAllGather": (_P, _P, _N, _I, _P, _P),
    "ncclSend": (_P, _N, _I, _I, _P, _P),
    "ncclRecv": (_P, _N, _I, _I, _P, _P),
    "ncclCommShrink": (_P, _P, _I, _P, _P, _I),
    "ncclCommWindowRegister": (_P, _P, _N, _P, _I),
    "ncclCommWindowDeregister": (_P, _P),
    "ncclAlltoAll": (_P, _P, _N, _I, _P, _P),
    "ncclGather": (_P, _P, _N, _I, _I, _P, _P),
    "ncclScatter": (_P, _P, _N, _I, _I, _P, _P),
    "ncclCommRevoke": (_P, _I),
}
RETURN_TEXT = ("ncclGetErrorString", "ncclGetLastError")
NEWER_THAN_OLDEST = {
    "ncclCommShrink": 22700,
    "ncclCommWindowRegister": 22700,
    "ncclCommWindowDeregister": 22700,
    "ncclAlltoAll": 22803,
    "ncclGather": 22803,
    "ncclScatter": 22803,
    "ncclCommRevoke": 22807,
    "ncclCommGrow": 22900,
}
