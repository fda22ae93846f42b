"""Models against a reference model: the workload of `check` and `sweep` for any architecture."""

from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from bert_parity.fixtures.core.errors import InputError
from bert_parity.fixtures.scenarios.plans import OWN
from bert_parity.parity.core.results import FAILED, ModelSummary, Result, TargetResult
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.tensors import STIRRED
from bert_parity.parity.core.trace import Tensors, Trace
from bert_parity.parity.generic import inside, measuring, programs, surveying, target
from bert_parity.parity.generic.findings import clearest_failure, explain, is_placed_forward
from bert_parity.parity.generic.judging import Verdict
from bert_parity.parity.generic.making import describe
from bert_parity.parity.generic.measuring import Request
from bert_parity.parity.generic.placing import Placer
from bert_parity.parity.generic.survey import Survey
from bert_parity.parity.generic.target import Account
from bert_parity.parity.pipeline.shipped import with_dtype_of
from bert_parity.parity.pipeline.stages import Lineup, Started, Traces, Workload
from bert_parity.parity.runners.pool import Outcome, Pool, Progress
from bert_parity.parity.runners.spec import HUGGING_FACE, Job, RunFailure, Target

_SECONDS = 300  # For each step of a job.


@dataclass(frozen=True)
class Source:
    """Where the inputs and the config come from.

    Attributes:
        inputs: Arrays and constants by name. With none, `function` names one that makes them, or we do.
        config: For a function that takes one, unless there is a `checkpoint`, which is a folder.
    """

    name: str
    inputs: Mapping[str, Any] = field(default_factory=dict)
    function: str | None = None
    checkpoint: str | None = None
    config: Mapping[str, Any] = field(default_factory=dict)


class GenericWorkload(Workload[ModelSummary]):
    """The reference runs first, for its weights, and again after each target, for what that returned."""

    def __init__(self, source: Source, settings: Settings) -> None:
        super().__init__(settings)
        settings.refuse_float8("a model of any architecture")
        self._source, self._head = source, False
        self._arrays = {name: value for name, value in source.inputs.items() if isinstance(value, np.ndarray)}
        self._verdicts: dict[str, Verdict] = {}
        self._measured: dict[str, Trace] = {}

    def start(self, pool: Pool, lineup: Lineup) -> Started:
        assert lineup.reference is not None
        self._pool, self._reference = pool, lineup.reference
        self._targets = {item.name: item for item in lineup.targets}
        self._declared = self._fit_to_files()
        started = self._survey_and_start()
        has_head = self._reference.name == HUGGING_FACE and self._survey.facts.has_head
        self._head = has_head and any(_wants_a_head(outcome.result()) for outcome in started.values())
        return self._survey_and_start() if self._head else started

    def judge(self, traces: Traces, progress: Progress) -> Result[ModelSummary]:
        results = []
        for name, trace in traces().items():
            self._verdicts[name] = verdict = Verdict(trace, self._measure(trace), self._survey, self.settings)
            results.append(verdict.result(name))
        batch, facts = self._survey.batch, self._survey.facts
        summary = ModelSummary(
            self._source.name,
            self._reference.name,
            facts.model,
            self._survey.parameters,
            describe(batch),
            batch.convention if batch.mask_name else None,
        )
        return Result(summary, self.settings, results, [], self._not_checked())

    def diagnose(self, result: TargetResult, trace: Tensors) -> None:
        assert result.status == FAILED and result.divergence is not None
        verdict = self._verdicts[result.name]
        result.divergence = clearest_failure(result, verdict.placer)
        trial = result.divergence.case
        placer = verdict.placer(trial if trial in verdict.account.calls else OWN)
        if not is_placed_forward(result, placer):
            if verdict.account.is_module:
                placer = self._watch_again(result.name, trial) or placer
            elif self._targets[result.name].is_file:
                placer = self._look_inside(result.name, trial, verdict.account) or placer
        explain(result, verdict.account, placer, self._survey, trace)
        result.scenario = trial if trial in verdict.account.answered and trial != STIRRED else OWN

    def _fit_to_files(self) -> dict[str, Any]:
        """Take the dtype of the shipped files among the targets, and return the sizes that they declare."""
        jobs = [self._submit(item, programs, None) for item in self._targets.values() if item.is_file]
        # A file that cannot be opened fails its next job in the same way, and is reported then.
        headers = [outcome.header for job in jobs if not isinstance(outcome := job.result(), RunFailure)]
        self.settings = with_dtype_of(headers, self.settings)
        return {
            name: min(filter(None, (header.details[name] for header in headers)), default=None)
            for name in ("length", "longest", "image")
        }

    def _survey_and_start(self) -> Started:
        source, settings = self._source, self.settings
        constants = {name: value for name, value in source.inputs.items() if name not in self._arrays}
        stir = not settings.keep_weights and not all(item.is_file for item in self._targets.values())
        stir &= self._reference.name != HUGGING_FACE
        self._surveyed = self._of_reference(
            surveying, None, inputs=source.function, constants=constants, stir=stir, **self._declared
        )
        self._survey = Survey(self._surveyed, settings)
        feeds = str(self._surveyed.path)
        return {name: self._submit(item, target, feeds, placing=None) for name, item in self._targets.items()}

    def _measure(self, trace: Tensors, placing: bool = False) -> Trace:
        assert isinstance(trace, Trace)
        account = Account(**trace.header.details)
        request = Request(
            sorted(account.outputs.values()),
            [*account.answered, *account.refused],
            account.stirred,
            not trace.header.forward_only,
            account.is_module,
            placing,
            str(trace.path) if trace.header.quantisation and not placing else None,
        )
        return self._measured_for(request)

    def _measured_for(self, request: Request) -> Trace:
        if repr(request) not in self._measured:
            feeds = str(self._surveyed.path)
            self._measured[repr(request)] = self._of_reference(measuring, feeds, request=asdict(request))
        return self._measured[repr(request)]

    def _watch_again(self, name: str, trial: str) -> Placer | None:
        """One trial alone, with every module's gradients. None if a model cannot bear being so watched."""
        again = self._submit(self._targets[name], target, str(self._surveyed.path), placing=trial).result()
        if isinstance(again, RunFailure) or trial not in again.header.details["answered"]:
            return None
        try:
            return Verdict(again, self._measure(again, placing=True), self._survey, self.settings).placer(
                trial
            )
        except InputError:
            return None

    def _look_inside(self, name: str, trial: str, account: Account) -> Placer | None:
        """None if the graph cannot be taken apart."""
        request = Request(sorted(account.outputs.values()), [trial], False, False, True, placing=True)
        measured, feeds = self._measured_for(request), str(self._surveyed.path)
        found = self._submit(self._targets[name], inside, feeds, trial=trial, measured=str(measured.path))
        if isinstance(trace := found.result(), RunFailure):
            return None
        return Placer(measured, trace, trial, account.shared, self.settings.precision)

    def _of_reference(self, recorder: Any, feeds: str | None, **options: Any) -> Trace:
        outcome = self._submit(self._reference, recorder, feeds, **options).result()
        if isinstance(outcome, RunFailure):
            raise reference_failed(self._reference, outcome)
        return outcome

    def _submit(self, model: Target, recorder: Any, feeds: str | None, **options: Any) -> Future[Outcome]:
        options |= {"checkpoint": self._source.checkpoint, "config": self._source.config, "head": self._head}
        options["decoder"] = any(name.startswith("decoder_") for name in self._source.inputs)
        job = Job(self.settings, feeds=feeds, recorder=recorder.__name__, options=options, keep_worker=True)
        return self._pool.submit(model, self._arrays, job, _SECONDS)

    def _not_checked(self) -> list[str]:
        settings, batch = self.settings, self._survey.batch
        notes = ["padded rows"] * (batch.mask_name is not None and batch.ignored) + ["dropout"]
        notes += ["gradients"] * settings.forward_only
        notes += ["other shapes, since the inputs are not sequences"] * (batch.real is None)
        notes += ["faults within the given tolerance"] * settings.overrides_allowance
        if settings.dtype != "float32":
            notes.append(f"faults that hide in {settings.dtype}'s rounding (use --dtype float32)")
        return [", ".join(notes), "any fault that the reference has too"]


def reference_failed(reference: Target, failure: RunFailure) -> InputError:
    return InputError(f"The reference {reference.name}: {failure.reason}\n{failure.output}".strip())


def _wants_a_head(outcome: Outcome) -> bool:
    """Whether a target returns something that a model's body does not."""
    if isinstance(outcome, RunFailure):
        return False
    account = Account(**outcome.header.details)
    return account.misshapen or any("logits" in name for name in [*account.outputs, *account.extra_outputs])
