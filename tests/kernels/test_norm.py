import numpy as np
import pytest

from bert_parity.kernels import ops
from bert_parity.kernels.core.dropout import Dropout


def normalize(x, eps):
    centered = x - x.mean(axis=1, keepdims=True)
    inverse = 1 / np.sqrt((centered**2).mean(axis=1, keepdims=True) + eps)
    return centered * inverse, inverse


@pytest.mark.parametrize(("width", "rate"), [(21, 0.25), (384, 0.0), (1024, 0.1), (2056, 0.25)])
def test_forward_and_backward(rig, dtype, width, rate, row_factors):
    lengths = [1500 if rig.on_gpu else 15, 0, 7]
    rows, eps = sum(lengths), 1e-3
    (x, x64), (skip, skip64), (d_out, d_out64) = (rig.normal(dtype, rows, width) for _ in range(3))
    (gain, gain64), (bias, bias64) = rig.normal(dtype, width), rig.normal(dtype, width)
    dropout, factors = Dropout(rate, 5, 2, rig.plan(lengths)), row_factors(5, 2, rate, lengths, width)

    result = ops.layer_norm(rig.ctx, x, gain, bias, eps, dropout=dropout, residual=skip)
    rig.assert_close(result.summed, x64 * factors + skip64)
    normalized, inverse = normalize(rig.get(result.summed), eps)
    rig.assert_close(result.out, normalized * gain64 + bias64)

    gradients = ops.layer_norm_gradient(
        rig.ctx, d_out, result.summed, result.statistics, gain, dropout=dropout
    )
    scaled = d_out64 * gain64
    along = normalized * (scaled * normalized).mean(axis=1, keepdims=True)
    d_summed = (scaled - scaled.mean(axis=1, keepdims=True) - along) * inverse
    rig.assert_close(gradients.summed, d_summed)
    rig.assert_close(gradients.x, d_summed * factors)
    rig.assert_close(gradients.gain, (d_out64 * normalized).sum(axis=0))
    rig.assert_close(gradients.bias, d_out64.sum(axis=0))
    np.testing.assert_array_equal(rig.get(d_out), d_out64)


def test_large_mean_and_small_spread(rig):
    x = rig.put(1000 + 0.05 * rig.random.standard_normal((9, 384)), "float32")
    out = ops.layer_norm(
        rig.ctx, x, rig.put(np.ones(384), "float32"), rig.put(np.zeros(384), "float32"), 1e-12
    ).out
    # The mean itself is known to a few units in its last place, 6e-5 each, against a spread of 0.05.
    np.testing.assert_allclose(rig.get(out), normalize(rig.get(x), 1e-12)[0], atol=4e-3)


def test_constant_float16_row_gives_the_bias(rig):
    (gain, _), (bias, bias64) = rig.normal("float16", 384), rig.normal("float16", 384)
    out = ops.layer_norm(rig.ctx, rig.put(np.full((2, 384), 3.3), "float16"), gain, bias, 1e-12).out
    np.testing.assert_array_equal(rig.get(out), [bias64, bias64])


@pytest.mark.parametrize("lengths", [[2], []])
def test_spare_rows_are_zero_whatever_they_hold(rig, lengths):
    real, sequences = sum(lengths), rig.plan(lengths, spare=3)
    values = rig.random.standard_normal((real + 3, 384))
    values[real:] = np.nan
    x, (gain, _) = rig.put(values, "float16"), rig.normal("float16", 384)
    result = ops.layer_norm(rig.ctx, x, gain, gain, 1e-12, sequences=sequences)
    gradients = ops.layer_norm_gradient(
        rig.ctx, x, x, result.statistics, gain, dropout=Dropout(0.5, 1), sequences=sequences
    )
    for buffer in (result.out, gradients.summed, gradients.x):
        assert not rig.get(buffer)[real:].any()
    rig.assert_close(gradients.bias, rig.get(x)[:real].sum(axis=0))
    assert np.isfinite(rig.get(gradients.gain)).all()
