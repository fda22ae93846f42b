"""Running a CUDA op on host tensors, through device memory borrowed from CuPy for the one call."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.cuda.launch.runtime import Queue, current_device


def _allocate(shape: tuple[int, ...], dtype: str, strides: tuple[int, ...] | None = None) -> Buffer:
    import cupy

    buffer = Buffer(0, shape, dtype, None, current_device(), strides)
    buffer.owner = cupy.cuda.alloc(buffer.span)
    buffer.pointer = buffer.owner.ptr
    return buffer


def queue(hopper: bool) -> Queue:
    return Queue(_allocate, current_device(), 0, hopper)


def _stage(stream: Queue, value: Any, copies: dict[Buffer, Buffer]) -> Any:
    """`value` with every buffer in it replaced by a copy on the device."""
    if isinstance(value, Buffer):
        if value not in copies:
            copies[value] = _allocate(value.shape, value.dtype, value.strides)
            stream.copy(copies[value], value)
        return copies[value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        return type(value)(*(_stage(stream, getattr(value, name), copies) for name in names))
    if isinstance(value, tuple):
        return tuple(_stage(stream, item, copies) for item in value)
    return value


def run(stream: Queue, op: Callable[..., None], inputs: tuple[Any, ...], outputs: dict[str, Any]) -> None:
    read: dict[Buffer, Buffer] = {}
    written: dict[Buffer, Buffer] = {}  # uploaded too, since an op may write only part of a buffer
    staged_inputs = [_stage(stream, value, read) for value in inputs]
    op(stream, *staged_inputs, **{name: _stage(stream, value, written) for name, value in outputs.items()})
    for on_host, on_device in written.items():
        stream.copy(on_host, on_device)
