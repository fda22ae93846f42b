"""A whole model's pooler, forward and backward, on the host. The oracle's fixture must have its weights."""

import numpy as np

from bert_parity.fixtures.model.parameters import Weights
from bert_parity.parity.core.tensors import BACKWARD, FORWARD, Key
from bert_parity.parity.oracle.activations import ACTIVATIONS
from bert_parity.parity.oracle.arithmetic import Exact
from bert_parity.parity.oracle.model import Oracle


def pool(
    oracle: Oracle,
    arithmetic: Exact,
    output: np.ndarray,
    weights: Weights | None = None,
    activation: str | None = None,
) -> np.ndarray:
    """activation(x W + b) of position 0, for the sequences in which that is a real token.

    `weights` and `activation` are for the replay of faults.
    """
    weight, bias = oracle.outer_parameters(oracle.fixture.architecture.pooler, arithmetic, weights)
    x = output[_first_rows(oracle)].astype(arithmetic.dtype)
    z = arithmetic.rounded(arithmetic.product("pooler", x, weight.T) + bias)
    function = ACTIVATIONS[activation or oracle.fixture.architecture.pooler_activation]
    return arithmetic.rounded(function.value(z, arithmetic))


def pooler_gradients(
    oracle: Oracle, arithmetic: Exact, output: np.ndarray, upstream: np.ndarray
) -> dict[Key, np.ndarray]:
    """The pooler's input, then its gradients. `upstream` is [B, H]. The input's gradient has all rows."""
    role, first, rounded = oracle.fixture.architecture.pooler, _first_rows(oracle), arithmetic.rounded
    x, pooled = output[first].astype(arithmetic.dtype), pool(oracle, arithmetic, output)
    dy = oracle.given(upstream[oracle.fixture.mask[:, 0] == 1])
    has_tanh = oracle.fixture.architecture.pooler_activation == "tanh"
    dz = rounded(dy * rounded(1 - rounded(pooled * pooled))) if has_tanh else dy.astype(x.dtype)
    dx = np.zeros(output.shape, x.dtype)
    dx[first] = arithmetic.product("dx", dz, oracle.outer_parameters(role, arithmetic)[0])
    gradients = {
        role.writes: dz,
        role.weight: arithmetic.product("dw", dz.T, x),
        role.bias: arithmetic.total(dz),
        role.reads: dx,
    }
    backward = {Key(oracle.depth, BACKWARD, name): array for name, array in gradients.items()}
    return {Key(oracle.depth, FORWARD, role.reads): x} | backward


def _first_rows(oracle: Oracle) -> np.ndarray:
    lengths = oracle.fixture.lengths
    return (np.cumsum(lengths) - lengths)[oracle.fixture.mask[:, 0] == 1]
