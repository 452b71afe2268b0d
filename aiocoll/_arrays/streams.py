"""Any library's CUDA stream to its handle."""

import operator
import sys
from typing import Any

from aiocoll._arrays.array import Family


def _is_generic_torch_stream(stream: Any) -> bool:
    """`torch.accelerator` gives these. Asking one of the CPU for its handle raises."""
    on_cuda = getattr(getattr(stream, "device", None), "type", None) == "cuda"
    return on_cuda and hasattr(stream, "native_handle")


def stream_handle(stream: Any) -> int:
    if (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        pair = protocol() if callable(protocol) else protocol
        match pair:
            # As a class pattern, the check would take longer than all the rest.
            case (0, handle) if isinstance(handle, int):
                pass
            case _:
                raise TypeError(f"stream's __cuda_stream__ gives {pair!r}, not (0, handle)")
    elif hasattr(stream, "cuda_stream"):  # PyTorch before it had the protocol
        handle = stream.cuda_stream
    elif _is_generic_torch_stream(stream):
        handle = stream.native_handle
    elif hasattr(stream, "ptr") and hasattr(stream, "synchronize"):  # CuPy before the protocol
        handle = stream.ptr
    elif type(stream).__name__ in ("CUstream", "cudaStream_t"):
        handle = int(stream)
    elif hasattr(stream, "__index__") and not isinstance(stream, bool):
        handle = operator.index(stream)
    else:
        raise TypeError(
            "stream must be a PyTorch, CuPy or cuda.core stream, have __cuda_stream__, "
            f"or be a handle as an int, not {stream!r}"
        )
    if not 0 <= handle < 2**64:
        raise ValueError(f"stream is {handle}, which is not a handle")
    return int(handle)


def current_stream(family: int, device: int) -> int:
    """Return the stream that PyTorch or CuPy is using on this thread."""
    if family == Family.TORCH:
        return int(sys.modules["torch"].cuda.current_stream(device).cuda_stream)
    cupy = sys.modules["cupy"]
    with cupy.cuda.Device(device):
        return int(cupy.cuda.get_current_stream().ptr)
