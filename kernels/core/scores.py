"""How attention turns queries and keys into probabilities."""

from __future__ import annotations

from dataclasses import dataclass

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.dropout import Dropout
from bert_parity.kernels.core.sequences import Sequences


@dataclass(frozen=True, slots=True)
class Scores:
    """`dropout(softmax(scale * Q @ K.T + mask))` within each pair of sequences."""

    queries: Sequences
    keys: Sequences
    scale: float
    mask: Buffer | None
    dropout: Dropout | None
