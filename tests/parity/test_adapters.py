"""LoRA and DoRA, with and without dropout, on dense and quantized bases."""

import mlx.core as mx
import pytest

from tests.support.layers import MODES
from tests.support.parity import (
    HALVES,
    PROJECTIONS,
    each_dtype,
    each_mode,
    each_route,
    inputs,
    make_layer,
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
each_dropout = pytest.mark.parametrize("dropout", [0.0, 0.25])


def next_masks(mlp, names, tiles):
    """The masks that mlx-lm's own dropout draws next, for tiles of these lengths."""
    mx.random.seed(1)
    drawn = {name: [] for name in names}
    for rows in tiles:
        for name in names:
            drawn[name].append(mlp[name].dropout(mx.ones((rows, len(mlp[name].lora_a)))))
    mx.random.seed(1)
    return {name: {"mask": mx.concatenate(masks)} for name, masks in drawn.items()}


@each_mode
@each_dropout
@each_dtype(mx.float32, *HALVES)
@each_kind
@each_route
def test_adapted_layers_agree(parity, kind, dtype, dropout, mode):
    mlp = make_layer(
        DIMS, HIDDEN, dtype, True, rank=4, dropout=dropout, **KINDS[kind], **MODES[mode]
    )
    masks = next_masks(mlp, PROJECTIONS, tiles=[4, 3] if mode == "recompute" else [TOKENS])
    x, d_out = inputs((TOKENS, DIMS), dtype)
    parity(mlp, x, d_out, references=reference_results(mlp, x, d_out, masks=masks))


@each_dtype(mx.float32, *HALVES)
@pytest.mark.parametrize("kind", ["lora", "dora"])
@each_route
def test_a_base_that_trains_with_its_adapter_agrees(parity, kind, dtype):
    mlp = make_layer(DIMS, HIDDEN, dtype, True, rank=4, **KINDS[kind]).unfreeze()
    parity(mlp, *inputs((TOKENS, DIMS), dtype))
