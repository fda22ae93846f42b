"""What the reference's measurements allow each tensor."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from bert_parity.fixtures.model.precision import Precision
from bert_parity.parity.core.comparison import Expected, root_mean_square
from bert_parity.parity.core.tensors import BACKWARD, Key
from bert_parity.parity.core.trace import Tensors
from bert_parity.parity.generic.measuring import error_name
from bert_parity.parity.verdict.allowance import allow

_VANISHING = 4.0  # A gradient within so many of its own errors of zero is zero in theory.
_FEW = 3.0  # The error of n numbers is known to within 1 + _FEW / n.


class Expectations:
    """The tensors of one case of the reference's trace."""

    def __init__(self, trace: Tensors, case: str, precision: Precision) -> None:
        self._trace, self._case, self._precision = trace, case, precision
        self._errors: Mapping[str, Sequence[float]] = trace.header.details["errors"].get(case, {})
        gradients = [errors for name, errors in self._errors.items() if name.startswith(BACKWARD)]
        self._largest = np.max(gradients, axis=0).tolist() if gradients else [0.0, 0.0]
        self.keys = trace.keys(case)

    def value(self, key: Key) -> np.ndarray:
        return self._trace.read(self._case, key)

    def vanishes(self, key: Key, value: np.ndarray) -> bool:
        """Such as a key bias's gradient, whose terms cancel, and more exactly in some code than in other."""
        rms = self._errors.get(error_name(key), (0.0, 0.0))[0]
        return key.direction == BACKWARD and root_mean_square(value) <= _VANISHING * rms

    def of(self, key: Key, value: np.ndarray) -> Expected:
        """`value` is the tensor, or those of its elements that are compared."""
        errors = self._largest if self.vanishes(key, value) else self._errors.get(error_name(key), (0.0, 0.0))
        doubt = 1 + _FEW / max(int(np.count_nonzero(value)), 1)
        rms, worst = (error * doubt if math.isfinite(error) else math.inf for error in errors)
        return allow(value, rms, worst, self._precision)
