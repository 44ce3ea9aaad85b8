import copy
import itertools
import pickle
import subprocess
import sys

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_flatten

from swiglu_mlx import SwiGLU, llama_hidden_dims, swiglu
from swiglu_mlx.core import mlp
from tests.support.compare import assert_close
from tests.support.layers import MODES, NAMES, gradients, make, matmuls, ours, plain, primitives

each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


@pytest.mark.parametrize(
    ("dims", "multiple_of", "multiplier", "hidden"),
    [
        (4096, 256, None, 11008),
        (5120, 256, None, 13824),
        (4096, 1024, 1.3, 14336),
        (8192, 4096, 1.3, 28672),
        (16384, 4096, 1.2, 53248),
        (2048, 256, 1.5, 8192),
        (1536, 8, None, 4096),
    ],
)
def test_hidden_dims_are_llamas(dims, multiple_of, multiplier, hidden):
    assert llama_hidden_dims(dims, multiple_of, multiplier) == hidden


def test_default_layer_has_llamas_width_and_no_bias():
    layer = SwiGLU(128)
    assert all(type(layer[name]) is nn.Linear for name in NAMES)
    assert layer.gate_proj.weight.shape == (512, 128)
    assert layer.num_parameters() == 3 * 512 * 128


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_parameter_count_is_logical_when_quantized(bits):
    layer = SwiGLU(64, 128, bias=True)
    nn.quantize(layer, bits=bits)
    assert layer.num_parameters() == 3 * 64 * 128 + 2 * 128 + 64


def test_parameter_count_includes_adapters():
    assert make("qlora", bias=False).num_parameters() == 3 * (32 * 64 + 4 * (32 + 64))


def test_repr_names_sizes_and_changed_options():
    assert repr(SwiGLU(4, 8, activation="gelu", recompute=True)).splitlines()[0] == (
        "SwiGLU(dims=4, hidden_dims=8, activation='gelu', recompute=True"
    )


def test_key_fixes_the_weights_and_leaves_the_global_generator_alone():
    expected = mx.random.uniform(key=mx.random.split(mx.random.state[0])[1])
    first, again, other = (SwiGLU(8, 8, True, key=mx.random.key(seed)) for seed in (1, 1, 2))
    assert mx.random.uniform() == expected
    assert_close(first.parameters(), again.parameters(), tolerance=0)
    assert not mx.array_equal(first.gate_proj.weight, other.gate_proj.weight)
    assert not mx.array_equal(first.gate_proj.weight, first.up_proj.weight)


@pytest.mark.parametrize("bias", [False, True])
def test_the_weights_are_those_of_three_linear_layers_from_the_same_seed(bias):
    mx.random.seed(3)
    expected = [nn.Linear(*shape, bias).parameters() for shape in ((4, 8), (4, 8), (8, 4))]
    mx.random.seed(3)
    for layer in (SwiGLU(4, 8, bias), SwiGLU(4, 8, bias, key=mx.random.key(3))):
        assert_close([layer[name].parameters() for name in NAMES], expected, tolerance=0)


@each_mode
@pytest.mark.parametrize("leading", [(), (1,), (5,), (2, 5), (2, 1, 3), (64, 3)])
def test_any_leading_dimensions(mode, leading):
    layer, x = make(**mode), mx.random.normal((*leading, 32))
    assert_close(gradients(ours, layer, x), gradients(plain, layer, x))


@each_mode
@pytest.mark.parametrize("kind", ["dense", "qlora"])
@pytest.mark.parametrize("shape", [(0, 32), (2, 0, 32)])
def test_zero_tokens_give_zero_gradients(mode, kind, shape):
    layer, x = make(kind, **mode), mx.zeros(shape)
    d_x, grads = layer.backward(x, x)
    assert layer(x).shape == d_x.shape == shape
    assert not any(grad.any() for _, grad in tree_flatten(grads))


@each_mode
@pytest.mark.parametrize("training", [True, False])
def test_backward_matches_grad_and_changes_nothing(mode, training):
    layer = make(("lora", "dense", "quantized"), **mode).train(training)
    x, d_out = mx.random.normal((2, 2, 5, 32))
    before = tree_flatten(layer.parameters())
    d_x, grads = layer.backward(x, d_out)
    assert all(
        a is b for (_, a), (_, b) in zip(before, tree_flatten(layer.parameters()), strict=True)
    )
    assert_close(d_x, mx.grad(lambda x: (plain(layer, x) * d_out).sum())(x))
    assert_close(grads, nn.value_and_grad(layer, lambda: (plain(layer, x) * d_out).sum())()[1])


@pytest.mark.parametrize("frozen", list(itertools.product([False, True], repeat=3)))
@pytest.mark.parametrize("recompute", [False, True])
def test_frozen_projections_cost_no_matmul(frozen, recompute):
    layer, x = make(recompute=recompute), mx.random.normal((5, 32))
    mx.eval(x)
    for name in itertools.compress(NAMES, frozen):
        layer[name].freeze()
    found = gradients(ours, layer, x)
    assert matmuls(found) == 9 - sum(frozen) + 2 * recompute
    assert_close(found, gradients(plain, layer, x))


def test_gradients_that_nobody_asks_for_cost_no_matmul():
    layer, x = make(), mx.ones((5, 32))
    assert matmuls(mx.value_and_grad(lambda x: layer(x).sum())(x)) == 6
    assert matmuls(nn.value_and_grad(layer, lambda: layer(x).sum())()) == 7


def test_recompute_is_free_inside_a_checkpointed_block():
    def count(layer):
        step = nn.value_and_grad(layer, lambda x: nn.utils.checkpoint(layer)(x).sum())
        return matmuls(step(mx.ones((5, 32))))

    assert count(make(recompute=True)) == count(make())


@each_mode
def test_a_frozen_weight_can_still_be_differentiated(mode):
    layer, x = make(**mode).freeze(), mx.random.normal((9, 32))
    params = layer.parameters()

    def grads(forward):
        return mx.grad(lambda params: mx.sin(forward(layer.update(params), x)).sum())(params)

    assert_close(grads(ours), grads(plain))


@each_mode
def test_shared_weights_get_the_sum_of_their_gradients(mode):
    layer, x = make(**mode), mx.random.normal((9, 32))
    layer.up_proj = layer.gate_proj

    def twice(forward):
        return lambda layer, x: forward(layer, forward(layer, x))

    found, expected = (gradients(twice(forward), layer, x) for forward in (ours, plain))
    assert_close(found[1][0]["up_proj"], expected[1][0]["up_proj"])
    assert_close(found[1][1], expected[1][1])


@pytest.mark.default_dispatch
def test_small_inputs_take_plain_autodiff():
    layer = make()
    for tokens, lean in ((2, False), (mlp.SMALL_INPUT // 32, True)):
        x = mx.random.normal((tokens, 32))
        found = gradients(ours, layer, x)
        assert ("CustomTransforms" in primitives(found)) == lean
        assert_close(found, gradients(plain, layer, x))


@each_mode
def test_trains_with_an_optimizer(mode):
    layer, optimizer = make(**mode), optim.AdamW(1e-2)
    x = mx.random.normal((8, 32))
    step = nn.value_and_grad(layer, lambda: mx.square(layer(x) - x).mean())
    losses = []
    for _ in range(30):
        loss, grads = step()
        optimizer.update(layer, grads)
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 10


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copies_keep_weights_and_options(clone):
    layer, x = make(activation="gelu", **MODES["recompute"]), mx.random.normal((9, 32))
    expected = gradients(ours, layer, x)
    twin = clone(layer)
    assert twin.settings == layer.settings
    assert_close(gradients(ours, twin, x), expected, tolerance=0)


@pytest.mark.parametrize("name", ["weights.safetensors", "weights.npz"])
def test_weights_survive_saving(name, tmp_path):
    layer = make()
    layer.save_weights(str(tmp_path / name))
    assert_close(make().load_weights(str(tmp_path / name)).parameters(), layer.parameters(), 0)


@each_mode
def test_the_backward_runs_on_the_stream_of_the_forward(mode, monkeypatch):
    from swiglu_mlx.core import backward

    stream, seen = mx.new_stream(mx.cpu), []
    original = backward.gate_backward

    def spy(*args):
        seen.append(mx.default_stream(mx.default_device()))
        return original(*args)

    def on_stream(layer, x):
        with mx.stream(stream):
            return layer(x)

    monkeypatch.setattr(backward, "gate_backward", spy)
    layer, x = make(**mode), mx.random.normal((3, 32))
    assert_close(gradients(on_stream, layer, x), gradients(plain, layer, x))
    assert seen == [stream]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: SwiGLU(0), ValueError, "dims to be a positive integer, received 0"),
        (lambda: SwiGLU(4.0), ValueError, "dims to be a positive integer, received 4.0"),
        (
            lambda: SwiGLU(4, True),
            ValueError,
            "hidden_dims to be a positive integer, received True",
        ),
        (lambda: SwiGLU(4, 8, "no"), ValueError, "bias to be True or False, received 'no'"),
        (lambda: SwiGLU(4, activation="swish"), ValueError, "one of silu, .*received 'swish'"),
        (lambda: SwiGLU(4, recompute="yes"), ValueError, "True or False, received 'yes'"),
        (lambda: SwiGLU(4, tile_tokens=8), ValueError, "recompute=True with tile_tokens=8"),
        (lambda: SwiGLU(4, recompute=True, tile_tokens=0), ValueError, "positive integer"),
        (lambda: SwiGLU(4, recompute=True, tile_tokens=2.5), ValueError, "received 2.5"),
        (lambda: SwiGLU(4, key=3), ValueError, "mx.random.key.*received 3"),
        (lambda: SwiGLU(4, dropout=0.1), TypeError, "dropout"),
        (lambda: SwiGLU(4)(mx.ones((2, 5))), ValueError, r"\(\.\.\., 4\), received \(2, 5\)"),
        (lambda: SwiGLU(4)(mx.array(1.0)), ValueError, r"received \(\)"),
        (lambda: SwiGLU(4)(mx.arange(4)), TypeError, "floating-point x, received .*int32"),
        (lambda: SwiGLU(4)(np.ones(4)), TypeError, "mx.array for x, received numpy.ndarray"),
        (lambda: SwiGLU(4).backward(mx.ones(4), mx.ones(3)), ValueError, r"\(4,\).*\(3,\)"),
        (lambda: swiglu(mx.ones(2), mx.arange(2)), TypeError, "floating-point up"),
        (lambda: swiglu(mx.ones(2), mx.ones(3)), ValueError, r"\(2\) and \(3\)"),
        (lambda: llama_hidden_dims(8, 0), ValueError, "multiple_of"),
        (lambda: llama_hidden_dims(8, 8, -1.0), ValueError, "multiplier.*received -1.0"),
    ],
)
def test_bad_input_names_what_was_expected_and_received(call, error, message):
    with pytest.raises(error, match=message):
        call()


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_import_loads_no_optional_package_and_changes_no_state():
    result = run_python(
        "import os, sys, mlx.core as mx; mx.random.seed(0); env = dict(os.environ)\n"
        "import swiglu_mlx\n"
        "assert env == os.environ and mx.array_equal(mx.random.state[0], mx.random.key(0))\n"
        "assert not {'mlx_lm', 'torch', 'transformers'} & sys.modules.keys()"
    )
    assert result.returncode == 0, result.stderr


def test_import_without_a_back_end_names_the_extra():
    result = run_python("import sys; sys.modules['mlx.core'] = None; import swiglu_mlx")
    assert "[cpu], [cuda12] or [cuda13]" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("recompute", [False, True])
def test_adapters_repeat_no_large_matmul_that_a_frozen_layer_does_not(recompute):
    def large_matmuls(kind, wrap):
        layer, x = make(kind, recompute=recompute), mx.ones((5, 32))
        mx.eval(x)
        return primitives(gradients(lambda layer, x: wrap(layer)(x), layer, x))["QuantizedMatmul"]

    for wrap in (lambda layer: layer, nn.utils.checkpoint):
        assert large_matmuls("qlora", wrap) == large_matmuls("quantized", wrap) <= 8
