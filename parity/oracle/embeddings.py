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
    """LayerNorm of the sum of the rows looked up, and any projection of that.

    `weights` and `eps` are for the replay of faults.
    """
    normed = _normed(oracle, arithmetic, ids, weights, eps)
    return project(oracle, arithmetic, normed, weights)


def project(oracle: Oracle, arithmetic: Exact, x: np.ndarray, weights: Weights | None = None) -> np.ndarray:
    if (role := oracle.fixture.architecture.embedding_projection) is None:
        return x
    weight, bias = oracle.outer_parameters(role, arithmetic, weights)
    return arithmetic.rounded(arithmetic.product(role.name, x, weight.T) + bias)


def embedding_gradients(
    oracle: Oracle, arithmetic: Exact, ids: Ids, upstream: np.ndarray
) -> dict[Key, np.ndarray]:
    """Each module's input and its output's gradient, then the parameters' gradients.

    `upstream` is [B, S, H].
    """
    fixture, summed = oracle.fixture, summed_rows(oracle, arithmetic, ids)
    norm, dy = fixture.architecture.embedding_norm, oracle.real_rows(upstream).astype(arithmetic.dtype)
    inputs, gradients = {norm.reads: summed}, {}
    if role := fixture.architecture.embedding_projection:
        inputs[role.reads] = x = _normed(oracle, arithmetic, ids)
        gradients = {role.writes: dy, role.weight: arithmetic.product("dw", dy.T, x)}
        gradients[role.bias] = arithmetic.total(dy)
        dy = arithmetic.product("dx", dy, oracle.outer_parameters(role, arithmetic)[0])
    unit, deviation = standardise(summed, fixture.config.layer_norm_eps)
    gain = oracle.outer_parameters(norm, arithmetic)[0]
    dsummed = arithmetic.rounded(standardise_backward(dy * gain, unit, deviation))
    gradients |= {norm.writes: dy, norm.weight: arithmetic.total(dy * unit)}
    if norm.has_bias:
        gradients[norm.bias] = arithmetic.total(dy)
    for table, rows in ids.items():
        picked, places = np.unique(rows[fixture.mask == 1], return_inverse=True)
        name = f"embeddings.{table}.weight"
        gradients[name] = np.zeros(fixture.outer_weights[name].shape, dy.dtype)
        gradients[name][picked] = arithmetic.totals(dsummed, places, len(picked))
    forward = {Key(EMBEDDINGS, FORWARD, name): array for name, array in inputs.items()}
    return forward | {Key(EMBEDDINGS, BACKWARD, name): array for name, array in gradients.items()}


def _normed(
    oracle: Oracle, arithmetic: Exact, ids: Ids, weights: Weights | None = None, eps: float | None = None
) -> np.ndarray:
    eps = oracle.fixture.config.layer_norm_eps if eps is None else eps
    unit, _ = standardise(summed_rows(oracle, arithmetic, ids), eps)
    gain, *bias = oracle.outer_parameters(oracle.fixture.architecture.embedding_norm, arithmetic, weights)
    return arithmetic.rounded(unit * gain + sum(bias))


def summed_rows(oracle: Oracle, arithmetic: Exact, ids: Ids) -> np.ndarray:
    fixture, total = oracle.fixture, np.zeros((), np.float32)
    for table, rows in ids.items():
        picked = fixture.outer_weights[f"embeddings.{table}.weight"][rows[fixture.mask == 1]]
        total = arithmetic.rounded(total + oracle.given(picked).astype(arithmetic.dtype))
    return total
