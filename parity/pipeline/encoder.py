"""Encoders on a fixture: the workload of `check`, `sweep`, `record` and `compare`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from bert_parity.fixtures.core.errors import InputError
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.parity.core.results import (
    ERROR,
    FAILED,
    PASSED,
    Finding,
    FixtureSummary,
    Pair,
    Result,
    TargetResult,
)
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.sizes import default_timeout, oracle_module, require_disk
from bert_parity.parity.core.trace import Tensors
from bert_parity.parity.diagnosis.diagnose import diagnose
from bert_parity.parity.oracle.model import Oracle
from bert_parity.parity.pipeline.stages import Lineup, Started, Traces, Workload
from bert_parity.parity.runners.pool import Pool, Progress
from bert_parity.parity.runners.spec import Job, RunFailure, Target
from bert_parity.parity.verdict import gaps
from bert_parity.parity.verdict.floors import FlooredReference
from bert_parity.parity.verdict.judge import Judge, Judgement
from bert_parity.parity.verdict.references import ModelReference, OracleReference, Reference


def oracle_for(fixture: Fixture, settings: Settings) -> Oracle:
    xp = oracle_module(fixture, settings.device)
    return Oracle(fixture, settings.precision, settings.dropout or 0.0, settings.dropout_key, xp)


class EncoderWorkload(Workload[FixtureSummary]):
    def __init__(self, fixture: Fixture, settings: Settings) -> None:
        super().__init__(settings)
        self._fixture, self._oracle = fixture, oracle_for(fixture, self.settings)
        self._reference: Reference = OracleReference(self._oracle, settings.forward_only)
        self._model: Tensors | None = None  # The trace of a reference model, in the tested dtype.
        self._judgements: dict[str, Judgement] = {}

    def start(self, pool: Pool, lineup: Lineup) -> Started:
        fixture, settings = self._fixture, self.settings
        require_disk(fixture, settings.dtype, len(lineup.everyone), pool.folder)
        pool.progress(f"running the targets on {fixture.source}; the oracle uses {self._oracle.xp.__name__}")
        if lineup.reference:
            feeds = self._run_reference(pool, lineup.reference)
            return self._submit(pool, lineup.targets, Job(settings, feeds=feeds, variant=True))
        # The fused targets go first, since they need not wait for the oracle to work out each layer's input.
        started = self._submit(pool, [target for target in lineup.targets if target.fused], Job(settings))
        rest, feeds = [target for target in lineup.targets if not target.fused], None
        if rest and self._oracle.depth > 1 and not settings.dropout:
            with np.errstate(all="ignore"):
                feeds = pool.store_feeds(self._reference.feeds(), settings)
        return started | self._submit(pool, rest, Job(settings, feeds=feeds))

    def judge(self, traces: Traces, progress: Progress) -> Result[FixtureSummary]:
        def comparable() -> dict[str, Tensors]:
            return {name: trace for name, trace in traces().items() if not self._odd_parameter(trace)}

        fixture, settings = self._fixture, self.settings
        judgements = self._judgements = Judge(fixture, settings, self._reference).judge(comparable, progress)
        results = [
            TargetResult(name, ERROR, reason=reason)
            if (reason := self._odd_parameter(trace))
            else _result(name, trace, judgements[name], self._oracle.depth, settings)
            for name, trace in traces().items()
        ]
        names = list(comparable())
        pairs = [Pair(names[0], name, found) for name in names if (found := judgements[name].against_first)]
        return Result(
            _summary(fixture, self._model), settings, results, pairs, gaps.of_check(fixture, settings)
        )

    def diagnose(self, result: TargetResult, trace: Tensors) -> None:
        assert result.divergence is not None
        if self._reference_is_bert:
            result.findings = diagnose(self._oracle, trace, self._judgements[result.name])
        else:
            why = "The reference differs from the oracle's BERT, so known faults cannot be replayed"
            result.findings = [Finding(result.divergence.key, None, why)]

    def _submit(self, pool: Pool, targets: Sequence[Target], job: Job) -> Started:
        timeout = default_timeout(self._fixture)
        return {target.name: pool.submit(target, self._fixture, job, timeout) for target in targets}

    def _run_reference(self, pool: Pool, model: Target) -> str | None:
        """Run the user's model in float64 and in the tested dtype, and return the feeds that it gives."""
        settings = replace(self.settings, keep_weights=False)  # It always gets the fixture's weights.

        def trace(job: Job) -> Tensors:
            outcome = self._submit(pool, [model], job)[model.name].result()
            if isinstance(outcome, RunFailure):
                failure = f"{outcome.reason}\n{outcome.output}".strip()
                raise InputError(f"The reference {model.name}, in {job.compute_dtype}: {failure}")
            if not outcome.header.repeatable:
                raise InputError(f"The reference {model.name} differs from run to run. Turn its dropout off.")
            return outcome

        exact, feeds = trace(Job(settings, float64=True, variant=True)), None
        if self._oracle.depth > 1:
            feeds = pool.store_feeds(ModelReference(exact, exact).feeds(), settings)
        self._model = trace(Job(settings, feeds=feeds, variant=True))
        self._reference = FlooredReference(ModelReference(exact, self._model), self._reference, self._model)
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
        if odd := set(trace.header.extra_parameters) ^ set(self._model.header.extra_parameters):
            name = min(odd).replace("extra.", "", 1)
            return (
                f"Only one of this model and the reference has the parameter {name}. "
                "Give it the same name in both, or a role with --mapping."
            )
        trace.header.uncertain = sorted({*trace.header.uncertain, *self._model.header.uncertain})
        return ""


def _result(name: str, trace: Tensors, judgement: Judgement, depth: int, settings: Settings) -> TargetResult:
    failures = judgement.failures
    result = TargetResult(
        name, FAILED if failures else PASSED, trace.header, comparisons=judgement.comparisons
    )
    result.not_checked = gaps.of_target(trace.header, judgement, depth, settings)
    if failures:
        result.divergence = failures[0]
        shown, picture = judgement.pictures.get(failures[0].key[1:], (None, None))
        result.picture = picture if shown is failures[0] else None
    elif missing := gaps.essential(trace.header, judgement, depth):
        result.status, result.reason = ERROR, f"compared nothing of {missing}, so nothing is proved"
    return result


def _summary(fixture: Fixture, reference: Tensors | None) -> FixtureSummary:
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
    )
