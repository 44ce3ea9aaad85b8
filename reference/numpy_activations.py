"""Each activation as two functions of the gate g and the up value u: h, and (dh/dg, dh/du)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Array = np.ndarray
Pair = tuple[Array, Array]


class Activation(NamedTuple):
    value: Callable[[Array, Array], Array]
    partials: Callable[[Array, Array], Pair]


def sigmoid(z: Array) -> Array:
    with np.errstate(over="ignore"):  # 1 / inf is the right limit
        return 1 / (1 + np.exp(-z))


def _normal_cdf(z: Array) -> Array:
    return np.vectorize(math.erfc, otypes=[z.dtype])(-z / math.sqrt(2)) / 2


def _tanh_cdf(z: Array) -> Array:
    return (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))) / 2


def _silu_partials(g: Array, u: Array) -> Pair:
    s = sigmoid(g)
    return u * s * (1 + g * (1 - s)), g * s


def _gelu_partials(g: Array, u: Array) -> Pair:
    cdf, density = _normal_cdf(g), np.exp(-(g**2) / 2) / math.sqrt(2 * math.pi)
    return u * (cdf + g * density), g * cdf


def _gelu_tanh_partials(g: Array, u: Array) -> Pair:
    cdf = _tanh_cdf(g)
    density = 2 * cdf * (1 - cdf) * math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * g**2)
    return u * (cdf + g * density), g * cdf


def _sigmoid_partials(g: Array, u: Array) -> Pair:
    s = sigmoid(g)
    return u * s * (1 - s), s


def _gpt_oss(g: Array, u: Array) -> Array:
    capped = np.minimum(g, 7)
    return (np.clip(u, -7, 7) + 1) * capped * sigmoid(1.702 * capped)


def _gpt_oss_partials(g: Array, u: Array) -> Pair:
    # Exactly at a limit the slope is taken as zero.
    d_z, d_linear = _silu_partials(1.702 * np.minimum(g, 7), np.clip(u, -7, 7) + 1)
    return d_z * (g < 7), d_linear / 1.702 * (np.abs(u) < 7)


ACTIVATIONS = {
    "silu": Activation(lambda g, u: g * sigmoid(g) * u, _silu_partials),
    "gelu": Activation(lambda g, u: g * _normal_cdf(g) * u, _gelu_partials),
    "gelu_tanh": Activation(lambda g, u: g * _tanh_cdf(g) * u, _gelu_tanh_partials),
    "relu": Activation(
        lambda g, u: np.maximum(g, 0) * u, lambda g, u: (u * (g > 0), np.maximum(g, 0))
    ),
    "sigmoid": Activation(lambda g, u: sigmoid(g) * u, _sigmoid_partials),
    "gpt_oss": Activation(_gpt_oss, _gpt_oss_partials),
}
