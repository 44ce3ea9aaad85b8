"""The SwiGLU module, and its gate alone."""

import math
from collections.abc import Iterator
from numbers import Real
from typing import Any, Self

import mlx.core as mx
import mlx.nn as nn

from .core import mlp
from .core.linears import logical_shape
from .core.mlp import eval_mlp, gated_mlp, lean_pays
from .gate import ACTIVATIONS, exportable_gate, gate_forward, matched
from .settings import Settings, check_flag, check_floating, expects_gradient, positive_integer
from .transforms.trees import arrays_in, snapshot, with_arrays
from .weights import Layout, Weights, build_layer, load_layer, save_layer
from .weights.layers import linear_holding


def swiglu(gate: mx.array, up: mx.array) -> mx.array:
    """``silu(gate) * up`` as one op, which holds only its inputs for the backward pass.

    Args:
        gate: The activated branch.
        up: The linear branch. Shapes broadcast and dtypes promote, as in a product.
    """
    check_floating("gate", gate)
    check_floating("up", up)
    if max(gate.size, up.size) < mlp.SMALL_INPUT:
        return exportable_gate(ACTIVATIONS["silu"], gate, up)
    return gate_forward(ACTIVATIONS["silu"], *matched(gate, up))


def llama_hidden_dims(dims: int, multiple_of: int = 256, multiplier: float | None = None) -> int:
    """8/3 of ``dims``, times ``multiplier``, rounded up to ``multiple_of``, as in Llama."""
    hidden = 8 * positive_integer("dims", dims) // 3
    step = positive_integer("multiple_of", multiple_of)
    if multiplier is not None:
        if not (isinstance(multiplier, Real) and 0 < multiplier < math.inf):
            raise ValueError(
                f"Expected multiplier to be a positive number, received {multiplier!r}."
            )
        hidden = max(1, int(multiplier * hidden))
    return -(-hidden // step) * step


class SwiGLU(nn.Module):
    """The gated feed-forward layer, ``down_proj(silu(gate_proj(x)) * up_proj(x))``.

    In training it holds only the outputs of ``gate_proj`` and ``up_proj`` for the backward pass.
    In eval mode it is plain MLX ops, so it exports and compiles shapeless; inputs too small to
    gain take that path too. The three projections are ``nn.Linear`` children, which may be
    quantized, adapted, sharded or replaced.

    Args:
        dims: The width of the input and the output.
        hidden_dims: The width between the projections. Default: ``llama_hidden_dims(dims)``.
        bias: Whether each projection has a bias.
        activation: "silu", "gelu", "gelu_tanh", "relu", "sigmoid" or "gpt_oss".
        recompute: Hold only the input, and work a tile of tokens at a time, for two more matmuls.
        tile_tokens: The most tokens in a tile, with ``recompute``. Default: from the shapes.
        key: The random key for the weights. Default: MLX's global generator.
    """

    def __init__(
        self,
        dims: int,
        hidden_dims: int | None = None,
        bias: bool = False,
        *,
        activation: str = "silu",
        recompute: bool = False,
        tile_tokens: int | None = None,
        key: mx.array | None = None,
    ) -> None:
        super().__init__()
        self.dims = positive_integer("dims", dims)
        if hidden_dims is None:
            hidden_dims = llama_hidden_dims(dims)
        self.hidden_dims = positive_integer("hidden_dims", hidden_dims)
        self.settings = Settings(activation, recompute, tile_tokens)
        check_flag("bias", bias)
        keys = iter([None] * 6 if key is None else _keys_from(key, count=6))
        self.gate_proj = _linear(self.dims, self.hidden_dims, bias, keys)
        self.up_proj = _linear(self.dims, self.hidden_dims, bias, keys)
        self.down_proj = _linear(self.hidden_dims, self.dims, bias, keys)

    def __call__(self, x: mx.array) -> mx.array:
        """Map ``x`` of shape (..., dims) to the same shape."""
        check_floating("x", x)
        if x.shape[-1:] != (self.dims,):
            raise ValueError(f"Expected x of shape (..., {self.dims}), received {x.shape}.")
        layers = self.gate_proj, self.up_proj, self.down_proj
        if expects_gradient(self) and lean_pays(x, self.settings.recomputes()):
            return gated_mlp(layers, x, self.settings)
        return eval_mlp(layers, x, self.settings.activation)

    def backward(self, x: mx.array, d_out: mx.array) -> tuple[mx.array, dict[str, Any]]:
        """The gradients of ``sum(self(x) * d_out)``. Nothing is stored on the layer.

        Returns:
            The gradient of ``x``, and a tree of gradients shaped like ``trainable_parameters()``.
        """
        check_floating("x", x)
        check_floating("d_out", d_out)
        if d_out.shape != x.shape:
            raise ValueError(f"Expected d_out of shape {x.shape}, like x, received {d_out.shape}.")
        params = self.trainable_parameters()

        def forward(x: mx.array, *arrays: mx.array) -> mx.array:
            return snapshot(self).update(with_arrays(params, arrays))(x)

        _, (d_x, *grads) = mx.vjp(forward, [x, *arrays_in(params)], [d_out])
        return d_x, with_arrays(params, grads)

    def num_parameters(self) -> int:
        """The number of weights, biases and adapter entries, however they are stored."""
        count = sum(array.size for array in arrays_in(self.parameters()))
        for module in self.modules():
            if "scales" in module and hasattr(module, "bits"):
                stored = [module[name] for name in ("weight", "scales", "biases") if name in module]
                count += math.prod(logical_shape(module)) - sum(array.size for array in stored)
        return count

    @classmethod
    def from_state_dict(
        cls, weights: Weights, layout: str | Layout = "hf", prefix: str = "", **options: Any
    ) -> Self:
        """A layer with the sizes, biases, dtypes and quantization of ``weights``.

        Args:
            weights: A mapping of MLX, NumPy or PyTorch arrays; the path of a .safetensors, .npz
                or .gguf file; or a Hugging Face folder.
            layout: How the weights are named and arranged: a ``Layout``, or the name of one.
            prefix: The layer's path in a whole model, such as "model.layers.0.mlp".
            **options: ``activation``, ``recompute`` and ``tile_tokens``. The default activation
                is the one that the layout, config.json or GGUF header names, or else "silu".
        """
        return build_layer(cls, weights, layout, prefix, options)

    def load_state_dict(
        self, weights: Weights, layout: str | Layout = "hf", prefix: str = ""
    ) -> Self:
        """Replace every parameter, or raise and replace none. Arguments as ``from_state_dict``.

        Sizes, biases, quantization and any stated activation must match the layer's. The dtypes
        become those of ``weights``.
        """
        load_layer(self, weights, layout, prefix)
        return self

    def state_dict(self, layout: str | Layout = "hf", prefix: str = "") -> dict[str, mx.array]:
        """The parameters as ``layout`` stores them. A layer with adapters raises."""
        return save_layer(self, layout, prefix)

    def _extra_repr(self) -> str:
        changed = {k: v for k, v in vars(self.settings).items() if v != getattr(Settings, k)}
        options = {"dims": self.dims, "hidden_dims": self.hidden_dims, **changed}
        return ", ".join(f"{name}={value!r}" for name, value in options.items())


def _keys_from(key: Any, count: int) -> list[mx.array]:
    """The keys that the global generator would hand out, if its state were ``key``."""
    if not (isinstance(key, mx.array) and key.shape == (2,) and key.dtype == mx.uint32):
        raise ValueError(f"Expected key to come from mx.random.key(seed), received {key!r}.")
    keys = []
    for _ in range(count):
        key, drawn = mx.random.split(key)
        keys.append(drawn)
    return keys


def _linear(inputs: int, outputs: int, bias: bool, keys: Iterator[mx.array | None]) -> nn.Module:
    """``nn.Linear(inputs, outputs, bias)``, whose own constructor takes no key."""
    limit = math.sqrt(1 / inputs)
    arrays = {"weight": mx.random.uniform(-limit, limit, (outputs, inputs), key=next(keys))}
    if bias:
        arrays["bias"] = mx.random.uniform(-limit, limit, (outputs,), key=next(keys))
    return linear_holding(arrays, quantization=None)
