"""Activation functions and their slopes."""

import math
from collections.abc import Callable
from typing import NamedTuple

from bert_parity.parity.core.arrays import Array, module_of
from bert_parity.parity.oracle.arithmetic import Exact

_TANH_GAIN, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715


class Activation(NamedTuple):
    value: Callable[[Array, Exact], Array]
    slope: Callable[[Array, Exact], Array]


def _normal_distribution(x: Array, arithmetic: Exact) -> Array:
    return 0.5 * (1 + arithmetic.erf(x * math.sqrt(0.5)))


def _gelu_erf_slope(x: Array, arithmetic: Exact) -> Array:
    return _normal_distribution(x, arithmetic) + x * module_of(x).exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


def _tanh_gate(x: Array, arithmetic: Exact) -> Array:
    return 0.5 * (1 + arithmetic.tanh(_TANH_GAIN * x * (1 + _TANH_CUBIC * x * x)))


def _gelu_tanh_slope(x: Array, arithmetic: Exact) -> Array:
    gate = _tanh_gate(x, arithmetic)
    return gate * (1 + 2 * _TANH_GAIN * x * (1 + 3 * _TANH_CUBIC * x * x) * (1 - gate))


def _sigmoid(x: Array) -> Array:
    return 0.5 * (1 + module_of(x).tanh(0.5 * x))


def _swish_slope(x: Array, _: Exact) -> Array:
    gate = _sigmoid(x)
    return gate * (1 + x * (1 - gate))


ACTIVATIONS = {
    "gelu_erf": Activation(lambda x, arithmetic: x * _normal_distribution(x, arithmetic), _gelu_erf_slope),
    "gelu_tanh": Activation(lambda x, arithmetic: x * _tanh_gate(x, arithmetic), _gelu_tanh_slope),
    "relu": Activation(lambda x, _: x * (x > 0), lambda x, arithmetic: arithmetic.step(x)),
    "swish": Activation(lambda x, _: x * _sigmoid(x), _swish_slope),
    "tanh": Activation(lambda x, _: module_of(x).tanh(x), lambda x, _: 1 - module_of(x).tanh(x) ** 2),
    "identity": Activation(lambda x, _: x, lambda x, _: module_of(x).ones_like(x)),
}
