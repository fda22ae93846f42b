"""Indices between a padded batch and its packed rows, and from token ids to the rows of embedding tables."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from bert_parity.kernels.core.buffer import Buffer

LOOKUP_WIDTH = 4
"""A token's lookups are int32: its word, token type and position, and ERNIE's task type, which is 0."""
MASK_COUNTS, TOKEN_COUNTS = 4, 6
"""How many of the `Counts` a mask gives alone, and with token ids."""


class Counts(NamedTuple):
    """Of the entries of a mask."""

    kept: int
    ones: int = 0
    hidden: int = 0
    """At most -1000."""
    others: int = 0
    """None of 0, 1 and at most -1000."""
    bad_ids: int = 0
    """Tokens with an id outside its table."""
    left_padded: int = 0
    """Sequences that start with padding."""


@dataclass(slots=True)
class MaskIndex:
    """All int32."""

    offsets: Buffer
    """[B + 1] cumulative lengths."""
    to_packed: Buffer
    """The padded row that each packed row comes from; then -1. It has B * S entries, or is cut short."""
    to_padded: Buffer
    """[B * S]: the packed row that each padded row comes from, or -1."""
    counts: Buffer
    """The fields of `Counts`."""


@dataclass(slots=True)
class RowSource:
    """Row `i` of a copy is `source[index[i]]`, or without an index `source[i]`."""

    source: Buffer | None
    index: Buffer | None = None
    fill: int = 0
    """64 bits, repeated over each row that the index or the source does not have."""


@dataclass(slots=True)
class TokenIds:
    """[B, S] integers of any strides. The token types default to 0, and the positions to 0, 1, 2..."""

    words: Buffer
    types: Buffer | None
    positions: Buffer | None
    table_rows: tuple[int, int, int]
    """Of the word, token type and position tables."""
    count_after: int | None = None
    """RoBERTa's default positions: this padding id, plus a running count of the words that are not it."""


@dataclass(slots=True)
class Labels:
    """The right class for each row of some logits."""

    values: Buffer
    """int32 [rows]. A row with a negative one is ignored."""
    count: int
    """How many are not ignored."""
    classes: int
    """Any further columns of the logits are only there to fill a tile."""
