"""Recording what a model returns besides its hidden states, and the two calls that show what that is."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from bert_parity.fixtures.scenarios import draws
from bert_parity.fixtures.scenarios.batches import drawn_batch, embedded, rearranged, with_hidden_states
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.fixtures.scenarios.lengths import mask_of
from bert_parity.fixtures.scenarios.scenario import Scenario
from bert_parity.parity.core.probes import with_embeddings
from bert_parity.parity.core.tensors import AGAIN, CHAIN, FORWARD, OTHER_OUTPUT, PADDED, POOLED, SURVEY, Key
from bert_parity.parity.core.trace import HIDDEN, MASK, RETURNED, SCENARIO, Header, TraceWriter
from bert_parity.parity.runners import calling
from bert_parity.parity.runners.framework import Framework, Tensor
from bert_parity.parity.runners.run import Run
from bert_parity.parity.runners.runner import Runner
from bert_parity.parity.runners.scenarios import is_device_fault
from bert_parity.parity.runners.spec import Job

# An output's axes are known by their sizes, and few models have 7 or 11 of anything.
_LENGTHS, _MORE_PADDING = (11, 2, 5, 8, 3, 10, 6), 6
_DEEPEST = 3  # Containers inside each other.
_LARGEST_IN_A_SCENARIO = 2**20  # Elements. Attention maps grow with the square of the length.


def record_result(framework: Framework, run: Run, result: Any, hidden: Tensor, has_pooler: bool) -> None:
    """`result` is what a module returned, and `hidden` the hidden states in it."""
    others = {name: item for name, item in _tensors_in(framework, result).items() if item is not hidden}
    if others and _is_judged(run):
        pooled = calling.pooled_output(framework, result, run.fixture.hidden_states.shape)
        arrays = {
            POOLED if item is pooled else OTHER_OUTPUT + name: framework.array(item)
            for name, item in others.items()
        }
        record_outputs(run, arrays, framework.array(hidden), has_pooler)


def record_outputs(run: Run, others: Mapping[str, np.ndarray], hidden: np.ndarray, has_pooler: bool) -> None:
    """Whole, with their padded rows, since what they mean is settled by the verdict."""
    most = np.inf if run.scenario.observed else _LARGEST_IN_A_SCENARIO
    arrays = {name: array for name, array in others.items() if 0 < array.size <= most}
    if arrays.keys() - ({POOLED} if has_pooler else set()):
        arrays |= {HIDDEN: hidden, MASK: run.fixture.mask}
    for name, array in arrays.items() if _is_judged(run) else ():
        stored = array.real.astype(np.float64) if array.dtype.kind in "biuc" else array
        run.writer.write(f"{RETURNED}{run.case}", Key(0, FORWARD, name), np.atleast_1d(stored))


def record_survey(runner: Runner, fixture: Fixture, job: Job, writer: TraceWriter, header: Header) -> None:
    """If the runs so far left an output to identify: two batches that differ only in their padding."""
    if not any(key.name == HIDDEN for _, key in writer.written):
        return
    whole = with_embeddings(fixture) if header.embedded else fixture.without_embeddings()
    generated = bool(header.embedded) and whole is not fixture
    for pair in (_lengthened, _refilled):
        try:
            first, second = pair(whole, bool(header.embedded) and not generated)
            own_states = pair is _refilled or whole is not fixture
            # In training mode a head may have a dropout of its own, which a second call shows.
            again = [(AGAIN, first)] if job.settings.dropout is not None else []
            for case, batch in [(SURVEY, first), (PADDED, second), *again]:
                scenario = Scenario(
                    case, batch, other_hidden_states=own_states, generated=generated, observed=False
                )
                if runner.takes(scenario):
                    runner.run(Run(job, scenario, writer, case))
            return
        except Exception as error:  # A model may refuse any shape but the fixture's.
            if is_device_fault(error):
                raise
            for case, key in [item for item in writer.written if item[0].endswith((SURVEY, PADDED))]:
                writer.discard(case, key)


def _is_judged(run: Run) -> bool:
    return run.case in (CHAIN, SURVEY, PADDED, AGAIN) or (run.case or "").startswith(SCENARIO)


def _tensors_in(framework: Framework, result: Any, path: tuple[str, ...] = ()) -> dict[str, Tensor]:
    """Each under its place in the result, such as "1" or "attentions.0"."""
    if framework.is_tensor(result):
        return {re.sub(r"[^\w.]", "_", ".".join(path)): result}
    if len(path) == _DEEPEST or isinstance(result, framework.module_type):
        return {}
    if isinstance(result, list | tuple):
        result = result._asdict() if hasattr(result, "_asdict") else dict(enumerate(result))
    items = result if isinstance(result, Mapping) else getattr(result, "__dict__", {})
    return {
        name: tensor
        for step, item in items.items()
        for name, tensor in _tensors_in(framework, item, (*path, str(step))).items()
    }


def _lengthened(fixture: Fixture, from_ids: bool) -> tuple[Fixture, Fixture]:
    """The second has more columns of padding."""
    mask = mask_of(np.array(_LENGTHS), max(_LENGTHS) + _MORE_PADDING)
    padded = drawn_batch(fixture, mask, 0, fixture.tokens is not None)
    padded = embedded(padded) if from_ids else padded
    return rearranged(padded, np.arange(len(mask)), np.arange(max(_LENGTHS)), None), padded


def _refilled(fixture: Fixture, from_ids: bool) -> tuple[Fixture, Fixture]:
    """Both have the fixture's shape, and the second has other values in its padding."""
    batch, length = fixture.mask.shape
    mask = mask_of(np.resize([max(1, length - 1), 2, length // 2 + 1], batch).clip(max=length), length)
    first = drawn_batch(fixture, mask, 0, fixture.tokens is not None)
    noise = draws.normal(0, "padding", first.hidden_states.shape)
    return first, with_hidden_states(first, np.where(mask[:, :, None], first.hidden_states, noise))
