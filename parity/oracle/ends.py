"""A whole model's embeddings and pooler, forward and backward, on the host.

The oracle's fixture must have embeddings. `weights` replaces some of them, for the replay of faults.
"""

from collections.abc import Callable, Mapping

import numpy as np

from bert_parity.parity.core.tensors import BACKWARD, EMBEDDINGS, FORWARD, Key
from bert_parity.parity.oracle.arithmetic import Exact
from bert_parity.parity.oracle.layer import standardise, standardise_backward
from bert_parity.parity.oracle.model import Oracle

Arrays = Mapping[str, np.ndarray]


def embed(
    oracle: Oracle, count: Exact, ids: Arrays, weights: Arrays | None = None, eps: float | None = None
) -> np.ndarray:
    """LayerNorm of the sum of the rows that `ids` picks from each table, such as "word"."""
    eps = oracle.fixture.config.layer_norm_eps if eps is None else eps
    unit, _ = standardise(_summed(oracle, count, ids), eps)
    gain, bias = _parameters(oracle, count, "embeddings.norm", weights)
    return count.rounded(unit * gain + bias)


def embedding_gradients(
    oracle: Oracle, count: Exact, ids: Arrays, upstream: np.ndarray
) -> dict[Key, np.ndarray]:
    """Those of the parameters, after the terms that the norm's are sums of. `upstream` is [B, S, H]."""
    fixture, summed = oracle.fixture, _summed(oracle, count, ids)
    unit, deviation = standardise(summed, fixture.config.layer_norm_eps)
    dy = oracle.real_rows(upstream).astype(count.dtype)
    gain, _ = _parameters(oracle, count, "embeddings.norm")
    dsummed = count.rounded(standardise_backward(dy * gain, unit, deviation))
    gradients = {"output": dy, "norm.weight": count.total(dy * unit), "norm.bias": count.total(dy)}
    for table, rows in ids.items():
        picked, places = np.unique(rows[fixture.mask == 1], return_inverse=True)
        gradient = np.zeros(fixture.outer_weights[f"embeddings.{table}.weight"].shape, dy.dtype)
        gradient[picked] = count.totals(dsummed, places)
        gradients[f"{table}.weight"] = gradient
    return {Key(EMBEDDINGS, FORWARD, "embeddings.sum"): summed} | {
        Key(EMBEDDINGS, BACKWARD, f"embeddings.{name}"): array for name, array in gradients.items()
    }


def pool(
    oracle: Oracle,
    count: Exact,
    output: np.ndarray,
    weights: Arrays | None = None,
    activation: Callable[[np.ndarray], np.ndarray] = np.tanh,
) -> np.ndarray:
    """tanh(x W + b) of position 0, for the sequences in which that is a real token."""
    weight, bias = _parameters(oracle, count, "pooler", weights)
    x = output[_first_rows(oracle)].astype(count.dtype)
    return count.rounded(activation(count.rounded(count.product("pooler", x, weight.T) + bias)))


def pooler_gradients(
    oracle: Oracle, count: Exact, output: np.ndarray, upstream: np.ndarray
) -> dict[Key, np.ndarray]:
    """Those of the parameters, after their terms, and of all the encoder's rows. `upstream` is [B, H]."""
    first, pooled = _first_rows(oracle), pool(oracle, count, output)
    x, (weight, _) = output[first].astype(count.dtype), _parameters(oracle, count, "pooler")
    dy = oracle.given(upstream[oracle.fixture.mask[:, 0] == 1])
    dz = count.rounded(dy * count.rounded(1 - count.rounded(pooled * pooled)))
    dx = np.zeros(output.shape, x.dtype)
    dx[first] = count.product("dx", dz, weight)
    gradients = {
        "preactivation": dz,
        "weight": count.product("dw", dz.T, x),
        "bias": count.total(dz),
        "input": dx,
    }
    return {Key(oracle.depth, FORWARD, "pooler.input"): x} | {
        Key(oracle.depth, BACKWARD, f"pooler.{name}"): array for name, array in gradients.items()
    }


def _summed(oracle: Oracle, count: Exact, ids: Arrays) -> np.ndarray:
    fixture, total = oracle.fixture, np.zeros((), np.float32)
    for table, rows in ids.items():
        picked = fixture.outer_weights[f"embeddings.{table}.weight"][rows[fixture.mask == 1]]
        total = count.rounded(total + oracle.given(picked).astype(count.dtype))
    return total


def _parameters(
    oracle: Oracle, count: Exact, module: str, replaced: Arrays | None = None
) -> list[np.ndarray]:
    weights = {**oracle.fixture.outer_weights, **(replaced or {})}
    return [oracle.given(weights[f"{module}.{kind}"]).astype(count.dtype) for kind in ("weight", "bias")]


def _first_rows(oracle: Oracle) -> np.ndarray:
    lengths = oracle.fixture.lengths
    return (np.cumsum(lengths) - lengths)[oracle.fixture.mask[:, 0] == 1]
