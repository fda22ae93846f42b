"""A check from start to finish: run the targets, judge their traces, diagnose those that fail."""

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace

import numpy as np

from bert_parity.fixtures.core.errors import InputError
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.kernels.backends import cuda_problem
from bert_parity.parity.core.results import (
    ERROR,
    FAILED,
    PASSED,
    SKIPPED,
    Finding,
    FixtureSummary,
    Pair,
    Report,
    TargetResult,
)
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.sizes import oracle_module, require_disk
from bert_parity.parity.core.trace import Tensors
from bert_parity.parity.diagnosis.diagnose import diagnose
from bert_parity.parity.oracle.model import Oracle
from bert_parity.parity.runners.pool import Outcome, Pool, Progress
from bert_parity.parity.runners.recorder import RunFailure
from bert_parity.parity.runners.spec import BUILT_IN, Target
from bert_parity.parity.verdict import gaps
from bert_parity.parity.verdict.floors import FlooredReference
from bert_parity.parity.verdict.judge import Judge, Judgement
from bert_parity.parity.verdict.references import ModelReference, OracleReference, Reference

Outcomes = Mapping[str, Tensors | RunFailure]


class Lineup:
    """Who is checked against whom. With no targets given, all the built-in ones, which may be skipped."""

    def __init__(
        self, targets: Sequence[Target], reference: Target | None, required: Collection[str] = ()
    ) -> None:
        self.by_name = bool(targets)
        self.targets = _distinct(targets) or [Target(name) for name in BUILT_IN]
        self.reference, self.required = reference, required
        if unknown := set(required) - {target.name for target in self.targets}:
            raise InputError(
                f"--require names {min(unknown)!r}, which is not being run. Give a target's name."
            )

    @property
    def everyone(self) -> list[Target]:
        return [*self.targets, self.reference] if self.reference else self.targets


def run_check(pool: Pool, lineup: Lineup, fixture: Fixture, settings: Settings) -> Report:
    settings = on_this_machine(settings)
    require_disk(fixture, settings.dtype, len(lineup.everyone), pool.folder)
    oracle = oracle_for(fixture, settings)
    pool.progress(f"running the targets on {fixture.source}; the oracle uses {oracle.xp.__name__}")
    if lineup.reference:
        yardstick, feeds, reference = _run_reference(pool, lineup.reference, fixture, settings)
        yardstick = FlooredReference(yardstick, OracleReference(oracle, settings.forward_only), reference)
        futures = {
            item.name: pool.submit(item, fixture, settings, feeds, variant=True) for item in lineup.targets
        }
    else:
        yardstick, reference = OracleReference(oracle, settings.forward_only), None
        futures = start_targets(pool, lineup.targets, fixture, settings, yardstick)

    def outcomes() -> Outcomes:
        return {target.name: futures[target.name].result() for target in lineup.targets}

    report = assess(oracle, settings, yardstick, outcomes, pool.progress, reference)
    for result in report.targets:
        result.required = result.name in lineup.required
        if lineup.by_name and result.status == SKIPPED:
            result.status = ERROR
    pool.forget()
    return report


def on_this_machine(settings: Settings) -> Settings:
    return replace(settings, device="cpu") if settings.device == "auto" and cuda_problem() else settings


def oracle_for(fixture: Fixture, settings: Settings) -> Oracle:
    xp = oracle_module(fixture, settings.device)
    return Oracle(fixture, settings.precision, settings.dropout or 0.0, settings.dropout_key, xp)


def start_targets(
    pool: Pool, targets: Sequence[Target], fixture: Fixture, settings: Settings, yardstick: Reference
) -> dict[str, Future[Outcome]]:
    """The fused targets first, since they need not wait for the oracle to work out each layer's input."""
    futures = {target.name: pool.submit(target, fixture, settings) for target in targets if target.fused}
    rest = [target for target in targets if not target.fused]
    feeds = None
    if rest and fixture.config.num_hidden_layers > 1 and not settings.dropout:
        with np.errstate(all="ignore"):
            feeds = pool.store_feeds(yardstick.feeds(), settings)
    return futures | {target.name: pool.submit(target, fixture, settings, feeds) for target in rest}


def assess(
    oracle: Oracle,
    settings: Settings,
    yardstick: Reference,
    outcomes: Callable[[], Outcomes],
    progress: Progress = lambda _: None,
    reference: Tensors | None = None,
) -> Report:
    """Judge traces, wherever they came from. `outcomes` may block until the targets are done."""

    def usable() -> dict[str, Tensors | RunFailure]:
        return {name: _comparable(outcome, reference) for name, outcome in outcomes().items()}

    def traces() -> dict[str, Tensors]:
        return {name: outcome for name, outcome in usable().items() if not isinstance(outcome, RunFailure)}

    with np.errstate(all="ignore"):
        judgements = Judge(oracle.fixture, settings, yardstick).judge(traces, progress)
        failing = any(judgement.failures for judgement in judgements.values())
        is_bert = not (failing and reference) or _matches_oracle(oracle, settings, reference)
        results = []
        for name, outcome in usable().items():
            if isinstance(outcome, RunFailure):
                results.append(
                    TargetResult(name, outcome.status, reason=outcome.reason, output=outcome.output)
                )
                continue
            results.append(result := _result(name, outcome, judgements[name], oracle.depth, settings))
            if result.divergence and is_bert:
                progress(f"diagnosing {name}")
                result.findings = diagnose(oracle, outcome, judgements[name])
            elif result.divergence:
                why = "The reference differs from the oracle's BERT, so known faults cannot be replayed"
                result.findings = [Finding(result.divergence.key, None, why)]
    first = next(iter(traces()), "")
    pairs = [
        Pair(first, name, judgements[name].against_first)
        for name in traces()
        if judgements[name].against_first
    ]
    not_checked = gaps.of_check(oracle.fixture, settings)
    return Report(_subject(oracle.fixture, reference), settings, results, pairs, not_checked)


def _run_reference(
    pool: Pool, reference: Target, fixture: Fixture, settings: Settings
) -> tuple[Reference, str | None, Tensors]:
    # The reference always gets the fixture's weights, and its own mask convention if it is a stock encoder.
    settings = replace(settings, keep_weights=False)

    def run(feeds: str | None, float64: bool) -> Tensors:
        outcome = pool.submit(reference, fixture, settings, feeds, float64=float64, variant=True).result()
        if isinstance(outcome, RunFailure):
            dtype = "float64" if float64 else settings.dtype
            raise InputError(
                f"The reference {reference.name}, in {dtype}: {outcome.reason}\n{outcome.output}".strip()
            )
        if not outcome.header.repeatable:
            raise InputError(f"The reference {reference.name} differs from run to run. Turn its dropout off.")
        return outcome

    exact = run(None, float64=True)
    feeds = (
        pool.store_feeds(ModelReference(exact, exact).feeds(), settings)
        if fixture.config.num_hidden_layers > 1
        else None
    )
    honest = run(feeds, float64=False)
    return ModelReference(exact, honest), feeds, honest


def _matches_oracle(oracle: Oracle, settings: Settings, reference: Tensors | None) -> bool:
    assert reference is not None
    judge = Judge(
        oracle.fixture,
        replace(settings, rtol=None, atol=None),
        OracleReference(oracle, settings.forward_only),
    )
    return not reference.header.extra_parameters and not judge.judge(lambda: {"": reference})[""].failures


def _comparable(outcome: Tensors | RunFailure, reference: Tensors | None) -> Tensors | RunFailure:
    if isinstance(outcome, RunFailure) or reference is None:
        return outcome
    if odd := set(outcome.header.extra_parameters) ^ set(reference.header.extra_parameters):
        name = min(odd).replace("extra.", "", 1)
        return RunFailure(
            ERROR,
            f"Only one of this model and the reference has the parameter {name}. "
            "Give it the same name in both, or a role with --mapping.",
        )
    outcome.header.uncertain = sorted({*outcome.header.uncertain, *reference.header.uncertain})
    return outcome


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


def _subject(fixture: Fixture, reference: Tensors | None) -> FixtureSummary:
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


def _distinct(targets: Sequence[Target]) -> list[Target]:
    """A name given twice runs once. Two functions of one name are told apart by a number."""
    distinct: dict[str, Target] = {}
    for number, target in enumerate(targets, start=1):
        if target.name in distinct and target.function is not None:
            target = replace(target, name=f"{target.name} ({number})")
        distinct.setdefault(target.name, target)
    return list(distinct.values())
