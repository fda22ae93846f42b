"""Known faults in how a block is built: its gate, and where the norms are."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from bert_parity.fixtures.model.architecture import Block, Kind, NormOrder
from bert_parity.parity.core.arrays import Array
from bert_parity.parity.core.tensors import FORWARD
from bert_parity.parity.diagnosis.edits import Fault, LayerUnderTest, changed, in_weights, switched
from bert_parity.parity.diagnosis.faulty_layer import FaultyLayer
from bert_parity.parity.oracle.layer import standardise

EXTRA_FINAL_NORM = "An extra final norm follows the last layer"


def gate(under_test: LayerUnderTest) -> Iterator[Fault]:
    if not under_test.architecture.is_gated:
        return
    block = under_test.architecture.feed_forward
    detail = "The gate's halves are swapped: the activation takes ffn_up, and ffn_gate is the plain factor"
    yield Fault(detail, block.projection.reads, switched(swaps_the_gate=True))
    rows = np.arange(2 * under_test.config.intermediate_size)
    orders = {
        "The gate's halves are swapped: ffn_gate and ffn_up have each other's weights": rows.reshape(2, -1)[
            ::-1
        ],
        "The gate's halves are read as alternate features, the gate's first": rows.reshape(-1, 2).T,
        "The gate's halves are read as alternate features, the gate's second": rows.reshape(-1, 2).T[::-1],
    }
    for detail, picked in orders.items():
        yield in_weights(detail, block.inputs[0].writes, partial(_pick_rows, block, picked))


def _pick_rows(block: Block, picked: np.ndarray, weights: Mapping[str, Array]) -> dict[str, Array]:
    result: dict[str, Array] = {}
    for names in zip(*(role.parameters for role in block.inputs), strict=True):
        result.update(zip(names, np.concatenate([weights[name] for name in names])[picked], strict=True))
    return result


def norm_order(under_test: LayerUnderTest) -> Iterator[Fault]:
    blocks = under_test.architecture.blocks
    if blocks[-1].order is NormOrder.POST:
        for some in (blocks, *reversed(list(zip(blocks)))):
            names = [block.name for block in some]
            detail = f"The norm comes before the {' and '.join(names)} branch (pre-norm)"
            yield Fault(detail, some[0].inputs[0].writes, partial(_reordered, names))
        return
    edit = partial(_reordered, [block.name for block in blocks])
    yield Fault("The norms come after the sums (post-norm), expected before", blocks[0].norm.writes, edit)
    for block in (block for block in blocks if block.order is NormOrder.PRE):
        detail = f"The skip connection around the {block.name} branch starts after the norm, expected before"
        yield Fault(detail, block.skip, partial(_skips_from_the_norm, block))


def _reordered(names: list[str], layer: FaultyLayer) -> FaultyLayer:
    return replace(layer, reordered=layer.reordered.union(names))


def _skips_from_the_norm(block: Block, layer: FaultyLayer) -> FaultyLayer:
    passed: dict[str, Array] = {}

    def tap(direction: str, name: str, value: Array) -> Array:
        if (direction, name) == (FORWARD, block.skip):
            value = passed.get(block.norm.writes, value)
        passed[name] = layer.tap(direction, name, value)
        return passed[name]

    return replace(layer, tap=tap)


def norm_missing(under_test: LayerUnderTest) -> Iterator[Fault]:
    architecture = under_test.architecture
    if final := architecture.final_norm:
        yield Fault("The final norm is missing", final.writes, partial(_without_norm, final.name))
    if architecture.feed_forward.order is NormOrder.PRE:
        for role in architecture.layer_roles_of(Kind.NORM):
            detail = f"The norm before the {role.name.removesuffix('_prenorm')} branch is missing"
            yield Fault(detail, role.writes, partial(_without_norm, role.name))


def _without_norm(name: str, layer: FaultyLayer) -> FaultyLayer:
    return replace(layer, skipped_norms=layer.skipped_norms | {name})


def norm_extra(under_test: LayerUnderTest) -> Iterator[Fault]:
    """Such a norm has no weights in the fixture, so it is as it was made: with gain 1 and bias 0."""
    architecture, config = under_test.architecture, under_test.config
    if architecture.attention.order is NormOrder.NONE:
        detail = "An extra first norm comes before layer 0's attention, whose input is normalised already"
        yield Fault(
            detail, architecture.attention.norm.writes, _with_first_norm, applies=lambda at: not at.layer
        )
    if under_test.is_last:
        site = architecture.final_norm.writes if architecture.final_norm else "output"
        for eps in extra_norms_eps(config.layer_norm_eps):
            edit = changed(FORWARD, [site], partial(_standardised, eps))
            yield Fault(EXTRA_FINAL_NORM, site, edit, applies=lambda at: at.is_last)


def planted_extra_norm(under_test: LayerUnderTest) -> Fault | None:
    """Only in a model whose own stack begins or ends in an unusual way."""
    return next(norm_extra(under_test), None) if under_test.model.final_norm else None


def extra_norms_eps(configured: float) -> tuple[float, ...]:
    """The config's, or the frameworks' default."""
    return tuple(dict.fromkeys((configured, 1e-5)))


def _standardised(eps: float, x: Array) -> Array:
    return standardise(x, eps)[0]


def _with_first_norm(layer: FaultyLayer) -> FaultyLayer:
    block, like = layer.architecture.attention, layer.architecture.feed_forward.norm
    norm = replace(block.norm, has_bias=False)
    return replace(
        layer,
        architecture=replace(layer.architecture, attention=replace(block, norm=norm, order=NormOrder.PRE)),
        weights={**layer.weights, norm.weight: np.ones_like(layer.weights[like.weight])},
        eps={**layer.eps, norm.name: layer.eps[like.name]},
    )
