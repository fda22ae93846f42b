"""A runner whose parameters we can reach: they are matched with a fixture's, loaded and recorded."""

import contextlib
import math
import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from bert_parity.fixtures.core.errors import some_of
from bert_parity.fixtures.model.architecture import Architecture
from bert_parity.fixtures.model.families import family_of
from bert_parity.fixtures.model.parameters import is_outer, split_name
from bert_parity.fixtures.naming.loader import ReadBackError, differing_weights, load_weights
from bert_parity.fixtures.naming.matching import match_parameters
from bert_parity.fixtures.naming.recognition import Recogniser
from bert_parity.fixtures.scenarios import draws
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.fixtures.scenarios.scenario import Scenario
from bert_parity.parity.core.arrays import cast
from bert_parity.parity.core.probes import with_embeddings
from bert_parity.parity.core.tensors import BACKWARD, FORWARD, INITIAL, WEIGHTS, Key
from bert_parity.parity.core.trace import FEW_PARAMETERS, Header, TraceWriter
from bert_parity.parity.runners.framework import Framework
from bert_parity.parity.runners.run import Run
from bert_parity.parity.runners.runner import Runner
from bert_parity.parity.runners.spec import Job, Target


class LoadingRunner(Runner):
    """
    Attributes:
        shapes: Of the parameters, under the model's own names.
        identities: Equal for two names of one parameter.
        names: The parameters' roles, once they are loaded.
        extra: For a variant of BERT, the key of each parameter that has no canonical name.
        without_weights: Parameters that the fixture has no values for. They keep those that they have.
    """

    has_gradients = True
    fused: bool
    shapes: Mapping[str, tuple[int, ...]]
    identities: Mapping[str, object]

    def __init__(
        self, target: Target, fixture: Fixture, job: Job, framework: Framework, backend: str
    ) -> None:
        self.framework, self.backend = framework, backend
        self._built_in, self._fixture, self._job = target.built_in, fixture, job
        self._depth = fixture.config.num_hidden_layers
        self._initial: dict[str, np.ndarray] = {}
        self._reached: set[str] = set()  # Extra parameters that have had a gradient.

    @abstractmethod
    def set_parameter(self, name: str, array: np.ndarray) -> None: ...

    @abstractmethod
    def get_parameter(self, name: str) -> np.ndarray: ...

    @abstractmethod
    def gradient(self, name: str) -> np.ndarray | None:
        """From the last call; None if no gradient reached the parameter."""

    @abstractmethod
    def call(self, run: Run) -> np.ndarray:
        """`run`, without loading weights or recording their gradients."""

    def starts_at_hidden_states(self) -> bool:
        return True

    def is_frozen(self, name: str) -> bool:
        return False

    def is_stored_in_out(self, name: str) -> bool:
        return False

    def stray_arrays(self, path: str) -> list[np.ndarray]:
        """What the module at `path` holds besides its parameters."""
        return []

    def differentiate_outer(self, run: Run) -> None:
        """Send a gradient through the embeddings and one through the pooler, if the model has them."""

    def takes(self, scenario: Scenario) -> bool:
        return True

    def load(self, remember_initial: bool = False) -> None:
        self._match()
        if self._built_in or not self._job.settings.keep_weights:
            if remember_initial and not self._built_in:
                self._initial = {name: self.get_parameter(name) for name in self._encoder_names()}
            self._load(self._fixture)

    def run(self, run: Run) -> np.ndarray:
        with self._holding(run.fixture) if run.scenario.other_weights else contextlib.nullcontext():
            output = self.call(run)
        if run.backward:
            self._record_gradients(run)
        return output

    def record_weights(self, chain: Run) -> None:
        self._record_differing(chain.writer)
        if chain.backward:
            self._record_initial(chain.writer)
            self.differentiate_outer(outer := replace(chain, differentiated=set()))
            self._record_gradients(outer)

    def describe(self, header: Header) -> None:
        self.framework.fill_in(header, self.backend)
        header.fused = self.fused
        header.modules = {str(layer): self.names.layer_path(layer) for layer in range(self._depth)}
        for binding in self.names.bindings:
            for layer, name in map(split_name, binding.canonical):
                role = name.rpartition(".")[0]
                header.modules[role if layer is None else f"{layer}.{role}"] = binding.name.rpartition(".")[0]
        header.extra_parameters = sorted(f"layer.{key.layer}.{key.name}" for key in self.extra.values())
        bound = {name for binding in self.names.bindings for name in binding.canonical}
        header.missing_weights = sorted((self._outer.keys() & self._fixture.outer_weights.keys()) - bound)
        unloaded = self.extra if self._job.settings.keep_weights else {}
        header.own_weights = bool(self.without_weights or self.names.ignored or unloaded)
        frozen = [item.name for item in self.names.bindings if self.is_frozen(item.name)]
        for names, note in (
            ([] if header.forward_only else frozen, "the gradients of frozen parameters: {}"),
            (self.without_weights, "parameters that the fixture has no values for: {}"),
            ([] if self._built_in else self.names.ignored, "parameters that were left out: {}"),
        ):
            if names:
                header.not_checked.append(note.format(some_of(names, 2)))

    def _match(self) -> None:
        fixture, job = self._fixture, self._job
        recogniser = Recogniser(job.settings.mapping, family_of(fixture.config))
        roles = dict(_distinct(self, recogniser, fixture.architecture))
        whole = "embeddings.word.weight" in roles.values() and not self.starts_at_hidden_states()
        self._outer = with_embeddings(fixture).outer_weights if whole else {}
        self.without_weights = [
            name
            for name, role in roles.items()
            if whole and role and is_outer(role) and role not in self._outer
        ]
        unknown = [name for name, role in roles.items() if role is None and not recogniser.ignores(name)]
        extra = unknown if job.variant else []
        left_out = {*extra, *self.without_weights}
        shapes = {name: self.shapes[name] for name in roles if name not in left_out}
        self.names = match_parameters(
            shapes, fixture.config, self.framework.name, job.settings.mapping, whole, lenient=True
        )
        if job.variant:
            extra += self.names.surplus
        else:
            self.without_weights += self.names.surplus
        self.extra = _extra_keys(extra, [self.names.layer_path(layer) for layer in range(self._depth)])

    @contextlib.contextmanager
    def _holding(self, fixture: Fixture) -> Iterator[None]:
        """Other weights for a while. The present ones are put back: the caller may go on using the model."""
        # A built-in target has the fixture's, which need no copy.
        names = [] if self._built_in else [item.name for item in self.names.bindings]
        held = {name: self.get_parameter(name) for name in names}
        try:
            self._load(fixture)
            yield
        finally:
            for name, array in held.items():
                self.set_parameter(name, array)
            if self._built_in:
                self._load(self._fixture)

    def _load(self, fixture: Fixture) -> None:
        # What did not stay loaded is found by `_record_differing`, and judged like any other tensor.
        with contextlib.suppress(ReadBackError):
            load_weights(self._values(fixture), self.names, self._set, self.get_parameter)
        for name, key in self.extra.items():
            self._set(name, self._extra_value(name, key))

    def _record_differing(self, writer: TraceWriter) -> None:
        wrong = set(differing_weights(self._values(self._fixture), self.names, self.get_parameter))
        for binding in self.names.bindings:
            if wrong.intersection(binding.canonical):
                for name, array in binding.split(self.get_parameter(binding.name)).items():
                    writer.write(WEIGHTS, Key.of_parameter(name, FORWARD, self._depth), array)

    def _record_gradients(self, run: Run) -> None:
        """A trainable parameter that no gradient reached has a gradient of zero."""
        for binding in self.names.bindings:
            keys = {name: Key.of_parameter(name, BACKWARD, self._depth) for name in binding.canonical}
            first = next(iter(keys.values()))
            if first.layer not in run.differentiated or self.is_frozen(binding.name):
                continue
            gradient = self.gradient(binding.name)
            for name, array in binding.split(self._or_zeros(run, binding.name, gradient)).items():
                # A model may hold a parameter under two names, and train only one of them.
                if gradient is not None or not run.has(keys[name]):
                    run.put(keys[name], array)
        for name, key in self.extra.items():
            if run.feeds is None and not self.is_frozen(name) and name not in self._reached:
                if (gradient := self.gradient(name)) is not None:
                    self._reached.add(name)
                array = np.atleast_1d(self._or_zeros(run, name, gradient))
                run.put(key, array.T if self.is_stored_in_out(name) else array)

    def _record_initial(self, writer: TraceWriter) -> None:
        """After a backward run: what the model may be computing with in place of the loaded weights."""
        small = sum(array.size for array in self._initial.values()) <= FEW_PARAMETERS
        for layer in range(self._depth if self._initial else 0):
            bindings = [item for item in self.names.bindings if split_name(item.canonical[0])[0] == layer]
            unused = [item.name for item in bindings if self.gradient(item.name) is None]
            values = self._initial | self._stand_ins(layer, unused)
            for binding in (item for item in bindings if small or item.name in unused):
                for name, array in binding.split(values[binding.name]).items():
                    writer.write(INITIAL, Key.of_parameter(name, FORWARD, self._depth), array)
        self._initial = {}

    def _stand_ins(self, layer: int, unused: list[str]) -> dict[str, np.ndarray]:
        """A layer's other tensors, where they pair off by shape with its unused parameters."""
        strays = self.stray_arrays(self.names.layer_path(layer)) if unused else []
        paired: dict[str, np.ndarray] = {}
        for shape in {self.shapes[name] for name in unused}:
            names = [name for name in unused if self.shapes[name] == shape]
            arrays = [array for array in strays if array.shape == shape and array.dtype.kind in "fV"]
            if len(names) == len(arrays):
                paired.update(zip(names, arrays, strict=True))
        return paired

    def _or_zeros(self, run: Run, name: str, gradient: np.ndarray | None) -> np.ndarray:
        return run.given(np.zeros(self.shapes[name], np.float32)) if gradient is None else gradient

    def _encoder_names(self) -> list[str]:
        return [item.name for item in self.names.bindings if not is_outer(item.canonical[0])]

    def _values(self, fixture: Fixture) -> dict[str, np.ndarray]:
        values = {**fixture.weights, **self._outer}
        if not self._job.float64:
            return values
        return {name: cast(array, self._job.settings.stored_dtype) for name, array in values.items()}

    def _set(self, name: str, array: np.ndarray) -> None:
        self.set_parameter(name, cast(cast(array, self._job.settings.stored_dtype), self._job.compute_dtype))

    def _extra_value(self, name: str, key: Key) -> np.ndarray:
        """Drawn from the name, so that two models agree on it, in either framework."""
        transposed = self.is_stored_in_out(name)
        shape = self.shapes[name][:: -1 if transposed else 1]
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


def _distinct(
    model: LoadingRunner, recogniser: Recogniser, architecture: Architecture
) -> Iterator[tuple[str, str | None]]:
    """Each parameter's name and role. A second name for one is kept only if it claims another role."""
    known = {name: recogniser.recognise(name) for name in model.shapes}
    named = {model.identities[name] for name in known if known[name]}
    seen = set()
    for name, found in known.items():
        is_shared = found and (architecture.owners or architecture.is_shared(found.role))
        meaning = model.identities[name], found and (found.role, () if is_shared else found.numbers)
        if meaning not in seen and (found or model.identities[name] not in named):
            seen.add(meaning)
            yield name, found.role if found else None
