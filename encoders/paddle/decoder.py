"""FasterTransformer's decoder for Paddle's dynamic graph. The fused path asks Paddle to compute nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import nn

from bert_parity.encoders.compat import decoder
from bert_parity.encoders.compat.decoder_fused import FusedDecoder
from bert_parity.encoders.compat.decoder_plain import init_onmt_cache
from bert_parity.encoders.compat.decoder_weights import (
    cache_shapes,
)
from bert_parity.encoders.core.operation import Tensor, checked_dtype
from bert_parity.encoders.paddle import memory as tensors
from bert_parity.encoders.paddle.algebra import ALGEBRA
from bert_parity.encoders.paddle.bridge import draw_seed
from bert_parity.encoders.paddle.parameters import HostNormal
from bert_parity.kernels.core.buffer import NUMPY_DTYPES

__all__ = [
    "CustomDecoder",
    "DecoderWeights",
    "ONMTDecoder",
    "init_onmt_cache",
    "init_op_cache",
    "sequence_mask",
]


class DecoderWeights(decoder.Weights):
    """`w[layer]` is a list of 26 float32 tensors on the current device, all uniform in (-1, 1)."""

    def _uniform(self, shape: tuple[int, ...]) -> Tensor:
        return tensors.to_tensor(np.random.default_rng(draw_seed()).uniform(-1, 1, shape).astype(np.float32))

    def _half(self, tensor: Tensor) -> Tensor:
        return paddle.to_tensor(tensors.to_numpy(tensor).astype(np.float16), place=tensor.place)


def init_op_cache(
    layer_num: int,
    batch_size: int,
    beam_width: int,
    max_seq_len: int,
    hidden_dim: int,
    is_fp16: bool,
    *,
    dtype: str | None = None,
) -> tuple[Tensor, Tensor]:
    """An empty self cache and a memory cache of zeros, on the current device."""
    name = checked_dtype(dtype or ("float16" if is_fp16 else "float32"), "dtype")
    own, memory = cache_shapes(layer_num, batch_size, beam_width, max_seq_len, hidden_dim)
    empty = tensors.context_on(tensors.current_device()).empty(tuple(own), name)
    return tensors.tensor_of(empty), tensors.to_tensor(np.zeros(memory, NUMPY_DTYPES[name]))


def sequence_mask(lengths: Tensor, max_len: int | None = None) -> Tensor:
    """Booleans of [batch, max_len], true for real positions. `max_len` defaults to the longest length."""
    counts = lengths.numpy().reshape(-1, 1)
    return paddle.to_tensor(np.arange(max_len or counts.max()) < counts, place=lengths.place)


class ONMTDecoder(decoder.Reference, nn.Layer):
    """The plain reference. Its parameters are copies of the weights."""

    _algebra = ALGEBRA

    def _as_parameters(self, layers: Sequence[Sequence[Tensor]]) -> nn.Layer:
        return nn.LayerList([nn.ParameterList(map(self._parameter_from, layer)) for layer in layers])

    def _parameter_from(self, tensor: Tensor) -> Any:
        dtype: Any = tensors.dtype_name(tensor.dtype)
        parameter = self.create_parameter(tensor.shape, None, dtype, False, HostNormal(0.0, 0.0))
        tensors.set_parameter(parameter, tensors.to_numpy(tensor))
        return parameter


class _Decoder(FusedDecoder):
    buffer_of, tensor_of, context_on = tensors.buffer_of, tensors.tensor_of, tensors.context_on

    def first_steps(self, storage: Tensor, count: int) -> Tensor:
        layers, parts, _, batch, width = storage.shape
        return paddle.as_strided(storage, [layers, parts, count, batch, width], storage.get_strides())


class CustomDecoder(decoder.Custom, nn.Layer):
    """The fused decoder, for inference. It runs where the weights are, in their dtype."""

    _engine = _Decoder

    def _step(self, *given: Tensor) -> tuple[Tensor, Tensor]:
        if not paddle.in_dynamic_mode():
            raise RuntimeError("CustomDecoder runs in dynamic mode, and replays a CUDA graph of its own")
        return self._fused.step(*given)
