"""The gated MLP in PyTorch. Autograd supplies the backward pass."""

from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .state_dicts import unquantized_arrays, weight_shapes


def _gpt_oss(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.clamp(max=7)
    return (up.clamp(-7, 7) + 1) * gate * torch.sigmoid(1.702 * gate)


ACTIVATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": lambda gate, up: F.silu(gate) * up,
    "gelu": lambda gate, up: F.gelu(gate) * up,
    "gelu_tanh": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "relu": lambda gate, up: F.relu(gate) * up,
    "sigmoid": lambda gate, up: torch.sigmoid(gate) * up,
    "gpt_oss": _gpt_oss,
}


class SwiGLU(nn.Module):
    """Built as ``swiglu_mlx.SwiGLU`` is, from three ordinary linear layers."""

    def __init__(
        self,
        dims: int,
        hidden_dims: int | None = None,
        bias: bool = False,
        *,
        activation: str = "silu",
    ) -> None:
        super().__init__()
        self.shapes, self.activation = weight_shapes(dims, hidden_dims), activation
        self.gate_proj, self.up_proj, self.down_proj = (
            nn.Linear(inputs, outputs, bias) for outputs, inputs in self.shapes.values()
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(ACTIVATIONS[self.activation](self.gate_proj(x), self.up_proj(x)))

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """As PyTorch's own, but it also takes MLX's and NumPy's arrays."""
        arrays = unquantized_arrays(state_dict, self.shapes)
        tensors = {name: torch.as_tensor(array) for name, array in arrays.items()}
        return super().load_state_dict(tensors, *args, **kwargs)


class Projection(nn.ParameterDict):
    """A linear layer that may be quantized, adapted, or one matrix per expert."""

    def project(self, x: Tensor, lora_scale: float, expert: int | None = None) -> Tensor:
        own = {name: value if expert is None else value[expert] for name, value in self.items()}
        weight = own["weight"]
        if "scales" in own:
            codes = unpack(weight, x.shape[-1])
            group = torch.arange(x.shape[-1]) * own["scales"].shape[-1] // x.shape[-1]
            weight = own["scales"][:, group] * codes + own["biases"][:, group]
        if "lora_a" not in own:
            return F.linear(x, weight, own.get("bias"))
        a, b = (own[name] if expert is None else own[name].T for name in ("lora_a", "lora_b"))
        kept = x * own["mask"].reshape(x.shape) if "mask" in own else x
        y = F.linear(x, weight) + (lora_scale * (kept.to(a.dtype) @ a) @ b).to(x.dtype)
        if "m" in own:
            norms = (weight + lora_scale * (a @ b).T).norm(dim=1).detach()
            y = y * (own["m"] / norms).to(y.dtype)
        return y + own.get("bias", 0)


class GatedMLP(nn.Module):
    """``down(activation(gate(x), up(x)))``. ``trainable`` names what gets a gradient, or is all."""

    def __init__(
        self,
        params: Mapping[str, Tensor],
        activation: str = "silu",
        lora_scale: float = 20.0,
        trainable: Container[str] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(params, Mapping):
            raise TypeError("Expected a dict of parameters. To build from sizes, use SwiGLU.")
        self.activation, self.lora_scale = ACTIVATIONS[activation], lora_scale
        self.gate_proj, self.up_proj, self.down_proj = Projection(), Projection(), Projection()
        for name, value in params.items():
            projection, leaf = name.split(".")
            has_gradient = value.is_floating_point() and leaf != "mask"
            trains = has_gradient and (trainable is None or name in trainable)
            getattr(self, projection)[leaf] = nn.Parameter(value.clone(), trains)

    def forward(self, x: Tensor, expert: int | None = None) -> Tensor:
        gate = self.gate_proj.project(x, self.lora_scale, expert)
        up = self.up_proj.project(x, self.lora_scale, expert)
        return self.down_proj.project(self.activation(gate, up), self.lora_scale, expert)

    def routed(self, x: Tensor, indices: Tensor) -> Tensor:
        """Send ``x`` (..., D) to the experts ``indices`` (..., k), giving (..., k, D)."""
        out = x.new_zeros(*indices.shape, x.shape[-1])
        for expert in range(len(self.gate_proj["weight"])):
            out = torch.where((indices == expert)[..., None], self(x, expert)[..., None, :], out)
        return out


def unpack(words: Tensor, width: int) -> Tensor:
    """The ``width`` codes in each row of 32-bit ``words``. A code may straddle two words."""
    bits = 32 * words.shape[-1] // width
    start = torch.arange(width) * bits
    padded = F.pad(words.to(torch.int64), (0, 1))
    window = padded[:, start // 32] | (padded[:, start // 32 + 1] & 0xFF) << 32
    return window >> start % 32 & (1 << bits) - 1
