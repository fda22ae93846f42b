"""How attention turns queries and keys into probabilities."""

from __future__ import annotations

from dataclasses import dataclass

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.dropout import Dropout
from bert_parity.kernels.core.positions import RelativeBias
from bert_parity.kernels.core.sequences import Sequences


@dataclass(frozen=True, slots=True)
class Scores:
    """`dropout(softmax(scale * Q @ K.T + bias + mask))` within each pair of sequences."""

    queries: Sequences
    keys: Sequences
    scale: float
    mask: Buffer | None
    dropout: Dropout | None
    window: int | None = None
    """A query sees only keys that are at most so far from it."""
    bias: RelativeBias | None = None
