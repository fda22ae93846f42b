"""Encoders on a fixture: the workload of `check`, `sweep`, `record` and `compare`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from bert_parity.fixtures.core.errors import InputError, some_of
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.fixtures.scenarios.suite import Suite
from bert_parity.parity.core.results import (
    ERROR,
    FAILED,
    PASSED,
    FixtureSummary,
    Pair,
    Result,
    TargetResult,
)
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.sizes import disk_needed, oracle_module, require_disk
from bert_parity.parity.core.trace import Tensors
from bert_parity.parity.oracle.model import Oracle
from bert_parity.parity.pipeline import guesses, shipped
from bert_parity.parity.pipeline.dropout import add_trials
from bert_parity.parity.pipeline.explaining import Explainer, module_at, summary_of
from bert_parity.parity.pipeline.failures import unshrunk
from bert_parity.parity.pipeline.reruns import Reruns
from bert_parity.parity.pipeline.scenarios import add_results, suite_for, timeout_for
from bert_parity.parity.pipeline.stages import Lineup, Started, Traces, Workload
from bert_parity.parity.runners.pool import Pool, Progress
from bert_parity.parity.runners.spec import Job, RunFailure, Target
from bert_parity.parity.verdict import gaps
from bert_parity.parity.verdict.floors import FlooredReference
from bert_parity.parity.verdict.judge import Judge, Judgement
from bert_parity.parity.verdict.quantised import QuantisedTrace
from bert_parity.parity.verdict.references import ModelReference, OracleReference, Reference
from bert_parity.parity.verdict.returned import Outputs
from bert_parity.parity.verdict.scenarios import SuiteJudge, loosened

# How many times one model's error, over its allowance, may differ from one batch to another.
_BETWEEN_BATCHES = 10


def oracle_for(fixture: Fixture, settings: Settings) -> Oracle:
    xp = oracle_module(fixture, settings.device)
    return Oracle(fixture, settings.precision, settings.dropout or 0.0, settings.dropout_key, xp)


class EncoderWorkload(Workload[FixtureSummary]):
    """
    Args:
        suites: The scenarios of each trace, if they were run elsewhere.
        shrinks: Whether a failure is shrunk even in a check of the fixture's batch alone.
        keeps_workers: More jobs will follow, so the targets' processes are not ended.
    """

    def __init__(
        self,
        fixture: Fixture,
        settings: Settings,
        suites: Mapping[str, Suite] | None = None,
        shrinks: bool = False,
        keeps_workers: bool = False,
    ) -> None:
        super().__init__(settings)
        self.suite, self._suites = Suite(), suites
        self._shrinks = shrinks
        self._live: tuple[Pool, Lineup] | None = None  # While the targets can be run again.
        self._slack: dict[str, float] = {}
        self._keeps_workers = keeps_workers
        self._landmarks: str | None = None
        self._use(fixture, self.settings)
        self._model: Tensors | None = None  # The trace of a reference model, in the tested dtype.
        self._judgements: dict[str, Judgement] = {}
        self._pairs: list[Pair] = []
        self._own_dropout: set[str] = set()  # The models that draw their own masks.

    @property
    def fixture(self) -> Fixture:
        """Once the check has started, as it was fitted to any shipped model."""
        return self._fixture

    def start(self, pool: Pool, lineup: Lineup) -> Started:
        if any(target.is_file for target in lineup.targets):
            self._use(*shipped.fitted(pool, lineup.targets, self._fixture, self.settings))
        started = self._start(pool, lineup)
        if shipped.refuse_token_types(lineup.targets, started, self._fixture):
            self._use(shipped.without_token_types(self._fixture), self.settings)
            return self._start(pool, lineup)
        return started

    def _use(self, fixture: Fixture, settings: Settings) -> None:
        self._fixture, self.settings, self._oracle = fixture, settings, oracle_for(fixture, settings)
        self._reference: Reference = OracleReference(self._oracle, settings.forward_only)
        self._scenario_judge = SuiteJudge(settings)

    def _start(self, pool: Pool, lineup: Lineup) -> Started:
        fixture, settings = self._fixture, self.settings
        pool.progress(f"running the targets on {fixture.source}; the oracle uses {self._oracle.xp.__name__}")
        self._live, self.suite = (pool, lineup), suite_for(fixture, settings, lineup)
        self._shrinks |= bool(self.suite.scenarios)
        fused = sum(target.fused for target in lineup.targets)
        others = len(lineup.targets) - fused + (5 if lineup.reference else 0)  # In float64 too.
        require_disk(disk_needed(fixture, self.suite.scenarios, settings, fused, others), pool.folder)
        job = Job(settings, scenarios=pool.store_scenarios(self.suite.scenarios, fixture))
        if lineup.reference:
            job = replace(job, variant=True)
            feeds = self._run_reference(pool, lineup.reference, job)
            job = replace(job, own_dropout=lineup.reference.name in self._own_dropout)
            return self._submit(pool, lineup.targets, self._fed(pool, lineup, job, feeds))
        # The fused targets go first, since they need not wait for the oracle to work out each layer's input.
        started = self._submit(pool, [target for target in lineup.targets if target.fused], job)
        rest, feeds = [target for target in lineup.targets if not target.fused], None
        if rest and self._oracle.depth > 1 and not settings.dropout:
            with np.errstate(all="ignore"):
                feeds = pool.store_feeds(self._reference.feeds(), settings)
        return started | self._submit(pool, rest, self._fed(pool, lineup, job, feeds))

    def _fed(self, pool: Pool, lineup: Lineup, job: Job, feeds: str | None) -> Job:
        if any(target.is_file for target in lineup.targets):
            references = [OracleReference(self._oracle, True), *([self._reference] if self._model else [])]
            with np.errstate(all="ignore"):
                found = shipped.landmarks(references, self.settings.precision)
                self._landmarks = pool.store_feeds(found, self.settings)
        return replace(job, feeds=feeds, landmarks=self._landmarks)

    def judge(self, traces: Traces, progress: Progress) -> Result[FixtureSummary]:
        def comparable() -> dict[str, Tensors]:
            return {name: trace for name, trace in traces().items() if not self._odd_parameter(trace)}

        fixture, settings = self._fixture, self.settings
        judgements = self._judgements = self._judged(comparable, progress)
        for name, trace in comparable().items():
            outputs = Outputs(trace, fixture, self._model)
            judgements[name].comparisons += outputs.on_its_batch(settings) + outputs.with_other_padding(
                settings
            )
        costs = {
            name: QuantisedTrace(self._oracle, trace).judge(judgements[name])
            for name, trace in comparable().items()
            if trace.header.quantisation and not judgements[name].failures
        }
        results = [
            TargetResult(name, ERROR, reason=reason)
            if (reason := self._odd_parameter(trace))
            else _result(name, trace, judgements[name], fixture, settings)
            for name, trace in traces().items()
        ]
        for result in results:
            result.rounding = costs.get(result.name)
        names = [name for name in comparable() if name not in self._own_dropout]
        pairs = [
            Pair(names[0], name, found)
            for name in names
            if (found := judgements[name].against_first) and not costs.keys() & {names[0], name}
        ]
        self._pairs = pairs
        self._judge_scenarios([item for item in results if item.name in judgements], comparable(), progress)
        for result in (item for item in results if item.name in self._own_dropout):
            add_trials(result, traces()[result.name], fixture, settings, self._reference_is_bert)
        suite = max((self._suites or {"": self.suite}).values(), key=lambda item: len(item.scenarios))
        return Result(
            summary_of(fixture, self._model),
            settings,
            results,
            pairs,
            gaps.of_check(fixture, settings, suite),
        )

    def _judged(self, traces: Traces, progress: Progress) -> dict[str, Judgement]:
        fixture, settings = self._fixture, self.settings
        if not settings.dropout:
            return Judge(fixture, settings, self._reference).judge(traces, progress)
        self._own_dropout |= {name for name, trace in traces().items() if trace.header.own_dropout}
        judgements: dict[str, Judgement] = {}
        for own in (False, True):
            if alike := {name: trace for name, trace in traces().items() if trace.header.own_dropout == own}:
                judge = Judge(fixture, settings, self._reference_for(next(iter(alike.values()))))
                judgements |= judge.judge(alike.copy, progress)
        return judgements

    def _oracle_for(self, trace: Tensors) -> Oracle:
        """A model that draws its own masks was run without dropout, except in its trials."""
        return replace(self._oracle, dropout=0.0) if trace.header.own_dropout else self._oracle

    def _reference_for(self, trace: Tensors) -> Reference:
        if self._model or not trace.header.own_dropout:
            return self._reference
        return OracleReference(self._oracle_for(trace), self.settings.forward_only)

    def diagnose(self, result: TargetResult, trace: Tensors) -> None:
        fixture, reruns, oracle = self._fixture, self._reruns(result.name), self._oracle_for(trace)
        explain = Explainer(
            result, trace, oracle, self.settings, self._model, lambda: self._reference_is_bert, reruns
        )
        explained = bool(result.findings)  # By a dropout trial.
        if on_own_batch := not explained and result.scenarios[0].status == FAILED:
            explain.own_batch(self._judgements[result.name])
        elif not explained:
            explain.first_scenario(self._suite_of(result.name))
        # A target need not share a guess about the config. It is checked again, with its own values.
        if reruns and not self._model and (chosen := guesses.rightly_chosen(fixture, result.findings)):
            again = reruns.check(guesses.settled(fixture, chosen), self.settings)
            vars(result).update(vars(again), chosen=chosen | again.chosen)
            self._pairs[:] = [pair for pair in self._pairs if result.name not in (pair.first, pair.second)]
            return
        if on_own_batch and self._shrinks:
            explain.shrink_own_batch(self._judgements[result.name])
        elif explained and reruns and self._shrinks:
            result.smallest = unshrunk(fixture, "dropout's masks are told from a whole batch")
        result.module = module_at(result.first_divergence, trace.header, fixture)
        result.findings = guesses.with_doubts(fixture, result.findings)

    def _reruns(self, name: str) -> Reruns | None:
        if self._live is None:
            return None
        pool, lineup = self._live
        return Reruns(
            pool,
            next(target for target in lineup.targets if target.name == name),
            lineup.reference,
            self._fixture,
            replace(self.settings, dropout=None)
            if name in self._own_dropout
            else self.settings,  # No trials.
            partial(EncoderWorkload, keeps_workers=True),
            self._landmarks,
            self._slack.get(name, 1.0),
        )

    def _judge_scenarios(
        self, results: Sequence[TargetResult], traces: Mapping[str, Tensors], progress: Progress
    ) -> None:
        judge = self._scenario_judge.judge
        shared = {} if self._suites else judge(self.suite.scenarios, traces, progress)
        for result in results:
            name, suite = result.name, self._suite_of(result.name)
            found = shared[name] if shared else judge(suite.scenarios, {name: traces[name]})[name]
            if self.settings.overrides_allowance and any(item.status == FAILED for item in found):
                self._slack[name] = self._accepted_error(traces[name]) if result.status == PASSED else 1.0
                found = [loosened(item, self._slack[name]) for item in found]
            add_results(result, found, suite)
            recorded = {item.name for other in (self._suites or {}).values() for item in other.scenarios}
            if lacking := sorted(recorded - {item.name for item in suite.scenarios}):
                result.not_checked.append(f"scenarios that its trace lacks: {some_of(lacking, 6)}")
            ran = [item.fixture for item in suite.scenarios if item.name in traces[name].header.scenarios]
            outputs = Outputs(traces[name], self._fixture, self._model)
            result.poolings = outputs.poolings()
            result.unjudged += outputs.caveats(ran)

    def _accepted_error(self, trace: Tensors) -> float:
        """The factor on the scenarios' allowances, for a model that passed only by the user's tolerance."""
        measured = replace(self.settings, rtol=None, atol=None)
        judge = Judge(self._fixture, measured, self._reference_for(trace))
        comparisons = judge.judge_stack({"": trace})[""].comparisons
        worst = max(item.ratio for item in comparisons if item.key.name != "key.bias")
        return _BETWEEN_BATCHES * worst if 1 < worst < math.inf else 1.0

    def _suite_of(self, name: str) -> Suite:
        return self._suites[name] if self._suites else self.suite

    def _submit(self, pool: Pool, targets: Sequence[Target], job: Job) -> Started:
        """The process of a user's model waits for the verdict, since it is likely to be needed again."""
        timeout = timeout_for(self._fixture, self.suite.scenarios)
        return {
            target.name: pool.submit(
                target,
                self._fixture,
                replace(
                    job,
                    keep_worker=job.float64 or self._keeps_workers or (self._shrinks and not target.built_in),
                ),
                timeout,
            )
            for target in targets
        }

    def _run_reference(self, pool: Pool, model: Target, usual: Job) -> str | None:
        """Run the user's model in float64 and in the tested dtype, and return the feeds that it gives."""
        settings = replace(self.settings, keep_weights=False)  # It always gets the fixture's weights.
        usual = replace(usual, settings=settings)

        def trace(job: Job) -> Tensors:
            outcome = self._submit(pool, [model], job)[model.name].result()
            if isinstance(outcome, RunFailure):
                failure = f"{outcome.reason}\n{outcome.output}".strip()
                raise InputError(f"The reference {model.name}, in {job.compute_dtype}: {failure}")
            if not outcome.header.repeatable:
                raise InputError(f"The reference {model.name} differs from run to run. Turn its dropout off.")
            return outcome

        exact, feeds = trace(replace(usual, float64=True)), None
        if exact.header.own_dropout:  # Then no model can have its masks.
            self._own_dropout.add(model.name)
            self._oracle, usual = (
                self._oracle_for(exact),
                replace(usual, settings=replace(settings, dropout=None)),
            )
            self._reference = OracleReference(self._oracle, settings.forward_only)
        if self._oracle.depth > 1:
            feeds = pool.store_feeds(
                ModelReference(exact, exact, self._fixture.architecture).feeds(), settings
            )
        self._model = trace(replace(usual, feeds=feeds))
        self._scenario_judge = SuiteJudge(self.settings, (exact, self._model))
        self._reference = FlooredReference(
            ModelReference(exact, self._model, self._fixture.architecture), self._reference, self._model
        )
        return feeds

    @cached_property
    def _reference_is_bert(self) -> bool:
        if (model := self._model) is None:
            return True
        measured = replace(self.settings, rtol=None, atol=None)
        judge = Judge(self._fixture, measured, OracleReference(self._oracle, measured.forward_only))
        return not model.header.extra_parameters and not judge.judge(lambda: {"": model})[""].failures

    def _odd_parameter(self, trace: Tensors) -> str:
        """Why a trace cannot be compared with the reference model's. One that can shares its doubts."""
        if self._model is None:
            return ""
        if trace.header.own_dropout and self._oracle.dropout:
            return (
                "It cannot take the reference's dropout masks. Give it a dropout_key, or leave out --dropout."
            )
        if odd := set(trace.header.extra_parameters) ^ set(self._model.header.extra_parameters):
            name = min(odd).replace("extra.", "", 1)
            return (
                f"Only one of this model and the reference has the parameter {name}. "
                "Give it the same name in both, or a role with --mapping."
            )
        trace.header.uncertain = sorted({*trace.header.uncertain, *self._model.header.uncertain})
        return ""


def _result(
    name: str, trace: Tensors, judgement: Judgement, fixture: Fixture, settings: Settings
) -> TargetResult:
    failed = judgement.failures
    status = FAILED if failed or trace.header.changed else PASSED
    result = TargetResult(name, status, trace.header, comparisons=judgement.comparisons)
    result.not_checked = gaps.of_target(trace.header, judgement, fixture, settings)
    if failed:
        result.divergence = failed[0]
        shown, picture = judgement.pictures.get(failed[0].key[1:], (None, None))
        result.picture = picture if shown is failed[0] else None
    elif missing := gaps.essential(trace.header, judgement, fixture.config.num_hidden_layers):
        result.status, result.reason = ERROR, f"compared nothing of {missing}, so nothing is proved"
    return result
