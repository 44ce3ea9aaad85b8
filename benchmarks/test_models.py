"""Whole models with random weights, measured on this machine."""

from contextlib import ExitStack
from itertools import product

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.tuner import trainer

import swiglu_mlx
from benchmarks.batches import PUBLIC_ROWS, batches, even_rows
from benchmarks.contenders import CONTENDERS, PEERS, compiled_step, stock_checkpointing
from benchmarks.models import MODELS, Architecture, add_adapters, lazy_model
from benchmarks.peers import TORCH_DEVICE, torch_model_step
from benchmarks.workloads import evaluated
from swiglu_mlx.step.checkpointing import checkpointing

slow = pytest.mark.slow
each_side = pytest.mark.parametrize("who", ["mlx-lm", "ours"])
WEIGHTS = {
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "4-bit": {"dtype": "bfloat16", "bits": 4},
}
SMOLLM2 = MODELS["SmolLM2-135M"]
# The blocks, the adapted blocks and the vocabulary shrink together, so each keeps its share.
SHORTENED = SMOLLM2._replace(num_hidden_layers=6, vocab_size=9856)
SHORTENED_ADAPTED_BLOCKS = 3


def ready(model):
    mx.eval(model.parameters())
    return model


def run_each(step, inputs):
    for batch in inputs:
        mx.eval(step(*batch))


STEP_WORK = {
    "gsm8k, 2 batches of 8": (PUBLIC_ROWS["gsm8k"][:16], 8),
    "short rows, 8 x 32 tokens": (even_rows(8, 32), 8),
    "even rows, 4 x 256 tokens": (even_rows(4, 256), 4),
}


def step_cells():
    for work, checkpoint, who in product(STEP_WORK, [False, True], [*PEERS, "ours"]):
        if work.startswith("even") or not checkpoint:
            marks = [slow] * (checkpoint or work.startswith("gsm8k"))
            yield pytest.param(work, checkpoint, who, marks=marks)


@pytest.mark.parametrize(("work", "checkpoint", "who"), list(step_cells()))
def test_float32_step(record, work, checkpoint, who):
    model = lazy_model(SHORTENED, "float32")
    add_adapters(model, SHORTENED_ADAPTED_BLOCKS)
    inputs = batches(*STEP_WORK[work], SHORTENED.vocab_size)
    row = {"work": work + ", checkpointed" * checkpoint}
    with CONTENDERS[who](ready(model), checkpoint) as step:
        rounds = 1 if len(inputs) > 1 else 2
        record(lambda: run_each(step, inputs), "float32 step", row, who, rounds=rounds)


@slow
@each_side
@pytest.mark.parametrize("weights", WEIGHTS)
def test_smollm2_step(record, weights, who):
    model = lazy_model(SMOLLM2, **WEIGHTS[weights])
    add_adapters(model)
    [(batch, lengths)] = batches(even_rows(2, 128), 2, SMOLLM2.vocab_size)
    with CONTENDERS[who](ready(model), False) as step:

        def compile_only():
            mx.eval(step(batch[:, :3], lengths))  # builds the kernels
            step(batch, lengths)  # traces this shape

        takes_minutes = who == "mlx-lm" and weights != "float32"
        options = {"warm_up": compile_only, "rounds": 1} if takes_minutes else {"rounds": 2}
        run = evaluated(lambda: step(batch, lengths))
        record(run, "SmolLM2 step", {"weights": weights}, who, **options)


@slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"] if TORCH_DEVICE else [])
def test_smollm2_step_in_pytorch(record, dtype):
    run = torch_model_step(SMOLLM2, dtype, rows=2, tokens=128)
    record(run, "SmolLM2 step", {"weights": dtype}, "torch", rounds=2)


@each_side
@pytest.mark.parametrize(
    ("tokens", "weights"),
    [
        pytest.param(tokens, weights, marks=[slow] * (tokens > 1 and weights != "float32"))
        for tokens, weights in product([256, 1], WEIGHTS)
    ],
)
def test_eval_mode(record, tokens, weights, who):
    model = ready(lazy_model(SHORTENED, **WEIGHTS[weights])).eval()
    if who == "ours":
        swiglu_mlx.patch(model, strict=True)
    [(batch, _)] = batches(even_rows(1, tokens), 1, SHORTENED.vocab_size)
    options = {}
    if who == "mlx-lm" and tokens > 1 and weights != "float32":  # which takes many seconds
        options = {"warm_up": evaluated(lambda: model(batch[:, :2])), "rounds": 1}
    row = {"tokens": tokens, "weights": weights}
    record(evaluated(lambda: model(batch[:, :tokens])), "model eval", row, who, **options)


def plain_logprobs(head, hidden, targets):
    logits = head.as_linear(hidden).astype(mx.float32)
    return -nn.losses.cross_entropy(logits, targets)


@pytest.mark.parametrize(("who", "compiled"), list(product(["plain", "ours"], [False, True])))
@pytest.mark.parametrize("tokens", [500, pytest.param(2000, marks=slow)])
def test_token_logprobs(record, tokens, who, compiled):
    head = ready(nn.Embedding(SMOLLM2.vocab_size, SMOLLM2.hidden_size)).freeze()
    hidden = mx.random.normal((tokens, SMOLLM2.hidden_size))
    targets = mx.random.randint(0, SMOLLM2.vocab_size, (tokens,))
    logprobs = swiglu_mlx.token_logprobs if who == "ours" else plain_logprobs
    # Not linear in the log-probabilities, as in DPO, so their gradient is not known beforehand.
    step = mx.value_and_grad(lambda hidden: nn.log_sigmoid(logprobs(head, hidden, targets).mean()))
    step = mx.compile(step) if compiled else step
    record(evaluated(lambda: step(hidden)), "logprobs", {"tokens": tokens}, who, rounds=1)


@pytest.mark.parametrize(
    ("blocks", "tokens"),
    [(32, 8192), pytest.param(64, 8192, marks=slow), pytest.param(32, 16384, marks=slow)],
)
@each_side
def test_building_the_graph(record, blocks, tokens, who):
    model = lazy_model(Architecture("llama", blocks, 16, 48, 64, 2, 2, 8), "float32")
    add_adapters(model, blocks, dropout=0.05)
    [batch] = batches(even_rows(1, tokens), 1, 64)
    ready(model)
    with ExitStack() as stack:
        if who == "ours":
            swiglu_mlx.patch(model, recompute=True, strict=True)
            stack.enter_context(checkpointing(model.layers))
        else:
            stack.enter_context(stock_checkpointing(model, True))
        step = compiled_step(model, swiglu_mlx.lm_loss if who == "ours" else trainer.default_loss)
        row = {"blocks": blocks, "tokens": tokens}
        record(lambda: step(*batch), "building", row, who, warm_up=False, rounds=1)


def test_patching(record):
    model = lazy_model(SHORTENED._replace(num_hidden_layers=80), "bfloat16")
    record(lambda: swiglu_mlx.patch(model), "start-up", {"what": "`patch` on 80 blocks"})
