"""NCCL at its own level. Importing this loads nothing; the first use loads libnccl."""

from aiocoll._api.connect import connect_by_id as connect
from aiocoll._api.interop import borrow
from aiocoll._backends.nccl.abi import ConfigStruct, DataType, Op, Result, UniqueId
from aiocoll._backends.nccl.library import address, is_loaded, load, raw, unique_id, version

__all__ = [
    "ConfigStruct",
    "DataType",
    "Op",
    "Result",
    "UniqueId",
    "address",
    "borrow",
    "connect",
    "is_loaded",
    "load",
    "raw",
    "unique_id",
    "version",
]

# Pickles should name what users import.
for _kind in (ConfigStruct, DataType, Op, Result, UniqueId):
    _kind.__module__ = __name__
