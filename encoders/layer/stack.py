"""One call of an encoder, from the caller's batch and mask to its outputs, for every framework."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from bert_parity.encoders.core.operation import Bridge, Operation, Tensor
from bert_parity.encoders.layer import packing
from bert_parity.encoders.layer.final_norm import FinalNorm
from bert_parity.encoders.layer.form import BERT_FORM, LayerForm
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


class Batch(NamedTuple):
    """What an encoder hands to each of its layers beside the rows."""

    table: Tensor
    score_mask: Tensor | None
    packing: Packing | None
    dtype: str
    key: Any = None
    recompute: bool = False
    relative_bias: Tensor | None = None
    relay: list[Tensor] | None = None
    """In float8, where nothing runs between layers: the FP8 rows that one layer wrote for the next."""

    @property
    def origins(self) -> Tensor | None:
        return None if self.packing is None else self.packing.to_packed


class StackWeights(NamedTuple):
    """The parameters of an encoder that are in no layer. BERT has none."""

    relative_bias: Tensor | None = None
    final_norm_weight: Tensor | None = None
    final_norm_bias: Tensor | None = None
    eps: float = 0.0


NO_STACK_WEIGHTS = StackWeights()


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


def relayed(
    bridge: Bridge, operation: Operation, inputs: Sequence[Tensor], key: Any, relay: list[Tensor] | None
) -> Tensor:
    """An operation's first result. The others are left in `relay`, and end the next one's inputs."""
    out, *others = bridge.apply(operation, (*inputs, *(relay or ())), key)
    if relay is not None:
        relay[:] = others
    return out


def apply_layer(
    bridge: Bridge,
    spec: LayerSpec,
    weights: Sequence[Tensor | None],
    training: bool,
    x: Tensor,
    batch: Batch,
    form: LayerForm = BERT_FORM,
) -> Tensor:
    inputs = [x, batch.table, batch.score_mask, *weights]
    if form.needs_positions:
        inputs += batch.relative_bias, batch.origins
    operation = EncoderLayer.of(spec, form, batch.dtype, batch.recompute)
    return relayed(bridge, operation, inputs, batch.key if training else None, batch.relay)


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


class MaskReading(NamedTuple):
    """What a call's second argument has turned out to say."""

    offsets: Tensor | None = None
    score_mask: Tensor | None = None
    packing: Packing | None = None


def read_mask(bridge: Bridge, hidden: Tensor, mask: Tensor | None, request: Request) -> MaskReading:
    if mask is None:
        return MaskReading()
    if request.convention == "offsets":
        return MaskReading(offsets=mask)
    index = None if request.convention == "additive" else _index(bridge, hidden, mask, request.convention)
    if index is None:
        return MaskReading(score_mask=mask)
    is_full = index.tokens is not None and index.tokens == index.to_packed.shape[0]
    if is_full and request.convention != "packed" and "packed" not in request.outputs:
        return MaskReading()
    return MaskReading(index.offsets, packing=index)


def arrange_by(
    bridge: Bridge, hidden: Tensor, reading: MaskReading, request: Request, key: Any
) -> tuple[Tensor, Batch]:
    """The rows that the first layer takes, and what all layers share."""
    if reading.packing is not None and request.convention != "packed":
        hidden = packing.unpad(bridge, hidden, reading.packing)
    (table,) = bridge.apply(packing.Plan(), (hidden, reading.offsets))
    return hidden, Batch(table, reading.score_mask, reading.packing, request.dtype, key, request.recompute)


def arrange(
    bridge: Bridge, hidden: Tensor, mask: Tensor | None, request: Request, key: Any
) -> tuple[Tensor, Batch]:
    return arrange_by(bridge, hidden, read_mask(bridge, hidden, mask, request), request, key)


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
    shared: StackWeights = NO_STACK_WEIGHTS,
) -> list[Tensor]:
    """A final norm counts as part of the last layer's output."""
    dtype, results, batch = bridge.dtype(x), [], batch._replace(relative_bias=shared.relative_bias)
    for number, run in enumerate(layers, start=1):
        x = run(x, batch)
        if number == len(layers) and shared.final_norm_weight is not None:
            inputs = x, batch.table, shared.final_norm_weight, shared.final_norm_bias
            (x,) = bridge.apply(FinalNorm(shared.eps), inputs)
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
    shared: StackWeights = NO_STACK_WEIGHTS,
) -> list[Tensor]:
    x, batch = arrange(bridge, hidden, mask, request, key)
    return run_layers(bridge, layers, x, batch, request.outputs, shared)
