"""The oracle on a fixture: its layers, from values rounded to the tested dtype."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import TypeVar

import numpy as np

from bert_parity.fixtures.model.architecture import Kind, Role
from bert_parity.fixtures.model.parameters import Weights
from bert_parity.fixtures.model.precision import FLOAT32, Precision
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.kernels.core import dropout
from bert_parity.parity.core.arrays import Array, round_to, upload
from bert_parity.parity.oracle.arithmetic import Exact, Honest
from bert_parity.parity.oracle.layer import Layer, Masks

AnyLayer = TypeVar("AnyLayer", bound=Layer)


@dataclass(frozen=True)
class Oracle:
    """
    Attributes:
        precision: The tested one. Weights and inputs are rounded to it first, as they are for a target.
        dropout: The probability at each site that the family has. The masks are those of `dropout_key`.
    """

    fixture: Fixture
    precision: Precision = FLOAT32
    dropout: float = 0.0
    dropout_key: int = 0
    xp: ModuleType = np

    @property
    def depth(self) -> int:
        return self.fixture.config.num_hidden_layers

    def given(self, array: np.ndarray) -> Array:
        """A host array as a target receives it, in float32."""
        return round_to(upload(array, self.xp), self.precision)

    def real_rows(self, padded: np.ndarray) -> Array:
        mask = self.fixture.mask
        return self.given(padded.reshape(mask.size, -1) if mask.all() else padded[mask == 1])

    def outer_parameters(self, role: Role, arithmetic: Exact, replaced: Weights | None = None) -> list[Array]:
        """The weight and the bias of a module outside the layers. `replaced` is for the replay of faults."""
        weights = {**self.fixture.outer_weights, **(replaced or {})}
        return [self.given(weights[name]).astype(arithmetic.dtype) for name in role.parameters]

    def layer(self, index: int, sequences: Sequence[int] | None = None, alone: bool = False) -> Layer:
        """The exact layer, over the real rows of all sequences or of the ones given.

        The last one ends in the model's final norm, unless it is wanted `alone`.
        """
        config, mask = self.fixture.config, self.fixture.mask
        chosen = range(len(mask)) if sequences is None else sequences
        lengths = {int(sequence): int(mask[sequence].sum()) for sequence in chosen}
        architecture, weights = self.fixture.architecture.at(index), self.fixture.layer_weights(index)
        if alone or index < self.depth - 1:
            architecture = replace(architecture, final_norm=None)
        tokens = self.fixture.tokens if self.fixture.call.given_positions else None
        return Layer(
            architecture,
            {name: self.given(array).astype(np.float64) for name, array in weights.items()},
            [np.flatnonzero(mask[sequence]) for sequence in chosen],
            config.num_attention_heads,
            config.hidden_act,
            {
                name: config.layer_norm_eps
                for name, role in architecture.roles.items()
                if role.kind is Kind.NORM
            },
            1 / math.sqrt(config.hidden_size // config.num_attention_heads),
            masks=self._masks(index, lengths) if self.dropout else None,
            position_ids=[tokens.position_ids[sequence] for sequence in chosen] if tokens else None,
        )

    def honest(self, layer: AnyLayer) -> AnyLayer:
        """The same layer, computed as a correct implementation in the tested dtype might."""
        weights = {name: array.astype(np.float32) for name, array in layer.weights.items()}
        return replace(layer, weights=weights, arithmetic=Honest(self.precision))

    def output(self) -> Array:
        """The encoder's exact output on the real rows."""
        x = self.real_rows(self.fixture.hidden_states).astype(np.float64)
        for index in range(self.depth):
            x, _ = self.layer(index).forward(x)
        return x

    def _masks(self, layer: int, lengths: Mapping[int, int]) -> Masks:
        config, key, p, xp = self.fixture.config, self.dropout_key, self.dropout, self.xp

        def hidden(name: str) -> Array:
            site = dropout.site(layer, name)
            parts = [
                dropout.hidden_keep(key, site, p, sequence, length, config.hidden_size, xp)
                for sequence, length in lengths.items()
                if length
            ]
            return xp.concatenate(parts)

        site, heads = dropout.site(layer, "attention"), config.num_attention_heads
        attention = [
            dropout.attention_keep(key, site, p, sequence, heads, length, length, xp) if length else None
            for sequence, length in lengths.items()
        ]
        branches = {block.dropout: hidden(block.dropout) for block in self.fixture.architecture.blocks}
        return Masks(attention, branches, dropout.keep_scale(p))
