"""Comparing traces with a reference, and with each other."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.parity.core.arrays import Array, module_of, round_to, upload
from bert_parity.parity.core.comparison import Comparison, Expected, error_map
from bert_parity.parity.core.probes import with_embeddings
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.tensors import (
    BACKWARD,
    CHAIN,
    FORWARD,
    ISOLATED,
    PROBE,
    SEGMENTED,
    UNTYPED,
    WEIGHTS,
    Key,
)
from bert_parity.parity.core.trace import Tensors
from bert_parity.parity.verdict.allowance import BETWEEN_TARGETS, expect_weight, for_target
from bert_parity.parity.verdict.references import Expectations, Reference, isolated_case

# An inner tensor this far off, in a layer whose results are right, is some other quantity.
_UNRELATED = 0.05


@dataclass
class Judgement:
    """Everything measured of one trace.

    Attributes:
        against_first: Its CHAIN compared with the first trace's.
        foreign: Inner tensors that turned out not to be what their module's name suggests.
        pictures: For each name that failed, the map of its first failure.
    """

    comparisons: list[Comparison] = field(default_factory=list)
    against_first: list[Comparison] = field(default_factory=list)
    foreign: set[tuple[str, str]] = field(default_factory=set)
    pictures: dict[tuple[str, str], tuple[Comparison, np.ndarray]] = field(default_factory=dict)

    @property
    def failures(self) -> list[Comparison]:
        """In the order in which a fault would reach them; of one tensor's, the clearest first."""
        return sorted((item for item in self.comparisons if not item.passed), key=_precedence)

    def add(self, comparison: Comparison, actual: Array, expected: Expected) -> None:
        self.comparisons.append(comparison)
        if comparison.passed or comparison.difference is None:
            return
        kept = self.pictures.get(comparison.key[1:])
        if kept is None or _precedence(comparison) < _precedence(kept[0]):
            self.pictures[comparison.key[1:]] = comparison, error_map(actual, expected)


class Judge:
    def __init__(self, fixture: Fixture, settings: Settings, reference: Reference) -> None:
        self._fixture, self._settings, self._reference = fixture, settings, reference
        self._depth = fixture.config.num_hidden_layers
        self._judgements: dict[str, Judgement] = {}

    def judge(
        self, wait: Callable[[], Mapping[str, Tensors]], progress: Callable[[str], None] = lambda _: None
    ) -> dict[str, Judgement]:
        """`wait` gives the traces. It is first called once there is something to compare them with."""
        traces: Mapping[str, Tensors] = {}
        for done, expectations in enumerate(self._reference.stack(CHAIN), start=1):
            if not (traces := wait()):
                return {}
            self._compare(expectations, traces, CHAIN)
            progress(f"compared the whole stack, {min(done, self._depth)} of {self._depth} layers")
        for layer in range(self._depth if self._depth > 1 else 0):
            for expectations, names in self._reference.isolated(layer, traces):
                self._compare(expectations, {name: traces[name] for name in names}, ISOLATED)
            progress(f"compared each layer alone, {layer + 1} of {self._depth} layers")
        for expectations in self._reference.stack(PROBE):
            self._compare(expectations, traces, PROBE)
        return self._finished(traces)

    def judge_stack(self, traces: Mapping[str, Tensors]) -> dict[str, Judgement]:
        """The CHAIN alone, of each trace by itself."""
        for expectations in self._reference.stack(CHAIN):
            for name, trace in traces.items():
                self._compare(expectations, {name: trace}, CHAIN)
        return self._finished(traces)

    def _finished(self, traces: Mapping[str, Tensors]) -> dict[str, Judgement]:
        for name, trace in traces.items():
            for case in (CHAIN, UNTYPED, SEGMENTED):
                if trace.header.embedded and trace.keys(case):
                    self._compare(self._reference.outer(trace, case), {name: trace}, case)
            for key in trace.keys(WEIGHTS):
                self._compare({key: self._expected_weight(key)}, {name: trace}, WEIGHTS)
            _drop_foreign(self._judgements.setdefault(name, Judgement()), trace.header.uncertain)
        return self._judgements

    def _compare(self, expectations: Expectations, traces: Mapping[str, Tensors], case: str) -> None:
        settings, tokens = self._settings, int(self._fixture.mask.sum())
        for key, measured in expectations.items():
            first: Expected | None = None
            for position, (name, trace) in enumerate(traces.items()):
                stored = isolated_case(trace) if case == ISOLATED else case
                if key not in trace.keys(stored):
                    continue
                expected = for_target(measured, key, trace.header, tokens, self._fixture).overridden(
                    settings.rtol, settings.atol
                )
                actual = upload(trace.read(stored, key), module_of(expected.value))
                judgement = self._judgements.setdefault(name, Judgement())
                judgement.add(expected.compare(case, key, actual), actual, expected)
                if first:
                    allowance = max(first.allowance, expected.allowance, key=lambda item: item.atol)
                    factor = 1 if settings.overrides_allowance else BETWEEN_TARGETS
                    between = replace(first, allowance=allowance.scaled(factor))
                    judgement.against_first.append(between.compare(case, key, actual))
                elif case == CHAIN and position == 0:
                    first = replace(expected, value=actual)

    def _expected_weight(self, key: Key) -> Expected:
        return expect_weight(
            round_to(weight_of(self._fixture, key), self._settings.precision), self._settings.precision
        )


def weight_of(fixture: Fixture, key: Key) -> np.ndarray:
    if key.in_encoder:
        return fixture.layer_weights(key.layer)[key.name]
    return with_embeddings(fixture).outer_weights[key.name]


def _precedence(comparison: Comparison) -> tuple[tuple[int, int, int], float]:
    # The probe takes explaining, so it is shown only where it is much the clearer.
    return comparison.key.order, -comparison.ratio / (10 if comparison.case == PROBE else 1)


def _drop_foreign(judgement: Judgement, uncertain: Iterable[str]) -> None:
    """A port's own Linear may apply the activation too, or leave its bias to the next step."""
    results: dict[tuple[str, int, str], list[bool]] = {}
    for item in judgement.comparisons:
        key = item.key
        if key.is_parameter or (key.direction, key.name) in ((FORWARD, "output"), (BACKWARD, "input")):
            results.setdefault((item.case, key.layer, key.direction), []).append(item.passed)
    for item in judgement.comparisons:
        key = item.key
        unrelated = not item.passed and key.name in uncertain and item.relative_error > _UNRELATED
        if unrelated and all(results.get((item.case, key.layer, key.direction), [False])):
            judgement.foreign |= {(key.direction, key.name), (BACKWARD, key.name)}
    for comparisons in (judgement.comparisons, judgement.against_first):
        comparisons[:] = [item for item in comparisons if item.key[1:] not in judgement.foreign]
