"""One call of an encoder, from the caller's batch and mask to its outputs, for every framework."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from bert_parity.encoders import layer, packing
from bert_parity.encoders.layer import LayerSpec, LayerWeights, Saved
from bert_parity.encoders.operation import (
    Bridge,
    Buffers,
    Call,
    Layout,
    Operation,
    Tensor,
    Wanted,
    as_float,
    as_rows,
    gradient_for,
)
from bert_parity.encoders.packing import Packing
from bert_parity.encoders.recording import is_recording, observer
from bert_parity.kernels.buffer import Buffer
from bert_parity.kernels.context import Context
from bert_parity.kernels.dropout import SITES, site

Convention = Literal["either", "keep", "additive", "offsets", "packed"]
"""What the second argument of a call is.

- "either": a mask with 1 for keep or, if it is a float one with negative entries, an additive mask.
- "keep": a mask with 1 for keep.
- "additive": added to the scores, and nothing is packed.
- "offsets": cumulative lengths of rows that the caller has packed.
- "packed": a mask with 1 for keep, by which the caller has packed the rows already.
"""

Outputs = Literal["last", "all", "all packed", "all packed, then last"]

_WEIGHT_NAMES = tuple(f"the layer's {name}" for name in LayerWeights._fields)


@dataclass(frozen=True)
class EncoderLayer(LayerSpec, Operation):
    """(x, sequence table, additive mask or None, *LayerWeights) -> the output, in the shape of `x`."""

    dtype: str = "float32"
    recompute: bool = False
    """Save the inputs alone, and run forward again in backward."""

    def _prepare(self, call: Call, inputs: Buffers) -> tuple[LayerSpec, LayerWeights, layer.Batch, Buffer]:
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
        weights = [
            as_float(ctx, name, weight, dtype) for name, weight in zip(_WEIGHT_NAMES, given, strict=True)
        ]
        batch = layer.Batch(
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

        return call.ctx.repeat(run_first, (first, what), inputs, call.key, site(self.index, SITES[0]))

    def forward(self, call: Call, inputs: Buffers) -> Sequence[Buffer]:
        return self._repeat(call, call.save, EncoderLayer._forward, inputs)

    def _forward(self, call: Call, inputs: Buffers) -> Sequence[Buffer]:
        spec, weights, batch, x = self._prepare(call, inputs)
        observe = None if call.repeated else observer(call.ctx, self.index, "forward", batch.sequences)
        save = call.save and not self.recompute
        out, saved = layer.layer_forward(call.ctx, spec, weights, batch, x, save=save, observe=observe)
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
            saved = layer.layer_forward(ctx, spec, weights, batch, x, save=True)[1] or ()
        d_out = as_rows(ctx, "the output's gradient", d_out, self.dtype)
        observe = observer(ctx, self.index, "backward", batch.sequences)
        d_x, d_weights = layer.layer_backward(
            ctx, spec, weights, batch, x, Saved(*saved), d_out, dtypes=wanted[3:], observe=observe
        )
        return gradient_for(ctx, d_x, inputs[0].shape, wanted[0]), None, None, *d_weights

    def layouts(self, inputs: Sequence[Any], save: bool) -> Sequence[Layout]:
        shape = inputs[0].shape
        saved = []
        if save and not self.recompute:
            intermediate = LayerWeights(*inputs[3:]).ffn_in_bias.shape[0]
            saved = layer.saved_layouts(
                math.prod(shape[:-1]), shape[-1], intermediate, self.heads, self.dtype
            )
        return [Layout(shape, self.dtype), *(Layout(*layout) for layout in saved)]


_Pass = Callable[[EncoderLayer, Call, Buffers], Buffers]


@functools.cache
def _as_first_layer(operation: EncoderLayer) -> EncoderLayer:
    return replace(operation, index=0)


@functools.cache
def _without_dropout(spec: LayerSpec) -> LayerSpec:
    return replace(spec, hidden_dropout=0.0, attention_dropout=0.0)


class Batch(NamedTuple):
    """What an encoder hands to each of its layers beside the rows."""

    table: Tensor
    score_mask: Tensor | None
    packing: Packing | None
    dtype: str
    key: Any = None
    recompute: bool = False


class Request(NamedTuple):
    """The choices of one call."""

    convention: Convention
    outputs: Outputs
    dtype: str
    """The compute dtype. Outputs have the dtype of the input."""
    recompute: bool = False


def draw_key(bridge: Bridge, layers: Sequence[Any], like: Tensor, given: Any) -> Any:
    """The key that all layers of a call share, or None, with the generator untouched, if none drops."""
    for module in layers:
        if module.training and (module.spec.hidden_dropout or module.spec.attention_dropout):
            return bridge.dropout_key(like, given)
    return None


def apply_layer(
    bridge: Bridge, spec: LayerSpec, weights: Sequence[Tensor], training: bool, x: Tensor, batch: Batch
) -> Tensor:
    operation = EncoderLayer(
        spec.index,
        spec.heads,
        spec.activation,
        spec.eps,
        spec.hidden_dropout,
        spec.attention_dropout,
        spec.transposed,
        batch.dtype,
        batch.recompute,
    )
    inputs = x, batch.table, batch.score_mask, *weights
    return bridge.apply(operation, inputs, batch.key if training else None)[0]


def _index(bridge: Bridge, hidden: Tensor, mask: Tensor, convention: Convention) -> Packing | None:
    """The mask's packing, or None if it holds biases that must be added to the scores."""
    try:
        padded = None if convention == "packed" else hidden
        return packing.index_mask(bridge, mask, padded, either=convention == "either")
    except packing.SoftMaskError:
        values = bridge.read(mask)
        if values is None or not (values < 0).any() or not (values < math.inf).all():
            raise
        return None


def arrange(
    bridge: Bridge, hidden: Tensor, mask: Tensor | None, request: Request, key: Any
) -> tuple[Tensor, Batch]:
    """The rows that the first layer takes, and what all layers share."""
    convention = request.convention
    offsets = score_mask = index = None
    if convention == "offsets":
        offsets = mask
    elif convention == "additive":
        score_mask = mask
    elif mask is not None:
        index = _index(bridge, hidden, mask, convention)
        if index is None:
            score_mask = mask
        elif convention == "packed":
            offsets = index.offsets
        elif (
            index.tokens is not None
            and index.tokens == index.to_packed.shape[0]
            and "packed" not in request.outputs
        ):
            index = None
        else:
            hidden, offsets = packing.unpad(bridge, hidden, index), index.offsets
    (table,) = bridge.apply(packing.Plan(), (hidden, offsets))
    return hidden, Batch(table, score_mask, index, request.dtype, key, request.recompute)


def cast(bridge: Bridge, x: Tensor, dtype: str) -> Tensor:
    return x if bridge.dtype(x) == dtype else bridge.apply(packing.Cast(dtype), (x,))[0]


def restore(bridge: Bridge, x: Tensor, batch: Batch, dtype: str) -> Tensor:
    """A layer's rows in the caller's shape and dtype."""
    x = cast(bridge, x, dtype)
    return x if batch.packing is None else packing.pad(bridge, x, batch.packing)


def run_layers(
    bridge: Bridge,
    layers: Sequence[Callable[[Tensor, Batch], Tensor]],
    x: Tensor,
    batch: Batch,
    outputs: Outputs,
) -> list[Tensor]:
    dtype, results = bridge.dtype(x), []
    for run in layers:
        x = run(x, batch)
        if outputs != "last":
            results.append(restore(bridge, x, batch, dtype) if outputs == "all" else cast(bridge, x, dtype))
    if outputs.endswith("last"):
        results.append(restore(bridge, x, batch, dtype))
    return results


def encode(
    bridge: Bridge,
    layers: Sequence[Callable[[Tensor, Batch], Tensor]],
    hidden: Tensor,
    mask: Tensor | None,
    request: Request,
    key: Any,
) -> list[Tensor]:
    x, batch = arrange(bridge, hidden, mask, request, key)
    return run_layers(bridge, layers, x, batch, request.outputs)
