"""One encoder layer, forward and backward (Devlin et al., 2018; Vaswani et al., 2017, section 3):

    a = LayerNorm(x + dropout(Attention(x) Wo + bo))
    y = LayerNorm(a + dropout(activation(a W1 + b1) W2 + b2))

That is BERT's. Its `Architecture` may put each norm before its branch, gate the activation (Shazeer, 2020),
leave out the biases, and give attention rotary positions, a window or a relative bias.

The tokens of all sequences are the rows of one [tokens, width] array.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bert_parity.fixtures.model.architecture import Architecture, Block, NormOrder, Role
from bert_parity.parity.core.arrays import Array, download, module_of
from bert_parity.parity.core.tensors import BACKWARD, FORWARD
from bert_parity.parity.oracle.activations import ACTIVATIONS
from bert_parity.parity.oracle.arithmetic import Exact
from bert_parity.parity.oracle.positions import relative_buckets, rotary_angles, rotate_halves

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
        architecture: As it is at this layer. With a final norm, that follows the layer's output.
        weights: Under their canonical short names, with dense weights as [out, in].
        columns: For each sequence, the columns of the batch that its rows stand in.
        eps: Of each norm, by its role's name.
        scale: The factor on attention scores.
        position_ids: For each sequence, the rotary position of every column, if the caller gives them.
    """

    architecture: Architecture
    weights: Mapping[str, Array]
    columns: Sequence[np.ndarray]
    heads: int
    activation: str
    eps: Mapping[str, float]
    scale: float
    masks: Masks | None = None
    arithmetic: Exact = field(default_factory=Exact)
    tap: Tap = untapped
    position_ids: Sequence[np.ndarray] | None = None

    @property
    def lengths(self) -> list[int]:
        return [len(columns) for columns in self.columns]

    def forward(self, x: Array) -> tuple[Array, Saved]:
        """The output, and what `backward` needs."""
        saved: Saved = {}
        a = self.block(self.architecture.attention, self.attend, self._tap_value("input", x), saved)
        y = self.block(self.architecture.feed_forward, self.activate, a, saved)
        y = self._tap_value("output", y)
        final = self.architecture.final_norm
        return self.norm(final, y, saved) if final else y, saved

    def block(self, block: Block, inner: Inner, x: Array, saved: Saved) -> Array:
        read = self.norm(block.norm, x, saved) if block.order is NormOrder.PRE else x
        total = self._tap_value(block.residual, self.add(block, x, self.branch(block, inner, read, saved)))
        return self.norm(block.norm, total, saved) if block.order is NormOrder.POST else total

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
            scores = self.scores(
                *self.rotated(self._split(q[rows]), self._split(k[rows]), sequence), sequence
            )
            weights = self._drop_attention(sequence, self.softmax(self.windowed(scores, sequence), sequence))
            context[rows] = self._join(self.arithmetic.product("context", weights, self._split(v[rows])))
        return context

    def activate(self, z: Array, up: Array | None = None) -> Array:
        activated = self.arithmetic.rounded(ACTIVATIONS[self.activation].value(z, self.arithmetic))
        return activated if up is None else self.arithmetic.rounded(activated * up)

    def norm(self, role: Role, x: Array, saved: Saved) -> Array:
        saved[role.name] = x
        y = self._plus_bias(role, self.standardised(role, x) * self.weights[role.weight])
        return self._tap_value(role.writes, self.arithmetic.rounded(y))

    def standardised(self, role: Role, x: Array) -> Array:
        return standardise(x, self.eps[role.name])[0]

    def _dense(self, role: Role, x: Array, saved: Saved) -> Array:
        saved[role.name] = x
        product = self.arithmetic.product(role.name, x, self.weights[role.weight].T)
        return self.arithmetic.rounded(self._plus_bias(role, product))

    def _plus_bias(self, role: Role, x: Array) -> Array:
        return x + self.weights[role.bias] if role.has_bias else x

    def positions(self, sequence: int) -> np.ndarray:
        columns = self.columns[sequence]
        return columns if self.position_ids is None else self.position_ids[sequence][columns]

    def rotated(self, q: Array, k: Array, sequence: int, back: bool = False) -> tuple[Array, Array]:
        """One sequence's, as [heads, length, d]. Turning `back` is the rotation's backward pass."""
        if (theta := self.architecture.rotary_theta) is None:
            return q, k
        positions = module_of(q).asarray(self.positions(sequence))
        angles = rotary_angles(-positions if back else positions, q.shape[-1], theta, self.arithmetic.dtype)
        return rotate_halves(q, angles, self.arithmetic), rotate_halves(k, angles, self.arithmetic)

    def scores(self, q: Array, k: Array, sequence: int) -> Array:
        """Q Kᵀ / √d for one sequence, plus any relative bias: [heads, queries, keys]."""
        scores = self.arithmetic.rounded(self.arithmetic.product("scores", q, k.swapaxes(1, 2)) * self.scale)
        if (role := self.architecture.relative_bias) is None:
            return scores
        table = self.weights[role.weight]
        buckets = module_of(table).asarray(self.buckets(sequence, len(table)))
        return self.arithmetic.rounded(scores + table.T[:, buckets])

    def offsets(self, sequence: int) -> np.ndarray:
        """Each key's column less each query's: [queries, keys]."""
        return self.columns[sequence] - self.columns[sequence][:, None]

    def buckets(self, sequence: int, count: int) -> np.ndarray:
        return relative_buckets(self.offsets(sequence), count)

    def windowed(self, scores: Array, sequence: int) -> Array:
        if (window := self.architecture.window) is None:
            return scores
        xp = module_of(scores)
        return xp.where(xp.asarray(abs(self.offsets(sequence)) <= window), scores, scores.dtype.type(-np.inf))

    def softmax(self, scores: Array, sequence: int) -> Array:
        """Over the keys. No mask is needed, since a sequence has only its real rows."""
        powers = module_of(scores).exp(scores - scores.max(axis=-1, keepdims=True))
        return self.arithmetic.rounded(powers / powers.sum(axis=-1, keepdims=True))

    def backward(self, saved: Saved, dy: Array) -> Array:
        """The input's gradient. This layer's share of each parameter's gradient goes to the tap."""
        dy = self._tap_gradient("output", self.final_norm_backward(saved, dy))
        da = self._block_backward(self.architecture.feed_forward, self._activate_backward, dy, saved)
        dx = self._block_backward(self.architecture.attention, self._attend_backward, da, saved)
        return self._tap_gradient("input", dx)

    def final_norm_backward(self, saved: Saved, dy: Array) -> Array:
        final = self.architecture.final_norm
        return self._norm_backward(final, dy, saved) if final else dy

    def _block_backward(self, block: Block, inner: Inner, dy: Array, saved: Saved) -> Array:
        tap, rounded, projection = self._tap_gradient, self.arithmetic.rounded, block.projection
        if block.order is NormOrder.POST:
            dy = self._norm_backward(block.norm, dy, saved)
        dtotal = tap(block.residual, dy)
        dprojection = self._drop(block, tap(projection.writes, dtotal))
        dinner = tap(projection.reads, self._dense_backward(projection, dprojection, saved))
        dinputs = inner(dinner, saved[projection.name], *(saved[role.writes] for role in block.inputs))
        dbranch = 0
        for role, gradient in zip(block.inputs, dinputs, strict=True):
            dbranch = rounded(dbranch + self._dense_backward(role, tap(role.writes, gradient), saved))
        if block.order is NormOrder.PRE:
            dbranch = self._norm_backward(block.norm, dbranch, saved)
        dbranch = tap(block.branch, dbranch)
        return rounded(tap(block.skip, dtotal) + dbranch)

    def _attend_backward(self, dcontext: Array, context: Array, q: Array, k: Array, v: Array) -> list[Array]:
        product, rounded, xp = self.arithmetic.product, self.arithmetic.rounded, module_of(dcontext)
        dq, dk, dv = (xp.empty_like(dcontext) for _ in range(3))
        bias = self.architecture.relative_bias
        dtable: np.ndarray = np.zeros((), self.arithmetic.dtype)
        for sequence, rows in self._sequences():
            queries, keys = self.rotated(self._split(q[rows]), self._split(k[rows]), sequence)
            scores, dout = self.scores(queries, keys, sequence), self._split(dcontext[rows])
            p = self.softmax(self.windowed(scores, sequence), sequence)
            p = self.arithmetic.rebuilt(p, scores, dout.shape[-1])
            dv[rows] = self._join(product("dv", self._drop_attention(sequence, p).swapaxes(1, 2), dout))
            dp = self._drop_attention(sequence, product("dp", dout, self._split(v[rows]).swapaxes(1, 2)))
            # Softmax's Jacobian needs the row sums of P * dP, which are those of O * dO.
            mean = (self._split(context[rows]) * dout).sum(axis=-1, keepdims=True)
            dbiased = rounded(p * (dp - mean))
            if bias:
                dtable = rounded(dtable + self._table_gradient(bias, dbiased, sequence))
            dscores = self._tap_gradient("attention.scores", rounded(dbiased * self.scale))
            turned = product("dq", dscores, keys), product("dk", dscores.swapaxes(1, 2), queries)
            dq[rows], dk[rows] = map(self._join, self.rotated(*turned, sequence, back=True))
        if bias:
            self._tap_gradient(bias.weight, xp.asarray(dtable))
        return [dq, dk, dv]

    def _table_gradient(self, role: Role, dscores: Array, sequence: int) -> np.ndarray:
        """For each bucket and head, the sum over the pairs that are in it."""
        count = len(self.weights[role.weight])
        pairs = download(dscores).reshape(self.heads, -1).T
        return self.arithmetic.totals(pairs, self.buckets(sequence, count).ravel(), count)

    def _activate_backward(
        self, dy: Array, activation: Array, z: Array, up: Array | None = None
    ) -> list[Array]:
        rounded, slope = self.arithmetic.rounded, ACTIVATIONS[self.activation].slope(z, self.arithmetic)
        if up is None:
            return [rounded(slope * dy)]
        return [rounded(slope * rounded(dy * up)), rounded(self.activate(z) * dy)]

    def _norm_backward(self, role: Role, dy: Array, saved: Saved) -> Array:
        dy = self._tap_gradient(role.writes, dy)
        unit, deviation = standardise(saved[role.name], self.eps[role.name])
        self._tap_gradient(role.weight, self.arithmetic.total(dy * unit))
        self._bias_backward(role, dy)
        return self.arithmetic.rounded(standardise_backward(dy * self.weights[role.weight], unit, deviation))

    def _dense_backward(self, role: Role, dy: Array, saved: Saved) -> Array:
        self._tap_gradient(role.weight, self.arithmetic.product("dw", dy.T, saved[role.name]))
        self._bias_backward(role, dy)
        return self.arithmetic.product("dx", dy, self.weights[role.weight])

    def _bias_backward(self, role: Role, dy: Array) -> None:
        if role.has_bias:
            self._tap_gradient(role.bias, self.arithmetic.total(dy))

    def _drop(self, block: Block, x: Array) -> Array:
        if self.masks is None or block.dropout in self.architecture.without_dropout:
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
