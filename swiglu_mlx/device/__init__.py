"""What the current device offers."""

import ctypes
import sys
from functools import cache

import mlx.core as mx

OPENBLAS = "libopenblas.so.0"


def gpu_backend() -> str | None:
    """The back end of the current device: "metal", "cuda", or None on the CPU."""
    if mx.default_device().type == mx.DeviceType.cpu:
        return None
    return "metal" if mx.metal.is_available() else "cuda"


@cache
def has_fast_blas() -> bool:
    """Whether MLX's float32 CPU matmul is tuned. Its Linux wheels bundle the reference BLAS,
    which any BLAS preloaded into the process overrides."""
    return sys.platform == "darwin" or hasattr(ctypes.CDLL(None), "cblas_sgemm")


def describe_blas() -> str:
    if sys.platform == "darwin":
        return "Accelerate"
    if not has_fast_blas():
        return "reference (about 50x slower; to fix: sudo apt-get install libopenblas0-pthread)"
    return "OpenBLAS" if hasattr(ctypes.CDLL(None), "openblas_get_config") else "preloaded"
