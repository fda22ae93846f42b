"""What the reference's first run tells the later ones: its state, its batch and what it returns."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np

from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.tensors import FORWARD, NO_LAYER, Key
from bert_parity.parity.core.trace import MODULE, Tensors, TraceWriter
from bert_parity.parity.generic.batch import Batch
from bert_parity.parity.generic.parameters import Slot, stirred
from bert_parity.parity.generic.subject import Wanted
from bert_parity.parity.generic.trials import Trial, trials_for

STATE, GIVEN, RETURNED = (f"{MODULE}{name}" for name in ("state", "given", "returned"))
ROUNDED_STATE = f"{MODULE}rounded state"  # The reference's weights, as a quantised target stores them.
_REAL = "real tokens"


def case_of(trial: str, inner: bool = False) -> str:
    """Where a trace has a trial's results, or the tensors of its modules."""
    return f"{MODULE}{'inner' if inner else 'outer'} {trial}"


def named(name: str) -> Key:
    return Key(NO_LAYER, FORWARD, name)


@dataclass(frozen=True)
class Facts:
    """
    Attributes:
        model: The name of its class.
        calls: The paths of its modules, in the order in which they ran.
        outputs: The shape of each, in the order in which it returns them.
        stirred: Its weights can be stirred. The outputs in the trace are then the stirred model's.
        has_head: Its checkpoint was saved from a model with a task head, which this one has not.
    """

    model: str
    slots: list[Slot]
    calls: list[str]
    outputs: dict[str, list[int]]
    stirred: bool
    has_head: bool


def write_survey(writer: TraceWriter, facts: Facts, batch: Batch) -> dict[str, Any]:
    """The arrays go to the trace, and the rest is returned for its header."""
    for name, array in (batch.arrays | ({} if batch.real is None else {_REAL: batch.real})).items():
        writer.write(GIVEN, named(name), array)
    plain = {item.name: getattr(batch, item.name) for item in fields(batch) if item.name != "real"}
    return {"facts": asdict(facts), "batch": plain | {"arrays": list(batch.arrays)}}


class Survey:
    def __init__(self, trace: Tensors, settings: Settings) -> None:
        self._trace, self._settings = trace, settings
        facts, batch = (trace.header.details[name] for name in ("facts", "batch"))
        self.framework, self.backend = trace.header.framework, trace.header.backend
        self.facts = Facts(**facts | {"slots": [Slot(**slot) for slot in facts["slots"]]})
        self.slots: Mapping[str, Slot] = {slot.name: slot for slot in self.facts.slots}
        self.parameters = sum(slot.size for slot in self.facts.slots if slot.learned)
        arrays = {name: trace.read(GIVEN, named(name)) for name in batch["arrays"]}
        real = trace.read(GIVEN, named(_REAL)) if named(_REAL) in trace.keys(GIVEN) else None
        self.batch = Batch(**batch | {"arrays": arrays, "real": real})

    def weight(self, name: str, stir: bool) -> np.ndarray:
        array = self._trace.read(STATE, named(name))
        return stirred(self.slots[name], array, self._settings) if stir else array

    def weights(self, stir: bool) -> Iterator[tuple[str, np.ndarray]]:
        return ((name, self.weight(name, stir)) for name in self.slots)

    def learned(self) -> dict[str, np.ndarray]:
        return {name: self.weight(name, False) for name, slot in self.slots.items() if slot.learned}

    def returned(self) -> dict[str, np.ndarray]:
        return {name: self._trace.read(RETURNED, named(name)) for name in self.facts.outputs}

    def wanted(self, name: str) -> Wanted:
        return Wanted(name, self.batch.sighting(tuple(self.facts.outputs[name])))

    def trials(self, stir: bool, backward: bool, only: str | None = None) -> list[Trial]:
        trials = trials_for(self.batch, self._settings, self.parameters, stir, backward)
        return [trial for trial in trials if only in (None, trial.name)]
