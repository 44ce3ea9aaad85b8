"""Parity at the shape that ``--shape`` chooses, and at awkward ones."""

from functools import lru_cache

import mlx.core as mx
import pytest

from swiglu_mlx import SwiGLU
from tests.support.parity import (
    HALVES,
    PROJECTIONS,
    each_dtype,
    each_mode,
    each_route,
    in_mode,
    inputs,
    make_layer,
    reference_results,
)

KINDS = {
    "dense": {},
    "4-bit": {"bits": 4},
    "lora": {"rank": 4},
    "4-bit-lora": {"rank": 4, "bits": 4},
}


@lru_cache(maxsize=1)  # the references are the slow part, and serve every route and mode
def make_case(tokens, dims, hidden, kind, dtype):
    with mx.stream(mx.cpu):
        mlp = make_layer(dims, hidden, dtype, True, **KINDS[kind])
        x, d_out = inputs((tokens, dims), dtype)
        return mlp, x, d_out, reference_results(mlp, x, d_out)


def assert_case_agrees(parity, shape, kind, dtype, mode):
    tokens, dims, hidden = shape
    source, x, d_out, references = make_case(*shape, kind, dtype)
    mlp = SwiGLU(dims, hidden, **in_mode(mode, tokens))
    for name in PROJECTIONS:
        mlp[name] = source[name]
    parity(mlp, x, d_out, references=references)


@each_mode
@each_route
@each_dtype(mx.float32, *HALVES)
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_agrees_at_the_chosen_shape(parity, shape, kind, dtype, mode):
    _, dims, hidden = shape
    if "bits" in KINDS[kind] and (dims % 32 or hidden % 32):
        pytest.skip("quantizing needs a D and an H that are multiples of 32")
    assert_case_agrees(parity, shape, kind, dtype, mode)


@each_mode
@each_route
@pytest.mark.parametrize(
    "awkward", [(252, 123, 431), (369, 341, 4231), (508, 128, 256), (63, 41, 41)], ids=str
)
def test_awkward_shapes_agree(parity, awkward, mode):
    assert_case_agrees(parity, awkward, "dense", mx.float32, mode)
