"""Give the commands the system's OpenBLAS, as MLX's Linux wheels bundle a very slow BLAS."""

import ctypes
import os
import sys

from ..backend import device


def is_slow() -> bool:
    return device.gpu_backend() is None and not device.has_fast_blas()


def restart_with_openblas() -> None:
    """Replace this process with one that loads OpenBLAS before MLX, if that would help."""
    preloaded = os.environ.get("LD_PRELOAD", "")
    if not is_slow() or device.OPENBLAS in preloaded:
        return
    try:
        ctypes.CDLL(device.OPENBLAS)
    except OSError:
        return
    environment = {**os.environ, "LD_PRELOAD": f"{preloaded} {device.OPENBLAS}".strip()}
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
