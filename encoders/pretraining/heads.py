"""The masked-LM and next-sentence heads with their loss, as one operation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from bert_parity.encoders.core.operation import Buffers, Call, Operation, Wanted
from bert_parity.encoders.model.pooler import Pooler
from bert_parity.kernels import ops
from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.indices import Labels
from bert_parity.kernels.core.views import narrow


class HeadWeights(NamedTuple):
    """Anything that there is one of for each parameter of the heads."""

    transform_weight: Any
    transform_bias: Any
    norm_weight: Any
    norm_bias: Any
    decoder_weight: Any
    decoder_bias: Any
    pooler_weight: Any
    pooler_bias: Any
    sentence_weight: Any
    sentence_bias: Any


class Questions(NamedTuple):
    predicted_rows: Buffer
    words: Labels
    sentences: Labels


class _WordTensors(NamedTuple):
    rows: Buffer
    preactivation: Buffer
    activation: Buffer
    statistics: Buffer
    normalized: Buffer
    logits: Buffer
    row_figures: Buffer


def _dense_gradients(
    ctx: Context, d_out: Buffer, x: Buffer, outputs: int, dtypes: Wanted
) -> Sequence[Buffer | None]:
    """Without the rows that were added to fill a tile."""
    if not any(dtypes):
        return None, None
    both = ops.linear_weight_gradient(ctx, d_out, x, dtype=dtypes[0], bias_dtype=dtypes[1])
    return [narrow(gradient, 0, 0, outputs) for gradient in both]


class Heads(Operation):
    """(packed rows, sequence table, *master weights) -> the sum of the two mean losses, and the accuracy.

    It computes from `copies`. The masked-LM head sees the labelled rows alone.
    """

    results = 2
    unread_inputs = range(2, 2 + len(HeadWeights._fields))
    takes_absent_gradients = True

    def __init__(self, copies: HeadWeights, questions: Questions, activation: str, eps: float) -> None:
        self._copies, self._questions, self._activation, self._eps = copies, questions, activation, eps
        self._pooler = Pooler(copies.pooler_weight.dtype)

    def forward(self, call: Call, inputs: Buffers) -> Sequence[Buffer]:
        ctx, (x, table), weights, questions = call.ctx, inputs[:2], self._copies, self._questions
        pooled, *kept = self._pooler.forward(call, (x, table, weights.pooler_weight, weights.pooler_bias))
        choices = ops.linear(ctx, pooled, weights.sentence_weight, weights.sentence_bias)[0]
        sentences = ops.cross_entropy(ctx, choices, questions.sentences)

        rows = ops.gather_rows(ctx, x, questions.predicted_rows)
        activation, preactivation = ops.linear(
            ctx,
            rows,
            weights.transform_weight,
            weights.transform_bias,
            activation=self._activation,
            keep_preactivation=call.save,
        )
        normalized, _, statistics = ops.layer_norm(
            ctx, activation, weights.norm_weight, weights.norm_bias, self._eps
        )
        logits = ops.linear(ctx, normalized, weights.decoder_weight, weights.decoder_bias)[0]
        loss, accuracy, figures = ops.cross_entropy(ctx, logits, questions.words, earlier=sentences.loss)
        if preactivation is None:
            return loss, accuracy
        words = _WordTensors(rows, preactivation, activation, statistics, normalized, logits, figures)
        return loss, accuracy, *words, pooled, choices, sentences.row_figures, *kept

    def _words_backward(
        self, ctx: Context, saved: _WordTensors, d_loss: Buffer, dtypes: HeadWeights
    ) -> Buffers:
        """The gradients of the labelled rows, and of the first six weights."""
        weights, labels = self._copies, self._questions.words
        d_logits = ops.cross_entropy_gradient(ctx, d_loss, saved.logits, labels, saved.row_figures)
        wanted = dtypes.decoder_weight, dtypes.decoder_bias
        d_decoder = _dense_gradients(ctx, d_logits, saved.normalized, labels.classes, wanted)
        norm = ops.layer_norm_gradient(
            ctx,
            ops.linear_input_gradient(ctx, d_logits, weights.decoder_weight),
            saved.activation,
            saved.statistics,
            weights.norm_weight,
            dtype=dtypes.norm_weight,
            bias_dtype=dtypes.norm_bias,
        )
        d_dense = ops.elementwise(ctx, norm.x, activation=self._activation, derivative_at=saved.preactivation)
        wanted = dtypes.transform_weight, dtypes.transform_bias
        d_transform = _dense_gradients(ctx, d_dense, saved.rows, d_dense.shape[1], wanted)
        d_rows = ops.linear_input_gradient(ctx, d_dense, weights.transform_weight)
        return d_rows, *d_transform, norm.gain, norm.bias, *d_decoder

    def backward(
        self, call: Call, inputs: Buffers, saved: Buffers, d_results: Buffers, wanted: Wanted
    ) -> Buffers:
        ctx, (x, table), weights, questions = call.ctx, inputs[:2], self._copies, self._questions
        dtypes, count = HeadWeights(*wanted[2:]), len(_WordTensors._fields)
        d_loss = ops.convert(ctx, d_results[0], "float32").reshape()
        d_rows, *d_words = self._words_backward(ctx, _WordTensors(*saved[:count]), d_loss, dtypes)

        pooled, choices, figures, *kept = saved[count:]
        d_choices = ops.cross_entropy_gradient(ctx, d_loss, choices, questions.sentences, figures)
        of_choice = dtypes.sentence_weight, dtypes.sentence_bias
        d_sentence = _dense_gradients(ctx, d_choices, pooled, questions.sentences.classes, of_choice)
        d_x, _, *d_pooler = self._pooler.backward(
            call,
            (x, table, weights.pooler_weight, weights.pooler_bias),
            kept,
            [ops.linear_input_gradient(ctx, d_choices, weights.sentence_weight)],
            (wanted[0], None, dtypes.pooler_weight, dtypes.pooler_bias),
        )
        if d_x:
            spread = ops.sum_by_id(ctx, d_rows, questions.predicted_rows, x.shape[0], x.dtype)
            d_x = ops.elementwise(ctx, spread, residual=d_x)
        return d_x, None, *d_words, *d_pooler, *d_sentence
