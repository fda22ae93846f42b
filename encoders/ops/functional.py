"""The fused ops as functions with autograd. Each framework's `functional` module binds them to its bridge."""

from __future__ import annotations

from typing import Any

from bert_parity.encoders.core.operation import Bridge, Tensor
from bert_parity.encoders.layer.packing import Packing, index_mask, pad, unpad
from bert_parity.encoders.ops.primitives import Attention, DropoutAddNorm, Linear


class Functional:
    """Dropout is on whenever its rate is above 0. It takes `dropout_key`, or draws one from the framework's
    generator; uses that share a key need different `site` numbers to be independent."""

    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge

    def _key(self, rate: float, like: Tensor, given: Any) -> Any:
        if not 0 <= rate <= 1:
            raise ValueError(f"dropout must lie between 0 and 1, not {rate}")
        return self._bridge.dropout_key(like, given) if rate else None

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        query_offsets: Tensor | None = None,
        key_offsets: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        scale: float | None = None,
        dropout: float = 0.0,
        dropout_key: Any = None,
        site: int = 0,
    ) -> Tensor:
        """Multi-head attention over [tokens, heads, size] rows. The result has the query's shape.

        Offsets are [batch + 1] cumulative lengths, and the keys' default to the queries'. Without any, the
        tensors are [batch, length, heads, size]. `mask` is added to the scaled scores: [batch, keys],
        [batch, queries, keys] or [batch, heads, queries, keys], with 1 allowed for any size.
        """
        operation = Attention(self._bridge.compute_dtype(query), scale, dropout, site)
        inputs = query, key, value, query_offsets, key_offsets, mask
        return self._bridge.apply(operation, inputs, self._key(dropout, query, dropout_key))[0]

    def attention_qkv(
        self,
        qkv: Tensor,
        offsets: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        scale: float | None = None,
        dropout: float = 0.0,
        dropout_key: Any = None,
        site: int = 0,
    ) -> Tensor:
        """Self-`attention` on one [tokens, 3, heads, size] tensor, whose gradient is written in one piece."""
        operation = Attention(self._bridge.compute_dtype(qkv), scale, dropout, site)
        inputs = qkv, None, None, offsets, None, mask
        return self._bridge.apply(operation, inputs, self._key(dropout, qkv, dropout_key))[0]

    def linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        activation: str | None = None,
        transposed: bool = False,
    ) -> Tensor:
        """`activation(x @ weight.T + bias)`, with "gelu_erf", "gelu_tanh", "relu", "swish" or None.

        The weight is [out, in], or [in, out] if `transposed`.
        """
        operation = Linear(self._bridge.compute_dtype(x), activation, bool(transposed))
        return self._bridge.apply(operation, (x, weight, bias))[0]

    def dropout_add_layer_norm(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        *,
        eps: float = 1e-12,
        offsets: Tensor | None = None,
        dropout: float = 0.0,
        dropout_key: Any = None,
        site: int = 0,
    ) -> Tensor:
        """`LayerNorm(residual + dropout(x))` over the last dimension, in the dtype of `x`.

        With `offsets`, packed rows draw the dropout of their [batch, length, width] form, and spare rows
        give zeros.
        """
        operation = DropoutAddNorm(self._bridge.dtype(x), eps, dropout, site)
        inputs = x, residual, weight, bias, offsets
        return self._bridge.apply(operation, inputs, self._key(dropout, x, dropout_key))[0]

    def unpad(self, padded: Tensor, mask: Tensor) -> tuple[Tensor, Packing]:
        """The kept rows of a [batch, length, width] tensor, and the `Packing` that has their `offsets`.

        This waits for the device to count them. Inside a graph it gives batch * length rows instead, of
        which the spare ones are zero.
        """
        packing = index_mask(self._bridge, mask, padded)
        return unpad(self._bridge, padded, packing), packing

    def pad(self, packed: Tensor, packing: Packing) -> Tensor:
        """The reverse of `unpad`, for rows of any width. Padded rows are zero."""
        return pad(self._bridge, packed, packing)
