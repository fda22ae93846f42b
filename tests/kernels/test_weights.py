"""The copies of master weights, and LAMB."""

import math

import ml_dtypes
import numpy as np
import pytest

from bert_parity.kernels import ops
from bert_parity.kernels.core.buffer import NUMPY_DTYPES
from bert_parity.kernels.core.indices import Labels, RowSource
from bert_parity.kernels.core.weights import (
    GROWTH_STEPS,
    GradientRule,
    LambCounters,
    LambSettings,
    LambTensor,
    WeightCopy,
)
from bert_parity.kernels.ops.weights import Forms

SETTINGS = LambSettings(0.05, 0.4, 0.15, 1e-6, 0.1)
EVERY_FORM = Forms("bfloat16", float8=True, transposed=True)


def overwrite(rig, buffer, values):
    ops.copy_rows(rig.ctx, [RowSource(rig.put(values, buffer.dtype))], [buffer])


def tensor_for(rig, copy, gradient):
    moments = (rig.ctx.zeros(copy.master.shape, "float32") for _ in range(2))
    return LambTensor(copy, rig.put(gradient, "float32"), *moments)


def counters_for(rig, loss_scale=1.0, since=0.0):
    return LambCounters(*(rig.put(value, "float32") for value in (0.0, loss_scale, since)))


def assert_current(rig, copies, masters, bias=0.0):
    exact = np.concatenate([rig.get(master) for master in masters])
    assert rig.bits(copies.rounded) == exact.astype(np.float32).astype(ml_dtypes.bfloat16).tobytes()
    for matrix, values in ((copies.float8, exact), (copies.transposed, exact.T)):
        if matrix:
            scale, longest_row, largest_bias, _ = rig.get(matrix.facts)
            assert 128 <= np.abs(values).max() / scale < 256 and math.frexp(scale)[0] == 0.5
            rounded = (values / scale).astype(np.float32).astype(ml_dtypes.float8_e4m3fn)
            assert rig.bits(matrix.values) == rounded.tobytes()
            assert 0.999 < longest_row / np.linalg.norm(values, axis=1).max() < values.shape[1] ** 0.5 / 4
            assert largest_bias == bias


@pytest.mark.parametrize("shape", [(5,), (7, 9), (131, 64), (4099,)])
@pytest.mark.parametrize("master_dtype", ["float32", "float16"])
def test_masters_are_joined_rounded_and_padded(rig, dtype, master_dtype, shape):
    masters, exact = zip(*(rig.normal(master_dtype, *shape) for _ in range(3)), strict=True)
    copies = ops.allocate_copies(rig.ctx, masters, Forms(dtype), kept=True, row_multiple=8)
    ops.refresh_copies(rig.ctx, copies.parts, kept=True)
    joined = np.concatenate([*exact, np.zeros((-3 * shape[0] % 8, *shape[1:]))])
    assert rig.bits(copies.rounded) == joined.astype(np.float32).astype(NUMPY_DTYPES[dtype]).tobytes()


@pytest.mark.parametrize("kept", [False, True])
@pytest.mark.parametrize(("count", "shape"), [(1, (80, 144)), (3, (48, 48)), (1, (1024, 768))])
def test_float8_copies(float8_rig, dtype, kept, count, shape):
    rig, forms = float8_rig, EVERY_FORM._replace(transposed=count == 1)
    masters = [rig.normal(dtype, *shape, scale=0.02 * 2**part)[0] for part in range(count)]
    bias, exact_bias = rig.normal("float32", 300)
    copies = ops.allocate_copies(rig.ctx, masters, forms, kept=kept, bias=bias)
    ops.refresh_copies(rig.ctx, copies.parts, kept=kept)
    assert_current(rig, copies, masters, np.abs(exact_bias).max())


def test_a_refresh_sees_every_change(float8_rig):
    rig = float8_rig
    master, values = rig.normal("float32", 144, 208)
    copies = ops.allocate_copies(rig.ctx, [master], EVERY_FORM, kept=True)
    nudged, outlier = values.copy(), values.copy()
    nudged[143, 207] *= -1
    outlier[3, 3] = 11  # It changes the scale, and so every tile.
    for changed in (
        values,
        nudged,
        values,
        outlier,
        values,
        -values,
        values[::-1],
        values[:, ::-1],
        values * 0.5,
    ):
        overwrite(rig, master, changed)
        ops.refresh_copies(rig.ctx, copies.parts, kept=True)
        assert_current(rig, copies, [master])


@pytest.mark.gpu
def test_lamb_writes_the_copies_and_a_refresh_then_writes_nothing(open_rig):
    for rig in open_rig("cuda"):
        master, values = rig.normal("float32", 144, 208)
        values[0, 0] = 6  # Far from a power of two, so the scale stays.
        overwrite(rig, master, values)
        copies = ops.allocate_copies(
            rig.ctx, [master], EVERY_FORM._replace(float8=rig.ctx.queue.hopper, transposed=False), kept=True
        )
        ops.refresh_copies(rig.ctx, copies.parts, kept=True)
        before = rig.bits(copies.rounded)
        ops.lamb_step(
            rig.ctx,
            [tensor_for(rig, copies.parts[0], values)],
            rig.put([SETTINGS], "float32"),
            counters_for(rig),
            GradientRule(1.0),
        )
        assert rig.bits(copies.rounded) == rig.get(master).astype(ml_dtypes.bfloat16).tobytes() != before
        written = rig.bits(copies.float8.values) if copies.float8 else None
        ops.refresh_copies(rig.ctx, copies.parts, kept=True)
        assert_current(rig, copies, [master])
        assert written is None or written == rig.bits(copies.float8.values)
        overwrite(rig, copies.rounded, np.ones_like(values))
        ops.refresh_copies(rig.ctx, copies.parts, kept=True)
        assert (rig.get(copies.rounded) == 1).all()


@pytest.mark.parametrize(
    "rule", [GradientRule(1.0), GradientRule(math.inf), GradientRule(30.0, 3, scaled=True)]
)
def test_lamb_follows_the_recipe(rig, rule):
    shapes = [(1,), (70, 130), (4097,), (16,), (3, 5), *[(2,)] * 12, (2100, 2048)]
    weights = [rig.normal("float32", *shape, scale=at != 3)[1] for at, shape in enumerate(shapes)]
    settings = [
        SETTINGS if at % 3 != 2 else LambSettings(0.01, 1, 0.001, 1e-6, 0) for at in range(len(shapes))
    ]
    copies = [WeightCopy(rig.put(weight, "float32")) for weight in weights]
    tensors = [tensor_for(rig, copy, weight) for copy, weight in zip(copies, weights, strict=True)]
    counters, moments = counters_for(rig, 1024.0), [[0, 0] for _ in shapes]
    for step in (1, 2, 3):
        gradients = [rig.normal("float32", *shape, scale=at != 4)[1] for at, shape in enumerate(shapes)]
        for tensor, gradient in zip(tensors, gradients, strict=True):
            tensor.gradient = rig.put(gradient * rule.passes * (1024 if rule.scaled else 1), "float32")
        norm = math.sqrt(sum((gradient**2).sum() for gradient in gradients))
        assert rig.get(
            ops.lamb_step(rig.ctx, tensors, rig.put(settings, "float32"), counters, rule)
        ) == pytest.approx(norm, rel=1e-6)
        for weight, gradient, pair, own, copy in zip(
            weights, gradients, moments, settings, copies, strict=True
        ):
            beta1, beta2 = 1 - own.gain1, 1 - own.gain2
            clipped = gradient * min(1, rule.max_norm / (norm + 1e-6))
            pair[:] = (
                beta1 * pair[0] + (1 - beta1) * clipped,
                beta2 * pair[1] + (1 - beta2) * clipped**2,
            )
            update = pair[0] / (1 - beta1**step) / (np.sqrt(pair[1] / (1 - beta2**step)) + own.eps)
            update += own.weight_decay * weight
            norms = np.linalg.norm(weight), np.linalg.norm(update)
            weight -= (
                own.learning_rate * (norms[0] / norms[1] if own.weight_decay and all(norms) else 1) * update
            )
            rig.assert_close(copy.master, weight)
    assert rig.get(counters.steps) == 3


@pytest.mark.parametrize(
    ("gradient", "since", "after"),
    [(np.inf, 5, (0, 4, 0)), (np.nan, 5, (0, 4, 0)), (1, 5, (1, 8, 6)), (1, GROWTH_STEPS - 1, (1, 16, 0))],
)
def test_an_overflow_skips_the_step_and_the_scale_adapts(rig, gradient, since, after):
    tensors = [tensor_for(rig, WeightCopy(rig.put([1, 2], "float32")), [1, x]) for x in (1, gradient)]
    counters = counters_for(rig, 8.0, since)
    ops.lamb_step(
        rig.ctx, tensors, rig.put([SETTINGS] * 2, "float32"), counters, GradientRule(1.0, scaled=True)
    )
    assert tuple(map(rig.get, (counters.steps, counters.loss_scale, counters.steps_since_overflow))) == after
    for tensor in tensors:
        untouched = rig.get(tensor.weight.master).tolist() == [1, 2] and not rig.get(tensor.mean).any()
        assert untouched == (after[0] == 0)


def test_a_small_update_for_the_sanitizer(gpu_rig):
    rig, ctx, hopper = gpu_rig, gpu_rig.ctx, gpu_rig.ctx.queue.hopper
    (master, values), (x, _), (gain, _) = (
        rig.normal("float32", 80, 144),
        rig.normal("bfloat16", 70, 144),
        rig.normal("bfloat16", 144),
    )
    copies = ops.allocate_copies(ctx, [master], Forms("bfloat16", hopper, hopper), kept=True)
    ops.refresh_copies(ctx, copies.parts, kept=True)
    results = [ops.linear(ctx, x, copies.rounded)[0]]
    if hopper:
        rows = ops.empty_float8(ctx, x.shape)
        ops.layer_norm_gradient(
            ctx, x, x, ops.layer_norm(ctx, x, gain, gain, 1e-5, float8=rows).statistics, gain, float8=rows
        )
        hidden = ops.float8_product(ctx, rows, copies.float8, activation="gelu_erf")
        results.append(ops.float8_product(ctx, hidden.float8, copies.transposed, residual=x).out)
    labels = Labels(rig.put(np.arange(70), "int32"), 70, 77)
    loss, _, figures = ops.cross_entropy(ctx, results[0], labels)
    results.append(ops.cross_entropy_gradient(ctx, loss, results[0], labels, figures))
    tensors, settings = [tensor_for(rig, copies.parts[0], values)], rig.put([SETTINGS], "float32")
    results.append(ops.lamb_step(ctx, tensors, settings, counters_for(rig), GradientRule(1.0)))
    assert all(np.isfinite(rig.get(result)).all() for result in (*results, master))
