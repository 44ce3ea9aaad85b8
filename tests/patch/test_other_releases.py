"""If MLX changes something that the proofs rely on, they fail, and say so once."""

import io
import warnings

import mlx.core as mx
import mlx.nn as nn
import pytest

from swiglu_mlx import patch
from swiglu_mlx.proof import graph
from swiglu_mlx.proof.per_token import NotPerToken
from swiglu_mlx.proof.projections import repeatable
from tests.support.compare import assert_close
from tests.support.mlps import DIMS, MLP, falls_back, results, tokens
from tests.support.mlps import backwards as backwards
from tests.support.mlps import uncompiled as uncompiled


def reworded_drawing(old, new):
    def change(monkeypatch, draw=mx.export_to_dot):
        def export_to_dot(file, *arrays):
            draw(text := io.StringIO(), *arrays)
            file.write(text.getvalue().replace(old, new))

        monkeypatch.setattr(mx, "export_to_dot", export_to_dot)

    return change


def reworded_ops(reword):
    def change(monkeypatch, export=mx.export_function):
        def export_function(callback, *args):
            export(lambda e: callback(reword(e) if e["type"] == "primitive" else e), *args)

        monkeypatch.setattr(mx, "export_function", export_function)

    return change


CHANGES = {
    "labels": reworded_drawing("label =", "label="),
    "sources": reworded_drawing("rank=source", "rank = source"),
    "no drawings": lambda monkeypatch: monkeypatch.delattr(mx, "export_to_dot"),
    "event type": reworded_ops(lambda event: event | {"type": "operation"}),
    "op names": reworded_ops(lambda event: event | {"name": event["name"].lower()}),
    "no arguments": reworded_ops(lambda event: event | {"arguments": []}),
    "operand order": reworded_ops(lambda event: event | {"inputs": event["inputs"][::-1]}),
}


@pytest.fixture(autouse=True)
def forget_the_trials():
    yield
    forget()


def forget():
    graph.can_read_graphs.cache_clear()


@pytest.mark.parametrize("change", CHANGES)
def test_every_proof_fails_with_one_warning_and_the_stock_code_runs(change, monkeypatch, backwards):
    patched_before, x = MLP(), tokens()
    stopped = MLP(lambda _, gate, up: nn.silu(gate) * mx.stop_gradient(up))
    expected = results(patched_before, x)
    patch(patched_before)
    forget()
    CHANGES[change](monkeypatch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = patch(nn.Sequential(MLP(), stopped))
        assert_close(results(patched_before, x), expected)
        with pytest.raises(NotPerToken, match=r"could not be traced|this release"):
            repeatable(nn.Linear(DIMS, DIMS), x)
    messages = [str(warning.message) for warning in caught]
    assert sum("so models run their original code" in message for message in messages) == 1
    assert (report.patched, len(report.skipped), backwards) == ([], 2, [])


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_first_use_inside_a_shapeless_compile_does_not_fail_the_trial():
    mlp = MLP()
    mx.eval(mlp.parameters())
    patch(mlp)
    forget()
    mx.enable_compile()
    with falls_back("compiled shapeless"):
        mx.compile(lambda x: mlp(x), shapeless=True)(tokens())
    assert patch(mlp).patched
