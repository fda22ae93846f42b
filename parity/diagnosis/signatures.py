"""Faults that no replay repeats exactly, each known by the mark that it leaves on the first wrong tensor."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from bert_parity.fixtures.model.architecture import Architecture, Kind
from bert_parity.fixtures.model.precision import BFLOAT16, FLOAT16
from bert_parity.parity.core.arrays import Array, keep_mantissa, round_to
from bert_parity.parity.core.comparison import root_mean_square
from bert_parity.parity.core.tensors import FORWARD, Key
from bert_parity.parity.diagnosis.edits import Edit, Fault, changed, forward_products, narrowed
from bert_parity.parity.diagnosis.evidence import Evidence, PlacedFault
from bert_parity.parity.diagnosis.faulty_layer import FaultyLayer

Rounding = Callable[[Array], Array]

# Errors from rounding to nearest are as good as random: an unrelated error correlates with them by about
# 1 / sqrt(elements), while roundings in a row share only the early ones with a replay. Cutting digits off
# also shrinks every value, which other faults do too, so there only a close match counts.
_LOOSE_MATCH, _CLOSE_MATCH = 0.35, 0.95
_FORMATS: dict[str, tuple[Rounding, float]] = {
    "10 bits of mantissa (TF32 or float16)": (partial(round_to, precision=FLOAT16), _LOOSE_MATCH),
    "7 bits of mantissa (bfloat16)": (partial(round_to, precision=BFLOAT16), _LOOSE_MATCH),
    "10 bits of mantissa, cut off (TF32)": (partial(keep_mantissa, bits=10, truncate=True), _CLOSE_MATCH),
    "7 bits of mantissa, cut off (bfloat16)": (partial(keep_mantissa, bits=7, truncate=True), _CLOSE_MATCH),
}


def _int8(x: Array, axis: int | None = None) -> Array:
    step = abs(x).max(axis=axis, keepdims=True) / 127
    return np.round(x / step) * step


def _uint8(x: Array) -> Array:
    step = (max(x.max(), 0) - min(x.min(), 0)) / 255
    return np.round(x / step) * step


_INT8_ACTIVATIONS: dict[str, Rounding | None] = {
    "the input, with one scale for the whole batch and its padding": _int8,
    "the input, with one scale and zero point for the whole batch and its padding": _uint8,
    "the input, with a scale for each token": partial(_int8, axis=1),
    "": None,
}
_INT8_WEIGHTS: dict[str, Rounding | None] = {
    "": None,
    "the weight, with one scale": _int8,
    "the weight, with a scale for each output": partial(_int8, axis=0),
}
_BACKWARD_PRODUCTS = ("dx", "dw", "dv", "dp", "dq", "dk")
_OPERANDS = ("left", "right")
_LARGEST_ROUNDING = 0.05
_FEWEST_ELEMENTS = 1000
_AT_THE_LIMIT = 0.05


def rounding_suspects(architecture: Architecture, key: Key) -> Iterator[tuple[Fault, float]]:
    """Roundings that could have spoilt this tensor, each with the correlation that would prove it."""
    for words, (narrow, needed) in _FORMATS.items():
        for what, site, edit in _places_to_round(architecture, key, narrow):
            yield Fault(f"Only {words} are kept in {what}", site, edit, key.direction), needed
    if key.direction != FORWARD:
        return
    for role in architecture.layer_roles_of(Kind.DENSE):
        for words, activations in _INT8_ACTIVATIONS.items():
            for more, weights in _INT8_WEIGHTS.items():
                if activations or weights:
                    what = " and ".join(part for part in (words, more) if part)
                    edit = partial(_quantised, role.name, activations, weights)
                    detail = f"In the {role.name} product, int8 rounds {what}"
                    yield Fault(detail, role.writes, edit, whole_batch=True), _CLOSE_MATCH


def _quantised(
    product: str, left: Rounding | None, right: Rounding | None, layer: FaultyLayer
) -> FaultyLayer:
    for part, rounding in (("left", left), ("right", right)):
        layer = narrowed([product], [part], rounding)(layer) if rounding else layer
    return layer


def _places_to_round(
    architecture: Architecture, key: Key, narrow: Rounding
) -> Iterator[tuple[str, str, Edit]]:
    if key.direction == FORWARD:
        for product, site in forward_products(architecture).items():
            for parts in (_OPERANDS, *zip(_OPERANDS)):
                yield f"the {product} product", site, narrowed([product], parts, narrow)
        yield "the scores", "attention.context", narrowed(["scores"], ["result"], narrow)
        for site in architecture.forward_order[1:]:
            yield site, site, changed(FORWARD, [site], narrow)
    products = tuple(forward_products(architecture)) if key.direction == FORWARD else _BACKWARD_PRODUCTS
    yield "the products", key.name, narrowed(products, _OPERANDS, narrow)
    yield "the products and their results", key.name, narrowed(products, (*_OPERANDS, "result"), narrow)


def matching_rounding(
    evidence: Evidence,
    accepted: Sequence[PlacedFault],
    key: Key,
    suspects: Iterator[tuple[PlacedFault, float]],
) -> PlacedFault | None:
    """The rounding whose errors are those of the target, in size and element by element."""
    error = evidence.residual(accepted, key)
    size = root_mean_square(error)
    if error.size < _FEWEST_ELEMENTS or not 0 < size < _LARGEST_ROUNDING * root_mean_square(
        evidence.seen[key]
    ):
        return None
    best, closest = None, 0.0
    for suspect, needed in suspects:
        effect = error - evidence.residual([*accepted, suspect], key)
        # What all tokens share has few degrees of freedom, and could agree by chance.
        first, second = (array - array.mean(axis=0) for array in (error, effect))
        sizes = root_mean_square(first), root_mean_square(second)
        if sizes[0] / 3 < sizes[1] < sizes[0] * 3:
            correlation = float(np.mean(first * second)) / (sizes[0] * sizes[1])
            if correlation > max(needed, closest + 0.01):
                best, closest = suspect, correlation
        if closest > 0.99:
            break
    return best


def spoils_the_same(evidence: Evidence, faults: Sequence[PlacedFault], key: Key) -> bool:
    """Whether a replay has NaN or infinity where the target has. A few values may lie at the very limit."""
    if key not in evidence.seen:
        return False
    seen, replayed = ~np.isfinite(evidence.seen[key]), ~np.isfinite(evidence.replayed(faults, key))
    return bool(seen.any()) and (seen != replayed).sum() <= _AT_THE_LIMIT * seen.sum()


def matching_dropout(evidence: Evidence, accepted: Sequence[PlacedFault], key: Key) -> PlacedFault | None:
    """Dropout with a mask read off the target: some elements are zero, and the rest larger by 1 / (1 - p)."""
    site = key.name.replace(".residual", ".projection")
    if key.direction != FORWARD or not np.isfinite(evidence.seen[key]).all():
        return None

    def multiplied(factor: Array | float, detail: str = "") -> PlacedFault:
        edit = changed(FORWARD, [site], lambda value: value * factor)
        return PlacedFault("dropout-active", Fault(detail, site, edit), (key.layer,))

    found = evidence.residual([*accepted, multiplied(0.0)], key)
    expected = found - evidence.residual(accepted, key)
    kept = abs(found) > abs(expected) / 2
    if found.shape != evidence.seen[key].shape or not (scale := dropout_scale(found, expected, kept)):
        return None
    factor = np.ones((len(evidence.stack.real), found.shape[1]))
    factor[evidence.stack.real] = kept * scale
    return multiplied(factor, f"Dropout of {1 - 1 / scale:.2g} is applied to {site} in evaluation mode")


def dropout_scale(found: Array, expected: Array, kept: Array) -> float | None:
    """The factor on the kept elements, if it is the 1 / (1 - p) that the share of the others calls for."""
    if kept.all() or not kept.any():
        return None
    scale = float((found * expected)[kept].sum() / (expected * expected)[kept].sum())
    rate = 1 - 1 / scale if scale > 1 else 0.0
    return scale if 0.5 * rate < 1 - kept.mean() < 1.5 * rate else None
