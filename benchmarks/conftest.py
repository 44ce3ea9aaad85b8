import math
import os
import timeit
from pathlib import Path

import mlx.core as mx
import pytest

from benchmarks import summary
from swiglu_mlx import device
from swiglu_mlx.cli.measure import peak_bytes

ROUND_SECONDS = 0.25  # each case gets enough rounds to fill this time
CELLS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption(
        "--full", action="store_true", help="add more shapes, torch.compile and the gate"
    )


def pytest_collection_modifyitems(config, items):
    def is_extra(item):
        is_benchmark = item.path.is_relative_to(Path(__file__).parent)
        return is_benchmark and (
            item.originalname != "test_layer" or item.get_closest_marker("slow")
        )

    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=list(filter(is_extra, items)))
        items[:] = [item for item in items if not is_extra(item)]


@pytest.hookimpl(wrapper=True)
def pytest_benchmark_group_stats(config, benchmarks):
    """Our summary replaces pytest-benchmark's tables, unless --benchmark-verbose asks for them."""
    config.stash[CELLS] = [run["extra_info"] | {"seconds": run["min"]} for run in benchmarks]
    groups = yield
    return (
        groups
        if config.getoption("benchmark_verbose") or config.getoption("benchmark_compare")
        else []
    )


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if lines := summary.lines(config.stash.get(CELLS, [])):
        terminalreporter.section(f"one layer on {device_name()}; BLAS: {device.describe_blas()}")
        terminalreporter.write_line("\n".join(lines))


def device_name():
    return mx.device_info()["device_name"] if device.gpu_backend() else "CPU"


def pytest_benchmark_update_machine_info(machine_info):
    machine_info["mlx"] = {
        "version": mx.__version__,
        "device": device_name(),
        "blas": device.describe_blas(),
        "settings": [f"{k}={v}" for k, v in os.environ.items() if k.startswith("OPENBLAS_")],
    }


@pytest.fixture
def record(benchmark):
    """``record(run, table, row, who, **facts)`` times ``run()``, and files a cell of the summary.

    ``row`` holds the labels of the cell's row. The peak is filed too, unless it is given.
    """

    def record(run, table, row, who="ours", **facts):
        run()
        rounds = min(2000, math.ceil(ROUND_SECONDS / timeit.timeit(run, number=1)))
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
