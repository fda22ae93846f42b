"""One encoder layer, forward and backward (Devlin et al., 2018; Vaswani et al., 2017, section 3):

    a = LayerNorm(x + dropout(Attention(x) Wo + bo))
    y = LayerNorm(a + dropout(activation(a W1 + b1) W2 + b2))

The tokens of all sequences are the rows of one [tokens, width] array.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bert_parity.fixtures.model.architecture import Architecture, Block, Role
from bert_parity.parity.core.arrays import Array, module_of
from bert_parity.parity.core.tensors import BACKWARD, FORWARD
from bert_parity.parity.oracle.activations import ACTIVATIONS
from bert_parity.parity.oracle.arithmetic import Exact

# Called with each tensor's direction, name and value. The computation goes on with what it returns.
Tap = Callable[[str, str, Array], Array]
Saved = dict[str, Array]
# The part of a block between its input modules and its projection, or the backward pass of that.
Inner = Callable[..., Any]


def untapped(direction: str, name: str, value: Array) -> Array:
    return value


@dataclass(frozen=True)
class Masks:
    """A layer's dropout: true where an element is kept, and the factor on those."""

    attention: Sequence[Array]  # For each sequence, [heads, queries, keys].
    branches: Mapping[str, Array]  # For each block's dropout site, [tokens, width].
    scale: float


@dataclass(frozen=True)
class Layer:
    """
    Attributes:
        weights: Under their canonical short names, with dense weights as [out, in].
        lengths: The rows of each sequence.
        eps: Of each norm, by its role's name.
        scale: The factor on attention scores.
    """

    architecture: Architecture
    weights: Mapping[str, Array]
    lengths: Sequence[int]
    heads: int
    activation: str
    eps: Mapping[str, float]
    scale: float
    masks: Masks | None = None
    arithmetic: Exact = field(default_factory=Exact)
    tap: Tap = untapped

    def forward(self, x: Array) -> tuple[Array, Saved]:
        """The output, and what `backward` needs."""
        saved: Saved = {}
        a = self.block(self.architecture.attention, self.attend, self._tap_value("input", x), saved)
        y = self.block(self.architecture.feed_forward, self.activate, a, saved)
        return self._tap_value("output", y), saved

    def block(self, block: Block, inner: Inner, x: Array, saved: Saved) -> Array:
        return self.norm(block.norm, self.add(block, x, self.branch(block, inner, x, saved)), saved)

    def branch(self, block: Block, inner: Inner, x: Array, saved: Saved) -> Array:
        inputs = [self._tap_value(role.writes, self._dense(role, x, saved)) for role in block.inputs]
        saved.update(zip((role.writes for role in block.inputs), inputs, strict=True))
        return self._dense(block.projection, self._tap_value(block.projection.reads, inner(*inputs)), saved)

    def add(self, block: Block, x: Array, branch: Array) -> Array:
        projection = self._tap_value(block.projection.writes, self._drop(block, branch))
        return self.arithmetic.rounded(self._tap_value(block.skip, x) + projection)

    def attend(self, q: Array, k: Array, v: Array) -> Array:
        context = module_of(v).empty_like(v)
        for sequence, rows in self._sequences():
            weights = self._drop_attention(sequence, self.softmax(self._scores(q, k, rows), sequence))
            context[rows] = self._join(self.arithmetic.product("context", weights, self._split(v[rows])))
        return context

    def activate(self, z: Array) -> Array:
        return self.arithmetic.rounded(ACTIVATIONS[self.activation].value(z, self.arithmetic))

    def norm(self, role: Role, x: Array, saved: Saved) -> Array:
        saved[role.name] = x = self._tap_value(role.reads, x)
        y = self.standardised(role, x) * self.weights[role.weight] + self.weights[role.bias]
        return self._tap_value(role.writes, self.arithmetic.rounded(y))

    def standardised(self, role: Role, x: Array) -> Array:
        return standardise(x, self.eps[role.name])[0]

    def _dense(self, role: Role, x: Array, saved: Saved) -> Array:
        saved[role.name] = x
        product = self.arithmetic.product(role.name, x, self.weights[role.weight].T)
        return self.arithmetic.rounded(product + self.weights[role.bias])

    def _scores(self, q: Array, k: Array, rows: slice) -> Array:
        """Q Kᵀ / √d for one sequence: [heads, queries, keys]."""
        products = self.arithmetic.product(
            "scores", self._split(q[rows]), self._split(k[rows]).swapaxes(1, 2)
        )
        return self.arithmetic.rounded(products * self.scale)

    def softmax(self, scores: Array, sequence: int) -> Array:
        """Over the keys. No mask is needed, since a sequence has only its real rows."""
        powers = module_of(scores).exp(scores - scores.max(axis=-1, keepdims=True))
        return self.arithmetic.rounded(powers / powers.sum(axis=-1, keepdims=True))

    def backward(self, saved: Saved, dy: Array) -> Array:
        """The input's gradient. The parameters' gradients go to the tap."""
        dy = self._tap_gradient("output", dy)
        da = self._block_backward(self.architecture.feed_forward, self._activate_backward, dy, saved)
        dx = self._block_backward(self.architecture.attention, self._attend_backward, da, saved)
        return self._tap_gradient("input", dx)

    def _block_backward(self, block: Block, inner: Inner, dy: Array, saved: Saved) -> Array:
        tap, rounded, projection = self._tap_gradient, self.arithmetic.rounded, block.projection
        dtotal = tap(block.residual, self._norm_backward(block.norm, tap(block.norm.writes, dy), saved))
        dprojection = self._drop(block, tap(projection.writes, dtotal))
        dinner = tap(projection.reads, self._dense_backward(projection, dprojection, saved))
        dinputs = inner(dinner, saved[projection.name], *(saved[role.writes] for role in block.inputs))
        dbranch = 0
        for role, gradient in zip(block.inputs, dinputs, strict=True):
            dbranch = rounded(dbranch + self._dense_backward(role, tap(role.writes, gradient), saved))
        dbranch = tap(block.branch, dbranch)
        return rounded(tap(block.skip, dtotal) + dbranch)

    def _attend_backward(self, dcontext: Array, context: Array, q: Array, k: Array, v: Array) -> list[Array]:
        product, rounded = self.arithmetic.product, self.arithmetic.rounded
        dq, dk, dv = (module_of(dcontext).empty_like(dcontext) for _ in range(3))
        for sequence, rows in self._sequences():
            scores, dout = self._scores(q, k, rows), self._split(dcontext[rows])
            p = self.arithmetic.rebuilt(self.softmax(scores, sequence), scores, dout.shape[-1])
            dv[rows] = self._join(product("dv", self._drop_attention(sequence, p).swapaxes(1, 2), dout))
            dp = self._drop_attention(sequence, product("dp", dout, self._split(v[rows]).swapaxes(1, 2)))
            # Softmax's Jacobian needs the row sums of P * dP, which are those of O * dO.
            mean = (self._split(context[rows]) * dout).sum(axis=-1, keepdims=True)
            dscores = self._tap_gradient("attention.scores", rounded(rounded(p * (dp - mean)) * self.scale))
            dq[rows] = self._join(product("dq", dscores, self._split(k[rows])))
            dk[rows] = self._join(product("dk", dscores.swapaxes(1, 2), self._split(q[rows])))
        return [dq, dk, dv]

    def _activate_backward(self, dactivation: Array, activation: Array, z: Array) -> list[Array]:
        return [self.arithmetic.rounded(ACTIVATIONS[self.activation].slope(z, self.arithmetic) * dactivation)]

    def _norm_backward(self, role: Role, dy: Array, saved: Saved) -> Array:
        unit, deviation = standardise(saved[role.name], self.eps[role.name])
        self._tap_gradient(role.weight, self.arithmetic.total(dy * unit))
        self._tap_gradient(role.bias, self.arithmetic.total(dy))
        return self.arithmetic.rounded(standardise_backward(dy * self.weights[role.weight], unit, deviation))

    def _dense_backward(self, role: Role, dy: Array, saved: Saved) -> Array:
        self._tap_gradient(role.weight, self.arithmetic.product("dw", dy.T, saved[role.name]))
        self._tap_gradient(role.bias, self.arithmetic.total(dy))
        return self.arithmetic.product("dx", dy, self.weights[role.weight])

    def _drop(self, block: Block, x: Array) -> Array:
        if self.masks is None:
            return x
        return self.arithmetic.rounded(x * self.masks.branches[block.dropout] * self.masks.scale)

    def _drop_attention(self, sequence: int, x: Array) -> Array:
        if self.masks is None:
            return x
        return self.arithmetic.rounded(x * self.masks.attention[sequence] * self.masks.scale)

    def _sequences(self) -> Iterator[tuple[int, slice]]:
        start = 0
        for sequence, length in enumerate(self.lengths):
            if length:
                yield sequence, slice(start, start + length)
            start += length

    def _split(self, x: Array) -> Array:
        """[length, width] to [heads, length, head size]."""
        return x.reshape(len(x), self.heads, -1).swapaxes(0, 1)

    def _join(self, x: Array) -> Array:
        return x.swapaxes(0, 1).reshape(x.shape[1], -1)

    def _tap_value(self, name: str, value: Array) -> Array:
        return self.tap(FORWARD, name, value)

    def _tap_gradient(self, name: str, gradient: Array) -> Array:
        return self.tap(BACKWARD, name, gradient)


def standardise(x: Array, eps: float) -> tuple[Array, Array]:
    """Each row with mean 0 and variance 1, and the deviation by which it was divided."""
    centred = x - x.mean(axis=-1, keepdims=True)
    deviation = module_of(x).sqrt((centred * centred).mean(axis=-1, keepdims=True) + eps)
    return centred / deviation, deviation


def standardise_backward(dunit: Array, unit: Array, deviation: Array) -> Array:
    along = (dunit * unit).mean(axis=-1, keepdims=True)
    return (dunit - dunit.mean(axis=-1, keepdims=True) - unit * along) / deviation
