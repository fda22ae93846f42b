"""An eager call whose first layer also unpads, and whose last also pads.

The device is idle from the moment the host has counted a mask's tokens until the first layer's kernels are
queued. So the count is read inside that layer's node, when all else is ready, and packing costs no node.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bert_parity.encoders.core.operation import Buffers, Call, Tensor, Wanted
from bert_parity.encoders.layer import packing
from bert_parity.encoders.layer.fused_layer import EncoderLayer
from bert_parity.encoders.layer.steps import Saved
from bert_parity.kernels import ops
from bert_parity.kernels.core.buffer import Buffer

_INDEX_INPUTS = 3


def _holds_packed_input(saved: Sequence[Any]) -> bool:
    """A layer that unpads saves its table, its packed input if it made one, then the usual or nothing."""
    return len(saved) % len(Saved._fields) == 2


@dataclass(frozen=True)
class EdgeLayer(EncoderLayer):
    """`EncoderLayer`'s inputs, then to_packed, to_padded and counts. Its shapes depend on data."""

    mask_dtype: str | None = None
    """If set, `x` is the padded batch, and its offsets stand in place of the table."""
    output_dtype: str | None = None
    """If set, the output is padded and has this dtype."""
    full: bool = False
    """The first layer has found that every token is kept."""

    def forward(self, call: Call, inputs: Buffers) -> Sequence[Buffer]:
        size, rows, full = inputs[-3].size, inputs[0].shape[0], self.full
        if self.mask_dtype:
            rows = packing.count_tokens(call.ctx.download(inputs[-1]), size, self.mask_dtype, either=False)
            full = rows == size

        def run(operation: EdgeLayer, call: Call, buffers: Buffers) -> Buffers:
            return operation._forward_around(call, buffers, rows, full)

        return self._repeat(call, (call.save, rows, full), run, inputs)

    def _forward_around(self, call: Call, inputs: Buffers, rows: int, full: bool) -> Buffers:
        x, table, *others, to_packed, to_padded, _ = inputs
        own: list[Buffer] = []
        if self.mask_dtype:
            table = packing.plan(call, (rows,), table).table
            x = x if full else packing.gather(call, x, to_packed, (rows,))
            own = [table] if full else [table, x]
        out, *saved = self._forward(call, [x, table, *others])
        if self.output_dtype:
            out = ops.convert(call.ctx, out, self.output_dtype)
            out = out if full else packing.gather(call, out, to_padded, to_padded.shape)
        tokens = to_padded.shape if self.output_dtype else (rows,)
        return out.reshape(*tokens, out.shape[-1]), *(own if call.save else ()), *saved

    def to_save(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        padded_is_spent = self.mask_dtype and _holds_packed_input(outputs[1:])
        return None if padded_is_spent else inputs[0], *inputs[1:-1], None, *outputs[1:]

    def _backward(
        self, call: Call, inputs: Buffers, saved: Buffers, d_out: Buffer, wanted: Wanted
    ) -> Buffers:
        x, table, *others, to_packed, to_padded, _ = inputs
        full = self.full
        if self.mask_dtype:
            full = not _holds_packed_input(saved)
            table, x, saved = (saved[0], x, saved[1:]) if full else (saved[0], saved[1], saved[2:])
        if self.output_dtype and not full:
            d_out = packing.gather(call, d_out, to_packed, x.shape[:1])
        d_x, *gradients = super()._backward(call, [x, table, *others], saved, d_out, wanted[:-_INDEX_INPUTS])
        if d_x and self.mask_dtype and not full:
            d_x = packing.gather(call, d_x, to_padded, to_padded.shape)
        return d_x, *gradients, *[None] * _INDEX_INPUTS
