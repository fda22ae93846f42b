"""PyTorch's spelling of what the plain references use."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from bert_parity.encoders.compat.algebra import Algebra


class TorchAlgebra(Algebra):
    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool = False) -> Tensor:
        return functional.linear(x, weight.t() if transposed else weight, bias)

    def layer_norm(self, x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
        return functional.layer_norm(x, gain.shape, gain, bias, eps)

    def relu(self, x: Tensor) -> Tensor:
        return x.relu()

    def softmax(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def permute(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return x.permute(*axes)

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(parts), axis)

    def contiguous(self, x: Tensor) -> Tensor:
        return x.contiguous()

    def filled(self, x: Tensor, where: Tensor, value: float) -> Tensor:
        return x.masked_fill(where.bool(), value)

    def cast(self, x: Tensor, like: Tensor) -> Tensor:
        return x.to(like.dtype)

    def widened(self, x: Tensor) -> Tensor:
        return x if x.dtype == torch.float64 else x.float()


ALGEBRA = TorchAlgebra()
