"""What the two frameworks' scripts for a rank share. A launcher runs those, from test_*_example.py."""

import numpy as np
import pretraining

from bert_parity.fixtures import BertConfig, ShardDataset, generate_shard

DROPPING = BertConfig.from_dict(pretraining.SMALL)
STILL = DROPPING.replace(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)


def batches(rank):
    """This rank's batch, and that of both ranks joined."""
    generate_shard(path := f"shard-{rank}.hdf5", samples=8, max_length=40, vocab_size=STILL.vocab_size)
    own, joined = (
        ShardDataset(path, rank=rank, world_size=2).batch(range(4)),
        ShardDataset(path).batch(range(8)),
    )
    # Otherwise a plain mean over each rank's own words would do.
    assert 2 * np.count_nonzero(own.masked_lm_labels) != np.count_nonzero(joined.masked_lm_labels)
    return own, joined


def assert_same_gradients(found, expected):
    assert len(found) == len(expected) > 30
    for index, (actual, wanted) in enumerate(zip(found, expected, strict=True)):
        assert np.abs(actual - wanted).max() < 2e-5 * np.abs(wanted).max(), f"parameter {index}"
