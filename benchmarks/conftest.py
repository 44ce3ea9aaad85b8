import math
import os
import timeit

import mlx.core as mx
import pytest

from swiglu_mlx.backend import device


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the slow benchmarks")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        slow = [item for item in items if item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_benchmark_update_machine_info(config, machine_info):
    machine_info["mlx"] = {
        "version": mx.__version__,
        "device": mx.device_info()["device_name"] if device.gpu_backend() else "CPU",
        "blas": device.describe_blas(),
        "settings": [f"{k}={v}" for k, v in os.environ.items() if k.startswith("OPENBLAS_")],
        "command": "pytest benchmarks" + " --full" * config.getoption("--full"),
    }


@pytest.fixture
def record(benchmark, request):
    """``record(run, **facts)`` times ``run()`` and files the facts for the report."""
    budget = 0.8 if request.config.getoption("--full") else 0.1  # seconds per benchmark

    def record(run, once=False, **facts):
        benchmark.extra_info.update(facts)
        rounds = 1
        if not once:
            if "peak" not in facts:  # else it has run, and compiled, already
                run()
            rounds = min(2000, math.ceil(budget / timeit.timeit(run, number=1)))
        benchmark.pedantic(run, rounds=rounds)

    yield record
    mx.clear_cache()
