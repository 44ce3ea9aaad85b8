"""What the tests and the benchmarks share: settings needed before MLX loads, and ``--shape``."""

import argparse
import contextlib
import ctypes
import gc

import torch  # noqa: F401  (loaded after OpenBLAS, it would mix two thread pools and run slower)

with contextlib.suppress(OSError):
    ctypes.CDLL("libopenblas.so.0", mode=ctypes.RTLD_GLOBAL)


def positive(text):
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, received {text!r}")
    return int(text)


def pytest_addoption(parser):
    parser.addoption(
        "--shape",
        nargs=3,
        type=positive,
        metavar=("T", "D", "H"),
        help="check or time only the layer, at T tokens, model width D and hidden width H",
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("shape"):
        config.hook.pytest_deselected(items=[i for i in items if "shape" not in i.fixturenames])
        items[:] = [item for item in items if "shape" in item.fixturenames]


def pytest_collection_finish():
    gc.freeze()  # measuring memory collects garbage, which is slow with so much imported


def pytest_report_header():
    from swiglu_mlx import device

    return f"BLAS: {device.describe_blas()}"
