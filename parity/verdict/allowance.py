"""How much error a tensor may have. docs/tolerances.md explains the rule and shows the margins."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from bert_parity.fixtures.model.architecture import Architecture, Kind, Role
from bert_parity.fixtures.model.families import BERT
from bert_parity.fixtures.model.precision import CHECKED, FLOAT32, Precision
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.parity.core.arrays import Array
from bert_parity.parity.core.comparison import Allowance, Expected, differ, root_mean_square
from bert_parity.parity.core.tensors import BACKWARD, FORWARD, Key, shown_as
from bert_parity.parity.core.trace import Header
from bert_parity.parity.oracle.arithmetic import SEQUENTIAL_SUM
from bert_parity.parity.oracle.layer import standardise

OVERALL_FACTOR = 3.0
WORST_FACTOR = 5.0  # The largest of many errors varies more from run to run than their mean does.
RELATIVE_ROUNDOFFS = 2.0
_WORST_OF_MANY = 4.0  # In deviations.
# Two honest implementations err independently, so their difference is this much larger than either error.
BETWEEN_TARGETS = math.sqrt(2)


def expect(exact: Array, honest: Array, precision: Precision, terms: float = 0.0) -> Expected:
    """The allowance for `exact`, from the error that `honest` made in computing it in `precision`.

    `terms` is the size that a sum would have if its terms did not cancel.
    """
    error = differ(honest, exact)
    return allow(exact, error.rms, error.excess, precision, terms)


def allow(exact: Array, rms: float, worst: float, precision: Precision, terms: float = 0.0) -> Expected:
    """`expect`, from the honest error's root mean square and its largest element."""
    magnitude, roundoff = root_mean_square(exact), precision.unit_roundoff
    floor = roundoff * max(magnitude, terms) + precision.smallest
    allowance = Allowance(
        RELATIVE_ROUNDOFFS * roundoff, WORST_FACTOR * worst + floor, OVERALL_FACTOR * rms + floor
    )
    return Expected(exact, allowance, magnitude, rms)


def expect_in_layer(
    key: Key,
    exact: Mapping[Key, Array],
    honest: Array,
    precision: Precision,
    earlier: Mapping[Key, Expected],
    architecture: Architecture = BERT,
) -> Expected:
    """`expect`, with floors for a parameter's gradient from the terms that it sums.

    `exact` has the layer's tensors, and `earlier` what was measured of those that come before this one.
    """
    if key.direction != BACKWARD or not (role := architecture.owner(key.name)) or role.kind is Kind.TABLE:
        return expect(exact[key], honest, precision)
    # A parameter's gradient is a sum over tokens: of the gradient at its module's output for a bias, and
    # of that times the module's input for a weight.
    factors = [key._replace(name=shown_as(role.writes)), Key(key.layer, FORWARD, role.reads)]
    factors = factors[: 1 if key.name == role.bias else 2]
    if not all(factor in exact for factor in factors):
        # A reference model may not show the terms. The key bias's cancel; the query's are alike and do not.
        twin = exact.get(key._replace(name="query.bias")) if key.name == "key.bias" else None
        expected = expect(exact[key], honest, precision, 0.0 if twin is None else root_mean_square(twin))
        return _with_peak(
            expected, 0.0, expected.honest_error / (expected.magnitude or math.inf) * (twin is None)
        )
    rows = exact[factors[0]]
    typical = root_mean_square(rows) * math.sqrt(len(rows)) if key.name == role.bias else 0.0
    inherited = [
        item.honest_error / item.magnitude for item in map(earlier.get, factors) if item and item.magnitude
    ]
    summing = SEQUENTIAL_SUM * FLOAT32.unit_roundoff * math.sqrt(len(rows))
    relative = math.hypot(*inherited, summing, precision.unit_roundoff / 2)
    peak = _largest_terms(role, *(exact[factor] for factor in factors))
    expected = _with_peak(expect(exact[key], honest, precision, typical), peak, relative)
    if role.kind is Kind.NORM and key.name == role.weight and factors[0] in earlier:
        # The next norm all but cancels an outlying feature's gradient, but not the error in that gradient,
        # which this sum then multiplies by the outlier.
        largest_column = _largest_terms(role, standardise(exact[factors[1]], 1e-30)[0])
        return _with_room_for(expected, earlier[factors[0]].honest_error * largest_column)
    return expected


def expect_sum(shares: Sequence[Expected], honest: Array, precision: Precision) -> Expected:
    """For the gradient of a parameter that several layers share, from what is expected of each layer's share.

    `honest` is the sum of the honest shares.
    """
    total = expect(sum(share.value for share in shares), honest, precision)
    own, parts = total.allowance, [share.allowance for share in shares]
    atol = max(own.atol, math.hypot(*(part.atol for part in parts)))
    rms = max(own.rms or 0.0, math.hypot(*(part.rms or 0.0 for part in parts)))
    peak = math.hypot(*(share.peak for share in shares))
    return replace(total, allowance=Allowance(own.rtol, atol, rms), peak=peak)


def _largest_terms(role: Role, gradient: Array, x: Array | None = None) -> float:
    """The root of the sum of squared terms, in the element of a parameter's gradient where it is largest."""
    squares = gradient * gradient
    if x is None:
        return math.sqrt(float(squares.sum(axis=0).max()))
    if role.kind is Kind.NORM:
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
    peak = max(terms, float(abs(expected.value).max()))
    return replace(_with_room_for(expected, relative_error * peak), peak=peak)


def _with_room_for(expected: Expected, error: float) -> Expected:
    """So that both measures allow one element whose honest error is about this large."""
    allowance, floor = expected.allowance, WORST_FACTOR * error
    if not math.isfinite(floor + allowance.atol):
        return expected
    rms = max(allowance.rms or 0.0, floor / math.sqrt(expected.value.size))
    return replace(expected, allowance=Allowance(allowance.rtol, max(allowance.atol, floor), rms))


def for_target(
    expected: Expected, key: Key, header: Header, tokens: int, fixture: Fixture | None = None
) -> Expected:
    """PyTorch's LayerNorm on a CPU keeps the running sums of its parameters' gradients in the model's dtype.

    In half precision that error outweighs all others. It is allowed for that one case, and for no other.
    """
    precision = CHECKED[header.dtype]
    norm_gradient = key.direction == BACKWARD and key.name.endswith(("norm.weight", "norm.bias"))
    # Around our fused layers, the embeddings that a check watches are still the framework's own.
    stock_on_cpu = (header.backend if key.in_encoder else header.device) == "cpu"
    if not (norm_gradient and header.framework == "torch" and stock_on_cpu and precision.is_narrow):
        return expected
    allowance = expected.allowance
    assert allowance.rms is not None
    # Where all sequences share one upstream gradient, a bias sums equal terms, which all round the same way.
    equal = len(fixture.mask) if fixture and fixture.call.layout == "expanded" and "bias" in key.name else 1
    relative = SEQUENTIAL_SUM * precision.unit_roundoff * math.sqrt(tokens * equal)
    worst = WORST_FACTOR * relative * max(_WORST_OF_MANY * expected.magnitude, expected.peak)
    overall = max(OVERALL_FACTOR * relative * expected.magnitude, worst / math.sqrt(expected.value.size))
    wider = Allowance(allowance.rtol, math.hypot(allowance.atol, worst), math.hypot(allowance.rms, overall))
    return replace(expected, allowance=wider)


def expect_weight(value: Array, precision: Precision) -> Expected:
    """A parameter may have been rounded either way on its way into the dtype, and no more."""
    return Expected(
        value, Allowance(2 * precision.unit_roundoff, precision.smallest), root_mean_square(value)
    )
