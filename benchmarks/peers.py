"""The same work in PyTorch, Liger and NumPy."""

import tracemalloc
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
import pytest
import torch
from mlx.utils import tree_flatten

from benchmarks.models import RANK, SCALE
from benchmarks.workloads import Case, Step, build_layer
from reference import numpy_mlp, torch_mlp
from swiglu_mlx import device


def _torch_device() -> str | None:
    """PyTorch's name for MLX's device, or None if it cannot use it, as on a virtual Mac."""
    name = {"metal": "mps", "cuda": "cuda", None: "cpu"}[device.gpu_backend()]
    return name if getattr(torch, name).is_available() else None


TORCH_DEVICE = _torch_device()


class Peer(NamedTuple):
    step: Step  # waits for its result
    # What MLX's counters cannot see: the bytes at the step's "peak", and those "held" between its
    # forward and backward passes. Both are above the weights and inputs, or None if unknown.
    memory: Callable[[], dict[str, int | None]]


def torch_peer(who: str, case: Case, compiled: bool, training: bool) -> Peer:
    """One layer, on the weights of ``workloads``."""
    dtype = getattr(torch, case.dtype)
    params, trainable = _parameters(case)
    tensors = {
        name: torch.tensor(value, dtype=torch.float32 if "lora" in name else dtype)
        for name, value in params.items()
    }
    module = torch_mlp.GatedMLP(tensors, trainable=trainable).to(TORCH_DEVICE)
    if who == "liger":
        module.activation = pytest.importorskip(
            "liger_kernel.ops.swiglu"
        ).LigerSiLUMulFunction.apply
    x, d_out = (
        torch.randn(case.tokens, case.dims, dtype=dtype, device=TORCH_DEVICE) for _ in range(2)
    )
    wanted = [x.requires_grad_(training), *(p for p in module.parameters() if p.requires_grad)]
    torch.compiler.reset()
    forward = torch.compile(module) if compiled else module

    def forward_pass() -> torch.Tensor:
        with torch.set_grad_enabled(training):
            return (forward(x) * d_out).sum() if training else forward(x)

    def step() -> None:
        result = forward_pass()
        if training:
            torch.autograd.grad(result, wanted)
        getattr(torch, TORCH_DEVICE).synchronize()

    def memory() -> dict[str, int | None]:
        if TORCH_DEVICE != "cpu":
            return {"peak": None, "held": None}
        step()  # the first call may compile
        return {"peak": max(_torch_bytes(step)), "held": _torch_bytes(forward_pass)[-1]}

    return Peer(step, memory)


def _torch_bytes(step: Step) -> list[int]:
    """The bytes in use after each allocation and release, until ``step`` has its result."""
    with torch.profiler.profile(profile_memory=True) as profile:
        _result = step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return list(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


class TorchLoRA(torch.nn.Module):
    """As mlx-lm's: float32 adapters on a frozen base."""

    def __init__(self, base: torch.nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.a = torch.nn.Parameter(torch.randn(base.in_features, RANK) / base.in_features**0.5)
        self.b = torch.nn.Parameter(torch.zeros(RANK, base.out_features))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + (SCALE * (x.float() @ self.a) @ self.b).to(x.dtype)


def numpy_peer(case: Case, training: bool) -> Peer:
    params, trainable = _parameters(case)
    mlp = numpy_mlp.GatedMLP(params, trainable=trainable)
    x, d_out = np.random.default_rng(0).standard_normal((2, case.tokens, case.dims), np.float32)

    def step() -> Any:
        return mlp.vjp(x)[1](d_out) if training else mlp(x)

    def memory() -> dict[str, int | None]:
        return {"peak": _numpy_bytes(step)[1], "held": _numpy_bytes(lambda: mlp.vjp(x)[1])[0]}

    return Peer(step, memory)


def _numpy_bytes(step: Step) -> tuple[int, int]:
    """The bytes in use once ``step`` has its result, and at its peak."""
    tracemalloc.start()  # NumPy reports its arrays to it
    try:
        _result = step()
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


def _parameters(case: Case) -> tuple[dict[str, np.ndarray], set[str]]:
    def flat(tree: Any) -> dict[str, mx.array]:
        return {name.replace(".linear", ""): value for name, value in tree_flatten(tree)}

    layer = build_layer("mlx-lm", case)
    params = {k: np.array(v.astype(mx.float32)) for k, v in flat(layer.parameters()).items()}
    return params, set(flat(layer.trainable_parameters()))
