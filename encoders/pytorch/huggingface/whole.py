"""One call from token ids to the pooled output, in which none of `transformers`' code runs.

On small batches the host is the limit, so everything here is counted in microseconds. A call that is in any
way unusual is left to `model`, and so to stock's own checks and messages.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import OrderedDict
from typing import Any

import torch

from bert_parity.encoders.model.calls import TokenBatch, encode_tokens
from bert_parity.encoders.pytorch.bridge import BRIDGE
from bert_parity.encoders.pytorch.encoder import compute_dtype_for
from bert_parity.encoders.pytorch.huggingface import calls, stock
from bert_parity.encoders.pytorch.huggingface.layers import output_dtype
from bert_parity.encoders.pytorch.huggingface.rows import Reads
from bert_parity.encoders.pytorch.huggingface.snapshot import Memory, contents_of
from bert_parity.encoders.pytorch.huggingface.whole_inspection import Dtypes, WholeModel, indexing

_ID_DTYPES = (torch.int64, torch.int32)
_NO_LIMIT = 2**31 - 1


@functools.cache
def _blank_fields(cls: type) -> dict[str, None]:
    return dict.fromkeys(field.name for field in dataclasses.fields(cls))


def _output(cls: Any, /, **fields: torch.Tensor) -> Any:
    """`cls(**fields)`, in a tenth of the time."""
    output = cls.__new__(cls)
    vars(output).update(_blank_fields(cls), **fields)
    for name, tensor in fields.items():
        OrderedDict.__setitem__(output, name, tensor)
    return output


def _token_batch(arguments: dict[str, Any], device: torch.device) -> TokenBatch | None:
    batch = TokenBatch(*map(arguments.get, TokenBatch._fields))
    ids, mask = batch.input_ids, batch.attention_mask
    if type(ids) is not torch.Tensor or ids.ndim != 2 or arguments.get("inputs_embeds") is not None:
        return None
    shape = ids.shape
    for x in batch:
        if x is not None and (type(x) is not torch.Tensor or x.device != device):
            return None
    for x in batch[:3]:
        if x is not None and (x.dtype not in _ID_DTYPES or x.shape not in (shape, (1, shape[1]))):
            return None
    return batch if 0 not in shape and (mask is None or mask.shape == shape) else None


def _has_stock_defaults(whole: WholeModel, memory: Memory) -> bool:
    """Whether the embeddings' buffers still count the positions from 0, and give token type 0."""
    buffers: list[Any] = list(map(dict.get, whole.default_ids.tables, whole.default_ids.names))
    if not buffers or stock.tensor_obstacle(buffers):
        return not buffers
    state = list(map(contents_of, buffers))
    seen = memory.default_ids
    if seen is None or seen.state != state:
        positions, *types = buffers
        if not BRIDGE.can_wait(positions):
            return False
        counting = torch.arange(positions.numel(), device=positions.device)[None]
        is_stock = positions.equal(counting) and not any(x.any() for x in types)
        memory.default_ids = seen = memory.DefaultIds(buffers, state, is_stock)
    return seen.is_stock


def _reads_padding(reads: Reads, mask: torch.Tensor | None) -> bool:
    """Other than in a first row, which `encode_tokens` finds out by itself."""
    if mask is None or (reads.labels is None and not reads.every):
        return False
    keep = mask.bool()
    computed = Reads(False, reads.every, reads.labels).with_tokens(keep)
    return computed is None or not BRIDGE.can_wait(keep) or not computed.equal(keep)


def _dtypes(whole: WholeModel, words: torch.Tensor) -> Dtypes:
    usual = BRIDGE.compute_dtype(words)
    layers = usual if whole.compute_dtype is None else compute_dtype_for(whole.compute_dtype, words)
    # On a CPU, norms keep the dtype that autocast gave the projection.
    return Dtypes(layers, usual if whole.projection and words.is_cpu else output_dtype(words), usual)


def run_whole(whole: WholeModel, memory: Memory, arguments: dict[str, Any], reads: Reads) -> Any:
    """None if the call must go through the modules."""
    called = bool(whole.modules_to_call) and torch.is_grad_enabled()
    weights = whole.parameters.weights.fetch()
    if stock.tensor_obstacle(weights) or calls.input_obstacle(weights[0]):
        return None
    words = weights[0]
    types, positions = [None if place is None else weights[place] for place in whole.table_places]
    batch = _token_batch(
        arguments if types is not None else arguments | {"token_type_ids": None}, words.device
    )
    if batch is None or _reads_padding(reads, batch.attention_mask):
        return None
    if (batch.position_ids is None or batch.token_type_ids is None) and not _has_stock_defaults(
        whole, memory
    ):
        return None
    rows = [_NO_LIMIT if table is None else table.shape[0] for table in (words, types, positions)]
    outputs = encode_tokens(
        BRIDGE,
        whole.body(words.shape[1], _dtypes(whole, words), called),
        indexing(*rows, whole.count_after),
        whole.outer_parameters.weights.fetch() if called else weights,
        batch,
        BRIDGE.dropout_key(words) if whole.drops else None,
        first_rows=reads.first or whole.has_pooler or whole.changed_pooler is not None,
    )
    if outputs is None:
        return None
    if whole.changed_pooler is not None:
        outputs = outputs[0], whole.changed_pooler(outputs[0])
    return _output(whole.output, **dict(zip(("last_hidden_state", "pooler_output"), outputs, strict=False)))
