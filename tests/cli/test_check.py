import gc
import json
import math
import os
import subprocess
import sys
from dataclasses import replace

import mlx.core as mx
import pytest
from mlx_lm.models import llama

from swiglu_mlx import __version__, device
from swiglu_mlx.cli import check_layer, check_model, main, process
from swiglu_mlx.core.mlp import lean_pays
from swiglu_mlx.gate import ACTIVATIONS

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
    monkeypatch.setattr(check_layer, "CPU_SHAPE", check_layer.Shape(2, 16, 8, 8))
    monkeypatch.setattr(check_layer, "GPU_SHAPE", check_layer.Shape(2, 16, 8, 8))


def break_backward(monkeypatch, factor):
    from swiglu_mlx.core import backward

    right = backward.gate_backward

    def mutant(*args):
        h, d_gate, d_up = right(*args)
        return h, factor * d_gate, d_up

    monkeypatch.setattr(backward, "gate_backward", mutant)


@pytest.fixture
def model(folders, uncompiled, monkeypatch):
    monkeypatch.setattr(check_model, "LONGEST_ROW", 2048)
    return str(folders[0])


def test_check_needs_only_mlx_and_finds_the_blas_that_the_tests_use():
    done = run_bare("check", "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["ok"]
    assert len(report["errors"]) == 9
    if device.gpu_backend() is None:
        assert report["environment"]["blas"] == device.describe_blas()
    for rows in (report["steps"][:3], report["steps"][3:]):
        plain, default, recompute = (row["held_bytes"] for row in rows)
        assert recompute < default < 0.6 * plain
        plain, default, recompute = (row["peak_bytes"] for row in rows)
        assert device.gpu_backend() or recompute < default < plain  # a GPU adds queued buffers


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"swiglu-mlx {__version__}\n"


def test_tf32_is_turned_off_only_in_another_process(monkeypatch):
    monkeypatch.delenv("MLX_ENABLE_TF32")
    monkeypatch.setattr(device, "gpu_backend", lambda: "metal")
    assert process.without_tf32(os.getenv, "MLX_ENABLE_TF32") == "0"
    assert "MLX_ENABLE_TF32" not in os.environ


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
        process.restart_with_openblas()
        assert main(["check"]) == 0
    assert "apt-get install" in capsys.readouterr().out


@pytest.mark.parametrize("extra", [[], ["--grad-checkpoint"]])
def test_a_model_is_compared_on_uneven_rows(model, extra, capsys):
    block_call = llama.TransformerBlock.__call__
    assert main(["check", model, "--json", *extra]) == 0
    assert llama.TransformerBlock.__call__ is block_call
    report = json.loads(capsys.readouterr().out)
    assert report["patch"]["patched"] == ["model.layers.0.mlp", "model.layers.1.mlp"]
    assert 0 < report["gradient_error"] < 1e-4
    before, after = report["steps"]
    assert after["loss"] == pytest.approx(before["loss"])
    assert report["row_tokens"] == [128, 256, 96, 192]
    assert report["longest_row_at_full_speed"] == report["longest_row"] == 2048


def test_a_limit_shortens_the_rows_and_the_batch_that_mlx_lm_is_given(model, capsys):
    gc.collect()
    limit = str((mx.get_active_memory() + 16 * 2**20) / 2**30)
    assert main(["check", model, "--json", "--memory-limit", limit, "--tokens", "8192"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert 256 < report["longest_row_at_full_speed"] < report["longest_row"] < 2048
    assert 256 <= math.prod(report["batch"]) < 8192
    assert report["weight_bytes"] + report["steps"][0]["peak_bytes"] < 16 * 2**20


def test_a_model_that_cannot_fit_is_not_run(model, capsys, monkeypatch):
    monkeypatch.setattr(llama.Attention, "__call__", pytest.fail)
    assert main(["check", model, "--memory-limit", "1e-5"]) == 0
    printed = capsys.readouterr().out
    assert printed.count(" 0 tokens") == 2
    assert "Not compared with mlx-lm, as its step might not fit." in printed


def test_both_runs_are_checkpointed_on_request(model, monkeypatch):
    runs, original = [], llama.Attention.__call__
    monkeypatch.setattr(llama.Attention, "__call__", lambda *a: runs.append(0) or original(*a))
    checkpointed = []
    monkeypatch.setattr(check_model, "grad_checkpoint", checkpointed.append)
    counts = []
    for extra in ([], ["--grad-checkpoint"]):
        main(["check", model, "--tokens", "256", *extra])
        counts.append(len(runs))
        runs.clear()
        assert len(checkpointed) == len(extra)
    assert counts[1] > counts[0]


def test_a_wrong_gradient_fails_the_model_check(model, monkeypatch, capsys):
    break_backward(monkeypatch, 1.1)
    assert main(["check", model, "--tokens", "512"]) == 1
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("patched", "64, 128, 48, 96 tokens", "MISMATCH"))


def test_a_folder_with_no_model_gets_one_line(tmp_path):
    with pytest.raises(SystemExit, match=r"^swiglu-mlx: cannot load .*Give a folder.*$"):
        main(["check", str(tmp_path)])


@pytest.mark.parametrize(
    "arguments",
    [
        *("", "check --fast", "check any/model --tokens 64", "check --grad-checkpoint"),
        *("check --memory-limit 8", "check any/model --memory-limit 0"),
    ],
)
def test_bad_arguments_get_the_usage(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert "usage: swiglu-mlx" in capsys.readouterr().err


@pytest.mark.default_dispatch
@pytest.mark.parametrize("fast_blas", [True, False])
def test_check_uses_shapes_that_take_the_lean_path(fast_blas, monkeypatch):
    monkeypatch.setattr(device, "has_fast_blas", lambda: fast_blas)
    for _, tokens, dims, _ in (
        check_layer.AWKWARD_SHAPE,
        check_layer.CPU_SHAPE,
        check_layer.GPU_SHAPE,
    ):
        assert lean_pays(mx.zeros((tokens, dims)))
