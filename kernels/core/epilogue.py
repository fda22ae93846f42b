"""The element-wise work that can follow a matrix product."""

from __future__ import annotations

from dataclasses import dataclass

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.dropout import Dropout
from bert_parity.kernels.core.positions import Rotation

# The CUDA side numbers these from 1, in this order (cuda/device/activation.cuh).
ACTIVATIONS = ("gelu_erf", "gelu_tanh", "relu", "swish", "tanh")


@dataclass(frozen=True, slots=True)
class Epilogue:
    """Steps applied in this order, in float32, to a value already rounded to its dtype.

    1. `activation`. With `derivative_at`, the value is instead multiplied by the activation's slope there.
    2. `dropout`.
    3. Adding `residual`.

    Two more join pairs of columns, and come without dropout or a residual:

    - `gated`: a row holds gates and then ups, and becomes `activation(gates) * ups`, half as wide. With
      `derivative_at`, which holds those two, a row of that result's gradient becomes the gradients of both.
    - `rotation` turns the heads in the first `rotated_columns`.
    """

    activation: str | None = None
    derivative_at: Buffer | None = None
    dropout: Dropout | None = None
    residual: Buffer | None = None
    gated: bool = False
    rotation: Rotation | None = None
    rotated_columns: int = 0
