"""A layer as a quantised model computes it, on the host.

Its scales are measured on the whole batch, so unlike the oracle's other layers it computes the padding too.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bert_parity.fixtures.model.architecture import Role
from bert_parity.fixtures.model.precision import Precision, Quantisation
from bert_parity.parity.core.arrays import Array
from bert_parity.parity.oracle.arithmetic import Exact
from bert_parity.parity.oracle.layer import Layer, Saved
from bert_parity.parity.oracle.model import Oracle

_HIDDEN = -1e30  # A score that gives its key no weight, and leaves a row of such scores finite.


class _Quantised(Exact):
    def __init__(self, scheme: Quantisation, modules: Collection[str], precision: Precision) -> None:
        self._scheme, self._modules, self._precision = scheme, modules, precision

    def rounded(self, value: Array) -> Array:
        value = self._precision.store(value).astype(self.dtype)
        return self._scheme.rounded(value) if self._scheme.everywhere else value

    def product(self, site: str, left: Array, right: Array) -> Array:
        scheme, is_dense = self._scheme, site in self._modules
        if not is_dense and not scheme.products:
            return left @ right
        result = scheme.rounded(left) @ (right if is_dense else scheme.rounded(right))
        return scheme.rounded(result) if scheme.static else result


@dataclass(frozen=True)
class _PaddedLayer(Layer):
    mask: np.ndarray = field(kw_only=True)
    scheme: Quantisation = field(kw_only=True)

    def norm(self, role: Role, x: Array, saved: Saved) -> Array:
        """In a QDQ graph, all that read a product's operand get it rounded: the residual sum too."""
        y = super().norm(role, x, saved)
        return self.scheme.rounded(y) if self.scheme.static else y

    def softmax(self, scores: Array, sequence: int) -> Array:
        return super().softmax(np.where(self.mask[sequence], scores, _HIDDEN), sequence)


def quantised_layer(
    oracle: Oracle, index: int, scheme: Quantisation, stored: Mapping[str, np.ndarray], alone: bool
) -> Layer:
    """It takes all B x S rows. `stored` has its quantised parameters, by their short names."""
    layer, mask = oracle.layer(index, alone=alone), oracle.fixture.mask == 1
    changes: dict[str, Any] = {
        "weights": {**layer.weights, **{name: array.astype(np.float64) for name, array in stored.items()}},
        "columns": [np.arange(mask.shape[1])] * len(mask),
        "arithmetic": _Quantised(scheme, {name.removesuffix(".weight") for name in stored}, oracle.precision),
    }
    return _PaddedLayer(**vars(layer) | changes, mask=mask, scheme=scheme)
