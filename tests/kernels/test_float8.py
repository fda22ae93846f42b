import ml_dtypes
import numpy as np
import pytest
from scipy.special import ndtr

from bert_parity.kernels import ops
from bert_parity.kernels.core.dropout import Dropout
from bert_parity.kernels.ops.weights import Forms


@pytest.fixture
def rig(float8_rig):
    return float8_rig


def e4m3(values):
    return values.astype(np.float32).astype(ml_dtypes.float8_e4m3fn).astype(np.float64)


def stored(rig, buffer):
    return rig.ctx.download(buffer).view(ml_dtypes.float8_e4m3fn).astype(np.float64)


def value_of(rig, rows):
    return stored(rig, rows.values) * rig.get(rows.scales)[:, :1]


def rounded_rows(rig, x):
    rows = ops.empty_float8(rig.ctx, x.shape)
    ops.round_rows(rig.ctx, x, rows)
    return rows


def operands(rig, rows, columns, depth):
    """Tokens of very different sizes, a weight and a bias; and the exact product of the first two."""
    sizes = 2.0 ** rig.random.integers(-6, 2, (rows, 1))
    x = rounded_rows(rig, rig.put(rig.random.standard_normal((rows, depth)) * sizes, "bfloat16"))
    bias, master = (
        rig.normal("bfloat16", columns)[0],
        rig.normal("float32", columns, depth, scale=depth**-0.5)[0],
    )
    copies = ops.allocate_copies(rig.ctx, [master], Forms(None, True), kept=False, bias=bias)
    ops.refresh_copies(rig.ctx, copies.parts, kept=False)
    weight = copies.float8
    return x, weight, bias, value_of(rig, x) @ stored(rig, weight.values).T * rig.get(weight.facts)[0]


@pytest.mark.parametrize("width", [16, 784, 1024, 2064])
def test_rows_are_rounded_alike_alone_and_in_a_norm(rig, width):
    (x, _), (gain, _), sequences = (
        rig.normal("bfloat16", 11, width),
        rig.normal("bfloat16", width),
        rig.plan([5, 4], 2),
    )
    forward, backward = (ops.empty_float8(rig.ctx, x.shape) for _ in range(2))
    out, _, statistics = ops.layer_norm(rig.ctx, x, gain, gain, 1e-5, sequences=sequences, float8=forward)
    options = {"sequences": sequences, "dropout": Dropout(0.1, 1, 0, sequences), "float8": backward}
    d_x = ops.layer_norm_gradient(
        rig.ctx, rig.normal("bfloat16", 11, width, scale=1e-9)[0], x, statistics, gain, **options
    ).x
    for result, rows in ((out, forward), (d_x, backward)):
        exact, (scales, lengths), alone = rig.get(result), rig.get(rows.scales).T, rounded_rows(rig, result)
        assert (rig.bits(rows.values), rig.bits(rows.scales)) == (
            rig.bits(alone.values),
            rig.bits(alone.scales),
        )
        assert np.array_equal(scales[:9], 2 ** (np.floor(np.log2(np.abs(exact[:9]).max(axis=1))) - 7))
        assert np.array_equal(stored(rig, rows.values), e4m3(exact / scales[:, None]))
        np.testing.assert_allclose(lengths, np.linalg.norm(exact, axis=1), rtol=1e-5)


SHAPES = [(1, 16, 16), (70, 208, 144), (300, 768, 1024), (1100, 1536, 256), (4500, 2048, 128)]


@pytest.mark.parametrize(("rows", "columns", "depth"), SHAPES)
def test_a_product_is_that_of_its_rounded_operands(rig, row_factors, rows, columns, depth):
    x, weight, bias, exact = operands(rig, rows, columns, depth)
    residual, skip = rig.normal("bfloat16", rows, columns)
    sizes = np.linalg.norm(exact, axis=1, keepdims=True)
    rig.assert_close(
        rig.get(ops.float8_product(rig.ctx, x, weight).out) / sizes, exact / sizes, dtype="bfloat16"
    )
    found = ops.float8_product(rig.ctx, x, weight, bias, dropout=Dropout(0.1, 3), residual=residual)
    rig.assert_close(found.out, (exact + rig.get(bias)) * row_factors(3, 0, 0.1, [rows], columns) + skip, 2)


@pytest.mark.parametrize(("rows", "columns", "depth"), SHAPES)
def test_an_activation_and_its_gradient_are_written_in_float8(rig, rows, columns, depth):
    x, weight, bias, exact = operands(rig, rows, columns, depth)
    forward = ops.float8_product(rig.ctx, x, weight, bias, activation="gelu_erf")
    rig.assert_close(forward.preactivation, exact + rig.get(bias))
    at = rig.get(forward.preactivation)
    backward = ops.float8_product(
        rig.ctx, x, weight, activation="gelu_erf", derivative_at=forward.preactivation
    )
    slopes = ndtr(at) + at * np.exp(-(at**2) / 2) / np.sqrt(2 * np.pi)
    for found, expected in ((forward, at * ndtr(at)), (backward, exact * slopes)):
        rig.assert_close(found.out, expected, 2)
        errors = np.linalg.norm(value_of(rig, found.float8) - expected, axis=1)
        assert (errors < 2**-4 * np.linalg.norm(expected, axis=1)).all()
    alone = ops.float8_product(rig.ctx, x, weight, bias, activation="gelu_erf", keep=False)
    assert alone.out is alone.preactivation is None
    assert np.array_equal(value_of(rig, alone.float8), value_of(rig, forward.float8))


def test_a_result_at_its_bound_does_not_saturate(rig):
    ones = np.ones((16, 256))
    copies = ops.allocate_copies(rig.ctx, [rig.put(0.997 * ones, "float32")], Forms(None, True), kept=False)
    ops.refresh_copies(rig.ctx, copies.parts, kept=False)
    found = ops.float8_product(
        rig.ctx, rounded_rows(rig, rig.put(ones, "bfloat16")), copies.float8, activation="relu"
    )
    assert (stored(rig, found.float8.values) == 256).all() and (value_of(rig, found.float8) == 256).all()


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_an_overflow_is_not_hidden_and_stays_in_its_row(rig, bad):
    values = np.ones((3, 32))
    values[1, 5] = bad
    _, weight, bias, _ = operands(rig, 3, 32, 32)
    rows = rounded_rows(rig, rig.put(values, "bfloat16"))
    hidden = ops.float8_product(rig.ctx, rows, weight, bias, activation="gelu_erf", keep=False).float8
    finite = np.isfinite(rig.get(ops.float8_product(rig.ctx, hidden, weight).out))
    assert finite[::2].all() and not finite[1].any()


def test_odd_widths_are_refused(host_rig):
    with pytest.raises(ValueError, match="multiples of 16"):
        rounded_rows(host_rig, host_rig.normal("bfloat16", 2, 24)[0])


@pytest.mark.gpu
def test_the_portable_kernels_refuse_it(open_rig):
    for portable in open_rig("cuda-portable"):
        with pytest.raises(RuntimeError, match="needs the kernels of a Hopper card"):
            rounded_rows(portable, portable.normal("bfloat16", 2, 32)[0])
