"""Known faults in which a layer uses what another call left behind."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from bert_parity.parity.core.tensors import BACKWARD
from bert_parity.parity.diagnosis.edits import Fault, LayerUnderTest, OtherCall, switched
from bert_parity.parity.diagnosis.faulty_layer import FaultyLayer, hide
from bert_parity.parity.oracle.layer import Saved


def in_layer(under_test: LayerUnderTest) -> Iterator[Fault]:
    if (other := under_test.other_call) is None:
        return
    architecture = under_test.architecture
    edit = switched(masking=lambda _, sequence: hide(other.mask[sequence]))
    yield Fault("The mask is that of another call", architecture.attention.projection.reads, edit)
    # What forward saves, under which names, and the first gradient that is computed from it.
    groups: list[tuple[str, Sequence[str], str]] = []
    for block in reversed(architecture.blocks):
        inputs, projection = block.inputs, block.projection
        groups += [
            (block.residual, [block.norm.name], block.residual),
            (projection.reads, [projection.name], projection.weight),
            *((role.writes, [role.writes], inputs[0].writes) for role in inputs),
            (
                " and ".join(role.writes for role in inputs),
                [role.writes for role in inputs],
                inputs[0].writes,
            ),
            (inputs[0].reads, [role.name for role in inputs], inputs[0].weight),
        ]
    groups.append(("tensors", [name for _, names, _ in groups for name in names], groups[0][2]))
    for words, names, site in groups:
        detail = f"Backward reads the {words} of a later forward pass, which overwrote its own"
        yield Fault(detail, site, switched(stale=partial(_saved, other, names)), BACKWARD)


def _saved(other: OtherCall, names: Sequence[str], layer: FaultyLayer) -> Saved:
    saved, rows = other.saved(layer.arithmetic.dtype is np.float32), layer.rows
    return {name: saved[name][rows] for name in names}
