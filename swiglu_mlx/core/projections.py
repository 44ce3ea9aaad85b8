"""How each kind of linear layer multiplies, and its gradients.

A projection is a named tuple of arrays, so it passes whole through a custom function, and its
gradient is a tuple of the same kind. Each works in the dtype of the array that it is given.
"""

from typing import Any, NamedTuple

import mlx.core as mx

from ..backend.autodiff import barrier, delayed_until
from ..backend.matmul import (
    at_least_float32,
    bias_grad,
    bias_rows,
    blas_pays,
    dequantized,
    like,
    matmul,
    quantized_matmul,
    weight_grad,
)


class Dense(NamedTuple):
    """``y = x @ weight.T + bias``"""

    weight: mx.array
    bias: mx.array | None = None
    experts: mx.array | None = None

    def output_dtype(self, x: mx.array) -> mx.Dtype:
        return _promoted(x, self.weight, self.bias)

    def forward(self, x: mx.array, plus: mx.array | None = None) -> mx.array:
        if self.bias is not None:
            bias = bias_rows(self.bias.astype(x.dtype), self.experts)
            plus = bias if plus is None else plus + bias
        return matmul(x, like(self.weight, x).swapaxes(-1, -2), self.experts, plus)

    def input_grad(self, d_y: mx.array, plus: mx.array | None = None) -> mx.array:
        return matmul(d_y, like(self.weight, d_y), self.experts, plus)

    def param_grads(self, x: mx.array, d_y: mx.array) -> "Dense":
        d_weight = weight_grad(x, d_y, self.experts, len(self.weight)).astype(self.weight.dtype)
        return Dense(d_weight, bias_grad(self.bias, d_y, self.experts), _no_grad(self.experts))


class Quantized(NamedTuple):
    """``Dense``, where each group of weights is ``scales * codes + biases``."""

    weight: mx.array
    scales: mx.array
    biases: mx.array | None
    bias: mx.array | None
    experts: mx.array | None
    format: dict[str, Any]  # group_size, bits and mode

    def output_dtype(self, x: mx.array) -> mx.Dtype:
        return _promoted(x, self.biases, self.bias)

    def forward(self, x: mx.array) -> mx.array:
        y = self._multiply(x, transpose=True)
        return y if self.bias is None else y + bias_rows(self.bias, self.experts)

    def input_grad(self, d_y: mx.array) -> mx.array:
        return self._multiply(d_y, transpose=False)

    def param_grads(self, x: mx.array, d_y: mx.array) -> "Quantized":
        d_scales, d_biases = mx.zeros_like(self.scales), None
        if self.biases is not None:  # the affine mode; the others have integer scales
            ones = mx.ones(self.scales.shape)
            codes = self._dequantized(d_y, ones, mx.zeros_like(ones))
            d_weight = weight_grad(x, d_y, self.experts, len(self.weight)).astype(mx.float32)
            groups = (*self.scales.shape, -1)
            d_scales = (d_weight * codes).reshape(groups).sum(-1).astype(self.scales.dtype)
            d_biases = d_weight.reshape(groups).sum(-1).astype(self.biases.dtype)
        d_bias = bias_grad(self.bias, d_y, self.experts)
        return self._replace(
            weight=mx.zeros_like(self.weight),
            scales=d_scales,
            biases=d_biases,
            bias=d_bias,
            experts=_no_grad(self.experts),
        )

    def _multiply(self, x: mx.array, transpose: bool) -> mx.array:
        if not blas_pays(x, self.weight):
            packed = self.weight, self.scales, self.biases
            return quantized_matmul(x, self.experts, *packed, transpose=transpose, **self.format)
        weight = self._dequantized(x, self.scales, self.biases)
        return matmul(x, weight.swapaxes(-1, -2) if transpose else weight, self.experts)

    def _dequantized(self, user: mx.array, scales: mx.array, biases: mx.array | None) -> mx.array:
        """A float32 matrix, made no sooner than ``user`` and for no one else."""
        return dequantized(delayed_until(self.weight, user), scales, biases, **self.format)


class LoRA(NamedTuple):
    """``y = base(x) + scale * b(a(dropout(x)))``"""

    base: Dense | Quantized
    a: Dense
    b: Dense
    scale: float
    keep: float  # the chance that dropout keeps an element
    key: mx.array | None

    @property
    def weight(self) -> mx.array:
        return self.base.weight

    def output_dtype(self, x: mx.array) -> mx.Dtype:
        return self.base.output_dtype(x)

    def forward(self, x: mx.array) -> mx.array:
        kept = self._dropped(self._in_range(x))
        a, b = self._factors(kept.dtype)
        return b.forward(a.forward(kept), plus=self.base.forward(x))

    def input_grad(self, d_y: mx.array) -> mx.array:
        d_x, d_update = self.base.input_grad(d_y), self._in_range(d_y)
        a, b = self._factors(d_update.dtype)
        if self.key is None:
            return a.input_grad(b.input_grad(d_update), plus=d_x)
        return d_x + self._dropped(a.input_grad(b.input_grad(d_update)))

    def param_grads(self, x: mx.array, d_y: mx.array) -> "LoRA":
        # In the adapters' precision: rounding the factors would add a tenth to the error.
        dtype = self.a.output_dtype(d_y)
        kept, d_update = self._dropped(x.astype(dtype)), d_y.astype(dtype)
        a, b = self._factors(dtype)
        return self._replace(
            base=self.base.param_grads(x, d_y),
            a=self.a.param_grads(kept, b.input_grad(d_update)),
            b=self.b.param_grads(self.scale / self.keep * a.forward(kept), d_update),
            key=_no_grad(self.key),
        )

    def _factors(self, dtype: mx.Dtype) -> tuple[Dense, Dense]:
        """Casting and scaling the small factors spares the T x H arrays both passes."""
        a, b = self.a.weight, self.scale / self.keep * at_least_float32(self.b.weight)
        return self.a._replace(weight=a.astype(dtype)), self.b._replace(weight=b.astype(dtype))

    def _dropped(self, x: mx.array) -> mx.array:
        if self.key is None:
            return x
        return x * mx.random.bernoulli(self.keep, x.shape, key=delayed_until(self.key, x))

    def _in_range(self, x: mx.array) -> mx.array:
        # Float32 adapters can be multiplied in bfloat16, but would underflow in float16.
        # The barrier keeps mx.compile from holding this copy for the backward pass.
        return barrier([x])[0].astype(self.a.output_dtype(x)) if x.dtype == mx.float16 else x


Projection = Dense | Quantized | LoRA


def _promoted(x: mx.array, *others: mx.array | None) -> mx.Dtype:
    return mx.result_type(x, *(other for other in others if other is not None))


def _no_grad(integers: mx.array | None) -> mx.array | None:
    return None if integers is None else mx.zeros_like(integers)
