"""Master weights, the low-precision copies that products read, and what LAMB keeps for each."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.float8 import Float8Matrix

TILE = 64
"""Kernels work on a weight in squares of this side, or in runs of as many elements."""
RECORD_WORDS = 6


@dataclass(slots=True, weakref_slot=True, eq=False)
class WeightCopy:
    """A master weight and the forms in which it is kept. Any of them may be absent."""

    master: Buffer
    records: Buffer | None = None
    """int32 [tiles, RECORD_WORDS]: for each tile, a checksum of the values from which its copies were made,
    and their magnitudes. Weights that share an FP8 scale share this."""
    first_record: int = 0
    rounded: Buffer | None = None
    float8: Float8Matrix | None = None
    transposed: Float8Matrix | None = None
    bias: Buffer | None = None
    """The bias that goes with an FP8 weight."""

    @property
    def has_float8(self) -> bool:
        return bool(self.float8 or self.transposed)


def tile_count(master: Buffer, square: bool) -> int:
    """Only FP8 needs square tiles, for its transposed copy."""
    if square:
        return -(-master.shape[0] // TILE) * -(-master.shape[1] // TILE)
    return -(-master.size // TILE**2)


class LambSettings(NamedTuple):
    """One parameter's row in a float32 table. It lies in memory, so that a new rate needs no new launches."""

    learning_rate: float
    gain1: float
    """1 - beta1, which float32 holds better than beta1."""
    gain2: float
    eps: float
    weight_decay: float


@dataclass(slots=True)
class LambTensor:
    """One parameter. All its buffers are float32, but for the copies."""

    weight: WeightCopy
    gradient: Buffer
    mean: Buffer
    variance: Buffer


@dataclass(slots=True)
class LambCounters:
    """float32 scalars. They live on the device, since only it knows whether a step overflowed."""

    steps: Buffer
    loss_scale: Buffer
    steps_since_overflow: Buffer


@dataclass(frozen=True, slots=True)
class GradientRule:
    """How a step reads the gradients."""

    max_norm: float
    """Infinite where nothing is clipped."""
    passes: int = 1
    """They are the sum of so many backward passes, whose mean is wanted."""
    scaled: bool = False
    """They carry the loss scale, which then halves at an overflow and doubles after `GROWTH_STEPS`."""


GROWTH_STEPS = 2000
CLIP_EPS = 1e-6
