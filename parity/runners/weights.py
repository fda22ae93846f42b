"""Matching a model's parameters with a fixture's, loading them, and recording them and their gradients."""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from bert_parity.fixtures.model.parameters import is_outer, split_name
from bert_parity.fixtures.naming.loader import ReadBackError, differing_weights, load_weights
from bert_parity.fixtures.naming.matching import match_parameters
from bert_parity.fixtures.naming.recognition import Recogniser
from bert_parity.fixtures.scenarios import draws
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.parity.core.arrays import cast
from bert_parity.parity.core.probes import with_embeddings
from bert_parity.parity.core.tensors import BACKWARD, FORWARD, INITIAL, WEIGHTS, Key
from bert_parity.parity.core.trace import TraceWriter
from bert_parity.parity.runners.models import Model
from bert_parity.parity.runners.run import Run
from bert_parity.parity.runners.spec import Job

# Up to this many, all initial values go into the trace; beyond it, only those that look unused.
_FEW_PARAMETERS = 2**21


class Parameters:
    """
    Attributes:
        extra: For a variant of BERT, the key of each parameter that has no canonical name.
        without_weights: Parameters outside the encoder that the fixture has no values for.
    """

    def __init__(self, model: Model, fixture: Fixture, job: Job) -> None:
        self._model, self._job, self._depth = model, job, fixture.config.num_hidden_layers
        recogniser = Recogniser(job.settings.mapping)
        roles = dict(_distinct(model, recogniser))
        whole = "embeddings.word.weight" in roles.values() and not model.starts_at_hidden_states()
        self._outer = with_embeddings(fixture).outer_weights if whole else {}
        self.without_weights = [
            name
            for name, role in roles.items()
            if whole and role and is_outer(role) and role not in self._outer
        ]
        unknown = [name for name, role in roles.items() if role is None and not recogniser.ignores(name)]
        extra = unknown if job.variant else []
        left_out = {*extra, *self.without_weights}
        shapes = {name: model.shapes[name] for name in roles if name not in left_out}
        self.names = match_parameters(
            shapes, fixture.config, model.framework.name, job.settings.mapping, whole
        )
        self.extra = _extra_keys(extra, [self.names.layer_path(layer) for layer in range(self._depth)])
        self._initial: dict[str, np.ndarray] = {}
        self._reached: set[str] = set()  # Extra parameters that have had a gradient.

    @property
    def frozen(self) -> list[str]:
        return [item.name for item in self.names.bindings if self._model.is_frozen(item.name)]

    def remember_initial(self) -> None:
        self._initial = {name: self._model.get_parameter(name) for name in self._encoder_names()}

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Put the present values back afterwards: the caller may go on using the model."""
        held = {item.name: self._model.get_parameter(item.name) for item in self.names.bindings}
        try:
            yield
        finally:
            for name, array in held.items():
                self._model.set_parameter(name, array)

    def load(self, fixture: Fixture) -> None:
        # What did not stay loaded is found by `record_differing`, and judged like any other tensor.
        with contextlib.suppress(ReadBackError):
            load_weights(self._values(fixture), self.names, self._set, self._model.get_parameter)
        for name, key in self.extra.items():
            self._set(name, self._extra_value(name, key))

    def record_differing(self, fixture: Fixture, writer: TraceWriter) -> None:
        wrong = set(differing_weights(self._values(fixture), self.names, self._model.get_parameter))
        for binding in self.names.bindings:
            if wrong.intersection(binding.canonical):
                for name, array in binding.split(self._model.get_parameter(binding.name)).items():
                    writer.write(WEIGHTS, Key.of_parameter(name, FORWARD, self._depth), array)

    def record_gradients(self, run: Run) -> None:
        """A trainable parameter that no gradient reached has a gradient of zero."""
        for binding in self.names.bindings:
            keys = {name: Key.of_parameter(name, BACKWARD, self._depth) for name in binding.canonical}
            first = next(iter(keys.values()))
            if first.layer not in run.differentiated or self._model.is_frozen(binding.name):
                continue
            gradient = self._model.gradient(binding.name)
            for name, array in binding.split(self._or_zeros(run, binding.name, gradient)).items():
                # A model may hold a parameter under two names, and train only one of them.
                if gradient is not None or not run.has(keys[name]):
                    run.put(keys[name], array)
        for name, key in self.extra.items():
            if run.feeds is None and not self._model.is_frozen(name) and name not in self._reached:
                if (gradient := self._model.gradient(name)) is not None:
                    self._reached.add(name)
                array = np.atleast_1d(self._or_zeros(run, name, gradient))
                run.put(key, array.T if self._model.is_stored_in_out(name) else array)

    def record_initial(self, writer: TraceWriter) -> None:
        """After a backward run: what the model may be computing with in place of the loaded weights."""
        small = sum(array.size for array in self._initial.values()) <= _FEW_PARAMETERS
        for layer in range(self._depth if self._initial else 0):
            bindings = [item for item in self.names.bindings if split_name(item.canonical[0])[0] == layer]
            unused = [item.name for item in bindings if self._model.gradient(item.name) is None]
            values = self._initial | self._stand_ins(layer, unused)
            for binding in (item for item in bindings if small or item.name in unused):
                for name, array in binding.split(values[binding.name]).items():
                    writer.write(INITIAL, Key.of_parameter(name, FORWARD, self._depth), array)
        self._initial = {}

    def _stand_ins(self, layer: int, unused: list[str]) -> dict[str, np.ndarray]:
        """A layer's other tensors, where they pair off by shape with its unused parameters."""
        strays = self._model.stray_arrays(self.names.layer_path(layer)) if unused else []
        paired: dict[str, np.ndarray] = {}
        for shape in {self._model.shapes[name] for name in unused}:
            names = [name for name in unused if self._model.shapes[name] == shape]
            arrays = [array for array in strays if array.shape == shape and array.dtype.kind in "fV"]
            if len(names) == len(arrays):
                paired.update(zip(names, arrays, strict=True))
        return paired

    def _or_zeros(self, run: Run, name: str, gradient: np.ndarray | None) -> np.ndarray:
        return run.given(np.zeros(self._model.shapes[name], np.float32)) if gradient is None else gradient

    def _encoder_names(self) -> list[str]:
        return [item.name for item in self.names.bindings if not is_outer(item.canonical[0])]

    def _values(self, fixture: Fixture) -> dict[str, np.ndarray]:
        values = {**fixture.weights, **self._outer}
        if not self._job.float64:
            return values
        return {name: cast(array, self._job.settings.dtype) for name, array in values.items()}

    def _set(self, name: str, array: np.ndarray) -> None:
        self._model.set_parameter(name, cast(cast(array, self._job.settings.dtype), self._job.compute_dtype))

    def _extra_value(self, name: str, key: Key) -> np.ndarray:
        """Drawn from the name, so that two models agree on it, in either framework."""
        transposed = self._model.is_stored_in_out(name)
        shape = self._model.shapes[name][:: -1 if transposed else 1]
        deviation = 1 / math.sqrt(shape[-1]) if len(shape) > 1 else 0.1
        value = draws.normal(self._job.settings.seed, f"{key.layer}.{key.name}", shape, deviation)
        if len(shape) <= 1 and not name.endswith(("bias", "beta")):
            value += 1  # A gain.
        return value.T if transposed else value


def _extra_keys(names: Sequence[str], layer_paths: Sequence[str]) -> dict[str, Key]:
    """Keys that differ from each other, but not with what a model calls its stack or its wrappers.

    A parameter outside the layers counts with the last, under the shortest ending that is its alone.
    """
    keys: dict[str, Key] = {}
    paths = [re.sub(r"(?<=\d)\.\D*$", "", path) for path in layer_paths]  # All that is under its number.
    for layer, path in enumerate(paths):
        for name in names if path and paths.count(path) == 1 else ():
            if name.startswith(f"{path}."):
                keys[name] = Key(layer, BACKWARD, f"extra{name.removeprefix(path)}")
    last = len(layer_paths) - 1
    rivals = [f".{name}" for name in names if name not in keys or keys[name].layer == last]
    for name in (name for name in names if name not in keys):
        parts = name.split(".")
        endings = [".".join(parts[start:]) for start in reversed(range(len(parts) - 1))]
        own = (
            ending
            for ending in endings
            if not ending[0].isdecimal() and sum(rival.endswith(f".{ending}") for rival in rivals) == 1
        )
        key = Key(last, BACKWARD, f"extra.{next(own, name)}")
        keys[name] = key._replace(name=f"extra.outer.{name}") if key in keys.values() else key
    return keys


def _distinct(model: Model, recogniser: Recogniser) -> Iterator[tuple[str, str | None]]:
    """Each parameter's name and role. A second name for one is kept only if it claims another role."""
    known = {name: recogniser.recognise(name) for name in model.shapes}
    named = {model.identities[name] for name in known if known[name]}
    seen = set()
    for name, found in known.items():
        meaning = model.identities[name], found and (found.role, found.numbers)
        if meaning not in seen and (found or model.identities[name] not in named):
            seen.add(meaning)
            yield name, found.role if found else None
