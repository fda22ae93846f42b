"""The pipeline: run the targets, judge their traces, and diagnose those that fail."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Generic

import numpy as np

from bert_parity.fixtures.core.errors import InputError
from bert_parity.kernels.backends import cuda_problem
from bert_parity.parity.core.results import ERROR, FAILED, SKIPPED, Result, Subject, TargetResult
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.trace import Tensors
from bert_parity.parity.runners.pool import Outcome, Pool, Progress
from bert_parity.parity.runners.spec import BUILT_IN, RunFailure, Target

Started = dict[str, Future[Outcome]]
Traces = Callable[[], Mapping[str, Tensors]]  # Blocks until the targets are done.


@dataclass(frozen=True)
class Lineup:
    """Who is checked against whom.

    Attributes:
        required: The targets whose skip fails the check.
        named: Those whose skip is reported as an error too.
    """

    targets: Sequence[Target]
    reference: Target | None = None
    required: Collection[str] = ()
    named: Collection[str] = ()

    @classmethod
    def of(
        cls, targets: Sequence[Target], reference: Target | None = None, required: Collection[str] = ()
    ) -> "Lineup":
        """With no targets given, all the built-in ones, which may be skipped."""
        given = _distinct(targets)
        everyone = given or [Target(name) for name in BUILT_IN]
        if unknown := set(required) - {target.name for target in everyone}:
            raise InputError(
                f"--require names {min(unknown)!r}, which is not being run. Give a target's name."
            )
        return cls(everyone, reference, required, [target.name for target in given])

    @property
    def everyone(self) -> Sequence[Target]:
        return [*self.targets, self.reference] if self.reference else self.targets


class Workload(ABC, Generic[Subject]):
    """What a command checks: encoders on a fixture, a module on its inputs, or a training run."""

    def __init__(self, settings: Settings) -> None:
        has_no_gpu = settings.device == "auto" and cuda_problem()
        self.settings = replace(settings, device="cpu") if has_no_gpu else settings

    @abstractmethod
    def start(self, pool: Pool, lineup: Lineup) -> Started:
        """Give each target its job."""

    @abstractmethod
    def judge(self, traces: Traces, progress: Progress) -> Result[Subject]:
        """The verdict on each target that left a trace. The oracle can work before it asks for them."""

    def diagnose(self, result: TargetResult, trace: Tensors) -> None:
        """Add findings to the result of a target that diverged."""


def run(pool: Pool, lineup: Lineup, workload: Workload[Subject]) -> Result[Subject]:
    started = workload.start(pool, lineup)
    result = assess(
        workload,
        lambda: {target.name: started[target.name].result() for target in lineup.targets},
        pool.progress,
    )
    for target in result.targets:
        target.required = target.name in lineup.required
        if target.status == SKIPPED and target.name in lineup.named:
            target.status = ERROR
    pool.forget()
    return result


def assess(
    workload: Workload[Subject],
    outcomes: Callable[[], Mapping[str, Tensors | RunFailure]],
    progress: Progress = lambda _: None,
) -> Result[Subject]:
    """The stages after the run, for traces from anywhere."""

    def traces() -> dict[str, Tensors]:
        return {name: outcome for name, outcome in outcomes().items() if not isinstance(outcome, RunFailure)}

    with np.errstate(all="ignore"):
        result = workload.judge(traces, progress)
        judged, result.targets = {target.name: target for target in result.targets}, []
        for name, outcome in outcomes().items():
            if isinstance(outcome, RunFailure):
                judged[name] = TargetResult(
                    name, outcome.status, reason=outcome.reason, output=outcome.output
                )
            elif judged[name].status == FAILED:
                progress(f"diagnosing {name}")
                workload.diagnose(judged[name], outcome)
            result.targets.append(judged[name])
    return result


def _distinct(targets: Sequence[Target]) -> list[Target]:
    """A name given twice runs once. Two functions of one name are told apart by a number."""
    distinct: dict[str, Target] = {}
    for number, target in enumerate(targets, start=1):
        if target.name in distinct and target.function is not None:
            target = replace(target, name=f"{target.name} ({number})")
        distinct.setdefault(target.name, target)
    return list(distinct.values())
