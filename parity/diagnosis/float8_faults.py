"""Known faults in the scales of FP8 products. One in a backward pass is a `gradient-scale`."""

from collections.abc import Iterator, Sequence
from functools import partial

from bert_parity.fixtures.model.architecture import Role
from bert_parity.parity.diagnosis.edits import Fault, FittedFault, LayerUnderTest, narrowed


def wrong_scale(under_test: LayerUnderTest) -> Iterator[FittedFault]:
    if not under_test.precision.scaled_operands:
        return
    for block in reversed(under_test.architecture.blocks):
        # A block's input modules may be one product, or one each.
        for roles in dict.fromkeys((block.inputs, *zip(block.inputs), (block.projection,))):
            yield FittedFault(partial(_multiplied, roles), (2.0, 0.5), lambda factor: factor > 1e-3)
            yield FittedFault(partial(_saturated, roles), (1.0, 0.25, 4.0), lambda limit: limit > 1e-6)


def _multiplied(roles: Sequence[Role], factor: float) -> Fault:
    names = [role.name for role in roles]
    detail = f"The FP8 product of {', '.join(names)} is {factor:.3g} times what it should be"
    return Fault(detail, roles[0].writes, narrowed(names, ["result"], lambda product: product * factor))


def _saturated(roles: Sequence[Role], limit: float) -> Fault:
    names = [role.name for role in roles]
    detail = f"The input of {', '.join(names)} saturates at {limit:.3g}: its FP8 scale is stale or too small"
    return Fault(detail, roles[0].writes, narrowed(names, ["left"], lambda x: x.clip(-limit, limit)))
