"""Known faults that show only on large values: a step whose inner values leave the dtype's range."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from bert_parity.fixtures.model.architecture import Kind
from bert_parity.fixtures.model.precision import Precision
from bert_parity.parity.core.arrays import Array
from bert_parity.parity.diagnosis.edits import Fault, LayerUnderTest, narrowed, switched
from bert_parity.parity.diagnosis.faulty_layer import FaultyLayer


def in_softmax(under_test: LayerUnderTest) -> Iterator[Fault]:
    precision, context = under_test.precision, under_test.architecture.attention.projection.reads
    # A sum that is kept from zero turns 0 / 0 into 0.
    for smallest_sum in (0.0, 1e-30):
        yield Fault(
            f"Softmax does not subtract the largest score, so its powers leave {precision.name}'s range",
            context,
            switched(normalise=partial(_plain_softmax, precision, smallest_sum)),
        )
    edit = narrowed(["scores"], ["result"], partial(_in_range, precision))
    yield Fault(f"Q Kᵀ overflows {precision.name} before it is scaled", context, edit)


def in_norm(under_test: LayerUnderTest) -> Iterator[Fault]:
    precision, norms = under_test.precision, under_test.architecture.layer_roles_of(Kind.NORM)
    limit = partial(_in_range, precision)
    variances: dict[str, Callable[[Array], Array]] = {
        "squares": lambda x: _mean(limit((x - _mean(x)) ** 2)),
        "sum of squares": lambda x: limit(_mean((x - _mean(x)) ** 2) * x.shape[-1]) / x.shape[-1],
        "squares, taken before the mean is subtracted": lambda x: _mean(limit(x * x)) - limit(_mean(x) ** 2),
    }

    def edit(name: str, variance: Callable[[Array], Array], layer: FaultyLayer) -> FaultyLayer:
        return replace(
            layer, unit={**layer.unit, name: lambda x, eps: (x - _mean(x)) / np.sqrt(variance(x) + eps)}
        )

    for role in norms:
        for words, variance in variances.items():
            detail = f"LayerNorm overflows {precision.name} in its {words}"
            yield Fault(detail, role.writes, partial(edit, role.name, variance))


def _plain_softmax(precision: Precision, smallest_sum: float, scores: Array) -> Array:
    powers = _in_range(precision, np.exp(scores))
    total = _in_range(precision, powers.sum(axis=-1, keepdims=True))
    return powers / np.maximum(total, _in_range(precision, np.asarray(smallest_sum, scores.dtype)))


def _in_range(precision: Precision, x: Array) -> Array:
    """Infinite above the dtype's range, and rounded where it is too small to keep all its digits."""
    inside = (abs(x) <= precision.largest) & (abs(x) >= precision.smallest_normal)
    return np.where(inside, x, precision.store(x).astype(x.dtype))


def _mean(x: Array) -> Array:
    return x.mean(axis=-1, keepdims=True)
