"""FasterTransformer's decoder for PyTorch, with the signatures of its version 3."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bert_parity.encoders.pytorch import memory as tensors
from bert_parity.encoders.pytorch.algebra import ALGEBRA
from bert_parity.encoders.replacements.decoder_fused import FusedDecoder
from bert_parity.encoders.replacements.decoder_plain import LayerCache, PlainDecoder, init_onmt_cache
from bert_parity.encoders.replacements.decoder_weights import (
    cache_shapes,
    checked_layers,
    layer_shapes,
    require_sizes,
)

__all__ = [
    "CustomDecoder",
    "DecoderWeights",
    "ONMTDecoder",
    "init_onmt_cache",
    "init_op_cache",
    "sequence_mask",
]


class DecoderWeights:
    """`w[layer]` is a list of 26 float32 tensors, all uniform in (-1, 1). Kernels are [in, out]."""

    def __init__(self, layer_num: int, hidden_dim: int) -> None:
        require_sizes(layer_num=layer_num, hidden_dim=hidden_dim)
        self.layer_num = layer_num
        shapes = layer_shapes(hidden_dim)
        self.w = [
            [torch.empty(shape, dtype=torch.float32).uniform_(-1, 1) for shape in shapes]
            for _ in range(layer_num)
        ]

    def to_cuda(self) -> None:
        for layer in self.w:
            layer[:] = [tensor.cuda() for tensor in layer]

    def to_half(self) -> None:
        for layer in self.w:
            layer[:] = [tensor.half() for tensor in layer]


def init_op_cache(
    layer_num: int,
    batch_size: int,
    beam_width: int,
    max_seq_len: int,
    hidden_dim: int,
    is_fp16: bool,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """An empty self cache and a memory cache of zeros, by default on the GPU if there is one."""
    device = ("cuda" if torch.cuda.is_available() else "cpu") if device is None else device
    dtype = dtype or (torch.float16 if is_fp16 else torch.float32)
    own, memory = cache_shapes(layer_num, batch_size, beam_width, max_seq_len, hidden_dim)
    return torch.zeros(own, dtype=dtype, device=device), torch.zeros(memory, dtype=dtype, device=device)


def sequence_mask(lengths: Tensor, max_len: int | None = None) -> Tensor:
    """Booleans of [batch, max_len], true for real positions. `max_len` defaults to the longest length."""
    return torch.arange(max_len or int(lengths.max()), device=lengths.device) < lengths.reshape(-1, 1)


class ONMTDecoder(nn.Module):
    """The plain reference. Its parameters share the weights' memory, until it is moved or converted."""

    def __init__(self, layer_num: int, head_num: int, head_size: int, weights: DecoderWeights) -> None:
        super().__init__()
        self.layer_num, self.hidden_dim = layer_num, head_num * head_size
        layers = checked_layers(layer_num, head_num, head_size, weights)
        self.decoders = nn.ModuleList(nn.ParameterList(map(nn.Parameter, layer)) for layer in layers)
        self._plain = PlainDecoder(ALGEBRA, head_num)

    def forward(
        self,
        inputs: Tensor,
        memory: Tensor,
        src_pad_msk: Tensor | None,
        cache: dict[int, LayerCache],
        step: Any,
    ) -> Tensor:
        """One step, which extends `cache`. The mask, [batch, 1, length], marks padding; `step` is unused."""
        layers = [list(layer._parameters.values()) for layer in self.decoders]
        return self._plain.step(layers, inputs, memory, src_pad_msk, cache)


_handles = itertools.count()
_decoders: "weakref.WeakValueDictionary[int, _Decoder]" = weakref.WeakValueDictionary()


class _Decoder(FusedDecoder):
    buffer_of, tensor_of, context_on = tensors.buffer_of, tensors.tensor_of, tensors.context_on

    def __init__(self, layers: Sequence[Sequence[Tensor]], heads: int, is_fp16: bool) -> None:
        super().__init__(layers, heads, is_fp16)
        self.handle = next(_handles)  # what a compiled graph knows it by
        _decoders[self.handle] = self

    def first_steps(self, storage: Tensor, count: int) -> Tensor:
        return storage.narrow(2, 0, count)


# It keeps memory between calls and replays a graph of its own, so the compiler's graphs must leave it out.
@torch.library.custom_op(
    "bert_parity::decode", mutates_args=("mem_cache",), tags=(torch.Tag.cudagraph_unsafe,)
)
def _decode(
    inputs: Tensor, memory: Tensor, lengths: Tensor, self_cache: Tensor, mem_cache: Tensor, handle: int
) -> tuple[Tensor, Tensor]:
    out, longer = _decoders[handle].step(inputs, memory, lengths, self_cache, mem_cache)
    # The compiler reuses the memory of an op's results, so they may not be views of anything.
    return out, longer.clone(memory_format=torch.contiguous_format)


@_decode.register_fake
def _decode_layouts(
    inputs: Tensor, memory: Tensor, lengths: Tensor, self_cache: Tensor, *_: Any
) -> tuple[Tensor, Tensor]:
    layers, parts, steps, batch, width = self_cache.shape
    return inputs.new_empty(inputs.shape), inputs.new_empty((layers, parts, steps + 1, batch, width))


class CustomDecoder(nn.Module):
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
        if torch.compiler.is_compiling():
            with torch.no_grad():
                out, longer = _decode(
                    inputs, memory, memory_seq_lens, self_cache, mem_cache, self._fused.handle
                )
        elif torch.jit.is_tracing():
            raise RuntimeError("torch.jit.trace cannot see the fused kernels; use torch.compile")
        else:
            out, longer = self._fused.step(inputs, memory, memory_seq_lens, self_cache, mem_cache)
        return out, longer, mem_cache
