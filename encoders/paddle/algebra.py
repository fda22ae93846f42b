"""Paddle's spelling of what the plain references use."""

from __future__ import annotations

from collections.abc import Sequence

import paddle
from paddle.nn import functional

from bert_parity.encoders.compat.algebra import Algebra
from bert_parity.encoders.core.operation import Tensor
from bert_parity.encoders.paddle import health


class PaddleAlgebra(Algebra):
    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool = False) -> Tensor:
        if problem := health.kernel_problem():  # every reference comes through here
            raise RuntimeError(f"{problem}, or use the fused implementation")
        product = paddle.matmul(x, weight, transpose_y=not transposed)
        return product if bias is None else product + self.cast(bias, product)

    def layer_norm(self, x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
        return functional.layer_norm(x, list(gain.shape), gain, bias, eps)

    def relu(self, x: Tensor) -> Tensor:
        return functional.relu(x)

    def softmax(self, x: Tensor) -> Tensor:
        return functional.softmax(x, -1)

    def permute(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return x.transpose(list(axes))

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return paddle.concat(list(parts), axis)

    def contiguous(self, x: Tensor) -> Tensor:
        return x.contiguous()

    def filled(self, x: Tensor, where: Tensor, value: float) -> Tensor:
        return paddle.where(where.astype("bool").expand(x.shape), paddle.full_like(x, value), x)

    def cast(self, x: Tensor, like: Tensor) -> Tensor:
        return x if x.dtype == like.dtype else x.astype(like.dtype)

    def widened(self, x: Tensor) -> Tensor:
        return x if x.dtype in (paddle.float32, paddle.float64) else x.astype("float32")


ALGEBRA = PaddleAlgebra()
