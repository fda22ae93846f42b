"""The element-wise work that can follow a matrix product."""

from __future__ import annotations

from dataclasses import dataclass

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.dropout import Dropout

# The CUDA side numbers these from 1, in this order (cuda/device/activation.cuh).
ACTIVATIONS = ("gelu_erf", "gelu_tanh", "relu", "swish", "tanh")


@dataclass(frozen=True, slots=True)
class Epilogue:
    """Steps applied in this order, in float32, to a value already rounded to its dtype.

    1. `activation`. With `derivative_at`, the value is instead multiplied by the activation's slope there.
    2. `dropout`.
    3. Adding `residual`.
    """

    activation: str | None = None
    derivative_at: Buffer | None = None
    dropout: Dropout | None = None
    residual: Buffer | None = None
