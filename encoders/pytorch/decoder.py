"""FasterTransformer's decoder for PyTorch, with the signatures of its version 3."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bert_parity.encoders.compat import decoder
from bert_parity.encoders.compat.decoder_fused import FusedDecoder
from bert_parity.encoders.compat.decoder_plain import init_onmt_cache
from bert_parity.encoders.compat.decoder_weights import (
    cache_shapes,
)
from bert_parity.encoders.pytorch import memory as tensors
from bert_parity.encoders.pytorch.algebra import ALGEBRA

__all__ = [
    "CustomDecoder",
    "DecoderWeights",
    "ONMTDecoder",
    "init_onmt_cache",
    "init_op_cache",
    "sequence_mask",
]


class DecoderWeights(decoder.Weights):
    """`w[layer]` is a list of 26 float32 tensors, all uniform in (-1, 1). Kernels are [in, out]."""

    def _uniform(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=torch.float32).uniform_(-1, 1)

    def _half(self, tensor: Tensor) -> Tensor:
        return tensor.half()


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


class ONMTDecoder(decoder.Reference, nn.Module):
    """The plain reference. Its parameters share the weights' memory, until it is moved or converted."""

    _algebra = ALGEBRA

    def _as_parameters(self, layers: Sequence[Sequence[Tensor]]) -> nn.Module:
        return nn.ModuleList(nn.ParameterList(map(nn.Parameter, layer)) for layer in layers)


_handles = itertools.count()
_decoders: "weakref.WeakValueDictionary[int, _Decoder]" = weakref.WeakValueDictionary()


class _Decoder(FusedDecoder):
    buffer_of, tensor_of, context_on = tensors.buffer_of, tensors.tensor_of, tensors.context_on

    def __init__(self, layers: Sequence[Sequence[Tensor]], heads: int, is_fp16: bool) -> None:
        super().__init__(layers, heads, is_fp16)
        # What a compiled graph knows it by. A plain number would have each decoder compiled anew.
        self.handle = torch.tensor(next(_handles), device="cpu")
        _decoders[int(self.handle)] = self

    def first_steps(self, storage: Tensor, count: int) -> Tensor:
        return storage.narrow(2, 0, count)


# It keeps memory between calls and replays a graph of its own, so the compiler's graphs must leave it out.
@torch.library.custom_op(
    "bert_parity::decode", mutates_args=("mem_cache",), tags=(torch.Tag.cudagraph_unsafe,)
)
def _decode(
    inputs: Tensor, memory: Tensor, lengths: Tensor, self_cache: Tensor, mem_cache: Tensor, handle: Tensor
) -> tuple[Tensor, Tensor]:
    out, longer = _decoders[int(handle)].step(inputs, memory, lengths, self_cache, mem_cache)
    # The compiler reuses the memory of an op's results, so they may not be views of anything.
    return out, longer.clone(memory_format=torch.contiguous_format)


@_decode.register_fake
def _decode_layouts(
    inputs: Tensor, memory: Tensor, lengths: Tensor, self_cache: Tensor, *_: Any
) -> tuple[Tensor, Tensor]:
    layers, parts, steps, batch, width = self_cache.shape
    return inputs.new_empty(inputs.shape), inputs.new_empty((layers, parts, steps + 1, batch, width))


class CustomDecoder(decoder.Custom, nn.Module):
    """The fused decoder, for inference. It runs where the weights are, in their dtype."""

    _engine = _Decoder

    def _step(self, *given: Tensor) -> tuple[Tensor, Tensor]:
        if torch.compiler.is_compiling():
            with torch.no_grad():
                return _decode(*given, self._fused.handle)
        if torch.jit.is_tracing():
            raise RuntimeError("torch.jit.trace cannot see the fused kernels; use torch.compile")
        return self._fused.step(*given)
