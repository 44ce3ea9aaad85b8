"""The gated MLP in NumPy, with a backward pass derived by hand. It works in its inputs' dtype."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from .numpy_activations import ACTIVATIONS, Array
from .state_dicts import unpack, unquantized_arrays, weight_shapes

Params = dict[str, Array]
Backward = Callable[[Array], tuple[Array, Params]]


@dataclass
class GatedMLP:
    """``down(activation(gate(x), up(x)))``. ``trainable`` names what gets a gradient, or is all."""

    params: Params
    activation: str = "silu"
    lora_scale: float = 20.0
    trainable: Container[str] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.params, Mapping):
            raise TypeError("Expected a dict of parameters. To build from sizes, use SwiGLU.")

    def __call__(self, x: Array) -> Array:
        return self.vjp(x)[0]

    def vjp(self, x: Array) -> tuple[Array, Backward]:
        """The output, and a function from ``d_out`` to ``d_x`` and the parameters' gradients."""
        value, partials = ACTIVATIONS[self.activation]
        tokens = x.reshape(-1, x.shape[-1])
        gate, gate_backward = self.project("gate_proj", tokens)
        up, up_backward = self.project("up_proj", tokens)
        out, down_backward = self.project("down_proj", value(gate, up))

        def backward(d_out: Array) -> tuple[Array, Params]:
            d_h, down_grads = down_backward(d_out.reshape(out.shape))
            dh_dgate, dh_dup = partials(gate, up)
            through_gate, gate_grads = gate_backward(d_h * dh_dgate)
            through_up, up_grads = up_backward(d_h * dh_dup)
            return (through_gate + through_up).reshape(x.shape), gate_grads | up_grads | down_grads

        return out.reshape(x.shape), backward

    def project(self, name: str, x: Array) -> tuple[Array, Backward]:
        """``vjp`` for one projection of ``x`` (tokens, inputs)."""
        weight, bias, scales, offsets, a, b, magnitude = (
            self.params.get(f"{name}.{leaf}")
            for leaf in ("weight", "bias", "scales", "biases", "lora_a", "lora_b", "m")
        )
        assert weight is not None, f"{name} has no weight"
        mask = self.params.get(f"{name}.mask", 1)

        # y = gain * z + bias, where z comes from the matrix products. Only DoRA has a gain.
        rules: dict[str, Callable[[Array], Array]] = {}  # from d_z to each gradient
        if scales is None or offsets is None:
            rules["weight"] = lambda d_z: d_z.T @ x
        else:
            codes = unpack(weight, x.shape[-1]).astype(x.dtype).reshape(*scales.shape, -1)
            weight = (scales[..., None] * codes + offsets[..., None]).reshape(len(codes), -1)
            rules["scales"] = lambda d_z: ((d_z.T @ x).reshape(codes.shape) * codes).sum(-1)
            rules["biases"] = lambda d_z: (d_z.T @ x).reshape(codes.shape).sum(-1)
        z, gain = x @ weight.T, 1
        if a is not None and b is not None:
            low = self.lora_scale * ((mask * x) @ a)
            z += low @ b
            rules["lora_b"] = lambda d_z: low.T @ d_z
            rules["lora_a"] = lambda d_z: (mask * x).T @ (self.lora_scale * (d_z @ b.T))
            if magnitude is not None:  # DoRA takes the norms as constants
                norms = np.linalg.norm(weight + self.lora_scale * (a @ b).T, axis=1)
                gain = magnitude / norms

        def backward(d_y: Array) -> tuple[Array, Params]:
            d_z = gain * d_y
            d_x = d_z @ weight
            if a is not None and b is not None:
                d_x += mask * (self.lora_scale * (d_z @ b.T) @ a.T)
            grads = {leaf: rule(d_z) for leaf, rule in rules.items() if self._trains(name, leaf)}
            if self._trains(name, "m"):
                grads["m"] = (d_y * z).sum(0) / norms
            if self._trains(name, "bias"):
                grads["bias"] = d_y.sum(0)
            return d_x, {f"{name}.{leaf}": grad for leaf, grad in grads.items()}

        return gain * z + (0 if bias is None else bias), backward

    def _trains(self, projection: str, leaf: str) -> bool:
        name = f"{projection}.{leaf}"
        return name in self.params and (self.trainable is None or name in self.trainable)


class SwiGLU(GatedMLP):
    """Built as ``swiglu_mlx.SwiGLU`` is, with random float32 weights."""

    def __init__(
        self,
        dims: int,
        hidden_dims: int | None = None,
        bias: bool = False,
        *,
        activation: str = "silu",
    ) -> None:
        super().__init__({}, activation)
        self.shapes = weight_shapes(dims, hidden_dims)
        for name, (outputs, inputs) in self.shapes.items():
            leaves = {"weight": (outputs, inputs)} | ({"bias": (outputs,)} if bias else {})
            for leaf, shape in leaves.items():
                values = np.random.uniform(-1, 1, shape) / inputs**0.5
                self.params[f"{name}.{leaf}"] = values.astype(np.float32)

    def backward(self, x: Array, d_out: Array) -> tuple[Array, Params]:
        """The gradients of ``sum(self(x) * d_out)``: that of ``x``, and those of the parameters."""
        return self.vjp(x)[1](d_out)

    def state_dict(self) -> Params:
        return dict(self.params)

    def load_state_dict(self, state: Mapping[str, Any]) -> Self:
        """Replace every parameter with an MLX or NumPy array, or raise and replace none."""
        params = unquantized_arrays(state, self.shapes)
        expected, received = ({k: v.shape for k, v in p.items()} for p in (self.params, params))
        if received != expected:
            raise ValueError(f"Expected the shapes {expected}, received {received}.")
        self.params = params
        return self


def experts_vjp(mlp: GatedMLP, x: Array, indices: Array) -> tuple[Array, Backward]:
    """``GatedMLP.vjp`` with ``x`` (..., D) sent to the experts ``indices`` (..., k)."""
    tokens, choices = x.reshape(-1, x.shape[-1]), indices.reshape(-1, indices.shape[-1])
    out = np.empty((*choices.shape, x.shape[-1]), x.dtype)
    backwards = []
    for expert in range(len(mlp.params["gate_proj.weight"])):
        own = {name: _flip_lora(name, value[expert]) for name, value in mlp.params.items()}
        chosen = choices == expert
        one = GatedMLP(own, mlp.activation, mlp.lora_scale, mlp.trainable)
        out[chosen], backward_of_one = one.vjp(tokens[chosen.nonzero()[0]])
        backwards.append(backward_of_one)

    def backward(d_out: Array) -> tuple[Array, Params]:
        d_out, d_copies, grads = d_out.reshape(out.shape), np.empty_like(out), []
        for expert, backward_of_one in enumerate(backwards):
            d_copies[choices == expert], own = backward_of_one(d_out[choices == expert])
            grads.append(own)
        stacked = {name: np.stack([_flip_lora(name, g[name]) for g in grads]) for name in grads[0]}
        return d_copies.sum(1).reshape(x.shape), stacked

    return out.reshape(*indices.shape, x.shape[-1]), backward


def _flip_lora(name: str, value: Array) -> Array:
    return value.T if ".lora_" in name else value
