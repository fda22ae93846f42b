"""A whole model's embeddings, forward and backward, on the host. The oracle's fixture must have them."""

from collections.abc import Mapping

import numpy as np

from bert_parity.fixtures.model.parameters import Weights
from bert_parity.parity.core.tensors import BACKWARD, EMBEDDINGS, FORWARD, Key
from bert_parity.parity.oracle.arithmetic import Exact
from bert_parity.parity.oracle.layer import standardise, standardise_backward
from bert_parity.parity.oracle.model import Oracle

Ids = Mapping[str, np.ndarray]  # For each table that is used, such as "word", the [B, S] rows to look up.


def embed(
    oracle: Oracle, arithmetic: Exact, ids: Ids, weights: Weights | None = None, eps: float | None = None
) -> np.ndarray:
    """LayerNorm of the sum of the rows looked up. `weights` and `eps` are for the replay of faults."""
    eps = oracle.fixture.config.layer_norm_eps if eps is None else eps
    unit, _ = standardise(_summed(oracle, arithmetic, ids), eps)
    gain, bias = oracle.outer_parameters(oracle.fixture.architecture.embedding_norm, arithmetic, weights)
    return arithmetic.rounded(unit * gain + bias)


def embedding_gradients(
    oracle: Oracle, arithmetic: Exact, ids: Ids, upstream: np.ndarray
) -> dict[Key, np.ndarray]:
    """The norm's input and its output's gradient, then the parameters' gradients. `upstream` is [B, S, H]."""
    fixture, summed, norm = (
        oracle.fixture,
        _summed(oracle, arithmetic, ids),
        oracle.fixture.architecture.embedding_norm,
    )
    unit, deviation = standardise(summed, fixture.config.layer_norm_eps)
    dy = oracle.real_rows(upstream).astype(arithmetic.dtype)
    gain, _ = oracle.outer_parameters(norm, arithmetic)
    dsummed = arithmetic.rounded(standardise_backward(dy * gain, unit, deviation))
    gradients = {norm.writes: dy, norm.weight: arithmetic.total(dy * unit), norm.bias: arithmetic.total(dy)}
    for table, rows in ids.items():
        picked, places = np.unique(rows[fixture.mask == 1], return_inverse=True)
        name = f"embeddings.{table}.weight"
        gradients[name] = np.zeros(fixture.outer_weights[name].shape, dy.dtype)
        gradients[name][picked] = arithmetic.totals(dsummed, places)
    backward = {Key(EMBEDDINGS, BACKWARD, name): array for name, array in gradients.items()}
    return {Key(EMBEDDINGS, FORWARD, norm.reads): summed} | backward


def _summed(oracle: Oracle, arithmetic: Exact, ids: Ids) -> np.ndarray:
    fixture, total = oracle.fixture, np.zeros((), np.float32)
    for table, rows in ids.items():
        picked = fixture.outer_weights[f"embeddings.{table}.weight"][rows[fixture.mask == 1]]
        total = arithmetic.rounded(total + oracle.given(picked).astype(arithmetic.dtype))
    return total
