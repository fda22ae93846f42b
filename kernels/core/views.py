"""Strided views of a buffer, for the ops that take them. None copies anything."""

from __future__ import annotations

import functools
import math

from bert_parity.kernels.core.buffer import Buffer


@functools.lru_cache(maxsize=4096)
def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def strides_of(buffer: Buffer) -> tuple[int, ...]:
    return contiguous_strides(buffer.shape) if buffer.strides is None else buffer.strides


def _view(buffer: Buffer, shape: tuple[int, ...], strides: tuple[int, ...], offset: int = 0) -> Buffer:
    pointer = buffer.pointer + offset * buffer.itemsize
    kept = None if strides == contiguous_strides(shape) else strides
    return Buffer(pointer, shape, buffer.dtype, buffer.owner, buffer.device, kept)


def as_matrix(buffer: Buffer) -> Buffer:
    """A contiguous buffer with all dimensions but the last merged."""
    shape = buffer.shape
    return buffer if len(shape) == 2 else buffer.reshape(math.prod(shape[:-1]), shape[-1])


def permute(buffer: Buffer, *axes: int) -> Buffer:
    strides = strides_of(buffer)
    return _view(buffer, tuple(buffer.shape[axis] for axis in axes), tuple(strides[axis] for axis in axes))


def narrow(buffer: Buffer, axis: int, start: int, length: int) -> Buffer:
    if min(start, length) < 0 or start + length > buffer.shape[axis]:
        raise IndexError(f"axis {axis} of shape {list(buffer.shape)} has no {length} entries from {start}")
    shape, strides = (*buffer.shape[:axis], length, *buffer.shape[axis + 1 :]), strides_of(buffer)
    return _view(buffer, shape, strides, start * strides[axis])


def select(buffer: Buffer, *indices: int) -> Buffer:
    """`buffer[indices]`."""
    for index in indices:
        entry = narrow(buffer, 0, index, 1)
        buffer = _view(entry, entry.shape[1:], strides_of(entry)[1:])
    return buffer


def broadcast(buffer: Buffer, shape: tuple[int, ...]) -> Buffer:
    """The buffer with each of its sizes of 1 repeated to `shape`, which has the same rank."""
    pairs = list(zip(buffer.shape, shape, strict=False))
    if len(buffer.shape) != len(shape) or any(own not in (1, wanted) for own, wanted in pairs):
        raise ValueError(f"shape {list(buffer.shape)} does not broadcast to {list(shape)}")
    strides = (
        stride * (own == wanted) for stride, (own, wanted) in zip(strides_of(buffer), pairs, strict=True)
    )
    return _view(buffer, shape, tuple(strides))
