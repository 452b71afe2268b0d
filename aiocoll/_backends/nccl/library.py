"""Finds and loads libnccl, once for the process."""

import ctypes
import os
import threading
from collections.abc import Callable
from typing import Any

from aiocoll._backends.nccl import abi
from aiocoll._errors import BackendUnavailableError, NcclError

_SONAME = "libnccl.so.2"
_HOW_TO_INSTALL = (
    "Install it with `pip install 'aiocoll[cu13]'` (or `[cu12]` for a CUDA 12 driver), "
    "or call aiocoll.nccl.load(path)."
)

_lock = threading.Lock()
_library: ctypes.CDLL | None = None
_version = 0


def is_loaded() -> bool:
    """Return whether aiocoll has loaded libnccl."""
    return _library is not None


def load(path: str | os.PathLike[str] | None = None) -> str:
    """Load libnccl unless that has been done, and return its path.

    Without `path`, a copy that the process has loaded already, such as PyTorch's, comes first;
    then NVIDIA's wheel, conda and the system's loader. Raises `BackendUnavailableError`.
    """
    global _library, _version
    with _lock:
        if _library is None:
            library = _open(_find() if path is None else os.fspath(path))
            _version = _version_of(library)
            _library = library
        elif path is not None and os.path.realpath(path) != os.path.realpath(_library._name):
            raise BackendUnavailableError(
                f"cannot load {os.fspath(path)}: aiocoll has loaded {_library._name} already"
            )
        return _library._name


def _find() -> str:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    try:
        return load_nvidia_dynamic_lib("nccl").abs_path or _SONAME
    except (RuntimeError, OSError) as error:
        raise BackendUnavailableError(
            f"{_SONAME} was not found among the loaded libraries, in site-packages, in conda's "
            f"prefix, by the system's loader (LD_LIBRARY_PATH) or in CUDA_HOME. {_HOW_TO_INSTALL}"
        ) from error


def _open(path: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(path)
    except OSError as error:
        raise BackendUnavailableError(f"cannot load {path}: {error}. {_HOW_TO_INSTALL}") from error


def _version_of(library: ctypes.CDLL) -> int:
    code = ctypes.c_int()
    if not hasattr(library, "ncclGetVersion"):
        raise BackendUnavailableError(f"{library._name} is not NCCL. {_HOW_TO_INSTALL}")
    if status := library.ncclGetVersion(ctypes.byref(code)):
        raise _failure(library, "ncclGetVersion", status)
    if code.value < abi.OLDEST_VERSION:
        raise BackendUnavailableError(
            f"{library._name} is NCCL {_dotted(code.value)}, but aiocoll needs "
            f"{_dotted(abi.OLDEST_VERSION)} or later. {_HOW_TO_INSTALL}"
        )
    return code.value


def _loaded() -> ctypes.CDLL:
    if _library is None:
        load()
    assert _library is not None
    return _library


def _split(code: int) -> tuple[int, int, int]:
    # Before 2.9, the minor version had one digit.
    major, rest = divmod(code, 10000 if code >= 10000 else 1000)
    return major, *divmod(rest, 100)


def _dotted(code: int) -> str:
    return ".".join(map(str, _split(code))).removesuffix(".0")


def version() -> tuple[int, int, int]:
    """Return the version of libnccl, loading it if need be."""
    _loaded()
    return _split(_version)


def require(feature: str, first_version: int) -> None:
    _loaded()
    if _version < first_version:
        raise BackendUnavailableError(
            f"{feature} needs NCCL {_dotted(first_version)} or later, "
            f"but this is {_dotted(_version)}"
        )


def _function(name: str) -> Any:
    require(name, abi.NEWER_THAN_OLDEST.get(name, 0))
    try:
        return _loaded()[name]
    except AttributeError:
        raise BackendUnavailableError(f"NCCL {_dotted(_version)} has no {name}") from None


def address(name: str) -> int:
    """Return the address of any entry point of libnccl, such as "ncclAllReduce"."""
    return ctypes.cast(_function(name), ctypes.c_void_p).value or 0


class Raw:
    """NCCL's functions under their C names. They return the status and never raise.

    Pointers and handles are integers, and outputs are passed with `ctypes.byref`. Looking up a
    function loads the library, and raises if that fails or its version lacks the function.
    """

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in abi.SIGNATURES:
            raise AttributeError(f"{name} is not bound; aiocoll.nccl.address finds any function")
        function: Callable[..., Any] = _function(name)
        function.argtypes = abi.SIGNATURES[name]  # type: ignore[attr-defined]
        if name in abi.RETURN_TEXT:
            function.restype = ctypes.c_char_p  # type: ignore[attr-defined]
        setattr(self, name, function)
        return function

    def __dir__(self) -> list[str]:
        return list(abi.SIGNATURES)


raw = Raw()


def _failure(library: ctypes.CDLL, call: str, status: int) -> NcclError:
    def text(name: str, argument: Any) -> str:
        function = library[name]
        function.restype = ctypes.c_char_p
        return str((function(argument) or b"").decode(errors="replace").strip())

    message = f"{call} failed: {text('ncclGetErrorString', status)} (status {status})"
    # One buffer serves the whole process, so this may be about something earlier.
    if warning := text("ncclGetLastError", None):
        message += f". NCCL's latest warning: {warning}"
    return NcclError(message, status)


def failure(call: str, status: int) -> NcclError:
    return _failure(_loaded(), call, status)


def call(name: str, *args: Any) -> None:
    """Make a call that may go on in the background, and raise if it failed."""
    status = getattr(raw, name)(*args)
    if status not in (abi.Result.SUCCESS, abi.Result.IN_PROGRESS):
        raise failure(name, status)


def unique_id() -> bytes:
    """Return 128 new bytes that name a communicator.

    This process must live until all ranks have connected with them.
    """
    made = abi.UniqueId()
    call("ncclGetUniqueId", ctypes.byref(made))
    return bytes(made)
