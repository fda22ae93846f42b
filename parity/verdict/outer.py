"""What the oracle expects of a whole model's embeddings and pooler. Its fixture must have them."""

from collections.abc import Mapping

import numpy as np

from bert_parity.parity.core.comparison import Expected
from bert_parity.parity.core.outer_inputs import embedding_upstream, looked_up, pooler_upstream
from bert_parity.parity.core.tensors import EMBEDDINGS, FORWARD, OUTER_GRADIENTS, Key
from bert_parity.parity.oracle.arithmetic import Exact, Honest
from bert_parity.parity.oracle.embeddings import embed, embedding_gradients
from bert_parity.parity.oracle.model import Oracle
from bert_parity.parity.oracle.pooler import pool, pooler_gradients
from bert_parity.parity.verdict.allowance import expect, expect_in_layer


def of_embeddings(
    oracle: Oracle, embedded: Mapping[str, bool], case: str, backward: bool
) -> dict[Key, Expected]:
    """`embedded` is from the trace's header."""
    ids, counts = looked_up(oracle.fixture, embedded, case), (Exact(), Honest(oracle.precision))
    exact, honest = (embed(oracle, count, ids) for count in counts)
    expectations = {Key(EMBEDDINGS, FORWARD, "embeddings.output"): expect(exact, honest, oracle.precision)}
    if backward:
        upstream = embedding_upstream(oracle.fixture, embedded)
        expectations |= _gradients(oracle, *(embedding_gradients(oracle, c, ids, upstream) for c in counts))
    return expectations


def of_pooler(oracle: Oracle, exact: np.ndarray, honest: np.ndarray, backward: bool) -> dict[Key, Expected]:
    """From the encoder's output, as each of the two runs has it."""
    runs = (Exact(), exact), (Honest(oracle.precision), honest)
    pooled = [pool(oracle, *run) for run in runs]
    expectations = {
        Key(oracle.depth, FORWARD, "pooler.output"): expect(pooled[0], pooled[1], oracle.precision)
    }
    if backward:
        upstream = pooler_upstream(oracle.fixture)
        expectations |= _gradients(oracle, *(pooler_gradients(oracle, *run, upstream) for run in runs))
    return expectations


def _gradients(oracle: Oracle, *runs: Mapping[Key, np.ndarray]) -> dict[Key, Expected]:
    exact, honest = runs
    measured: dict[Key, Expected] = {}
    for key in exact:
        measured[key] = expect_in_layer(
            key, exact, honest[key], oracle.precision, measured, oracle.fixture.architecture
        )
    return {
        key: item
        for key, item in measured.items()
        if key.direction != FORWARD and key.name in OUTER_GRADIENTS
    }
