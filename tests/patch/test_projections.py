"""``patch`` outside the MLPs, in eval mode, and on adapters of classes that we do not know."""

import copy
import pickle
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest

from swiglu_mlx import SwiGLU, patch, unpatch
from swiglu_mlx.lm import patch_calls
from swiglu_mlx.transforms.calls import handler_of
from tests.support import tiny_models
from tests.support.compare import assert_close
from tests.support.mlps import (
    DIMS,
    HIDDEN,
    MLP,
    held_bytes,
    reason_for_skipping,
    results,
    tokens,
    with_call,
)
from tests.support.mlps import backwards as backwards
from tests.support.mlps import uncompiled as uncompiled

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
IDS = mx.arange(10).reshape(2, 5)
LONG_IDS = mx.arange(256).reshape(2, 128) % 90


@pytest.fixture
def on_cpu():
    with mx.stream(mx.cpu):
        yield


@pytest.fixture
def ours(monkeypatch):
    """For each time that our code did the work of a module, the name of the function."""
    runs = []

    def counted(name, fn):
        def run(*args):
            out = fn(*args)
            runs.extend([name] * (out is not None))
            return out

        return run

    for name in ("lean_linear", "eval_mlp", "eval_experts"):
        monkeypatch.setattr(patch_calls, name, counted(name, getattr(patch_calls, name)))
    return runs


def taken_over(model):
    return sorted(path for path, module in model.named_modules() if handler_of(module))


def test_adapters_outside_the_mlps_are_lean_and_counted_apart(ours):
    model = tiny_models.adapted(tiny_models.build())
    expected = results(model, IDS)
    report = patch(model)
    assert report.patched == ["model.layers.0.mlp", "model.layers.1.mlp"]
    assert report.projections == [
        f"model.layers.{n}.self_attn.{letter}_proj" for n in range(2) for letter in "qkvo"
    ]
    assert "projections    2  model.layers.*.self_attn.q_proj" in str(report)
    assert_close(results(model, IDS), expected, 1e-4)
    assert len(ours) == 8


def test_plain_projections_are_taken_over_only_on_a_cpu(monkeypatch):
    model = tiny_models.build(num_hidden_layers=1)
    monkeypatch.setattr("swiglu_mlx.device.gpu_backend", lambda: "metal")
    patch(model)
    assert taken_over(model) == ["model.layers.0.mlp"]
    monkeypatch.setattr("swiglu_mlx.device.gpu_backend", lambda: None)
    assert not patch(model).projections
    assert len(taken_over(model)) == 7  # with attention's four, the embedding and the head
    unpatch(model)
    assert not taken_over(model)


def test_code_that_asks_for_an_exact_type_still_gets_it(on_cpu):
    model = with_call(lambda self, x: self.a(x if type(self.a) is nn.Linear else -x))
    expected = model(tokens())
    assert "exact type" in reason_for_skipping(model)
    assert mx.array_equal(model(tokens()), expected)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_keeps_every_role(clone, on_cpu):
    model = tiny_models.adapted(tiny_models.build(), keys=["self_attn.q_proj"])
    patch(model)
    twin = clone(model)
    assert len({handler_of(module) for module in twin.modules()} - {None}) == 3
    assert taken_over(twin) == taken_over(model)
    assert "as_linear" in vars(type(twin.model.embed_tokens))
    assert_close(results(twin, IDS), results(model, IDS))


@pytest.mark.parametrize("file", ["layers.pkl", "layers_second_release.pkl"])
def test_a_pickle_of_each_release_loads_and_gives_its_outputs(file):
    saved = pickle.loads((Path(__file__).parents[1] / "data" / file).read_bytes())
    assert any(taken_over(module) for module, _ in saved["cases"])
    for module, output in saved["cases"]:
        assert_close(module(saved["x"]), output)


@pytest.mark.parametrize("bits", [None, 4])
def test_eval_mode_on_a_cpu_is_ours_for_a_prompt_and_stock_for_decoding(bits, on_cpu, ours):
    model = tiny_models.build(num_hidden_layers=1, tie_word_embeddings=True)
    if bits:
        nn.quantize(model, group_size=32, bits=bits)
    model = tiny_models.adapted(model).eval()
    expected = model(LONG_IDS), model(IDS[:1, :1])
    patch(model)
    assert mx.array_equal(model(IDS[:1, :1]), expected[1])
    assert not ours
    assert_close(model(LONG_IDS), expected[0], 1e-4)
    assert ours[:5] == [*["lean_linear"] * 4, "eval_mlp"]


def test_eval_mode_follows_a_change_silently(on_cpu, ours):
    mlp, x = MLP().eval(), tokens(256, DIMS)
    patch(mlp)
    mlp.body = lambda _, gate, up: gate * up
    assert mx.array_equal(mlp(x), mlp.c(mlp.b(x) * mlp.a(x)))
    assert not ours


def test_experts_in_eval_mode_match_stock(on_cpu, ours):
    switch = pytest.importorskip("mlx_lm.models.switch_layers")
    glu = switch.SwitchGLU(DIMS, HIDDEN, 4).eval()
    x, indices = tokens(256, DIMS), mx.random.randint(0, 4, (256, 2))
    expected = glu(x, indices)
    patch(glu)
    assert_close(glu(x, indices), expected)
    assert ours == ["eval_experts"]


def test_eval_mode_exports_compiles_shapeless_and_differentiates(on_cpu, ours, tmp_path):
    model = nn.Sequential(MLP(), Adapter(nn.Linear(DIMS, DIMS)), nn.Linear(DIMS, DIMS)).eval()
    mx.eval(model.parameters())
    x, longer = tokens(256, DIMS), tokens(300, DIMS)
    expected = results(model, x)
    patch(model)
    assert_close(results(model, x), expected)
    file = str(tmp_path / "model.mlxfn")
    mx.export_function(file, lambda x: model(x), x)
    assert_close(mx.import_function(file)(x), [expected["out"]])
    mx.enable_compile()
    compiled = mx.compile(lambda x: model(x), shapeless=True)
    assert [len(compiled(x)), len(compiled(longer))] == [256, 300]  # no kernel is built
    assert ours.count("eval_mlp") == 2  # nothing can be proved while compiling shapeless


class Adapter(nn.Module):
    """Low-rank adapters of a class that the package has never heard of."""

    def __init__(self, base, dropout=0.0, before=lambda x: x):
        super().__init__()
        outputs, inputs = base.weight.shape
        self.base, self.dropout, self.before = base.freeze(), nn.Dropout(dropout), before
        self.pairs = [
            [mx.random.normal((inputs, rank)) / 16, mx.random.normal((rank, outputs)) / 16]
            for rank in (2, 4)
        ]

    def __call__(self, x):
        out = self.base(x)
        for first, second in self.pairs:
            out += self.dropout(self.before(x)) @ first @ second
        return out


def needs_3d(x):
    _batch, _length, _width = x.shape
    return x


class Stack(nn.Module):
    """Several adapters of one matrix, each of which holds that matrix too, as in mflux."""

    def __init__(self, base):
        super().__init__()
        self.base, self.adapters = base, [Adapter(base), Adapter(base)]

    def __call__(self, x):
        update = mx.zeros_like(out := self.base(x))
        for adapter in self.adapters:
            for first, second in adapter.pairs:
                update += x @ first @ second
        return out + update


def adapted_mlp(**options):
    mlp = MLP()
    for name in "abc":
        mlp[name] = Adapter(mlp[name], **options)
    return mlp


@pytest.mark.parametrize("shape", [(2, 5, DIMS), (10, DIMS)], ids=str)
@pytest.mark.parametrize(
    ("options", "tiles"), [({}, 1), ({"recompute": True, "tile_tokens": 4}, 3)]
)
def test_unknown_adapters_match_stock_inside_and_outside(shape, options, tiles, backwards, ours):
    before = needs_3d if len(shape) == 3 else nn.Identity()
    model = nn.Sequential(adapted_mlp(before=before), Adapter(nn.Linear(DIMS, DIMS)))
    expected = results(model, tokens(*shape))
    report = patch(model, **options)
    assert (report.patched, report.projections) == (["layers.0"], ["layers.1"])
    assert not report.smaller_gain
    assert_close(results(model, tokens(*shape)), expected)
    assert (len(backwards), len(ours)) == (tiles, 1)


def test_a_stack_of_adapters_is_one_projection(backwards):
    model = nn.Sequential(MLP(), Stack(nn.Linear(DIMS, DIMS)))
    model.layers[0].b = Stack(model.layers[0].b)
    expected = results(model, tokens())
    report = patch(model, recompute=True, tile_tokens=5)
    assert (report.patched, report.projections) == (["layers.0"], ["layers.1"])
    assert_close(results(model, tokens()), expected, allow_zeros=True)  # the base has three paths
    assert len(backwards) == 2


def test_our_own_layer_recomputes_unknown_adapters_once_patched(backwards):
    layer = SwiGLU(DIMS, HIDDEN)
    layer.up_proj = Adapter(layer.up_proj)
    expected = results(layer, tokens())
    patch(layer, recompute=True, tile_tokens=4)
    backwards.clear()
    assert_close(results(layer, tokens()), expected)
    assert len(backwards) == 3
    unpatch(layer)
    assert type(layer) is SwiGLU


def test_an_unknown_adapter_with_dropout_gets_the_gradient_of_its_own_masks():
    model = nn.Sequential(adapted_mlp(dropout=0.5), Adapter(nn.Linear(DIMS, DIMS), dropout=0.5))
    x, direction = tokens() / 8, mx.random.normal((2, 5, DIMS))
    assert not patch(model).smaller_gain

    def loss(distance):
        mx.random.seed(1)
        return model(x + distance * direction).square().sum()

    slope = (loss(0.02) - loss(-0.02)) / 0.04
    assert_close(mx.grad(loss)(mx.array(0.0)), slope, 0.01)


def test_unknown_adapters_hold_half_as_much_and_far_less_with_recompute():
    mlp, x = adapted_mlp(), tokens(2, 128, DIMS)
    stock = held_bytes(mlp, x)
    patch(mlp)
    assert held_bytes(mlp, x) < stock / 2
    patch(mlp, recompute=True)
    assert held_bytes(mlp, x) < stock / 10


CALLS = []
UNSAFE = {
    "Scan op may mix tokens": lambda x: mx.cumsum(x, axis=1),
    "depends on the shape": lambda x: x / x.shape[1],
    "a list or dict outside it": lambda x: CALLS.append(x.shape) or x,
}


@pytest.mark.parametrize("reason", UNSAFE)
def test_an_adapter_that_is_not_repeatable_is_named_in_full_and_runs_once(reason):
    model = nn.Sequential(MLP(), Adapter(nn.Linear(DIMS, DIMS), before=UNSAFE[reason]))
    model.layers[0].a = Adapter(model.layers[0].a, before=UNSAFE[reason])
    CALLS.clear()
    expected, calls = results(model, tokens()), len(CALLS)
    report = patch(model, recompute=True, tile_tokens=3, strict=True)
    assert (list(report.smaller_gain), report.projections) == (["layers.0.a", "layers.1"], [])
    for note in report.smaller_gain.values():
        assert note.startswith("tests.patch.test_projections.Adapter ")
        assert reason in note
    with pytest.warns(match="recompute=True is ignored"):
        assert_close(results(model, tokens()), expected)
    assert len(CALLS) == 2 * calls


def test_an_adapter_that_changes_after_patch_is_proved_again(ours):
    adapter = Adapter(nn.Linear(DIMS, DIMS))
    patch(adapter)
    adapter(tokens())
    adapter.before = lambda x: x - x.mean(0)
    adapter(tokens())
    assert len(ours) == 1


@pytest.mark.parametrize(
    "mix",
    [
        lambda x, experts: x[experts],
        lambda x, experts: x * mx.cumsum(experts)[:, None, None],
        lambda x, experts: x * mx.arange(len(x))[:, None, None],
        lambda x, experts: x / experts.size,
        lambda x, experts: mx.gather_mm(x, x.swapaxes(1, 2) @ x, rhs_indices=experts),
    ],
)
def test_unknown_experts_that_mix_tokens_are_not_repeatable(mix):
    switch = pytest.importorskip("mlx_lm.models.switch_layers")

    class Mixing(switch.SwitchLinear):
        def __call__(self, x, experts, sorted_indices):
            return super().__call__(mix(x, experts), experts, sorted_indices)

    class Copy(switch.SwitchLinear):
        pass

    glu = switch.SwitchGLU(DIMS, HIDDEN, 4)
    glu.up_proj.__class__, glu.gate_proj.__class__ = Mixing, Copy
    [(path, note)] = patch(glu).smaller_gain.items()
    assert path == "up_proj"
    assert "mix tokens" in note or "shape of the batch" in note


def test_a_layer_with_an_activation_is_not_taken_for_an_adapter():
    model = nn.Sequential(MLP(), nn.Sequential(nn.LayerNorm(DIMS), nn.Linear(DIMS, 8), nn.ReLU()))
    model.layers.append(nn.Sequential(Adapter(nn.Linear(8, DIMS)), nn.ReLU()))
    report = patch(model)
    assert (report.projections, report.smaller_gain) == (["layers.2.layers.0"], {})
