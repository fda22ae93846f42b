"""One call of a model that nobody watches: replayed where that pays, and otherwise an operation at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from bert_parity.encoders.core.operation import Bridge, Tensor
from bert_parity.encoders.layer import packing, stack
from bert_parity.encoders.layer.packing import Packing
from bert_parity.encoders.layer.stack import Batch, Request, StackWeights
from bert_parity.encoders.model.ahead import HiddenStates, run_ahead
from bert_parity.encoders.model.body import Body
from bert_parity.encoders.model.embeddings import IndexTokens
from bert_parity.encoders.model.plain import PlainLayers, encoder_body
from bert_parity.encoders.model.replay import Replay, can_replay
from bert_parity.kernels.core.float8 import FLOAT8
from bert_parity.kernels.core.indices import Counts
from bert_parity.kernels.core.sequences import bucket


def _with_spare_rows(index: Packing, replay: Replay | None) -> Packing:
    """Few row counts need few scripts."""
    if not (index.tokens and replay and replay.takes_spare_rows(index.tokens)):
        return index
    return index._replace(tokens=min(bucket(index.tokens), index.to_packed.shape[0]))


def _is_clear(bridge: Bridge, mask: Tensor, either: bool, counts: Counts) -> bool:
    """Whether a mask with these counts says which tokens to pack."""
    try:
        return packing.count_tokens(counts, math.prod(mask.shape), bridge.dtype(mask), either) > 0
    except ValueError:
        return False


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
    packs = mask is not None and request.convention in ("either", "keep")
    if replay and packs:
        is_clear = functools.partial(_is_clear, bridge, mask, request.convention == "either")
        if outputs := run_ahead(replay, HiddenStates(), (hidden, mask), key, is_clear):
            return list(outputs)
    reading = stack.read_mask(bridge, hidden, mask, request)
    if replay and reading.score_mask is None and packing.is_float(replay.body.output_dtype):
        index = reading.packing
        tokens = index.tokens or 0 if index else math.prod(hidden.shape[:-1])
        if replay.pays(tokens, padded=index is not None):
            outputs = replay.run(hidden, reading.offsets, index, key)
            if packs:
                replay.note(hidden.shape[0], tokens)
            return list(outputs)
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

    None if an id lies outside its table; if a sequence starts with padding although `first_rows` are read;
    or inside a graph, unless its maker has counted the tokens.
    """

    def is_usual(counts: Counts) -> bool:
        return counts.kept > 0 and not counts.bad_ids and not (first_rows and counts.left_padded)

    ids, counted = batch.input_ids, None
    replay = Replay.of(bridge, body, ids, parameters) if body.replays and can_replay(bridge, ids) else None
    if replay and (outputs := run_ahead(replay, indexing, batch, key, is_usual)):
        return outputs
    if not bridge.can_wait(ids) and (counted := bridge.counted_tokens(batch.attention_mask)) is None:
        return None
    lookups, *indices, on_device = bridge.apply(indexing, batch)
    if counted is None:
        counts = Counts(*bridge.read(on_device).tolist())  # type: ignore[union-attr]
    else:
        counts = Counts(kept=counted[0], left_padded=counted[1])  # Bad ids then give NaN.
    if not is_usual(counts):
        return None
    index = Packing(*indices, counts.kept)  # type: ignore[call-arg]
    if replay and replay.pays(counts.kept, padded=True):
        outputs = replay.run(lookups, None, index, key)
        replay.note(ids.shape[0], counts.kept)
        return outputs
    index = _with_spare_rows(index, replay)
    outputs = body.run(bridge, lookups[: index.tokens], index.offsets, parameters, key, index.to_packed)
    count = body.row_outputs
    return [*(packing.pad(bridge, x, index) for x in outputs[:count]), *outputs[count:]]
