"""Running a target that failed once more, on one scenario or on another fixture."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from bert_parity.fixtures.core.errors import InputError
from bert_parity.fixtures.scenarios.call import PLAIN
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.fixtures.scenarios.plans import OWN
from bert_parity.fixtures.scenarios.scenario import Scenario
from bert_parity.parity.core.results import FAILED, ScenarioResult, TargetResult
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.pipeline.scenarios import timeout_for
from bert_parity.parity.pipeline.stages import Lineup, Workload, assess
from bert_parity.parity.runners.pool import Pool
from bert_parity.parity.runners.spec import Job, RunFailure, Target
from bert_parity.parity.verdict.scenarios import SuiteJudge, loosened


@dataclass(frozen=True)
class Reruns:
    """
    Attributes:
        fixture, settings: The check's own.
        workload: Makes the check of another fixture.
        landmarks: As in `Job`.
        slack: The factor on a scenario's allowances.
    """

    pool: Pool
    target: Target
    reference: Target | None
    fixture: Fixture
    settings: Settings
    workload: Callable[[Fixture, Settings], Workload]
    landmarks: str | None = None
    slack: float = 1.0

    def alone(self, scenario: Scenario) -> ScenarioResult | None:
        """One scenario on a model that has run nothing else. None without a verdict, as after a crash."""
        pool, settings, (batch, length) = self.pool, self.settings, scenario.fixture.mask.shape
        pool.progress(f"shrinking the failure of {self.target.name}, {batch} x {length} tokens")
        stored, variant = pool.store_scenarios([scenario], self._plain), self.reference is not None
        job = Job(settings, variant=variant, scenarios=stored, only_scenarios=True, keep_worker=True)
        jobs = [(self.target, replace(job, landmarks=self.landmarks))]
        if self.reference:
            loaded = replace(job, settings=replace(settings, keep_weights=False))
            jobs += [(self.reference, replace(loaded, float64=True)), (self.reference, loaded)]
        traces, timeout = [], timeout_for(self._plain, [scenario])
        for who, each in jobs:
            outcome = pool.submit(who, self._plain, each, timeout, quiet=True).result()
            if isinstance(outcome, RunFailure):
                return None
            traces.append(outcome)
        judge = SuiteJudge(settings, (traces[1], traces[2]) if self.reference else None)
        results = judge.judge([scenario], {"": traces[0]})[""]
        return loosened(results[0], self.slack) if results else None

    def as_own_batch(self, fixture: Fixture) -> TargetResult | None:
        """A scenario's fixture, with the tensors inside the model. None unless it fails."""
        # Weights that a scenario changed must be loaded, and its allowances are the measured ones.
        same = all(array is self.fixture.weights.get(name) for name, array in fixture.weights.items())
        settings = replace(self.settings, scenarios=OWN, skip_scenarios="", rtol=None, atol=None)
        try:
            result = self.check(fixture, replace(settings, keep_weights=settings.keep_weights and same))
        except InputError:
            return None
        return result if result.status == FAILED else None

    def check(self, fixture: Fixture, settings: Settings) -> TargetResult:
        workload, name = self.workload(fixture, settings), self.target.name
        started = workload.start(self.pool, Lineup([self.target], self.reference))
        return assess(workload, lambda: {name: started[name].result()}, self.pool.progress).targets[0]

    @cached_property
    def _plain(self) -> Fixture:
        """One object, so that the pool stores it once."""
        return self.fixture.with_call(PLAIN)
