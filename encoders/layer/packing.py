"""Masks, and the operations that take a padded batch to packed rows and back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bert_parity.encoders.core.operation import (
    Bridge,
    Buffers,
    Call,
    Layout,
    Operation,
    Tensor,
    Wanted,
    as_float,
    as_rows,
)
from bert_parity.kernels import ops
from bert_parity.kernels.core.buffer import FLOAT_DTYPES, Buffer
from bert_parity.kernels.core.indices import Counts
from bert_parity.kernels.core.sequences import Sequences
from bert_parity.kernels.ops.checks import require_device


class SoftMaskError(ValueError):
    """A float mask holds something other than keep and drop, so it does not say which tokens to pack."""


class Packing(NamedTuple):
    """Where the tokens of a padded batch lie once packed."""

    offsets: Tensor
    """int32 [batch + 1] cumulative lengths."""
    to_packed: Tensor
    to_padded: Tensor
    tokens: int | None
    """The number of packed rows: the tokens kept, and any spare ones. None stands for batch * length, where a
    graph being built cannot count them."""


def is_float(dtype: str) -> bool:
    return dtype in FLOAT_DTYPES or dtype == "float64"


def key_mask(mask: Buffer, batch: tuple[int, ...] | None = None) -> Buffer:
    """A [B, S], [B, 1, S] or [B, 1, 1, S] mask as [B, S]."""
    shape = mask.shape
    if not 2 <= len(shape) <= 4 or set(shape[1:-1]) - {1} or batch not in (None, (shape[0], shape[-1])):
        count, length = batch or ("batch", "length")
        raise ValueError(
            f"attention_mask has shape {list(shape)}, "
            f"expected [{count}, {length}] or [{count}, 1, 1, {length}]"
        )
    strides = mask.strides and (mask.strides[0], mask.strides[-1])
    return Buffer(mask.pointer, (shape[0], shape[-1]), mask.dtype, mask.owner, mask.device, strides)


def mask_of_batch(mask: Buffer, padded: Buffer | None) -> Buffer:
    """`key_mask`, checked against the [B, S, H] batch if that is given."""
    if padded is not None and len(padded.shape) != 3:
        raise ValueError(f"hidden_states has shape {list(padded.shape)}, expected [batch, length, hidden]")
    if padded is not None and padded.device != mask.device:
        raise ValueError("attention_mask and hidden_states are on different devices; move them together")
    return key_mask(mask, None if padded is None else padded.shape[:2])


def count_tokens(counts: Counts, size: int, dtype: str, either: bool) -> int:
    """The number of tokens kept, if the mask's meaning is clear."""
    kept, ones, hidden, others, *_ = counts
    if not (either and is_float(dtype)):
        if hidden or others:
            raise ValueError(
                f"attention_mask ({dtype}) holds values other than 0 and 1. Here it must be 1 for a token "
                "and 0 for padding; for an additive mask, pass `mask == 0`"
            )
    elif others or (ones and hidden):
        raise SoftMaskError(
            "attention_mask is neither 1 (keep) and 0 (drop), nor additive with 0 (keep) and -1000 or less "
            "(drop). Pass a bool or integer mask"
        )
    elif size and not (ones or hidden):
        raise ValueError(
            "attention_mask is a float mask of zeros, which is ambiguous: as an additive mask it keeps every "
            "token, and as a 1/0 mask none. Pass a bool or integer mask with 1 for keep, or None"
        )
    return kept


@dataclass(frozen=True)
class IndexMask(Operation):
    """(mask, the padded batch or None) -> offsets, to_packed, to_padded, counts."""

    either: bool
    """A float mask may be additive."""

    results = 4
    differentiable = 0

    def forward(self, call: Call, inputs: Buffers) -> Sequence[Buffer]:
        mask = mask_of_batch(*inputs)
        index = ops.index_mask(call.ctx, mask, additive=None)
        if mask.device is None:  # free on the host, where compiled graphs are therefore checked too
            count_tokens(Counts(*index.counts.array().tolist()), mask.size, mask.dtype, self.either)
        return index.offsets, index.to_packed, index.to_padded.reshape(*mask.shape), index.counts

    def layouts(self, inputs: Sequence[Any], save: bool) -> Sequence[Layout]:
        count, length = inputs[0].shape[0], inputs[0].shape[-1]
        return [Layout(shape, "int32") for shape in ((count + 1,), (count * length,), (count, length), (4,))]


def index_mask(bridge: Bridge, mask: Tensor, padded: Tensor | None, either: bool = True) -> Packing:
    """Index and check a mask. This is the one place where a padded call waits for the device."""
    offsets, to_packed, to_padded, counts = bridge.apply(IndexMask(either), (mask, padded))
    dtype, on_host = bridge.dtype(mask), bridge.read(counts)
    if on_host is None:
        if either and is_float(dtype):
            bridge.check_mask_later(counts)
        counted = None if is_float(dtype) else bridge.counted_tokens(mask)
        rows = counted[0] if counted and counted[0] < to_packed.shape[0] else None
        return Packing(offsets, to_packed, to_padded, rows)
    tokens = count_tokens(Counts(*on_host.tolist()), to_packed.shape[0], dtype, either)
    return Packing(offsets, to_packed, to_padded, tokens)


def gather(call: Call, x: Buffer, index: Buffer, shape: tuple[int, ...]) -> Buffer:
    rows = as_rows(call.ctx, "the input", x, x.dtype)
    gathered = ops.gather_rows(call.ctx, rows, index.reshape(index.size), math.prod(shape))
    return gathered.reshape(*shape, x.shape[-1])


@dataclass(frozen=True)
class Unpad(Operation):
    """([B, S, H], to_packed, to_padded) -> [rows, H]; B * S rows by default."""

    rows: int | None

    saves_inputs = (2,)

    def forward(self, call: Call, inputs: Buffers) -> Sequence[Buffer]:
        padded, to_packed, _ = inputs
        return (gather(call, padded, to_packed, (to_packed.size if self.rows is None else self.rows,)),)

    def backward(
        self, call: Call, inputs: Buffers, saved: Buffers, d_results: Buffers, wanted: Wanted
    ) -> Buffers:
        return gather(call, d_results[0], inputs[2], inputs[2].shape), None, None

    def layouts(self, inputs: Sequence[Any], save: bool) -> Sequence[Layout]:
        padded, to_packed, _ = inputs
        return [
            Layout((to_packed.shape[0] if self.rows is None else self.rows, padded.shape[-1]), padded.dtype)
        ]


@dataclass(frozen=True)
class Pad(Operation):
    """([rows, H], to_packed, to_padded) -> [B, S, H]. `rows` is None where a graph has B * S of them."""

    rows: int | None

    saves_inputs = (1,)

    def forward(self, call: Call, inputs: Buffers) -> Sequence[Buffer]:
        packed, to_packed, to_padded = inputs
        rows = to_packed.size if self.rows is None else self.rows
        if len(packed.shape) != 2 or packed.shape[0] != rows:
            raise ValueError(f"the packed tensor has shape {list(packed.shape)}, expected [{rows}, features]")
        return (gather(call, packed, to_padded, to_padded.shape),)

    def backward(
        self, call: Call, inputs: Buffers, saved: Buffers, d_results: Buffers, wanted: Wanted
    ) -> Buffers:
        rows = inputs[1].size if self.rows is None else self.rows
        return gather(call, d_results[0], inputs[1], (rows,)), None, None

    def layouts(self, inputs: Sequence[Any], save: bool) -> Sequence[Layout]:
        return [Layout((*inputs[2].shape, inputs[0].shape[-1]), inputs[0].dtype)]


def unpad(bridge: Bridge, padded: Tensor, packing: Packing) -> Tensor:
    return bridge.apply(Unpad(packing.tokens), (padded, packing.to_packed, packing.to_padded))[0]


def pad(bridge: Bridge, packed: Tensor, packing: Packing) -> Tensor:
    return bridge.apply(Pad(packing.tokens), (packed, packing.to_packed, packing.to_padded))[0]


@dataclass(frozen=True)
class Cast(Operation):
    """A tensor in another dtype than its own."""

    dtype: str

    saves_inputs = ()

    def forward(self, call: Call, inputs: Buffers) -> Sequence[Buffer]:
        return (as_float(call.ctx, "the input", inputs[0], self.dtype),)

    def backward(
        self, call: Call, inputs: Buffers, saved: Buffers, d_results: Buffers, wanted: Wanted
    ) -> Buffers:
        return (wanted[0] and ops.convert(call.ctx, d_results[0], wanted[0]),)

    def layouts(self, inputs: Sequence[Any], save: bool) -> Sequence[Layout]:
        return [Layout(inputs[0].shape, self.dtype)]


def plan(call: Call, tokens: tuple[int, ...], offsets: Buffer | None) -> Sequences:
    """The sequences in a tensor with these token dimensions. Without offsets they are [B, S], all real."""
    if offsets is not None:
        require_device(call.ctx, "the offsets tensor", offsets)
        return ops.plan_sequences(call.ctx, offsets, math.prod(tokens))
    if len(tokens) != 2:
        raise ValueError(f"the input's leading dimensions are {list(tokens)}, expected [batch, length]")
    return ops.uniform_sequences(call.ctx, *tokens)


def table_layout(tokens: tuple[Any, ...], offsets: Layout | None) -> Layout:
    count = tokens[0] if offsets is None else offsets.shape[0] - 1
    return Layout((Sequences.table_size(count, math.prod(tokens)),), "int32")


@dataclass(frozen=True)
class Plan(Operation):
    """(x, offsets or None) -> the table of its `Sequences`, which all layers share."""

    differentiable = 0

    def forward(self, call: Call, inputs: Buffers) -> Sequence[Buffer]:
        return (plan(call, inputs[0].shape[:-1], inputs[1]).table,)

    def layouts(self, inputs: Sequence[Any], save: bool) -> Sequence[Layout]:
        return [table_layout(inputs[0].shape[:-1], inputs[1])]


def planned(table: Buffer, rows: int) -> Sequences:
    """The `Sequences` whose table `Plan` made."""
    fixed = Sequences.table_size(0, rows)
    return Sequences(table, (table.shape[0] - fixed) // (Sequences.table_size(1, rows) - fixed), rows)


def score_mask(call: Call, mask: Buffer | None, lengths: tuple[int, int] | None) -> Buffer | None:
    """An additive [B, keys], [B, queries, keys] or [B, heads, queries, keys] mask as attention takes it.

    `lengths` are the numbers of queries and keys, where the host knows them.
    """
    if mask is None:
        return None
    if not is_float(mask.dtype):
        raise TypeError(
            f"the mask is {mask.dtype}, but here it is added to the scores. "
            "Pass floats: 0 for keep, and -10000 or less for drop"
        )
    if not 2 <= len(mask.shape) <= 4:
        raise ValueError(f"the mask has shape {list(mask.shape)}, expected [batch, heads, queries, keys]")
    shape = mask.shape[0], *(1,) * (4 - len(mask.shape)), *mask.shape[1:]
    if lengths and (shape[2] not in (1, lengths[0]) or shape[3] not in (1, lengths[1])):
        raise ValueError(
            f"the mask has shape {list(mask.shape)}, for {lengths[0]} queries and {lengths[1]} keys"
        )
    return ops.convert(call.ctx, mask, "float32").reshape(*shape)


@dataclass(frozen=True)
class MaskFromIndices(Operation):
    """(the kept tokens' rows in the flattened batch) -> a 1/0 mask. It is made on the host."""

    count: int
    length: int

    differentiable = 0

    def forward(self, call: Call, inputs: Buffers) -> Sequence[Buffer]:
        rows = call.ctx.download(ops.convert(call.ctx, inputs[0], "int32")).ravel()
        mask = np.zeros(self.count * self.length, np.int32)
        if rows.size and (rows[0] < 0 or rows[-1] >= mask.size or (rows[1:] <= rows[:-1]).any()):
            raise ValueError(
                f"attention_indices must rise, and lie in a batch of {self.count} x {self.length}"
            )
        mask[rows] = 1
        return (call.ctx.upload(mask.reshape(self.count, self.length)),)

    def layouts(self, inputs: Sequence[Any], save: bool) -> Sequence[Layout]:
        return [Layout((self.count, self.length), "int32")]
