"""LoRA and DoRA, with and without dropout, on dense and quantized bases."""

import mlx.core as mx
import pytest

from swiglu_mlx.core.linears import Repeatable
from swiglu_mlx.core.mlp import gated_mlp, lean_linear
from swiglu_mlx.device import GPU
from tests.support.layers import MODES
from tests.support.parity import (
    HALVES,
    PROJECTIONS,
    each_dtype,
    each_mode,
    each_route,
    inputs,
    make_layer,
    on,
    reference_results,
)

TOKENS, DIMS, HIDDEN = 7, 32, 64
KINDS = {
    "lora": {},
    "4-bit-lora": {"bits": 4},
    "dora": {"dora": True},
    "4-bit-dora": {"dora": True, "bits": 4},
}
each_kind = pytest.mark.parametrize("kind", KINDS)
# Only the first tile draws the masks that mlx-lm would, so dropout gets a single tile here.
CASES = {
    "tiles": MODES["recompute"],
    "dropout": {"dropout": 0.25},
    "dropout-recompute": {"dropout": 0.25, "recompute": True},
}


def next_masks(mlp, names):
    """The masks that mlx-lm's own dropout draws next."""
    mx.random.seed(1)
    masks = {
        name: {"mask": mlp[name].dropout(mx.ones((TOKENS, len(mlp[name].lora_a))))}
        for name in names
    }
    mx.random.seed(1)
    return masks


@pytest.mark.parametrize("case", CASES)
@each_dtype(mx.float32, *HALVES)
@each_kind
@each_route
def test_adapted_layers_agree(parity, kind, dtype, case):
    mlp = make_layer(DIMS, HIDDEN, dtype, True, rank=4, **KINDS[kind], **CASES[case])
    masks = next_masks(mlp, PROJECTIONS)
    x, d_out = inputs((TOKENS, DIMS), dtype)
    parity(mlp, x, d_out, references=reference_results(mlp, x, d_out, masks=masks))


@each_dtype(mx.float32, *HALVES)
@pytest.mark.parametrize("kind", ["lora", "dora"])
@each_route
def test_a_base_that_trains_with_its_adapter_agrees(parity, kind, dtype):
    mlp = make_layer(DIMS, HIDDEN, dtype, True, rank=4, **KINDS[kind]).unfreeze()
    parity(mlp, *inputs((TOKENS, DIMS), dtype))


@each_dtype(*HALVES)
@each_route
def test_an_adapter_of_high_rank_agrees(parity, dtype):
    mlp = make_layer(DIMS, HIDDEN, dtype, rank=GPU.max_rank_to_double + 1)
    parity(mlp, *inputs((TOKENS, DIMS), dtype))


@each_dtype(*HALVES)
@each_route
def test_adapters_in_the_dtype_of_their_base_agree(parity, dtype):
    mlp = make_layer(DIMS, HIDDEN, dtype, rank=4)
    mlp.set_dtype(dtype)
    parity(mlp, *inputs((TOKENS, DIMS), dtype))


@each_mode
@each_route
def test_adapters_that_are_only_known_to_be_repeatable_agree(parity, mode):
    def call(mlp, x):
        return gated_mlp([Repeatable(mlp[name]) for name in PROJECTIONS], x, mlp.settings)

    mlp = make_layer(DIMS, HIDDEN, mx.bfloat16, rank=4, **MODES[mode])
    parity(mlp, *inputs((TOKENS, DIMS), mx.bfloat16), call=call)


@pytest.mark.parametrize("dropout", [0, 0.25])
@each_dtype(mx.float32, *HALVES)
@each_kind
@each_route
def test_an_adapted_projection_outside_an_mlp_agrees(parity, kind, dtype, dropout):
    mlp = make_layer(DIMS, HIDDEN, dtype, True, rank=4, dropout=dropout, **KINDS[kind])
    del mlp["gate_proj"], mlp["down_proj"]
    x, d_y = inputs((TOKENS, DIMS), dtype)[0], inputs((TOKENS, HIDDEN), dtype)[1]
    masks = next_masks(mlp, ["up_proj"])
    references = reference_results(mlp, x, d_y, projection="up_proj", masks=masks)
    parity(mlp, x, d_y, call=lambda mlp, x: lean_linear(mlp.up_proj, x), references=references)


@pytest.mark.parametrize("bits", [None, 4])
def test_a_gpu_leaves_a_projection_with_no_adapter_to_mlx(bits):
    with on("host-metal"):
        mlp = make_layer(DIMS, HIDDEN, mx.bfloat16, bits=bits)
        for training in (True, False):
            assert (
                lean_linear(mlp.up_proj.train(training), mx.ones((256, DIMS), mx.bfloat16)) is None
            )
