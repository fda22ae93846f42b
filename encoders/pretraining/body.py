"""The embeddings and the layers of pre-training, as operations that leave a framework nothing to compute."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from bert_parity.encoders.core.operation import Buffers, Call, Operation, Tensor, Wanted
from bert_parity.encoders.layer.fused_layer import EncoderLayer
from bert_parity.encoders.model.embeddings import Embeddings
from bert_parity.kernels import ops
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.views import narrow

_INPUTS = 18


class TiedEmbeddings(Operation):
    """The inputs of `Embeddings` -> its rows in `dtype`, and a stand-in for the word table.

    The stand-in holds no values. The decoder takes it in place of the table, so that its share of the table's
    gradient comes back here to be added, and no framework has to.
    """

    results = differentiable = 2

    def __init__(self, embeddings: Embeddings, dtype: str) -> None:
        self._embeddings, self._dtype = embeddings, dtype

    def forward(self, call: Call, inputs: Buffers) -> Sequence[Buffer]:
        (rows, *saved), words = self._embeddings.forward(call, inputs), inputs[2]
        return ops.convert(call.ctx, rows, self._dtype), call.ctx.empty(words.shape, words.dtype), *saved

    def backward(
        self, call: Call, inputs: Buffers, saved: Buffers, d_results: Buffers, wanted: Wanted
    ) -> Buffers:
        _, _, d_words, *others = self._embeddings.backward(call, inputs, saved, d_results, wanted)
        return None, None, d_words and ops.elementwise(call.ctx, d_words, residual=d_results[1]), *others


class LayerCopies(NamedTuple):
    weights: Buffers
    """`LayerWeights`. One that is only read in FP8 is its master."""
    float8: Buffers
    """What `float8.flattened` gives, or nothing."""


class LayerOnCopies(Operation):
    """(x, sequence table, 16 master weights) -> a layer's output, computed from `copies`.

    The masters are the query's, key's and value's weights, then their biases, then the rest of
    `LayerWeights`. They are inputs only so that they get their gradients, and so that autograd sees a change.
    In float8, the FP8 rows of `x` may follow them.
    """

    unread_inputs = range(2, _INPUTS)
    takes_absent_gradients = True

    def __init__(self, layer: EncoderLayer, copies: LayerCopies) -> None:
        self._layer, self._copies, self.results = layer, copies, layer.results

    def _given(self, inputs: Buffers, rows: Buffers = (None, None)) -> Buffers:
        weights, float8 = self._copies
        return [*inputs[:2], None, *weights, *((*rows, *float8) if float8 else ())]

    def inputs_to_save(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return *inputs[:_INPUTS], *(None for _ in inputs[_INPUTS:])

    def forward(self, call: Call, inputs: Buffers) -> Sequence[Buffer]:
        return self._layer.forward(call, self._given(inputs, inputs[_INPUTS:] or (None, None)))

    def backward(
        self, call: Call, inputs: Buffers, saved: Buffers, d_results: Buffers, wanted: Wanted
    ) -> Buffers:
        joined = [next(filter(None, three), None) for three in (wanted[2:5], wanted[5:8])]
        dtypes, given = [wanted[0], None, None, *joined, *wanted[8:_INPUTS]], self._given(inputs)
        d_x, _, _, d_weight, d_bias, *others = self._layer.backward(call, given, saved, d_results, dtypes)
        size = inputs[0].shape[-1]
        thirds = [x and narrow(x, 0, part * size, size) for x in (d_weight, d_bias) for part in range(3)]
        return (d_x, None, *thirds, *others)[: len(inputs)]
