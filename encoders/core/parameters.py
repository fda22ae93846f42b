"""A model's parameters as one object, which is as cheap to look up by as a single buffer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bert_parity.kernels.core.buffer import FLOAT_DTYPES, Buffer
from bert_parity.kernels.ops.checks import ALIGNMENT


@dataclass(frozen=True, eq=False)
class ParameterLayout:
    """Each parameter's shape and dtype. Equal ones are one object, so that they hash at once."""

    items: tuple[tuple[tuple[int, ...], str], ...]


_layout = functools.cache(ParameterLayout)


class ParameterGroup(NamedTuple):
    """Contiguous, aligned floats on one CUDA device. It does not keep them alive."""

    layout: ParameterLayout
    addresses: tuple[int, ...]
    device: int


@functools.lru_cache(maxsize=64)
def _slot(fingerprint: Hashable) -> list[ParameterGroup | None]:
    return []


def _group(buffers: Sequence[Buffer]) -> ParameterGroup | None:
    device = buffers[0].device
    if device is None or any(
        x.device != device or x.strides or x.pointer % ALIGNMENT or x.dtype not in FLOAT_DTYPES
        for x in buffers
    ):
        return None
    layout = _layout(tuple((x.shape, x.dtype) for x in buffers))
    return ParameterGroup(layout, tuple(x.pointer for x in buffers), device)


def find_group(fingerprint: Hashable, buffers: Callable[[], Sequence[Buffer]]) -> ParameterGroup | None:
    """The group of some tensors, or None if they cannot form one.

    `fingerprint` must change with their addresses, dtypes, sizes and contiguity. Only a new one costs
    `buffers`.
    """
    slot = _slot(fingerprint)
    if not slot:
        slot.append(_group(buffers()))
    return slot[0]
