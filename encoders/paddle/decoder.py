"""FasterTransformer's decoder for Paddle's dynamic graph. The fused path asks Paddle to compute nothing."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle import nn

from bert_parity.encoders.operation import Tensor, checked_dtype
from bert_parity.encoders.paddle import memory as tensors
from bert_parity.encoders.paddle.algebra import ALGEBRA
from bert_parity.encoders.paddle.bridge import draw_seed
from bert_parity.encoders.paddle.parameters import HostNormal
from bert_parity.encoders.replacements.decoder_fused import FusedDecoder
from bert_parity.encoders.replacements.decoder_plain import LayerCache, PlainDecoder, init_onmt_cache
from bert_parity.encoders.replacements.decoder_weights import (
    cache_shapes,
    checked_layers,
    layer_shapes,
    require_sizes,
)
from bert_parity.kernels.buffer import NUMPY_DTYPES

__all__ = [
    "CustomDecoder",
    "DecoderWeights",
    "ONMTDecoder",
    "init_onmt_cache",
    "init_op_cache",
    "sequence_mask",
]


class DecoderWeights:
    """`w[layer]` is a list of 26 float32 tensors on the current device, all uniform in (-1, 1)."""

    def __init__(self, layer_num: int, hidden_dim: int) -> None:
        require_sizes(layer_num=layer_num, hidden_dim=hidden_dim)
        self.layer_num = layer_num
        random, shapes = np.random.default_rng(draw_seed()), layer_shapes(hidden_dim)
        self.w = [
            [tensors.to_tensor(random.uniform(-1, 1, shape).astype(np.float32)) for shape in shapes]
            for _ in range(layer_num)
        ]

    def to_cuda(self) -> None:
        for layer in self.w:
            layer[:] = [tensor.cuda() for tensor in layer]

    def to_half(self) -> None:
        for layer in self.w:
            layer[:] = [
                paddle.to_tensor(tensors.to_numpy(x).astype(np.float16), place=x.place) for x in layer
            ]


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


class ONMTDecoder(nn.Layer):
    """The plain reference. Its parameters are copies of the weights."""

    def __init__(self, layer_num: int, head_num: int, head_size: int, weights: DecoderWeights) -> None:
        super().__init__()
        self.layer_num, self.hidden_dim = layer_num, head_num * head_size
        layers = checked_layers(layer_num, head_num, head_size, weights)
        self.decoders = nn.LayerList([nn.ParameterList(map(self._parameter_from, layer)) for layer in layers])
        self._plain = PlainDecoder(ALGEBRA, head_num)

    def _parameter_from(self, tensor: Tensor) -> Any:
        dtype: Any = tensors.dtype_name(tensor.dtype)
        parameter = self.create_parameter(tensor.shape, None, dtype, False, HostNormal(0.0, 0.0))
        tensors.set_parameter(parameter, tensors.to_numpy(tensor))
        return parameter

    def forward(
        self,
        inputs: Tensor,
        memory: Tensor,
        src_pad_msk: Tensor | None,
        cache: dict[int, LayerCache],
        step: Any,
    ) -> Tensor:
        """One step, which extends `cache`. The mask, [batch, 1, length], marks padding; `step` is unused."""
        return self._plain.step([list(layer) for layer in self.decoders], inputs, memory, src_pad_msk, cache)


class _Decoder(FusedDecoder):
    buffer_of, tensor_of, context_on = tensors.buffer_of, tensors.tensor_of, tensors.context_on

    def first_steps(self, storage: Tensor, count: int) -> Tensor:
        layers, parts, _, batch, width = storage.shape
        return paddle.as_strided(storage, [layers, parts, count, batch, width], storage.get_strides())


class CustomDecoder(nn.Layer):
    """The fused decoder, for inference. It runs where the weights are, in their dtype.

    `path` and `use_ths` located FasterTransformer's native library, and are ignored.
    """

    def __init__(
        self,
        layer_num: int,
        head_num: int,
        head_size: int,
        weights: DecoderWeights,
        is_fp16: bool,
        path: str = "./",
        use_ths: bool = False,
    ) -> None:
        super().__init__()
        self.layer_num, self.hidden_dim, self.fp16 = layer_num, head_num * head_size, is_fp16
        self._fused = _Decoder(checked_layers(layer_num, head_num, head_size, weights), head_num, is_fp16)

    def forward(
        self, inputs: Tensor, memory: Tensor, memory_seq_lens: Tensor, self_cache: Tensor, mem_cache: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """(output, the self cache one step longer, `mem_cache`), which a first step fills in place."""
        if not paddle.in_dynamic_mode():
            raise RuntimeError("CustomDecoder runs in dynamic mode, and replays a CUDA graph of its own")
        return *self._fused.step(inputs, memory, memory_seq_lens, self_cache, mem_cache), mem_cache
