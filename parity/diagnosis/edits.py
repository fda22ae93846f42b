"""Ways to build a fault into one of the oracle's layers."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields, replace

import numpy as np

from bert_parity.fixtures.model.architecture import Architecture, Block, Kind
from bert_parity.fixtures.model.config import BertConfig
from bert_parity.fixtures.model.families import architecture_of
from bert_parity.parity.core.arrays import Array
from bert_parity.parity.core.tensors import FORWARD
from bert_parity.parity.oracle.arithmetic import Exact
from bert_parity.parity.oracle.layer import Inner, Layer, Saved

Edit = Callable[[Layer], Layer]
Rewrite = Callable[[Mapping[str, Array]], dict[str, Array]]  # The weights that change, from all of them.

HIDDEN = -1e30  # Added to a score, it hides the key; unlike -inf it leaves a row of hidden keys finite.


@dataclass(frozen=True)
class LayerUnderTest:
    """What the suspected faults depend on. `initial` is what its parameters held before loading, if known."""

    config: BertConfig
    initial: Mapping[str, Array] = field(default_factory=dict)
    unused: frozenset[str] = frozenset()  # The parameters that got no gradient.

    @property
    def architecture(self) -> Architecture:
        return architecture_of(self.config)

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
    """

    detail: str
    site: str
    edit: Edit
    direction: str = FORWARD
    rewrite: Rewrite | None = None
    padded_only: bool = False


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
    def edit(layer: Layer) -> Layer:
        return replace(layer, weights={**layer.weights, **rewrite(layer.weights)})

    return Fault(detail, site, edit, rewrite=rewrite)


def changed(direction: str, names: Collection[str], change: Callable[[Array], Array]) -> Edit:
    """Pass these tensors through `change`."""

    def edit(layer: Layer) -> Layer:
        def tap(way: str, name: str, value: Array) -> Array:
            return layer.tap(way, name, change(value) if way == direction and name in names else value)

        return replace(layer, tap=tap)

    return edit


def with_key_bias(real: float, padding: float) -> Edit:
    def edit(layer: Layer) -> Layer:
        if layer.key_bias is None:
            return layer
        return replace(layer, key_bias=np.where(layer.key_bias == 0, real, padding))

    return edit


def pre_norm(blocks: Collection[str]) -> Edit:
    def edit(layer: Layer) -> Layer:
        parts = {item.name: getattr(layer, item.name) for item in fields(layer)}
        parts["early"] = frozenset({*blocks, *parts.get("early", ())})
        return PreNormLayer(**parts)

    return edit


@dataclass(frozen=True)
class PreNormLayer(Layer):
    """x + f(LayerNorm(x)) in the `early` blocks. Forward only.

    A tensor's name says which module it enters or leaves, so "residual" is still the norm's input.
    """

    early: frozenset[str] = frozenset()

    def block(self, block: Block, inner: Inner, x: Array, saved: Saved) -> Array:
        if block.name not in self.early:
            return super().block(block, inner, x, saved)
        normalised = self.norm(block.norm, x, saved)
        return self.add(block, saved[block.norm.name], self.branch(block, inner, normalised, saved))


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

    def product(self, site: str, left: Array, right: Array) -> Array:
        def through(part: str, value: Array) -> Array:
            return (
                self._narrow(value).astype(value.dtype)
                if site in self._sites and part in self._parts
                else value
            )

        return through("result", self._base.product(site, through("left", left), through("right", right)))
