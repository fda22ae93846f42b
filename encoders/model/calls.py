"""One call of a model that nobody watches: replayed where that pays, and otherwise an operation at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from bert_parity.encoders.core.operation import Bridge, Tensor
from bert_parity.encoders.layer import packing, stack
from bert_parity.encoders.layer.packing import Packing
from bert_parity.encoders.layer.stack import Batch, Request, StackWeights
from bert_parity.encoders.model.body import Body
from bert_parity.encoders.model.embeddings import IndexTokens
from bert_parity.encoders.model.plain import PlainLayers, encoder_body
from bert_parity.encoders.model.replay import Replay, can_replay
from bert_parity.kernels.core.float8 import FLOAT8
from bert_parity.kernels.core.sequences import bucket


def _with_spare_rows(index: Packing, replay: Replay | None) -> Packing:
    """Few row counts need few scripts."""
    if not (index.tokens and replay and replay.takes_spare_rows(index.tokens)):
        return index
    return index._replace(tokens=min(bucket(index.tokens), index.to_packed.shape[0]))


def encode(
    bridge: Bridge,
    layers: Sequence[Callable[[Tensor, Batch], Tensor]],
    plain: Callable[[], PlainLayers | None],
    hidden: Tensor,
    mask: Tensor | None,
    request: Request,
    key: Any,
    shared: StackWeights,
) -> list[Tensor]:
    """`stack.encode`. `plain` describes the layers, or gives None if they must be called."""
    replay = None
    usual = request.outputs in ("last", "all") and request.convention != "packed" and not request.recompute
    if usual and layers and can_replay(bridge, hidden) and len(hidden.shape) > 1 and (found := plain()):
        body = encoder_body(found.outline, hidden.shape[-1], request, bridge.dtype(hidden))
        replay = Replay.of(bridge, body, hidden, found.parameters)
    reading = stack.read_mask(bridge, hidden, mask, request)
    if replay and reading.score_mask is None and packing.is_float(replay.body.output_dtype):
        index = reading.packing
        tokens = index.tokens or 0 if index else math.prod(hidden.shape[:-1])
        if replay.pays(tokens, padded=index is not None):
            return list(replay.run(hidden, reading.offsets, index, key))
        reading = reading._replace(packing=index and _with_spare_rows(index, replay))
    x, batch = stack.arrange_by(bridge, hidden, reading, request, key)
    if request.dtype == FLOAT8 and bridge.can_wait(hidden) and plain():
        batch = batch._replace(relay=[])
    return stack.run_layers(bridge, layers, x, batch, request.outputs, shared)


class TokenBatch(NamedTuple):
    """[B, S] tensors. The token types and positions may also be [1, S]. A mask keeps its non-zeros."""

    input_ids: Tensor
    token_type_ids: Tensor | None
    position_ids: Tensor | None
    attention_mask: Tensor | None


def encode_tokens(
    bridge: Bridge,
    body: Body,
    indexing: IndexTokens,
    parameters: Sequence[Tensor],
    batch: TokenBatch,
    key: Any,
    first_rows: bool,
) -> Sequence[Tensor] | None:
    """The outputs of a body with embeddings: [B, S, H] with zeros for padding, then any pooled one.

    None, with nothing computed, if an id lies outside its table; if a sequence starts with padding although
    `first_rows` are read; or inside a graph, unless its maker has counted the tokens.
    """
    counted = None
    if (
        not bridge.can_wait(batch.input_ids)
        and (counted := bridge.counted_tokens(batch.attention_mask)) is None
    ):
        return None
    lookups, *indices, counts = bridge.apply(indexing, batch)
    replays = body.replays and can_replay(bridge, lookups)
    replay = Replay.of(bridge, body, lookups, parameters) if replays else None
    if counted is None:
        tokens, _, _, _, bad_ids, left_padded = bridge.read(counts).tolist()  # type: ignore[union-attr]
    else:
        (tokens, left_padded), bad_ids = counted, 0  # Bad ids then give NaN.
    if bad_ids or (first_rows and left_padded) or not tokens:
        return None
    index = Packing(*indices, tokens)  # type: ignore[call-arg]
    if replay and replay.pays(tokens, padded=True):
        return replay.run(lookups, None, index, key)
    index = _with_spare_rows(index, replay)
    rows = packing.unpad(bridge, lookups, index)
    outputs = body.run(bridge, rows, index.offsets, parameters, key, index.to_packed)
    count = body.row_outputs
    return [*(packing.pad(bridge, x, index) for x in outputs[:count]), *outputs[count:]]
