"""One check of a module: run the targets, and hold each to the oracle and to the others."""

import contextlib
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import numpy as np

from bert_parity.fixtures.core.memory import require_memory
from bert_parity.kernels.backends import cuda_problem
from bert_parity.parity.core.arrays import Array, download, module_of, upload
from bert_parity.parity.core.comparison import Allowance, Comparison, Expected, root_mean_square
from bert_parity.parity.core.results import ERROR, FAILED, PASSED, SKIPPED, Pair
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.tensors import FORWARD, Key
from bert_parity.parity.core.trace import Header
from bert_parity.parity.oracle.arithmetic import Exact, Honest
from bert_parity.parity.pipeline.encoder import on_this_machine
from bert_parity.parity.replacements import running
from bert_parity.parity.replacements.replacement import SEEDED, TIMING, Arrays, Replacement, for_oracle
from bert_parity.parity.replacements.running import Recording, Request
from bert_parity.parity.replacements.table import TARGETS
from bert_parity.parity.runners.process import Worker, usable_cores
from bert_parity.parity.runners.recorder import RunFailure
from bert_parity.parity.runners.spec import Target
from bert_parity.parity.verdict.allowance import BETWEEN_TARGETS, expect, for_target

Runner = Callable[[Replacement, Settings, Arrays], dict[str, Recording | RunFailure]]

_BYTES_PER_ELEMENT = 48  # the oracle in two precisions, and each target's results
_SECONDS_PER_ELEMENT = 1e-5
_SAME = Allowance(0.0, 0.0)


@dataclass
class Result:
    """`relative` has, for each forward tensor, the mean, largest and smallest of |error| / |expected|."""

    name: str
    status: str
    backend: str | None = None
    reason: str = ""
    output: str = ""
    comparisons: list[Comparison] = field(default_factory=list)
    relative: dict[str, tuple[float, float, float]] = field(default_factory=dict)
    seconds: float | None = None

    @property
    def divergence(self) -> Comparison | None:
        return next((item for item in self.comparisons if not item.passed), None)

    @property
    def worst_ratio(self) -> float:
        return max((item.ratio for item in self.comparisons), default=0.0)


@dataclass
class Outcome:
    """`required` names the targets whose skip counts as an error."""

    subject: Replacement
    settings: Settings
    results: list[Result]
    pairs: list[Pair]
    required: Sequence[str] = ()

    @property
    def exit_status(self) -> int:
        statuses = {
            ERROR if item.status == SKIPPED and item.name in self.required else item.status
            for item in self.results
        }
        if FAILED in statuses or not all(pair.passed for pair in self.pairs):
            return 1
        return 2 if ERROR in statuses or PASSED not in statuses else 0


def in_this_process(targets: Sequence[Target]) -> Runner:
    return lambda *job: {target.name: running.record(target, *job) for target in targets}


class _Worker(Worker):
    entry = running.__name__


@contextlib.contextmanager
def in_workers(interpreters: Mapping[str, str | None], timeout: float | None) -> Iterator[Runner]:
    """A process for each target. They start together, and run in turn so that each can be timed."""
    with tempfile.TemporaryDirectory(prefix="bert-parity-") as name, contextlib.ExitStack() as stack:
        folder, workers = Path(name), {}
        inputs, results = folder / "inputs.npz", folder / "results.npz"
        for index, (target, python) in enumerate(interpreters.items()):
            workers[target] = _Worker(target, python, folder / f"{index}.log", usable_cores())
            stack.callback(workers[target].close)

        def run(subject: Replacement, settings: Settings, given: Arrays) -> dict[str, Recording | RunFailure]:
            running.save_arrays(inputs, given)
            request = cast(Any, Request(subject.name, asdict(subject), asdict(settings), str(results)))
            limit = timeout or 120 + _SECONDS_PER_ELEMENT * subject.elements()
            return {
                target: worker.run(inputs, request, limit) or Recording.load(results)
                for target, worker in workers.items()
            }

        yield run


def check_module(
    subject: Replacement, settings: Settings, run: Runner, required: Sequence[str] = ()
) -> Outcome:
    subject.require_measurable()
    settings = on_this_machine(settings)
    require_memory(
        _BYTES_PER_ELEMENT * subject.elements(), "This check", "Use a smaller batch, length or width."
    )
    xp = _array_module(settings)
    given = subject.inputs(settings, xp)
    outcomes = run(subject, settings, given)
    recordings = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, Recording)}
    judge = _Judge(subject, settings, expectations(subject, settings, given, xp) if recordings else {})
    results = [
        Result(name, outcome.status, reason=outcome.reason, output=outcome.output)
        if isinstance(outcome, RunFailure)
        else judge.against_oracle(name, outcome)
        for name, outcome in outcomes.items()
    ]
    pairs = [judge.between(*names, recordings) for names in _pairings(list(recordings))]
    return Outcome(subject, settings, results, [pair for pair in pairs if pair.comparisons], required)


def expectations(
    subject: Replacement, settings: Settings, given: Arrays, xp: ModuleType
) -> dict[str, Expected]:
    exact, honest = (
        subject.truth(for_oracle(given, count, settings.dtype, xp), count, settings)
        for count in (Exact(), Honest(settings.precision))
    )
    found = {}
    for name, value in exact.values.items():
        if value.dtype.kind != "f":
            found[name] = Expected(value, _SAME, root_mean_square(value))
            continue
        rows = exact.terms.get(name)
        terms = 0.0 if rows is None else root_mean_square(rows) * math.sqrt(len(rows))
        found[name] = expect(value, honest.values[name], settings.precision, terms)
    return found


def _array_module(settings: Settings) -> ModuleType:
    if settings.device == "cpu" or cuda_problem():
        return np
    import cupy

    return cupy


def _pairings(names: Sequence[str]) -> list[tuple[str, str]]:
    """The first with every other, and each framework's fused target with its plain one."""
    pairs = [(names[0], name) for name in names[1:]]
    twins = [(f"{framework}-fused", f"{framework}-stock") for framework, plain in TARGETS.values() if plain]
    return pairs + [pair for pair in twins if set(pair) <= set(names[1:])]


def _key(name: str) -> Key:
    direction, tensor = name.split("/")
    return Key(0, direction, tensor)


def _relative(actual: np.ndarray, expected: Array) -> tuple[float, float, float]:
    wanted = download(expected).astype(np.float64)
    with np.errstate(all="ignore"):
        error = abs(actual.astype(np.float64) - wanted)
        ratio = np.where(error == 0, 0, error / abs(wanted))
    return float(ratio.mean()), float(ratio.max()), float(ratio.min())


class _Judge:
    def __init__(self, subject: Replacement, settings: Settings, measured: Mapping[str, Expected]) -> None:
        self._subject, self._settings, self._measured = subject, settings, measured

    def against_oracle(self, name: str, recording: Recording) -> Result:
        result = Result(name, PASSED, recording.backend)
        for tensor in self._measured:
            # A tensor that is missing has the wrong shape, and so fails.
            expected, actual = self._expected(tensor, recording), recording.arrays.get(tensor, np.empty(0))
            result.comparisons.append(expected.compare(self._subject.name, _key(tensor), actual))
            if tensor.startswith(FORWARD) and actual.shape == expected.value.shape:
                result.relative[_key(tensor).name] = _relative(actual, expected.value)
        if (seconds := recording.arrays.get(f"{TIMING}/seconds")) is not None:
            result.seconds = float(seconds)
        result.status = FAILED if result.divergence else PASSED
        return result

    def between(self, first: str, second: str, recordings: Mapping[str, Recording]) -> Pair:
        left, right = recordings[first], recordings[second]
        names = [name for name in self._measured if name in left.arrays and name in right.arrays]
        if left.framework == right.framework:  # only then do they share a generator
            names += [name for name in left.arrays if name.startswith(SEEDED) and name in right.arrays]
        comparisons = []
        for name in names:
            model = name.replace(SEEDED, FORWARD)
            expected = Expected(left.arrays[name], _SAME, 0.0)
            if model in self._measured:
                expected = max(
                    (self._expected(model, side) for side in (left, right)),
                    key=lambda item: item.allowance.atol,
                )
                factor = 1 if self._settings.overrides_allowance else BETWEEN_TARGETS
                value = upload(left.arrays[name], module_of(expected.value))
                expected = replace(expected, value=value, allowance=expected.allowance.scaled(factor))
            comparisons.append(expected.compare(self._subject.name, _key(name), right.arrays[name]))
        return Pair(first, second, comparisons)

    def _expected(self, name: str, recording: Recording) -> Expected:
        measured, settings = self._measured[name], self._settings
        if measured.allowance is _SAME:
            return measured
        header = Header("", "", settings.dtype, framework=recording.framework, backend=recording.backend)
        tokens = self._subject.batch * self._subject.length
        return for_target(measured, _key(name), header, tokens).overridden(settings.rtol, settings.atol)
