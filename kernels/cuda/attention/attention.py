"""Launches the attention kernels, which all take the struct of device/attention_problem.cuh."""

from __future__ import annotations

import functools
from ctypes import Structure
from typing import NamedTuple

from bert_parity.kernels.core.buffer import NUMPY_DTYPES, Buffer, Heads, split_heads
from bert_parity.kernels.core.positions import Rotation
from bert_parity.kernels.core.scores import Scores
from bert_parity.kernels.core.sequences import TILE_ROWS, Sequences, bucket
from bert_parity.kernels.cuda.attention import relative_bias
from bert_parity.kernels.cuda.gemm.linear import runs_on_hopper
from bert_parity.kernels.cuda.launch.arguments import (
    CHUNK,
    DROPOUT,
    address,
    ceil_div,
    element_macros,
    pack_dropout,
)
from bert_parity.kernels.cuda.launch.compiler import program
from bert_parity.kernels.cuda.launch.runtime import Kernel, Queue
from bert_parity.kernels.cuda.launch.structs import (
    FLOAT,
    I64,
    INT,
    POINTER,
    StructType,
    fields_of,
    struct,
)
from bert_parity.kernels.cuda.launch.tensor_map import BOX, BOX_BYTES, TENSOR_MAP, heads_map
from bert_parity.kernels.cuda.rows.reduce import add_partials
from bert_parity.kernels.cuda.rows.rotary import rotate

_HEADS = struct("Heads", data=POINTER, row_stride=INT, head_stride=INT)
_FIELDS = dict(
    inputs=_HEADS * 5,
    **fields_of(_HEADS, "d_query", "d_key", "d_value"),
    **fields_of(POINTER, "statistics", "delta", "tiles", "other_offsets", "mask"),
    mask_strides=I64 * 4,
    dropout=DROPOUT,
    **fields_of(INT, "mask_rows", "mask_columns", "sequences", "heads", "query_rows"),
    scale=FLOAT,
    scratch=POINTER,
    **fields_of(INT, "tile_count", "window"),
    **fields_of(POINTER, "origins", "biases", "buckets", "bias_partials", "turns"),
    **fields_of(INT, "span", "bucket_count", "bias_stride"),
)
_PORTABLE_PARAMETERS = struct("Parameters", **_FIELDS)
_HOPPER_PARAMETERS = struct("Parameters", maps=TENSOR_MAP * 5, **_FIELDS)
_EXCHANGE_BYTES = 2 * 1280
_TWO_KERNELS = "attention_query_gradient", "attention_key_gradient"
_FUSED_NEAR_STEPS = 8
_FUSED_LONGEST_MEAN = 1024
_WIDEST_WINDOW = 2**29  # No sequence is longer, and the kernels may double it.


class _Variant(NamedTuple):
    hopper: bool
    dtype: str
    head_size: int
    aligned: bool
    masked: bool
    dropout: bool
    window: bool
    bias: bool
    rotary: bool
    """Backward turns the gradients of queries and keys back as it stores them."""

    @property
    def has_persistent_kernels(self) -> bool:
        return self.hopper and self.head_size <= BOX and not self.masked

    @property
    def has_fused_gradient(self) -> bool:
        return self.has_persistent_kernels and not self.window and not self.bias

    @property
    def parameters(self) -> StructType:
        return _HOPPER_PARAMETERS if self.hopper else _PORTABLE_PARAMETERS

    def macros(self) -> dict[str, int]:
        own = {
            "HOPPER": self.hopper,
            "HEAD_SIZE": self.head_size,
            "MASKED": self.masked,
            "DROPOUT": self.dropout,
            "WINDOW": self.window,
            "BIAS": self.bias,
            "ROTARY": self.rotary,
        }
        return own | element_macros(self.dtype, self.aligned)


class _Occupancy(NamedTuple):
    groups: int
    stages: int
    blocks: int
    bands: int = 1

    @property
    def tiles(self) -> int:
        """Of 64 rows, that a block owns."""
        return self.groups * self.bands


# Each fills a multiprocessor's registers and shared memory, with heads of one box and of two.
_HOPPER = {
    "attention_forward": (_Occupancy(groups=2, stages=5, blocks=2), _Occupancy(1, 3, 2)),
    "attention_query_gradient": (_Occupancy(groups=2, stages=4, blocks=2), _Occupancy(1, 2, 2)),
    "attention_key_gradient": (_Occupancy(groups=1, stages=3, blocks=3), _Occupancy(1, 2, 2)),
}
# The same for the portable engine on plain heads of one box, where shared memory has room for these blocks.
_PORTABLE = {
    "attention_forward": _Occupancy(groups=1, stages=2, blocks=3, bands=2),
    "attention_query_gradient": _Occupancy(groups=1, stages=2, blocks=4),
    "attention_key_gradient": _Occupancy(groups=1, stages=2, blocks=3),
}
_BLOCKS_WITH_ROOM = {80: 2, 90: 4, 100: 4}  # By capability. Most other cards would hold only one.


def _portable_row_bytes(variant: _Variant) -> int:
    columns = next(size for size in (32, 64, 128) if size >= variant.head_size)
    return columns * NUMPY_DTYPES[variant.dtype].itemsize


def _occupancy(name: str, variant: _Variant, capability: int) -> _Occupancy:
    if not variant.hopper:
        narrow = _portable_row_bytes(variant) <= 128
        plain = variant.aligned and not (variant.masked or variant.window or variant.bias)
        if narrow and plain and variant.dtype != "float32" and capability in _BLOCKS_WITH_ROOM:
            return _PORTABLE[name]._replace(blocks=min(_PORTABLE[name].blocks, _BLOCKS_WITH_ROOM[capability]))
        return _Occupancy(groups=1, stages=2 if narrow else 1, blocks=1)
    if variant.head_size > BOX:
        return _HOPPER[name][1]
    usual = _HOPPER[name][0]
    if variant.window or variant.bias:
        # Each warpgroup streams its own window, and has room for its own sums by bucket.
        usual = _Occupancy(groups=1, stages=3, blocks=3 - (variant.bias and name != "attention_forward"))
    return usual._replace(blocks=usual.blocks - variant.masked)  # the mask's addresses need more registers


@functools.cache
def _kernel(name: str, variant: _Variant, capability: int) -> Kernel:
    groups, stages, blocks, bands = _occupancy(name, variant, capability)
    if variant.hopper:
        tile_bytes, barrier_bytes = ceil_div(variant.head_size, BOX) * BOX_BYTES, 128
    else:
        tile_bytes, barrier_bytes = BOX * (_portable_row_bytes(variant) + 16), 0
    owned = 1 if name == "attention_forward" else 2
    shared = (groups * bands * owned + 2 * stages) * tile_bytes + barrier_bytes
    if name == "attention_key_gradient":
        shared += groups * _EXCHANGE_BYTES
    if name == "attention_query_gradient" and variant.bias:
        shared += relative_bias.SUMS_BYTES
    sizes = {"GROUPS": groups, "BANDS": bands, "STAGES": stages, "BLOCKS": blocks}
    return Kernel(program(name, variant.parameters, **sizes, **variant.macros()), name, 128 * groups, shared)


@functools.cache
def _persistent_kernels(variant: _Variant) -> tuple[Kernel, Kernel]:
    """Forward, and the fused backward."""

    def kernel(name: str, threads: int, kibibytes: int) -> Kernel:
        source = program(name, variant.parameters, **variant.macros())
        return Kernel(source, name, threads, 1024 * kibibytes, starts_early=True)

    return kernel("attention_persistent_forward", 640, 225), kernel("attention_fused_gradient", 384, 224)


def _fills_the_card(sequences: Sequences, heads: int, processors: int) -> bool:
    """Whether whole heads are small and many enough to share out evenly, as the fused kernel needs."""
    count = sequences.count
    return count * heads >= processors and bucket(sequences.rows) <= _FUSED_LONGEST_MEAN * count


def _pack_heads(heads: Heads) -> Structure:
    buffer = heads.buffer
    return _HEADS(buffer.pointer + heads.offset * buffer.itemsize, buffer.shape[1], heads.stride)


def _mask_layout(mask: Buffer | None) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The mask's strides, which are 0 where it broadcasts, and its rows and columns."""
    shape = mask.shape if mask else (1, 1, 1, 1)
    strides = shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3], 1
    return tuple(stride * (extent > 1) for stride, extent in zip(strides, shape, strict=True)), shape[2:]


class _Problem:
    """One call's arguments, packed once for all its launches."""

    def __init__(
        self,
        queue: Queue,
        inputs: tuple[Heads, ...],
        results: tuple[Heads, ...],
        scores: Scores,
        statistics: Buffer,
        rotation: Rotation | None = None,
    ):
        self.queue = queue
        self.heads, size, dtype = inputs[0].count, inputs[0].size, inputs[0].buffer.dtype
        aligned = not any(
            (size | heads.offset | heads.stride | heads.buffer.shape[1]) % CHUNK for heads in inputs + results
        )
        hopper = runs_on_hopper(queue, dtype, aligned)
        self.variant = _Variant(
            hopper,
            dtype,
            size,
            aligned,
            masked=bool(scores.mask),
            dropout=bool(scores.dropout),
            window=scores.window is not None,
            bias=bool(scores.bias),
            rotary=bool(rotation) and size % (2 * CHUNK) == 0,
        )
        tensors = tuple(map(_pack_heads, inputs + results))
        mask_strides, (mask_rows, mask_columns) = _mask_layout(scores.mask)
        self.shared = dict(
            zip(("d_query", "d_key", "d_value"), tensors[5:], strict=False),
            inputs=tensors[:5],  # In forward the fourth of these is the result.
            statistics=statistics.pointer,
            mask=address(scores.mask),
            mask_strides=mask_strides,
            mask_rows=mask_rows,
            mask_columns=mask_columns,
            dropout=pack_dropout(scores.dropout),
            heads=self.heads,
            query_rows=scores.queries.rows,
            scale=scores.scale,
            window=min(scores.window or 0, _WIDEST_WINDOW),
            origins=address(scores.queries.origins),
            turns=address(rotation.turns if rotation else None),
            **({"maps": tuple(heads_map(queue, heads) for heads in inputs)} if hopper else {}),
        )
        if scores.bias:
            biases, buckets, span = self._by_distance = relative_bias.spread(queue, scores.bias, scores.scale)
            self.shared.update(biases=biases.pointer, buckets=buckets.pointer, span=span)

    def launch_two_kernels(self, scores: Scores, delta: Buffer, d_bias: Buffer | None) -> None:
        if d_bias:
            partials = relative_bias.zeroed_partials(self.queue, d_bias, scores.queries)
            self.shared.update(
                bias_partials=partials.pointer, bias_stride=partials.shape[1], bucket_count=d_bias.shape[0]
            )
        self.launch("attention_query_gradient", scores.queries, scores.keys, delta)
        self.launch("attention_key_gradient", scores.keys, scores.queries, delta)
        if d_bias:
            add_partials(self.queue, (partials, d_bias))

    def _parameters(
        self, tiles: int, tile_count: int, streamed: Sequences, delta: Buffer | None, scratch: Buffer | None
    ) -> Structure:
        return self.variant.parameters(
            tiles=tiles,
            tile_count=tile_count,
            other_offsets=streamed.offsets_pointer,
            sequences=streamed.count,
            delta=address(delta),
            scratch=address(scratch),
            **self.shared,
        )

    def launch(self, name: str, owned: Sequences, streamed: Sequences, delta: Buffer | None = None) -> None:
        choice = name, self.variant, self.queue.card.capability
        blocks = owned.tile_count * self.heads * TILE_ROWS // (_occupancy(*choice).tiles * BOX)
        parameters = self._parameters(owned.table.pointer, owned.tile_count, streamed, delta, None)
        self.queue.launch(_kernel(*choice), blocks, parameters)

    def launch_persistent(self, queries: Sequences, keys: Sequences) -> None:
        blocks = min(queries.tile_count * self.heads, self.queue.card.processors)
        parameters = self._parameters(queries.table.pointer, queries.tile_count, keys, None, None)
        self.queue.launch(_persistent_kernels(self.variant)[0], blocks, parameters)

    def launch_fused(self, sequences: Sequences, delta: Buffer) -> None:
        blocks = self.queue.card.processors
        tiles = blocks * _FUSED_NEAR_STEPS + (sequences.rows // BOX + sequences.count) * self.heads
        scratch = self.queue.empty((tiles, BOX, BOX), "float32")
        parameters = self._parameters(sequences.order_pointer, sequences.count, sequences, delta, scratch)
        self.queue.launch(_persistent_kernels(self.variant)[1], blocks, parameters)


def forward(
    queue: Queue,
    query: Heads,
    key: Heads,
    value: Heads,
    scores: Scores,
    *,
    context: Buffer,
    statistics: Buffer,
) -> None:
    problem = _Problem(queue, (query, key, value), split_heads(context, query.count), scores, statistics)
    if problem.variant.has_persistent_kernels:
        problem.launch_persistent(scores.queries, scores.keys)
    else:
        problem.launch("attention_forward", scores.queries, scores.keys)


def backward(
    queue: Queue,
    d_context: Buffer,
    context: Buffer,
    statistics: Buffer,
    query: Heads,
    key: Heads,
    value: Heads,
    scores: Scores,
    rotation: Rotation | None,
    *,
    d_query: Heads,
    d_key: Heads,
    d_value: Heads,
    d_bias: Buffer | None,
) -> None:
    inputs = query, key, value, *split_heads(context, query.count), *split_heads(d_context, query.count)
    problem = _Problem(queue, inputs, (d_query, d_key, d_value), scores, statistics, rotation)
    delta = queue.empty(statistics.shape[:2], "float32")
    variant = problem.variant
    fused = variant.has_fused_gradient and scores.keys == scores.queries
    if fused:
        # The batch's shape chooses between these, and a new shape must compile nothing.
        two = (_kernel(name, variant, queue.card.capability) for name in _TWO_KERNELS)
        queue.prepare(_persistent_kernels(variant)[1], *two)
    if fused and _fills_the_card(scores.queries, query.count, queue.card.processors):
        problem.launch_fused(scores.queries, delta)
    else:
        problem.launch_two_kernels(scores, delta, d_bias)
    if rotation and not variant.rotary:
        rotate(queue, d_query, rotation, inverse=True)
        rotate(queue, d_key, rotation, inverse=True)
