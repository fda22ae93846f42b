"""The few framework functions in which the plain references are written.

Everything else that they use is spelled alike in both frameworks: operators, slices, `reshape` with a list.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from bert_parity.encoders.core.operation import Tensor


class Algebra(ABC):
    @abstractmethod
    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool = False) -> Tensor:
        """The weight is [out, in], or [in, out] if `transposed`."""

    @abstractmethod
    def layer_norm(self, x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor: ...

    @abstractmethod
    def relu(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def softmax(self, x: Tensor) -> Tensor:
        """Over the last axis."""

    @abstractmethod
    def permute(self, x: Tensor, axes: Sequence[int]) -> Tensor: ...

    @abstractmethod
    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor: ...

    @abstractmethod
    def contiguous(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def filled(self, x: Tensor, where: Tensor, value: float) -> Tensor:
        """`x` with `value` where the booleans `where`, which broadcast to it, are true."""

    @abstractmethod
    def cast(self, x: Tensor, like: Tensor) -> Tensor: ...

    @abstractmethod
    def widened(self, x: Tensor) -> Tensor:
        """`x` in float32, unless it is float64."""

    def masked_softmax(self, scores: Tensor, additive: Tensor) -> Tensor:
        """`softmax(scores + additive)`, with zeros rather than NaN for a query that sees no key."""
        additive = self.cast(additive, scores)
        blind = (additive == -math.inf).all(-1, keepdim=True)
        return self.filled(self.softmax(scores + self.filled(additive, blind, 0.0)), blind, 0.0)

    def split_heads(self, x: Tensor, batch: int, length: int, heads: int) -> Tensor:
        """Batch-major rows as [batch, heads, length, size]."""
        return self.permute(x.reshape([batch, length, heads, x.shape[-1] // heads]), [0, 2, 1, 3])

    def scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        return self.widened(queries @ self.permute(keys, [0, 1, 3, 2]))
