"""All that a model does between packing its input and padding its outputs, as a list of operations."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from bert_parity.encoders.core.operation import Bridge, Operation, Tensor
from bert_parity.encoders.layer.packing import Plan
from bert_parity.encoders.layer.stack import cast, relayed

FUSED_QKV = (0, *[1] * 12)
"""`Step.arguments` of an `EncoderLayer`: no mask, and twelve parameters."""
SEPARATE_QKV = (0, 3, 3, *[1] * 10)
"""The same with the query's, key's and value's weights, then their biases, in place of the first two."""
ORIGINS = -1
"""Among `Step.arguments`, it stands for the origins of the rows."""
ABSENT = -2
"""It stands for None: a bias, a norm or a table that the model lacks."""
POSITIONS = (1, ORIGINS)
"""The further arguments of a layer whose form needs positions. The first is the relative bias's table."""


Order = tuple[int | None, ...]
"""For each parameter that steps take, its place in a list that has each once, or None if it is absent.
Empty where they take that list as it is."""


def distinct(parameters: Sequence[Tensor | None]) -> tuple[list[Tensor], Order]:
    found = {id(tensor): tensor for tensor in parameters if tensor is not None}
    places = {identity: place for place, identity in enumerate(found)}
    return list(found.values()), tuple([places.get(id(tensor)) for tensor in parameters])


def in_order(parameters: Sequence[Tensor], order: Order) -> Sequence[Tensor | None]:
    """The inverse of `distinct`."""
    return [None if place is None else parameters[place] for place in order] if order else parameters


class Step(NamedTuple):
    """An operation that takes rows, their sequence table and then parameters."""

    operation: Operation
    arguments: tuple[int, ...]
    """For each of those further inputs, how many parameters are joined to make it. 0 stands for the mask."""
    training: bool = False
    """It is given the dropout key."""

    def run(
        self,
        bridge: Bridge,
        x: Tensor,
        table: Tensor,
        parameters: Iterator[Tensor],
        key: Any,
        mask: Tensor | None = None,
        origins: Tensor | None = None,
        relay: list[Tensor] | None = None,
    ) -> Tensor:
        others = {0: mask, ORIGINS: origins, ABSENT: None}
        groups = [
            [next(parameters) for _ in range(count)] if count > 0 else [others[count]]
            for count in self.arguments
        ]
        joined = iter(bridge.join([group for group in groups if len(group) > 1]))
        inputs = [next(joined) if len(group) > 1 else group[0] for group in groups]
        return relayed(bridge, self.operation, (x, table, *inputs), key if self.training else None, relay)


@dataclass(frozen=True, eq=False)
class Body:
    """Its scripts are found by its identity, so keep one for as long as it describes the model.

    Its parameters come as one flat list, in the order of its steps unless `order` says otherwise.
    """

    layers: tuple[Step, ...]
    width: int
    output_dtype: str
    every_layer: bool = False
    """Every layer's output is returned, and not only the last."""
    embeddings: Step | None = None
    pooler: Step | None = None
    replays: bool = True
    """False if a step needs its framework, and not just any bridge."""
    final_norm: Step | None = None
    order: Order = ()
    projection: Step | None = None
    """Follows the embeddings."""

    @functools.cached_property
    def needs_origins(self) -> bool:
        return any(ORIGINS in layer.arguments for layer in self.layers)

    @functools.cached_property
    def _shared_places(self) -> frozenset[int | None]:
        return frozenset(place for place, count in Counter(self.order).items() if count > 1)

    @property
    def row_outputs(self) -> int:
        """How many of its outputs have a row for each token. The pooled one follows those."""
        return len(self.layers) if self.every_layer else 1

    def run(
        self,
        bridge: Bridge,
        x: Tensor,
        offsets: Tensor,
        parameters: Sequence[Tensor],
        key: Any,
        origins: Tensor | None = None,
    ) -> list[Tensor]:
        """`x` is packed rows: hidden states, or with embeddings their lookups."""
        if shared := self._shared_places:  # Their gradients add up within a call first, as in a replay.
            parameters = [bridge.alias(x) if at in shared else x for at, x in enumerate(parameters)]
        (table,), remaining, outputs = (
            bridge.apply(Plan(), (x, offsets)),
            iter(in_order(parameters, self.order)),
            [],
        )
        for step in filter(None, (self.embeddings, self.projection)):
            x = step.run(bridge, x, table, remaining, key)
        relay: list[Tensor] = []
        for number, layer in enumerate(self.layers, start=1):
            x = layer.run(bridge, x, table, remaining, key, origins=origins, relay=relay)
            if self.final_norm and number == len(self.layers):
                x = self.final_norm.run(bridge, x, table, remaining, key)
            if self.every_layer or number == len(self.layers):
                outputs.append(cast(bridge, x, self.output_dtype))
        if self.pooler:
            outputs.append(self.pooler.run(bridge, outputs[-1], table, remaining, key))
        return outputs
