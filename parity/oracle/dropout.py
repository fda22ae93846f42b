"""The oracle with dropout masks that it is given, or draws for itself, in place of those of a key."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bert_parity.fixtures.model.parameters import split_name
from bert_parity.fixtures.scenarios import draws
from bert_parity.parity.core import dropout_trial
from bert_parity.parity.core.dropout_trial import ACTIVATION, ATTENTION, EMBEDDING_SITE, Site
from bert_parity.parity.core.tensors import BACKWARD, Key
from bert_parity.parity.oracle.layer import Layer, Masks
from bert_parity.parity.oracle.model import Oracle

# What each site multiplies by: an array in the shape of its mask, or one number. A missing site has 1.
Factors = Mapping[Site, np.ndarray | float]


class Pass(NamedTuple):
    """The real rows of the output and of the input's gradient, and a value for each `sensitivity_key`."""

    output: np.ndarray
    input_gradient: np.ndarray
    sensitivities: dict[Key, float]


@dataclass(frozen=True)
class MaskedOracle(Oracle):
    dropout: float = 1.0  # Any rate but 0 makes a layer ask for its masks.
    factors: Factors = field(default_factory=dict)

    def _masks(self, layer: int, lengths: Mapping[int, int]) -> Masks:
        return self._layer_masks(self.factors, layer)

    def _layer_masks(self, factors: Factors, layer: int) -> Masks:
        real, square = self.fixture.mask == 1, factors.get((layer, ATTENTION), 1.0)
        attention = [
            square[index][:, row][:, :, row] if isinstance(square, np.ndarray) else square
            for index, row in enumerate(real)
        ]
        names = (block.dropout for block in self.fixture.architecture.blocks)
        return Masks(attention, {name: self._rows(factors, (layer, name)) for name in names}, 1.0)

    def _rows(self, factors: Factors, site: Site) -> np.ndarray | float:
        factor = factors.get(site, 1.0)
        return factor[self.fixture.mask == 1] if isinstance(factor, np.ndarray) else factor

    def drawn(self, sites: Iterable[Site], seed: int, rate: Callable[[str], float]) -> dict[Site, np.ndarray]:
        """A mask for each site, true where kept."""
        config, (batch, length) = self.fixture.config, self.fixture.mask.shape
        shapes = {ATTENTION: (batch, config.num_attention_heads, length, length)}
        return {
            (layer, name): draws.uniform(
                seed, f"{layer} {name}", shapes.get(name, (batch, length, config.hidden_size))
            )
            >= rate(name)
            for layer, name in sites
        }

    def run(
        self,
        forward: Factors,
        upstream: Callable[[np.ndarray], np.ndarray] | None = None,
        backward: Factors | None = None,
    ) -> Pass:
        """The honest computation. `upstream` makes the output's gradient from the output.

        `backward` has the factors of a faulty backward pass, where they are not forward's.
        """
        x = self.real_rows(self.fixture.hidden_states) * self._rows(forward, EMBEDDING_SITE)
        steps, sums = [], dict[Key, float]()
        for index, plain in enumerate(self._honest_layers):
            layer = replace(
                plain, masks=self._layer_masks(forward, index), tap=self._tap(forward, index, sums)
            )
            x, saved = layer.forward(x)
            steps.append((index, layer, saved))
        if upstream is None:
            return Pass(x, np.zeros_like(x), {})
        gradient, factors = self.given(upstream(x)), {**forward, **(backward or {})}
        for index, layer, saved in reversed(steps):
            gradient = replace(layer, masks=self._layer_masks(factors, index)).backward(saved, gradient)
        return Pass(x, gradient * self._rows(factors, EMBEDDING_SITE), sums)

    @cached_property
    def _honest_layers(self) -> list[Layer]:
        return [self.honest(self.layer(index)) for index in range(self.depth)]

    def _tap(
        self, factors: Factors, index: int, sums: dict[Key, float]
    ) -> Callable[[str, str, np.ndarray], np.ndarray]:
        architecture = self.fixture.architecture
        roles = {role.weight: role for role in dropout_trial.scaling_roles(architecture)}

        def tap(direction: str, name: str, value: np.ndarray) -> np.ndarray:
            if name == architecture.feed_forward.projection.reads:
                return value * self._rows(factors, (index, ACTIVATION))
            if direction == BACKWARD and name in roles:
                owner, _ = split_name(architecture.parameters_read(index)[name])  # Layers may share a weight.
                key = dropout_trial.sensitivity_key(owner or 0, roles[name])
                weight = self._honest_layers[index].weights[name]
                sums[key] = sums.get(key, 0.0) + float((value * weight).sum(dtype=np.float64))
            return value

        return tap


def scaled(masks: Mapping[Site, np.ndarray], rate: Callable[[str], float]) -> dict[Site, np.ndarray]:
    """The factors of correct dropout: what is kept is divided by 1 - p."""
    return {site: (keep != 0) * np.float32(1 / (1 - rate(site[1]))) for site, keep in masks.items()}
