"""NCCL at its own level. Importing this loads nothing; the first use loads libnccl."""

from aiocoll._backends.nccl.abi import ConfigStruct, DataType, Op, Result, UniqueId
from aiocoll._backends.nccl.library import address, is_loaded, load, raw, unique_id, version

__all__ = [
    "ConfigStruct",
    "DataType",
    "Op",
    "Result",
    "UniqueId",
    "address",
    "is_loaded",
    "load",
    "raw",
    "unique_id",
    "version",
]
