"""Every transform, in every nesting, gives what it gives for the plain composition."""

import itertools

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten, tree_map

from swiglu_mlx import swiglu
from swiglu_mlx.device import cpu
from tests.support.compare import assert_close
from tests.support.layers import MODES, as_function, as_loss, gradients, make, ours, plain

each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


# Each maps a function of (params, x), with a result shaped like x, to another.
def grad(f):
    return mx.grad(lambda params, x: mx.sin(f(params, x)).sum(), argnums=1)


def param_grad(f):
    def penalised(params, x):
        grads = mx.grad(lambda params: mx.sin(f(params, x)).sum())(params)
        return x + mx.log(sum(mx.square(leaf).mean() for _, leaf in tree_flatten(grads)))

    return penalised


def jvp(f):
    def moved(params, x):
        [value], [tangent] = mx.jvp(lambda x: f(params, x), [x], [mx.cos(x)])
        return value + tangent

    return moved


def vmap(f):
    return lambda params, x: mx.vmap(lambda x: f(params, x))(mx.stack([x, -x])).mean(0)


TRANSFORMS = [grad, param_grad, jvp, vmap, mx.checkpoint]
NESTINGS = [pair for depth in (1, 2) for pair in itertools.product(TRANSFORMS, repeat=depth)]
# MLX itself drops the parameters' gradients here, whatever the function.
NESTINGS.remove((mx.checkpoint, jvp))


def nested(nesting, forward, layer, x):
    function = as_function(forward, layer)
    for transform in nesting:
        function = transform(function)
    params = layer.trainable_parameters()
    loss = mx.value_and_grad(lambda params, x: mx.sin(function(params, x)).sum(), (0, 1))
    return loss(params, x)


@each_mode
@pytest.mark.parametrize("kind", ["dense", "lora", "dora"])
@pytest.mark.parametrize("nesting", NESTINGS, ids=lambda n: "-".join(t.__name__ for t in n))
def test_gradient_of_nested_transforms(nesting, kind, mode):
    layer, x = make(kind, **mode), mx.random.normal((2, 3, 32))
    without_checkpoint = [transform for transform in nesting if transform is not mx.checkpoint]
    expected = nested(without_checkpoint, plain, layer, x)
    assert_close(nested(nesting, ours, layer, x), expected, tolerance=2e-4)


@each_mode
@pytest.mark.parametrize("tokens", [6, 40])
@pytest.mark.parametrize("nesting", [(jvp,), (grad,), (grad, jvp)])
def test_quantized_layers_have_jvp_and_second_derivatives(nesting, tokens, mode):
    layer, x = make("qlora", **mode), mx.random.normal((tokens, 32))
    assert_close(nested(nesting, ours, layer, x), nested(nesting, plain, layer, x), 2e-4)


@each_mode
def test_jvp_along_the_parameters(mode):
    layer, x = make(**mode), mx.random.normal((6, 32))
    params = layer.trainable_parameters()

    def tangent(forward):
        function = as_function(forward, layer)
        one = mx.array(1.0)
        return mx.jvp(lambda t: function(tree_map(lambda p: p * t, params), x), [one], [one])

    assert_close(tangent(ours), tangent(plain))


@each_mode
@pytest.mark.parametrize("in_axes", [(0, None), (0, 0), (None, 1)])
def test_vmap_over_an_ensemble_or_over_examples(mode, in_axes):
    layer = make(**mode)
    params, x = layer.trainable_parameters(), mx.random.normal((2, 2, 3, 32))
    if in_axes[0] is not None:
        params = tree_map(lambda p: mx.stack([p, 0.5 * p]), params)

    def batched(forward):
        return mx.vmap(mx.grad(as_loss(forward, layer), (0, 1)), in_axes)(params, x)

    assert_close(batched(ours), batched(plain))


@each_mode
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_compile_and_checkpoint_in_every_order_give_the_same_gradients(mode, dtype):
    layer, x = make(dtype=dtype, bias=False, **mode), mx.random.normal((8, 32)).astype(dtype)
    params, loss = layer.trainable_parameters(), as_loss(ours, layer)
    expected = mx.grad(loss, (0, 1))(params, x)
    for inner, outer in [
        (mx.checkpoint, lambda f: f),
        (mx.compile, lambda f: f),
        (lambda f: f, mx.compile),
        (mx.checkpoint, mx.compile),
        (lambda f: mx.checkpoint(mx.compile(f)), mx.compile),
    ]:
        assert_close(outer(mx.grad(inner(loss), (0, 1)))(params, x), expected, 1e-3)


@each_mode
def test_evaluating_inside_the_loss_keeps_the_gradients(mode):
    def evaluating(layer, x):
        mx.eval(out := layer(x))
        return out

    layer, x = make(**mode), mx.random.normal((6, 32))
    assert_close(gradients(evaluating, layer, x), gradients(plain, layer, x))


@pytest.mark.parametrize("transform", [grad, jvp, vmap])
def test_the_gate_alone_has_second_derivatives_far_from_zero(transform):
    x = mx.array([-100.0, -20.0, -1.0, 0.0, 0.5, 3.0, 20.0, 100.0])

    def second(gate):
        return grad(transform(lambda _, x: gate(x, mx.cos(x))))({}, x)

    assert_close(second(swiglu), second(lambda g, u: g * mx.sigmoid(g) * u), 1e-4)


@pytest.mark.parametrize(("kind", "traced_on"), [("dense", 2), ("qlora", 600)])
def test_eval_mode_compiles_shapeless_and_exports(kind, traced_on, tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "MIN_PRODUCTS_TO_PACE", 0)
    layer = make(kind, bias=False).eval()
    inputs = [mx.random.normal(shape) for shape in ((1, traced_on, 32), (3, 9, 32), (2, 700, 32))]
    path = str(tmp_path / "layer.mlxfn")
    mx.export_function(path, layer, inputs[0], shapeless=True)
    compiled = mx.compile(layer, shapeless=True)
    for x in inputs:
        assert_close(compiled(x), plain(layer, x))
        assert_close(mx.import_function(path)(x)[0], plain(layer, x))
