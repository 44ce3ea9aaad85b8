import math
import os
import timeit

import mlx.core as mx
import pytest

from swiglu_mlx import device
from swiglu_mlx.cli.measure import peak_bytes


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the slow benchmarks")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        slow = [item for item in items if item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_benchmark_update_machine_info(machine_info):
    machine_info["mlx"] = {
        "version": mx.__version__,
        "device": mx.device_info()["device_name"] if device.gpu_backend() else "CPU",
        "blas": device.describe_blas(),
        "settings": [f"{k}={v}" for k, v in os.environ.items() if k.startswith("OPENBLAS_")],
    }


@pytest.fixture
def record(benchmark, request):
    """``record(run, table, row, who, **facts)`` times ``run()``, and files a cell of the report.

    ``row`` holds the labels of the cell's row. ``run`` is called once beforehand, unless
    ``warm_up`` is another function to call, or False. The peak is filed too, unless it is given.
    """
    budget = 0.5 if request.config.getoption("--full") else 0.1  # seconds, to fill with rounds

    def record(run, table, row, who="ours", *, warm_up=None, rounds=None, **facts):
        if warm_up is not False:
            (warm_up or run)()
        rounds = rounds or min(2000, math.ceil(budget / timeit.timeit(run, number=1)))
        benchmark.group = f"{table}: {', '.join(map(str, row.values()))}"

        def time_it():  # returns nothing, as peak_bytes would evaluate it
            benchmark.pedantic(run, rounds=rounds)

        peak = peak_bytes(time_it)
        # A list, as the file's keys get sorted.
        benchmark.extra_info.update(
            {"table": table, "row": list(row.items()), "who": who, "peak": peak, **facts}
        )

    mx.random.seed(0)
    yield record
    mx.clear_cache()
