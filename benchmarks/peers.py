"""The work of ``workloads`` in PyTorch, Liger and NumPy, on the same weights."""

from typing import Any

import mlx.core as mx
import numpy as np
import pytest
import torch
from mlx.utils import tree_flatten

from benchmarks.workloads import Case, Step, build_layer
from reference import numpy_mlp, torch_mlp
from swiglu_mlx.backend import device


def torch_step(who: str, case: Case, compiled: bool, training: bool) -> tuple[Step, int]:
    """A step that waits for its result, and the bytes of activations that autograd holds."""
    where = {"metal": "mps", "cuda": "cuda", None: "cpu"}[device.gpu_backend()]
    dtype = getattr(torch, case.dtype)
    params, trainable = _parameters(case)
    tensors = {
        name: torch.tensor(value, dtype=torch.float32 if "lora" in name else dtype)
        for name, value in params.items()
    }
    module = torch_mlp.GatedMLP(tensors, trainable=trainable).to(where)
    if who == "liger":
        module.activation = pytest.importorskip(
            "liger_kernel.ops.swiglu"
        ).LigerSiLUMulFunction.apply
    x, d_out = (torch.randn(case.tokens, case.dims, dtype=dtype, device=where) for _ in range(2))
    wanted = [x.requires_grad_(training), *(p for p in module.parameters() if p.requires_grad)]
    torch.compiler.reset()
    forward = torch.compile(module) if compiled else module

    def step() -> None:
        with torch.set_grad_enabled(training):
            out = forward(x)
        if training:
            torch.autograd.grad((out * d_out).sum(), wanted)
        getattr(torch, where).synchronize()

    held: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward(x)
    for param in module.parameters():
        held.pop(param.untyped_storage().data_ptr(), None)
    return step, sum(held.values())


def numpy_step(case: Case, training: bool) -> Step:
    params, trainable = _parameters(case)
    mlp = numpy_mlp.GatedMLP(params, trainable=trainable)
    x, d_out = np.random.default_rng(0).standard_normal((2, case.tokens, case.dims), np.float32)
    return lambda: mlp.vjp(x)[1](d_out) if training else mlp(x)


def _parameters(case: Case) -> tuple[dict[str, np.ndarray], set[str]]:
    def flat(tree: Any) -> dict[str, mx.array]:
        return {name.replace(".linear", ""): value for name, value in tree_flatten(tree)}

    layer = build_layer("mlx-lm", case)
    params = {k: np.array(v.astype(mx.float32)) for k, v in flat(layer.parameters()).items()}
    return params, set(flat(layer.trainable_parameters()))
