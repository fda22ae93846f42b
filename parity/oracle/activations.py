"""Activation functions and their slopes."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bert_parity.parity.arrays import Array, module_of
from bert_parity.parity.oracle.arithmetic import Exact

_TANH_GAIN, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715


class Activation(NamedTuple):
    value: Callable[[Array], Array]
    slope: Callable[[Array, Exact], Array]


def _normal_distribution(x: Array) -> Array:
    if module_of(x) is np:
        from scipy.special import erf
    else:
        from cupyx.scipy.special import erf  # type: ignore[no-redef]
    return 0.5 * (1 + erf(x * math.sqrt(0.5)))


def _gelu_erf_slope(x: Array, _: Exact) -> Array:
    return _normal_distribution(x) + x * module_of(x).exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


def _tanh_gate(x: Array) -> Array:
    return 0.5 * (1 + module_of(x).tanh(_TANH_GAIN * x * (1 + _TANH_CUBIC * x * x)))


def _gelu_tanh_slope(x: Array, _: Exact) -> Array:
    gate = _tanh_gate(x)
    return gate * (1 + 2 * _TANH_GAIN * x * (1 + 3 * _TANH_CUBIC * x * x) * (1 - gate))


def _sigmoid(x: Array) -> Array:
    return 0.5 * (1 + module_of(x).tanh(0.5 * x))


def _swish_slope(x: Array, _: Exact) -> Array:
    gate = _sigmoid(x)
    return gate * (1 + x * (1 - gate))


ACTIVATIONS = {
    "gelu_erf": Activation(lambda x: x * _normal_distribution(x), _gelu_erf_slope),
    "gelu_tanh": Activation(lambda x: x * _tanh_gate(x), _gelu_tanh_slope),
    "relu": Activation(lambda x: x * (x > 0), lambda x, arithmetic: arithmetic.step(x)),
    "swish": Activation(lambda x: x * _sigmoid(x), _swish_slope),
    "identity": Activation(lambda x: x, lambda x, _: module_of(x).ones_like(x)),
}
