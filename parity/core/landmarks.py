"""Landmarks: some rows of each of the reference's tensors, by which a shipped graph's are recognised."""

from bert_parity.parity.core.arrays import Array
from bert_parity.parity.core.tensors import EMBEDDINGS, FORWARD, Key

# Stored beside them: the relative error within which a tensor is taken for its landmark.
TOLERANCE = Key(EMBEDDINGS, FORWARD, "tolerance")

_ROWS = 48


def sample_rows(rows: Array) -> Array:
    return rows[:: -(-len(rows) // _ROWS)]
