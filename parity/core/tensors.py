"""The keys of the tensors that are compared, and the order in which a fault would reach them."""

from collections.abc import Sequence
from typing import NamedTuple

from bert_parity.fixtures.model.architecture import parameters_of
from bert_parity.fixtures.model.families import BERT, EVERY_ROLE, modernbert
from bert_parity.fixtures.model.parameters import is_outer, split_name

FORWARD, BACKWARD = "forward", "backward"

# The runs that a trace holds.
CHAIN = "chain"  # The whole stack, from the fixture's input and upstream gradient.
ISOLATED = "isolated"  # Each layer alone, on an input and a gradient that the oracle is given too.
PROBE = "probe"  # The whole stack, forward, rescaled so that each norm's eps matters.
UNTYPED = "untyped"  # A whole model's embeddings, when it is given no token types.
SEGMENTED = "segmented"  # The same on two types, where the fixture has only one.
STIRRED = "stirred"  # A model of any architecture on its own batch, with noise added to its weights.
WEIGHTS = "weights"  # Parameters that the model held in place of the fixture's.
INITIAL = "initial"  # What the parameters that got no gradient held before loading.
# A quantised model's other runs have its rounding taken out. In these it is as it ships.
ROUNDED = "rounded"  # The whole model.
ROUNDED_ALONE = "rounded-alone"  # Each layer alone.
ROUNDED_REPADDED = "rounded-repadded"  # The whole model, with words in place of the trailing padding.
ROUNDED_WEIGHTS = "rounded-weights"  # The values that its integer parameters stand for.
SURVEY = "survey"  # A batch on which a model's other outputs are identified.
PADDED = "padded"  # The same sequences with other padding on their right.
AGAIN = "again"  # The survey once more, in training mode.

# Before the place in a model's result of an output besides its hidden states. POOLED is the [B, H] one.
OTHER_OUTPUT = "returned."
POOLED = f"{OTHER_OUTPUT}pooled"

EMBEDDINGS = -1  # The `layer` of what comes before the encoder. The pooler's is the number of layers.
NO_LAYER = -2  # That of every tensor of a model of any architecture.

QKV = tuple(role.writes for role in BERT.attention.inputs)


def _merged(*orders: Sequence[str]) -> tuple[str, ...]:
    """One order that keeps each of these. A new name goes just before the next one that is known."""
    merged = list(orders[0])
    for order in orders[1:]:
        place = len(merged)
        for name in reversed(order):
            if name in merged:
                place = merged.index(name)
            else:
                merged.insert(place, name)
    return tuple(merged)


_PRE_NORM = modernbert(attention_bias=True, mlp_bias=True, norm_bias=True)
_FINAL_NORM, _RELATIVE_BIAS = EVERY_ROLE["final_norm"], EVERY_ROLE["relative_bias"]

# A key sorts without its model, so one order has to hold for every architecture that has these names.
FORWARD_ORDER = (
    "embeddings.output",
    *_merged(BERT.forward_order, _PRE_NORM.forward_order),
    *("encoder.output", "pooler.output"),
)
BACKWARD_ORDER = (
    *(_FINAL_NORM.writes, *_FINAL_NORM.parameters),
    *_merged(BERT.backward_order, _PRE_NORM.backward_order, (_RELATIVE_BIAS.weight, "attention.branch")),
    "encoder.input",
)
# The embeddings and the pooler each get an upstream gradient of their own.
OUTER_GRADIENTS = (
    *BERT.pooler.parameters,
    BERT.pooler.reads,
    *parameters_of((EVERY_ROLE["embeddings.projection"], BERT.embedding_norm, *BERT.tables)),
    EVERY_ROLE["embeddings.task_type"].weight,
)

# Steps of the oracle that no target shows. A known fault can sit at one.
UNSEEN = frozenset(
    name
    for block in BERT.blocks
    for name in (block.projection.writes, block.skip, block.branch, *block.inner_gradients)
)

_POSITIONS = {
    FORWARD: {name: index for index, name in enumerate(FORWARD_ORDER)},
    BACKWARD: {name: index for index, name in enumerate(BACKWARD_ORDER + OUTER_GRADIENTS)},
}
_WEIGHT_POSITIONS = {
    name: index for index, name in enumerate(_merged(BERT.layer_parameters, _PRE_NORM.layer_parameters))
}
_SHOWN_AS = {BERT.blocks[-1].norm.writes: "output"} | {
    name: block.residual for block in BERT.blocks for name in (block.projection.writes, block.skip)
}


def shown_as(name: str) -> str:
    """The tensor of a trace that stands for a step of the oracle: the step itself, or the next one."""
    return _SHOWN_AS.get(name, name)


class Key(NamedTuple):
    """One tensor. Going backward it is the gradient; a parameter's name going forward is its value."""

    layer: int
    direction: str
    name: str

    @classmethod
    def of_parameter(cls, canonical: str, direction: str, layers: int) -> "Key":
        layer, name = split_name(canonical)
        if layer is None:
            # The relative bias counts with the first layer, and the final norm with the last.
            places = {"embeddings": EMBEDDINGS, _RELATIVE_BIAS.name: 0, _FINAL_NORM.name: layers - 1}
            layer = places.get(name.partition(".")[0], layers)
        return cls(layer, direction, name)

    @property
    def is_other_output(self) -> bool:
        return self.name.startswith(OTHER_OUTPUT)

    @property
    def is_parameter(self) -> bool:
        if self.is_other_output:
            return False
        return self.name.endswith((".weight", ".bias")) or self.name not in _POSITIONS[self.direction]

    @property
    def in_encoder(self) -> bool:
        return self.layer != NO_LAYER and not (is_outer(self.name) or self.is_other_output)

    @property
    def order(self) -> tuple[int, int, int]:
        """Weights first, then up the stack going forward, then down it going backward."""
        positions = _POSITIONS[self.direction]
        position = positions.get(self.name, len(positions))
        if self.direction == BACKWARD:
            return 2, -self.layer, position
        if self.is_parameter:
            return 0, self.layer, _WEIGHT_POSITIONS.get(self.name, 0)
        return 1, self.layer, position

    def __str__(self) -> str:
        name = f"layer {self.layer}, {self.name}" if self.in_encoder else self.name
        return f"{name}, {self.direction}"
