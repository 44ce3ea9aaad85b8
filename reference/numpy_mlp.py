"""The gated MLP in NumPy, with a backward pass derived by hand. It works in its inputs' dtype."""

from collections.abc import Callable, Container
from dataclasses import dataclass

import numpy as np

from .numpy_activations import ACTIVATIONS, Array

Params = dict[str, Array]
Backward = Callable[[Array], tuple[Array, Params]]


@dataclass
class GatedMLP:
    """``down(activation(gate(x), up(x)))``. ``trainable`` names what gets a gradient, or is all."""

    params: Params
    activation: str = "silu"
    lora_scale: float = 20.0
    trainable: Container[str] | None = None

    def __call__(self, x: Array) -> Array:
        return self.vjp(x)[0]

    def vjp(self, x: Array) -> tuple[Array, Backward]:
        """The output, and a function from ``d_out`` to ``d_x`` and the parameters' gradients."""
        value, partials = ACTIVATIONS[self.activation]
        tokens = x.reshape(-1, x.shape[-1])
        gate, gate_backward = self._project("gate_proj", tokens)
        up, up_backward = self._project("up_proj", tokens)
        out, down_backward = self._project("down_proj", value(gate, up))

        def backward(d_out: Array) -> tuple[Array, Params]:
            d_h, down_grads = down_backward(d_out.reshape(out.shape))
            dh_dgate, dh_dup = partials(gate, up)
            through_gate, gate_grads = gate_backward(d_h * dh_dgate)
            through_up, up_grads = up_backward(d_h * dh_dup)
            return (through_gate + through_up).reshape(x.shape), gate_grads | up_grads | down_grads

        return out.reshape(x.shape), backward

    def _project(self, name: str, x: Array) -> tuple[Array, Backward]:
        weight, bias, scales, offsets, a, b = (
            self.params.get(f"{name}.{leaf}")
            for leaf in ("weight", "bias", "scales", "biases", "lora_a", "lora_b")
        )
        assert weight is not None, f"{name} has no weight"
        rules: dict[str, Callable[[Array], Array]] = {}
        if scales is None or offsets is None:
            rules["weight"] = lambda d_y: d_y.T @ x
        else:
            codes = unpack(weight, x.shape[-1]).astype(x.dtype).reshape(*scales.shape, -1)
            weight = (scales[..., None] * codes + offsets[..., None]).reshape(len(codes), -1)
            rules["scales"] = lambda d_y: ((d_y.T @ x).reshape(codes.shape) * codes).sum(-1)
            rules["biases"] = lambda d_y: (d_y.T @ x).reshape(codes.shape).sum(-1)
        y = x @ weight.T
        if bias is not None:
            y += bias
            rules["bias"] = lambda d_y: d_y.sum(0)
        if a is not None and b is not None:
            low = self.lora_scale * (x @ a)
            y += low @ b
            rules["lora_b"] = lambda d_y: low.T @ d_y
            rules["lora_a"] = lambda d_y: x.T @ (self.lora_scale * (d_y @ b.T))

        def backward(d_y: Array) -> tuple[Array, Params]:
            d_x = d_y @ weight
            if a is not None and b is not None:
                d_x += self.lora_scale * (d_y @ b.T) @ a.T
            wanted = self.params if self.trainable is None else self.trainable
            named = {f"{name}.{leaf}": rule for leaf, rule in rules.items()}
            return d_x, {key: rule(d_y) for key, rule in named.items() if key in wanted}

        return y, backward


def unpack(words: Array, width: int) -> Array:
    """The ``width`` codes in each row of ``words``, which is a little-endian stream of bits."""
    stream = np.unpackbits(words.astype("<u4").view(np.uint8), axis=-1, bitorder="little")
    bits = stream.reshape(len(words), width, -1)
    return bits @ 2 ** np.arange(bits.shape[-1])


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
