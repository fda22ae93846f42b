"""Gated products, and the norm of a pre-norm block, against float64."""

import math

import numpy as np
import pytest

from bert_parity.kernels import ops
from bert_parity.kernels.core.dropout import Dropout

ACTIVATIONS = {
    "gelu_erf": lambda x: x * (1 + np.frompyfunc(math.erf, 1, 1)(x / math.sqrt(2)).astype(float)) / 2,
    "swish": lambda x: x / (1 + np.exp(-x)),
}


def check(rig, dtype, rows, hidden, inner, activation="swish", transposed=False, biased=True):
    def weight(outputs, inputs):
        exact = rig.normal(dtype, outputs, inputs, scale=inputs**-0.5)[1]
        return rig.put(exact.T.copy() if transposed else exact, dtype), exact

    (x, a), (first, b), (second, c) = (
        rig.normal(dtype, rows, hidden),
        weight(2 * inner, hidden),
        weight(hidden, inner),
    )
    bias, exact_bias = rig.normal(dtype, 2 * inner) if biased else (None, 0)
    inputs, function = (rig.ctx, x, first, bias, activation), ACTIVATIONS[activation]
    out, halves = ops.gated_linear(*inputs, transposed=transposed, keep_preactivation=True)
    rig.assert_close(halves, a @ b.T + exact_bias)
    gates, ups = np.hsplit(rig.get(halves), 2)
    rig.assert_close(out, function(gates) * ups)
    assert rig.bits(ops.gated_linear(*inputs, transposed=transposed)[0]) == rig.bits(out)

    found = ops.gated_input_gradient(rig.ctx, x, second, activation, halves, transposed=transposed)
    slope = (function(gates + 1e-5) - function(gates - 1e-5)) / 2e-5
    rig.assert_close(found, np.hstack([a @ c * ups * slope, a @ c * function(gates)]), 2)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gated_products(rig, dtype, activation, transposed):
    for rows, hidden, inner in ((0, 64, 64), (1, 64, 8), (130, 72, 200), (70, 26, 37)):
        check(rig, dtype, rows, hidden, inner, activation, transposed, biased=rows != 1)


@pytest.mark.parametrize("transposed", [False, True])
def test_every_tiling(gpu_rig, transposed):
    for rows, inner in ((700, 1152), (1700, 1152), (2300, 1160), (4000, 1152), (9001, 1096)):
        check(gpu_rig, "bfloat16", rows, 768, inner, transposed=transposed)


@pytest.mark.parametrize("width", [26, 768, 2048])
def test_a_norm_with_no_bias_and_a_path_around_it(rig, dtype, width, row_factors):
    (x, a), (d_out, b), (d_skip, c) = (rig.normal(dtype, 75, width) for _ in range(3))
    (gain, g), sequences = rig.normal(dtype, width), rig.plan([40, 30], spare=5)
    out, _, statistics = ops.layer_norm(rig.ctx, x, gain, None, 1e-5, sequences=sequences)
    deviation = np.sqrt(a.var(axis=1, keepdims=True) + 1e-5)
    normalized, real = (a - a.mean(axis=1, keepdims=True)) / deviation, np.arange(75)[:, None] < 70
    rig.assert_close(out, normalized * g * real)

    options = {"sequences": sequences, "dropout": Dropout(0.25, 3, 1, sequences), "d_skip": d_skip}
    found = ops.layer_norm_gradient(rig.ctx, d_out, x, statistics, gain, **options)
    along = (b * g * normalized).mean(axis=1, keepdims=True)
    expected = ((b * g - (b * g).mean(axis=1, keepdims=True) - normalized * along) / deviation + c) * real
    rig.assert_close(found.summed, expected)
    rig.assert_close(found.x, expected * row_factors(3, 1, 0.25, [40, 30, 5], width))
    rig.assert_close(found.gain, (b * normalized * real).sum(axis=0))
