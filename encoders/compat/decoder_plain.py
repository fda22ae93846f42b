"""The decoder in the framework's own ops, with OpenNMT's cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from bert_parity.encoders.compat.algebra import Algebra
from bert_parity.encoders.compat.decoder_weights import EPS, AttentionWeights, DecoderLayer
from bert_parity.encoders.core.operation import Tensor

LayerCache = dict[str, Any]

_HIDDEN_SCORE = -1e18


def init_onmt_cache(layer_num: int, memory_bank: Tensor) -> dict[int, LayerCache]:
    """An empty cache for `ONMTDecoder`. Its entries become [batch, heads, length, size]."""
    names = "self_keys", "self_values", "memory_keys", "memory_values"
    return {layer: dict.fromkeys(names) for layer in range(layer_num)}


class PlainDecoder:
    def __init__(self, algebra: Algebra, heads: int) -> None:
        self._algebra, self._heads = algebra, heads

    def step(
        self,
        layers: Sequence[Sequence[Tensor]],
        x: Tensor,
        memory: Tensor,
        padding: Tensor | None,
        cache: dict[int, LayerCache],
    ) -> Tensor:
        _check(x, memory, padding, layers[0][0].shape[0])
        hidden = None if padding is None else padding.reshape([memory.shape[0], 1, 1, memory.shape[1]])
        for index, tensors in enumerate(layers):
            x = self._layer(DecoderLayer.of(tensors), x, memory, hidden, cache[index])
        return x

    def _layer(
        self, layer: DecoderLayer, x: Tensor, memory: Tensor, hidden: Tensor, cache: LayerCache
    ) -> Tensor:
        algebra, (own, cross, ffn) = self._algebra, layer

        normed = algebra.layer_norm(x, own.gain, own.shift, EPS)
        for name, new in zip(("self_keys", "self_values"), self._keys_and_values(own, normed), strict=True):
            cache[name] = new if cache[name] is None else algebra.concatenate([cache[name], new], 2)
        x = x + self._attention(own, normed, cache["self_keys"], cache["self_values"], None)

        if cache["memory_keys"] is None:
            # Laid out by head once, or every step's products would copy them.
            parts = map(algebra.contiguous, self._keys_and_values(cross, memory))
            cache["memory_keys"], cache["memory_values"] = parts
        normed = algebra.layer_norm(x, cross.gain, cross.shift, EPS)
        x = x + self._attention(cross, normed, cache["memory_keys"], cache["memory_values"], hidden)

        inner = self._dense(algebra.layer_norm(x, ffn.gain, ffn.shift, EPS), ffn.in_kernel, ffn.in_bias)
        return x + self._dense(algebra.relu(inner), ffn.out_kernel, ffn.out_bias)

    def _attention(
        self, weights: AttentionWeights, x: Tensor, keys: Tensor, values: Tensor, hidden: Tensor
    ) -> Tensor:
        algebra = self._algebra
        query = self._by_head(x, weights.query_kernel, weights.query_bias)
        scores = algebra.scores(query * query.shape[3] ** -0.5, keys)
        if hidden is not None:
            scores = algebra.filled(scores, hidden, _HIDDEN_SCORE)
        context = algebra.cast(algebra.softmax(scores), values) @ values
        return self._dense(context.reshape(list(x.shape)), weights.out_kernel, weights.out_bias)

    def _keys_and_values(self, weights: AttentionWeights, x: Tensor) -> tuple[Tensor, Tensor]:
        keys = self._by_head(x, weights.key_kernel, weights.key_bias)
        return keys, self._by_head(x, weights.value_kernel, weights.value_bias)

    def _by_head(self, x: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
        return self._algebra.split_heads(self._dense(x, kernel, bias), x.shape[0], x.shape[1], self._heads)

    def _dense(self, x: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
        return self._algebra.linear(x, kernel, bias, transposed=True)


def _check(x: Tensor, memory: Tensor, padding: Tensor | None, width: int) -> None:
    if len(x.shape) != 3 or list(x.shape[1:]) != [1, width]:
        raise ValueError(f"inputs has shape {list(x.shape)}, expected [batch, 1, {width}]")
    batch = x.shape[0]
    if len(memory.shape) != 3 or memory.shape[0] != batch or memory.shape[2] != width:
        raise ValueError(f"memory has shape {list(memory.shape)}, expected [{batch}, length, {width}]")
    if padding is not None and list(padding.shape) != [batch, 1, memory.shape[1]]:
        raise ValueError(
            f"src_pad_msk has shape {list(padding.shape)}, expected {[batch, 1, memory.shape[1]]}"
        )
