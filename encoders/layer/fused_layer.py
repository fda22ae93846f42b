"""One layer as an operation."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bert_parity.encoders.core.operation import (
    Buffers,
    Call,
    Layout,
    Operation,
    Wanted,
    as_rows,
    checked_float,
    gradient_for,
)
from bert_parity.encoders.layer import packing, steps
from bert_parity.encoders.layer.steps import LayerSpec, LayerWeights, Saved
from bert_parity.encoders.recording import is_recording, observer
from bert_parity.kernels import ops
from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.dropout import SITES, site
from bert_parity.kernels.replay import repeat

_WEIGHT_NAMES = tuple(f"the layer's {name}" for name in LayerWeights._fields)


@dataclass(frozen=True)
class EncoderLayer(LayerSpec, Operation):
    """(x, sequence table, additive mask or None, *LayerWeights) -> the output, in the shape of `x`."""

    dtype: str = "float32"
    recompute: bool = False
    """Save the inputs alone, and run forward again in backward."""

    def _prepare(self, call: Call, inputs: Buffers) -> tuple[LayerSpec, LayerWeights, steps.Batch, Buffer]:
        ctx, dtype = call.ctx, self.dtype
        x, table, mask, *given = inputs
        if x.shape[-1:] != given[0].shape[-1:]:
            raise ValueError(f"hidden_states has shape {list(x.shape)}, expected [..., {given[0].shape[-1]}]")
        lengths = (x.shape[1], x.shape[1]) if len(x.shape) == 3 else None
        if mask is not None and lengths and mask.shape[-1:] != lengths[1:]:
            raise ValueError(
                f"attention_mask has shape {list(mask.shape)}, for a batch of {list(x.shape[:2])}"
            )
        x = as_rows(ctx, "hidden_states", x, dtype)
        # Master weights are converted again in backward. A saved copy would undo FSDP's sharding.
        checked = [checked_float(ctx, *named) for named in zip(_WEIGHT_NAMES, given, strict=True)]
        weights = ops.convert_all(ctx, checked, dtype)
        batch = steps.Batch(
            packing.planned(table, x.shape[0]), call.key or 0, packing.score_mask(call, mask, lengths)
        )
        return _without_dropout(self) if call.key is None else self, LayerWeights(*weights), batch, x

    def _repeat(self, call: Call, what: Hashable, run: _Pass, inputs: Buffers) -> Buffers:
        """`run(self, call, inputs)`. On a device, all the layers of a stack share one script of launches."""
        if call.ctx.device is None or is_recording():
            return run(self, call, inputs)
        first = _as_first_layer(self)

        def run_first(ctx: Context, buffers: Buffers, key: Any) -> Buffers:
            return run(first, call._replace(ctx=ctx, key=key), buffers)

        return repeat(
            call.ctx, run_first, (first, what), inputs, call.key, first_site=site(self.index, SITES[0])
        )

    def forward(self, call: Call, inputs: Buffers) -> Sequence[Buffer]:
        return self._repeat(call, call.save, EncoderLayer._forward, inputs)

    def _forward(self, call: Call, inputs: Buffers) -> Sequence[Buffer]:
        spec, weights, batch, x = self._prepare(call, inputs)
        observe = None if call.repeated else observer(call.ctx, self.index, "forward", batch.sequences)
        save = call.save and not self.recompute
        out, saved = steps.layer_forward(call.ctx, spec, weights, batch, x, save=save, observe=observe)
        return out.reshape(*inputs[0].shape), *(saved or ())

    def backward(
        self, call: Call, inputs: Buffers, saved: Buffers, d_results: Buffers, wanted: Wanted
    ) -> Buffers:
        def run(operation: EncoderLayer, call: Call, buffers: Buffers) -> Buffers:
            return operation._backward(
                call, buffers[: len(inputs)], buffers[len(inputs) : -1], buffers[-1], wanted
            )

        return self._repeat(call, tuple(wanted), run, [*inputs, *saved, d_results[0]])

    def _backward(
        self, call: Call, inputs: Buffers, saved: Buffers, d_out: Buffer, wanted: Wanted
    ) -> Buffers:
        ctx = call.ctx
        spec, weights, batch, x = self._prepare(call, inputs)
        if self.recompute:
            saved = steps.layer_forward(ctx, spec, weights, batch, x, save=True)[1] or ()
        d_out = as_rows(ctx, "the output's gradient", d_out, self.dtype)
        observe = observer(ctx, self.index, "backward", batch.sequences)
        d_x, d_weights = steps.layer_backward(
            ctx, spec, weights, batch, x, Saved(*saved), d_out, dtypes=wanted[3:], observe=observe
        )
        return gradient_for(ctx, d_x, inputs[0].shape, wanted[0]), None, None, *d_weights

    def layouts(self, inputs: Sequence[Any], save: bool) -> Sequence[Layout]:
        shape = inputs[0].shape
        saved = []
        if save and not self.recompute:
            intermediate = LayerWeights(*inputs[3:]).ffn_in_bias.shape[0]
            saved = steps.saved_layouts(
                math.prod(shape[:-1]), shape[-1], intermediate, self.heads, self.dtype
            )
        return [Layout(shape, self.dtype), *(Layout(*layout) for layout in saved)]


_Pass = Callable[[Any, Call, Buffers], Buffers]


@functools.cache
def _as_first_layer(operation: EncoderLayer) -> EncoderLayer:
    return replace(operation, index=0)


@functools.cache
def _without_dropout(spec: LayerSpec) -> LayerSpec:
    return replace(spec, hidden_dropout=0.0, attention_dropout=0.0)
