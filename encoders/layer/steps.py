"""One BERT layer as a sequence of ops over packed rows, written once for every framework."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bert_parity.kernels import ops
from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer, split_heads
from bert_parity.kernels.core.dropout import Dropout, site
from bert_parity.kernels.core.sequences import Sequences

Observer = Callable[[str, Buffer], None]
"""Is shown each named tensor of a layer, or its gradient."""


@dataclass(frozen=True, slots=True)
class LayerSpec:
    """Everything about a layer but its tensors. The dropout rates are 0 in evaluation."""

    index: int
    heads: int
    activation: str
    eps: float
    hidden_dropout: float = 0.0
    attention_dropout: float = 0.0
    transposed: bool = False
    """The three dense weights are [in, out]. The QKV weight is always [3 * hidden, hidden]."""


class LayerWeights(NamedTuple):
    qkv_weight: Buffer
    qkv_bias: Buffer
    attention_output_weight: Buffer
    attention_output_bias: Buffer
    attention_norm_weight: Buffer
    attention_norm_bias: Buffer
    ffn_in_weight: Buffer
    ffn_in_bias: Buffer
    ffn_out_weight: Buffer
    ffn_out_bias: Buffer
    ffn_norm_weight: Buffer
    ffn_norm_bias: Buffer


class Batch(NamedTuple):
    """What all the layers of one call share. `mask` is attention's optional additive mask."""

    sequences: Sequences
    dropout_key: int | Buffer = 0
    mask: Buffer | None = None


class Saved(NamedTuple):
    """What backward needs beside the layer's input and weights."""

    qkv: Buffer
    context: Buffer
    attention_statistics: Buffer
    attention_residual: Buffer
    attention_norm_statistics: Buffer
    attention_norm: Buffer
    preactivation: Buffer
    activation: Buffer
    ffn_residual: Buffer
    ffn_norm_statistics: Buffer


def saved_layouts(
    rows: int, hidden: int, intermediate: int, heads: int, dtype: str
) -> list[tuple[tuple, str]]:
    """The shape and dtype of each field of `Saved`, for frameworks that infer shapes without running."""
    narrow, wide, norm = ((rows, hidden), dtype), ((rows, intermediate), dtype), ((rows, 2), "float32")
    attention = [((rows, 3 * hidden), dtype), narrow, ((heads, rows, 2), "float32")]
    return [*attention, narrow, norm, narrow, wide, wide, narrow, norm]


def _dropout(spec: LayerSpec, batch: Batch, name: str) -> Dropout | None:
    rate = spec.attention_dropout if name == "attention" else spec.hidden_dropout
    return Dropout(rate, batch.dropout_key, site(spec.index, name), batch.sequences) if rate else None


def _ignore(name: str, buffer: Buffer) -> None:
    pass


def layer_forward(
    ctx: Context,
    spec: LayerSpec,
    weights: LayerWeights,
    batch: Batch,
    x: Buffer,
    *,
    save: bool,
    observe: Observer | None = None,
) -> tuple[Buffer, Saved | None]:
    """The layer's output for [rows, hidden] `x` and, if `save`, what backward needs.

    The weights have the dtype of `x`. Spare rows give zeros; for backward they must be finite in `x`.
    """
    qkv, _ = ops.linear(ctx, x, weights.qkv_weight, weights.qkv_bias)
    query, key, value = split_heads(qkv, spec.heads, 3)
    context, attention_statistics = ops.attention(
        ctx, query, key, value, batch.sequences, mask=batch.mask, dropout=_dropout(spec, batch, "attention")
    )
    attention_residual, _ = ops.linear(
        ctx,
        context,
        weights.attention_output_weight,
        weights.attention_output_bias,
        transposed=spec.transposed,
        dropout=_dropout(spec, batch, "attention_output"),
        residual=x,
    )
    gain, bias = weights.attention_norm_weight, weights.attention_norm_bias
    attended = ops.layer_norm(ctx, attention_residual, gain, bias, spec.eps, sequences=batch.sequences)
    activation, preactivation = ops.linear(
        ctx,
        attended.out,
        weights.ffn_in_weight,
        weights.ffn_in_bias,
        transposed=spec.transposed,
        activation=spec.activation,
        keep_preactivation=save or observe is not None,
    )
    ffn_residual, _ = ops.linear(
        ctx,
        activation,
        weights.ffn_out_weight,
        weights.ffn_out_bias,
        transposed=spec.transposed,
        dropout=_dropout(spec, batch, "ffn_output"),
        residual=attended.out,
    )
    gain, bias = weights.ffn_norm_weight, weights.ffn_norm_bias
    final = ops.layer_norm(ctx, ffn_residual, gain, bias, spec.eps, sequences=batch.sequences)
    if preactivation is None:
        return final.out, None

    if observe:
        observe("attention.qkv", qkv)
        observe("attention.context", context)
        observe("attention.residual", attention_residual)
        observe("attention.norm", attended.out)
        observe("ffn.preactivation", preactivation)
        observe("ffn.activation", activation)
        observe("ffn.residual", ffn_residual)
        observe("output", final.out)
    attention = qkv, context, attention_statistics, attention_residual, attended.statistics, attended.out
    saved = Saved(*attention, preactivation, activation, ffn_residual, final.statistics)
    return final.out, saved if save else None


class _Backward:
    """One backward pass. Each half is a method, so that its temporaries die when it returns."""

    def __init__(
        self,
        ctx: Context,
        spec: LayerSpec,
        weights: LayerWeights,
        batch: Batch,
        saved: Saved,
        dtypes: Sequence[str | None],
        observe: Observer,
    ):
        self.ctx, self.spec, self.weights, self.batch, self.saved = ctx, spec, weights, batch, saved
        self.dtypes = dict(zip(LayerWeights._fields, dtypes, strict=True))
        self.observe = observe
        self.gradients: dict[str, Buffer] = {}

    def dense(self, **layers: tuple[Buffer, Buffer]) -> None:
        """The weight gradients of dense layers, from each one's output gradient and input."""
        wanted = {}
        for name, (d_out, x) in layers.items():
            dtypes = self.dtypes[f"{name}_weight"], self.dtypes[f"{name}_bias"]
            if any(dtypes):
                wanted[name] = ops.Dense(d_out, x, self.spec.transposed and name != "qkv", *dtypes)
        for name, pair in zip(wanted, ops.linear_weight_gradients(self.ctx, *wanted.values()), strict=True):
            self.gradients[f"{name}_weight"], self.gradients[f"{name}_bias"] = pair

    def norm(
        self, name: str, d_out: Buffer, summed: Buffer, statistics: Buffer, dropout_site: str
    ) -> tuple[Buffer, Buffer]:
        """The gradients of the skip path and of the dense layer's output."""
        weight, bias = f"{name}_weight", f"{name}_bias"
        d_skip, d_dense, self.gradients[weight], self.gradients[bias] = ops.layer_norm_gradient(
            self.ctx,
            d_out,
            summed,
            statistics,
            getattr(self.weights, weight),
            dropout=_dropout(self.spec, self.batch, dropout_site),
            sequences=self.batch.sequences,
            dtype=self.dtypes[weight],
            bias_dtype=self.dtypes[bias],
        )
        return d_skip, d_dense

    def feed_forward(self, d_out: Buffer) -> Buffer:
        ctx, saved, transposed = self.ctx, self.saved, self.spec.transposed
        self.observe("output", d_out)
        d_skip, d_dense = self.norm(
            "ffn_norm", d_out, saved.ffn_residual, saved.ffn_norm_statistics, "ffn_output"
        )
        self.observe("ffn.residual", d_skip)
        d_preactivation = ops.linear_input_gradient(
            ctx,
            d_dense,
            self.weights.ffn_out_weight,
            transposed=transposed,
            activation=self.spec.activation,
            preactivation=saved.preactivation,
        )
        self.observe("ffn.preactivation", d_preactivation)
        self.dense(ffn_out=(d_dense, saved.activation), ffn_in=(d_preactivation, saved.attention_norm))
        return ops.linear_input_gradient(
            ctx, d_preactivation, self.weights.ffn_in_weight, transposed=transposed, residual=d_skip
        )

    def attention(self, d_out: Buffer, x: Buffer) -> Buffer:
        ctx, spec, saved = self.ctx, self.spec, self.saved
        self.observe("attention.norm", d_out)
        d_skip, d_dense = self.norm(
            "attention_norm",
            d_out,
            saved.attention_residual,
            saved.attention_norm_statistics,
            "attention_output",
        )
        self.observe("attention.residual", d_skip)
        d_context = ops.linear_input_gradient(
            ctx, d_dense, self.weights.attention_output_weight, transposed=spec.transposed
        )
        self.observe("attention.context", d_context)
        query, key, value = split_heads(saved.qkv, spec.heads, 3)
        d_qkv = ctx.empty(saved.qkv.shape, saved.qkv.dtype)
        ops.attention_gradient(
            ctx,
            d_context,
            saved.context,
            saved.attention_statistics,
            query,
            key,
            value,
            self.batch.sequences,
            into=split_heads(d_qkv, spec.heads, 3),
            mask=self.batch.mask,
            dropout=_dropout(spec, self.batch, "attention"),
        )
        self.observe("attention.qkv", d_qkv)
        self.dense(attention_output=(d_dense, saved.context), qkv=(d_qkv, x))
        d_x = ops.linear_input_gradient(ctx, d_qkv, self.weights.qkv_weight, residual=d_skip)
        self.observe("input", d_x)
        return d_x


def layer_backward(
    ctx: Context,
    spec: LayerSpec,
    weights: LayerWeights,
    batch: Batch,
    x: Buffer,
    saved: Saved,
    d_out: Buffer,
    *,
    dtypes: Sequence[str | None],
    observe: Observer | None = None,
) -> tuple[Buffer, list[Buffer | None]]:
    """The gradients of `x` and of each weight. No argument is written to.

    `dtypes` gives each weight gradient's dtype, such as float32 for master weights, or None for a frozen
    weight, whose gradient is then None.
    """
    backward = _Backward(ctx, spec, weights, batch, saved, dtypes, observe or _ignore)
    with ctx.summing_last():
        d_x = backward.attention(backward.feed_forward(d_out), x)
    return d_x, [backward.gradients[name] if dtype else None for name, dtype in backward.dtypes.items()]
