"""The oracle's layer on a padded batch, with a switch for each fault that changes how it is built."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from bert_parity.fixtures.model.architecture import Block, NormOrder, Role
from bert_parity.parity.core.arrays import Array
from bert_parity.parity.oracle.arithmetic import Exact
from bert_parity.parity.oracle.layer import Inner, Layer, Saved, standardise
from bert_parity.parity.oracle.positions import rotary_angles, rotate_halves

HIDDEN = -1e30  # Added to a score, it hides the key; unlike -inf it leaves a row of hidden keys finite.

# From the batch's [B, S] mask and a sequence's index, what is added to its [heads, S, S] scores.
Masking = Callable[[np.ndarray, int], np.ndarray]
# Takes the layer and Q, K and V, and returns the context.
Attention = Callable[["FaultyLayer", Array, Array, Array], Array]


def hide(keep: np.ndarray, penalty: float = HIDDEN) -> np.ndarray:
    return np.where(keep, 0.0, penalty)


def right_masking(mask: np.ndarray, sequence: int) -> np.ndarray:
    return hide(mask[sequence])


@dataclass(frozen=True)
class Rotation:
    """The steps of rotary positions, each right by default.

    Attributes:
        of_queries, of_keys: The positions that are used, from the right ones.
        skips_padding: Positions count the real tokens.
        by_head: A head's index stands for the position.
    """

    turn: Callable[[Array, Array, Exact], Array] = rotate_halves
    angles: Callable[[Array, int, float, type], Array] = rotary_angles
    of_queries: Callable[[Array], Array] = np.asarray
    of_keys: Callable[[Array], Array] = np.asarray
    skips_padding: bool = False
    by_head: bool = False


@dataclass(frozen=True, kw_only=True)
class FaultyLayer(Layer):
    """With every switch at its default it is correct.

    Attributes:
        mask: Of the whole batch, true for a real token.
        sequences: The index in the batch of each sequence that is replayed. Its `columns` include the
            padding where the target showed what that held.
        reordered: The blocks whose norm is at the other end. Forward only, like `rotation`,
            `swaps_the_gate` and `skipped_norms`.
        sees, bucketing: From the layer and a sequence, in place of its window and of its buckets.
        attention, normalise, unit: In place of attention, of its softmax, and of a norm's standardising.
        stale: Gives what the backward pass reads in place of some of the tensors that forward saved.
    """

    mask: np.ndarray
    sequences: Sequence[int]
    masking: Masking = right_masking
    reordered: frozenset[str] = frozenset()
    skipped_norms: frozenset[str] = frozenset()
    swaps_the_gate: bool = False
    rotation: Rotation | None = None
    sees: Callable[["FaultyLayer", int], np.ndarray] | None = None
    bucketing: Callable[["FaultyLayer", int, int], np.ndarray] | None = None
    attention: Attention | None = None
    normalise: Callable[[Array], Array] | None = None
    unit: Mapping[str, Callable[[Array, float], Array]] = field(default_factory=dict)
    stale: Callable[["FaultyLayer"], Saved] | None = None

    @property
    def rows(self) -> Sequence[int]:
        """Where its rows are among the batch's B * S."""
        pairs = zip(self.sequences, self.columns, strict=True)
        return [index * self.mask.shape[1] + at for index, kept in pairs for at in kept]

    def token_numbers(self, sequence: int) -> np.ndarray:
        """For each of its rows, the number of real tokens before it."""
        real = self.mask[self.sequences[sequence]]
        return (real.cumsum() - real)[self.columns[sequence]]

    def block(self, block: Block, inner: Inner, x: Array, saved: Saved) -> Array:
        if block.name not in self.reordered:
            return super().block(block, inner, x, saved)
        # A tensor's name says which module it enters or leaves, so the norm's input keeps its name.
        if block.order is NormOrder.POST:
            x = self._tap_value(block.norm.reads, x)
            return self.add(block, x, self.branch(block, inner, self.norm(block.norm, x, saved), saved))
        total = self.add(block, x, self.branch(block, inner, x, saved))
        total = total if block.norm.reads == "input" else self._tap_value(block.norm.reads, total)
        return self.norm(block.norm, total, saved) if block.order is NormOrder.PRE else total

    def norm(self, role: Role, x: Array, saved: Saved) -> Array:
        if role.name not in self.skipped_norms:
            return super().norm(role, x, saved)
        saved[role.name] = x
        return self._tap_value(role.writes, x)

    def activate(self, z: Array, up: Array | None = None) -> Array:
        return super().activate(up, z) if self.swaps_the_gate and up is not None else super().activate(z, up)

    def rotated(self, q: Array, k: Array, sequence: int, back: bool = False) -> tuple[Array, Array]:
        rotation, theta = self.rotation, self.architecture.rotary_theta
        if rotation is None or theta is None or back:
            return super().rotated(q, k, sequence, back)
        positions = self.token_numbers(sequence) if rotation.skips_padding else self.positions(sequence)

        def turned(x: Array, used: np.ndarray) -> Array:
            used = np.arange(len(x)) if rotation.by_head else used
            angles = rotation.angles(used, x.shape[-1], theta, self.arithmetic.dtype)
            return rotation.turn(x, angles[:, None] if rotation.by_head else angles, self.arithmetic)

        return turned(q, rotation.of_queries(positions)), turned(k, rotation.of_keys(positions))

    def windowed(self, scores: Array, sequence: int) -> Array:
        if self.sees is None:
            return super().windowed(scores, sequence)
        return scores + hide(self.sees(self, sequence), -np.inf).astype(scores.dtype)

    def buckets(self, sequence: int, count: int) -> np.ndarray:
        return self.bucketing(self, sequence, count) if self.bucketing else super().buckets(sequence, count)

    def attend(self, q: Array, k: Array, v: Array) -> Array:
        return self.attention(self, q, k, v) if self.attention else super().attend(q, k, v)

    def softmax(self, scores: Array, sequence: int) -> Array:
        index, kept = self.sequences[sequence], self.columns[sequence]
        bias = self.masking(self.mask, index)[..., kept]
        if bias.ndim > 1 and bias.shape[-2] > 1:
            bias = bias[..., kept, :]
        scores = scores + bias.astype(scores.dtype)
        if self.normalise:
            return self.arithmetic.rounded(self.normalise(scores))
        return super().softmax(scores, sequence)

    def standardised(self, role: Role, x: Array) -> Array:
        unit = self.unit.get(role.name)
        return unit(x, self.eps[role.name]) if unit else standardise(x, self.eps[role.name])[0]

    def backward(self, saved: Saved, dy: Array) -> Array:
        return super().backward(saved | (self.stale(self) if self.stale else {}), dy)
