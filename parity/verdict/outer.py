"""What the oracle expects of a whole model's embeddings and pooler. Its fixture must have them."""

from collections.abc import Mapping

import numpy as np

from bert_parity.parity.core.comparison import Expected
from bert_parity.parity.core.outer_inputs import embedding_upstream, looked_up, pooler_upstream
from bert_parity.parity.core.tensors import EMBEDDINGS, END_GRADIENTS, FORWARD, Key
from bert_parity.parity.oracle.arithmetic import Exact, Honest
from bert_parity.parity.oracle.ends import embed, embedding_gradients, pool, pooler_gradients
from bert_parity.parity.oracle.model import Oracle
from bert_parity.parity.verdict.allowance import expect, expect_in_layer


def of_embeddings(
    oracle: Oracle, embedded: Mapping[str, bool], case: str, backward: bool
) -> dict[Key, Expected]:
    """`embedded` is from the trace's header."""
    ids, counts = looked_up(oracle.fixture, embedded, case), (Exact(), Honest(oracle.dtype))
    exact, honest = (embed(oracle, count, ids) for count in counts)
    expectations = {Key(EMBEDDINGS, FORWARD, "embeddings.output"): expect(exact, honest, oracle.dtype)}
    if backward:
        upstream = embedding_upstream(oracle.fixture, embedded)
        expectations |= _gradients(oracle, *(embedding_gradients(oracle, c, ids, upstream) for c in counts))
    return expectations


def of_pooler(oracle: Oracle, exact: np.ndarray, honest: np.ndarray, backward: bool) -> dict[Key, Expected]:
    """From the encoder's output, as each of the two runs has it."""
    runs = (Exact(), exact), (Honest(oracle.dtype), honest)
    pooled = [pool(oracle, *run) for run in runs]
    expectations = {Key(oracle.depth, FORWARD, "pooler.output"): expect(pooled[0], pooled[1], oracle.dtype)}
    if backward:
        upstream = pooler_upstream(oracle.fixture)
        expectations |= _gradients(oracle, *(pooler_gradients(oracle, *run, upstream) for run in runs))
    return expectations


def _gradients(oracle: Oracle, *runs: Mapping[Key, np.ndarray]) -> dict[Key, Expected]:
    exact, honest = runs
    measured: dict[Key, Expected] = {}
    for key in exact:
        measured[key] = expect_in_layer(key, exact, honest[key], oracle.dtype, measured)
    return {
        key: item for key, item in measured.items() if key.direction != FORWARD and key.name in END_GRADIENTS
    }
