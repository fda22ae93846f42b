"""Ways to build a fault into one of the oracle's layers."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bert_parity.fixtures.model.architecture import Architecture, Kind
from bert_parity.fixtures.model.config import BertConfig
from bert_parity.fixtures.model.families import architecture_of
from bert_parity.fixtures.model.precision import FLOAT32, Precision
from bert_parity.parity.core.arrays import Array
from bert_parity.parity.core.tensors import FORWARD
from bert_parity.parity.diagnosis.faulty_layer import FaultyLayer
from bert_parity.parity.oracle.arithmetic import Exact
from bert_parity.parity.oracle.layer import Saved

Edit = Callable[[FaultyLayer], FaultyLayer]
Rewrite = Callable[[Mapping[str, Array]], dict[str, Array]]  # The weights that change, from all of them.


class OtherCall(NamedTuple):
    """`saved(honest)` is what the layer kept for its backward pass in that call, for all B * S rows."""

    mask: np.ndarray
    saved: Callable[[bool], Saved]


@dataclass(frozen=True)
class LayerUnderTest:
    """What the suspected faults depend on.

    Attributes:
        initial: What its parameters held before loading, where that is known.
        unused: The parameters that got no gradient.
        other_call: The model's call on another batch, before this one's or before its backward pass.
        layer: Its index in the model.
    """

    config: BertConfig
    precision: Precision = FLOAT32
    initial: Mapping[str, Array] = field(default_factory=dict)
    unused: frozenset[str] = frozenset()
    other_call: OtherCall | None = None
    layer: int = 0

    @cached_property
    def model(self) -> Architecture:
        return architecture_of(self.config)

    @cached_property
    def architecture(self) -> Architecture:
        """As it is at this layer."""
        return replace(self.model.at(self.layer), final_norm=self.model.final_norm if self.is_last else None)

    @property
    def is_last(self) -> bool:
        return self.layer == self.config.num_hidden_layers - 1

    @property
    def head_size(self) -> int:
        return self.config.hidden_size // self.config.num_attention_heads


@dataclass(frozen=True)
class Fault:
    """
    Attributes:
        site: The first tensor that it changes.
        rewrite: For a fault that a weight conversion could make as well, what that does to the weights.
        padded_only: Only sequences with padding have a result that every implementation agrees on.
        whole_batch: It mixes the sequences, so it cannot be replayed on a few of them.
        setting: The field of the config, and its value, under which this would be no fault.
        applies: Whether a layer can have it. A window's fault, for one, needs a layer with a window.
    """

    detail: str
    site: str
    edit: Edit
    direction: str = FORWARD
    rewrite: Rewrite | None = None
    padded_only: bool = False
    whole_batch: bool = False
    setting: tuple[str, object] | None = None
    applies: Callable[[LayerUnderTest], bool] = lambda _: True


@dataclass(frozen=True)
class FittedFault:
    """A fault with a number to fit to the target, such as an eps. `usual` values are tried first."""

    at: Callable[[float], Fault]
    usual: tuple[float, ...]
    plausible: Callable[[float], bool]

    @property
    def example(self) -> Fault:
        return self.at(self.usual[0])


def in_weights(detail: str, site: str, rewrite: Rewrite) -> Fault:
    def edit(layer: FaultyLayer) -> FaultyLayer:
        return replace(layer, weights={**layer.weights, **rewrite(layer.weights)})

    return Fault(detail, site, edit, rewrite=rewrite)


def changed(direction: str, names: Collection[str], change: Callable[[Array], Array]) -> Edit:
    """Pass these tensors through `change`."""

    def edit(layer: FaultyLayer) -> FaultyLayer:
        def tap(way: str, name: str, value: Array) -> Array:
            return layer.tap(way, name, change(value) if way == direction and name in names else value)

        return replace(layer, tap=tap)

    return edit


def switched(**switches: Any) -> Edit:
    """Set some of the layer's fields."""
    return lambda layer: replace(layer, **switches)


def forward_products(architecture: Architecture) -> dict[str, str]:
    """The matrix products of a forward pass, each with the first tensor that it changes."""
    dense = {role.name: role.writes for role in architecture.layer_roles_of(Kind.DENSE)}
    return dense | dict.fromkeys(("scores", "context"), architecture.attention.projection.reads)


def narrowed(sites: Collection[str], parts: Collection[str], narrow: Callable[[Array], Array]) -> Edit:
    """Round the "left" or "right" operand, or the "result", of these products."""
    return lambda layer: replace(layer, arithmetic=_Narrowed(layer.arithmetic, sites, parts, narrow))


class _Narrowed(Exact):
    def __init__(
        self, base: Exact, sites: Collection[str], parts: Collection[str], narrow: Callable[[Array], Array]
    ) -> None:
        self._base, self._sites, self._parts, self._narrow = base, sites, parts, narrow
        self.dtype = base.dtype

    def rounded(self, value: Array) -> Array:
        return self._base.rounded(value)

    def total(self, rows: Array) -> Array:
        return self._base.total(rows)

    def step(self, value: Array) -> Array:
        return self._base.step(value)

    def rebuilt(self, probabilities: Array, scores: Array, terms: int) -> Array:
        return self._base.rebuilt(probabilities, scores, terms)

    def erf(self, value: Array) -> Array:
        return self._base.erf(value)

    def tanh(self, value: Array) -> Array:
        return self._base.tanh(value)

    def product(self, site: str, left: Array, right: Array) -> Array:
        def through(part: str, value: Array) -> Array:
            return (
                self._narrow(value).astype(value.dtype)
                if site in self._sites and part in self._parts
                else value
            )

        return through("result", self._base.product(site, through("left", left), through("right", right)))
