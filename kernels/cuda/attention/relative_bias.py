"""Launches relative_bias.cu, and holds what the attention kernels need for a `RelativeBias`."""

from __future__ import annotations

from typing import NamedTuple

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.indices import RowSource
from bert_parity.kernels.core.positions import MOST_BUCKETS, RelativeBias
from bert_parity.kernels.core.sequences import Sequences, bucket
from bert_parity.kernels.cuda.launch.arguments import DTYPE_CODES
from bert_parity.kernels.cuda.launch.compiler import program
from bert_parity.kernels.cuda.launch.runtime import Kernel, Queue
from bert_parity.kernels.cuda.launch.structs import FLOAT, INT, POINTER, fields_of, struct
from bert_parity.kernels.cuda.launch.tensor_map import BOX
from bert_parity.kernels.cuda.rows.packing import copy_rows
from bert_parity.kernels.cuda.rows.reduce import partials_for

SUMS_BYTES = MOST_BUCKETS * 128 * 4
"""Of `BucketSums` in device/attention_positions.cuh."""

_PARAMETERS = struct(
    "Parameters",
    **fields_of(POINTER, "table", "biases", "buckets"),
    **fields_of(INT, "dtype", "count", "span"),
    scale=FLOAT,
    starts=INT * (MOST_BUCKETS // 2),
)
_KERNEL = Kernel(program("relative_bias", _PARAMETERS), "spread_biases", 512, starts_early=True)


class ByDistance(NamedTuple):
    """Each head's bias, and the bucket, for the distances from -`span` to `span`."""

    biases: Buffer
    buckets: Buffer
    span: int


def spread(queue: Queue, bias: RelativeBias, scale: float) -> ByDistance:
    table, heads = bias.table, bias.table.shape[1]
    span = max(bias.starts[-1], 1) + 2 * BOX  # Two tiles past the last change of bucket.
    biases, buckets = queue.empty((heads, 2 * span + 1), "float32"), queue.empty((2 * span + 1,), "int32")
    parameters = _PARAMETERS(
        table=table.pointer,
        biases=biases.pointer,
        buckets=buckets.pointer,
        dtype=DTYPE_CODES[table.dtype],
        count=len(bias.starts),
        span=span,
        scale=scale,
        starts=bias.starts,
    )
    queue.launch(_KERNEL, heads, parameters)
    return ByDistance(biases, buckets, span)


def zeroed_partials(queue: Queue, d_table: Buffer, queries: Sequences) -> Buffer:
    """A row for each tile of queries, in the batch's own order, so that spare rows change no bit."""
    partials = partials_for(queue, d_table, bucket(queries.rows) // BOX + queries.count)
    copy_rows(queue, (RowSource(None),), outs=(partials,))
    return partials
