"""The fused layer and encoder.

Given a `Packed` argument by its model, the encoder packs the batch and hands each layer a `PackedCall`.
Without one it is stock's encoder, with stock's tensors and masks, and each layer decides by itself whether
the kernels can stand in for its modules. That computes padded rows too, which a changed module may read.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from bert_parity.encoders.layer import packing, stack
from bert_parity.encoders.layer.form import LayerForm
from bert_parity.encoders.layer.stack import Batch, Request
from bert_parity.encoders.pytorch.bridge import BRIDGE
from bert_parity.encoders.pytorch.encoder import compute_dtype_for
from bert_parity.encoders.pytorch.huggingface import calls, notices, stock
from bert_parity.encoders.pytorch.huggingface.calls import CannotPack, Packed, Seen
from bert_parity.encoders.pytorch.huggingface.families import Family
from bert_parity.encoders.pytorch.huggingface.inspection import StockLayer, inspect_layer
from bert_parity.encoders.pytorch.huggingface.rows import Layout
from bert_parity.encoders.pytorch.huggingface.snapshot import inspected
from bert_parity.encoders.pytorch.huggingface.stack_inspection import StockEncoder, inspect_encoder
from bert_parity.encoders.pytorch.huggingface.walks import QuickWalks

# What a hook raises when it meets packed rows, or a `PackedCall`, where it expects stock's tensors.
_SHAPE_ERRORS = (IndexError, ValueError, RuntimeError, TypeError, AttributeError, AssertionError)


class _Watch:
    """Finds out whether a layer's hooks only look. One that edits packed rows may mean other rows."""

    def __init__(self, x: torch.Tensor) -> None:
        self.expected: Seen | None = Seen(x)
        self.ran = False

    def inside(self, x: torch.Tensor, output: torch.Tensor) -> None:
        if self.expected is not None and not self.ran:  # else checkpointing is repeating the layer
            self.expected, self.ran = Seen(output) if self.expected.is_still(x) else None, True

    def only_looked(self, output: Any) -> bool:
        expected, self.expected = self.expected, None
        return self.ran and expected is not None and expected.is_still(output)


class PackedCall(NamedTuple):
    """What a layer gets in place of its mask when the batch is packed."""

    batch: Batch
    position: int
    padded: bool
    """The layer takes and returns [B, S, H], because `transformers` is collecting those."""
    form: LayerForm
    """With the positions that the model adds."""
    watch: _Watch | None = None


def _draw_key(layers: list[StockLayer], like: torch.Tensor) -> Any:
    return BRIDGE.dropout_key(like) if any(layer.drops for layer in layers) else None


def _apply(
    layer: StockLayer, weights: list[Any], position: int, x: torch.Tensor, batch: Batch
) -> torch.Tensor:
    step = layer.step(position, batch.dtype)
    parameters = iter(
        layer.with_relative_bias(weights, [batch.relative_bias] if layer.form.bucket_starts else [])
    )
    return step.run(BRIDGE, x, batch.table, parameters, batch.key, batch.score_mask, batch.origins)


class FusedLayer(nn.Module):
    family: Family
    compute_dtype: torch.dtype | str | None = None
    _index: int = 0

    def forward(
        self, hidden_states: torch.Tensor, attention_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        layer = inspected(self, inspect_layer)
        weights = [] if isinstance(layer, str) else layer.weights.fetch()
        obstacle = layer if isinstance(layer, str) else stock.tensor_obstacle(weights)
        if isinstance(attention_mask, PackedCall):
            if obstacle or isinstance(layer, str):
                raise CannotPack(f"layer {attention_mask.position} changed during the call: {obstacle}")
            output = _run_packed(layer, weights, hidden_states, attention_mask)
            return (output,) if self.family.layer.predates_capture else output
        if (
            obstacle
            or isinstance(layer, str)
            or self.family.layer.takes_positions
            or calls.layer_call_obstacle(layer.attention, hidden_states, attention_mask, args, kwargs)
        ):
            return super().forward(hidden_states, attention_mask, *args, **kwargs)
        if attention_mask is not None and attention_mask.dtype == torch.bool:
            attention_mask = torch.where(attention_mask, 0.0, -torch.inf)
        request = Request("additive", "last", compute_dtype_for(self.compute_dtype, hidden_states))
        x, batch = stack.arrange(
            BRIDGE, hidden_states, attention_mask, request, _draw_key([layer], hidden_states)
        )
        return stack.restore(BRIDGE, _apply(layer, weights, self._index, x, batch), batch, BRIDGE.dtype(x))


def _run_packed(
    layer: StockLayer, weights: list[Any], hidden: torch.Tensor, step: PackedCall
) -> torch.Tensor:
    batch, x = step.batch, hidden
    if step.padded and batch.packing is not None:
        x = packing.unpad(BRIDGE, x, batch.packing)
    if step.form.needs_positions:
        layer = layer._replace(form=step.form)
    x = _apply(layer, weights, step.position, x, batch)
    if step.padded:
        x = stack.restore(BRIDGE, x, batch, output_dtype(hidden))
    if step.watch is not None:
        step.watch.inside(hidden, x)
    return x


def _arrange(hidden: torch.Tensor, layout: Layout, dtype: str, key: Any) -> tuple[torch.Tensor, Batch]:
    if layout.offsets is not None:
        return stack.arrange(
            BRIDGE, hidden, layout.offsets.to(hidden.device), Request("offsets", "last", dtype), key
        )
    computed, bias = (None if t is None else t.to(hidden.device) for t in (layout.computed, layout.key_bias))
    x, batch = stack.arrange(BRIDGE, hidden, computed, Request("keep", "last", dtype), key)
    return x, batch._replace(score_mask=bias)


def call_layer(layer: nn.Module, x: torch.Tensor, step: PackedCall) -> torch.Tensor:
    output = layer(x, step)
    return output[0] if type(output) is tuple and len(output) == 1 else output


def _run_watched(layer: nn.Module, path: str, x: torch.Tensor, step: PackedCall) -> torch.Tensor:
    watch = _Watch(x)
    message = f"a hook on {path} changes its tensors, or needs stock's"
    try:
        output = call_layer(layer, x, step._replace(watch=watch))
    except _SHAPE_ERRORS as error:
        raise CannotPack(message, hooks_at_fault=True) from error
    if not watch.only_looked(output):
        raise CannotPack(message, hooks_at_fault=True)
    return output


def run_layers(
    holder: Any, report: StockEncoder, hidden: torch.Tensor, packed: Packed, padded: bool
) -> list[torch.Tensor]:
    """A list that ends in the last hidden state. If `padded`, it has the input and each layer's output."""
    if hidden.shape[:-1] != packed.shape:
        raise CannotPack("embeddings changes the batch's shape")
    dtype = compute_dtype_for(holder.compute_dtype, hidden)
    x, batch = _arrange(hidden, packed.layout, dtype, _draw_key(report.layers, hidden))
    if report.relative_bias.names:
        batch = batch._replace(relative_bias=report.relative_bias.fetch()[0])
    states = [hidden]
    if padded:
        x = hidden
    elif batch.packing is not None and any(report.hooks):
        notices.tell(holder, notices.HOOKS_SEE_PACKED_ROWS)
    for at, layer in enumerate(report.modules):
        step = PackedCall(batch, at, padded, report.layers[at].form)
        x = _run_watched(layer, report.paths[at], x, step) if report.hooks[at] else call_layer(layer, x, step)
        if padded:
            states.append(x)
    if report.final_norm is not None:
        if padded and batch.packing is not None:
            x = packing.unpad(BRIDGE, x, batch.packing)
        x = report.final_norm.run(BRIDGE, x, batch.table, iter(report.final_norm_weights.fetch()), None)
    elif padded:
        return states
    return [*states, stack.restore(BRIDGE, x, batch, output_dtype(hidden))]


def output_dtype(like: torch.Tensor) -> str:
    """Stock's: on CUDA, autocast makes a norm's output float32."""
    return "float32" if like.is_cuda and torch.is_autocast_enabled("cuda") else BRIDGE.dtype(like)


class FusedEncoder(QuickWalks):
    """BERT's encoder, and its copies in other families."""

    family: Family
    config: Any
    layer: nn.ModuleList
    compute_dtype: torch.dtype | str | None = None
    compute_padding: bool = False

    def forward(
        self, hidden_states: torch.Tensor, attention_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        calls.refuse_attention_maps(kwargs, self.config)
        report, packed = inspected(self, inspect_encoder), kwargs.pop(calls.PACKED, None)
        if hidden_states.is_cpu:
            notices.tell(self, notices.ON_A_CPU)
        obstacle = report if isinstance(report, str) else calls.input_obstacle(hidden_states)
        if packed is None:
            if obstacle:
                notices.tell(self, notices.on_stock_modules(obstacle))
            return super().forward(hidden_states, attention_mask, *args, **kwargs)
        if isinstance(report, str) or (obstacle := obstacle or stock.tensor_obstacle(report.weights.fetch())):
            raise CannotPack(str(obstacle))
        # The layout was worked out before the encoder's own hooks had run.
        if packed.mask is not None and (
            not packed.mask.is_still(attention_mask) or calls.argument_obstacle(kwargs)
        ):
            raise CannotPack("a hook on encoder changes its arguments", hooks_at_fault=True)
        wanted = kwargs.get("output_hidden_states", self.config.output_hidden_states)
        x = run_layers(self, report, hidden_states, packed, calls.selects_hidden_states(wanted))[-1]
        return BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=x)  # type: ignore[arg-type]
