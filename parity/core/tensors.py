"""The names of the tensors that are compared, and the order in which a fault would reach them."""

from typing import NamedTuple

from bert_parity.fixtures.model.parameters import LAYER_PARAMETERS, split_name

FORWARD, BACKWARD = "forward", "backward"

# The runs that a trace holds.
CHAIN = "chain"  # The whole stack, from the fixture's input and upstream gradient.
ISOLATED = "isolated"  # Each layer alone, on an input and a gradient that the oracle is given too.
PROBE = "probe"  # The whole stack, forward, rescaled so that each norm's eps matters.
UNTYPED = "untyped"  # A whole model's embeddings, when it is given no token types.
SEGMENTED = "segmented"  # The same on two types, where the fixture has only one.
WEIGHTS = "weights"  # Parameters that the model held in place of the fixture's.
INITIAL = "initial"  # What the parameters that got no gradient held before loading.

EMBEDDINGS = -1  # The `layer` of what comes before the encoder. The pooler's is the number of layers.

QKV = ("attention.query", "attention.key", "attention.value")

FORWARD_ORDER = (
    "embeddings.output",
    "input",
    *QKV,
    "attention.context",
    "attention.projection",
    "attention.skip",
    "attention.residual",
    "attention.norm",
    "ffn.preactivation",
    "ffn.activation",
    "ffn.projection",
    "ffn.skip",
    "ffn.residual",
    "ffn.norm",
    "output",
    "encoder.output",
    "pooler.output",
)


def _parameters(*modules: str) -> list[str]:
    return [f"{module}.{kind}" for module in modules for kind in ("weight", "bias")]


BACKWARD_ORDER = (
    "output",
    "ffn.norm",
    "ffn.residual",
    *_parameters("ffn_norm"),
    "ffn.skip",
    "ffn.projection",
    "ffn.activation",
    *_parameters("ffn_out"),
    "ffn.preactivation",
    *_parameters("ffn_in"),
    "ffn.branch",
    "attention.norm",
    "attention.residual",
    *_parameters("attention_norm"),
    "attention.skip",
    "attention.projection",
    "attention.context",
    *_parameters("attention_output"),
    "attention.scores",
    *QKV,
    *_parameters("query", "key", "value"),
    "attention.branch",
    "input",
    "encoder.input",
)

# A whole model's, each end from an upstream gradient of its own.
END_GRADIENTS = (
    *_parameters("pooler"),
    "pooler.input",
    *_parameters("embeddings.norm"),
    *(f"embeddings.{table}.weight" for table in ("word", "position", "token_type")),
)

# Steps of the oracle that no target shows. A known fault can sit at one.
UNSEEN = frozenset(
    {f"{block}.{step}" for block in ("attention", "ffn") for step in ("projection", "skip", "branch")}
    | {"attention.scores"}
)

_POSITIONS = {
    FORWARD: {name: index for index, name in enumerate(FORWARD_ORDER)},
    BACKWARD: {name: index for index, name in enumerate(BACKWARD_ORDER + END_GRADIENTS)},
}


class Key(NamedTuple):
    """One tensor. Going backward it is the gradient; a parameter's name going forward is its value."""

    layer: int
    direction: str
    name: str

    @classmethod
    def of_parameter(cls, canonical: str, direction: str, layers: int) -> "Key":
        layer, name = split_name(canonical)
        if layer is None:
            layer = EMBEDDINGS if name.startswith("embeddings.") else layers
        return cls(layer, direction, name)

    @property
    def is_parameter(self) -> bool:
        return self.name.endswith((".weight", ".bias")) or self.name not in _POSITIONS[self.direction]

    @property
    def in_encoder(self) -> bool:
        return not self.name.startswith(("embeddings.", "pooler."))

    @property
    def order(self) -> tuple[int, int, int]:
        """Weights first, then up the stack going forward, then down it going backward."""
        positions = _POSITIONS[self.direction]
        position = positions.get(self.name, len(positions))
        if self.direction == BACKWARD:
            return 2, -self.layer, position
        if self.is_parameter:
            return 0, self.layer, LAYER_PARAMETERS.index(self.name) if self.name in LAYER_PARAMETERS else 0
        return 1, self.layer, position

    def __str__(self) -> str:
        name = f"layer {self.layer}, {self.name}" if self.in_encoder else self.name
        return f"{name}, {self.direction}"
