"""The kinds of projection, one record each.

A record is a named tuple that holds all its arrays, so it passes whole through a custom function,
and its gradient is a record of the same kind. Its methods are:

    forward(x)             its products: the results of the matmuls that read x
    input_grad(d_y)        the gradient of x, given those of the products
    param_grads(x, d_y)    the gradients of its own arrays, given the same
    finish(products)       the output, in ordinary ops that are left to autodiff
    without_finish()       a copy with None for the arrays that only finish reads
"""

from typing import Any, NamedTuple, Self

import mlx.core as mx

from .low_rank import add_update, to_low_rank
from .matmul import (
    bias_grad,
    bias_rows,
    dequantized,
    matmul,
    quantized_matmul,
    weight_grad,
)

Products = Any  # one array, or for an adapter a pair


class Dense(NamedTuple):
    """``y = x @ weight.T + bias``"""

    weight: mx.array
    bias: mx.array | None
    experts: mx.array | None  # see core/matmul.py
    dtype: mx.Dtype  # of the output

    def forward(self, x: mx.array) -> mx.array:
        x, matrix = x.astype(self.dtype), self.weight.swapaxes(-1, -2)
        bias = None if self.bias is None else bias_rows(self.bias.astype(self.dtype), self.experts)
        return matmul(x, matrix, self.experts, plus=bias)

    def input_grad(self, d_y: mx.array) -> mx.array:
        return matmul(d_y, self.weight, self.experts)

    def param_grads(self, x: mx.array, d_y: mx.array) -> Self:
        return self._replace(
            weight=weight_grad(self.weight, x, d_y, self.experts).astype(self.weight.dtype),
            bias=bias_grad(self.bias, d_y, self.experts),
            experts=_zeros_like(self.experts),
        )

    def finish(self, y: mx.array) -> mx.array:
        return y.astype(self.dtype)

    def without_finish(self) -> Self:
        return self


class Quantized(NamedTuple):
    """``Dense``, where each group of weights is ``scales * codes + biases``."""

    weight: mx.array  # the codes, packed
    scales: mx.array
    biases: mx.array | None
    bias: mx.array | None
    experts: mx.array | None
    dtype: mx.Dtype
    format: dict[str, Any]  # group_size, bits and mode

    def forward(self, x: mx.array) -> mx.array:
        y = self._multiply(x.astype(self.dtype), transpose=True)
        return y if self.bias is None else y + bias_rows(self.bias, self.experts)

    def input_grad(self, d_y: mx.array) -> mx.array:
        return self._multiply(d_y, transpose=False)

    def param_grads(self, x: mx.array, d_y: mx.array) -> Self:
        d_scales, d_biases = mx.zeros_like(self.scales), None
        if self.biases is not None:  # the affine mode; the others have integer scales
            ones = mx.ones(self.scales.shape)
            codes = dequantized(self.weight, ones, mx.zeros_like(ones), **self.format)
            d_weight = weight_grad(self.weight, x, d_y, self.experts).astype(mx.float32)
            groups = (*self.scales.shape, -1)
            d_scales = (d_weight * codes).reshape(groups).sum(-1).astype(self.scales.dtype)
            d_biases = d_weight.reshape(groups).sum(-1).astype(self.biases.dtype)
        return self._replace(
            weight=mx.zeros_like(self.weight),
            scales=d_scales,
            biases=d_biases,
            bias=bias_grad(self.bias, d_y, self.experts),
            experts=_zeros_like(self.experts),
        )

    def finish(self, y: mx.array) -> mx.array:
        return y.astype(self.dtype)

    def without_finish(self) -> Self:
        return self

    def _multiply(self, x: mx.array, transpose: bool) -> mx.array:
        packed = self.weight, self.scales, self.biases
        return quantized_matmul(x, packed, self.experts, transpose, self.format)


class LoRA(NamedTuple):
    """``y = base(x) + scale * low @ b``, where ``low = (x * mask) @ a.T``.

    Autodiff holds ``low``, which is only as wide as the rank. The mask is drawn again from ``key``.
    """

    base: Dense | Quantized
    a: Dense
    b: Any
    scale: float  # the adapter's, over the chance that dropout keeps an element
    keep: float  # that chance
    key: mx.array | None

    def forward(self, x: mx.array) -> Products:
        return self.base.forward(x), to_low_rank(self._dropped(x), self.a.weight, self.a.experts)

    def input_grad(self, d_products: Products) -> mx.array:
        d_base, d_low = d_products
        d_x = self.base.input_grad(d_base)
        if self.key is None:
            return add_update(d_x, d_low, self.a.weight, 1, self.a.experts)
        return d_x + self._dropped(self.a.input_grad(d_low)).astype(d_x.dtype)

    def param_grads(self, x: mx.array, d_products: Products) -> Self:
        d_base, d_low = d_products
        return self._replace(
            base=self.base.param_grads(x, d_base),
            a=self.a.param_grads(self._dropped(x), d_low),
            key=_zeros_like(self.key),
        )

    def finish(self, products: Products) -> mx.array:
        base, low = products
        return self.base.finish(add_update(base, low, self.b, self.scale, self.a.experts))

    def without_finish(self) -> Self:
        return self._replace(b=None)

    def _dropped(self, x: mx.array) -> mx.array:
        return x if self.key is None else x * mx.random.bernoulli(self.keep, x.shape, key=self.key)


class DoRA(NamedTuple):
    """``y = gain * lora(x) + bias``, with one gain for each output."""

    lora: LoRA
    gain: Any
    bias: mx.array | None

    def forward(self, x: mx.array) -> Products:
        base, low = self.lora.forward(x)
        return self.lora.base.finish(base), low  # cast now, to be held in the narrow dtype

    def input_grad(self, d_products: Products) -> mx.array:
        return self.lora.input_grad(d_products)

    def param_grads(self, x: mx.array, d_products: Products) -> Self:
        return self._replace(lora=self.lora.param_grads(x, d_products))

    def finish(self, products: Products) -> mx.array:
        y = self.lora.finish(products)
        y = (self.gain * y).astype(y.dtype)
        return y if self.bias is None else y + self.bias

    def without_finish(self) -> Self:
        return self._replace(lora=self.lora.without_finish(), gain=None, bias=None)


Projection = Dense | Quantized | LoRA | DoRA


def _zeros_like(array: mx.array | None) -> mx.array | None:
    return None if array is None else mx.zeros_like(array)
