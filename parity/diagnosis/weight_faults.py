"""Known faults that amount to using the wrong weights."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from bert_parity.fixtures.scenarios import draws
from bert_parity.parity.core.arrays import Array
from bert_parity.parity.diagnosis.edits import DENSE, RESULT_OF, Fault, Scene, in_weights
from bert_parity.parity.oracle.layer import PROJECTIONS
from bert_parity.parity.oracle.model import NORMS

Weights = Mapping[str, Array]

# Where each of a norm's parameters comes from. None is the gain's initial value, 1.
_NORM_MIX_UPS: dict[str, dict[str, str | None]] = {
    "weight is used as its bias": {"bias": "weight"},
    "weight is used as its bias, and not as its gain": {"bias": "weight", "weight": None},
    "weight and bias are swapped": {"bias": "weight", "weight": "bias"},
}


def transposed(scene: Scene) -> Iterator[Fault]:
    square = DENSE if scene.config.hidden_size == scene.config.intermediate_size else DENSE[:4]
    for modules in (*zip(square), PROJECTIONS, square):
        names = [f"{module}.weight" for module in modules]
        yield in_weights(_say(names, "transposed"), RESULT_OF[modules[0]], partial(_transpose, names))
    for module in DENSE[len(square) :]:
        for rewrite in (_transpose, _reshape):
            detail = f"{module}.weight was reshaped where it had to be transposed"
            yield in_weights(detail, RESULT_OF[module], partial(rewrite, [f"{module}.weight"]))


def qkv_layout(scene: Scene) -> Iterator[Fault]:
    heads = scene.config.num_attention_heads
    rows = np.arange(3 * scene.config.hidden_size).reshape(3, -1)
    # For each mistake, the rows of the stacked weights that end up in Q, in K and in V.
    orders = {}
    for read, stored, shape in (
        ("heads, 3", "3, heads", (heads, 3, -1)),
        ("3, heads", "heads, 3", (3, heads, -1)),
    ):
        detail = f"Q, K and V are read as [{read}, d] from weights laid out as [{stored}, d]"
        orders[detail] = rows.reshape(shape).swapaxes(0, 1).reshape(3, -1)
    for order in itertools.permutations(range(3)):
        moved = [name for position, name in enumerate(PROJECTIONS) if order[position] != position]
        rotated = f"Q, K and V are in the order {listed([PROJECTIONS[index] for index in order])}"
        orders[_say(moved, "swapped") if len(moved) == 2 else rotated] = rows[list(order)]
    for kinds in (("weight", "bias"), ("weight",), ("bias",)):
        for detail, picked in orders.items():
            if (changes := (picked != rows).any(axis=1)).any():
                site = RESULT_OF[PROJECTIONS[int(changes.argmax())]]
                only = "" if len(kinds) == 2 else f", in the {kinds[0]} only"
                yield in_weights(detail + only, site, partial(_pick_rows, kinds, picked))


def bias_missing(_: Scene) -> Iterator[Fault]:
    singly = sorted(RESULT_OF, key=lambda module: module != "ffn_in")
    for modules in (*zip(singly), PROJECTIONS, DENSE[:4], DENSE[4:], DENSE, NORMS, tuple(RESULT_OF)):
        names = [f"{module}.bias" for module in modules]
        yield in_weights(_say(names, "left out"), RESULT_OF[modules[0]], partial(_zero, names))
    for norms in (*zip(NORMS), NORMS):
        owner = norms[0] if len(norms) == 1 else "Each norm"
        for words, sources in _NORM_MIX_UPS.items():
            yield in_weights(f"{owner}'s {words}", RESULT_OF[norms[0]], partial(_mix_up, norms, sources))


def not_loaded(scene: Scene) -> Iterator[Fault]:
    """Only with a dense weight: a norm or a bias at its initial value cannot be told from a missing one."""
    groups = [sorted(scene.unused)]
    for modules in (*zip(DENSE), PROJECTIONS, DENSE[:4], DENSE[4:], DENSE, tuple(RESULT_OF)):
        for kinds in (["weight"], ["weight", "bias"]):
            groups.append([f"{module}.{kind}" for module in modules for kind in kinds])
    for names in groups:
        dense = [module for module in DENSE if f"{module}.weight" in names]
        if dense and scene.initial.keys() >= set(names):
            detail = f"The model computes with initial values for {listed(dense)}, not the loaded ones"
            fault = in_weights(detail, RESULT_OF[dense[0]], partial(_restore, names, scene.initial))
            yield replace(fault, rewrite=None)  # A conversion that does this is recognised in another way.


def fresh_weights(scene: Scene) -> Fault:
    size = scene.config.hidden_size
    initial = {"attention_output.weight": draws.normal(0, "initial", (size, size), 0.02)}
    return next(not_loaded(replace(scene, initial=initial)))


def listed(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"


def _say(names: Sequence[str], what: str) -> str:
    return f"{listed(names)} {'is' if len(names) == 1 else 'are'} {what}"


def _transpose(names: Sequence[str], weights: Weights) -> dict[str, Array]:
    return {name: weights[name].T.reshape(weights[name].shape) for name in names}


def _reshape(names: Sequence[str], weights: Weights) -> dict[str, Array]:
    return {name: weights[name].reshape(weights[name].shape[::-1]).T for name in names}


def _zero(names: Sequence[str], weights: Weights) -> dict[str, Array]:
    return {name: np.zeros_like(weights[name]) for name in names}


def _restore(names: Sequence[str], initial: Weights, weights: Weights) -> dict[str, Array]:
    return {name: initial[name].astype(weights[name].dtype) for name in names}


def _pick_rows(kinds: Sequence[str], picked: np.ndarray, weights: Weights) -> dict[str, Array]:
    result: dict[str, Array] = {}
    for kind in kinds:
        names = [f"{module}.{kind}" for module in PROJECTIONS]
        result.update(zip(names, np.concatenate([weights[name] for name in names])[picked], strict=True))
    return result


def _mix_up(norms: Sequence[str], sources: Mapping[str, str | None], weights: Weights) -> dict[str, Array]:
    return {
        f"{norm}.{kind}": weights[f"{norm}.{source}"] if source else np.ones_like(weights[f"{norm}.{kind}"])
        for norm in norms
        for kind, source in sources.items()
    }
