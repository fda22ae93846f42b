"""Finding a checkpoint's parameters among a graph's constants, by their values.

An exporter may transpose a matrix, or put several side by side.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from bert_parity.fixtures.model.precision import Precision
from bert_parity.parity.runners.shipped.program import Arrays, is_real

Name = TypeVar("Name", bound=Hashable)

_SAMPLE = 512  # Elements, on which most pairs are ruled out.
_SIDE_BY_SIDE = 3
# Rounding to nearest leaves half a step. At the ends of the range a rounded zero point may leave a whole one.
_HALF_STEP, _WHOLE_STEP = 0.502, 1.01
# A matrix's largest element is at least 63 steps from zero, even in a reduced range of 7 bits.
_FEWEST_STEPS = 48


class Part(NamedTuple):
    """Some rows of a constant, or of its transpose."""

    constant: str
    transposed: bool
    start: int
    shape: tuple[int, ...]

    @property
    def region(self) -> tuple[str, int]:
        """The same for a square matrix and its transpose."""
        return self.constant, self.start

    def of(self, arrays: Arrays) -> np.ndarray:
        """A view."""
        array = np.atleast_1d(arrays[self.constant].squeeze())
        return (array.T if self.transposed else array)[self.start : self.start + self.shape[0]]


def parts(constants: Arrays, like: np.ndarray) -> Iterator[Part]:
    """Those that could hold this parameter."""
    wanted = np.atleast_1d(like.squeeze()).shape
    for name, array in constants.items():
        shape = array.squeeze().shape if is_real(array) else ()
        for transposed in (False, True) if len(shape) == 2 else (False,) if shape else ():
            rows, *rest = shape[::-1] if transposed else shape
            if tuple(rest) == wanted[1:] and rows % wanted[0] == 0 and rows <= _SIDE_BY_SIDE * wanted[0]:
                yield from (Part(name, transposed, start, wanted) for start in range(0, rows, wanted[0]))


def before_rounding(
    constants: Arrays, steps: Arrays, parameters: Mapping[Name, np.ndarray]
) -> tuple[dict[str, np.ndarray], dict[Name, np.ndarray]]:
    """The quantised constants with the parameters that they are roundings of, and those parameters as stored.

    A constant that is no parameter's rounding stays as it is, and so shows as a wrong weight.
    """
    quantised = {name: constants[name] for name in steps if _uses_its_range(constants[name], steps[name])}
    restored = {name: array.astype(np.float32) for name, array in quantised.items()}
    stored: dict[Name, np.ndarray] = {}
    errors: dict[Part, float] = {}
    for name, parameter in parameters.items():
        for part in parts(quantised, parameter):
            held, value = part.of(quantised), parameter.reshape(part.shape)
            if _is_nearest(held, part.of(steps), value):
                stored[name] = held.reshape(parameter.shape)
                if (error := float(abs(held - value).mean())) < errors.get(part, np.inf):
                    part.of(restored)[...], errors[part] = value, error
    return restored, stored


class Differing(NamedTuple):
    """
    Attributes:
        altered: What stands for a parameter, and mostly equals it.
        replaced: What is left over in a parameter's shape, and so may stand for it.
        missing: The parameters that are not stored as they are, and not altered either.
    """

    altered: dict[str, np.ndarray]
    replaced: dict[str, np.ndarray]
    missing: list[str]


def holding(constants: Arrays, parameter: np.ndarray, precision: Precision) -> Iterator[Part]:
    """The parts that equal this parameter."""
    for part in parts(constants, parameter):
        held, value = part.of(constants), parameter.reshape(part.shape)
        if _close(_sample(held), _sample(value), precision).all() and _close(held, value, precision).all():
            yield part


def exchanged(
    constants: Arrays, pairs: Sequence[tuple[np.ndarray, np.ndarray]], precision: Precision
) -> dict[str, np.ndarray] | None:
    """The constants that change if the second of each pair of parameters takes the place of the first.

    None if one that changes is not stored as it is, or cannot be told from one that stays.
    """
    changed: dict[str, np.ndarray] = {}
    changing: dict[tuple[str, int], bool] = {}
    for old, new in pairs:
        differs, found = not np.array_equal(old, new), list(holding(constants, old, precision))
        if (differs and not found) or any(
            changing.setdefault(part.region, differs) != differs for part in found
        ):
            return None
        for part in found if differs else ():
            changed.setdefault(part.constant, constants[part.constant].copy())
            part.of(changed)[...] = precision.store(new).reshape(part.shape)
    return changed


def differing(constants: Arrays, parameters: Arrays, precision: Precision) -> Differing:
    found = {name: list(holding(constants, item, precision)) for name, item in parameters.items()}
    taken = {part.region for equal in found.values() for part in equal}
    turned = [part.transposed for equal in found.values() for part in equal if len(part.shape) == 2]
    usually_transposed = 2 * sum(turned) > len(turned)
    result = Differing({}, {}, [])
    for name, parameter in ((name, item) for name, item in parameters.items() if not found[name]):
        spare = [part for part in parts(constants, parameter) if part.region not in taken]
        if not spare:
            result.missing.append(name)
            continue
        likeness = {part: _likeness(_sample(part.of(constants)), _sample(parameter)) for part in spare}
        best = max(
            sorted(spare, key=lambda part: part.transposed != usually_transposed), key=likeness.__getitem__
        )
        taken.add(best.region)
        held = best.of(constants).reshape(parameter.shape)
        # Zeros and ones prove nothing: an exporter drops them, and has its own.
        if np.ptp(parameter) and _close(held, parameter, precision).mean() > 0.5:
            result.altered[name] = held
        else:
            result.replaced[name] = held
            result.missing.append(name)
    return result


def _close(held: np.ndarray, value: np.ndarray, precision: Precision) -> np.ndarray:
    # A conversion to half precision may lift the smallest values off zero.
    limit = 2 * precision.unit_roundoff * abs(value) + precision.smallest_normal
    return abs(held.astype(np.float32) - value) <= limit


def _likeness(held: np.ndarray, value: np.ndarray) -> float:
    """Their cosine, or 0 where that could be chance."""
    held, value = held.astype(np.float64), value.astype(np.float64)
    cosine = float(held @ value / (np.linalg.norm(held) * np.linalg.norm(value) or 1.0))
    return cosine if cosine > 0.5 else 0.0


def _sample(array: np.ndarray) -> np.ndarray:
    return array.flat[:: array.size // _SAMPLE | 1]


def _is_nearest(held: np.ndarray, steps: np.ndarray, value: np.ndarray) -> bool:
    if not (abs(_sample(held) - _sample(value)) <= _WHOLE_STEP * abs(_sample(steps))).all():
        return False
    return bool((abs(held - value) <= np.where(_at_an_end(held), _WHOLE_STEP, _HALF_STEP) * abs(steps)).all())


def _at_an_end(held: np.ndarray) -> np.ndarray:
    """The extremes of each row, which include those of the whole."""
    return (held == held.min(axis=-1, keepdims=True)) | (held == held.max(axis=-1, keepdims=True))


def _uses_its_range(values: np.ndarray, steps: np.ndarray) -> bool:
    """Whether a matrix's scale is no coarser than its values call for."""
    return values.ndim < 2 or not values.any() or float((abs(values) / abs(steps)).max()) >= _FEWEST_STEPS
