"""``patch`` and ``unpatch``: the report, the options, and life with MLX's and mlx-lm's tools."""

import copy
import pickle

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten

from swiglu_mlx import SwiGLU
from swiglu_mlx.lm.patch import patch, unpatch
from swiglu_mlx.settings import Settings
from tests.support.compare import assert_close
from tests.support.mlps import DIMS, HIDDEN, MLP, results, tiny_llama, tokens
from tests.support.mlps import backwards as backwards
from tests.support.mlps import uncompiled as uncompiled

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
IDS = mx.arange(10).reshape(2, 5)


def clamped():
    return MLP(lambda _, gate, up: nn.silu(gate) * mx.clip(up, -1e4, 1e4))


def test_the_report_lists_paths_in_order_and_prints_as_a_table():
    model = nn.Sequential(MLP(), clamped(), MLP(), nn.Linear(DIMS, DIMS))
    report = patch(model)
    assert report.patched == ["layers.0", "layers.2"]
    assert list(report.skipped) == ["layers.1"]
    assert str(report).splitlines() == [
        "patched    2  layers.*",
        f"skipped    1  layers.1  {report.skipped['layers.1']}",
    ]


def test_the_root_module_is_patched_with_the_right_roles(backwards):
    mlp = MLP()
    for layer, bias in ((mlp.b, 1.0), (mlp.a, 2.0), (mlp.c, 0.0)):
        layer.weight, layer.bias = mx.zeros_like(layer.weight), mx.full(layer.bias.shape, bias)
    mlp.c.weight = mx.eye(DIMS, HIDDEN)
    assert patch(mlp).patched == [""]
    assert results(mlp, tokens())["out"][0, 0, 0].item() == pytest.approx(1.46212, abs=1e-5)
    assert backwards == ["silu"]


def test_names_types_and_printing_stay_as_they_were():
    model = tiny_llama()

    def appearance():
        trees = tree_flatten(model.parameters()), model.named_modules()
        return repr(model), [[(name, id(leaf)) for name, leaf in tree] for tree in trees]

    before, kind = appearance(), type(model.layers[0].mlp)
    patch(model, recompute=True)
    assert appearance() == before
    assert isinstance(model.layers[0].mlp, kind)


def test_a_short_input_in_eval_mode_runs_the_original_code_and_no_proof(monkeypatch):
    model = tiny_llama().eval()
    expected = model(IDS)
    assert len(patch(model).patched) == 2
    monkeypatch.delattr("swiglu_mlx.lm.patch_calls.prove")
    assert mx.array_equal(model(IDS), expected)
    assert not any(module.training for module in model.modules())


@pytest.mark.default_dispatch
def test_a_tiny_input_runs_the_original_code(backwards):
    mlp = MLP()
    patch(mlp)
    for count, runs in ((4, 0), (2**16 // DIMS, 1)):
        results(mlp, tokens(count, DIMS))
        assert len(backwards) == runs


def test_unpatch_restores_classes_and_attributes(backwards):
    mlp = MLP()
    attributes = dict(vars(mlp))
    patch(mlp)
    patch(mlp, recompute=True)
    for _ in range(2):
        unpatch(mlp)
        assert (type(mlp), vars(mlp)) == (MLP, attributes)
    results(mlp, tokens())
    assert not backwards


def test_patching_again_applies_the_new_options(backwards):
    mlp = MLP()
    for options, tiles in (({}, 1), ({"recompute": True, "tile_tokens": 4}, 3), ({}, 1)):
        backwards.clear()
        assert patch(mlp, **options).patched == [""]
        results(mlp, tokens())
        assert (len(backwards), type(mlp).__bases__) == (tiles, (MLP,))


def test_other_instances_of_the_class_are_left_alone(backwards):
    patch(MLP())
    results(MLP(), tokens())
    assert not backwards


def test_a_module_at_two_paths_is_reported_twice_and_wrapped_once(backwards):
    model = nn.Sequential(*[MLP()] * 2)
    expected = results(model, tokens())
    assert patch(model).patched == ["layers.0", "layers.1"]
    assert_close(results(model, tokens()), expected, allow_zeros=True)  # one path gets the gradient
    assert len(backwards) == 2
    unpatch(model)
    assert type(model.layers[0]) is MLP


def test_our_own_layer_takes_the_options_and_gets_its_own_back():
    own = Settings("gelu", True, 7)
    layer = SwiGLU(DIMS, HIDDEN, **vars(own))
    model = nn.Sequential(layer)
    for undo in (unpatch, patch):
        assert patch(model, recompute=True, tile_tokens=3).patched == ["layers.0"]
        patch(model, recompute=True, tile_tokens=4)
        assert (type(layer), layer.settings) == (SwiGLU, Settings("gelu", True, 4))
        undo(model)
        assert layer.settings == own


def test_patching_nothing_warns():
    plain = nn.Sequential(nn.Linear(DIMS, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, DIMS))
    with pytest.warns(UserWarning, match="no gated MLP found"):
        report = patch(plain)
    assert (report.patched, report.skipped) == ([], {})


def test_strict_raises_before_anything_is_changed():
    model = nn.Sequential(MLP(), SwiGLU(DIMS, HIDDEN), clamped())
    with pytest.raises(ValueError, match=r"layers\.2 .*Maximum"):
        patch(model, recompute=True, strict=True)
    assert type(model.layers[0]) is MLP
    assert not model.layers[1].settings.recompute


@pytest.mark.parametrize(
    "options",
    [{"recompute": 1}, {"tile_tokens": 4}, {"recompute": True, "tile_tokens": 0}, {"strict": "no"}],
)
def test_bad_options_change_nothing(options):
    mlp = MLP()
    with pytest.raises(ValueError, match=r"Expected .* received"):
        patch(mlp, **options)
    assert type(mlp) is MLP


@pytest.mark.parametrize("function", [patch, unpatch])
def test_the_pair_that_mlx_lm_loads_is_refused(function):
    with pytest.raises(TypeError, match="Module, received tuple"):
        function((MLP(), "tokenizer"))


def test_patch_evaluates_no_weight_and_draws_no_random_number():
    model = tiny_llama(layers=80)
    model.noisy = MLP(lambda self, gate, up: self.drop(nn.silu(gate) * up), drop=nn.Dropout())
    state = mx.random.state[0].tolist()
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    report = patch(model)
    assert mx.get_peak_memory() - before < model.noisy.a.weight.nbytes
    assert mx.random.state[0].tolist() == state
    assert (len(report.patched), list(report.skipped)) == (80, ["noisy"])


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_is_patched_too_and_is_unpatched_alone(clone, backwards):
    mlp = MLP()
    expected = results(mlp, tokens())
    patch(mlp, recompute=True, tile_tokens=5)
    twin = clone(mlp)
    assert_close(results(twin, tokens()), expected)
    assert len(backwards) == 2
    unpatch(twin)
    assert type(twin) is MLP is not type(mlp)


def test_a_copied_model_keeps_its_shared_modules_shared():
    model = nn.Sequential(*[MLP()] * 2)
    patch(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.layers[0] is twin.layers[1] is not model.layers[0]


def test_saved_weights_load_into_a_stock_model_and_back(tmp_path):
    file = str(tmp_path / "weights.safetensors")
    model, stock = tiny_llama(), tiny_llama()
    patch(model)
    model.save_weights(file)
    stock.load_weights(file)
    stock.save_weights(file := str(tmp_path / "again.safetensors"))
    assert_close(results(model.load_weights(file), IDS), results(stock, IDS))


def quantize(model):
    nn.quantize(model, group_size=32)


def adapt(model, use_dora=False):
    from mlx_lm.tuner.utils import linear_to_lora_layers

    mx.random.seed(3)
    model.freeze()
    linear_to_lora_layers(model, 2, {"rank": 4, "scale": 2.0, "dropout": 0.0}, use_dora)
    for module in model.modules():
        if "lora_b" in module:
            module.lora_b = 0.1 * mx.random.normal(module.lora_b.shape)


def dora(model):
    adapt(model, use_dora=True)


def fuse(model):
    from mlx.utils import tree_unflatten

    fused = [(name, m.fuse()) for name, m in model.named_modules() if hasattr(m, "fuse")]
    model.update_modules(tree_unflatten(fused))


def shard(model):
    model.shard(mx.distributed.init())  # a group of one process


def checkpoint(model):
    from mlx_lm.tuner.trainer import grad_checkpoint

    block = type("Block", (type(model.layers[0]),), {})  # its class is rewritten for good
    for layer in model.layers:
        layer.__class__ = block
    grad_checkpoint(model.layers[0])


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("first", [True, False], ids=["patch first", "patch last"])
@pytest.mark.parametrize(
    "steps",
    [[quantize], [adapt], [dora], [quantize, adapt], [adapt, fuse], [shard], [adapt, checkpoint]],
    ids=lambda steps: "+".join(step.__name__ for step in steps),
)
def test_mlx_lm_tools_work_before_or_after_patch(steps, first, recompute, backwards):
    model = tiny_llama()
    stock = copy.deepcopy(model)
    if first:
        patch(model, recompute=recompute, strict=True)
    for step in steps:
        step(model)
        step(stock)
    if not first:
        patch(model, recompute=recompute, strict=True)
    assert_close(results(model, IDS), results(stock, IDS))
    assert len(backwards) == 2


def test_checkpointing_a_patched_mlp_keeps_the_lean_backward(backwards):
    trainer = pytest.importorskip("mlx_lm.tuner.trainer")
    mlp = type("Disposable", (MLP,), {})()
    expected = results(mlp, tokens())
    patch(mlp)
    trainer.grad_checkpoint(mlp)
    assert_close(results(mlp, tokens()), expected)
    assert backwards == ["silu"]


def test_a_call_is_proved_inside_compile_and_vmap(backwards):
    mlp, x = MLP(), tokens()
    gradient = mx.grad(lambda x: mlp(x).square().sum())
    expected = {"out": gradient(x)}
    patch(mlp)
    assert_close({"out": mx.vmap(gradient)(x)}, expected)
    mx.enable_compile()
    state = [mlp.state, mx.random.state]
    compiled = mx.compile(gradient, inputs=state, outputs=state)
    for _ in range(2):
        assert compiled(x).shape == x.shape  # not evaluated, so that no kernel is built
    assert backwards == ["silu"] * 2


def test_a_new_instance_of_a_patched_modules_class_runs():
    mlp = MLP()
    patch(mlp)
    assert_close(type(mlp)().update(mlp.parameters())(tokens()), mlp(tokens()))
