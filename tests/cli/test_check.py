import json
import math
import os
import subprocess
import sys
from dataclasses import replace

import mlx.core as mx
import pytest

from swiglu_mlx.backend import device
from swiglu_mlx.cli import blas, check_layer, main
from swiglu_mlx.cli.measure import held_bytes, peak_bytes, relative_error
from swiglu_mlx.core.mlp import lean_pays
from swiglu_mlx.gate import ACTIVATIONS
from tests.support import tiny_models

WITHOUT_OPTIONAL_PACKAGES = """
import runpy, sys
sys.modules.update(numpy=None, torch=None, mlx_lm=None)
runpy.run_module("swiglu_mlx", run_name="__main__")
"""


def run_bare(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    command = [sys.executable, "-c", WITHOUT_OPTIONAL_PACKAGES, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(check_layer, "_timed_shape", lambda: (16, 8, 8))


def break_backward(monkeypatch, factor):
    from swiglu_mlx.core import backward

    right = backward.gate_backward

    def mutant(*args):
        h, d_gate, d_up = right(*args)
        return h, factor * d_gate, d_up

    monkeypatch.setattr(backward, "gate_backward", mutant)


@pytest.fixture
def model(tmp_path):
    mx.disable_compile()  # compiling for a CPU is slow
    yield str(tiny_models.save(tmp_path)[0])
    mx.enable_compile()


def test_check_needs_only_mlx_and_finds_the_blas_that_the_tests_use():
    done = run_bare("check", "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["ok"]
    assert len(report["errors"]) == 9
    if device.gpu_backend() is None:
        assert report["environment"]["blas"] == device.describe_blas()
    held = {row["layer"]: row["held_bytes"] for row in report["steps"]}
    assert held["recompute"] < held["lean"] < held["plain"] / 2


@pytest.mark.parametrize("arguments", [["check", "some/model"], ["lora", "--train"]])
def test_a_missing_mlx_lm_gets_one_line(arguments):
    done = run_bare(*arguments)
    assert done.returncode == 1
    assert done.stderr.endswith("pip install mlx-lm\n")
    assert done.stderr.count("\n") == 1


@pytest.mark.usefixtures("quick")
def test_check_prints_the_machine_errors_and_costs(capsys):
    assert main(["check"]) == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in (mx.__version__, "kernels", "float64", "held", "MiB"))
    assert ("slow half-precision" in printed) == (device.gpu_backend() is None)
    assert printed.endswith("OK\n")


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize("factor", [1.001, math.nan])
def test_a_wrong_gradient_fails_the_check(factor, monkeypatch, capsys):
    break_backward(monkeypatch, factor)
    assert main(["check", "--json"]) == 1
    report = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert [row["ok"] for row in report["errors"][:3]] == [True, False, False]


@pytest.mark.usefixtures("quick")
@pytest.mark.filterwarnings("ignore:The .* kernel")
def test_a_wrong_output_fails_the_check(monkeypatch, capsys):
    monkeypatch.setitem(ACTIVATIONS, "silu", replace(ACTIVATIONS["gelu_tanh"], name="silu"))
    assert main(["check"]) == 1
    assert "MISMATCH" in capsys.readouterr().out


def test_every_kernel_variant_is_tried_on_a_gpu(monkeypatch):
    tried = []

    def trial(activation, dtype):
        tried.append((activation, dtype))
        return None if (activation.name, dtype) == ("relu", mx.float16) else "metal"

    monkeypatch.setattr(device, "gpu_backend", lambda: "metal")
    monkeypatch.setattr(check_layer, "kernel_backend", trial)
    assert check_layer._failed_kernels() == ["relu float16"]
    assert len(set(tried)) == 3 * len(ACTIVATIONS)


def test_without_openblas_the_command_carries_on_and_says_how_to_get_it(quick, monkeypatch, capsys):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(device, "OPENBLAS", "libnot-installed.so.0")
    monkeypatch.setattr(device, "has_fast_blas", lambda: False)
    monkeypatch.setattr(os, "execve", pytest.fail)
    with mx.stream(mx.cpu):
        blas.restart_with_openblas()
        assert main(["check"]) == 0
    assert "apt-get install" in capsys.readouterr().out


def test_a_model_is_compared_before_and_after(model, capsys):
    assert main(["check", model, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["patch"]["patched"] == ["model.layers.0.mlp", "model.layers.1.mlp"]
    assert 0 < report["gradient_error"] < 1e-4
    before, after = report["steps"]
    assert after["loss"] == pytest.approx(before["loss"])


def test_a_wrong_gradient_fails_the_model_check(model, monkeypatch, capsys):
    break_backward(monkeypatch, 1.1)
    assert main(["check", model, "--tokens", "512"]) == 1
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("patched", "2 x 256 tokens", "MISMATCH"))


def test_a_folder_with_no_model_gets_one_line(tmp_path):
    with pytest.raises(SystemExit, match=r"^swiglu-mlx: cannot load .*Give a folder.*$"):
        main(["check", str(tmp_path)])


@pytest.mark.parametrize("arguments", [[], ["check", "--fast"], ["check", "--tokens", "0"]])
def test_bad_arguments_get_the_usage(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "usage: swiglu-mlx" in capsys.readouterr().err


def test_held_and_peak_memory_count_the_right_arrays():
    x = mx.random.normal((512, 512))
    mx.eval(x)

    def step():  # the gradient needs exp(x), and not the sum with x
        return mx.value_and_grad(lambda x: (mx.exp(x) + x).sum())(x)

    assert held_bytes(step) == pytest.approx(x.nbytes, rel=0.1)
    assert peak_bytes(lambda: x + 1) == pytest.approx(x.nbytes, rel=0.1)


def test_relative_error_takes_a_tree_as_one_vector():
    expected = {"a": mx.array([3.0]), "b": [mx.array([4.0])]}
    assert relative_error({"a": mx.array([3.0]), "b": [mx.array([5.0])]}, expected) == 0.2


@pytest.mark.default_dispatch
@pytest.mark.parametrize("fast_blas", [True, False])
def test_check_uses_shapes_that_take_the_lean_path(fast_blas, monkeypatch):
    monkeypatch.setattr(device, "has_fast_blas", lambda: fast_blas)
    for tokens, dims, _ in (check_layer.AWKWARD_SHAPE, check_layer._timed_shape()):
        assert lean_pays(mx.zeros((tokens, dims)))


def test_check_refuses_a_batch_too_small_to_test_anything():
    with pytest.raises(SystemExit, match="--tokens of at least"):
        main(["check", "any/model", "--tokens", "64"])
