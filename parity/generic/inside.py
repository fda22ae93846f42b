"""Finding the tensors of the reference's modules in a shipped graph, by their values.

The trace then reads as if the graph had the reference's modules, so a fault is placed as in any model.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from bert_parity.parity.core.comparison import relative_error
from bert_parity.parity.core.tensors import FORWARD, Key
from bert_parity.parity.core.trace import Header, Trace, TraceWriter
from bert_parity.parity.generic.batch import Batch
from bert_parity.parity.generic.building import built
from bert_parity.parity.generic.expectations import Expectations
from bert_parity.parity.generic.programs import ProgramSubject
from bert_parity.parity.generic.subject import INPUT, OUTPUT
from bert_parity.parity.generic.survey import Survey, case_of
from bert_parity.parity.generic.watching import ModuleCall
from bert_parity.parity.runners.shipped.program import Graph
from bert_parity.parity.runners.spec import Job, Target

_AT_ONCE = 400  # Tensors of the graph that are in memory together.
_SAMPLE = 512  # Elements.
_RELATED = 0.7  # A tensor further than this from the reference's, relative to its size, is another one.


@dataclass
class _Sought:
    """A sample of one of the reference's tensors, and the nearest that the graph has shown so far."""

    key: Key
    places: np.ndarray
    values: np.ndarray
    gap: float = math.inf
    nearest: np.ndarray | None = None


def record(target: Target, _: object, job: Job, writer: TraceWriter, header: Header) -> None:
    """`measured` is the reference's trace of the `trial`, with its modules' tensors."""
    assert job.feeds is not None
    name, case = job.options["trial"], case_of(job.options["trial"], inner=True)
    with (
        closing(Trace(job.feeds)) as surveyed,
        closing(Trace(job.options["measured"])) as measured,
        built(target, job, job.settings.dtype) as model,
    ):
        assert isinstance(model, ProgramSubject)
        survey, expected = (
            Survey(surveyed, job.settings),
            Expectations(measured, case, job.settings.precision),
        )
        if model.quantisation:
            model.unround(survey.learned())
        (trial,) = survey.trials(False, False, name)
        found = {item.key: item for item in _search(model, trial.batch, expected)}
        header.details["calls"] = {name: measured.header.details["calls"][name]}
        calls = [ModuleCall(**call) for call in header.details["calls"][name]]
        owners = {own.rpartition(".")[0] for slot in survey.facts.slots if slot.learned for own in slot.names}
        for key in _shown(calls, owners, found, expected):
            writer.write(case, key, np.asarray(found[key].nearest))


def _search(model: ProgramSubject, batch: Batch, expected: Expectations) -> list[_Sought]:
    by_size: dict[int, list[_Sought]] = defaultdict(list)
    for key in expected.keys:
        value = expected.value(key).ravel()
        meant = np.flatnonzero(~np.isnan(value))
        places = meant[:: meant.size // _SAMPLE | 1]
        by_size[value.size].append(_Sought(key, places.copy(), value[places]))
    graph = model.program
    assert isinstance(graph, Graph)
    names = [name for name in graph.reads if name not in graph.private]
    for start in range(0, len(names), _AT_ONCE):
        for array in model.tensors(batch, names[start : start + _AT_ONCE]).values():
            flat = array.ravel()
            for sought in by_size.get(array.size, ()):
                if (gap := relative_error(flat[sought.places], sought.values)) < sought.gap:
                    sought.gap, sought.nearest = gap, flat
    return [sought for group in by_size.values() for sought in group if sought.nearest is not None]


def _shown(
    calls: list[ModuleCall], owners: set[str], found: dict[Key, _Sought], expected: Expectations
) -> Iterator[Key]:
    """A tensor that the graph lacks may be wrong, or may have been fused away.

    It was fused away if a module that reads it is right, as a batch norm is after its convolution.
    Else it counts as wrong if something like it is there, or if its module has parameters.
    """

    def is_right(key: Key) -> bool:
        if key not in found:
            return False
        meant = ~np.isnan(value := expected.value(key).ravel())
        return expected.of(key, value[meant]).compare("", key, np.asarray(found[key].nearest)[meant]).passed

    right = [call for call in calls if call.outputs and all(map(is_right, call.keys(FORWARD, OUTPUT)))]
    read = {
        found[key].values.tobytes() for call in right for key in call.keys(FORWARD, INPUT) if key in found
    }
    for call in calls:
        for side in (INPUT, OUTPUT):
            for key in (key for key in call.keys(FORWARD, side) if key in found):
                counts = found[key].gap < _RELATED or (side == OUTPUT and call.path in owners)
                if (counts and found[key].values.tobytes() not in read) or is_right(key):
                    yield key
