"""The same work on a layer for each contender, as functions of no arguments."""

import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.llama import MLP
from mlx_lm.models.switch_layers import SwitchGLU
from mlx_lm.tuner.lora import LoRALinear

from swiglu_mlx import SwiGLU, device, patch

Step = Callable[[], Any]
NAMES = ("gate_proj", "up_proj", "down_proj")
KINDS = {"full": "dense", "lora": "LoRA", "qlora": "4-bit LoRA", "experts": "experts"}
EXPERTS, EXPERTS_PER_TOKEN = 8, 2


class Case(NamedTuple):
    kind: str  # one of KINDS
    dtype: str
    tokens: int
    dims: int
    hidden: int

    def __str__(self) -> str:
        return f"{self.kind}-{self.dtype}-{self.tokens}x{self.dims}x{self.hidden}"

    def labels(self) -> dict[str, str]:
        shape = f"{self.tokens} x {self.dims} x {self.hidden}"
        return {"work": f"{KINDS[self.kind]}, {self.dtype}", "tokens x width x hidden": shape}

    def normal(self, *shape: int) -> mx.array:
        array = mx.random.normal(shape).astype(getattr(mx, self.dtype))
        mx.eval(array)
        return array


def build_layer(who: str, case: Case) -> nn.Module:
    """``who`` is ours, recompute or mlx-lm."""
    is_ours, recompute = who in ("ours", "recompute"), who == "recompute"
    if case.kind == "experts":
        layer = SwitchGLU(case.dims, case.hidden, EXPERTS)
        if is_ours:
            patch(layer, recompute=recompute, strict=True)
    elif is_ours:
        layer = SwiGLU(case.dims, case.hidden, recompute=recompute)
    else:
        layer = MLP(SimpleNamespace(hidden_size=case.dims, intermediate_size=case.hidden))
    layer.set_dtype(getattr(mx, case.dtype))
    if case.kind == "qlora":
        nn.quantize(layer)
    if case.kind.endswith("lora"):
        layer.freeze()
        for name in NAMES:
            layer[name] = LoRALinear.from_base(layer[name])
            layer[name].lora_b = 1e-3 * mx.random.normal(layer[name].lora_b.shape)
    mx.eval(layer.parameters())
    return layer


def mlx_step(who: str, case: Case, compiled: bool, training: bool = True) -> Step:
    """The loss and all gradients of a layer, or its output in eval mode, unevaluated."""
    layer = build_layer(who, case).train(training)
    x, d_out = (case.normal(case.tokens, case.dims) for _ in range(2))
    indices = mx.random.randint(0, EXPERTS, (case.tokens, EXPERTS_PER_TOKEN))
    mx.eval(indices)

    def forward(x: mx.array) -> mx.array:
        return layer(x, indices).sum(-2) if case.kind == "experts" else layer(x)

    def loss(params: Any, x: mx.array) -> mx.array:
        layer.update(params)
        return (forward(x) * d_out).sum()

    step = mx.value_and_grad(loss, (0, 1)) if training else forward
    if compiled:
        step = mx.compile(step)
    inputs = (layer.trainable_parameters(), x) if training else (x,)
    return lambda: step(*inputs)


def floor_step(case: Case, training: bool) -> Step:
    """Only the large matmuls, on operands that are ready, in the device's fastest dtype."""
    if not device.gpu_backend():
        case = case._replace(dtype="float32")
    x, h = case.normal(case.tokens, case.dims), case.normal(case.tokens, case.hidden)
    ins = [case.normal(case.hidden, case.dims) for _ in range(2)]
    down = case.normal(case.dims, case.hidden)
    products = [[(x, ins[0].T), (x, ins[1].T), (h, down.T)]]
    if training:
        products.append([(x, down), (h, ins[0]), (h, ins[1])])
    if training and case.kind == "full":
        products.append([(x.T, h), (h.T, x), (h.T, x)])
    return lambda: [a @ b for a, b in itertools.chain(*products)]


def evaluated(step: Step) -> Step:
    return lambda: mx.eval(step())
