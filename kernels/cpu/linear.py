"""Matrix products and their epilogues."""

from __future__ import annotations

import numpy as np

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.epilogue import Epilogue
from bert_parity.kernels.core.float8 import BESIDE_FLOAT8, Float8Matrix, Float8Rows, scale_for
from bert_parity.kernels.cpu import activation
from bert_parity.kernels.cpu.float8 import store, stored
from bert_parity.kernels.cpu.numeric import drop_rows, load, rounded
from bert_parity.kernels.cpu.rotary import rotated

# Tokens. On some CPUs, BLAS keeps one running sum for a narrow product, however long it is.
_SUMMED_AT_ONCE = 256


def _gate(values: np.ndarray, name: str, derivative_at: Buffer | None) -> np.ndarray:
    gates, ups = np.hsplit(load(derivative_at) if derivative_at else values, 2)
    if derivative_at is None:
        return activation.activate(name, gates) * ups
    return np.hstack(
        [values * ups * activation.slope(name, gates), values * activation.activate(name, gates)]
    )


def _finish(values: np.ndarray, epilogue: Epilogue) -> np.ndarray:
    if rotation := epilogue.rotation:
        columns, size = epilogue.rotated_columns, rotation.head_size
        heads = values[:, :columns].reshape(len(values), columns // size, size)
        turned = rotated(heads, rotation.turns.array()[:, None]).reshape(len(values), columns)
        return np.hstack([turned, values[:, columns:]])
    if epilogue.activation and epilogue.gated:
        return _gate(values, epilogue.activation, epilogue.derivative_at)
    if epilogue.activation and epilogue.derivative_at:
        values = values * activation.slope(epilogue.activation, load(epilogue.derivative_at))
    elif epilogue.activation:
        values = activation.activate(epilogue.activation, values)
    if epilogue.dropout:
        values = drop_rows(values, epilogue.dropout)
    if epilogue.residual:
        values = values + load(epilogue.residual)
    return values


def product(
    a: Buffer,
    b: Buffer,
    transpose_b: bool,
    bias: Buffer | None,
    epilogue: Epilogue,
    *,
    out: Buffer,
    preactivation: Buffer | None,
) -> None:
    # BLAS sums in an order that depends on the layout, so both weight layouts are given one.
    right = np.ascontiguousarray(load(b) if transpose_b else load(b).T)
    values = load(a) @ right.T
    if bias:
        values += load(bias)
    values = rounded(values, out.dtype)
    if preactivation:
        preactivation.array()[...] = values
    out.array()[...] = _finish(values, epilogue)


def float8_product(
    a: Float8Rows,
    b: Float8Matrix,
    bias: Buffer | None,
    epilogue: Epilogue,
    *,
    out: Buffer | None,
    preactivation: Buffer | None,
    float8: Float8Rows | None,
) -> None:
    (scales, lengths), (scale, longest_row, largest_bias, _) = np.hsplit(load(a.scales), 2), load(b.facts)
    values = stored(a.values) @ stored(b.values).T * (scales * scale)
    if bias:
        values += load(bias)
    values = rounded(values, BESIDE_FLOAT8)
    if preactivation:
        preactivation.array()[...] = values
    values = _finish(values, epilogue)
    if out:
        out.array()[...] = values
    if float8:
        scales = scale_for(lengths * longest_row + (0 if epilogue.derivative_at else largest_bias))
        float8.scales.array()[...] = np.hstack([scales, np.zeros_like(scales)])
        store(float8.values, values, scales)


def weight_gradients(
    operands: tuple[tuple[Buffer, Buffer, bool], ...], *, gradients: tuple[tuple[Buffer, Buffer], ...]
) -> None:
    for (d_out, x, transposed), (d_weight, d_bias) in zip(operands, gradients, strict=True):
        upstream, inputs = load(d_out), load(x)
        values = np.zeros((upstream.shape[1], inputs.shape[1]), np.float32)
        for start in range(0, len(inputs), _SUMMED_AT_ONCE):
            rows = slice(start, start + _SUMMED_AT_ONCE)
            values += upstream[rows].T @ inputs[rows]
        d_weight.array()[...] = values.T if transposed else values
        d_bias.array()[...] = upstream.sum(axis=0, dtype=np.float64)


def elementwise(x: Buffer, epilogue: Epilogue, *, out: Buffer) -> None:
    out.array()[...] = _finish(load(x), epilogue)
