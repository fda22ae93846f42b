"""KnownFault faults that amount to using the wrong weights."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from bert_parity.fixtures.model.architecture import Architecture, Kind, Role, parameters_of
from bert_parity.fixtures.scenarios import draws
from bert_parity.parity.core.arrays import Array
from bert_parity.parity.diagnosis.edits import Fault, LayerUnderTest, in_weights

Weights = Mapping[str, Array]

# Where each of a norm's parameters comes from. None is the gain's initial value, 1.
_NORM_MIX_UPS: dict[str, dict[str, str | None]] = {
    "weight is used as its bias": {"bias": "weight"},
    "weight is used as its bias, and not as its gain": {"bias": "weight", "weight": None},
    "weight and bias are swapped": {"bias": "weight", "weight": "bias"},
}


def transposed(under_test: LayerUnderTest) -> Iterator[Fault]:
    architecture = under_test.architecture
    dense, shapes = architecture.layer_roles_of(Kind.DENSE), architecture.layer_shapes(under_test.config)
    square = [role for role in dense if len(set(shapes[role.weight])) == 1]
    for roles in (*zip(square), architecture.attention.inputs, square):
        names = [role.weight for role in roles]
        yield in_weights(_say(names, "transposed"), roles[0].writes, partial(_transpose, names))
    for role in (role for role in dense if role not in square):
        for rewrite in (_transpose, _reshape):
            detail = f"{role.weight} was reshaped where it had to be transposed"
            yield in_weights(detail, role.writes, partial(rewrite, [role.weight]))


def qkv_layout(under_test: LayerUnderTest) -> Iterator[Fault]:
    heads, roles = under_test.config.num_attention_heads, under_test.architecture.attention.inputs
    qkv = [role.name for role in roles]
    rows = np.arange(3 * under_test.config.hidden_size).reshape(3, -1)
    # For each mistake, the rows of the stacked weights that end up in Q, in K and in V.
    orders = {}
    for read, stored, shape in (
        ("heads, 3", "3, heads", (heads, 3, -1)),
        ("3, heads", "heads, 3", (3, heads, -1)),
    ):
        detail = f"Q, K and V are read as [{read}, d] from weights laid out as [{stored}, d]"
        orders[detail] = rows.reshape(shape).swapaxes(0, 1).reshape(3, -1)
    for order in itertools.permutations(range(3)):
        moved = [name for position, name in enumerate(qkv) if order[position] != position]
        rotated = f"Q, K and V are in the order {listed([qkv[index] for index in order])}"
        orders[_say(moved, "swapped") if len(moved) == 2 else rotated] = rows[list(order)]
    has_bias = roles[0].has_bias
    for kinds in (("weight", "bias"), ("weight",), ("bias",)) if has_bias else [("weight",)]:
        for detail, picked in orders.items():
            if (changes := (picked != rows).any(axis=1)).any():
                site = roles[int(changes.argmax())].writes
                only = "" if len(kinds) == 2 or not has_bias else f", in the {kinds[0]} only"
                yield in_weights(detail + only, site, partial(_pick_rows, qkv, kinds, picked))


def bias_missing(under_test: LayerUnderTest) -> Iterator[Fault]:
    architecture = under_test.architecture
    every = [role for role in architecture.layer_roles if role.has_bias]
    norms = [role for role in every if role.kind is Kind.NORM]
    # The first suspect is the one that `blind-spots` plants.
    singly = sorted(every, key=lambda role: role not in architecture.feed_forward.inputs)
    for roles in (*zip(singly), *_dense_groups(architecture), norms, every):
        if names := [role.bias for role in roles if role.has_bias]:
            yield in_weights(_say(names, "left out"), roles[0].writes, partial(_zero, names))
    for roles in (*zip(norms), norms) if norms else ():
        owner = roles[0].name if len(roles) == 1 else "Each norm"
        for words, sources in _NORM_MIX_UPS.items():
            mix_up = partial(_mix_up, [role.name for role in roles], sources)
            yield in_weights(f"{owner}'s {words}", roles[0].writes, mix_up)


def not_loaded(under_test: LayerUnderTest) -> Iterator[Fault]:
    """Only with a dense weight: a norm or a bias at its initial value cannot be told from a missing one."""
    architecture, initial = under_test.architecture, under_test.initial
    dense, groups = architecture.layer_roles_of(Kind.DENSE), [sorted(under_test.unused)]
    for roles in (*zip(dense), *_dense_groups(architecture), architecture.layer_roles):
        groups += [[role.weight for role in roles], list(parameters_of(roles))]
    for names in groups:
        if (stale := [role for role in dense if role.weight in names]) and initial.keys() >= set(names):
            modules = listed([role.name for role in stale])
            detail = f"The model computes with initial values for {modules}, not the loaded ones"
            fault = in_weights(detail, stale[0].writes, partial(_restore, names, initial))
            yield replace(fault, rewrite=None)  # `conversion` finds this in the loaded weights by itself.


def _dense_groups(architecture: Architecture) -> list[Sequence[Role]]:
    """Dense modules that one line of code could get wrong together."""
    by_block = ((*block.inputs, block.projection) for block in architecture.blocks)
    return [architecture.attention.inputs, *by_block, architecture.layer_roles_of(Kind.DENSE)]


def fresh_weights(under_test: LayerUnderTest) -> Fault:
    size = under_test.config.hidden_size
    initial = {"attention_output.weight": draws.normal(0, "initial", (size, size), 0.02)}
    return next(not_loaded(replace(under_test, initial=initial)))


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


def _pick_rows(
    qkv: Sequence[str], kinds: Sequence[str], picked: np.ndarray, weights: Weights
) -> dict[str, Array]:
    result: dict[str, Array] = {}
    for kind in kinds:
        names = [f"{module}.{kind}" for module in qkv]
        result.update(zip(names, np.concatenate([weights[name] for name in names])[picked], strict=True))
    return result


def _mix_up(norms: Sequence[str], sources: Mapping[str, str | None], weights: Weights) -> dict[str, Array]:
    return {
        f"{norm}.{kind}": weights[f"{norm}.{source}"] if source else np.ones_like(weights[f"{norm}.{kind}"])
        for norm in norms
        for kind, source in sources.items()
    }
