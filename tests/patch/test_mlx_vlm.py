"""``patch`` on mlx-vlm's real classes: its adapters, its experts, and each gated MLP."""

import importlib
import importlib.util
import inspect
import re
import sys
from collections import Counter
from pathlib import Path
from types import ModuleType

import mlx.core as mx
import mlx.nn as nn
import pytest

from swiglu_mlx import patch
from swiglu_mlx.core.linears import logical_shape
from swiglu_mlx.proof.recognize import recognize
from tests.support.compare import assert_close
from tests.support.mlps import DIMS, HIDDEN, MLP, as_stock, held_bytes, results, tokens
from tests.support.mlps import backwards as backwards
from tests.support.mlps import uncompiled as uncompiled

SPEC = importlib.util.find_spec("mlx_vlm")
pytestmark = pytest.mark.skipif(SPEC is None, reason="needs mlx-vlm")
EXPERTS = 4


@pytest.fixture(scope="module")
def vlm():
    """Gets a class by its path. The top packages are left empty, as they load for seconds."""
    for name in ("mlx_vlm", "mlx_vlm.trainer", "mlx_vlm.trainer.peft"):
        sys.modules[name] = package = ModuleType(name)
        package.__path__ = [str(Path(SPEC.origin).parent.joinpath(*name.split(".")[1:]))]

    def get(path):
        file, _, kind = path.rpartition(".")
        return getattr(importlib.import_module(f"mlx_vlm.{file}"), kind)

    yield get
    for name in [name for name in sys.modules if name.split(".")[0] == "mlx_vlm"]:
        del sys.modules[name]


def adapt(module, names, make):
    module.freeze()
    for name in names:
        module[name] = adapter = make(module[name])
        second = "B" if "B" in adapter else "lora_b"
        adapter[second] = 0.01 * mx.random.normal(adapter[second].shape)
    return module


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize(
    "path", ["lora_layers.LoRALinear", "dora_layers.DoRALinear", "lora.LoRaLayer"]
)
def test_its_adapters_match_stock_and_hold_half_as_much(path, bits, vlm, backwards):
    kind, mlp = vlm(f"trainer.peft.{path}"), MLP()
    if bits:
        nn.quantize(mlp, group_size=32, bits=bits)
    adapt(mlp, "abc", getattr(kind, "from_base", lambda base: kind(base, rank=4)))
    expected, stock = results(mlp, tokens()), held_bytes(mlp, tokens(2, 128, DIMS))
    assert patch(mlp.a).projections == [""]
    for options, tiles in (({}, 1), ({"recompute": True, "tile_tokens": 6}, 2)):
        assert not patch(mlp, **options).smaller_gain
        backwards.clear()
        assert_close(results(mlp, tokens()), expected, 1e-4)
        assert len(backwards) == tiles
    patch(mlp)
    assert held_bytes(mlp, tokens(2, 128, DIMS)) < stock / 2


@pytest.mark.parametrize("shape", [(5, 2), (2, 16, 2)], ids=["in order", "sorted"])
@pytest.mark.parametrize("qlora", [False, True])
def test_its_experts_match_stock_and_can_be_recomputed(qlora, shape, vlm, backwards):
    glu = vlm("models.switch_layers.SwitchGLU")(DIMS, HIDDEN, EXPERTS, bias=True)
    if qlora:
        nn.quantize(glu, group_size=32, bits=4)
        make = vlm("trainer.peft.lora_layers.LoRASwitchLinear").from_base
        adapt(glu, ["gate_proj", "up_proj", "down_proj"], make)
    x, indices = tokens(*shape[:-1], DIMS), mx.random.randint(0, EXPERTS, shape)
    expected = results(glu, x, indices)
    for options, tiles in (({}, 1), ({"recompute": True, "tile_tokens": x.size // DIMS - 1}, 2)):
        assert not patch(glu, strict=True, **options).smaller_gain
        backwards.clear()
        assert_close(results(glu, x, indices), expected, 1e-4)
        assert len(backwards) == tiles


# A value for each constructor argument and config field: that of the first pattern in its name.
VALUES = {
    "bias|^use_|^is_": False,
    "eps": 1e-5,
    "drop": 0.0,
    "beta|limit": 7.0,
    "alpha": 1.702,
    "mult|ratio|factor": 3,
    "(^|_)act": "silu",
    "mlp_type": "swiglu",
    "inter|ff|inner|mlp_(dim|hid)|hidden_(dim|feat)": HIDDEN,
    "idx|_id$|shared_layers": 0,
    "dim|size|feat|width|hidden|d_model|embd|channels": DIMS,
    "": 2,
}
NOT_GATED = {"Ernie4_5_MoeMLP", "GLUPointWiseConv", "MLP3Layer", "ObjectPointerMLP", "OutputMLP"}


class Config:
    def __getattr__(self, name):
        if re.search("(config|cfg|args|params)$", name):
            return self
        return next(value for pattern, value in VALUES.items() if re.search(pattern, name))


def gated_classes():
    """Found from the source text, so that the list owes nothing to the code under test."""
    root = Path(SPEC.origin).parent
    header = r"^class (\w*(?:MLP|Mlp|GLU|FeedForward|FFN|Expert)\w*)\(.*?(?=^\S|\Z)"
    for path in sorted((root / "models").rglob("*.py")):
        for match in re.finditer(header, path.read_text(encoding="utf-8"), re.M | re.S):
            linears = match[0].count("Linear(")
            if linears > 2 or (linears == 2 and re.search(r"split\(|gate|\.\.\., :", match[0])):
                yield ".".join([*path.relative_to(root).with_suffix("").parts, match[1]])


def build(kind):
    needed = [p.name for p in inspect.signature(kind).parameters.values() if p.default is p.empty]
    return kind(**{name: getattr(Config(), name) for name in needed})


@pytest.mark.filterwarnings("ignore:Nothing was patched")
def test_each_gated_class_is_patched_and_matches_or_is_skipped_with_a_reason(vlm, backwards):
    verdicts = Counter()
    for path in gated_classes():
        try:
            mlp = build(vlm(path))
        except (ArithmeticError, ImportError, TypeError, ValueError):  # it needs a real config
            continue
        report = patch(mlp)
        if "" in report.patched:
            check_against_stock(mlp, backwards)
        else:
            assert "" in report.skipped or type(mlp).__name__ in NOT_GATED, path
        verdicts.update(patched="" in report.patched, skipped="" in report.skipped)
    assert verdicts["patched"] >= 107
    assert verdicts["skipped"] <= 21


def check_against_stock(mlp, backwards):
    *experts, _, width = logical_shape(mlp[recognize(mlp).names[0]])
    indices = [mx.random.randint(0, count, (2, 5, 2)) for count in experts]
    x = tokens(2, 5, width)
    backwards.clear()
    assert_close(results(mlp, x, *indices), as_stock(mlp, x, *indices), 1e-4)
    assert len(backwards) == 1
