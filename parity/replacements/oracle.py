"""Attention and the pre-norm decoder in plain array code (Vaswani et al., 2017, sections 3.1 and 3.2).

As for the encoder, the same lines give the exact result and, with honest arithmetic, the allowance.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from bert_parity.parity.core.arrays import Array, module_of
from bert_parity.parity.oracle.arithmetic import Exact
from bert_parity.parity.oracle.layer import standardise

PROJECTIONS = ("query", "key", "value")
DECODER_EPS = 1e-6


def split(x: Array, heads: int) -> Array:
    """[batch, length, width] to [batch, heads, length, size]."""
    return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def join(x: Array) -> Array:
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], -1)


def rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def dense(arithmetic: Exact, x: Array, kernel: Array, bias: Array | None) -> Array:
    """`kernel` is [in, out]."""
    product = arithmetic.product("dense", rows(x), kernel).reshape(*x.shape[:-1], -1)
    return product if bias is None else arithmetic.rounded(product + bias)


def norm(arithmetic: Exact, x: Array, gain: Array, shift: Array, eps: float) -> Array:
    return arithmetic.rounded(standardise(x, eps)[0] * gain + shift)


def norm_backward(
    arithmetic: Exact, x: Array, gain: Array, eps: float, dy: Array
) -> tuple[Array, Array, Array]:
    """The gradients of the input, the gain and the shift."""
    unit, deviation = standardise(x, eps)
    dunit = dy * gain
    centred = dunit - dunit.mean(axis=-1, keepdims=True) - unit * (dunit * unit).mean(axis=-1, keepdims=True)
    return (
        arithmetic.rounded(centred / deviation),
        arithmetic.total(rows(dy * unit)),
        arithmetic.total(rows(dy)),
    )


def probabilities(arithmetic: Exact, scaled_queries: Array, keys: Array, mask: Array | None) -> Array:
    """Not yet rounded. Every query must see a key."""
    scores = arithmetic.product("scores", scaled_queries, keys.swapaxes(2, 3))
    scores = scores if mask is None else scores + mask
    powers = module_of(scores).exp(scores - scores.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


@dataclass
class Attention:
    """Multi-head attention with its four projections, over [batch, length, width].

    Attributes:
        weights: "query", "key", "value" and "out", each with ".weight" as [out, in] and perhaps ".bias".
        mask: Added to the scores; `factors` is dropout's on the probabilities. Both broadcast.
        seen: After `forward`, the tensors on the way.
        terms: After `backward`, the rows that were summed for each bias's gradient.
    """

    arithmetic: Exact
    weights: Mapping[str, Array]
    heads: int
    mask: Array | None = None
    factors: Array | None = None
    seen: dict[str, Array] = field(default_factory=dict)
    terms: dict[str, Array] = field(default_factory=dict)

    def forward(self, query: Array, key: Array, value: Array) -> Array:
        arithmetic, seen = self.arithmetic, self.seen
        for name, x in zip(PROJECTIONS, (query, key, value), strict=True):
            seen[name] = split(self._dense(name, x), self.heads)
        seen["query"] = arithmetic.rounded(seen["query"] / math.sqrt(seen["query"].shape[-1]))
        seen["probabilities"] = arithmetic.rounded(
            probabilities(arithmetic, seen["query"], seen["key"], self.mask)
        )
        seen["dropped"] = self._drop(seen["probabilities"])
        seen["context"] = join(arithmetic.product("context", seen["dropped"], seen["value"]))
        return self._dense("out", seen["context"])

    def backward(self, dy: Array) -> dict[str, Array]:
        """The gradients of the three inputs, by their names, and of the weights, by theirs."""
        product, rounded, seen = self.arithmetic.product, self.arithmetic.rounded, self.seen
        found: dict[str, Array] = {}
        dcontext = split(self._dense_backward("out", dy, found), self.heads)
        dp = self._drop(product("dp", dcontext, seen["value"].swapaxes(2, 3)))
        # Softmax's Jacobian needs the row sums of P * dP, which are those of O * dO.
        mean = (split(seen["context"], self.heads) * dcontext).sum(axis=-1, keepdims=True)
        dscores = rounded(seen["probabilities"] * (dp - mean))
        projected = (
            rounded(product("dq", dscores, seen["key"]) / math.sqrt(dcontext.shape[-1])),
            product("dk", dscores.swapaxes(2, 3), seen["query"]),
            product("dv", seen["dropped"].swapaxes(2, 3), dcontext),
        )
        for name, gradient in zip(PROJECTIONS, projected, strict=True):
            found[name] = self._dense_backward(name, join(gradient), found)
        return found

    def _dense(self, name: str, x: Array) -> Array:
        self.seen[f"{name}.input"] = x
        return dense(self.arithmetic, x, self.weights[f"{name}.weight"].T, self.weights.get(f"{name}.bias"))

    def _dense_backward(self, name: str, dy: Array, found: dict[str, Array]) -> Array:
        found[f"{name}.weight"] = self.arithmetic.product("dw", rows(dy).T, rows(self.seen[f"{name}.input"]))
        found[f"{name}.bias"], self.terms[f"{name}.bias"] = self.arithmetic.total(rows(dy)), rows(dy)
        return dense(self.arithmetic, dy, self.weights[f"{name}.weight"], None)

    def _drop(self, x: Array) -> Array:
        return x if self.factors is None else self.arithmetic.rounded(x * self.factors)


class Decoder:
    """One generation. `layers` holds FasterTransformer's 26 tensors each, and `lengths` counts real rows.

    Attributes:
        steps, remembered: For each layer, its keys and its values as [batch, length, width].
    """

    def __init__(
        self,
        arithmetic: Exact,
        layers: Sequence[Sequence[Array]],
        heads: int,
        memory: Array,
        lengths: np.ndarray,
    ) -> None:
        self._arithmetic, self._layers, self._heads = arithmetic, layers, heads
        hidden: Array = np.where(np.arange(memory.shape[1]) < lengths[:, None], 0, -np.inf).astype(
            arithmetic.dtype
        )
        self._mask = module_of(memory).asarray(hidden[:, None, None])
        self.steps = [[memory[:, :0], memory[:, :0]] for _ in layers]
        self.remembered = [self._keys_and_values(layer[10:20], memory) for layer in layers]

    def step(self, x: Array) -> Array:
        arithmetic, xp = self._arithmetic, module_of(x)
        for layer, past, remembered in zip(self._layers, self.steps, self.remembered, strict=True):
            own, cross, (gain, shift, w1, b1, w2, b2) = layer[:10], layer[10:20], layer[20:]
            normed = norm(arithmetic, x, own[0], own[1], DECODER_EPS)
            latest = self._keys_and_values(own, normed)
            past[:] = [xp.concatenate(pair, axis=1) for pair in zip(past, latest, strict=True)]
            x = arithmetic.rounded(x + self._attend(own, normed, past, None))
            normed = norm(arithmetic, x, cross[0], cross[1], DECODER_EPS)
            x = arithmetic.rounded(x + self._attend(cross, normed, remembered, self._mask))
            inner = dense(arithmetic, norm(arithmetic, x, gain, shift, DECODER_EPS), w1, b1)
            x = arithmetic.rounded(x + dense(arithmetic, inner * (inner > 0), w2, b2))
        return x

    def _keys_and_values(self, block: Sequence[Array], x: Array) -> list[Array]:
        return [
            dense(self._arithmetic, x, block[3], block[6]),
            dense(self._arithmetic, x, block[4], block[7]),
        ]

    def _attend(self, block: Sequence[Array], x: Array, cached: Sequence[Array], mask: Array | None) -> Array:
        arithmetic = self._arithmetic
        query, keys, values = (
            split(y, self._heads) for y in (dense(arithmetic, x, block[2], block[5]), *cached)
        )
        weights = probabilities(
            arithmetic, arithmetic.rounded(query / math.sqrt(query.shape[-1])), keys, mask
        )
        return dense(
            arithmetic,
            join(arithmetic.product("context", arithmetic.rounded(weights), values)),
            block[8],
            block[9],
        )
