"""What MLX fixes once for each process: its BLAS, and whether a GPU may use TF32."""

import ctypes
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from .. import device


def blas_is_slow() -> bool:
    """Whether MLX uses the very slow BLAS that its Linux wheels bundle."""
    return device.gpu_backend() is None and not device.has_fast_blas()


def restart_with_openblas() -> None:
    """Replace this process with one that loads OpenBLAS before MLX, if that would help."""
    preloaded = os.environ.get("LD_PRELOAD", "")
    if not blas_is_slow() or device.OPENBLAS in preloaded:
        return
    try:
        ctypes.CDLL(device.OPENBLAS)
    except OSError:
        return
    environment = {**os.environ, "LD_PRELOAD": f"{preloaded} {device.OPENBLAS}".strip()}
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def may_use_tf32() -> bool:
    """Whether float32 matmuls may round their inputs, as MLX allows on a GPU by default."""
    return device.gpu_backend() is not None and os.environ.get("MLX_ENABLE_TF32") != "0"


def without_tf32(function: Callable[..., Any], *args: Any) -> Any:
    """``function(*args)`` with exact float32 matmuls, in another process if this has TF32 on."""
    if not may_use_tf32():
        return function(*args)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _turn_off_tf32) as pool:
        return pool.submit(function, *args).result()


def _turn_off_tf32() -> None:
    os.environ["MLX_ENABLE_TF32"] = "0"
    sys.stdout = sys.stderr  # only the parent prints the report
