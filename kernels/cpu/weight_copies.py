"""The copies of master weights. Here they are always made anew."""

from __future__ import annotations

import numpy as np

from bert_parity.kernels.core.float8 import scale_for
from bert_parity.kernels.core.weights import TILE, WeightCopy
from bert_parity.kernels.cpu import float8
from bert_parity.kernels.cpu.numeric import load


def _longest_row(values: np.ndarray) -> float:
    """A bound: as if every tile of a row held as much as the fullest one of any row."""
    squares = np.add.reduceat(np.square(values, order="C"), range(0, values.shape[1], TILE), axis=1)
    return np.sqrt(np.fmax.reduce(squares, axis=None, initial=0) * squares.shape[1])


def _write_float8(sharing: list[WeightCopy]) -> None:
    masters, first = [load(copy.master) for copy in sharing], sharing[0]
    joined = np.concatenate(masters)
    scale = scale_for(np.fmax.reduce(np.abs(joined), axis=None, initial=0))
    bias = np.fmax.reduce(np.abs(load(first.bias)), initial=0) if first.bias else 0
    for matrix, values in ((first.float8, joined), (first.transposed, joined.T)):
        if matrix:
            matrix.facts.array()[...] = scale, _longest_row(values), bias, 0
    for copy, master in zip(sharing, masters, strict=True):
        for matrix, values in ((copy.float8, master), (copy.transposed, master.T)):
            if matrix:
                float8.store(matrix.values, values, scale)


def refresh(kept: bool, *, copies: tuple[WeightCopy, ...]) -> None:
    groups: dict[object, list[WeightCopy]] = {}
    for copy in copies:
        if copy.rounded:
            copy.rounded.array()[...] = load(copy.master)
        if copy.records:
            copy.records.array()[...] = 0  # So that the CUDA kernels, if they come next, trust nothing.
        if copy.has_float8:
            groups.setdefault(copy.records, []).append(copy)
    for sharing in groups.values():
        _write_float8(sharing)
