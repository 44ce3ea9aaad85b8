"""Each activation with its derivative, once in MLX ops and once as kernel text."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn

from ..device.cpu import sigmoid

Partials = tuple[mx.array, mx.array, mx.array]


@dataclass(frozen=True, eq=False)
class Activation:
    """The hidden value ``h`` of a gate ``g`` and an up value ``u``, and its partial derivatives.

    Attributes:
        ops: ``(g, u) -> (h, dh/dg, dh/du)``.
        kernel: Statements that define the floats ``h``, ``dh_dg`` and ``dh_du``.
        spellings: ``(g, u) -> h`` in each way that models write it, for ``patch`` to recognize.
    """

    name: str
    ops: Callable[[mx.array, mx.array], Partials]
    kernel: str
    spellings: tuple[Callable[[mx.array, mx.array], mx.array], ...]


def _within(x: mx.array, limit: float) -> mx.array:
    return mx.clip(x, -limit, limit)


def _times_up(value: mx.array, slope: mx.array, u: mx.array) -> Partials:
    """For ``h = value * u``, where ``slope`` is the derivative of ``value``."""
    return value * u, slope * u, value


_TIMES_UP = "float h = value * u, dh_dg = slope * u, dh_du = value;"


def _silu(g: mx.array, u: mx.array) -> Partials:
    s = sigmoid(g)
    value = g * s
    return _times_up(value, s + value * (1 - s), u)


SILU = Activation(
    "silu",
    ops=_silu,
    kernel="float s = SIGMOID(g), value = g * s, slope = s + value * (1.0f - s);" + _TIMES_UP,
    spellings=(lambda g, u: nn.silu(g) * u,),
)


def _gelu(g: mx.array, u: mx.array) -> Partials:
    cdf = 0.5 + 0.5 * mx.erf(g * math.sqrt(0.5))
    pdf = mx.power(math.exp(-0.5), mx.square(_within(g, 40))) / math.sqrt(2 * math.pi)
    return _times_up(g * cdf, cdf + g * pdf, u)


GELU = Activation(
    "gelu",
    ops=_gelu,
    # Metal has no erf. This is formula 7.1.26 of Abramowitz and Stegun, good to 1.5e-7.
    kernel=f"""
    float bell = EXP(-0.5f * g * g), t = 1.0f / (1.0f + 0.23164189f * (g < 0.0f ? -g : g));
    float tail = 0.5f * bell * t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f
        + t * (-1.453152027f + t * 1.061405429f))));
    float cdf = g < 0.0f ? tail : 1.0f - tail;
    float value = g * cdf, slope = cdf + g * bell * 0.39894228f;
    {_TIMES_UP}""",
    spellings=(lambda g, u: nn.gelu(g) * u,),
)


def _gelu_tanh(g: mx.array, u: mx.array) -> Partials:
    # (1 + tanh z) / 2 is sigmoid(2z), which stays accurate in the negative tail.
    k, c = 2 * math.sqrt(2 / math.pi), _within(g, 40)
    cubic = 0.044715 * k * c * c
    s = sigmoid(c * (k + cubic))
    value = g * s
    return _times_up(value, s + value * (1 - s) * (k + 3 * cubic), u)


GELU_TANH = Activation(
    "gelu_tanh",
    ops=_gelu_tanh,
    kernel=f"""
    float k = 1.59576912f, c = WITHIN(g, 40.0f), cubic = 0.044715f * k * c * c;
    float s = SIGMOID(c * (k + cubic));
    float value = g * s, slope = s + value * (1.0f - s) * (k + 3.0f * cubic);
    {_TIMES_UP}""",
    spellings=(
        lambda g, u: nn.gelu_approx(g) * u,
        lambda g, u: 0.5 * g * (1 + mx.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))) * u,
    ),
)

RELU = Activation(
    "relu",
    ops=lambda g, u: _times_up(mx.maximum(g, 0), g > 0, u),
    kernel="float value = g < 0.0f ? 0.0f : g, slope = float(g > 0.0f);" + _TIMES_UP,
    spellings=(lambda g, u: nn.relu(g) * u,),
)


def _sigmoid_gate(g: mx.array, u: mx.array) -> Partials:
    s = sigmoid(g)
    return _times_up(s, s * (1 - s), u)


SIGMOID = Activation(
    "sigmoid",
    ops=_sigmoid_gate,
    kernel="float value = SIGMOID(g), slope = value * (1.0f - value);" + _TIMES_UP,
    spellings=(lambda g, u: mx.sigmoid(g) * u,),
)


def _gpt_oss(g: mx.array, u: mx.array) -> Partials:
    capped = mx.minimum(g, 7)
    s = sigmoid(1.702 * capped)
    value = capped * s
    slope = (s + 1.702 * value * (1 - s)) * (g < 7)
    h, dh_dg, dh_du = _times_up(value, slope, _within(u, 7) + 1)
    return h, dh_dg, dh_du * (mx.abs(u) < 7)


def _gpt_oss_as_models_write_it(g: mx.array, u: mx.array) -> mx.array:
    capped = mx.minimum(g, 7.0)
    return capped * mx.sigmoid(1.702 * capped) * (_within(u, 7.0) + 1)


GPT_OSS = Activation(
    "gpt_oss",
    ops=_gpt_oss,
    kernel="""
    float capped = g > 7.0f ? 7.0f : g, linear = WITHIN(u, 7.0f) + 1.0f;
    float s = SIGMOID(1.702f * capped), value = capped * s, h = value * linear;
    float dh_dg = (s + 1.702f * (value * (1.0f - s))) * float(g < 7.0f) * linear;
    float dh_du = value * float(u > -7.0f && u < 7.0f);
    """,
    spellings=(_gpt_oss_as_models_write_it,),
)

ACTIVATIONS = {each.name: each for each in (SILU, GELU, GELU_TANH, RELU, SIGMOID, GPT_OSS)}
