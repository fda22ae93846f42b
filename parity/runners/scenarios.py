"""Running scenarios on a target. One that the model raises an error on is recorded as refused."""

import contextlib
import gc
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import h5py
import numpy as np

from bert_parity.fixtures.core.errors import first_line
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.fixtures.scenarios.scenario import Scenario
from bert_parity.parity.core.suite_file import read_scenarios
from bert_parity.parity.core.trace import SCENARIO, Header, ScenarioRun, TraceWriter
from bert_parity.parity.runners.heartbeat import announce
from bert_parity.parity.runners.run import Run
from bert_parity.parity.runners.runner import Runner, opened
from bert_parity.parity.runners.spec import Job, Target, WrongShape

# Frameworks raise these as ordinary exceptions, but the device is unusable afterwards.
_DEVICE_FAULT = re.compile(
    r"illegal (memory access|address|instruction)|device-side assert|misaligned address|launch fail"
    r"|cudaError(Illegal|Assert|Launch(Fail|Timeout)|Misaligned)|CUDA_ERROR_(ILLEGAL|ASSERT|MISALIGNED)"
    r"|CUBLAS_STATUS_EXECUTION_FAILED|CUDA error\((70[02]|71\d)\)",
    re.IGNORECASE,
)


def is_device_fault(error: Exception) -> bool:
    return bool(_DEVICE_FAULT.search(f"{type(error).__name__} {error}"))


def perform(runner: Runner, run: Run) -> np.ndarray:
    """`runner.run`, after the other call if the scenario has one before it."""
    scenario = run.scenario
    if scenario.call.follows_another:
        runner.run(Run(run.job, replace(scenario, fixture=scenario.other, observed=False), run.writer, None))
    return runner.run(run)


def changed_tensors(run: Run) -> list[str]:
    return list(dict.fromkeys(name for name, has_changed in run.watched if has_changed()))


class SuiteRecorder:
    """A job's scenarios: first those that the fixture's model can run, then those that need another."""

    def __init__(
        self, target: Target, fixture: Fixture, job: Job, writer: TraceWriter, header: Header
    ) -> None:
        self._target, self._fixture, self._job, self._writer, self._header = (
            target,
            fixture,
            job,
            writer,
            header,
        )
        self._waiting: list[Scenario] = []
        self._started = self._total = 0

    def run_on(self, runner: Runner) -> None:
        """`runner` has the fixture's weights."""
        if not self._job.scenarios:
            return
        with h5py.File(self._job.scenarios) as file:
            taken = [item for item in read_scenarios(file, self._fixture) if self._takes(runner, item)]
        self._total = len(taken)
        for scenario in taken:
            resized = scenario.fixture.config != self._fixture.config
            if resized or scenario.other_weights or scenario.call.training:
                self._waiting.append(scenario)
            else:
                with self._attempt([scenario]):
                    self._run(runner, scenario)

    def run_the_rest(self) -> None:
        """Each on a new model, since one may have packed its weights at its first call."""
        groups: dict[tuple[int, bool], list[Scenario]] = {}
        for item in self._waiting:
            groups.setdefault((id(item.fixture.weights), item.call.training), []).append(item)
        for group in groups.values():
            resized = group[0].fixture.config != self._fixture.config
            model = (group[0].fixture if resized else self._fixture).with_call(group[0].call.modes)
            gc.collect()  # The last model may be in a cycle of references.
            announce(f"building a model for scenario {group[0].name}")
            with (
                self._attempt(group),
                opened(self._target, model, self._job, self._job.settings.dropout) as runner,
            ):
                runner.load()
                for scenario in group:
                    with self._attempt([scenario]):
                        self._run(
                            runner, replace(scenario, other_weights=scenario.other_weights and not resized)
                        )
                if self._job.only_scenarios:  # The fixture's model was never called, so it told nothing.
                    runner.describe(self._header)
            runner = None  # type: ignore[assignment]  # Or it would be in memory beside the next.

    def _takes(self, runner: Runner, scenario: Scenario) -> bool:
        settings = self._job.settings
        if scenario.call.training and settings.dropout is not None:
            return False  # Every scenario is in training mode then.
        kept = settings.keep_weights and not self._target.built_in
        return not (kept and scenario.fixture.config != self._fixture.config) and runner.takes(scenario)

    def _run(self, runner: Runner, scenario: Scenario) -> None:
        self._started += 1
        announce(f"scenario {scenario.name}, {self._started} of {self._total}")
        scenario = replace(scenario, backward=scenario.backward and runner.has_gradients)
        run = Run(self._job, scenario, self._writer, SCENARIO + scenario.name)
        output = perform(runner, run)
        if (
            scenario.call.training
            and runner.run(Run(self._job, scenario, self._writer, None)).tobytes() != output.tobytes()
        ):
            return  # It has a dropout of its own that nothing turns off, so it is left out.
        self._note(scenario, ScenarioRun(changed=changed_tensors(run)))

    @contextlib.contextmanager
    def _attempt(self, scenarios: Sequence[Scenario]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_device_fault(error):
                error.add_note(f"This was in scenario {scenarios[0].name}.")
                raise
            for scenario in scenarios:
                if isinstance(error, WrongShape):
                    self._note(scenario, ScenarioRun(wrong_shape=str(error)))
                else:
                    self._note(scenario, ScenarioRun(raised=f"{type(error).__name__}: {first_line(error)}"))

    def _note(self, scenario: Scenario, outcome: ScenarioRun) -> None:
        self._header.scenarios.setdefault(
            scenario.name, replace(outcome, dropout=self._job.settings.dropout or 0.0)
        )
