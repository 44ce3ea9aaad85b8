"""Process settings that the tests and the benchmarks need before MLX loads."""

import contextlib
import ctypes
import gc

import torch  # noqa: F401  (loaded after OpenBLAS, it would mix two thread pools and run slower)

with contextlib.suppress(OSError):
    ctypes.CDLL("libopenblas.so.0", mode=ctypes.RTLD_GLOBAL)


def pytest_collection_finish():
    gc.freeze()  # measuring memory collects garbage, which is slow with so much imported


def pytest_report_header():
    from swiglu_mlx import device

    return f"BLAS: {device.describe_blas()}"
