"""The reference's second job: its exact results, and how far rounding moves them.

It runs once in float64 and once in the tested dtype. But one run is one draw, and other correct code may
sum in a less exact order. So it also runs with every weight and input moved by as much as such a sum errs.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bert_parity.fixtures.core.errors import InputError, first_line
from bert_parity.fixtures.model.precision import FLOAT32, Quantisation
from bert_parity.fixtures.scenarios import draws
from bert_parity.fixtures.scenarios.call import Call
from bert_parity.fixtures.scenarios.plans import OWN
from bert_parity.parity.core.comparison import differ
from bert_parity.parity.core.tensors import BACKWARD, NO_LAYER, ROUNDED, Key
from bert_parity.parity.core.trace import Header, Trace, TraceWriter, sample_of
from bert_parity.parity.generic.batch import is_float
from bert_parity.parity.generic.padding import real_elements
from bert_parity.parity.generic.subject import ModuleSubject, shown
from bert_parity.parity.generic.survey import ROUNDED_STATE, Survey, case_of
from bert_parity.parity.generic.surveying import reference_in
from bert_parity.parity.generic.trials import LARGE_MODEL, Trial
from bert_parity.parity.generic.watching import Watcher
from bert_parity.parity.oracle.arithmetic import SEQUENTIAL_SUM
from bert_parity.parity.runners.heartbeat import announce
from bert_parity.parity.runners.interception import intercepted
from bert_parity.parity.runners.spec import Job, Target

_LEAST_SHAKE = 4.0  # Roundoffs of float32, as in a fused attention's products.
_MASKED = 1e30  # A score beyond this stands for minus infinity.
_KEPT_IN_MEMORY = 2**16  # Elements.


@dataclass(frozen=True)
class Request:
    """
    Attributes:
        outputs: Those that the target returns too. Only they get an upstream gradient.
        trials: Those that the target answered.
        inner: Record the modules' tensors on the check's own batch.
        placing: Record their gradients too, and on every trial.
        quantised: The trace of a quantised target, to round as it does.
    """

    outputs: Sequence[str]
    trials: Sequence[str]
    stirred: bool
    backward: bool
    inner: bool
    placing: bool = False
    quantised: str | None = None


@dataclass(frozen=True)
class _Pass:
    """One build of the reference. `draw` numbers the shaking, and its sign is the direction."""

    dtype: str
    stirred: bool
    draw: int = 0
    exact: bool = False


def record(target: Target, _: object, job: Job, writer: TraceWriter, header: Header) -> None:
    assert job.feeds is not None
    with closing(Trace(job.feeds)) as trace:
        measuring = _Measuring(target, job, Survey(trace, job.settings), writer)
        measuring.run(header)
    header.details |= {"errors": measuring.errors, "calls": measuring.calls, "left_out": measuring.left_out}


def error_name(key: Key) -> str:
    return f"{key.direction} {key.name}"


@contextmanager
def _rounding(model: ModuleSubject, scheme: Quantisation, quantised: set[str]) -> Iterator[None]:
    framework = model.framework

    def rounded(value: Any) -> Any:
        if not (framework.is_tensor(value) and is_float(array := framework.array(value))):
            return value
        return framework.tensor(scheme.rounded(array))

    def around(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = forward(*map(rounded, args[:1]), *args[1:], **kwargs)
        return rounded(result) if scheme.everywhere else result

    slots = [slot for slot in model.slots if slot.name in quantised or (scheme.everywhere and slot.learned)]
    owners = {slot.name.rpartition(".")[0] for slot in slots}
    with ExitStack() as stack:
        for path, module in framework.modules(model.module):
            if path in owners:
                stack.enter_context(intercepted(framework, module, around))
        yield


class _Measuring:
    def __init__(self, target: Target, job: Job, survey: Survey, writer: TraceWriter) -> None:
        self._target, self._job, self._survey, self._writer = target, job, survey, writer
        self._request = request = Request(**job.options["request"])
        trials = survey.trials(request.stirred, request.backward)
        self._trials = [trial for trial in trials if trial.name in request.trials]
        self._exact: dict[tuple[str, Key], np.ndarray | None] = {}  # None for one that is only in the trace.
        # By case and tensor: the largest root mean square of any run's error, and the largest error.
        self.errors: dict[str, dict[str, tuple[float, float]]] = {}
        self.calls: dict[str, list[dict[str, Any]]] = {}
        self.left_out: dict[str, str] = {}

    def run(self, header: Header) -> None:
        header.backend = self._survey.backend
        header.details["names"] = {name: slot.names for name, slot in self._survey.slots.items()}
        tested, exact = self._job.settings.dtype, "float64"
        # A ReLU at its kink falls on the other side in one of two opposite draws.
        shakes = [1, -1, 2, -2] if tested == "float32" else [1, 2, 3]
        shakes = shakes if self._survey.parameters <= LARGE_MODEL else shakes[:1]
        groups = sorted({trial.stirred for trial in self._trials})
        for stirred in groups:
            try:
                self._run(_Pass(exact, stirred, exact=True))
            except Exception as error:
                header.not_checked.append(
                    "faults as small as float32's rounding, "
                    f"since the reference has no float64 ({first_line(error)})"
                )
                self._run(_Pass(exact := "float32", stirred, exact=True))
        for stirred in reversed(groups):  # A model that the user holds is left with its own weights.
            for draw in shakes:
                self._run(_Pass("float32", stirred, draw))
            self._run(_Pass(tested, stirred))
        if self._request.quantised:
            self._run_quantised(self._request.quantised)

    def _run_quantised(self, path: str) -> None:
        """With the target's integer weights, and its rounding of each input that meets them."""
        survey, case = self._survey, case_of(ROUNDED)
        with closing(Trace(path)) as target, reference_in(self._target, self._job, "float32") as model:
            scheme = Quantisation(**target.header.quantisation)
            stored = {key.name: target.read(ROUNDED_STATE, key) for key in target.keys(ROUNDED_STATE)}
            model.load([*survey.weights(False), *stored.items()])
            model.watch = partial(_rounding, model, scheme, set(stored))
            outputs = model.outputs(survey.batch)
            model.load(survey.weights(False))
        wanted = {name: survey.wanted(name) for name in self._request.outputs}
        for key, array in shown(outputs, wanted, survey.batch).items():
            exact = self._writer.read(case_of(OWN), key)
            self._keep(case, key, exact)
            # One token may lose far more than the rest, and not the same one in both models.
            error = max(differ(array, exact).rms, self.errors[case_of(OWN)][error_name(key)][0])
            self.errors.setdefault(case, {})[error_name(key)] = error, error * math.sqrt(exact.size)

    def _run(self, run: _Pass) -> None:
        with reference_in(self._target, self._job, run.dtype) as model:
            weights = self._survey.weights(run.stirred)
            if run.draw:
                model.disturb = shake = partial(self._shaken, run.draw)
                learned = {name for name, slot in self._survey.slots.items() if slot.learned}
                weights = (
                    (name, shake(name, array) if name in learned else array) for name, array in weights
                )
            model.load(weights)
            for trial in self._trials:
                announce(f"scenario {trial.name} in {run.dtype}")
                if trial.stirred == run.stirred and trial.name not in self.left_out:
                    try:
                        self._perform(model, trial, run.exact)
                    except Exception as error:
                        if trial.scenario == OWN:
                            raise
                        self.left_out[trial.name] = first_line(error)

    def _perform(self, model: ModuleSubject, trial: Trial, exact: bool) -> None:
        request, call = self._request, trial.call
        # What a way of calling must not change is computed by the plain call.
        # But a gradient that is summed over two calls rounds more often, which is an honest error.
        observed = request.placing or (request.inner and trial.scenario == OWN)
        summed = call.accumulated and not (exact or observed)
        kept = Call(training=call.training, watched=call.watched, accumulated=summed)
        plain = replace(trial, call=kept, other=None)
        put = partial(self._put_inner, trial, exact) if observed else None
        watcher = Watcher(model.framework, model.module, put, request.placing)
        model.watch = watcher if observed else ModuleSubject.watch
        wanted = {name: self._survey.wanted(name) for name in request.outputs}
        found = model.perform(plain, wanted, self._job.settings.seed)
        watcher.finish()
        for key, array in found.items():
            self._put(case_of(trial.name), key, array, exact)
        for key, array in self._gradients(model, trial):
            self._put(case_of(trial.name), key, array, exact)
        if exact:
            self.calls[trial.name] = [asdict(item) for item in watcher.calls]
        if exact and call.training and trial.scenario != OWN:
            model.watch = ModuleSubject.watch
            again = model.perform(replace(plain, backward=False), wanted, 0)
            if any(not np.allclose(array, found[key], 1e-5, 1e-7) for key, array in again.items()):
                raise InputError("it is random in training mode")

    def _gradients(self, model: ModuleSubject, trial: Trial) -> Iterator[tuple[Key, np.ndarray]]:
        for slot in model.slots if trial.backward else ():
            if slot.trainable:
                gradient = model.gradient(slot.name)
                yield (
                    Key(NO_LAYER, BACKWARD, slot.name),
                    gradient if trial.scenario == OWN else sample_of(gradient),
                )

    def _put_inner(self, trial: Trial, exact: bool, key: Key, array: np.ndarray) -> None:
        """NaN marks what is not compared."""
        case = case_of(trial.name, inner=True)
        if array.dtype.kind == "c" or not array.size:
            return
        if exact:
            meant = real_elements(array.shape, trial.batch.compared) & (
                abs(array.astype(np.float64)) < _MASKED
            )
            self._keep(case, key, np.where(meant, array, np.nan))
        elif (value := self._kept(case, key)) is not None and value.shape == array.shape:
            meant = ~np.isnan(value)
            self._note(case, key, array[meant], value[meant])

    def _put(self, case: str, key: Key, array: np.ndarray, exact: bool) -> None:
        if is_float(array) and not np.isfinite(array).all():
            raise InputError(f"Its {key.name} is not finite, going {key.direction}. Give a wider --dtype")
        if exact:
            self._keep(case, key, array if is_float(array) else array.astype(np.float64))
        elif (value := self._kept(case, key)) is not None and value.shape == array.shape:
            self._note(case, key, array, value)

    def _keep(self, case: str, key: Key, array: np.ndarray) -> None:
        self._writer.write(case, key, array)
        self._exact[case, key] = array if array.size <= _KEPT_IN_MEMORY else None

    def _kept(self, case: str, key: Key) -> np.ndarray | None:
        if (case, key) not in self._exact:
            return None
        array = self._exact[case, key]
        return self._writer.read(case, key) if array is None else array

    def _note(self, case: str, key: Key, actual: np.ndarray, exact: np.ndarray) -> None:
        if exact.size:
            errors, found = self.errors.setdefault(case, {}), differ(actual, exact)
            rms, worst = errors.get(error_name(key), (0.0, 0.0))
            errors[error_name(key)] = max(rms, found.rms), max(worst, found.excess)

    def _shaken(self, draw: int, name: str, array: np.ndarray) -> np.ndarray:
        """Each term of a sum moved by the sum's relative error moves the sum by that much."""
        settings, slot = self._job.settings, self._survey.slots.get(name)
        terms = array.size // min(array.shape[0], array.shape[-1]) if slot and array.ndim == 2 else 1
        terms = array.size // array.shape[0] if slot and array.ndim > 2 else terms
        summing = max(SEQUENTIAL_SUM * math.sqrt(min(terms, 4096)), _LEAST_SHAKE) * FLOAT32.unit_roundoff
        size = max(summing, settings.precision.unit_roundoff / 2)
        noise = draws.normal(
            settings.seed, f"shake {abs(draw)} {name}", array.shape, math.copysign(size, draw)
        )
        return np.asarray(array + array * noise)
