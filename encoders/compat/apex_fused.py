"""One call of an apex attention module as one operation.

Time-major tensors need no transposing. [time, batch, heads * size] is read as a single sequence with
batch * heads heads, and apex's interleaved rows keep those heads evenly spaced.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bert_parity.encoders.core.operation import (
    Buffers,
    Call,
    Layout,
    Operation,
    Wanted,
    as_float,
    as_rows,
    gradient_for,
)
from bert_parity.kernels import ops
from bert_parity.kernels.context import Context
from bert_parity.kernels.core import views
from bert_parity.kernels.core.buffer import Buffer, Heads, split_heads
from bert_parity.kernels.core.dropout import site
from bert_parity.kernels.core.sequences import Sequences
from bert_parity.kernels.replay import repeat

EPS = 1e-5
ATTENTION_SITE, OUTPUT_SITE = site(0, "attention"), site(0, "attention_output")

# What a mask means: non-zero hides a sequence's key; it is added to that key's scores; or non-zero hides a
# key from one query of every sequence.
PADDING, ADDITIVE, TIME = "padding", "additive", "time"

# The positions of the inputs. A weight and a bias for each projection follow.
QUERY, KEY, MASK, GAIN, SHIFT, OUT_WEIGHT, OUT_BIAS, PROJECTIONS = range(8)

PARTS = {1: (3,), 2: (1, 2), 3: (1, 1, 1)}
"""How many of query, key and value each projection makes, by the number of projections."""


def projections(inputs: Sequence[Any]) -> list[tuple[int, int, int]]:
    """For each: the positions of its source and of its weight, and how many parts it makes."""
    weights = range(PROJECTIONS, len(inputs), 2)
    return [
        (QUERY if weight == PROJECTIONS or inputs[KEY] is None else KEY, weight, parts)
        for weight, parts in zip(weights, PARTS[len(weights)], strict=True)
    ]


@dataclass(frozen=True)
class MultiheadAttention(Operation):
    """(query, key, mask, gain, shift, out weight, out bias, *projections) -> [time, batch, width].

    The key is None for self-attention, and gain and shift are None without norm-add.
    """

    dtype: str
    heads: int
    dropout: float
    mask_kind: str

    def forward(self, call: Call, inputs: Buffers) -> Sequence[Buffer]:
        return self._repeat(call, lambda call, given: _Pass(self, call, given).forward(), inputs, call.save)

    def backward(
        self, call: Call, inputs: Buffers, saved: Buffers, d_results: Buffers, wanted: Wanted
    ) -> Buffers:
        def run(call: Call, given: Buffers) -> Buffers:
            return _Pass(self, call, given[: len(inputs)]).backward(
                given[len(inputs) : -1], given[-1], wanted
            )

        return self._repeat(call, run, [*inputs, *saved, d_results[0]], tuple(wanted))

    def _repeat(self, call: Call, run: Any, buffers: Buffers, settings: Any) -> Buffers:
        def run_on(ctx: Context, given: Buffers, key: Any) -> Buffers:
            return run(call._replace(ctx=ctx, key=key), given)

        return repeat(call.ctx, run_on, (self, settings), buffers, call.key, graphs=True)

    def layouts(self, inputs: Sequence[Any], save: bool) -> Sequence[Layout]:
        length, batch, width = shape = inputs[QUERY].shape
        if not save:
            return [Layout(shape, self.dtype)]
        rows = Layout((length * batch, width), self.dtype)
        projected = [
            Layout((inputs[source].shape[0] * batch, parts * width), self.dtype)
            for source, _, parts in projections(inputs)
        ]
        norm = [] if inputs[GAIN] is None else [rows, Layout((length * batch, 2), "float32")]
        statistics = Layout((batch * self.heads, length, 2), "float32")
        return [Layout(shape, self.dtype), rows, statistics, *norm, *projected]


class _Pass:
    def __init__(self, operation: MultiheadAttention, call: Call, inputs: Buffers) -> None:
        self.operation, self.call, self.ctx, self.inputs = operation, call, call.ctx, inputs
        self.length, self.batch, self.width = inputs[QUERY].shape
        self.projections = projections(inputs)
        self.normed = inputs[GAIN] is not None
        self.output_dropout = call.dropout(operation.dropout, OUTPUT_SITE) if self.normed else None

    def forward(self) -> Buffers:
        ctx, sources = self.ctx, self._sources()
        query, norm = sources[QUERY], []
        if self.normed:
            sources[QUERY], _, moments = ops.layer_norm(ctx, query, self._get(GAIN), self._get(SHIFT), EPS)
            norm = [sources[QUERY], moments]
        projected = [
            ops.linear(ctx, sources[source], self._get(weight), self._get(weight + 1))[0]
            for source, weight, _ in self.projections
        ]
        context, statistics = ops.attention(ctx, *self._heads(projected), *self._plans(), **self._options())
        context = context.reshape(*query.shape)
        out, _ = ops.linear(
            ctx,
            context,
            self._get(OUT_WEIGHT),
            self._get(OUT_BIAS),
            dropout=self.output_dropout,
            residual=query if self.normed else None,
        )
        saved = [context, statistics, *norm, *projected] if self.call.save else []
        return [out.reshape(*self.inputs[QUERY].shape), *saved]

    def backward(self, saved: Buffers, d_result: Buffer, wanted: Wanted) -> Buffers:
        ctx, sources = self.ctx, self._sources()
        found: list[Any] = [None] * len(wanted)
        query, (context, statistics), projected = sources[QUERY], saved[:2], saved[2 + 2 * self.normed :]
        if self.normed:
            sources[QUERY] = saved[2]

        d_out = as_rows(ctx, "the output's gradient", d_result, self.operation.dtype)
        d_branch = ops.elementwise(ctx, d_out, dropout=self.output_dropout) if self.output_dropout else d_out
        d_context = ops.linear_input_gradient(ctx, d_branch, self._get(OUT_WEIGHT))
        d_projected = self._attention_gradient(d_context, context, statistics, projected)

        dense = {OUT_WEIGHT: (d_branch, context)}
        for (source, weight, _), d_rows in zip(self.projections, d_projected, strict=True):
            dense[weight] = d_rows, sources[source]
            if wanted[source] or (source == QUERY and (wanted[GAIN] or wanted[SHIFT])):
                found[source] = ops.linear_input_gradient(
                    ctx, d_rows, self._get(weight), residual=found[source]
                )
        self._weight_gradients(found, wanted, dense)
        if self.normed and found[QUERY]:
            d_query, _, found[GAIN], found[SHIFT] = ops.layer_norm_gradient(
                ctx,
                found[QUERY],
                query,
                saved[3],
                self._get(GAIN),
                dtype=wanted[GAIN],
                bias_dtype=wanted[SHIFT],
            )
            found[QUERY] = ops.elementwise(ctx, d_query, residual=d_out)
        for source in sources:
            found[source] = gradient_for(ctx, found[source], self.inputs[source].shape, wanted[source])
        return [gradient if dtype else None for gradient, dtype in zip(found, wanted, strict=True)]

    def _attention_gradient(
        self, d_context: Buffer, context: Buffer, statistics: Buffer, projected: Buffers
    ) -> list[Buffer]:
        d_projected = [self.ctx.empty(rows.shape, rows.dtype) for rows in projected]
        shape = self.length, self.batch * self.width
        forward = d_context.reshape(*shape), context.reshape(*shape), statistics, *self._heads(projected)
        ops.attention_gradient(
            self.ctx, *forward, *self._plans(), into=self._heads(d_projected), **self._options()
        )
        return d_projected

    def _weight_gradients(
        self, found: list[Any], wanted: Wanted, dense: dict[int, tuple[Buffer, Buffer]]
    ) -> None:
        """`dense` has each weight's output gradient and input. Those with equal rows share a launch."""
        groups: dict[int, dict[int, ops.Dense]] = {}
        for at, (d_out, x) in dense.items():
            if wanted[at] or wanted[at + 1]:
                groups.setdefault(x.shape[0], {})[at] = ops.Dense(d_out, x, False, wanted[at], wanted[at + 1])
        for group in groups.values():
            for at, pair in zip(group, ops.linear_weight_gradients(self.ctx, *group.values()), strict=True):
                found[at : at + 2] = pair

    def _get(self, position: int) -> Any:
        parameter = self.inputs[position]
        return parameter and as_float(self.ctx, "a parameter", parameter, self.operation.dtype)

    def _sources(self) -> dict[int, Buffer]:
        return {
            position: as_rows(self.ctx, name, self.inputs[position], self.operation.dtype)
            for position, name in ((QUERY, "the query"), (KEY, "the key"))
            if self.inputs[position]
        }

    def _heads(self, projected: Buffers) -> tuple[Heads, Heads, Heads]:
        found: list[Heads] = []
        for (source, _, parts), rows in zip(self.projections, projected, strict=True):
            steps = rows.reshape(self.inputs[source].shape[0], self.batch * parts * self.width)
            found += split_heads(steps, self.batch * self.operation.heads, parts, interleaved=True)
        query, key, value = found
        return query, key, value

    def _plans(self) -> tuple[Sequences, Sequences | None]:
        keys = (self.inputs[KEY] or self.inputs[QUERY]).shape[0]
        queries = ops.uniform_sequences(self.ctx, 1, self.length)
        return queries, None if keys == self.length else ops.uniform_sequences(self.ctx, 1, keys)

    def _options(self) -> dict[str, Any]:
        return {"mask": self._mask(), "dropout": self.call.dropout(self.operation.dropout, ATTENTION_SITE)}

    def _mask(self) -> Buffer | None:
        mask, kind = self.inputs[MASK], self.operation.mask_kind
        if mask is None:
            return None
        if kind == TIME:
            return ops.hiding_mask(self.ctx, mask).reshape(1, 1, *mask.shape)
        mask = ops.hiding_mask(self.ctx, mask) if kind == PADDING else ops.convert(self.ctx, mask, "float32")
        heads, keys = self.operation.heads, mask.shape[1]
        each_head = views.broadcast(mask.reshape(self.batch, 1, keys), (self.batch, heads, keys))
        return ops.convert(self.ctx, each_head, "float32").reshape(1, self.batch * heads, 1, keys)
