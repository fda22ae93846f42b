"""Explaining parameters that do not hold the fixture's values."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from bert_parity.fixtures.model.parameters import split_name
from bert_parity.fixtures.model.precision import BFLOAT16, FLOAT16
from bert_parity.parity.core.arrays import round_to, upload
from bert_parity.parity.core.probes import with_embeddings
from bert_parity.parity.core.results import Finding
from bert_parity.parity.core.tensors import FORWARD, WEIGHTS, Key
from bert_parity.parity.core.trace import Tensors
from bert_parity.parity.diagnosis.edits import Fault, LayerUnderTest
from bert_parity.parity.diagnosis.faults import KNOWN
from bert_parity.parity.oracle.model import Oracle
from bert_parity.parity.verdict.allowance import expect_weight

_SAMPLE = 4096
_RELATED = 0.5  # A correlation that unrelated parameters of 64 or more elements all but never reach.


def explain_weights(oracle: Oracle, trace: Tensors, wrong: Sequence[Key]) -> list[Finding]:
    findings: list[Finding] = []
    for layer in sorted({key.layer for key in wrong}):
        keys = sorted(
            (key for key in wrong if key.layer == layer),
            key=lambda key: (key.name.endswith("bias"), key.order),
        )
        held = {key.name: upload(trace.read(WEIGHTS, key), np) for key in keys}
        findings += _explain_layer(oracle, layer, keys[0].in_encoder, held)
    return findings


def _explain_layer(
    oracle: Oracle, layer: int, in_encoder: bool, held: dict[str, np.ndarray]
) -> Iterator[Finding]:
    fixture = oracle.fixture
    source = fixture.layer_weights(layer) if in_encoder else with_embeddings(fixture).outer_weights
    expected = {name: oracle.given(array) for name, array in source.items()}
    rewrites = list(_rewrites(oracle, layer, expected)) if in_encoder else []
    fresh: list[str] = []
    while held:
        name = next(iter(held))
        explaining = [
            (cause, detail, changes)
            for cause, detail, changes in [*rewrites, *_of_one(name, expected[name])]
            if name in changes
            and all(_same(held.get(each, expected[each]), value, oracle) for each, value in changes.items())
        ]
        # An untouched module's bias is zero too, so there it is no fault of its own.
        if explaining and not (name.endswith("bias") and name.replace("bias", "weight") in fresh):
            cause, detail, changes = max(explaining, key=lambda entry: len(entry[2].keys() & held.keys()))
            yield Finding(Key(layer, FORWARD, name), cause, detail, KNOWN[cause].remedy)
            held = {each: array for each, array in held.items() if each not in changes}
        elif origin := _origin(oracle, name, held.pop(name), expected[name]):
            yield Finding(Key(layer, FORWARD, name), None, origin)
        else:
            fresh.append(name)
    if fresh:
        others = f" and {len(fresh) - 1} more of its layer's" if len(fresh) > 1 else ""
        detail = f"The values of {fresh[0]}{others} come from nowhere in the checkpoint"
        yield Finding(
            Key(layer, FORWARD, fresh[0]), "weights-not-loaded", detail, KNOWN["weights-not-loaded"].remedy
        )


def _rewrites(
    oracle: Oracle, layer: int, expected: Mapping[str, np.ndarray]
) -> Iterator[tuple[str, str, dict[str, np.ndarray]]]:
    for cause, known in KNOWN.items():
        for suspect in known.suspects(LayerUnderTest(oracle.fixture.config, layer=layer)):
            if isinstance(suspect, Fault) and suspect.rewrite:
                yield cause, suspect.detail, suspect.rewrite(expected)
    for precision in (FLOAT16, BFLOAT16):
        rounded = {name: round_to(array, precision) for name, array in expected.items()}
        yield "reduced-precision", f"The weights were rounded to {precision.name}", rounded


def _of_one(name: str, expected: np.ndarray) -> Iterator[tuple[str, str, dict[str, np.ndarray]]]:
    if expected.ndim == 2 and len(expected) == expected.shape[1]:
        yield "weight-transposed", f"{name} is transposed", {name: expected.T}
    if name.endswith("bias"):
        yield "bias-missing", f"{name} is left out", {name: np.zeros_like(expected)}
    for precision in (FLOAT16, BFLOAT16):
        yield (
            "reduced-precision",
            f"The weights were rounded to {precision.name}",
            {name: round_to(expected, precision)},
        )


def _same(held: np.ndarray, value: np.ndarray, oracle: Oracle) -> bool:
    return expect_weight(value, oracle.precision).compare(WEIGHTS, Key(0, FORWARD, ""), held).passed


def _origin(oracle: Oracle, name: str, held: np.ndarray, expected: np.ndarray) -> str | None:
    """Where a parameter's values came from, or None if they have nothing to do with the fixture's."""
    if not np.isfinite(held).all():
        return f"{name} holds NaN or infinity"
    size = np.linalg.norm(held.astype(np.float64))
    for other, array in {**oracle.fixture.weights, **oracle.fixture.outer_weights}.items():
        if array.size != held.size:
            continue
        layer, role = split_name(other)
        owner = role if layer is None else f"layer {layer}'s {role}"
        if array.shape == held.shape and _related(held, array) and _same(held, oracle.given(array), oracle):
            return f"{name} holds {owner}"
        if size and abs(np.linalg.norm(oracle.given(array).astype(np.float64)) / size - 1) < 1e-9:
            return f"{name} holds the values of {owner} in another order"
    if _related(held, expected) or np.mean(held == expected) > 0.2:
        return f"{name} is like the checkpoint's, but not equal to it"
    return None


def _related(first: np.ndarray, second: np.ndarray) -> bool:
    samples = [
        array.reshape(-1)[:: max(1, array.size // _SAMPLE)].astype(np.float64) for array in (first, second)
    ]
    return (
        all(sample.std() > 0 for sample in samples)
        and abs(np.corrcoef(samples[0], samples[1])[0, 1]) > _RELATED
    )
