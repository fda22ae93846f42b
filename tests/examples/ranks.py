"""What the two frameworks' scripts for a rank share. A launcher runs those, from test_*_example.py."""

import numpy as np
import pretraining

from bert_parity.fixtures import BertConfig, ShardDataset, TrainingState, generate_shard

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


def lamb_words(checkpoint, accumulate):
    """Three steps of 16 samples, with dropout, in two processes or with twice the accumulation in one."""
    words = "--optimizer lamb --device cpu --steps 3 --batch-size 4 --eval-samples 33 --eval-every 32"
    return f"{words} --accumulate {accumulate} --checkpoint {checkpoint} --events {checkpoint}.log".split()


def assert_same_run(first, second):
    """Up to the order of a sum. The first moments are the clipped gradients' running mean."""
    first, second = TrainingState.load(first), TrainingState.load(second)
    assert first.progress["position"] == second.progress["position"]
    names = [name for name in first.weights if "key.bias" not in name]  # That gradient is rounding alone.
    for name in names:
        ours, theirs = first.first_moments[name], second.first_moments[name]
        assert np.abs(ours - theirs).max() < 1e-3 * np.abs(theirs).max(), name
