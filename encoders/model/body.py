"""All that a model does between packing its input and padding its outputs, as a list of operations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from bert_parity.encoders.core.operation import Bridge, Operation, Tensor
from bert_parity.encoders.layer.packing import Plan
from bert_parity.encoders.layer.stack import cast

FUSED_QKV = (0, *[1] * 12)
"""`Step.arguments` of an `EncoderLayer`: no mask, and twelve parameters."""
SEPARATE_QKV = (0, 3, 3, *[1] * 10)
"""The same with the query's, key's and value's weights, then their biases, in place of the first two."""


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
    ) -> Tensor:
        groups = [[next(parameters) for _ in range(count)] for count in self.arguments]
        joined = iter(bridge.join([group for group in groups if len(group) > 1]))
        inputs = [next(joined) if len(group) > 1 else group[0] if group else mask for group in groups]
        return bridge.apply(self.operation, (x, table, *inputs), key if self.training else None)[0]


@dataclass(frozen=True, eq=False)
class Body:
    """Its scripts are found by its identity, so keep one for as long as it describes the model.

    Its parameters come as one flat list, in the order of its steps.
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

    @property
    def row_outputs(self) -> int:
        """How many of its outputs have a row for each token. The pooled one follows those."""
        return len(self.layers) if self.every_layer else 1

    def run(
        self, bridge: Bridge, x: Tensor, offsets: Tensor, parameters: Sequence[Tensor], key: Any
    ) -> list[Tensor]:
        """`x` is packed rows: hidden states, or with embeddings their lookups."""
        (table,), remaining, outputs = bridge.apply(Plan(), (x, offsets)), iter(parameters), []
        if self.embeddings:
            x = self.embeddings.run(bridge, x, table, remaining, key)
        for number, layer in enumerate(self.layers, start=1):
            x = layer.run(bridge, x, table, remaining, key)
            if self.every_layer or number == len(self.layers):
                outputs.append(cast(bridge, x, self.output_dtype))
        if self.pooler:
            outputs.append(self.pooler.run(bridge, outputs[-1], table, remaining, key))
        return outputs
