"""The activations and their slopes."""

from __future__ import annotations

import math

import numpy as np
from scipy.special import expit, ndtr

_TANH_SCALE = 2 * math.sqrt(2 / math.pi)
_TANH_CUBIC = 0.044715


def _gate(name: str, x: np.ndarray) -> np.ndarray:
    """GELU and swish are `x * gate(x)`."""
    if name == "gelu_erf":
        return ndtr(x)
    if name == "gelu_tanh":
        return expit(_TANH_SCALE * x * (1 + _TANH_CUBIC * x * x))
    return expit(x)


def activate(name: str, x: np.ndarray) -> np.ndarray:
    if name == "tanh":
        return np.tanh(x)
    return np.maximum(x, 0) if name == "relu" else x * _gate(name, x)


def slope(name: str, x: np.ndarray) -> np.ndarray:
    if name == "relu":
        return (x > 0).astype(np.float32)
    if name == "tanh":
        return 1 - np.tanh(x) ** 2
    gate = _gate(name, x)
    if name == "gelu_erf":
        return gate + x * np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    inner_slope = _TANH_SCALE * (1 + 3 * _TANH_CUBIC * x * x) if name == "gelu_tanh" else 1
    return gate + x * gate * (1 - gate) * inner_slope
