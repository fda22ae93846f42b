"""Planting each known fault in an honest computation, to see which a check would let through."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.parity.core.comparison import Comparison
from bert_parity.parity.core.probes import probe_fixture
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.sizes import oracle_module
from bert_parity.parity.core.tensors import CHAIN, FORWARD, PROBE, Key
from bert_parity.parity.core.trace import Header, MemoryTrace
from bert_parity.parity.diagnosis.edits import LayerUnderTest
from bert_parity.parity.diagnosis.evidence import PlacedFault, Stack, few_sequences
from bert_parity.parity.diagnosis.faults import KNOWN
from bert_parity.parity.oracle.model import Oracle
from bert_parity.parity.verdict.judge import Judge
from bert_parity.parity.verdict.references import OracleReference

_MOST_ROWS = 1024
_MEMORY = 2**30  # For the traces that are judged together.
_PROBED_FOR = "layernorm-eps"
# `FaultyLayer` has no backward pass for these.
_FORWARD_ONLY = ("norm-order", "norm-missing", "rotary-pairing", "rotary-positions", "gate-swapped")


@dataclass(frozen=True)
class Trial:
    """
    Attributes:
        caught: By the fixture itself; for eps, by the probe that is there for it.
        by_probe, by_output: The probe shows it; the encoder's output alone would.
        ratio: The largest error over allowance.
    """

    cause: str
    detail: str
    caught: bool
    by_probe: bool
    by_output: bool
    ratio: float


def affordable(fixture: Fixture) -> Fixture:
    """Some of a large batch's sequences. The rest could only show more, so this errs towards blind."""
    chosen = few_sequences(fixture.mask, _MOST_ROWS)
    if fixture.mask.size <= _MOST_ROWS or len(chosen) == len(fixture.mask):
        return fixture
    arrays = {name: getattr(fixture, name)[chosen] for name in ("hidden_states", "mask", "output_gradient")}
    return replace(fixture.without_embeddings(), **arrays)


class Experiment:
    """`false_alarms` are the tensors that fail with no fault planted, under too tight a tolerance."""

    def __init__(self, fixture: Fixture, settings: Settings) -> None:
        oracle_module(fixture, "cpu")
        self._settings, self._oracle = settings, Oracle(fixture, settings.precision)
        self._probe = replace(self._oracle, fixture=probe_fixture(fixture, settings.precision))
        (control,) = self._judged([self._trace([])])
        self.false_alarms = {(item.case, item.key) for item in control if not item.passed}

    def trials(self, layer: int) -> Iterator[Trial]:
        oracle = self._oracle
        # In the nearest layer that can have it. A fault that the config rules out, such as the other GELU in
        # a ReLU model, has nothing to plant.
        nearest = sorted(range(oracle.depth), key=lambda index: abs(index - layer))
        places = [LayerUnderTest(oracle.fixture.config, oracle.precision, layer=index) for index in nearest]
        waiting: list[PlacedFault] = []
        for cause, known in KNOWN.items():
            possible = (
                PlacedFault(cause, fault, (at.layer,)) for at in places if (fault := known.planted(at))
            )
            waiting += itertools.islice(possible, 1)
        while waiting:
            first = self._trace(waiting[:1])
            size = sum(array.nbytes for tensors in first.cases.values() for array in tensors.values())
            count = max(1, _MEMORY // size)
            batch, waiting = waiting[:count], waiting[count:]
            yield from map(
                self._trial, batch, self._judged([first, *(self._trace([item]) for item in batch[1:])])
            )

    def _trace(self, faults: Sequence[PlacedFault]) -> MemoryTrace:
        backward = not self._settings.forward_only and all(item.cause not in _FORWARD_ONLY for item in faults)
        cases = {CHAIN: _planted(self._oracle, faults, backward), PROBE: _planted(self._probe, faults, False)}
        return MemoryTrace(Header("", "", self._settings.dtype), cases)

    def _judged(self, traces: Sequence[MemoryTrace]) -> list[list[Comparison]]:
        named = {str(number): trace for number, trace in enumerate(traces)}
        reference = OracleReference(self._oracle, self._settings.forward_only)
        with np.errstate(all="ignore"):
            judgements = Judge(self._oracle.fixture, self._settings, reference).judge(lambda: named)
        return [judgements[name].comparisons for name in named]

    def _trial(self, placed: PlacedFault, comparisons: Sequence[Comparison]) -> Trial:
        final = self._oracle.fixture.architecture.final_norm
        telling = [item for item in comparisons if (item.case, item.key) not in self.false_alarms]
        failed = {(item.case, item.key) for item in telling if not item.passed}
        counted = [item for item in telling if item.case != PROBE or placed.cause == _PROBED_FOR]
        return Trial(
            placed.cause,
            placed.fault.detail,
            caught=not all(item.passed for item in counted),
            by_probe=any(case == PROBE for case, _ in failed),
            by_output=(CHAIN, Key(self._oracle.depth - 1, FORWARD, final.writes if final else "output"))
            in failed,
            ratio=max((item.ratio for item in counted), default=0.0),
        )


def _planted(oracle: Oracle, faults: Sequence[PlacedFault], backward: bool) -> dict[Key, np.ndarray]:
    stack = Stack.of_batch(oracle, backward)
    with np.errstate(all="ignore"):
        return {
            key: oracle.precision.store(array) for key, array in stack.run(faults, {}, honest=True).items()
        }
