"""A shipped file or a plain callable as a target: it keeps its own weights, and runs forward only."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np

from bert_parity.fixtures.scenarios.plans import OWN
from bert_parity.parity.core.arrays import cast
from bert_parity.parity.core.tensors import Key
from bert_parity.parity.core.trace import Header, TraceWriter
from bert_parity.parity.generic.arguments import Arguments, role_of
from bert_parity.parity.generic.batch import Batch, is_float
from bert_parity.parity.generic.subject import OUTPUT, Subject, Wanted, shown
from bert_parity.parity.generic.trials import Trial
from bert_parity.parity.runners.shipped import files, stored
from bert_parity.parity.runners.shipped.program import Arrays, Graph, Program
from bert_parity.parity.runners.shipped.survey import weights_dtype
from bert_parity.parity.runners.spec import Job, Target


def record(target: Target, _: object, job: Job, writer: TraceWriter, header: Header) -> None:
    """A file's first job: the dtype of its weights, and the sizes of input that it fixes or limits."""
    graph = files.load(target.name)
    graph.describe(header)
    sequences = [item for item in graph.inputs if role_of(item.name) and len(item.shape or ()) == 2]
    images = [item.shape[2:] for item in graph.inputs if item.shape and len(item.shape) == 4]
    header.dtype = weights_dtype(graph) or header.dtype
    header.details = {
        "length": next((item.shape[1] for item in sequences if item.shape), None),
        "image": next((sides for sides in images if all(sides)), None),
        "longest": next((item.limits.get(1) for item in sequences), None),
    }


class ProgramSubject(Subject):
    """
    Attributes:
        fixed_batch: The only number of samples that it takes, if its export fixed one.
    """

    def __init__(self, program: Program, dtype: str) -> None:
        super().__init__(dtype, dtype)
        self.program = self._shipped = program
        self._inputs = {item.name: item for item in program.inputs}
        required = [item.name for item in program.inputs if not item.optional]
        self.arguments = Arguments(list(self._inputs), required)
        self.fixed_batch = next((item.shape[0] for item in program.inputs if item.shape), None)
        self.quantisation = program.quantisation if isinstance(program, Graph) else None

    def describe(self, header: Header) -> None:
        self._shipped.describe(header)

    def unround(self, parameters: Arrays) -> dict[str, np.ndarray]:
        graph = self._shipped
        assert isinstance(graph, Graph)
        constants, rounded = stored.before_rounding(graph.constants, graph.steps, parameters)
        self.program = graph.without_rounding(constants)
        return rounded

    @contextlib.contextmanager
    def rounding(self) -> Iterator[None]:
        unrounded, self.program = self.program, self._shipped
        try:
            yield
        finally:
            self.program = unrounded

    def takes(self, trial: Trial) -> bool:
        call = trial.call
        about_modules = call.training or call.accumulated or call.no_gradients or call.watched
        plain = trial.scenario == OWN or (call.layout == "contiguous" and not about_modules)
        return plain and super().takes(trial)

    def outputs(self, batch: Batch) -> dict[str, np.ndarray]:
        returned = self._in_pieces(batch, self.program.run)
        return {_as_a_modules(name): array for name, array in returned.items()}

    def tensors(self, batch: Batch, names: Collection[str]) -> dict[str, np.ndarray]:
        """From inside a graph."""
        graph = self.program
        assert isinstance(graph, Graph)
        return self._in_pieces(batch, lambda arrays: graph.tensors(arrays, names, {}))

    def perform(self, trial: Trial, wanted: Mapping[str, Wanted], seed: int) -> dict[Key, np.ndarray]:
        if trial.other:
            self.outputs(trial.other)
        return shown(self.outputs(trial.batch), wanted, trial.batch)

    def _in_pieces(self, batch: Batch, run: Callable[[Arrays], Arrays]) -> dict[str, np.ndarray]:
        """With as many samples at a time as it takes."""
        size = self.fixed_batch
        if size is None or size == batch.size:
            return {name: np.array(array) for name, array in run(self._arrays(batch)).items()}
        rows = np.resize(np.arange(batch.size), (math.ceil(batch.size / size), size))
        pieces = [run(self._arrays(batch.with_rows(piece))) for piece in rows]
        return {
            name: np.concatenate([piece[name] for piece in pieces])[: batch.size]
            if first.shape[:1] == (size,)
            else first
            for name, first in pieces[0].items()
        }

    def _arrays(self, batch: Batch) -> dict[str, np.ndarray]:
        """Under the program's own names, and in its own dtypes."""
        values = self.values(batch, lambda _, array: cast(array, self.tested) if is_float(array) else array)
        return {name: np.array(value, self._inputs[name].dtype) for name, value in values.items()}


def _as_a_modules(name: str) -> str:
    """An output's name, as `leaves` would give it."""
    dotted = name.replace(" ", ".").replace("/", "|")
    return dotted if dotted.partition(".")[0] == OUTPUT else f"{OUTPUT}.{dotted}"
