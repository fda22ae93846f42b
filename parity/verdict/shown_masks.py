"""Reading a layer's dropout masks from the tensors on both sides of each site, where a model shows them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from bert_parity.fixtures.model.architecture import Block
from bert_parity.parity.core.comparison import Allowance, Comparison, Expected, root_mean_square
from bert_parity.parity.core.dropout_trial import ATTENTION, UNKNOWN
from bert_parity.parity.core.tensors import BACKWARD, CHAIN, FORWARD, Key
from bert_parity.parity.core.trace import Tensors
from bert_parity.parity.oracle.dropout import MaskedOracle

_ROUNDOFFS = 16  # An element shows its mask if it is this many rounding errors large.
_READABLE = 0.99  # The share of such elements that must look dropped or kept.
# Another mask in backward is off by about the root of 2p. Rounding in float32 is far below this.
_GRADIENT_ERROR = 0.05


class ShownLayer:
    """One layer of one call, which is the CHAIN of `trace`. `x` is its input."""

    def __init__(self, oracle: MaskedOracle, trace: Tensors, index: int, x: np.ndarray) -> None:
        self._oracle, self._trace, self._index, self._x = oracle, trace, index, x.astype(np.float64)
        self._real, self._noise = oracle.fixture.mask == 1, _ROUNDOFFS * oracle.precision.unit_roundoff
        self._layer = oracle.layer(index)
        self._steps = self._run(oracle)

    def masks(self) -> dict[str, np.ndarray]:
        """By site, in the form that `dropout_trial` has."""
        found = {block.dropout: self._of_block(block) for block in self._layer.architecture.blocks}
        found[ATTENTION] = self._of_attention()
        return {name: mask for name, mask in found.items() if mask is not None}

    def attention_gradients(self, mask: np.ndarray, rate: float, case: str) -> Iterator[Comparison]:
        """Those of Q and V against what `mask` gives, in the sequences for which all of it is known."""
        attention, real = self._layer.architecture.attention, self._real
        unknown = (mask == UNKNOWN) & real[:, None, :, None] & real[:, None, None, :]
        lost = np.array(
            [self._probabilities(at)[unknown[at][:, row][:, :, row]].sum() for at, row in enumerate(real)]
        )
        rows = np.repeat(lost < 1e-3, real.sum(axis=1))
        if not rows.any() or self._shown(BACKWARD, attention.projection.reads) is None:
            return
        factors = {(self._index, ATTENTION): (mask != 0) / (1 - rate)}
        replayed = self._run(replace(self._oracle, factors=factors), backward=True)
        for role in attention.inputs[::2]:
            seen, value = self._shown(BACKWARD, role.writes), replayed[BACKWARD, role.writes][rows]
            # A gradient that all but cancels is mostly rounding.
            size = max(
                root_mean_square(value),
                1e-3 * root_mean_square(replayed[BACKWARD, attention.inputs[-1].writes]),
            )
            if seen is not None and size:
                whole = np.zeros((2, *seen.shape))
                whole[:, rows] = value, seen[rows]
                overall = _GRADIENT_ERROR * size * float(rows.mean()) ** 0.5
                allowance = Allowance(0.0, float(abs(value).max()) + size, overall)
                key = Key(self._index, BACKWARD, role.writes)
                yield Expected(whole[0], allowance, size).compare(case, key, whole[1])

    def _shown(self, direction: str, name: str) -> np.ndarray | None:
        key = Key(self._index, direction, name)
        if key not in self._trace.keys(CHAIN) or name in self._trace.header.uncertain:
            return None
        return self._trace.read(CHAIN, key).astype(np.float64)

    def _run(self, oracle: MaskedOracle, backward: bool = False) -> Mapping[tuple[str, str], np.ndarray]:
        """Each step starts from the model's own tensors. Going forward those are kept, and backward ours."""
        steps = {}

        def tap(direction: str, name: str, value: np.ndarray) -> np.ndarray:
            shown = self._shown(direction, name)
            onward = value if shown is None or shown.shape != value.shape else shown
            steps[direction, name] = onward if direction == FORWARD else value
            return onward

        layer = replace(oracle.layer(self._index), tap=tap)
        y, saved = layer.forward(self._x)
        if backward:
            layer.backward(saved, np.zeros_like(y))
        return steps

    def _of_block(self, block: Block) -> np.ndarray | None:
        """The sum after a branch is the skip connection, plus the branch times its mask."""
        if (total := self._shown(FORWARD, block.residual)) is None:
            return None
        skip, branch = (self._steps[FORWARD, name] for name in (block.skip, block.projection.writes))
        factor = np.full((*self._real.shape, branch.shape[1]), np.nan)
        clear = abs(branch) > self._noise * (abs(skip) + abs(branch).mean())
        factor[self._real] = np.where(clear, (total - skip) / branch, np.nan)
        return _as_mask(factor)

    def _of_attention(self) -> np.ndarray | None:
        """The context is the dropped probabilities times V, which can be undone for a short sequence."""
        attention = self._layer.architecture.attention
        if self._shown(FORWARD, attention.projection.reads) is None:
            return None
        batch, length = self._real.shape
        factor = np.full((batch, self._layer.heads, length, length), np.nan)
        for sequence, columns in enumerate(self._layer.columns):
            v, context = (
                self._heads(name, sequence)
                for name in (attention.inputs[-1].writes, attention.projection.reads)
            )
            if 0 < len(columns) < v.shape[-1] and np.isfinite(v).all():
                inverse, probabilities = np.linalg.pinv(v, 0.0), self._probabilities(sequence)
                noise = self._noise * abs(v).max() * np.linalg.norm(inverse, axis=1, keepdims=True)
                found = np.where(probabilities > noise, context @ inverse / probabilities, np.nan)
                factor[sequence][:, columns[:, None], columns] = found
        return _as_mask(factor)

    def _probabilities(self, sequence: int) -> np.ndarray:
        layer = self._layer
        if not len(layer.columns[sequence]):
            return np.zeros((layer.heads, 0, 0))
        q, k = (self._heads(role.writes, sequence) for role in layer.architecture.attention.inputs[:2])
        scores = layer.scores(*layer.rotated(q, k, sequence), sequence)
        return layer.softmax(layer.windowed(scores, sequence), sequence)

    def _heads(self, name: str, sequence: int) -> np.ndarray:
        """One sequence's rows, as [heads, length, head size]."""
        tensor, heads, lengths = self._steps[FORWARD, name], self._layer.heads, self._layer.lengths
        rows = tensor[sum(lengths[:sequence]) :][: lengths[sequence]]
        return rows.reshape(len(rows), heads, tensor.shape[1] // heads).swapaxes(0, 1)


def _as_mask(factor: np.ndarray) -> np.ndarray | None:
    """From what each element was multiplied by, or NaN. None unless that is 0 or one other number."""
    known = np.isfinite(factor)
    kept = known & (factor > 0.5)
    usual = np.median(factor[kept]) if kept.any() else 1.0
    if not known.any() or (abs(factor / usual - kept) < 0.25)[known].mean() <= _READABLE:
        return None
    return np.where(known, kept, UNKNOWN).astype(np.int8)
