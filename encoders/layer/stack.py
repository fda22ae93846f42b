"""One call of an encoder, from the caller's batch and mask to its outputs, for every framework."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from bert_parity.encoders.core.operation import Bridge, Tensor
from bert_parity.encoders.layer import packing
from bert_parity.encoders.layer.edges import EdgeLayer
from bert_parity.encoders.layer.fused_layer import EncoderLayer
from bert_parity.encoders.layer.packing import Packing
from bert_parity.encoders.layer.steps import LayerSpec

Convention = Literal["either", "keep", "additive", "offsets", "packed"]
"""What the second argument of a call is.

- "either": a mask with 1 for keep or, if it is a float one with negative entries, an additive mask.
- "keep": a mask with 1 for keep.
- "additive": added to the scores, and nothing is packed.
- "offsets": cumulative lengths of rows that the caller has packed.
- "packed": a mask with 1 for keep, by which the caller has packed the rows already.
"""

Outputs = Literal["last", "all", "all packed", "all packed, then last"]


@dataclass(slots=True)
class Ends:
    """What the first and last layers of a call need to unpad and pad by themselves."""

    index: Sequence[Tensor]
    """to_packed, to_padded and counts."""
    mask_dtype: str
    output_dtype: str
    full: bool = False


class Batch(NamedTuple):
    """What an encoder hands to each of its layers beside the rows."""

    table: Tensor
    score_mask: Tensor | None
    packing: Packing | None
    dtype: str
    key: Any = None
    recompute: bool = False
    ends: Ends | None = None
    unpads: bool = False
    """This layer is given the padded batch, and its offsets as `table`."""
    pads: bool = False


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
    fields = spec.index, spec.heads, spec.activation, spec.eps, spec.hidden_dropout, spec.attention_dropout
    settings = *fields, spec.transposed, batch.dtype, batch.recompute
    inputs, key, ends = (
        (x, batch.table, batch.score_mask, *weights),
        batch.key if training else None,
        batch.ends,
    )
    if ends is None:
        return bridge.apply(EncoderLayer(*settings), inputs, key)[0]
    if not bridge.can_wait(x):  # this layer alone has been compiled
        return _apply_in_steps(bridge, EncoderLayer(*settings), inputs, key, batch, ends)
    sides = ends.mask_dtype if batch.unpads else None, ends.output_dtype if batch.pads else None
    (out,) = bridge.apply(
        EdgeLayer(*settings, *sides, ends.full and not batch.unpads), (*inputs, *ends.index), key
    )
    if not batch.pads:
        ends.full = out.shape[0] == ends.index[0].shape[0]
    return out


def _apply_in_steps(
    bridge: Bridge, operation: EncoderLayer, inputs: Sequence[Tensor], key: Any, batch: Batch, ends: Ends
) -> Tensor:
    (x, table, *others), (to_packed, to_padded, _) = inputs, ends.index
    if batch.unpads:
        x = packing.unpad(bridge, x, Packing(table, to_packed, to_padded, None))
        (table,) = bridge.apply(packing.Plan(), (x, table))
    (x,) = bridge.apply(operation, (x, table, *others), key)
    if not batch.pads:
        return x
    return packing.pad(
        bridge, cast(bridge, x, ends.output_dtype), Packing(None, to_packed, to_padded, x.shape[0])
    )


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


def _encode_with_edges(
    bridge: Bridge,
    layers: Sequence[Callable[[Tensor, Batch], Tensor]],
    hidden: Tensor,
    mask: Tensor,
    request: Request,
    key: Any,
) -> Tensor:
    offsets, *index = bridge.apply(packing.IndexMask(False), (mask, hidden))
    ends = Ends(index, bridge.dtype(mask), bridge.dtype(hidden))
    shared = None, None, request.dtype, key, request.recompute
    x = layers[0](hidden, Batch(offsets, *shared, ends, unpads=True, pads=len(layers) == 1))
    if len(layers) == 1:
        return x
    batch = Batch(bridge.apply(packing.Plan(), (x, offsets))[0], *shared)
    for run in layers[1:-1]:
        x = run(x, batch)
    return layers[-1](x, Batch(batch.table, *shared, ends, pads=True))


def encode(
    bridge: Bridge,
    layers: Sequence[Callable[[Tensor, Batch], Tensor]],
    hidden: Tensor,
    mask: Tensor | None,
    request: Request,
    key: Any,
) -> list[Tensor]:
    if mask is not None and layers and request.outputs == "last" and bridge.can_wait(hidden):
        # A float mask may turn out to hold biases, which must be known before any layer is called.
        convention = request.convention
        if convention == "keep" or (convention == "either" and not packing.is_float(bridge.dtype(mask))):
            return [_encode_with_edges(bridge, layers, hidden, mask, request, key)]
    x, batch = arrange(bridge, hidden, mask, request, key)
    return run_layers(bridge, layers, x, batch, request.outputs)
