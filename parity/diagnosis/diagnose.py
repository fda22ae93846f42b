"""From a target's failures to its faults, layer by layer."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from bert_parity.fixtures.scenarios.scenario import Scenario
from bert_parity.parity.core.arrays import round_to, upload
from bert_parity.parity.core.probes import probe_fixture, with_embeddings
from bert_parity.parity.core.results import Finding
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.sizes import forward_operations
from bert_parity.parity.core.tensors import (
    BACKWARD,
    CHAIN,
    EMBEDDINGS,
    FORWARD,
    INITIAL,
    ISOLATED,
    PROBE,
    WEIGHTS,
    Key,
)
from bert_parity.parity.core.trace import STILL, Header, Tensors
from bert_parity.parity.diagnosis.block_faults import EXTRA_FINAL_NORM, extra_norms_eps
from bert_parity.parity.diagnosis.conversion import explain_weights
from bert_parity.parity.diagnosis.edits import LayerUnderTest, OtherCall
from bert_parity.parity.diagnosis.evidence import Evidence, Stack, failing_in, few_sequences
from bert_parity.parity.diagnosis.fault_search import UNEXPLAINED, FaultSearch, SearchState, non_finite
from bert_parity.parity.diagnosis.faults import KNOWN
from bert_parity.parity.diagnosis.position_faults import window_pattern
from bert_parity.parity.diagnosis.stages import first_wrong_layer
from bert_parity.parity.diagnosis.whole_model import explain_outer
from bert_parity.parity.oracle.layer import Saved, standardise
from bert_parity.parity.oracle.model import Oracle
from bert_parity.parity.verdict.allowance import expect
from bert_parity.parity.verdict.judge import Judge, Judgement
from bert_parity.parity.verdict.references import OracleReference, isolated_case

_ROWS = 256  # Of a large batch, about this many are replayed.
# Parameters' gradients need every row. Up to this many operations a layer, all rows are replayed for them.
_WHOLE_BATCH = 2e10
_BUDGET = 2e12  # Operations for one target: about a minute.

_ANY_LAYER = "No module of the model shows a layer's output, so the fault may be in any layer"
# What a failure at a layer's boundary means, where the layers on both sides are right.
_BOUNDARIES = {
    (FORWARD, "input"): "The layer's input is not what the step before it returned",
    (FORWARD, "encoder.output"): "The model does not return its last layer's output as it is",
    (BACKWARD, "output"): "The gradient that reaches the layer is not what the step after it sent",
    (BACKWARD, "encoder.input"): "The input's gradient is not what the first layer sent",
}


def diagnose(oracle: Oracle, trace: Tensors, judgement: Judgement) -> list[Finding]:
    """The faults of a target that failed, the first divergence first."""
    return _Diagnosis(replace(oracle, xp=np), _FilteredTrace(trace, judgement.foreign), judgement).findings()


class _FilteredTrace:
    """A trace less its `foreign` tensors, which are not what their names say. `prefix` picks other runs."""

    def __init__(self, trace: Tensors, foreign: set[tuple[str, str]], prefix: str = "") -> None:
        self.header: Header = trace.header
        self._trace, self._foreign, self._prefix = trace, foreign, prefix

    def keys(self, case: str) -> set[Key]:
        return {key for key in self._trace.keys(self._prefix + case) if key[1:] not in self._foreign}

    def read(self, case: str, key: Key) -> np.ndarray:
        return self._trace.read(self._prefix + case, key)


class _Diagnosis:
    def __init__(self, oracle: Oracle, trace: Tensors, judgement: Judgement) -> None:
        self._oracle, self._trace, self._failures = oracle, trace, judgement.failures
        self._still = None if trace.header.repeatable else _FilteredTrace(trace, set(), STILL)
        self._fail_alone = {item.key for item in self._failures if item.case == ISOLATED}
        self._state = SearchState(_BUDGET, [])

    def findings(self) -> list[Finding]:
        misloaded = [item.key for item in self._failures if item.case == WEIGHTS]
        findings = explain_weights(self._oracle, self._trace, misloaded)
        for layers in self._segments():
            if not any(key.layer in layers for key in misloaded):
                findings += self._in_segment(layers)
        for layer in {EMBEDDINGS, self._oracle.depth} - {key.layer for key in misloaded}:
            if failures := [item for item in self._failures if item.key.layer == layer]:
                whole = replace(self._oracle, fixture=with_embeddings(self._oracle.fixture))
                findings += explain_outer(whole, self._trace, failures)
        first = self._failures[0].key
        if not any(self._accounts_for(finding.key, first) for finding in findings):
            findings.append(self._between_layers(first))
        if len(findings) == 1:
            findings = [self._placed_by_stages(findings[0])]
        for finding, cause in window_pattern(findings, self._oracle.fixture.architecture).items():
            findings[findings.index(finding)] = replace(finding, cause=cause, remedy=KNOWN[cause].remedy)
        return sorted(dict.fromkeys(findings), key=lambda finding: finding.key.order)

    def _placed_by_stages(self, finding: Finding) -> Finding:
        """Move a fault that no replay could place, and that first showed in the output, to its layer."""
        at_the_end = finding.key in (
            Key(self._oracle.depth - 1, FORWARD, name) for name in ("output", "encoder.output")
        )
        if not at_the_end or finding.cause not in (None, "dropout-active", "non-finite"):
            return finding
        if (layer := first_wrong_layer(self._oracle, self._trace)) is None:
            return finding
        detail = finding.detail.removesuffix(f". {_ANY_LAYER}")
        detail += ". With weights for one more layer at a time, the output first goes wrong at this one"
        return replace(finding, key=Key(layer, FORWARD, "output"), detail=detail)

    def _accounts_for(self, fault: Key, failure: Key) -> bool:
        """Whether a fault comes before a failure, or in the same run of layers."""
        together = any(fault.layer in layers and failure.layer in layers for layers in self._segments())
        inside = together and failure[1:] not in _BOUNDARIES and fault.direction == failure.direction
        return inside or fault.order <= failure.order

    def _segments(self) -> Iterator[range]:
        """Runs of layers, split wherever the trace shows what passes from one to the next."""
        keys, depth = self._trace.keys(CHAIN), self._oracle.depth
        edges = [
            layer
            for layer in range(1, depth)
            if Key(layer, FORWARD, "input") in keys or Key(layer - 1, FORWARD, "output") in keys
        ]
        return map(range, [0, *edges], [*edges, depth])

    def _in_segment(self, layers: range) -> list[Finding]:
        first, findings, trace = self._failures[0].key, [], self._trace
        if self._still:
            findings, trace = self._dropout(layers, self._still), self._still
        findings += self._search(trace, layers, FORWARD)
        wrong = {key for key in {*self._fail_alone, first} if key.layer in layers}
        if not findings and wrong and all(key.direction == BACKWARD for key in wrong):
            findings = self._search(self._trace, layers, BACKWARD)
        # One step alone has a tighter allowance than the verdict's, so what it cannot explain counts only
        # in a layer that the verdict failed, and only once.
        firsts = {finding.key.layer: finding for finding in reversed(findings) if finding.cause is None}
        unexplained = list(firsts.values()) if wrong else []
        named = [finding for finding in findings if _stands(finding, firsts.get(finding.key.layer))]
        if wrong & self._fail_alone and not named and not unexplained:
            unexplained = [
                Finding(min(wrong & self._fail_alone, key=lambda key: key.order), None, UNEXPLAINED)
            ]
        return named + [self._with_hints(finding) for finding in unexplained]

    def _search(self, trace: Tensors, layers: range, direction: str) -> list[Finding]:
        if not (evidence := self._evidence(trace, layers, direction)):
            return []
        suspected = {layer: self._under_test(layer) for layer in layers}
        together = 1 if direction == BACKWARD else 3 if len(layers) == 1 else 2
        findings = FaultSearch(evidence, suspected, direction, self._state, together).findings()
        coarse = [item.without_inner_tensors() for item in evidence]
        unexplained = [finding.key.layer for finding in findings if finding.cause is None]
        if not unexplained or direction == BACKWARD or len(coarse[0].seen) == len(evidence[0].seen):
            return findings
        # A fault can sit just after a module, which then shows the right tensor and passes on a wrong one.
        retried = FaultSearch(
            coarse, {unexplained[0]: suspected[unexplained[0]]}, direction, self._state
        ).findings()
        return retried if retried and all(finding.cause for finding in retried) else findings

    def _evidence(self, trace: Tensors, layers: range, direction: str) -> list[Evidence]:
        case = isolated_case(trace) if len(layers) == 1 else CHAIN
        in_chain_only = (
            not any(key.layer in layers for key in self._fail_alone) and self._failures[0].key.layer in layers
        )
        if in_chain_only or not any(key.layer in layers for key in trace.keys(case)):
            case = CHAIN
        # The probe follows no other call, so a fault that needs one is not in it.
        stateful = self._oracle.fixture.call.follows_another and self._failures[0].case != PROBE
        runs = {case: self._oracle} | ({PROBE: self._probe} if direction == FORWARD and not stateful else {})
        found = []
        for name, oracle in runs.items():
            whole = (
                direction == BACKWARD and forward_operations(oracle.fixture) / oracle.depth <= _WHOLE_BATCH
            )
            mask = oracle.fixture.mask
            sequences = range(len(mask)) if whole else self._sequences(mask, layers, _ROWS)
            if (evidence := Evidence.of(oracle, trace, name, layers, sequences, direction)) and evidence.seen:
                few = self._sequences(mask, layers, 0)
                sample = (
                    Evidence.of(oracle, trace, name, layers, few, FORWARD) if direction == FORWARD else None
                )
                found.append(replace(evidence, sample=sample))
        return found

    def _sequences(self, mask: np.ndarray, layers: range, most_rows: int) -> Sequence[int]:
        tokens = np.argwhere(mask)
        rows = (
            item.difference.index // item.shape[-1]
            for item in self._failures
            if item.difference and item.key.layer in layers and not item.key.is_parameter
        )
        row = next(rows, len(tokens))
        return few_sequences(mask, most_rows, int(tokens[row, 0]) if row < len(tokens) else None)

    @cached_property
    def _probe(self) -> Oracle:
        return replace(self._oracle, fixture=probe_fixture(self._oracle.fixture, self._oracle.precision))

    def _under_test(self, layer: int) -> LayerUnderTest:
        keys = [key for key in self._trace.keys(INITIAL) if key.layer == layer]
        initial = {key.name: upload(self._trace.read(INITIAL, key), np) for key in keys}
        return LayerUnderTest(
            self._oracle.fixture.config,
            self._oracle.precision,
            initial,
            self._without_gradient(layer),
            self._other_call(layer),
            layer=layer,
        )

    def _other_call(self, layer: int) -> OtherCall | None:
        """Only one of the same shape leaves behind what this call could use."""
        fixture = self._oracle.fixture
        if fixture.call.other_call not in ("before", "between"):
            return None
        other = replace(self._oracle, fixture=Scenario(CHAIN, fixture).other)

        @cache
        def saved(honest: bool) -> Saved:
            return Stack.of_batch(other, backward=False).saved_by(layer, honest)

        return OtherCall(other.fixture.mask == 1, saved)

    def _without_gradient(self, layer: int) -> frozenset[str]:
        keys = [key for key in self._trace.keys(CHAIN) if key[:2] == (layer, BACKWARD) and key.is_parameter]
        return frozenset(key.name for key in keys if not self._trace.read(CHAIN, key).any())

    def _dropout(self, layers: range, still: Tensors) -> list[Finding]:
        """Blame dropout for the first wrong tensor that comes right when it is forced off."""
        wrong = []
        for trace in (self._trace, still):
            evidence = self._evidence(trace, layers, FORWARD)
            wrong.append(failing_in(evidence, [], FORWARD) if evidence else None)
        if wrong[0] is None or wrong[1] is None:
            return []
        cured = [
            key
            for key in wrong[0]
            if key not in wrong[1] or wrong[1][key][0].relative_error < 0.1 * wrong[0][key][0].relative_error
        ]
        return [_dropout_at(min(cured, key=lambda key: key.order))] if cured else []

    def _between_layers(self, key: Key) -> Finding:
        """For a first failure that no layer accounts for."""
        difference = self._failures[0].difference
        if difference and difference.non_finite:
            return non_finite(key)
        if key[1:] == (FORWARD, "encoder.output") and self._ends_in_an_extra_norm():
            return Finding(key, "norm-extra", EXTRA_FINAL_NORM, KNOWN["norm-extra"].remedy)
        if key.direction == BACKWARD and self._oracle.fixture.architecture.is_shared(key.name):
            # Its gradient is a sum over the layers, so only a replay of them all can explain it.
            found = self._search(self._trace, range(self._oracle.depth), BACKWARD)
            if named := [finding for finding in found if finding.cause and finding.key[1:] == key[1:]]:
                return named[0]
        if self._still and key.direction == FORWARD:
            judge = Judge(
                self._oracle.fixture,
                Settings(self._oracle.precision.name),
                OracleReference(self._oracle, True),
            )
            still = self._still
            if all(item.key != key for item in judge.judge(lambda: {"": still})[""].failures):
                return _dropout_at(key)
        return self._with_hints(Finding(key, None, _BOUNDARIES.get(key[1:], UNEXPLAINED)))

    def _ends_in_an_extra_norm(self) -> bool:
        """Whether the model returns its last layer's output standardised."""
        oracle, last = self._oracle, Key(self._oracle.depth - 1, FORWARD, "output")
        if last not in self._trace.keys(CHAIN) or oracle.fixture.architecture.final_norm:
            return False
        x, seen = (
            upload(self._trace.read(CHAIN, key), np) for key in (last, last._replace(name="encoder.output"))
        )
        for eps in extra_norms_eps(oracle.fixture.config.layer_norm_eps):
            exact, honest = (
                standardise(x.astype(np.float64), eps)[0],
                round_to(standardise(x, eps)[0], oracle.precision),
            )
            if expect(exact, honest, oracle.precision).compare(CHAIN, last, seen).passed:
                return True
        return False

    def _with_hints(self, finding: Finding) -> Finding:
        hints = [finding.detail]
        if unused := sorted(self._without_gradient(finding.key.layer) - {"key.bias"}):
            names = "this layer's parameters" if len(unused) > 4 else ", ".join(unused)
            hints.append(f"No gradient reaches {names}; if none should, give --dropout 0 or --forward-only")
        if self._still:
            hints.append("The model's output also differs from run to run")
        if (
            not any(
                key.layer < self._oracle.depth - 1 and key.direction == FORWARD
                for key in self._trace.keys(CHAIN)
            )
            and self._oracle.depth > 1
        ):
            hints.append(_ANY_LAYER)
        return replace(finding, detail=". ".join(hints))


def _stands(finding: Finding, unexplained: Finding | None) -> bool:
    """Whether to report a cause. Pre-norm changes all of a layer's tensors, so it must explain them all."""
    doubtful = unexplained is not None and unexplained.key.order < finding.key.order
    return finding.cause is not None and not (finding.cause == "norm-order" and doubtful)


def _dropout_at(key: Key) -> Finding:
    detail = "Dropout is on in evaluation mode: the difference goes when it is forced off"
    return Finding(key, "dropout-active", detail, KNOWN["dropout-active"].remedy)
