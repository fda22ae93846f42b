"""The 26 tensors of a FasterTransformer decoder layer, and the shapes of the caches."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

EPS = 1e-6
FFN_FACTOR = 4


class AttentionWeights(NamedTuple):
    """Kernels are [in, out]."""

    gain: Any
    shift: Any
    query_kernel: Any
    key_kernel: Any
    value_kernel: Any
    query_bias: Any
    key_bias: Any
    value_bias: Any
    out_kernel: Any
    out_bias: Any


class FeedForwardWeights(NamedTuple):
    gain: Any
    shift: Any
    in_kernel: Any
    in_bias: Any
    out_kernel: Any
    out_bias: Any


class DecoderLayer(NamedTuple):
    own: AttentionWeights
    cross: AttentionWeights
    ffn: FeedForwardWeights

    @classmethod
    def of(cls, tensors: Sequence[Any]) -> DecoderLayer:
        own, cross, ffn = tensors[:10], tensors[10:20], tensors[20:]
        return cls(AttentionWeights(*own), AttentionWeights(*cross), FeedForwardWeights(*ffn))


NAMES = (
    *(f"self.{name}" for name in AttentionWeights._fields),
    *(f"cross.{name}" for name in AttentionWeights._fields),
    *(f"ffn.{name}" for name in FeedForwardWeights._fields),
)


def require_sizes(least: int = 1, **sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, numbers.Integral) or size < least:
            raise ValueError(f"{name} is {size!r}; give an integer of at least {least}")


def layer_shapes(width: int) -> list[tuple[int, ...]]:
    vector, square, inner = (width,), (width, width), FFN_FACTOR * width
    attention = [vector] * 2 + [square] * 3 + [vector] * 3 + [square, vector]
    return [*attention, *attention, vector, vector, (width, inner), (inner,), (inner, width), vector]


def checked_layers(layer_num: int, head_num: int, head_size: int, weights: Any) -> list[list[Any]]:
    """The tensors of the first `layer_num` layers of a `DecoderWeights`, as they are now."""
    require_sizes(layer_num=layer_num, head_num=head_num, head_size=head_size)
    if len(weights.w) < layer_num:
        raise ValueError(f"layer_num is {layer_num}, but the weights have {len(weights.w)} layers")
    layers, shapes = [list(layer) for layer in weights.w[:layer_num]], layer_shapes(head_num * head_size)
    for index, layer in enumerate(layers):
        if len(layer) != len(shapes):
            raise ValueError(f"weights.w[{index}] has {len(layer)} tensors, expected {len(shapes)}")
        for position, (tensor, shape) in enumerate(zip(layer, shapes, strict=True)):
            if tuple(tensor.shape) != shape:
                raise ValueError(
                    f"weights.w[{index}][{position}] ({NAMES[position]}) has shape {list(tensor.shape)}, "
                    f"but {head_num} heads of {head_size} need {list(shape)}"
                )
    return layers


def cache_shapes(layers: int, batch: int, beam: int, length: int, width: int) -> tuple[list[int], list[int]]:
    """Of the empty self cache, and of the memory cache."""
    require_sizes(layer_num=layers, beam_width=beam, hidden_dim=width)
    require_sizes(0, batch_size=batch, max_seq_len=length)
    return [layers, 2, 0, batch * beam, width], [layers, 2, batch * beam, length, width]
