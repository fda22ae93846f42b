"""How much error a tensor may have. docs/tolerances.md explains the rule and shows the margins."""

import math
from collections.abc import Mapping
from dataclasses import replace

import ml_dtypes

from bert_parity.parity.arrays import Array, numpy_dtype, unit_roundoff
from bert_parity.parity.oracle.arithmetic import SEQUENTIAL_SUM
from bert_parity.parity.tensors import BACKWARD, Key
from bert_parity.parity.trace import Header
from bert_parity.parity.verdict.comparison import Allowance, Expected, differ, root_mean_square

OVERALL_FACTOR = 3.0
WORST_FACTOR = 5.0  # The largest of many errors varies more from run to run than their mean does.
RELATIVE_ROUNDOFFS = 2.0
_WORST_OF_MANY = 4.0  # In deviations.
# Two honest implementations err independently, so their difference is this much larger than either error.
BETWEEN_TARGETS = math.sqrt(2)

# The gradient whose rows are summed for each bias's.
_TERMS = {
    "query.bias": "attention.query",
    "key.bias": "attention.key",
    "value.bias": "attention.value",
    "attention_output.bias": "attention.residual",
    "attention_norm.bias": "attention.norm",
    "ffn_in.bias": "ffn.preactivation",
    "ffn_out.bias": "ffn.residual",
    "ffn_norm.bias": "output",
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
    return Expected(exact, allowance, magnitude)


def summed_terms(key: Key, exact: Mapping[Key, Array]) -> float:
    """For a bias's gradient, the root of the sum of its squared terms. The key bias's cancel entirely."""
    if key.direction != BACKWARD or key.name not in _TERMS:
        return 0.0
    if (rows := exact.get(key._replace(name=_TERMS[key.name]))) is not None:
        return root_mean_square(rows) * math.sqrt(len(rows))
    # A reference model may not show the terms. The query's are of the same size, and do not cancel.
    twin = exact.get(key._replace(name="query.bias")) if key.name == "key.bias" else None
    return 0.0 if twin is None else root_mean_square(twin)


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
    error = SEQUENTIAL_SUM * unit_roundoff(header.dtype) * math.sqrt(tokens) * expected.magnitude
    atol = math.hypot(allowance.atol, WORST_FACTOR * _WORST_OF_MANY * error)
    return replace(
        expected, allowance=Allowance(allowance.rtol, atol, math.hypot(allowance.rms, OVERALL_FACTOR * error))
    )


def expect_weight(value: Array, dtype: str) -> Expected:
    """A parameter may have been rounded either way on its way into the dtype, and no more."""
    smallest = float(ml_dtypes.finfo(numpy_dtype(dtype)).smallest_subnormal)
    return Expected(value, Allowance(2 * unit_roundoff(dtype), smallest), root_mean_square(value))
