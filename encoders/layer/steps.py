"""One layer as a sequence of ops over packed rows, written once for every family and framework."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from bert_parity.encoders.layer.adapters import Adapters, zeros
from bert_parity.encoders.layer.form import BERT_FORM, LayerForm
from bert_parity.kernels import ops
from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer, split_heads
from bert_parity.kernels.core.dropout import Dropout, site
from bert_parity.kernels.core.positions import RelativeBias, Rotation
from bert_parity.kernels.core.sequences import Sequences

Observer = Callable[[str, Buffer], None]
"""Is shown each named tensor of a layer, or its gradient."""


@dataclass(frozen=True, slots=True)
class LayerSpec:
    """The numbers that every layer has. Its `LayerForm` says the rest."""

    index: int
    heads: int
    activation: str
    eps: float
    hidden_dropout: float = 0.0
    attention_dropout: float = 0.0
    transposed: bool = False
    """The three dense weights are [in, out]. The QKV weight is always [3 * hidden, hidden]."""


class LayerWeights(NamedTuple):
    """Any bias may be None, and so are both parameters of a norm that the layer lacks."""

    qkv_weight: Buffer
    qkv_bias: Buffer | None
    attention_output_weight: Buffer
    attention_output_bias: Buffer | None
    attention_norm_weight: Buffer | None
    attention_norm_bias: Buffer | None
    ffn_in_weight: Buffer
    ffn_in_bias: Buffer | None
    ffn_out_weight: Buffer
    ffn_out_bias: Buffer | None
    ffn_norm_weight: Buffer | None
    ffn_norm_bias: Buffer | None


class LayerBatch(NamedTuple):
    """What all the layers of one call share."""

    sequences: Sequences
    dropout_key: int | Buffer | None = None
    """None turns dropout off."""
    mask: Buffer | None = None
    """Added to attention's scores."""
    relative_bias: Buffer | None = None


class Layer(NamedTuple):
    """A layer with its tensors for one call. The weights have the compute dtype."""

    spec: LayerSpec
    weights: LayerWeights
    batch: LayerBatch
    form: LayerForm = BERT_FORM
    products: Any = ops
    """What runs its dense layers and norms: the ops themselves, or `Float8Products`."""

    def dropout(self, name: str) -> Dropout | None:
        spec, key = self.spec, self.batch.dropout_key
        rate = spec.attention_dropout if name == "attention" else spec.hidden_dropout
        if not rate or key is None or name in self.form.without_dropout:
            return None
        return Dropout(rate, key, site(spec.index, name), self.batch.sequences)

    def attention_options(self) -> dict[str, Any]:
        table = self.batch.relative_bias
        bias = RelativeBias(table, self.form.bucket_starts) if table else None
        dropout = self.dropout("attention")
        return {"mask": self.batch.mask, "dropout": dropout, "window": self.form.window, "bias": bias}

    def rotation(self, ctx: Context) -> Rotation | None:
        if not self.form.frequencies:
            return None
        dtype = self.weights.qkv_weight.dtype
        return ops.plan_rotation(ctx, self.batch.sequences, self.form.frequencies, dtype)


def saved_layouts(
    form: LayerForm, rows: int, hidden: int, intermediate: int, heads: int, dtype: str
) -> dict[str, tuple[tuple[Any, ...], str]]:
    """What backward needs beside the layer's input and weights: each tensor's name, shape and dtype.

    Exported programs rely on this order.
    """
    narrow, statistics = ((rows, hidden), dtype), ((rows, 2), "float32")
    layouts = {
        "qkv": ((rows, 3 * hidden), dtype),
        "context": narrow,
        "attention_statistics": ((heads, rows, 2), "float32"),
        "attention_residual": narrow,
    }
    if form.attention_norm != "none":
        layouts |= {"attention_norm_statistics": statistics, "attention_norm": narrow}
    return layouts | {
        "preactivation": ((rows, intermediate * (1 + form.gated)), dtype),
        "activation": ((rows, intermediate), dtype),
        "ffn_residual" if form.ffn_norm == "post" else "ffn_norm": narrow,
        "ffn_norm_statistics": statistics,
    }


def _saved_names(form: LayerForm) -> list[str]:
    return list(saved_layouts(form, 0, 0, 0, 0, ""))


def _ignore(name: str, buffer: Buffer) -> None:
    pass


class _Forward:
    """One forward pass. Unless it saves them, tensors die when the method that made them returns."""

    def __init__(
        self, ctx: Context, layer: Layer, adapters: Adapters, save: bool, observe: Observer | None
    ) -> None:
        self.ctx, self.layer, self.adapters, self.save, self.observer = ctx, layer, adapters, save, observe
        self.saved: dict[str, Buffer] = {}

    def keep(self, name: str, buffer: Buffer, shown_as: str | None = None) -> Buffer:
        if self.save:
            self.saved[name] = buffer
        if self.observer and shown_as:
            self.observer(shown_as, buffer)
        return buffer

    def norm(self, name: str, x: Buffer, shown_as: str) -> Buffer:
        spec, weights, batch, _, products = self.layer
        gain, bias = getattr(weights, f"{name}_weight"), getattr(weights, f"{name}_bias")
        out, _, statistics = products.layer_norm(self.ctx, x, gain, bias, spec.eps, sequences=batch.sequences)
        self.keep(f"{name}_statistics", statistics)
        return self.keep(name, out, shown_as)

    def add_projection(self, name: str, x: Buffer, dropout_site: str, skip: Buffer) -> Buffer:
        layer = self.layer
        weight, bias = getattr(layer.weights, f"{name}_weight"), getattr(layer.weights, f"{name}_bias")
        dropout, transposed = layer.dropout(dropout_site), layer.spec.transposed
        x, weight = self.adapters.operands(name, x, weight)
        return layer.products.linear(
            self.ctx, x, weight, bias, transposed=transposed, dropout=dropout, residual=skip
        )[0]

    def qkv(self, x: Buffer) -> Buffer:
        ctx, (_, weights, _, form, _) = self.ctx, self.layer
        if form.attention_norm == "pre":
            x = self.norm("attention_norm", x, "attention.input")
        inputs = *self.adapters.operands("qkv", x, weights.qkv_weight), weights.qkv_bias
        if (rotation := self.layer.rotation(ctx)) is None:
            return self.keep("qkv", self.layer.products.linear(ctx, *inputs)[0], "attention.qkv")
        if self.observer:  # It is shown as it is before the rotation, which the layer itself never stores.
            self.observer("attention.qkv", ops.linear(ctx, *inputs)[0])
        return self.keep("qkv", ops.rotary_linear(ctx, *inputs, rotation, 2 * x.shape[1]))

    def context(self, x: Buffer) -> Buffer:
        layer = self.layer
        query, key, value = split_heads(self.qkv(x), layer.spec.heads, 3)
        context, statistics = ops.attention(
            self.ctx, query, key, value, layer.batch.sequences, **layer.attention_options()
        )
        self.keep("attention_statistics", statistics)
        return self.keep("context", context, "attention.context")

    def attention(self, x: Buffer) -> Buffer:
        x = self.add_projection("attention_output", self.context(x), "attention_output", x)
        self.keep("attention_residual", x, "attention.residual")
        if self.layer.form.attention_norm == "post":
            return self.norm("attention_norm", x, "attention.norm")
        return x

    def activation(self, x: Buffer) -> Buffer:
        ctx, (spec, weights, _, form, _) = self.ctx, self.layer
        if form.ffn_norm == "pre":
            x = self.norm("ffn_norm", x, "ffn.input")
        activation, preactivation = (ops.gated_linear if form.gated else self.layer.products.linear)(
            ctx,
            *self.adapters.operands("ffn_in", x, weights.ffn_in_weight),
            weights.ffn_in_bias,
            activation=spec.activation,
            transposed=spec.transposed,
            keep_preactivation=self.save or self.observer is not None,
        )
        if preactivation:
            self.keep("preactivation", preactivation, "ffn.preactivation")
        return self.keep("activation", activation, "ffn.activation")

    def feed_forward(self, x: Buffer) -> Buffer:
        x = self.add_projection("ffn_out", self.activation(x), "ffn_output", x)
        if self.layer.form.ffn_norm == "post":
            return self.norm("ffn_norm", self.keep("ffn_residual", x, "ffn.residual"), "output")
        return self.keep("output", x, "output")


def layer_forward(
    ctx: Context,
    layer: Layer,
    x: Buffer,
    *,
    save: bool,
    observe: Observer | None = None,
    adapters: Adapters | None = None,
) -> tuple[Buffer, list[Buffer]]:
    """The layer's output for [rows, hidden] `x` and, if `save`, the tensors of `saved_layouts`.

    For backward, spare rows must be finite in `x`. They give zeros if the layer ends in a norm.
    """
    forward = _Forward(ctx, layer, adapters or Adapters(ctx), save, observe)
    out = forward.feed_forward(forward.attention(x))
    return out, [forward.saved[name] for name in _saved_names(layer.form)] if save else []


class _Backward:
    """One backward pass. Each half is a method, so that its temporaries die when it returns."""

    def __init__(
        self,
        ctx: Context,
        layer: Layer,
        adapters: Adapters,
        saved: Sequence[Buffer],
        dtypes: Sequence[str | None],
        observe: Observer,
    ):
        self.ctx, self.layer, self.adapters, self.observe = ctx, layer, adapters, observe
        self.saved = dict(zip(_saved_names(layer.form), saved, strict=True))
        self.dtypes = dict(zip(LayerWeights._fields, dtypes, strict=True))
        self.gradients: dict[str, Buffer] = {}
        self.d_relative_bias: Buffer | None = None

    def dense(self, **layers: tuple[Buffer, Buffer]) -> None:
        """The weight gradients of dense layers, from each one's output gradient and input."""
        wanted = {}
        for name, (d_out, x) in layers.items():
            dtypes = self.dtypes[f"{name}_weight"], self.dtypes[f"{name}_bias"]
            if any(dtypes):
                if not dtypes[0]:  # A bias's gradient comes with a product, so make that a narrow one.
                    x = zeros(self.ctx, (x.shape[0], 8), x.dtype)
                wanted[name] = ops.Dense(d_out, x, self.layer.spec.transposed and name != "qkv", *dtypes)
        for name, pair in zip(wanted, ops.linear_weight_gradients(self.ctx, *wanted.values()), strict=True):
            self.gradients[f"{name}_weight"], self.gradients[f"{name}_bias"] = pair

    def norm(self, name: str, d_out: Buffer, x: Buffer, **options: Any) -> tuple[Buffer, Buffer]:
        """The gradient of the norm's input `x`, before and after the `dropout` among the options."""
        weight, bias = f"{name}_weight", f"{name}_bias"
        d_x, d_dropped, self.gradients[weight], self.gradients[bias] = (
            self.layer.products.layer_norm_gradient(
                self.ctx,
                d_out,
                x,
                self.saved[f"{name}_statistics"],
                getattr(self.layer.weights, weight),
                sequences=self.layer.batch.sequences,
                dtype=self.dtypes[weight],
                bias_dtype=self.dtypes[bias],
                **options,
            )
        )
        return d_x, d_dropped

    def block_end(self, block: str, order: str, d_out: Buffer) -> tuple[Buffer, Buffer]:
        """The gradients of the skip path and of the projection's output."""
        dropout = self.layer.dropout(f"{block}_output")
        if order == "post":
            return self.norm(f"{block}_norm", d_out, self.saved[f"{block}_residual"], dropout=dropout)
        return d_out, ops.elementwise(self.ctx, d_out, dropout=dropout) if dropout else d_out

    def block_start(
        self, block: str, order: str, d_first: Buffer, weight: Buffer, x: Buffer, d_skip: Buffer
    ) -> Buffer:
        """The gradient of the block's input `x`, from that of its first product, whose weight is `weight`."""
        ctx, transposed = self.ctx, self.layer.spec.transposed and block == "ffn"
        product = "ffn_in" if block == "ffn" else "qkv"
        if order != "pre":
            d_rest = self.adapters.backward(product, d_first, x, d_skip)
            return self.layer.products.linear_input_gradient(
                ctx, d_first, weight, transposed=transposed, residual=d_rest
            )
        d_rest = self.adapters.backward(product, d_first, self.saved[f"{block}_norm"])
        d_normalized = ops.linear_input_gradient(ctx, d_first, weight, transposed=transposed, residual=d_rest)
        self.observe(f"{block}.input", d_normalized)
        return self.norm(f"{block}_norm", d_normalized, x, d_skip=d_skip)[0]

    def preactivation(self, d_dense: Buffer) -> Buffer:
        ctx, (spec, weights, _, form, _), at = self.ctx, self.layer, self.saved["preactivation"]
        d_rest = self.adapters.backward("ffn_out", d_dense, self.saved["activation"])
        if d_rest is None:
            return (ops.gated_input_gradient if form.gated else self.layer.products.linear_input_gradient)(
                ctx,
                d_dense,
                weights.ffn_out_weight,
                activation=spec.activation,
                preactivation=at,
                transposed=spec.transposed,
            )
        d_activation = ops.linear_input_gradient(ctx, d_dense, weights.ffn_out_weight, residual=d_rest)
        if form.gated:
            return ops.gate_gradient(ctx, d_activation, spec.activation, at)
        return ops.elementwise(ctx, d_activation, activation=spec.activation, derivative_at=at)

    def feed_forward(self, d_out: Buffer) -> Buffer:
        saved, (_, weights, _, form, _) = self.saved, self.layer
        self.observe("output", d_out)
        d_skip, d_dense = self.block_end("ffn", form.ffn_norm, d_out)
        self.observe("ffn.residual", d_skip)
        d_preactivation = self.preactivation(d_dense)
        self.observe("ffn.preactivation", d_preactivation)
        x = saved["attention_norm" if form.attention_norm == "post" else "attention_residual"]
        self.dense(ffn_out=(d_dense, saved["activation"]), ffn_in=(d_preactivation, saved.get("ffn_norm", x)))
        return self.block_start("ffn", form.ffn_norm, d_preactivation, weights.ffn_in_weight, x, d_skip)

    def attention(self, d_out: Buffer, x: Buffer) -> Buffer:
        ctx, saved, (spec, weights, batch, form, _) = self.ctx, self.saved, self.layer
        if form.attention_norm == "post":
            self.observe("attention.norm", d_out)
        d_skip, d_dense = self.block_end("attention", form.attention_norm, d_out)
        self.observe("attention.residual", d_skip)
        d_rest = self.adapters.backward("attention_output", d_dense, saved["context"])
        d_context = self.layer.products.linear_input_gradient(
            ctx, d_dense, weights.attention_output_weight, transposed=spec.transposed, residual=d_rest
        )
        self.observe("attention.context", d_context)
        query, key, value = split_heads(saved["qkv"], spec.heads, 3)
        d_qkv = ctx.empty(saved["qkv"].shape, x.dtype)
        self.d_relative_bias = ops.attention_gradient(
            ctx,
            d_context,
            saved["context"],
            saved["attention_statistics"],
            query,
            key,
            value,
            batch.sequences,
            into=split_heads(d_qkv, spec.heads, 3),
            rotation=self.layer.rotation(ctx),
            **self.layer.attention_options(),
        )
        self.observe("attention.qkv", d_qkv)
        qkv_input = saved["attention_norm"] if form.attention_norm == "pre" else x
        self.dense(attention_output=(d_dense, saved["context"]), qkv=(d_qkv, qkv_input))
        d_x = self.block_start("attention", form.attention_norm, d_qkv, weights.qkv_weight, x, d_skip)
        self.observe("input", d_x)
        return d_x


class LayerGradients(NamedTuple):
    x: Buffer
    weights: list[Buffer | None]
    relative_bias: Buffer | None


def layer_backward(
    ctx: Context,
    layer: Layer,
    x: Buffer,
    saved: Sequence[Buffer],
    d_out: Buffer,
    *,
    dtypes: Sequence[str | None],
    observe: Observer | None = None,
    adapters: Adapters | None = None,
) -> LayerGradients:
    """No argument is written to.

    `dtypes` gives each weight gradient's dtype, such as float32 for master weights, or None for a frozen or
    absent weight, whose gradient is then None.
    """
    backward = _Backward(ctx, layer, adapters or Adapters(ctx), saved, dtypes, observe or _ignore)
    with ctx.summing_last():
        d_x = backward.attention(backward.feed_forward(d_out), x)
    d_weights = [backward.gradients[name] if dtype else None for name, dtype in backward.dtypes.items()]
    return LayerGradients(d_x, d_weights, backward.d_relative_bias)
