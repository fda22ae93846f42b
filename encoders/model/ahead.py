"""Inference on a padded batch, launched before the host knows how many tokens it has.

Waiting for that count would leave the card idle while the host launches the pass. So the pass is launched
for a forecast number of rows, and the count is read afterwards, while the card works. Nearly always the
batch has fitted, and spare rows change no bit. If not, the caller runs it again in the usual way.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from bert_parity.encoders.core.operation import Buffers, Call, Operation, Part, Tensor, as_rows
from bert_parity.encoders.layer.packing import mask_of_batch
from bert_parity.encoders.model.forecast import forecast_for
from bert_parity.encoders.model.replay import Replay, copy_out, key_source
from bert_parity.kernels import ops
from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.indices import Counts, MaskIndex, RowSource
from bert_parity.kernels.workspace import Workspace


class Packer(Protocol):
    """Takes a padded batch, whose first tensor starts with [B, S], to the rows that a body takes."""

    def row_layout(self, inputs: Buffers) -> tuple[int, str]:
        """The width and dtype of those rows."""

    def pack(self, ctx: Context, inputs: Buffers, index: MaskIndex, rows: Buffer) -> None:
        """Fill `index` and `rows`. The tokens for which those have no room are only counted."""


class HiddenStates:
    """The `Packer` of ([B, S, H], their mask)."""

    def row_layout(self, inputs: Buffers) -> tuple[int, str]:
        return inputs[0].shape[-1], inputs[0].dtype

    def pack(self, ctx: Context, inputs: Buffers, index: MaskIndex, rows: Buffer) -> None:
        hidden, mask = inputs
        ops.index_mask(ctx, mask_of_batch(mask, hidden), additive=None, into=index)
        source = as_rows(ctx, "hidden_states", hidden, hidden.dtype)
        ops.copy_rows(ctx, [RowSource(source, index.to_packed)], [rows])


class _Ahead(Operation):
    """(the padded batch) -> the body's outputs. One serves a single call."""

    differentiable = 0

    counts: Counts
    """Of the batch, once it has run."""

    def __init__(self, replay: Replay, packer: Packer, rows: int) -> None:
        self._replay, self._packer, self._rows = replay, packer, rows

    def forward(self, call: Call, inputs: Buffers) -> Sequence[Buffer]:
        ctx, replay, (sequences, length) = call.ctx, self._replay, inputs[0].shape[:2]
        assert ctx.queue is not None
        layout = self._packer.row_layout(inputs)
        forward = replay.passes(call, self._rows, sequences, *layout, padded=True).forward(ctx)
        parts, workspace = forward.inputs, Workspace.of(ctx)
        with workspace.lend(ctx, forward.size + 4 * sequences * length) as block:
            to_padded = Part(forward.size, (sequences * length,), "int32").within(block)
            counts = workspace.counts
            index = MaskIndex(
                parts.offsets.within(block), parts.origins.within(block), to_padded, counts.buffer
            )
            self._packer.pack(ctx, inputs, index, parts.rows.within(block))
            counts.mark(ctx.queue.stream)
            if call.key is not None:
                ops.copy_rows(ctx, [key_source(call.key)], [parts.key.within(block)])
            forward.script.replay(ctx.queue, replay.group.addresses, (block.pointer,))
            outputs = copy_out(ctx, block, forward.outputs, (sequences, length), to_padded, replay.body)
            self.counts = Counts(*counts.read())
        return outputs


def run_ahead(
    replay: Replay,
    packer: Packer,
    batch: Sequence[Tensor],
    key: Any,
    is_usual: Callable[[Counts], bool],
) -> Sequence[Tensor] | None:
    """The body's outputs, or None if the caller must count the tokens first.

    `is_usual` says, from the batch's counts, whether the body was the right thing to run.
    """
    if replay.wanted:  # The rows order the sums of a weight's gradient, so they must not depend on the past.
        return None
    sequences, length, *_ = batch[0].shape
    forecast = forecast_for(replay.body, sequences)
    rows = forecast.rows(sequences * length)
    if not replay.pays(rows, padded=True):
        return None
    operation = _Ahead(replay, packer, rows)
    outputs = replay.bridge.apply(operation, batch, key)
    if not is_usual(operation.counts):
        forecast.forget()  # The next batch is likely to be such a one too.
        return None
    forecast.note(operation.counts.kept)
    return outputs if operation.counts.kept <= rows else None
