"""Judging scenarios: what a model returned and its gradients, with the allowances that a fixture has."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bert_parity.fixtures.core.errors import InputError
from bert_parity.fixtures.scenarios.scenario import Scenario
from bert_parity.parity.core.comparison import Comparison
from bert_parity.parity.core.results import FAILED, PASSED, REFUSED, ScenarioResult
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.sizes import oracle_module
from bert_parity.parity.core.tensors import BACKWARD, CHAIN, FORWARD, Key
from bert_parity.parity.core.trace import RETURNED, SCENARIO, Tensors
from bert_parity.parity.oracle.model import Oracle
from bert_parity.parity.verdict import gaps
from bert_parity.parity.verdict.floors import FlooredReference
from bert_parity.parity.verdict.judge import Judge, Judgement
from bert_parity.parity.verdict.references import ModelReference, OracleReference, Reference
from bert_parity.parity.verdict.returned import Outputs

# Where a few near-ties of attention or two features carry the error, the honest run's is a few draws and may
# be small by luck. A fault that such values bring out is an overflow or a leak, and is far larger.
_EXTREME_FACTORS = {FORWARD: 2.0, BACKWARD: 4.0}


class ScenarioTrace:
    """One scenario of a trace, as a trace whose CHAIN it is. Its parameters' gradients are samples."""

    def __init__(self, trace: Tensors, name: str, with_samples: bool = True) -> None:
        self._trace, self._case = trace, SCENARIO + name
        self._keys = {key for key in trace.keys(self._case) if with_samples or not key.is_parameter}
        self.header = replace(trace.header, forward_only=all(key.direction != BACKWARD for key in self._keys))

    def keys(self, case: str) -> set[Key]:
        if case.startswith(RETURNED):
            return self._trace.keys(self._stored(case))
        return self._keys if case == CHAIN else set()

    def read(self, case: str, key: Key) -> np.ndarray:
        return self._trace.read(self._stored(case), key)

    def _stored(self, case: str) -> str:
        """The survey of the model's other outputs serves every scenario."""
        return {CHAIN: self._case, RETURNED + CHAIN: RETURNED + self._case}.get(case, case)


@dataclass(frozen=True)
class SuiteJudge:
    """`reference` has a reference model's traces, in float64 and in the tested dtype."""

    settings: Settings
    reference: tuple[Tensors, Tensors] | None = None

    def judge(
        self,
        scenarios: Sequence[Scenario],
        traces: Mapping[str, Tensors],
        progress: Callable[[str], None] = lambda _: None,
    ) -> dict[str, list[ScenarioResult]]:
        """For each trace, the scenarios that it ran and for which there is something to expect."""
        results: dict[str, list[ScenarioResult]] = {name: [] for name in traces}
        for done, scenario in enumerate(scenarios, start=1):
            runs = {
                name: run
                for name, item in traces.items()
                if (run := item.header.scenarios.get(scenario.name))
            }
            for dropout in {run.dropout for run in runs.values()}:
                alike = {name: traces[name] for name, run in runs.items() if run.dropout == dropout}
                for name, result in self._results(scenario, alike, dropout).items():
                    results[name].append(result)
            progress(f"compared the scenarios, {done} of {len(scenarios)}")
        return results

    def oracle(self, scenario: Scenario, dropout: float) -> Oracle:
        settings, xp = self.settings, oracle_module(scenario.fixture, self.settings.device)
        return Oracle(scenario.fixture, settings.precision, dropout, settings.dropout_key, xp)

    def _results(
        self, scenario: Scenario, traces: Mapping[str, Tensors], dropout: float
    ) -> dict[str, ScenarioResult]:
        views = {name: ScenarioTrace(trace, scenario.name) for name, trace in traces.items()}
        try:
            judgements = self._judgements(
                scenario, {n: v for n, v in views.items() if v.keys(CHAIN)}, dropout
            )
        except InputError:  # Even a correct computation overflows, or the reference model has no answer.
            return {}
        results = {}
        for name, trace in traces.items():
            run, judgement = trace.header.scenarios[scenario.name], judgements.get(name, Judgement())
            comparisons = [replace(item, case=scenario.name) for item in judgement.comparisons]
            if scenario.extreme:
                comparisons = [_widened(item, _EXTREME_FACTORS[item.key.direction]) for item in comparisons]
            depth = scenario.fixture.config.num_hidden_layers
            if run.raised or run.wrong_shape or not gaps.essential(views[name].header, judgement, depth):
                results[name] = scenario_result(
                    scenario.name, comparisons, run.raised, run.wrong_shape, run.changed
                )
        return results

    def _judgements(
        self, scenario: Scenario, views: Mapping[str, Tensors], dropout: float
    ) -> dict[str, Judgement]:
        if not views:
            return {}
        forward_only = all(view.header.forward_only for view in views.values())
        reference: Reference = OracleReference(self.oracle(scenario, dropout), forward_only, sampled=True)
        honest = None
        if self.reference:
            runs = [trace.header.scenarios.get(scenario.name) for trace in self.reference]
            if not all(run and not run.raised and not run.wrong_shape for run in runs):
                raise InputError("The reference did not run this scenario.")
            exact, honest = (ScenarioTrace(trace, scenario.name) for trace in self.reference)
            reference = FlooredReference(
                ModelReference(exact, honest, scenario.fixture.architecture), reference, honest
            )
        measured = replace(self.settings, rtol=None, atol=None)
        judgements = Judge(scenario.fixture, measured, reference).judge_stack(views)
        for name, view in views.items():
            judgements[name].comparisons += Outputs(view, scenario.fixture, honest).on_its_batch(measured)
        return judgements


def scenario_result(
    name: str,
    comparisons: list[Comparison],
    raised: str = "",
    wrong_shape: str = "",
    changed: Sequence[str] = (),
) -> ScenarioResult:
    """A wrong answer fails even if an error was raised later, as in the backward pass."""
    failed = wrong_shape or changed or not all(item.passed for item in comparisons)
    status = FAILED if failed else REFUSED if raised else PASSED
    return ScenarioResult(name, status, wrong_shape or raised, comparisons, tuple(changed))


def loosened(result: ScenarioResult, factor: float) -> ScenarioResult:
    """With every allowance `factor` times as large."""
    if result.status != FAILED or result.reason or factor <= 1:
        return result
    comparisons = [_widened(item, factor) for item in result.comparisons]
    return scenario_result(result.name, comparisons, changed=result.changed)


def _widened(item: Comparison, factor: float) -> Comparison:
    return replace(item, allowance=item.allowance.scaled(factor), passed=item.passed or item.ratio <= factor)
