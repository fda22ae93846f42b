import numpy as np
import pytest
from scipy.special import erf, expit

from bert_parity.kernels import ops
from bert_parity.kernels.core.dropout import Dropout
from bert_parity.kernels.cuda.gemm import library, product_hopper

FUNCTIONS = {
    "gelu_erf": lambda x: x / 2 * (1 + erf(x / np.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
    "swish": lambda x: x * expit(x),
}

# (rows, inputs, outputs): every Hopper tiling, halved tiles, ragged edges, and rows off the 16-byte grid.
SHAPES = [(1, 8, 8), (65, 72, 136), (129, 200, 264), (37, 30, 3), (0, 16, 24)]
LARGE_SHAPES = [
    (1000, 64, 768),
    (1000, 264, 3064),
    (2050, 136, 1000),
    (3900, 320, 1024),
    (5001, 1024, 1032),
    (9000, 72, 2048),
]


def slope(name, x):
    return x > 0 if name == "relu" else (FUNCTIONS[name](x + 1e-6) - FUNCTIONS[name](x - 1e-6)) / 2e-6


def check_layer(rig, dtype, shape, transposed):
    rows, inputs, outputs = shape
    (x, x64), (bias, bias64) = rig.normal(dtype, rows, inputs), rig.normal(dtype, outputs)
    weight, weight64 = rig.normal(dtype, outputs, inputs, scale=inputs**-0.5)
    weight = rig.put(weight64.T, dtype) if transposed else weight
    (d_out, d_out64), (skip, skip64) = rig.normal(dtype, rows, outputs), rig.normal(dtype, rows, inputs)

    out, _ = ops.linear(rig.ctx, x, weight, bias, transposed=transposed)
    rig.assert_close(out, x64 @ weight64.T + bias64)
    d_x = ops.linear_input_gradient(rig.ctx, d_out, weight, transposed=transposed, residual=skip)
    rig.assert_close(d_x, d_out64 @ weight64 + skip64, roundings=2)
    d_weight, d_bias = ops.linear_weight_gradient(rig.ctx, d_out, x, transposed=transposed)
    rig.assert_close(d_weight, x64.T @ d_out64 if transposed else d_out64.T @ x64)
    rig.assert_close(d_bias, d_out64.sum(axis=0))


@pytest.mark.parametrize("transposed", [False, True])
def test_layer_and_gradients(rig, dtype, transposed):
    for shape in SHAPES:
        check_layer(rig, dtype, shape, transposed)


@pytest.mark.parametrize("transposed", [False, True])
def test_shapes_that_fill_the_card(gpu_rig, dtype, transposed):
    for shape in LARGE_SHAPES:
        check_layer(gpu_rig, dtype, shape, transposed)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_activation_epilogues(rig, dtype, name):
    rows, outputs = (4500, 1032) if rig.on_gpu else (70, 40)
    (x, x64), (bias, bias64) = rig.normal(dtype, rows, 72), rig.normal(dtype, outputs)
    weight, weight64 = rig.normal(dtype, outputs, 72, scale=0.25)
    out, kept = ops.linear(rig.ctx, x, weight, bias, activation=name, keep_preactivation=True)
    rig.assert_close(kept, x64 @ weight64.T + bias64)
    rig.assert_close(out, FUNCTIONS[name](rig.get(kept)))
    unkept, nothing = ops.linear(rig.ctx, x, weight, bias, activation=name)
    assert nothing is None and rig.bits(unkept) == rig.bits(out)

    after, after64 = rig.normal(dtype, 72, outputs, scale=0.25)
    gradient = ops.linear_input_gradient(rig.ctx, x, after, activation=name, preactivation=kept)
    rig.assert_close(gradient, x64 @ after64 * slope(name, rig.get(kept)), roundings=2)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_activation_of_every_float16_is_within_one_unit(rig, name):
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    values = values[np.isfinite(values)].reshape(-1, 64)
    x, exact = rig.put(values), values.astype(np.float64)
    out = ops.elementwise(rig.ctx, x, activation=name)
    np.testing.assert_allclose(rig.get(out), FUNCTIONS[name](exact), rtol=2**-10, atol=5e-7)
    out = ops.elementwise(rig.ctx, rig.put(np.ones_like(values)), activation=name, derivative_at=x)
    np.testing.assert_allclose(rig.get(out), slope(name, exact), rtol=2**-10, atol=2e-6)
    assert np.isnan(
        rig.get(ops.elementwise(rig.ctx, rig.put([[np.nan] * 8], "float16"), activation=name))
    ).all()


@pytest.mark.parametrize("activation", [None, "swish"])
def test_dropout_and_residual(rig, dtype, activation, row_factors):
    lengths, outputs = ([3000, 0, 1, 2100], 1032) if rig.on_gpu else ([30, 0, 1, 21], 40)
    (x, x64), (weight, weight64) = (
        rig.normal(dtype, sum(lengths), 24),
        rig.normal(dtype, outputs, 24, scale=0.2),
    )
    skip, skip64 = rig.normal(dtype, sum(lengths), outputs)
    key = 2**62 + 12345
    dropout = Dropout(0.25, rig.put([key], "int64"), 7, rig.plan(lengths))
    out, _ = ops.linear(rig.ctx, x, weight, activation=activation, dropout=dropout, residual=skip)
    product = FUNCTIONS[activation](x64 @ weight64.T) if activation else x64 @ weight64.T
    rig.assert_close(out, product * row_factors(key, 7, 0.25, lengths, outputs) + skip64, roundings=2)


@pytest.mark.parametrize("width", [5, 48])
@pytest.mark.parametrize("rate", [0.1, 0.75, 1.0])
def test_elementwise_dropout_has_the_defined_bits(rig, width, rate, row_factors):
    ones = rig.put(np.ones((300, width), np.float32))
    out = ops.elementwise(rig.ctx, ones, dropout=Dropout(rate, 99, 3))
    np.testing.assert_allclose(rig.get(out), row_factors(99, 3, rate, [300], width), rtol=1e-7)


@pytest.mark.parametrize("depth", [72, 1096])
@pytest.mark.parametrize("rate", [0.0, 0.1])
@pytest.mark.parametrize("activation", [None, "gelu_erf"])
def test_every_tiling_gives_the_same_bits(gpu_rig, monkeypatch, activation, rate, depth, row_factors):
    """On six processors, so that each block has several tiles, and the widest tiling ends in a half."""
    rig, ctx, lengths, columns = gpu_rig, gpu_rig.ctx, [700, 411], 328
    (x, x64), (bias, bias64) = rig.normal("float16", 1111, depth), rig.normal("float16", columns)
    weight, weight64 = rig.normal("float16", columns, depth, scale=depth**-0.5)
    skip, skip64 = rig.normal("float16", 1111, columns)
    late = {"dropout": Dropout(rate, 99, 3, rig.plan(lengths)), "residual": skip} if rate else {}
    slope_at = {"activation": activation, "preactivation": skip} if activation else {"residual": skip}
    found = set()
    for tiling in product_hopper._TILINGS:
        monkeypatch.setattr(
            product_hopper,
            "_schedule",
            lambda *sizes, t=tiling: product_hopper._schedule_with(t, *sizes[:3], 6),
        )
        out, kept = ops.linear(ctx, x, weight, bias, activation=activation, keep_preactivation=True, **late)
        back = ops.linear_input_gradient(ctx, x, weight, transposed=True, **slope_at)
        found.add((rig.bits(out), kept and rig.bits(kept), rig.bits(back)))
    assert len(found) == 1
    product = x64 @ weight64.T
    exact = FUNCTIONS[activation](product + bias64) if activation else product + bias64
    rig.assert_close(out, exact * row_factors(99, 3, rate, lengths, columns) + skip64 if rate else exact, 3)
    rig.assert_close(back, product * slope(activation, skip64) if activation else product + skip64, 3)


@pytest.mark.parametrize("rows", [700, library.MOST_OWN_ROWS + 1])
def test_weight_layouts_give_the_same_bits(rig, dtype, rows):
    (x, _), (weight, weight64) = rig.normal(dtype, rows, 136), rig.normal(dtype, 72, 136)
    d_out, _ = rig.normal(dtype, rows, 72)
    flipped = rig.put(weight64.T, dtype)
    assert rig.bits(ops.linear(rig.ctx, x, weight)[0]) == rig.bits(
        ops.linear(rig.ctx, x, flipped, transposed=True)[0]
    )
    plain = ops.linear_input_gradient(rig.ctx, d_out, weight)
    assert rig.bits(plain) == rig.bits(ops.linear_input_gradient(rig.ctx, d_out, flipped, transposed=True))
    plain, _ = ops.linear_weight_gradient(rig.ctx, d_out, x)
    other, _ = ops.linear_weight_gradient(rig.ctx, d_out, x, transposed=True)
    np.testing.assert_array_equal(rig.get(plain), rig.get(other).T)


@pytest.mark.parametrize("rows", [100, 3000, library.MOST_OWN_ROWS + 1])
def test_master_weights_get_unrounded_gradients(rig, rows):
    (x, x64), (d_out, d_out64) = rig.normal("float16", rows, 40), rig.normal("float16", rows, 24)
    d_weight, d_bias = ops.linear_weight_gradient(rig.ctx, d_out, x, dtype="float32")
    rig.assert_close(d_weight, d_out64.T @ x64, roundings=4)  # tensor cores truncate as they add
    rig.assert_close(d_bias, d_out64.sum(axis=0))


@pytest.mark.parametrize("rows", [0, 200, 3000])
def test_weight_gradients_of_several_layers_at_once(rig, dtype, rows):
    pairs = [[rig.normal(dtype, rows, width) for width in shape] for shape in ((520, 72), (40, 264), (8, 16))]
    layers = [ops.Dense(d_out, x, transposed=index == 1) for index, ((d_out, _), (x, _)) in enumerate(pairs)]
    results = ops.linear_weight_gradients(rig.ctx, *layers)
    for layer, ((_, d_out), (_, x)), (d_weight, d_bias) in zip(layers, pairs, results, strict=True):
        rig.assert_close(d_weight, x.T @ d_out if layer.transposed else d_out.T @ x)
        rig.assert_close(d_bias, d_out.sum(axis=0))
