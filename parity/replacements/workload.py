"""A module on its inputs: the workload of `check --module` and `sweep --module`."""

import importlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from types import ModuleType

import numpy as np

from bert_parity.fixtures.core.memory import require_memory
from bert_parity.kernels.backends import cuda_problem
from bert_parity.parity.core.arrays import Array, download, module_of, upload
from bert_parity.parity.core.comparison import Allowance, Expected, root_mean_square
from bert_parity.parity.core.results import FAILED, PASSED, Pair, Result, TargetResult
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.tensors import FORWARD, Key
from bert_parity.parity.core.trace import Tensors
from bert_parity.parity.oracle.arithmetic import Exact, Honest
from bert_parity.parity.pipeline.stages import Lineup, Started, Traces, Workload
from bert_parity.parity.replacements import recorder
from bert_parity.parity.replacements.recorder import recorded
from bert_parity.parity.replacements.replacement import SEEDED, TIMING, Arrays, Replacement, for_oracle
from bert_parity.parity.replacements.table import TARGETS
from bert_parity.parity.runners.pool import Pool, Progress
from bert_parity.parity.runners.spec import Job
from bert_parity.parity.verdict.allowance import BETWEEN_TARGETS, expect, for_target

_BYTES_PER_ELEMENT = 48  # The oracle in two precisions, and each target's results.
_SECONDS_PER_ELEMENT = 1e-5
_SAME = Allowance(0.0, 0.0)
_FROM_THE_SEED = [f"{SEEDED}/{name}" for name in ("weights", "output", "generator")]
_LOOSE = 0.5  # An allowance of this share of the tensor shows only gross faults.
_KEY_BIASES = "key_bias", "k_bias"  # Their gradients are zero in theory, and so rounding error alone.


class ModuleWorkload(Workload[Replacement]):
    def __init__(self, module: Replacement, settings: Settings) -> None:
        super().__init__(settings)
        settings.refuse_float8("--module")
        module.require_measurable()
        require_memory(
            _BYTES_PER_ELEMENT * module.elements(), "This check", "Use a smaller batch, length or width."
        )
        self._xp = np if settings.device == "cpu" or cuda_problem() else importlib.import_module("cupy")
        self._module, self._given = module, module.inputs(self.settings, self._xp)

    def start(self, pool: Pool, lineup: Lineup) -> Started:
        options = {"name": self._module.name, "fields": asdict(self._module)}
        job = Job(self.settings, recorder=recorder.__name__, options=options)
        timeout = 120 + _SECONDS_PER_ELEMENT * self._module.elements()
        return {target.name: pool.submit(target, self._given, job, timeout) for target in lineup.targets}

    def judge(self, traces: Traces, progress: Progress) -> Result[Replacement]:
        found = traces()  # The oracle waits, or it would slow a target that is being timed.
        results = [self._against_oracle(name, trace) for name, trace in found.items()]
        pairs = [self._between(*names, found) for names in _pairings(list(found))]
        pairs = [pair for pair in pairs if pair.comparisons]
        return Result(self._module, self.settings, results, pairs, self._not_checked(results))

    @cached_property
    def _measured(self) -> dict[str, Expected]:
        return expectations(self._module, self.settings, self._given, self._xp)

    def _against_oracle(self, name: str, trace: Tensors) -> TargetResult:
        result = TargetResult(name, PASSED, trace.header)
        for tensor in self._measured:
            expected, actual = self._expected(tensor, trace), recorded(trace, tensor)
            actual = np.empty(0) if actual is None else actual  # It has the wrong shape, and so fails.
            result.comparisons.append(expected.compare(self._module.name, _key(tensor), actual))
            if tensor.startswith(FORWARD) and actual.shape == expected.value.shape:
                result.relative[_key(tensor).name] = _relative(actual, expected.value)
        if (seconds := recorded(trace, f"{TIMING}/seconds")) is not None:
            result.seconds = float(seconds)
        result.divergence = next((item for item in result.comparisons if not item.passed), None)
        result.status = FAILED if result.divergence else PASSED
        return result

    def _between(self, first: str, second: str, traces: Mapping[str, Tensors]) -> Pair:
        both, comparisons = (traces[first], traces[second]), []
        share_a_generator = both[0].header.framework == both[1].header.framework
        for name in (*self._measured, *_FROM_THE_SEED * share_a_generator):
            left, right = (recorded(trace, name) for trace in both)
            if left is None or right is None:
                continue
            expected = Expected(left, _SAME, 0.0)
            if (measured := name.replace(SEEDED, FORWARD)) in self._measured:
                each = (self._expected(measured, trace) for trace in both)
                expected = max(each, key=lambda item: item.allowance.atol)
                factor = 1 if self.settings.overrides_allowance else BETWEEN_TARGETS
                value = upload(left, module_of(expected.value))
                expected = replace(expected, value=value, allowance=expected.allowance.scaled(factor))
            comparisons.append(expected.compare(self._module.name, _key(name), right))
        return Pair(first, second, comparisons)

    def _expected(self, name: str, trace: Tensors) -> Expected:
        measured, settings = self._measured[name], self.settings
        if measured.allowance is _SAME:
            return measured
        tokens = self._module.batch * self._module.length
        return for_target(measured, _key(name), trace.header, tokens).overridden(settings.rtol, settings.atol)

    def _not_checked(self, results: Sequence[TargetResult]) -> list[str]:
        settings, notes = self.settings, self._module.not_checked(self.settings)
        if loose := {
            f"{item.key.name}, {item.key.direction}": None
            for result in results
            for item in result.comparisons
            if (item.allowance.rms or 0) > _LOOSE * item.magnitude and not item.key.name.endswith(_KEY_BIASES)
        }:
            tensors = f"{len(loose):,} tensor{'s' * (len(loose) > 1)}"
            notes.append(f"small faults in {tensors} of mostly rounding, from {next(iter(loose))}")
        if settings.dtype != "float32":
            notes.append(f"faults that hide in {settings.dtype}'s rounding (use --dtype float32)")
        return [*notes, *["faults within the given tolerance"] * settings.overrides_allowance, "other sizes"]


def expectations(
    subject: Replacement, settings: Settings, given: Arrays, xp: ModuleType
) -> dict[str, Expected]:
    exact, honest = (
        subject.truth(for_oracle(given, arithmetic, settings.dtype, xp), arithmetic, settings)
        for arithmetic in (Exact(), Honest(settings.precision))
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
