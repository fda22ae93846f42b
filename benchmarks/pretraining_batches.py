"""BERT-large, and pre-training batches of Wikipedia's lengths as a loader leaves them on the host."""

from __future__ import annotations

import numpy as np

from benchmarks.workloads import BATCH, LENGTH
from bert_parity.encoders.pretraining.batch import PaddedBatch
from bert_parity.fixtures import BertConfig, wikipedia_lengths

# The vocabulary is padded as in MLPerf, since cuBLAS is slower on 30,522.
LARGE = BertConfig(30528, 1024, 24, 16, 4096, "gelu_erf")


def padded_batch(lengths: np.ndarray, seed: int, vocabulary: int = LARGE.vocab_size) -> PaddedBatch:
    """15% of the tokens are predicted."""
    random, positions, ends = np.random.default_rng(seed), np.arange(LENGTH), lengths[:, None]
    mask = (positions < ends).astype(np.int64)
    ids = random.integers(1, vocabulary, mask.shape) * mask
    labels = ids * (random.random(mask.shape) < 0.15)
    return PaddedBatch(ids, mask * (2 * positions >= ends), mask, labels, random.integers(0, 2, len(lengths)))


def wikipedia_batch(seed: int, sequences: int = BATCH) -> PaddedBatch:
    return padded_batch(wikipedia_lengths(sequences, seed), seed)
