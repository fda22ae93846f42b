"""The reference's first job: keep its weights, settle the batch, and see that it can serve at all."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bert_parity.fixtures.core.errors import InputError
from bert_parity.parity.core.comparison import relative_error
from bert_parity.parity.core.trace import Header, TraceWriter
from bert_parity.parity.generic.arguments import Arguments
from bert_parity.parity.generic.batch import Batch, is_float
from bert_parity.parity.generic.building import built
from bert_parity.parity.generic.making import given_batch, made_batch
from bert_parity.parity.generic.parameters import Slot, kind_of, rounded, stirred
from bert_parity.parity.generic.subject import ModuleSubject, Wanted, shown
from bert_parity.parity.generic.survey import RETURNED, STATE, Facts, named, write_survey
from bert_parity.parity.generic.trials import LARGE_MODEL
from bert_parity.parity.generic.watching import Watcher
from bert_parity.parity.runners.framework import framework_module, imported_frameworks
from bert_parity.parity.runners.spec import Job, Target
from bert_parity.parity.runners.user_model import user_function

_REPEATABLE = 1e-5  # Of an output's size: a GPU may sum in another order each time.


def record(target: Target, given: Mapping[str, Any], job: Job, writer: TraceWriter, header: Header) -> None:
    settings = job.settings
    with reference_in(target, job, "float32", converted=False) as model:
        slots, untrained = model.slots, False
        for slot in slots:
            array = model.read(slot.name)
            untrained |= slot.learned and array.size > 1 and array.min() == array.max()
            writer.write(
                STATE, named(slot.name), rounded(array, settings.dtype if slot.learned else "float32")
            )
        model.convert()
        model.load((slot.name, writer.read(STATE, named(slot.name))) for slot in slots)
        if job.options["inputs"]:
            given = _from_function(Target(job.options["inputs"]), settings.seed)
        given = {**given, **job.options["constants"]}
        batch = (
            given_batch(model, given, settings.seed)
            if given
            else made_batch(model, settings, job.options["image"])
        )
        if batch.real is not None and (length := job.options["length"]):
            batch = replace(batch.with_length(length), fixed=True)
        elif batch.real is not None and (longest := job.options["longest"]):
            batch = batch.with_length(min(longest, batch.real.shape[1]))
        model.watch = watcher = Watcher(model.framework, model.module)
        outputs = _outputs(model, batch)
        _require_usable(outputs)
        model.describe(header)
        saved_as = getattr(getattr(model.module, "config", None), "architectures", None) or [None]
        name = type(model.module).__name__
    del model
    _mark_computed_buffers(target, job, slots, writer)
    small = sum(slot.size for slot in slots) <= LARGE_MODEL
    stir = job.options["stir"] and (small or untrained)
    for stirring in (True, False) if stir else (False,):
        with reference_in(target, job, "float32") as again:
            state = ((slot, writer.read(STATE, named(slot.name))) for slot in slots)
            again.load(
                (slot.name, stirred(slot, array, settings) if stirring else array) for slot, array in state
            )
            found = _outputs(again, batch)
        if stirring:
            stir, returned = all(np.isfinite(array).all() for array in found.values()), found
        elif not all(relative_error(found.get(key), array) <= _REPEATABLE for key, array in outputs.items()):
            raise InputError(
                "It differs from run to run. Turn its dropout off, and make any random tensor a buffer."
            )
    for key, array in (returned if stir else outputs).items():
        writer.write(RETURNED, named(key), array)
    shapes = {key: list(array.shape) for key, array in outputs.items()}
    calls = [call.path for call in watcher.calls]
    header.details = write_survey(
        writer, Facts(name, slots, calls, shapes, stir, saved_as[0] not in (None, name)), batch
    )


@contextlib.contextmanager
def reference_in(target: Target, job: Job, dtype: str, converted: bool = True) -> Iterator[ModuleSubject]:
    with built(target, job, dtype, is_reference=True) as model:
        if not isinstance(model, ModuleSubject):
            raise InputError("A shipped file cannot run in float64. Give FILE.py:FUNCTION.")
        if converted:
            model.convert()
        yield model


def _mark_computed_buffers(target: Target, job: Job, slots: list[Slot], writer: TraceWriter) -> None:
    """A table of positions is code, not weights: giving it to the target would hide a fault in its own.

    Such a buffer stays the same under another seed, though the parameters change.
    """
    buffers = [slot for slot in slots if slot.saved and not slot.learned and kind_of(slot.name) == "weight"]
    if not any(slot.size > 1 for slot in buffers):
        return
    reseeded = replace(job, settings=replace(job.settings, seed=job.settings.seed ^ 1))
    with reference_in(target, reseeded, "float32", converted=False) as model:

        def stays(slot: Slot) -> bool:
            array = rounded(model.read(slot.name), job.settings.dtype if slot.learned else "float32")
            return np.array_equal(array, writer.read(STATE, named(slot.name)))

        if not all(stays(slot) for slot in slots if slot.learned):
            for slot in filter(stays, buffers):
                slot.saved = False


def _outputs(model: ModuleSubject, batch: Batch) -> dict[str, np.ndarray]:
    arrays = {name: array for name, array in model.outputs(batch).items() if array.size}
    return {
        key.name: array
        for key, array in shown(arrays, {name: Wanted(name) for name in arrays}, batch).items()
    }


def _require_usable(outputs: Mapping[str, np.ndarray]) -> None:
    if not outputs:
        raise InputError("It returns no tensor. Return one, or a tuple or a dictionary of them.")
    for name, array in outputs.items():
        if array.dtype.kind == "c":
            raise InputError(f"Its {name} is complex. Return the real and the imaginary part.")
        if is_float(array) and not np.isfinite(array).all():
            raise InputError(f"Its {name} is not finite on these inputs. Give others, with --inputs.")


def _from_function(source: Target, seed: int) -> dict[str, Any]:
    function = user_function(source)
    takes_seed = "seed" in Arguments.of(function).names
    return as_inputs(function(seed=seed) if takes_seed else function())  # type: ignore[call-arg]


def as_inputs(given: Any) -> dict[str, Any]:
    """An array or a tensor, a sequence of them or a mapping, as arrays and constants by name."""
    if not isinstance(given, Mapping):
        values = given if isinstance(given, list | tuple) else [given]
        given = {f"arr_{index}": value for index, value in enumerate(values)}
    frameworks = [framework_module(name).Adapter("cpu") for name in imported_frameworks()]
    inputs = {}
    for name, value in given.items():
        value = next((item.array(value) for item in frameworks if item.is_tensor(value)), value)
        if not isinstance(value, str | int | float | None):
            value = np.asarray(value) if hasattr(value, "__array__") else None
            if value is None or not (is_float(value) or value.dtype.kind in "biu"):
                raise InputError(
                    f"--inputs: {name} is no array of numbers. Give arrays, tensors or plain values."
                )
            value = value.astype(np.int64) if value.dtype == np.uint16 else rounded(value, "float32")
        inputs[str(name)] = value
    return inputs
