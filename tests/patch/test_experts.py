"""``patch`` on mlx-lm's ``SwitchGLU``."""

import copy

import mlx.core as mx
import mlx.nn as nn
import pytest

from swiglu_mlx.lm.patch import patch
from tests.support.compare import assert_close
from tests.support.mlps import DIMS, HIDDEN, results, tokens
from tests.support.mlps import backwards as backwards
from tests.support.mlps import uncompiled as uncompiled

switch = pytest.importorskip("mlx_lm.models.switch_layers")
activations = pytest.importorskip("mlx_lm.models.activations")
lora = pytest.importorskip("mlx_lm.tuner.lora")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")
EXPERTS = 4


def quantize(glu):
    nn.quantize(glu, group_size=32, bits=4)


def adapt(glu):
    glu.freeze()
    for name in ("gate_proj", "up_proj", "down_proj"):
        glu[name] = lora.LoRASwitchLinear.from_base(glu[name], r=4)
        glu[name].lora_b = 0.01 * mx.random.normal(glu[name].lora_b.shape)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 1), (21, 3), (2, 16, 2), (64, 1)], ids=str)
@pytest.mark.parametrize(
    "steps", [[], [quantize], [quantize, adapt]], ids=["plain", "4-bit", "QLoRA"]
)
def test_experts_match_stock_whether_or_not_it_sorts(steps, shape, recompute, backwards):
    glu = switch.SwitchGLU(DIMS, HIDDEN, EXPERTS)
    for step in steps:
        step(glu)
    x, indices = tokens(*shape[:-1], DIMS), mx.random.randint(0, EXPERTS, shape)
    expected = results(glu, x, indices)
    assert patch(glu, recompute=recompute).patched == [""]
    assert_close(results(glu, x, indices=indices), expected)
    assert backwards == ["silu"]


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("gpt_oss", activations.SwigluOAI()),
        ("gelu_tanh", lambda up, gate: nn.gelu_approx(gate) * up),
    ],
)
def test_the_gate_of_the_experts_is_proved(name, activation, backwards):
    glu = switch.SwitchGLU(DIMS, HIDDEN, EXPERTS, activation, bias=True)
    x, indices = tokens(), mx.random.randint(0, EXPERTS, (2, 5, 2))
    expected = results(glu, x, indices)
    patch(glu)
    assert_close(results(glu, x, indices), expected)
    assert backwards == [name]


def test_experts_quantized_with_default_bits_are_patched():
    glu = switch.SwitchGLU(DIMS, HIDDEN, EXPERTS)
    nn.quantize(glu, group_size=32)  # which leaves ``bits`` as None on each projection
    assert patch(glu).patched == [""]


class Rerouted(switch.SwitchGLU):
    def __call__(self, x, indices):
        return super().__call__(x, indices[..., ::-1])


class Summed(switch.SwitchGLU):
    def __call__(self, x, indices):
        return super().__call__(x, indices).sum(-2)


def test_other_routes_and_gates_are_skipped_and_ungated_experts_ignored():
    sizes = DIMS, HIDDEN, EXPERTS
    capped = switch.SwitchGLU(*sizes, lambda up, gate: nn.silu(gate) * mx.minimum(up, 10))
    model = nn.Sequential(Rerouted(*sizes), Summed(*sizes), capped, switch.SwitchMLP(*sizes))
    with pytest.warns(UserWarning, match="Nothing was patched"):
        before, after, gate = patch(model).skipped.values()
    assert "more before" in before
    assert "more after" in after
    assert "Minimum" in gate


def test_a_model_with_a_trainable_router_matches_stock(backwards):
    moe = pytest.importorskip("mlx_lm.models.mixtral")
    sizes = {"hidden_size": DIMS, "intermediate_size": HIDDEN, "num_local_experts": EXPERTS}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    stock = moe.Model(
        moe.ModelArgs("mixtral", vocab_size=50, num_hidden_layers=2, **sizes, **heads)
    )
    model, ids = copy.deepcopy(stock), mx.arange(40).reshape(2, 20)
    assert len(patch(model, strict=True).patched) == 2
    assert_close(results(model, ids), results(stock, ids))
    assert len(backwards) == 2


@pytest.mark.default_dispatch
@pytest.mark.parametrize("training", [True, False])
def test_half_precision_experts_run_on_a_cpu_however_few_the_tokens(training):
    experts, x, indices = (
        switch.SwitchGLU(8, 16, 4),
        mx.random.normal((3, 8)),
        mx.array([[0, 2]] * 3),
    )
    expected = experts(x, indices)
    experts.set_dtype(mx.bfloat16)
    patch(experts.train(training))
    with mx.stream(mx.cpu):
        assert_close(experts(x.astype(mx.bfloat16), indices).astype(mx.float32), expected, 0.03)
