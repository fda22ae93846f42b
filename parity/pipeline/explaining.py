"""What a report says of an encoder that failed: the cause, the place and the smallest batch that shows it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from bert_parity.fixtures.model.config import describe_guesses
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.fixtures.scenarios.plans import OWN
from bert_parity.fixtures.scenarios.scenario import Scenario
from bert_parity.fixtures.scenarios.suite import Suite
from bert_parity.parity.core.results import (
    FAILED,
    Finding,
    FixtureSummary,
    ScenarioResult,
    TargetResult,
)
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.tensors import CHAIN, FORWARD, Key
from bert_parity.parity.core.trace import Header, Tensors
from bert_parity.parity.diagnosis.diagnose import diagnose
from bert_parity.parity.diagnosis.returned import WRONG_POOLING, explain_returned
from bert_parity.parity.oracle.model import Oracle
from bert_parity.parity.pipeline import failures, shipped
from bert_parity.parity.pipeline.reruns import Reruns
from bert_parity.parity.verdict.judge import Judgement
from bert_parity.parity.verdict.returned import Outputs
from bert_parity.parity.verdict.scenarios import ScenarioTrace, SuiteJudge


@dataclass(frozen=True)
class Explainer:
    """Fills in one target's result.

    Attributes:
        oracle: On the check's own fixture.
        model: The trace of a reference model, in the tested dtype.
        can_replay: Whether the reference computes what the oracle does, so that known faults can be replayed.
        reruns: None if the target was run elsewhere.
    """

    result: TargetResult
    trace: Tensors
    oracle: Oracle
    settings: Settings
    model: Tensors | None
    can_replay: Callable[[], bool]
    reruns: Reruns | None

    def own_batch(self, judgement: Judgement) -> None:
        result, changed = self.result, self.trace.header.changed
        result.scenario, result.findings = OWN, self._findings(self.oracle, self.trace, judgement, self.model)
        result.findings += failures.changed_findings(changed, self.oracle.depth)

    def shrink_own_batch(self, judgement: Judgement) -> None:
        result, fixture, header = self.result, self.oracle.fixture, self.trace.header
        seen = [item for item in judgement.failures if failures.shows_from_outside(item)]
        if self.reruns is None:
            return
        if self.settings.overrides_allowance:
            result.smallest = failures.unshrunk(fixture, "the given tolerance binds this batch alone")
        elif not seen and not header.changed:
            result.smallest = failures.unshrunk(fixture, "only the runs on the whole fixture show it")
        else:
            own = failures.own_scenario(fixture, header)
            result.smallest = failures.smallest_failure(own, seen, header, self.reruns.alone, None)

    def first_scenario(self, suite: Suite) -> None:
        """A scenario shows only results. To see inside the model, it is checked again as a fixture."""
        result, header, reruns = self.result, self.trace.header, self.reruns
        outcomes = {item.name: item for item in result.scenarios_that(FAILED)}
        failed = [scenario for scenario in suite.scenarios if scenario.name in outcomes]
        repeated = failures.first_to_fail_alone(failed, reruns.alone) if reruns else None
        scenario = repeated or failed[0]
        outcome, fixture = outcomes[scenario.name], failures.as_fixture(scenario, header)
        result.scenario, result.batch = scenario.name, summary_of(fixture, self.model)
        if reruns and repeated and outcome.failures and (again := reruns.as_own_batch(fixture)):
            result.findings, result.picture = again.findings, again.picture
            result.divergence = again.divergence and replace(again.divergence, case=scenario.name)
            wrong = (item for item in again.comparisons if not item.passed)
            result.comparisons += [replace(item, case=scenario.name) for item in wrong]
        else:
            self._from_results(scenario, outcome)
        if reruns and repeated:
            result.smallest = failures.smallest_failure(
                scenario, outcome.failures, header, reruns.alone, suite.model
            )
        elif reruns:
            result.smallest = failures.unshrunk(fixture, "it shows only after the batches before it")

    def _from_results(self, scenario: Scenario, outcome: ScenarioResult) -> None:
        result, depth = self.result, scenario.fixture.config.num_hidden_layers
        result.comparisons += outcome.failures
        result.divergence = next(iter(outcome.failures), None)
        if whole := [replace(item, case=CHAIN) for item in outcome.failures if not item.key.is_parameter]:
            dropout = self.trace.header.scenarios[scenario.name].dropout
            oracle = SuiteJudge(self.settings).oracle(scenario, dropout)
            view = ScenarioTrace(self.trace, scenario.name, with_samples=False)
            model = self.model and ScenarioTrace(self.model, scenario.name)
            result.findings = self._findings(oracle, view, Judgement(whole), model)
        elif outcome.reason and not outcome.failures:
            output = Key(depth - 1, FORWARD, "encoder.output")
            result.findings = [Finding(output, None, outcome.reason.rstrip("."))]
        result.findings += failures.changed_findings(outcome.changed, depth)

    def _findings(
        self, oracle: Oracle, trace: Tensors, judgement: Judgement, model: Tensors | None
    ) -> list[Finding]:
        """`model` is the reference's trace of the same batch."""
        if rounding := shipped.rounding_finding(judgement.failures):
            return [rounding]
        inner = replace(
            judgement, comparisons=[c for c in judgement.comparisons if not c.key.is_other_output]
        )
        findings = []
        if inner.failures and self.can_replay():
            findings = diagnose(oracle, trace, inner)
        elif inner.failures:
            why = "The reference differs from the oracle's BERT, so known faults cannot be replayed"
            findings = [Finding(inner.failures[0].key, None, why)]
        others = explain_returned(Outputs(trace, oracle.fixture, model), judgement.failures)
        # An output may only pass on what was wrong before it.
        passed_on = any(finding.key.direction == FORWARD for finding in findings)
        return findings + [item for item in others if item.cause == WRONG_POOLING or not passed_on]


def module_at(key: Key | None, header: Header, fixture: Fixture) -> str | None:
    """The module that owns a parameter or writes a tensor, or failing that its layer."""
    if key is None:
        return None
    architecture = fixture.architecture
    writers = (role for role in architecture.roles.values() if role.writes == key.name)
    role = architecture.owner(key.name) or next(writers, None)
    if key.in_encoder:
        inner = header.modules.get(f"{key.layer}.{role.name if role else key.name}")
        return inner or header.modules.get(str(key.layer)) or None
    if key.name == "embeddings.output":
        return header.modules.get("embeddings.word", "").rpartition(".")[0] or None
    return header.modules.get(role.name if role else key.name.partition(".")[0]) or None


def summary_of(fixture: Fixture, reference: Tensors | None) -> FixtureSummary:
    config = fixture.config
    return FixtureSummary(
        fixture.source,
        fixture.content_hash,
        config.num_hidden_layers,
        config.hidden_size,
        config.num_attention_heads,
        config.hidden_act,
        config.layer_norm_eps,
        fixture.mask,
        reference.header.target if reference else None,
        describe_guesses(config),
    )
