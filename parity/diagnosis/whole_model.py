"""Explaining a whole model's wrong embeddings or pooler, each by itself."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from bert_parity.parity.core.arrays import upload
from bert_parity.parity.core.comparison import Comparison, Expected, root_mean_square
from bert_parity.parity.core.outer_inputs import looked_up
from bert_parity.parity.core.results import Finding
from bert_parity.parity.core.tensors import BACKWARD, CHAIN, EMBEDDINGS, FORWARD, UNTYPED, Key
from bert_parity.parity.core.trace import Tensors
from bert_parity.parity.diagnosis.fault_search import UNEXPLAINED, non_finite
from bert_parity.parity.diagnosis.faults import KNOWN, USUAL_EPS, eps_detail, gradient_detail
from bert_parity.parity.diagnosis.fitting import fit, roundings
from bert_parity.parity.diagnosis.returned import SKIPPED_POOLER, WRONG_POOLING
from bert_parity.parity.diagnosis.signatures import dropout_scale
from bert_parity.parity.oracle.arithmetic import Exact, Honest
from bert_parity.parity.oracle.embeddings import embed, project, summed_rows
from bert_parity.parity.oracle.model import Oracle
from bert_parity.parity.oracle.pooler import pool
from bert_parity.parity.oracle.poolings import FIRST, SECOND, USUAL
from bert_parity.parity.verdict.allowance import expect
from bert_parity.parity.verdict.outer import of_embeddings, of_pooler

Replay = Callable[..., np.ndarray]  # Of an arithmetic, and of keywords that change the computation.

# A replay must leave at most this share of the error, or it may only have nudged it under the allowance.
_LEFT = 0.25
_POOLER_ACTIVATIONS = {"identity": "missing", "relu": "ReLU", "tanh": "tanh"}


class _Suspect(NamedTuple):
    """`cause` is None for a mistake that can be described, but is none of the known faults."""

    cause: str | None
    detail: str
    replay: Replay
    remedy: str = ""
    setting: tuple[str, object] | None = None


def explain_outer(oracle: Oracle, trace: Tensors, failures: Sequence[Comparison]) -> list[Finding]:
    """`failures` are the embeddings' or the pooler's, in order. The oracle's fixture has their weights."""
    if failures[0].key.layer != EMBEDDINGS:
        failures = _poolers_own(oracle, trace, failures)
    if not failures or failures[0].difference is None:
        return []
    if failures[0].key.direction == BACKWARD:
        return [_explain_gradients(oracle, trace, failures)]
    failure = min(failures, key=lambda item: (item.key.order, item.case != CHAIN))
    key, seen = failure.key, upload(trace.read(failure.case, failure.key), np)
    if key.name == "pooler.output":
        right: Replay = partial(pool, oracle, output=_encoders_output(oracle, trace))
        suspects = _pooler_suspects(oracle, right, _encoders_output(oracle, trace))
    else:
        ids = looked_up(oracle.fixture, trace.header.embedded, failure.case)
        right = partial(_embed, oracle, ids=ids)
        suspects = _embedding_suspects(oracle, right, ids, seen, failure.case)
    if failure.difference and failure.difference.non_finite:
        return [non_finite(key)]
    error = root_mean_square(seen - right(Exact()))
    for cause, detail, replay, remedy, setting in suspects:
        left = expect(replay(Exact()), replay(Honest(oracle.precision)), oracle.precision).compare(
            CHAIN, key, seen
        )
        if left.passed and left.error <= _LEFT * error:
            return [Finding(key, cause, detail, remedy or (KNOWN[cause].remedy if cause else ""), setting)]
    return [Finding(key, None, UNEXPLAINED)]


def _encoders_output(oracle: Oracle, trace: Tensors) -> np.ndarray:
    return upload(trace.read(CHAIN, Key(oracle.depth - 1, FORWARD, "encoder.output")), np)


def _alone(oracle: Oracle, trace: Tensors, layer: int) -> dict[Key, Expected]:
    """What is expected of the embeddings or the pooler, on the input that it had in the trace."""
    if layer == EMBEDDINGS:
        return of_embeddings(oracle, trace.header.embedded, CHAIN, backward=True)
    output = _encoders_output(oracle, trace)
    return of_pooler(oracle, output, output, backward=True) if np.isfinite(output).all() else {}


def _poolers_own(oracle: Oracle, trace: Tensors, failures: Sequence[Comparison]) -> list[Comparison]:
    """Drop the failures in which the pooler only passed on the encoder's error."""
    alone = _alone(oracle, trace, oracle.depth)
    return [item for item in failures if item.key in alone and not _fits(trace, item, alone[item.key].value)]


def _fits(trace: Tensors, failure: Comparison, value: np.ndarray, factor: float = 1.0) -> bool:
    expected = Expected(value * factor, failure.allowance.scaled(abs(factor)), failure.magnitude)
    return expected.compare(CHAIN, failure.key, trace.read(CHAIN, failure.key)).passed


def _explain_gradients(oracle: Oracle, trace: Tensors, failures: Sequence[Comparison]) -> Finding:
    """A factor is named only if it mends all of the wrong gradients."""
    first = failures[0]
    key, seen = first.key, upload(trace.read(CHAIN, first.key), np)
    if first.difference and first.difference.non_finite:
        return non_finite(key)
    if not seen.any():
        remedy = "Remove what stops the gradient, such as detach or no_grad, or freeze the parameter"
        return Finding(key, None, f"No gradient reaches {key.name}", remedy)
    alone = _alone(oracle, trace, key.layer)
    if all(item.key in alone and item.difference for item in failures):
        right = alone[key].value
        for factor in roundings(float(np.vdot(seen, right) / np.vdot(right, right))):
            clear = root_mean_square(seen - factor * right) <= _LEFT * first.error
            if clear and all(_fits(trace, item, alone[item.key].value, factor) for item in failures):
                detail = gradient_detail(key.name, factor)
                return Finding(key, "gradient-scale", detail, KNOWN["gradient-scale"].remedy)
    return Finding(key, None, UNEXPLAINED)


def _embed(
    oracle: Oracle,
    arithmetic: Exact,
    ids: dict[str, np.ndarray],
    weights: dict[str, np.ndarray] | None = None,
    eps: float | None = None,
    factor: np.ndarray | float = 1.0,
) -> np.ndarray:
    return arithmetic.rounded(
        embed(oracle, arithmetic, ids, weights, eps) * np.asarray(factor, arithmetic.dtype)
    )


def _embedding_suspects(
    oracle: Oracle, right: Replay, ids: dict[str, np.ndarray], seen: np.ndarray, case: str
) -> Iterator[_Suspect]:
    gain, bias = oracle.fixture.outer_weights["embeddings.norm.weight"], "embeddings.norm.bias"
    for eps in _eps_values(oracle, right, seen):
        detail = eps_detail(eps, oracle.fixture.config.layer_norm_eps)
        yield _Suspect("layernorm-eps", detail, partial(right, eps=eps), setting=("layer_norm_eps", eps))
    if bias in oracle.fixture.outer_weights:
        for words, value in (("is left out", 0 * gain), ("holds the norm's weight", gain)):
            yield _Suspect("bias-missing", f"{bias} {words}", partial(right, weights={bias: value}))
    yield _Suspect(
        "norm-missing",
        "The first norm, that of the embeddings, is missing",
        lambda arithmetic: project(oracle, arithmetic, summed_rows(oracle, arithmetic, ids)),
    )
    for detail, remedy, other in _other_ids(oracle, ids, case):
        yield _Suspect(None, detail, partial(right, ids=other), remedy)
    if scale := dropout_scale(seen, right(Exact()), kept := seen != 0):
        detail = f"Dropout of {1 - 1 / scale:.2g} is applied to the embeddings in evaluation mode"
        yield _Suspect("dropout-active", detail, partial(right, factor=kept * scale))


def _eps_values(oracle: Oracle, right: Replay, seen: np.ndarray) -> Iterator[float]:
    yield from USUAL_EPS
    # The rows' variances are alike, so in half precision some eps would fit any slight shrinking.
    if not oracle.precision.is_narrow:
        fitted = fit(lambda eps: seen - right(Exact(), eps=eps), USUAL_EPS[0], lambda eps: 0 <= eps <= 1)
        yield from (eps for eps in roundings(fitted or 0.0) if 0 < eps <= 1)


def _other_ids(
    oracle: Oracle, ids: dict[str, np.ndarray], case: str
) -> Iterator[tuple[str, str, dict[str, np.ndarray]]]:
    """Each with a description and a remedy."""
    config, real = oracle.fixture.config, oracle.fixture.mask == 1
    first = int(ids["position"][real].min()) if "position" in ids else 0
    for start in sorted({0, 1, 2} - {first}) if "position" in ids else ():
        if (shifted := ids["position"] + start - first)[real].max() < config.max_position_embeddings:
            remedy = "BERT counts from 0 and RoBERTa from pad_token_id + 1; for RoBERTa give its --checkpoint"
            yield f"Positions count from {start}, expected {first}", remedy, ids | {"position": shifted}
    if "task_type" in ids:
        remedy = "Add row 0 of task_type_embeddings, as use_task_id asks"
        yield (
            "The task's embedding is not added",
            remedy,
            {name: ids[name] for name in ids if name != "task_type"},
        )
    if (types := ids.get("token_type")) is None:
        return
    when = " when none are given" if case == UNTYPED else ""
    remedy = "Add the embedding of each token's type, and of type 0 where none are given"
    yield (
        f"Token types are not added{when}",
        remedy,
        {name: ids[name] for name in ids if name != "token_type"},
    )
    for value in range(min(2, config.type_vocab_size)):
        yield f"Every token has type {value}{when}", remedy, ids | {"token_type": np.full_like(types, value)}


def _pooler_suspects(oracle: Oracle, right: Replay, output: np.ndarray) -> Iterator[_Suspect]:
    yield from _other_poolings(oracle, right, output)
    weight, bias = (oracle.fixture.outer_weights[f"pooler.{kind}"] for kind in ("weight", "bias"))
    expected = oracle.fixture.architecture.pooler_activation
    for activation, words in _POOLER_ACTIVATIONS.items():
        detail = f"The pooler's activation is {words}, expected {'tanh' if expected == 'tanh' else 'none'}"
        remedy = "Apply tanh in the pooler" if expected == "tanh" else "Apply tanh only if pool_act is tanh"
        yield _Suspect("activation", detail, partial(right, activation=activation), remedy)
    transposed = partial(right, weights={"pooler.weight": weight.T})
    yield _Suspect("weight-transposed", "pooler.weight is transposed", transposed)
    yield _Suspect(
        "bias-missing", "pooler.bias is left out", partial(right, weights={"pooler.bias": 0 * bias})
    )


def _other_poolings(oracle: Oracle, right: Replay, output: np.ndarray) -> Iterator[_Suspect]:
    """The pooler is left out, or reads something other than the first token."""
    mask = oracle.fixture.mask
    hidden = np.zeros((*mask.shape, output.shape[1]))
    hidden[mask == 1] = output
    for pooling in (*USUAL, SECOND):
        pooled = pooling.of(hidden, mask)[0]

        def unchanged(arithmetic: Exact, rows: np.ndarray = pooled[mask[:, 0] == 1]) -> np.ndarray:
            return arithmetic.rounded(rows.astype(arithmetic.dtype))

        detail = f"The pooler is not applied: the output is {pooling.words}"
        yield _Suspect(SKIPPED_POOLER, detail, unchanged, "Pass the first token through the pooler")
        if pooling is not FIRST:
            everywhere = oracle.given(np.repeat(pooled, oracle.fixture.lengths, axis=0).astype(np.float32))
            detail = f"The pooler reads {pooling.words}, expected the first token"
            yield _Suspect(WRONG_POOLING, detail, partial(right, output=everywhere), "Pool position 0")
