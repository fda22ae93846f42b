"""Launches loss.cu."""

from __future__ import annotations

from ctypes import Structure

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.indices import Labels
from bert_parity.kernels.cuda.launch.arguments import CHUNK, address, element_macros
from bert_parity.kernels.cuda.launch.compiler import program
from bert_parity.kernels.cuda.launch.runtime import Kernel, Queue
from bert_parity.kernels.cuda.launch.structs import INT, POINTER, fields_of, struct

_PARAMETERS = struct(
    "Parameters",
    **fields_of(POINTER, "logits", "labels", "row_figures", "earlier", "d_loss"),
    **fields_of(POINTER, "loss", "accuracy", "d_logits"),
    **fields_of(INT, "rows", "columns", "classes", "count"),
)


def _kernel(entry: str, logits: Buffer) -> Kernel:
    source = program("loss", _PARAMETERS, **element_macros(logits.dtype, logits.shape[1] % CHUNK == 0))
    return Kernel(source, entry, 256, starts_early=True)


def _pack(logits: Buffer, labels: Labels, **others: Buffer | None) -> Structure:
    return _PARAMETERS(
        logits=logits.pointer,
        labels=labels.values.pointer,
        rows=logits.shape[0],
        columns=logits.shape[1],
        classes=labels.classes,
        count=max(labels.count, 1),
        **{name: address(buffer) for name, buffer in others.items()},
    )


def forward(
    queue: Queue,
    logits: Buffer,
    labels: Labels,
    earlier: Buffer | None,
    *,
    loss: Buffer,
    accuracy: Buffer,
    row_figures: Buffer,
) -> None:
    parameters = _pack(logits, labels, earlier=earlier, loss=loss, accuracy=accuracy, row_figures=row_figures)
    queue.launch(_kernel("row_losses", logits), logits.shape[0], parameters)
    queue.launch(_kernel("mean_loss", logits), 1, parameters)


def backward(
    queue: Queue, d_loss: Buffer, logits: Buffer, labels: Labels, row_figures: Buffer, *, d_logits: Buffer
) -> None:
    parameters = _pack(logits, labels, d_loss=d_loss, row_figures=row_figures, d_logits=d_logits)
    queue.launch(_kernel("loss_gradient", logits), logits.shape[0], parameters)
