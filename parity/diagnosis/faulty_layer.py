"""The oracle's layer on a padded batch, with a switch for each fault that changes how it is built."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from bert_parity.fixtures.model.architecture import Block, Role
from bert_parity.parity.core.arrays import Array
from bert_parity.parity.oracle.layer import Inner, Layer, Saved, standardise

HIDDEN = -1e30  # Added to a score, it hides the key; unlike -inf it leaves a row of hidden keys finite.

# From the batch's [B, S] mask and a sequence's index, what is added to its [heads, S, S] scores.
Masking = Callable[[np.ndarray, int], np.ndarray]
# Takes the layer and Q, K and V, and returns the context.
Attention = Callable[["FaultyLayer", Array, Array, Array], Array]


def hide(keep: np.ndarray, penalty: float = HIDDEN) -> np.ndarray:
    return np.where(keep, 0.0, penalty)


def right_masking(mask: np.ndarray, sequence: int) -> np.ndarray:
    return hide(mask[sequence])


@dataclass(frozen=True, kw_only=True)
class FaultyLayer(Layer):
    """With every switch at its default it is correct.

    Attributes:
        mask: Of the whole batch, true for a real token.
        positions: For each sequence that is replayed, by its index in the batch, the positions of its rows.
            They include the padding where the target showed what that held.
        pre_norm: The blocks that compute x + f(LayerNorm(x)). Forward only.
        attention, normalise, unit: In place of attention, of its softmax, and of a norm's standardising.
        stale: Gives what the backward pass reads in place of some of the tensors that forward saved.
    """

    mask: np.ndarray
    positions: Mapping[int, np.ndarray]
    masking: Masking = right_masking
    pre_norm: frozenset[str] = frozenset()
    attention: Attention | None = None
    normalise: Callable[[Array], Array] | None = None
    unit: Mapping[str, Callable[[Array, float], Array]] = field(default_factory=dict)
    stale: Callable[["FaultyLayer"], Saved] | None = None

    @property
    def rows(self) -> Sequence[int]:
        """Where its rows are among the batch's B * S."""
        return [index * self.mask.shape[1] + at for index, kept in self.positions.items() for at in kept]

    def block(self, block: Block, inner: Inner, x: Array, saved: Saved) -> Array:
        if block.name not in self.pre_norm:
            return super().block(block, inner, x, saved)
        # A tensor's name says which module it enters or leaves, so "residual" is still the norm's input.
        normalised = self.norm(block.norm, x, saved)
        return self.add(block, saved[block.norm.name], self.branch(block, inner, normalised, saved))

    def attend(self, q: Array, k: Array, v: Array) -> Array:
        return self.attention(self, q, k, v) if self.attention else super().attend(q, k, v)

    def softmax(self, scores: Array, sequence: int) -> Array:
        index, kept = list(self.positions.items())[sequence]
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
