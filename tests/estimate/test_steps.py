"""The estimate of whole steps, in a process of its own, against the arithmetic of a Llama."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from benchmarks.estimate.steps import Job, estimate
from benchmarks.models import MODELS, Architecture

BLOCKS, WIDTH, HIDDEN, VOCABULARY, TOKENS = 2, 256, 1024, 4096, 512
IN_BLOCKS = BLOCKS * (4 * WIDTH * WIDTH + 3 * WIDTH * HIDDEN)
IN_HEAD = WIDTH * VOCABULARY
ATTENTION_FORWARD = BLOCKS * 2 * WIDTH * TOKENS * (TOKENS + 1)
ATTENTION_BACKWARD = BLOCKS * 10 * WIDTH * TOKENS**2


def add_small_model():
    MODELS["small"] = Architecture("llama", BLOCKS, WIDTH, HIDDEN, VOCABULARY, 4, 4, WIDTH // 4)


@pytest.fixture(scope="module")
def estimated():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), add_small_model) as pool:
        yield lambda who, blocks=BLOCKS, **options: pool.submit(
            estimate, Job("small", tokens=TOKENS, blocks=blocks, **options), who
        ).result()


@pytest.mark.parametrize("who", ["mlx-lm", "ours"])
def test_full_tuning_takes_six_flops_for_each_weight_and_token(estimated, who):
    matmuls = estimated(who, full_tuning=True).total.flops - ATTENTION_FORWARD - ATTENTION_BACKWARD
    assert matmuls == 6 * TOKENS * (IN_BLOCKS + IN_HEAD)


def test_checkpointing_repeats_each_block_once_but_for_its_last_matmul(estimated):
    plain = estimated("mlx-lm", full_tuning=True).total.flops
    checkpointed = estimated("mlx-lm", full_tuning=True, checkpoint=True).total.flops
    matmuls = checkpointed - plain - ATTENTION_FORWARD
    assert matmuls == 2 * TOKENS * (IN_BLOCKS - BLOCKS * WIDTH * HIDDEN)


def test_ours_takes_the_gpu_route(estimated):
    by_op = estimated("ours").by_op
    launches = [work.launches for (kind, *_), work in by_op.items() if kind == "CustomKernel"]
    assert sum(launches) >= 2 * BLOCKS


def test_sorting_or_a_batch_of_one_spares_mlx_lm_the_padding_that_we_skip(estimated):
    def flops(who, **options):
        return estimated(who, data="alpaca_eval", data_rows=4, **options).total.flops

    padded, by_row = flops("mlx-lm", batch=2), flops("mlx-lm", batch=1)
    assert by_row < flops("mlx-lm", batch=2, sort=True) < padded
    assert flops("ours", batch=2) < (padded + by_row) / 2
