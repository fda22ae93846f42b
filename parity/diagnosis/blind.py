"""Planting each known fault in an honest computation, to see which a check would let through."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from bert_parity.fixtures.fixture import Fixture
from bert_parity.parity.arrays import cast
from bert_parity.parity.diagnosis.faults import KNOWN, Scene
from bert_parity.parity.diagnosis.replay import Placed, Stack, few_sequences
from bert_parity.parity.oracle.model import Oracle
from bert_parity.parity.probes import probe_fixture
from bert_parity.parity.settings import Settings
from bert_parity.parity.sizes import oracle_module
from bert_parity.parity.tensors import CHAIN, FORWARD, PROBE, Key
from bert_parity.parity.trace import Header, MemoryTrace
from bert_parity.parity.verdict.judge import Judge, Judgement
from bert_parity.parity.verdict.yardsticks import OracleYardstick

_MOST_ROWS = 1024
_MEMORY = 2**30  # For the traces that are judged together.


@dataclass(frozen=True)
class Trial:
    """`ratio` is the largest error over allowance. `by_output`: the encoder's output alone would show it."""

    cause: str
    detail: str
    caught: bool
    by_output: bool
    ratio: float


def affordable(fixture: Fixture) -> Fixture:
    """Some of a large batch's sequences. The rest could only show more, so this errs towards blind."""
    chosen = few_sequences(fixture.mask, _MOST_ROWS)
    if fixture.mask.size <= _MOST_ROWS or len(chosen) == len(fixture.mask):
        return fixture
    arrays = {name: getattr(fixture, name)[chosen] for name in ("hidden_states", "mask", "output_gradient")}
    return replace(fixture.without_embeddings(), **arrays)


def trials(fixture: Fixture, settings: Settings, layer: int) -> Iterator[Trial]:
    oracle_module(fixture, "cpu")
    oracle, scene = Oracle(fixture, settings.dtype), Scene(fixture.config)
    probe = replace(oracle, fixture=probe_fixture(fixture, settings.dtype))
    # A fault that the config rules out, such as the other GELU in a ReLU model, has nothing to plant.
    waiting = [
        Placed(cause, fault, (layer,)) for cause, known in KNOWN.items() if (fault := known.planted(scene))
    ]
    while waiting:
        batch: dict[str, Placed] = {}
        traces: dict[str, MemoryTrace] = {}
        size = 0
        while waiting and size < _MEMORY:
            placed = waiting.pop(0)
            backward = (
                not settings.forward_only and placed.cause != "norm-order"
            )  # The oracle has none for it.
            cases = {CHAIN: _planted(oracle, placed, backward), PROBE: _planted(probe, placed, False)}
            batch[placed.cause] = placed
            traces[placed.cause] = MemoryTrace(Header(placed.cause, "", settings.dtype), cases)
            size += sum(array.nbytes for tensors in cases.values() for array in tensors.values())
        with np.errstate(all="ignore"):
            judgements = Judge(fixture, settings, OracleYardstick(oracle, settings.forward_only)).judge(
                traces.copy
            )
        for cause, placed in batch.items():
            yield _trial(placed, judgements[cause], oracle.depth)


def _planted(oracle: Oracle, placed: Placed, backward: bool) -> dict[Key, np.ndarray]:
    fixture = oracle.fixture
    sequences = np.flatnonzero(fixture.lengths).tolist()
    x, dy = (
        oracle.given(array[sequences]).reshape(-1, array.shape[-1])
        for array in (fixture.hidden_states, fixture.output_gradient)
    )
    stack = Stack.over(oracle, range(oracle.depth), sequences, x, dy if backward else None)
    with np.errstate(all="ignore"):
        return {key: cast(array, oracle.dtype) for key, array in stack.run([placed], {}, honest=True).items()}


def _trial(placed: Placed, judgement: Judgement, depth: int) -> Trial:
    failures = judgement.failures
    by_output = any((item.case, item.key) == (CHAIN, Key(depth - 1, FORWARD, "output")) for item in failures)
    ratio = max(item.ratio for item in judgement.comparisons)
    return Trial(placed.cause, placed.fault.detail, bool(failures), by_output, ratio)
