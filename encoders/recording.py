"""Watching the tensors inside fused layers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from bert_parity.encoders.layer.steps import Observer
from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.sequences import Sequences

__all__ = ["recording"]

Callback = Callable[[int, str, str, np.ndarray], None]

# Process-wide, not per thread: frameworks run backward passes and programs on threads of their own.
_callbacks: list[Callback] = []


@contextmanager
def recording(callback: Callback) -> Iterator[None]:
    """Have every fused layer call `callback(layer index, tensor name, "forward" or "backward", array)`.

    The array is a copy of the packed real rows, [tokens, width], in the compute dtype. Going backward it
    is that tensor's gradient. Results do not change, but each copy waits for the device.
    """
    _callbacks.append(callback)
    try:
        yield
    finally:
        _callbacks.remove(callback)


def is_recording() -> bool:
    return bool(_callbacks)


def observer(ctx: Context, layer: int, direction: str, sequences: Sequences) -> Observer | None:
    """What reports one pass of one layer, if anybody is recording."""
    if not _callbacks:
        return None
    real_rows = int(ctx.download(sequences.table)[-2])

    def observe(name: str, buffer: Buffer) -> None:
        for callback in tuple(_callbacks):
            callback(layer, name, direction, ctx.download(buffer)[:real_rows])

    return observe
