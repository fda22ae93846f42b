"""Ways to build a fault into one of the oracle's layers."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields, replace

import numpy as np

from bert_parity.fixtures.model.config import BertConfig
from bert_parity.parity.core.arrays import Array
from bert_parity.parity.core.tensors import FORWARD
from bert_parity.parity.oracle.arithmetic import Exact
from bert_parity.parity.oracle.layer import PROJECTIONS, Layer, Saved

Edit = Callable[[Layer], Layer]
Rewrite = Callable[[Mapping[str, Array]], dict[str, Array]]  # The weights that change, from all of them.

# The tensor that each module writes.
RESULT_OF = {
    **{name: f"attention.{name}" for name in PROJECTIONS},
    "attention_output": "attention.projection",
    "attention_norm": "attention.norm",
    "ffn_in": "ffn.preactivation",
    "ffn_out": "ffn.projection",
    "ffn_norm": "ffn.norm",
}
DENSE = tuple(module for module in RESULT_OF if not module.endswith("norm"))

HIDDEN = -1e30  # Added to a score, it hides the key; unlike -inf it leaves a row of hidden keys finite.


@dataclass(frozen=True)
class Scene:
    """What a fault may depend on. `initial` is what a layer's parameters held before loading, where known."""

    config: BertConfig
    initial: Mapping[str, Array] = field(default_factory=dict)
    unused: frozenset[str] = frozenset()  # The parameters that got no gradient.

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
class Family:
    """A fault with a number to fit. `usual` values are tried first."""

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

    def sublayer(self, block: str, branch: Callable[[Array, Saved], Array], x: Array, saved: Saved) -> Array:
        if block not in self.early:
            return super().sublayer(block, branch, x, saved)
        x = self._note(f"{block}.residual", x)
        normalised = self._note(f"{block}.norm", self.norm(f"{block}_norm", x, saved))
        return self.add(block, x, branch(normalised, saved))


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
