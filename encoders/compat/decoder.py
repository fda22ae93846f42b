"""The interface of FasterTransformer's decoder classes, for both frameworks to inherit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from bert_parity.encoders.compat.algebra import Algebra
from bert_parity.encoders.compat.decoder_fused import FusedDecoder
from bert_parity.encoders.compat.decoder_plain import LayerCache, PlainDecoder
from bert_parity.encoders.compat.decoder_weights import checked_layers, layer_shapes, require_sizes
from bert_parity.encoders.core.operation import Tensor


class Weights:
    def __init__(self, layer_num: int, hidden_dim: int) -> None:
        require_sizes(layer_num=layer_num, hidden_dim=hidden_dim)
        self.layer_num = layer_num
        self.w = [[self._uniform(shape) for shape in layer_shapes(hidden_dim)] for _ in range(layer_num)]

    def to_cuda(self) -> None:
        self._replace(lambda tensor: tensor.cuda())

    def to_half(self) -> None:
        self._replace(self._half)

    def _replace(self, convert: Callable[[Tensor], Tensor]) -> None:
        for layer in self.w:
            layer[:] = map(convert, layer)

    def _uniform(self, shape: tuple[int, ...]) -> Tensor:
        raise NotImplementedError

    def _half(self, tensor: Tensor) -> Tensor:
        raise NotImplementedError


class Reference:
    _algebra: ClassVar[Algebra]

    def __init__(self, layer_num: int, head_num: int, head_size: int, weights: Weights) -> None:
        super().__init__()
        self.layer_num, self.hidden_dim = layer_num, head_num * head_size
        self.decoders = self._as_parameters(checked_layers(layer_num, head_num, head_size, weights))
        self._plain = PlainDecoder(self._algebra, head_num)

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

    def _as_parameters(self, layers: Sequence[Sequence[Tensor]]) -> Any:
        """A module with a list of parameters for each layer."""
        raise NotImplementedError


class Custom:
    _engine: ClassVar[type[FusedDecoder]]

    def __init__(
        self,
        layer_num: int,
        head_num: int,
        head_size: int,
        weights: Weights,
        is_fp16: bool,
        path: str = "./",
        use_ths: bool = False,
    ) -> None:
        """`path` and `use_ths` located FasterTransformer's native library, and are ignored."""
        super().__init__()
        self.layer_num, self.hidden_dim, self.fp16 = layer_num, head_num * head_size, is_fp16
        self._fused: Any = self._engine(
            checked_layers(layer_num, head_num, head_size, weights), head_num, is_fp16
        )

    def forward(
        self, inputs: Tensor, memory: Tensor, memory_seq_lens: Tensor, self_cache: Tensor, mem_cache: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """(output, the self cache one step longer, `mem_cache`), which a first step fills in place."""
        output, longer = self._step(inputs, memory, memory_seq_lens, self_cache, mem_cache)
        return output, longer, mem_cache

    def _step(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError
