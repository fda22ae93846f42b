"""Known faults in what attention knows of positions: the rotation, the window and the relative bias."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bert_parity.fixtures.model.architecture import Architecture
from bert_parity.fixtures.model.precision import BFLOAT16, FLOAT16, Precision
from bert_parity.parity.core.arrays import Array, round_to
from bert_parity.parity.core.results import Finding
from bert_parity.parity.diagnosis.edits import Edit, Fault, FittedFault, LayerUnderTest, in_weights, switched
from bert_parity.parity.diagnosis.faulty_layer import FaultyLayer, Rotation
from bert_parity.parity.oracle.arithmetic import Exact
from bert_parity.parity.oracle.positions import (
    MAX_DISTANCE,
    distance_buckets,
    relative_buckets,
    rotary_angles,
    rotate_halves,
)

_CONTEXT = "attention.context"
_USUAL_THETAS = (1e4, 1.6e5, 1e3, 1e5, 1e6, 5e5, 2e4)
_USUAL_TABLE_LENGTHS = tuple(2**power for power in range(4, 12))


def _rebuilt(**changes: Any) -> Edit:
    return lambda layer: replace(layer, architecture=replace(layer.architecture, **changes))


def _rotated(detail: str, **changes: Any) -> Fault:
    return Fault(detail, _CONTEXT, switched(rotation=Rotation(**changes)))


def rotary_pairing(under_test: LayerUnderTest) -> Iterator[Fault]:
    if under_test.architecture.rotary_theta is None:
        return
    turns = {
        "The rotation pairs neighbouring features, 2m and 2m + 1; expected m and m + d/2": _neighbours,
        "The rotation pairs neighbouring features, but its angles are laid out in halves": partial(
            _mismatched, _swap_neighbours, lambda angles: np.tile(angles, 2)
        ),
        "The rotation pairs the halves, but its angles are laid out for neighbours": partial(
            _mismatched, _swap_halves, lambda angles: np.repeat(angles, 2, axis=-1)
        ),
        "The rotation turns each pair the wrong way": lambda x, angles, count: rotate_halves(
            x, -angles, count
        ),
    }
    for detail, turn in turns.items():
        yield _rotated(detail, turn=turn)
    if under_test.head_size % 4 == 0:
        yield _rotated("The rotation covers only the first half of each head", turn=_half_of_the_head)


def _neighbours(x: Array, angles: Array, arithmetic: Exact) -> Array:
    order = np.arange(x.shape[-1]).reshape(-1, 2).T.ravel()
    return rotate_halves(x[..., order], angles, arithmetic)[..., np.argsort(order)]


def _mismatched(
    swap: Callable[[Array], Array], spread: Callable[[Array], Array], x: Array, angles: Array, count: Exact
) -> Array:
    cos, sin = (count.rounded(function(spread(angles))) for function in (np.cos, np.sin))
    return count.rounded(count.rounded(x * cos) + count.rounded(swap(x) * sin))


def _swap_halves(x: Array) -> Array:
    first, second = np.split(x, 2, axis=-1)
    return np.concatenate([-second, first], axis=-1)


def _swap_neighbours(x: Array) -> Array:
    return np.stack([-x[..., 1::2], x[..., ::2]], axis=-1).reshape(x.shape)


def _half_of_the_head(x: Array, angles: Array, arithmetic: Exact) -> Array:
    turned, kept = np.split(x, 2, axis=-1)
    return np.concatenate([rotate_halves(turned, angles[:, ::2], arithmetic), kept], axis=-1)


def rotary_theta(under_test: LayerUnderTest) -> Iterator[FittedFault | Fault]:
    model = under_test.model
    thetas = [theta for theta in (model.rotary_theta, model.local and model.local.rotary_theta) if theta]
    for expected in dict.fromkeys(thetas):
        reasons = {
            **dict.fromkeys(thetas, " (that of the other kind of layer)"),
            math.sqrt(expected): " (its exponent is -m/d, not -2m/d)",
            expected**2: " (its exponent is -4m/d, not -2m/d)",
        }

        def at(theta: float, expected: float = expected, reasons: dict[float, str] = reasons) -> Fault:
            return Fault(
                f"The rotation's theta is {theta:.7g}{reasons.get(theta, '')}, expected {expected:.7g}",
                _CONTEXT,
                _rebuilt(rotary_theta=theta),
                applies=lambda layer: layer.architecture.rotary_theta == expected,
            )

        usual = dict.fromkeys(theta for theta in (*_USUAL_THETAS, *reasons) if theta != expected)
        yield FittedFault(at, tuple(usual), lambda theta: theta > 1)
    for precision in (FLOAT16, BFLOAT16) if thetas else ():
        detail = f"The rotation's frequencies were rounded to {precision.name}; keep them in float32"
        yield _rotated(detail, angles=partial(_from_rounded_frequencies, precision))


def _from_rounded_frequencies(
    precision: Precision, positions: Array, size: int, theta: float, dtype: type
) -> Array:
    frequencies = round_to(rotary_angles(np.ones(1), size, theta, np.float32), precision)
    return positions.astype(dtype)[:, None] * frequencies.astype(dtype)


def rotary_positions(under_test: LayerUnderTest) -> Iterator[FittedFault | Fault]:
    """Moving all positions by the same amount changes nothing, so that is no fault."""
    if under_test.architecture.rotary_theta is None:
        return

    def both(detail: str, change: Callable[[Array], Array]) -> Fault:
        return _rotated(detail, of_queries=change, of_keys=change)

    yield both("Queries and keys are not rotated, or all by the same position", np.zeros_like)
    yield _rotated("Only the queries are rotated", of_keys=np.zeros_like)
    yield _rotated("Only the keys are rotated", of_queries=np.zeros_like)
    for shift in (1, -1, 2, -2):
        side = "ahead of" if shift > 0 else "behind"
        detail = f"The keys' rotary positions are {abs(shift)} {side} the queries'"
        yield _rotated(detail, of_keys=partial(np.add, shift))
    yield _rotated("Rotary positions count the real tokens, expected the columns", skips_padding=True)
    yield Fault("The rotation ignores the given position_ids", _CONTEXT, switched(position_ids=None))
    yield Fault("The values are rotated too", _CONTEXT, switched(attention=_with_rotated_values))
    yield _rotated("The rotation takes each head's index for its position", by_head=True)
    for length in _USUAL_TABLE_LENGTHS:
        yield both(f"Rotary positions start again from 0 every {length} tokens", lambda at, n=length: at % n)  # type: ignore[misc]
        yield both(f"Rotary positions stop at {length - 1}", partial(np.minimum, length - 1))
    yield FittedFault(
        lambda factor: both(f"Rotary positions are multiplied by {factor:.4g}", partial(np.multiply, factor)),
        (0.5, 2.0, 0.25),
        lambda factor: factor > 0.01,
    )


def _with_rotated_values(layer: FaultyLayer, q: Array, k: Array, v: Array) -> Array:
    turned = []
    for sequence, rows in enumerate(np.split(v, np.cumsum(layer.lengths)[:-1])):
        if len(rows):
            heads = rows.reshape(len(rows), layer.heads, -1).swapaxes(0, 1)
            turned.append(layer.rotated(heads, heads, sequence)[0].swapaxes(0, 1).reshape(rows.shape))
    return replace(layer, attention=None).attend(q, k, np.concatenate(turned))


def _is_local(layer: LayerUnderTest) -> bool:
    return layer.architecture.window is not None


def _is_global(layer: LayerUnderTest) -> bool:
    return not _is_local(layer)


def window_missing(under_test: LayerUnderTest) -> Iterator[Fault]:
    if local := under_test.model.local:
        detail = (
            f"The sliding window is missing: each token sees all others, expected {local.window} on each side"
        )
        yield Fault(detail, _CONTEXT, _rebuilt(window=None), applies=_is_local)


def window_size(under_test: LayerUnderTest) -> Iterator[Fault]:
    if (local := under_test.model.local) is None:
        return
    right, half, double = local.window, local.window // 2, 2 * local.window
    off_by_one = [(right + a, right + b) for a in (-1, 1, 0) for b in (-1, 1, 0)]
    others = [(each, each) for each in (double, double - 1, double + 1, half, right - 2, right + 2)]
    for before, after in dict.fromkeys([*off_by_one, *others, (right, 0), (0, right)]):
        if (before, after) != (right, right) and min(before, after) >= 0:
            seen = f"{before} on each side" if before == after else f"{before} before it and {after} after"
            how = "is off by one" if (before, after) in off_by_one else "has the wrong size"
            detail = f"The sliding window {how}: each token sees {seen}, expected {right} on each side"
            yield Fault(detail, _CONTEXT, switched(sees=partial(_between, before, after)), applies=_is_local)

    def among_real_tokens(layer: FaultyLayer, sequence: int) -> np.ndarray:
        return abs(_differences(layer.token_numbers(sequence))) <= right

    detail = "The sliding window counts the real tokens, expected the columns"
    yield Fault(detail, _CONTEXT, switched(sees=among_real_tokens), applies=_is_local)


def _between(before: int, after: int, layer: FaultyLayer, sequence: int) -> np.ndarray:
    return (layer.offsets(sequence) >= -before) & (layer.offsets(sequence) <= after)


def _differences(positions: np.ndarray) -> np.ndarray:
    return positions - positions[:, None]


def window_layers(under_test: LayerUnderTest) -> Iterator[Fault]:
    model = under_test.model
    if (local := model.local) is None:
        return
    wrong = "The sliding window is in the wrong layers"
    edit = _rebuilt(window=local.window)
    yield Fault(f"{wrong}: this one has it, and should be global", _CONTEXT, edit, applies=_is_global)
    if local.rotary_theta != model.rotary_theta:
        edit = _rebuilt(window=local.window, rotary_theta=local.rotary_theta)
        detail = f"{wrong}: this one has it, with its theta, and should be global"
        yield Fault(detail, _CONTEXT, edit, applies=_is_global)
        edit = _rebuilt(window=None, rotary_theta=model.rotary_theta)
        detail = "This layer should have the sliding window, and is global, in its theta too"
        yield Fault(detail, _CONTEXT, edit, applies=_is_local)


def window_pattern(findings: Sequence[Finding], model: Architecture) -> dict[Finding, str]:
    """The cause of each layer's lost window, which one layer alone cannot tell.

    It is missing if no layer has it. It is in the wrong layers if a global one has it.
    """
    local = model.local.layers if model.local else frozenset()
    moved = [finding for finding in findings if finding.cause in ("window-missing", "window-layers")]
    lost = [finding for finding in moved if finding.key.layer in local]
    if len(lost) < len(moved):
        return dict.fromkeys(lost, "window-layers")
    return dict.fromkeys(lost, "window-missing") if {item.key.layer for item in lost} == local else {}


def bias_buckets(under_test: LayerUnderTest) -> Iterator[Fault]:
    if under_test.architecture.relative_bias is None:
        return
    # From each key's position less its query's, and the number of buckets.
    rules: dict[str, Callable[[Array, int], Array]] = {
        "have their two directions exchanged": lambda offsets, count: relative_buckets(-offsets, count),
        "ignore the direction": lambda offsets, count: distance_buckets(abs(offsets), count // 2),
        "ignore the direction, and use the whole table": lambda offsets, n: distance_buckets(abs(offsets), n),
        "are a decoder's, for earlier keys only": lambda offsets, n: distance_buckets((-offsets).clip(0), n),
        "count a token as later than itself": lambda offsets, count: (
            relative_buckets(offsets, count) + count // 2 * (offsets == 0)
        ),
        "are clipped distances, with no logarithm": lambda offsets, count: (
            abs(offsets).clip(max=count // 2 - 1) + count // 2 * (offsets > 0)
        ),
        "are clipped offsets, with no logarithm": lambda offsets, n: (offsets + n // 2).clip(0, n - 1),
        "round their logarithm up, expected down": partial(_rounded_logarithm, np.ceil),
        "round their logarithm to the nearest, expected down": partial(_rounded_logarithm, np.round),
        "are those of a table half as large": lambda offsets, count: relative_buckets(offsets, count // 2),
    }
    for shift in (1, -1):
        rules[f"are of the offset {'plus' if shift > 0 else 'less'} 1"] = partial(_shifted, shift)
    for distance in (16, 32, 64, 256, 512, 1024):
        rule = partial(relative_buckets, max_distance=distance)
        rules[f"reach a distance of {distance}, expected {MAX_DISTANCE}"] = rule
    for words, rule in rules.items():  # type: ignore[assignment]
        yield Fault(
            f"The relative bias's buckets {words}", _CONTEXT, switched(bucketing=partial(_by_offset, rule))
        )

    def among_real_tokens(layer: FaultyLayer, sequence: int, count: int) -> np.ndarray:
        return relative_buckets(_differences(layer.token_numbers(sequence)), count)

    detail = "The relative bias's buckets count the real tokens, expected the columns"
    yield Fault(detail, _CONTEXT, switched(bucketing=among_real_tokens))


def _by_offset(rule: Callable[[Array, int], Array], layer: FaultyLayer, sequence: int, count: int) -> Array:
    return rule(layer.offsets(sequence), count)


def _shifted(shift: int, offsets: Array, count: int) -> Array:
    return relative_buckets(offsets + shift, count)


def _rounded_logarithm(to_whole: Callable[[Array], Array], offsets: Array, count: int) -> Array:
    exact, distances = count // 4, abs(offsets)
    steps = exact * np.log(distances.clip(exact) / exact) / math.log(MAX_DISTANCE / exact)
    far = (exact + to_whole(steps.round(6)).astype(int)).clip(max=2 * exact - 1)
    return np.where(distances < exact, distances, far) + 2 * exact * (offsets > 0)


def relative_bias(under_test: LayerUnderTest) -> Iterator[Fault]:
    if (role := under_test.architecture.relative_bias) is None:
        return
    scale = 1 / math.sqrt(under_test.head_size)
    tables: dict[str, Callable[[Array], Array]] = {
        "The relative bias is not added": np.zeros_like,
        "The relative bias is added before the scores are scaled, expected after": lambda table: (
            table * scale
        ),
        "The relative bias is subtracted": np.negative,
        "The relative bias's table is read as [heads, buckets]": lambda table: (
            table.reshape(-1, len(table)).T
        ),
    }
    for detail, change in tables.items():
        yield in_weights(detail, _CONTEXT, lambda weights, f=change: {role.weight: f(weights[role.weight])})  # type: ignore[misc]
