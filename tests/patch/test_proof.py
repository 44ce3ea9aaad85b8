"""A patched model computes what it did before: what is proved, what is skipped, what falls back."""

import mlx.core as mx
import mlx.nn as nn
import pytest

from swiglu_mlx.lm.patch import patch
from tests.support.compare import assert_close
from tests.support.mlps import (
    DIMS,
    HIDDEN,
    MLP,
    as_stock,
    falls_back,
    reason_for_skipping,
    results,
    silu_gate,
    tokens,
    with_call,
)
from tests.support.mlps import backwards as backwards
from tests.support.mlps import uncompiled as uncompiled

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
plain = MLP.__call__


def in_float32(_, gate, up):
    return (nn.silu(gate.astype(mx.float32)) * up).astype(gate.dtype)


def textbook_gelu(_, g, up):
    return 0.5 * g * (1 + mx.tanh(0.7978845608 * (g + 0.044715 * g**3))) * up


def gpt_oss(alpha):
    def body(self, gate, up):
        gate = mx.clip(gate, None, 7)
        return (1 + mx.clip(up, -7, 7)) * gate * mx.sigmoid(self.get("alpha", alpha) * gate)

    return body


@pytest.mark.parametrize(("dtype", "tolerance"), [(mx.float32, 1e-4), (mx.bfloat16, 0.1)], ids=str)
@pytest.mark.parametrize(
    ("activation", "body"),
    [
        ("silu", lambda _, gate, up: up * gate * mx.sigmoid(gate)),
        ("silu", lambda _, up, gate: nn.silu(gate) * up),
        ("silu", in_float32),
        ("gelu", lambda _, gate, up: nn.gelu(gate) * up),
        ("gelu_tanh", lambda _, gate, up: nn.gelu_approx(gate) * up),
        ("gelu_tanh", textbook_gelu),
        ("relu", lambda _, gate, up: nn.relu(gate) * up),
        ("sigmoid", lambda _, gate, up: mx.sigmoid(gate) * up),
        ("gpt_oss", gpt_oss(1.702)),
    ],
)
def test_each_spelling_gets_its_activation(activation, body, dtype, tolerance, backwards):
    mlp, x = MLP(body), tokens(dtype=dtype) / (1 if dtype == mx.float32 else 8)
    mlp.set_dtype(dtype)
    expected = results(mlp, x)
    patch(mlp)
    assert_close(results(mlp, x), expected, tolerance)
    assert backwards == [activation]


@pytest.mark.parametrize("shape", [(DIMS,), (1, DIMS), (1, 1, DIMS), (2, 1, 3, DIMS)])
def test_any_rank_of_input_is_lean(shape, backwards):
    mlp = MLP()
    patch(mlp)
    assert_close(results(mlp, tokens(*shape)), as_stock(mlp, tokens(*shape)))
    assert backwards == ["silu"]


@mx.custom_function
def steeper(x):
    return x


steeper.vjp(lambda _, d_out, __: 2 * d_out)


@pytest.mark.parametrize(
    ("reason", "body"),
    [
        ("Minimum", lambda _, gate, up: nn.silu(mx.minimum(gate, 1e30)) * up),
        ("known", lambda _, gate, up: nn.silu(gate) * up * 1.0001),
        ("known", lambda _, gate, up: nn.silu(gate) * up * up),
        ("known", lambda _, gate, up: nn.gelu_fast_approx(gate) * up),
        ("known", gpt_oss(1.7)),
        ("AsType", lambda _, gate, up: (nn.silu(gate) * up).astype(mx.float16).astype(up.dtype)),
        ("Slice", lambda _, gate, up: nn.silu(gate) * up[..., ::-1]),
        ("Slice", lambda _, gate, up: nn.silu(gate) * up[:1]),
        ("StopGradient", lambda _, gate, up: gate * mx.sigmoid(mx.stop_gradient(gate)) * up),
        ("StopGradient", lambda _, gate, up: nn.gelu_approx(gate) * mx.stop_gradient(up)),
        ("traced|StopGradient", lambda _, gate, up: nn.silu(gate) * steeper(up)),
        ("traced", lambda _, gate, up: nn.silu(gate) * (up if up.max() < 1e9 else gate)),
        ("random", lambda _, gate, up: [mx.random.normal(), nn.silu(gate) * up][1]),
    ],
)
def test_any_other_gate_is_skipped(reason, body):
    assert any(word in reason_for_skipping(MLP(body)) for word in reason.split("|"))


@pytest.mark.parametrize(
    ("reason", "call"),
    [
        ("more before", lambda self, x: plain(self, 2 * x)),
        ("more before", lambda self, x: plain(self, mx.stop_gradient(x))),
        ("more after", lambda self, x: x + plain(self, x)),
        ("more after", lambda self, x: mx.stop_gradient(plain(self, x))),
        ("more after", lambda self, x: plain(self, x)[None]),
        ("more after", lambda self, x: plain(self, x).astype(mx.bfloat16)),
        ("returns a tuple", lambda self, x: (plain(self, x), None)),
        ("calls 6 projections", lambda self, x: plain(self, plain(self, x))),
        ("missing 1 required", lambda self, x, scale: scale * plain(self, x)),
        ("in place", lambda self, x: (plain(self, x), x.__imul__(2))[0]),
        ("exact type", lambda self, x: plain(self, x if type(self.a) is not nn.Linear else -x)),
    ],
)
def test_anything_around_the_projections_is_skipped(reason, call):
    assert reason in reason_for_skipping(with_call(call))


def test_a_module_that_reads_its_projections_weights_is_reported():
    def call(self, x):
        return self.c(nn.silu(x @ self.b.weight.T) * (x @ self.a.weight.T))

    assert "multiplies by weights itself" in reason_for_skipping(with_call(call))


def test_a_parameter_is_never_taken_for_a_constant():
    assert "known" in reason_for_skipping(MLP(gpt_oss(None), alpha=mx.array(1.702)))


def test_dropout_is_skipped_even_in_eval_mode_unless_it_is_off():
    def body(self, gate, up):
        return self.drop(nn.silu(gate) * up)

    assert "dropout" in reason_for_skipping(MLP(body, drop=nn.Dropout(0.1)).eval())
    assert patch(MLP(body, drop=nn.Dropout(0.0))).patched


@pytest.mark.parametrize(
    ("halves", "lean"),
    [
        (lambda y: mx.split(y, 2, axis=-1), True),
        (lambda y: (y[..., :HIDDEN], y[..., HIDDEN:]), True),
        (lambda y: mx.split(y, 2, axis=-1)[::-1], True),
        (lambda y: (y[..., ::2], y[..., 1::2]), False),
        (lambda y: (y[..., :HIDDEN], y[..., 1 : HIDDEN + 1]), False),
    ],
)
def test_a_fused_projection_must_be_split_into_halves(halves, lean, backwards):
    mlp = with_call(lambda self, x: self.c(silu_gate(self, *halves(self.a(x)))))
    mlp.a = nn.Linear(DIMS, 2 * HIDDEN)
    del mlp.b
    if lean:
        patch(mlp)
        assert_close(results(mlp, tokens()), as_stock(mlp, tokens()))
        assert backwards == ["silu"]
    else:
        assert "Slice" in reason_for_skipping(mlp)


def test_extra_arguments_are_lean_only_if_they_change_nothing(backwards):
    mlp = with_call(lambda self, x, by=None: plain(self, x) if by is None else by * plain(self, x))
    patch(mlp)
    x = tokens()
    assert_close(results(mlp, x, by=None), as_stock(mlp, x))
    assert mx.array_equal(mlp(x=x), mlp(x))
    for by in (2.0, mx.array(2.0)):
        with falls_back("more after"):
            assert_close(results(mlp, x, by), as_stock(mlp, x, by))
    with falls_back(), pytest.raises(TypeError, match="unexpected keyword"):
        mlp(x, unknown=1)
    assert backwards == ["silu"]


@pytest.mark.parametrize(
    "special",
    [lambda x: x.ndim == 2, lambda x: x.shape[0] == 7, lambda x: x.dtype == mx.float16],
)
def test_a_branch_on_the_input_is_followed(special):
    mlp = with_call(lambda self, x: -plain(self, x) if special(x) else plain(self, x))
    patch(mlp)
    x = tokens(7, DIMS, dtype=mx.float16)
    with falls_back("Negative"):
        assert_close(results(mlp, x), as_stock(mlp, x))


def test_a_branch_on_a_projection_is_followed():
    mlp = with_call(lambda m, x: plain(m, -x if isinstance(m.c, nn.QuantizedLinear) else x))
    patch(mlp)
    nn.quantize(mlp, group_size=32)
    with falls_back("Negative"):
        assert_close(results(mlp, tokens()), as_stock(mlp, tokens()))


def test_attributes_and_outside_state_are_read_at_each_call(backwards):
    outside = {"scale": None}

    def call(self, x):
        scale = self.scale or outside["scale"]
        return scale * plain(self, x) if scale else plain(self, x)

    mlp, x = with_call(call, scale=None), tokens()
    patch(mlp)
    results(mlp, x)  # a proof that was kept from this call would give wrong results below
    for state in (vars(mlp), outside):
        state["scale"] = 3.0
        with falls_back("more after"):
            assert_close(results(mlp, x), as_stock(mlp, x))
        state["scale"] = None
        results(mlp, x)
    assert backwards == ["silu"] * 3


def test_a_replaced_activation_is_followed(backwards):
    mlp, x = MLP(lambda self, gate, up: self.act(gate) * up, act=nn.SiLU()), tokens()
    patch(mlp)
    mlp.act = nn.GELU()
    assert_close(results(mlp, x), as_stock(mlp, x))
    mlp.act = nn.PReLU()
    with falls_back("known"):
        assert_close(results(mlp, x), as_stock(mlp, x))
    assert backwards == ["gelu"]


def test_a_class_that_is_rewritten_later_is_followed():
    trainer = pytest.importorskip("mlx_lm.tuner.trainer")
    mlp, stock = with_call(plain), MLP()
    patch(mlp.update(stock.parameters()))
    trainer.grad_checkpoint(type(mlp).__base__())
    with falls_back():
        assert_close(results(mlp, tokens()), results(stock, tokens()))


class Wrapped(nn.Module):
    def __init__(self, inner, dtype=mx.float32):
        super().__init__()
        self.inner, self.dtype, self.calls = inner, dtype, 0

    def __call__(self, x):
        self.calls += 1
        return mx.tanh(self.inner(x)).astype(self.dtype)


def test_unknown_projections_run_once_per_call_and_never_during_patch():
    mlp = MLP()
    mlp.a, mlp.b, mlp.c = layers = [Wrapped(mlp[name]) for name in "abc"]
    assert patch(mlp, recompute=True, tile_tokens=2).patched
    with pytest.warns(match="recompute=True is ignored"):
        found = results(mlp, tokens())
    assert [layer.calls for layer in layers] == [1, 1, 1]
    assert_close(found, as_stock(mlp, tokens()))


@pytest.mark.parametrize("kind", ["QQLinear", "BitLinear"])
def test_packed_projections_that_must_be_called_are_recognized_untouched(kind):
    home = nn if kind == "QQLinear" else pytest.importorskip("mlx_lm.models.bitlinear_layers")
    mlp = MLP()
    for name in "abc":
        mlp[name] = getattr(home, kind)(*mlp[name].weight.shape[::-1])
    weight = mlp.eval().a.weight
    assert patch(mlp).patched == [""]
    assert mlp.a.weight is weight


def test_a_cast_after_an_unknown_projection_is_not_dropped():
    mlp = with_call(lambda self, x: plain(self, x).astype(x.dtype))
    patch(mlp)
    mlp.c = Wrapped(mlp.c, mx.bfloat16)
    with falls_back("more after"):
        assert mlp(tokens()).dtype == mx.float32


def test_a_users_own_low_rank_adapter_is_a_projection(backwards):
    class Adapted(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base, self.low = base, nn.Sequential(nn.Linear(DIMS, 2), nn.Linear(2, HIDDEN))

        def __call__(self, x):
            return self.base(x) + self.low(x)

    mlp = MLP()
    mlp.b = Adapted(mlp.b)
    patch(mlp)
    assert_close(results(mlp, tokens()), as_stock(mlp, tokens()))
    assert backwards == ["silu"]


def test_modules_that_only_have_the_shapes_are_not_reported():
    class Attention(MLP):
        def __call__(self, x, mask=None):
            return self.c(mx.softmax(self.a(x) @ self.b(x).swapaxes(1, 2)) @ self.a(x))

    chain = with_call(lambda self, x: self.b(self.c(nn.relu(self.a(x)))))
    report = patch(nn.Sequential(Attention(), chain, MLP()), strict=True)
    assert report.patched == ["layers.2"]
