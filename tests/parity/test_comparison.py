import numpy as np
import pytest

from bert_parity.fixtures.model.precision import FLOAT16
from bert_parity.parity.core.arrays import round_to
from bert_parity.parity.core.comparison import Allowance, Expected, root_mean_square
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.tensors import BACKWARD, CHAIN, FORWARD, Key
from bert_parity.parity.core.trace import Header, MemoryTrace
from bert_parity.parity.oracle.model import Oracle
from bert_parity.parity.pipeline.encoder import EncoderWorkload
from bert_parity.parity.pipeline.stages import assess
from bert_parity.parity.reports.text import describe
from bert_parity.parity.verdict.allowance import expect, expect_in_layer, for_target

KEY = Key(0, FORWARD, "output")
VALUES = np.random.default_rng(0).normal(size=(300, 500))  # More than one chunk.


def passes(actual, expected):
    with np.errstate(all="ignore"):
        return expected.compare(CHAIN, KEY, actual).passed


def in_float16():
    return expect(VALUES, round_to(VALUES, FLOAT16), FLOAT16)


@pytest.mark.parametrize("seed", range(20))
def test_the_deciding_element_gives_the_verdict_of_assert_allclose_on_all(seed):
    actual = VALUES + np.random.default_rng(seed).normal(size=VALUES.shape) * 2.3e-4
    assert passes(actual, Expected(VALUES, Allowance(1e-4, 1e-3), 1)) == np.allclose(
        actual, VALUES, 1e-4, 1e-3
    )


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_never_passes_even_against_itself(value):
    spoilt = VALUES.copy()
    spoilt[-1, 7] = value
    generous = Allowance(1e9, 1e9)
    assert not passes(spoilt, Expected(VALUES, generous, 1))
    assert not passes(spoilt, Expected(spoilt, generous, 1))


def test_empty_and_misshapen_arrays_never_pass():
    assert not passes(VALUES[:0], Expected(VALUES[:0], Allowance(1, 1), 1))
    assert not passes(np.ones(1), Expected(np.ones(5), Allowance(1, 1), 1))


def test_one_wrong_element_fails_though_the_overall_error_is_small():
    actual, expected = VALUES.copy(), in_float16()
    actual[250, 3] += 0.05
    comparison = expected.compare(CHAIN, KEY, actual)
    assert comparison.difference.rms < expected.allowance.rms and not comparison.passed
    assert np.unravel_index(comparison.difference.index, VALUES.shape) == (250, 3)


def test_a_small_error_everywhere_fails_though_each_element_is_close():
    actual, expected = VALUES + 3e-3, in_float16()
    np.testing.assert_allclose(actual, VALUES, expected.allowance.rtol, expected.allowance.atol)
    assert not passes(actual, expected)
    assert passes(actual, expected.overridden(None, 1e-2))


def test_a_sum_that_cancels_is_allowed_the_rounding_of_its_terms():
    zero, noise = np.zeros(64), np.full(64, 5 * FLOAT16.unit_roundoff)
    assert passes(noise, expect(zero, zero, FLOAT16, terms=10))
    assert not passes(noise, expect(zero, zero, FLOAT16))


def test_an_outlying_feature_is_allowed_its_error_though_the_honest_run_was_lucky():
    key = Key(0, BACKWARD, "ffn_norm.bias")

    def allowance(outlier):
        rows = VALUES * np.where(np.arange(500) == 7, outlier, 1)
        exact = {Key(0, BACKWARD, "output"): rows, key: rows.sum(axis=0)}
        honest = round_to(round_to(rows, FLOAT16).sum(axis=0), FLOAT16).astype(np.float64)
        honest[7] = exact[key][7]
        measured = expect(exact[key], honest, FLOAT16, root_mean_square(rows) * np.sqrt(300)).allowance
        return expect_in_layer(key, exact, honest, FLOAT16, {}).allowance, measured

    floored, measured = allowance(1)
    assert floored == measured
    floored, measured = allowance(1000)
    assert measured.atol < FLOAT16.unit_roundoff * 1000 * np.sqrt(300) < floored.atol


@pytest.mark.parametrize(
    ("framework", "backend", "name", "wider"),
    [
        ("torch", "cpu", "ffn_norm.bias", True),
        ("torch", "cpu", "ffn_in.bias", False),
        ("torch", "numpy", "ffn_norm.bias", False),
        ("torch", "cuda", "ffn_norm.bias", False),
    ],
)
def test_running_sums_in_half_precision_are_allowed_to_one_kernel_alone(framework, backend, name, wider):
    header, expected = Header("", "", "float16", framework=framework, backend=backend), in_float16()
    assert (
        for_target(expected, Key(0, BACKWARD, name), header, 100).allowance != expected.allowance
    ) == wider


@pytest.mark.parametrize("with_output", [False, True])
def test_a_trace_without_the_output_or_its_gradient_is_an_error(small, with_output):
    oracle = Oracle(small)
    tensors = {Key(2, FORWARD, "encoder.output"): oracle.output()} if with_output else {}
    trace = MemoryTrace(Header("hollow", small.content_hash, "float32"), {CHAIN: tensors})
    report = assess(EncoderWorkload(small, Settings()), lambda: {"hollow": trace})
    assert (report.exit_status, report.targets[0].status) == (2, "error")
    assert "compared nothing" in describe(report)
