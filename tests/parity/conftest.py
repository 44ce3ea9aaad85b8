"""The ``parity`` fixture, and the table of errors that ends a run."""

from collections import defaultdict
from functools import partial

import numpy as np
import pytest

from tests.support.parity import assert_parity, on

DEFAULT_SHAPE = (38, 64, 96)
DEVICE_NAMES = {"cpu": "CPU", "gpu": "GPU", "host-metal": "GPU code on the CPU"}
HOST_NOTE = (
    "GPU code on the CPU: the GPU route, with its Metal kernels built as C++ and run on the CPU."
)
ROW = "{:21}{:10}{:>7}{:>10}{:>10}{:>12}{:>10}{:>9}"


@pytest.fixture
def shape(pytestconfig):
    return pytestconfig.getoption("shape") or DEFAULT_SHAPE


@pytest.fixture
def parity(route, request):
    """Runs the test on its route. It is ``assert_parity``, with the errors put in the table."""

    def record(dtype, tolerance, errors):
        row = DEVICE_NAMES[route], str(dtype).split(".")[-1]
        request.node.user_properties.append(("parity", (row, [*errors, tolerance])))

    with on(route):
        yield partial(assert_parity, record=record)


def pytest_terminal_summary(terminalreporter, config):
    rows = defaultdict(list)
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        for name, value in getattr(report, "user_properties", []):
            if name == "parity" and report.when == "call":
                row, figures = value
                rows[row].append(figures)
    if not rows:
        return
    shape = config.getoption("shape")
    where = " at T x D x H = {} x {} x {}".format(*shape) if shape else ""
    terminalreporter.section(f"worst relative error of MLX{where}")
    write = terminalreporter.write_line
    write(f"{'against NumPy':>58}{'against PyTorch':>22}")
    write(ROW.format("device", "dtype", "cases", *["forward", "gradient"] * 2, "limit"))
    for row, cases in sorted(rows.items()):
        worst = np.max(cases, axis=0)  # unlike Python's max, it keeps a NaN
        write(ROW.format(*row, len(cases), *(f"{figure:.1e}" for figure in worst)))
    if any(device == DEVICE_NAMES["host-metal"] for device, _ in rows):
        write(HOST_NOTE)
