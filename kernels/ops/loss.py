"""Mean cross-entropy over the labelled rows of some logits, which are never stored in float32."""

from __future__ import annotations

from typing import NamedTuple

from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.indices import Labels
from bert_parity.kernels.cpu import loss as cpu
from bert_parity.kernels.cuda.training import loss as cuda
from bert_parity.kernels.ops.checks import require, require_matrix


class Loss(NamedTuple):
    """With no labelled row, the loss and the accuracy are 0. A label past the last class gives NaN."""

    loss: Buffer
    accuracy: Buffer
    row_figures: Buffer
    """What the gradient needs."""


def _require_labels(ctx: Context, logits: Buffer, labels: Labels) -> int:
    rows, columns = require_matrix(ctx, "the logits", logits)
    require(ctx, "the labels", labels.values, (rows,), "int32")
    if not 0 < labels.classes <= columns:
        raise ValueError(f"logits of {columns} columns cannot hold {labels.classes} classes")
    return rows


def cross_entropy(ctx: Context, logits: Buffer, labels: Labels, earlier: Buffer | None = None) -> Loss:
    """`earlier` is another loss, which is added."""
    rows = _require_labels(ctx, logits, labels)
    require(ctx, "the earlier loss", earlier, (), "float32")
    found = Loss(*(ctx.empty(shape, "float32") for shape in ((), (), (rows, 4))))
    ctx.run(cpu.forward, cuda.forward, logits, labels, earlier, **found._asdict())
    return found


def cross_entropy_gradient(
    ctx: Context, d_loss: Buffer, logits: Buffer, labels: Labels, row_figures: Buffer
) -> Buffer:
    rows = _require_labels(ctx, logits, labels)
    require(ctx, "the loss's gradient", d_loss, (), "float32")
    require(ctx, "the rows' figures", row_figures, (rows, 4), "float32")
    d_logits = ctx.empty(logits.shape, logits.dtype)
    ctx.run(cpu.backward, cuda.backward, d_loss, logits, labels, row_figures, d_logits=d_logits)
    return d_logits
