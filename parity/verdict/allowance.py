"""How much error a tensor may have. docs/tolerances.md explains the rule and shows the margins."""

import math
from collections.abc import Mapping
from dataclasses import replace

import ml_dtypes

from bert_parity.parity.core.arrays import Array, numpy_dtype, unit_roundoff
from bert_parity.parity.core.comparison import Allowance, Expected, differ, root_mean_square
from bert_parity.parity.core.tensors import BACKWARD, FORWARD, Key
from bert_parity.parity.core.trace import Header
from bert_parity.parity.oracle.arithmetic import SEQUENTIAL_SUM
from bert_parity.parity.oracle.layer import standardise

OVERALL_FACTOR = 3.0
WORST_FACTOR = 5.0  # The largest of many errors varies more from run to run than their mean does.
RELATIVE_ROUNDOFFS = 2.0
_WORST_OF_MANY = 4.0  # In deviations.
# Two honest implementations err independently, so their difference is this much larger than either error.
BETWEEN_TARGETS = math.sqrt(2)

# A parameter's gradient is a sum over tokens: of the gradient at its module's output for a bias, and of
# that times the module's input for a weight.
_TERMS = {
    "query": ("attention.query", "input"),
    "key": ("attention.key", "input"),
    "value": ("attention.value", "input"),
    "attention_output": ("attention.residual", "attention.context"),
    "attention_norm": ("attention.norm", "attention.residual"),
    "ffn_in": ("ffn.preactivation", "attention.norm"),
    "ffn_out": ("ffn.residual", "ffn.activation"),
    "ffn_norm": ("output", "ffn.residual"),
    "embeddings.norm": ("embeddings.output", "embeddings.sum"),
    "pooler": ("pooler.preactivation", "pooler.input"),
}


def expect(exact: Array, honest: Array, dtype: str, terms: float = 0.0) -> Expected:
    """The allowance for `exact`, from the error that `honest` made in computing it in `dtype`.

    `terms` is the size that a sum would have if its terms did not cancel.
    """
    magnitude, roundoff = root_mean_square(exact), unit_roundoff(dtype)
    error = differ(honest, exact)
    smallest = float(ml_dtypes.finfo(numpy_dtype(dtype)).smallest_subnormal)
    floor = roundoff * max(magnitude, terms) + smallest
    allowance = Allowance(
        RELATIVE_ROUNDOFFS * roundoff, WORST_FACTOR * error.excess + floor, OVERALL_FACTOR * error.rms + floor
    )
    return Expected(exact, allowance, magnitude, error.rms)


def expect_in_layer(
    key: Key, exact: Mapping[Key, Array], honest: Array, dtype: str, earlier: Mapping[Key, Expected]
) -> Expected:
    """`expect`, with floors for a parameter's gradient from the terms that it sums.

    `exact` has the layer's tensors, and `earlier` what was measured of those that come before this one.
    """
    module, _, kind = key.name.rpartition(".")
    if key.direction != BACKWARD or module not in _TERMS or kind not in ("weight", "bias"):
        return expect(exact[key], honest, dtype)
    factors = [key._replace(name=_TERMS[module][0]), Key(key.layer, FORWARD, _TERMS[module][1])]
    factors = factors[: 1 if kind == "bias" else 2]
    if not all(factor in exact for factor in factors):
        # A reference model may not show the terms. The key bias's cancel; the query's are alike and do not.
        twin = exact.get(key._replace(name="query.bias")) if key.name == "key.bias" else None
        expected = expect(exact[key], honest, dtype, 0.0 if twin is None else root_mean_square(twin))
        return _with_peak(
            expected, 0.0, expected.honest_error / (expected.magnitude or math.inf) * (twin is None)
        )
    rows = exact[factors[0]]
    typical = root_mean_square(rows) * math.sqrt(len(rows)) if kind == "bias" else 0.0
    inherited = [
        item.honest_error / item.magnitude for item in map(earlier.get, factors) if item and item.magnitude
    ]
    summing = SEQUENTIAL_SUM * unit_roundoff("float32") * math.sqrt(len(rows))
    relative = math.hypot(*inherited, summing, unit_roundoff(dtype) / 2)
    peak = _largest_terms(module, *(exact[factor] for factor in factors))
    return _with_peak(expect(exact[key], honest, dtype, typical), peak, relative)


def _largest_terms(module: str, gradient: Array, x: Array | None = None) -> float:
    """The root of the sum of squared terms, in the element of a parameter's gradient where it is largest."""
    squares = gradient * gradient
    if x is None:
        return math.sqrt(float(squares.sum(axis=0).max()))
    if module.endswith("norm"):
        return math.sqrt(float((squares * standardise(x, 1e-30)[0] ** 2).sum(axis=0).max()))
    # It is in the row of the largest gradients or the column of the largest inputs, or near enough.
    inputs = x * x
    row, column = (array[:, int(array.sum(axis=0).argmax())] for array in (squares, inputs))
    return math.sqrt(max(float((row @ inputs).max()), float((column @ squares).max())))


def _with_peak(expected: Expected, terms: float, relative_error: float) -> Expected:
    """Allow the largest element the error that its terms lead one to expect.

    In trained models one outlying feature can carry most of a gradient's error. The honest run's error is
    then a single draw, which may be near zero by luck. Without outliers this floor changes little.
    """
    allowance, peak = expected.allowance, max(terms, float(abs(expected.value).max()))
    floor = WORST_FACTOR * relative_error * peak
    if not math.isfinite(floor + allowance.atol):
        return expected
    rms = max(allowance.rms or 0.0, floor / math.sqrt(expected.value.size))
    return replace(expected, allowance=Allowance(allowance.rtol, max(allowance.atol, floor), rms), peak=peak)


def for_target(expected: Expected, key: Key, header: Header, tokens: int) -> Expected:
    """PyTorch's LayerNorm on a CPU keeps the running sums of its parameters' gradients in the model's dtype.

    In half precision that error outweighs all others. It is allowed for that one case, and for no other.
    """
    norm_gradient = key.direction == BACKWARD and key.name.endswith(("norm.weight", "norm.bias"))
    if (
        not norm_gradient
        or (header.framework, header.backend) != ("torch", "cpu")
        or header.dtype == "float32"
    ):
        return expected
    allowance = expected.allowance
    assert allowance.rms is not None
    relative = SEQUENTIAL_SUM * unit_roundoff(header.dtype) * math.sqrt(tokens)
    worst = WORST_FACTOR * relative * max(_WORST_OF_MANY * expected.magnitude, expected.peak)
    overall = max(OVERALL_FACTOR * relative * expected.magnitude, worst / math.sqrt(expected.value.size))
    wider = Allowance(allowance.rtol, math.hypot(allowance.atol, worst), math.hypot(allowance.rms, overall))
    return replace(expected, allowance=wider)


def expect_weight(value: Array, dtype: str) -> Expected:
    """A parameter may have been rounded either way on its way into the dtype, and no more."""
    smallest = float(ml_dtypes.finfo(numpy_dtype(dtype)).smallest_subnormal)
    return Expected(value, Allowance(2 * unit_roundoff(dtype), smallest), root_mean_square(value))
