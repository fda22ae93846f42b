"""A shipped file or a plain callable as a target: it keeps its own weights, and runs forward only."""

from collections.abc import Mapping

import numpy as np

from bert_parity.fixtures.scenarios.plans import OWN
from bert_parity.parity.core.arrays import cast
from bert_parity.parity.core.tensors import Key
from bert_parity.parity.core.trace import Header
from bert_parity.parity.generic.arguments import Arguments
from bert_parity.parity.generic.batch import Batch, is_float
from bert_parity.parity.generic.subject import OUTPUT, Subject, Wanted, shown
from bert_parity.parity.generic.trials import Trial
from bert_parity.parity.runners.shipped.program import Program


class ProgramSubject(Subject):
    def __init__(self, program: Program, dtype: str) -> None:
        super().__init__(dtype, dtype)
        self.program, self._inputs = program, {item.name: item for item in program.inputs}
        self.arguments = Arguments(
            list(self._inputs), [item.name for item in program.inputs if not item.optional]
        )

    def describe(self, header: Header) -> None:
        self.program.describe(header)

    def takes(self, trial: Trial) -> bool:
        call = trial.call
        about_modules = call.training or call.accumulated or call.no_gradients or call.watched
        plain = trial.scenario == OWN or (call.layout == "contiguous" and not about_modules)
        return plain and super().takes(trial)

    def arrays(self, batch: Batch) -> dict[str, np.ndarray]:
        """The batch under the program's own names, and in its own dtypes."""
        values = self.values(batch, lambda _, array: cast(array, self.tested) if is_float(array) else array)
        return {name: np.array(value, self._inputs[name].dtype) for name, value in values.items()}

    def outputs(self, batch: Batch) -> dict[str, np.ndarray]:
        returned = self.program.run(self.arrays(batch))
        return {_as_a_modules(name): np.array(array) for name, array in returned.items()}

    def perform(self, trial: Trial, wanted: Mapping[str, Wanted], seed: int) -> dict[Key, np.ndarray]:
        if trial.other:
            self.outputs(trial.other)
        return shown(self.outputs(trial.batch), wanted, trial.batch)


def _as_a_modules(name: str) -> str:
    """An output's name, as `leaves` would give it."""
    dotted = name.replace(" ", ".").replace("/", "|")
    return dotted if dotted.partition(".")[0] == OUTPUT else f"{OUTPUT}.{dotted}"
