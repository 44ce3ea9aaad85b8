"""The estimate of whole steps, in a process of its own, against the arithmetic of a Llama."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from benchmarks.estimate.steps import Job, estimate
from benchmarks.models import MODELS, Architecture

BLOCKS, WIDTH, HIDDEN, VOCABULARY, TOKENS = 2, 256, 1024, 4096, 512
IN_BLOCKS = BLOCKS * (4 * WIDTH * WIDTH + 3 * WIDTH * HIDDEN)
IN_HEAD = WIDTH * VOCABULARY


def add_small_model():
    MODELS["small"] = Architecture("llama", BLOCKS, WIDTH, HIDDEN, VOCABULARY, 4, 4, WIDTH // 4)


@pytest.fixture(scope="module")
def estimated():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), add_small_model) as pool:
        yield lambda who, **options: pool.submit(
            estimate, Job("small", tokens=TOKENS, **options), who
        ).result()


@pytest.mark.parametrize("who", ["mlx-lm", "ours"])
def test_full_tuning_takes_six_flops_for_each_weight_and_token(estimated, who):
    assert estimated(who, full_tuning=True).total.flops == 6 * TOKENS * (IN_BLOCKS + IN_HEAD)


def test_checkpointing_repeats_each_block_once_but_for_its_last_matmul(estimated):
    plain = estimated("mlx-lm", full_tuning=True).total.flops
    checkpointed = estimated("mlx-lm", full_tuning=True, checkpoint=True).total.flops
    assert checkpointed - plain == 2 * TOKENS * (IN_BLOCKS - BLOCKS * WIDTH * HIDDEN)


def test_rows_one_at_a_time_take_the_same_flops_and_less_memory(estimated):
    together, apart = (estimated(who, batch=4) for who in ("mlx-lm", "mlx-lm-by-row"))
    assert apart.total.flops == together.total.flops
    assert apart.peak < together.peak / 2


def test_ours_takes_the_gpu_route(estimated):
    by_op = estimated("ours").by_op
    launches = [work.launches for (kind, *_), work in by_op.items() if kind == "CustomKernel"]
    assert sum(launches) >= 2 * BLOCKS


def test_ours_trims_rows_as_it_would_on_a_gpu(estimated):
    options = {"data": "alpaca_eval", "data_rows": 4, "batch": 4}
    padded, by_row, ours = (
        estimated(who, **options).total.flops for who in ("mlx-lm", "mlx-lm-by-row", "ours")
    )
    assert ours < (padded + by_row) / 2 < padded
