"""``patch`` on every gated MLP class of the installed mlx-lm, at a tiny size."""

import importlib
import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from swiglu_mlx.lm.patch import patch
from tests.support.compare import assert_close
from tests.support.mlps import DIMS, HIDDEN, results, tokens
from tests.support.mlps import backwards as backwards
from tests.support.mlps import uncompiled as uncompiled

mlx_lm = pytest.importorskip("mlx_lm")
SwigluOAI = pytest.importorskip("mlx_lm.models.activations").SwigluOAI

# Constructor arguments and config fields, by name. The config's clamps and caps are on.
VALUES = {
    **dict.fromkeys(("dim", "d_model", "hidden", "hidden_size", "model_dim", "width"), DIMS),
    **dict.fromkeys(("bias", "mlp_bias", "use_bias"), True),
    **dict.fromkeys(("auto_adjust_ff_dim", "no_bias", "use_double_wide_mlp"), False),
    **dict.fromkeys(("ffn_dim_divisor", "multiple_of"), 8),
    **dict.fromkeys(("layer_norm_eps", "rms_norm_eps"), 1e-5),
    **dict.fromkeys(("layer_id", "num_kv_shared_layers"), 0),
    **dict.fromkeys(
        (
            *("expanded_width", "ff_dim", "ff_intermediate_size", "ffn_dim", "ffn_hidden_size"),
            *("hidden_dim", "inter", "intermediate_size", "moe_intermediate_size"),
            "shared_intermediate_size",
        ),
        HIDDEN,
    ),
    "activation": SwigluOAI(),
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
    "activation_sparsity_pattern": [0.95],
    "ffn_config": SimpleNamespace(ffn_mult=1.0),
    "ffn_dim_multiplier": None,
    "ffn_multipliers": [3.0],
    "gegelu_limit": 20.0,
    "hidden_act": "silu",
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_dim_scale_factor": 3,
    "n_embd": 3 * DIMS,
    "num_hidden_layers": 1,
    "swiglu_limit": 10.0,
}

SKIPPED = {
    "bitnet.MLP": "RMSNorm|Square",
    "deepseek_v41.SharedMLP": "Minimum",
    "gemma3n.MLP": "Maximum",
    "kimi_k3.KimiK3MLP": "Tanh",
    "lille-130m.Lille130mMLP": "does more before",
    "phi3small.MLP": "Slice",
}


def gated_classes():
    """Found from the source text, so that the list owes nothing to the code under test."""
    for path in sorted((Path(mlx_lm.__file__).parent / "models").glob("*.py")):
        source = path.read_text(encoding="utf-8")
        for match in re.finditer(r"^class (\w*MLP\w*)\(.*?(?=^\S|\Z)", source, re.M | re.S):
            linears = match[0].count("Linear(")
            if linears == 3 or (linears == 2 and re.search(r"mx\.split|gegelu\(", match[0])):
                yield f"{path.stem}.{match[1]}"


def build(name, **changes):
    file, kind = name.split(".")
    kind = getattr(importlib.import_module(f"mlx_lm.models.{file}"), kind)
    config = SimpleNamespace(**VALUES | changes)
    if file == "afm7":  # its name for the model width
        config.hidden_dim = DIMS
    values = {**VALUES, "args": config, "config": config}
    needed = [p.name for p in inspect.signature(kind).parameters.values() if p.default is p.empty]
    return kind(**{name: values[name] for name in needed} | changes.get("keywords", {}))


CLASSES = list(gated_classes())


def test_at_least_80_classes_are_swept_and_expected_to_be_patched():
    assert set(SKIPPED) <= set(CLASSES)
    assert len(CLASSES) - len(SKIPPED) >= 80


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [name for name in CLASSES if name not in SKIPPED])
def test_a_patched_class_matches_its_original(name, backwards):
    mlp, x = build(name), tokens()
    expected = results(mlp, x)
    for options, runs in (({}, 1), ({"recompute": True, "tile_tokens": 6}, 2)):
        backwards.clear()
        assert patch(mlp, strict=True, **options).patched == [""]
        assert_close(results(mlp, x), expected)
        assert len(backwards) == runs


@pytest.mark.parametrize("name", SKIPPED)
def test_a_look_alike_is_skipped_with_its_reason(name):
    mlp = build(name)
    kind = type(mlp)
    with pytest.warns(UserWarning, match="Nothing was patched"):
        report = patch(mlp)
    assert re.search(SKIPPED[name], report.skipped[""])
    assert type(mlp) is kind


@pytest.mark.filterwarnings("ignore:Nothing was patched")
@pytest.mark.parametrize(
    ("name", "changes", "patched"),
    [
        ("gemma3n.MLP", {"activation_sparsity_pattern": [0.0]}, True),
        ("deepseek_v41.SharedMLP", {"swiglu_limit": 0.0}, True),
        ("step3p5.Step3p5MLP", {"keywords": {"swiglu_limit": 7.0}}, False),
        ("minimax_m3_vl.DenseMLP", {"keywords": {"activation": SwigluOAI(limit=6.0)}}, False),
    ],
)
def test_the_verdict_goes_by_instance_and_not_by_class(name, changes, patched):
    mlp, x = build(name, **changes), tokens()
    expected = results(mlp, x)
    report = patch(mlp)
    assert (bool(report.patched), bool(report.skipped)) == (patched, not patched)
    assert_close(results(mlp, x), expected)
