"""A model under test or a reference, built and ready to run trials."""

import contextlib
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np

from bert_parity.fixtures.core.errors import InputError
from bert_parity.fixtures.model.precision import Quantisation
from bert_parity.fixtures.scenarios import draws
from bert_parity.parity.core.arrays import cast
from bert_parity.parity.core.tensors import BACKWARD, FORWARD, NO_LAYER, Key
from bert_parity.parity.core.trace import Header
from bert_parity.parity.generic.arguments import POSITIONS, TYPES, Arguments, role_of
from bert_parity.parity.generic.batch import Batch, is_float
from bert_parity.parity.generic.padding import Sighting, real_elements
from bert_parity.parity.generic.parameters import state_of
from bert_parity.parity.generic.trials import Trial
from bert_parity.parity.runners.caller import stored, viewed
from bert_parity.parity.runners.framework import Framework, Module, Tensor

OUTPUT, INPUT = "output", "input"

Watch = Callable[[], contextlib.AbstractContextManager[Any]]


@dataclass(frozen=True)
class Wanted:
    """An output to record: its name in the trace, and its shape on the check's own batch."""

    name: str
    seen: Sequence[Sighting] = ()

    def real(self, shape: Sequence[int], batch: Batch) -> np.ndarray:
        return real_elements(shape, batch.compared, *self.seen)


def leaves(value: Any, is_tensor: Callable[[Any], bool], name: str = OUTPUT) -> Iterator[tuple[str, Any]]:
    """The tensors in whatever a model returns, under names such as output.hidden_states.2."""
    items: Iterable[tuple[Any, Any]] = ()
    if is_tensor(value):
        yield name, value
    elif isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, list | tuple):
        items = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = ((item.name, getattr(value, item.name)) for item in dataclasses.fields(value))
    elif hasattr(value, "__dict__") and name == OUTPUT:
        items = vars(value).items()
    for key, item in items:
        yield from leaves(item, is_tensor, f"{name}.{key}".replace("/", "|"))


class Subject(ABC):
    """
    Attributes:
        tested: The dtype to which inputs are rounded, and `dtype`, the one in which the model computes.
        convention: Of its mask, if that is not the batch's.
        quantisation: How it rounds. It does so only under `rounding`.
    """

    arguments: Arguments
    convention: str | None = None
    quantisation: Quantisation | None = None

    def __init__(self, tested: str, dtype: str) -> None:
        self.tested, self.dtype = tested, dtype

    @abstractmethod
    def outputs(self, batch: Batch) -> dict[str, np.ndarray]:
        """One plain call."""

    @abstractmethod
    def perform(self, trial: Trial, wanted: Mapping[str, Wanted], seed: int) -> dict[Key, np.ndarray]:
        """The outputs that are `wanted` and the inputs' gradients, with zeros in the padded rows."""

    @abstractmethod
    def describe(self, header: Header) -> None:
        """Fill in the back end and its version."""

    def unround(self, parameters: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Put these in place of the quantised weights that are their roundings, and return the roundings."""
        raise NotImplementedError

    def rounding(self) -> contextlib.AbstractContextManager[None]:
        raise NotImplementedError

    def takes(self, trial: Trial) -> bool:
        if trial.call.no_mask and self.arguments.named("attention_mask") in self.arguments.required:
            return False
        return trial.needs is None or self.arguments.named(trial.needs) is not None

    def values(self, batch: Batch, convert: Callable[[str, np.ndarray], Any]) -> dict[str, Any]:
        """By the model's own argument names. `convert` gets each array with the reference's name for it."""
        if self.convention not in (None, batch.convention):
            batch = batch.in_convention(str(self.convention), self.tested)
        given = batch.arrays | self._fillers(batch)
        places = self.arguments.places([*given, *batch.constants], in_order=True)
        if lacking := [name for name in self.arguments.required if name not in places.values()]:
            raise InputError(f"It needs the input {lacking[0]}, which we cannot fill. Give it with --inputs.")
        values = {places[name]: convert(name, array) for name, array in given.items()}
        return values | {places[name]: value for name, value in batch.constants.items()}

    def _fillers(self, batch: Batch) -> dict[str, np.ndarray]:
        """What Hugging Face's models assume for the inputs that an export of one requires."""
        if batch.real is None:
            return {}
        zeros = np.zeros(batch.real.shape, np.int64)
        usual = {TYPES: zeros, POSITIONS: zeros + np.arange(batch.real.shape[1])}
        roles = set(map(role_of, self.arguments.required)) - set(map(role_of, batch.arrays))
        return {role: array for role, array in usual.items() if role in roles}


class ModuleSubject(Subject):
    """A framework's module, in the dtype that it was built in until `convert`.

    Attributes:
        watch: Entered around the one call of a trial that counts.
        disturb: Applied to each float input, with its name.
    """

    watch: Watch = contextlib.nullcontext

    def __init__(self, framework: Framework, module: Module, backend: str, tested: str, dtype: str) -> None:
        super().__init__(tested, dtype)
        self.framework, self.module, self.backend = framework, module, backend
        self.arguments = Arguments.of(
            module._orig_mod.forward if hasattr(module, "_orig_mod") else module.forward
        )
        self.slots, self.tensors = state_of(framework, module)
        self.disturb: Callable[[str, np.ndarray], np.ndarray] = lambda _, array: array

    def describe(self, header: Header) -> None:
        self.framework.fill_in(header, self.backend)

    def convert(self) -> None:
        self.framework.convert(self.module, self.dtype)
        self.module.eval()
        self.slots, self.tensors = state_of(self.framework, self.module)  # Converting replaces buffers.

    def read(self, name: str) -> np.ndarray:
        return self.framework.array(self.tensors[name])

    def load(self, arrays: Iterable[tuple[str, np.ndarray]]) -> None:
        for name, array in arrays:
            self.framework.assign(self.tensors[name], array)

    def gradient(self, name: str) -> np.ndarray:
        """Zeros for a parameter that no gradient reached."""
        found = self.framework.gradient(self.tensors[name])
        return np.zeros(self.tensors[name].shape, np.float32) if found is None else found

    def outputs(self, batch: Batch) -> dict[str, np.ndarray]:
        with self.framework.running(False), self.framework.fast_paths_disabled(), self.watch():
            returned = self._call(batch, "contiguous", False)[0]
        return {name: self.framework.array(tensor) for name, tensor in returned.items()}

    def perform(self, trial: Trial, wanted: Mapping[str, Wanted], seed: int) -> dict[Key, np.ndarray]:
        call, found = trial.call, dict[Key, np.ndarray]()
        for slot in self.slots:
            if slot.trainable:
                self.framework.clear_gradient(self.tensors[slot.name])
        with self._mode(trial):
            if trial.other and call.other_call != "between":
                self._call(trial.other, call.layout, trial.backward)
            for share in (0.25, 0.75) if call.accumulated and trial.backward else (1.0,):
                with self.watch():
                    returned, inputs = self._call(trial.batch, call.layout, trial.backward)
                if trial.other and call.other_call == "between":
                    self._call(trial.other, call.layout, trial.backward)
                arrays = {name: self.framework.array(returned[name]) for name in wanted if name in returned}
                found |= shown(arrays, wanted, trial.batch)
                if trial.backward:
                    self._send_back(returned, wanted, trial, seed, share)
                for key, array in self._of_inputs(inputs, trial):
                    found[key] = array + found[key] if key.direction == BACKWARD and key in found else array
        return found

    @contextlib.contextmanager
    def _mode(self, trial: Trial) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.framework.running(trial.backward))
            if trial.backward or trial.call.no_gradients:
                stack.enter_context(self.framework.fast_paths_disabled())
            if trial.call.training:  # Which moves a batch norm's statistics.
                buffers = [(slot.name, self.read(slot.name)) for slot in self.slots if not slot.learned]
                stack.callback(self.load, buffers)
                stack.enter_context(self.framework.dropout_disabled())
                self.module.train()
                stack.callback(self.module.eval)
            for _, module in self.framework.modules(self.module) if trial.backward else ():
                if self.framework.is_recurrent(module):
                    stack.enter_context(mock.patch.multiple(module, training=True, dropout=0.0))
            yield

    def _call(
        self, batch: Batch, layout: str, backward: bool
    ) -> tuple[dict[str, Tensor], dict[str, "_Given"]]:
        inputs: dict[str, _Given] = {}

        def convert(name: str, array: np.ndarray) -> Tensor:
            varies = is_float(array) and "mask" not in name and name != batch.mask_name
            array = cast(cast(array, self.tested), self.dtype) if is_float(array) else array
            array = self.disturb(name, array) if varies else array
            own = layout if array.ndim > 1 else "contiguous"
            leaf = self.framework.tensor(stored(own, array), differentiable=varies and backward)
            # A model may change its input in place, which it may not do to a leaf.
            tensor = viewed(self.framework, own, self.framework.copied(leaf) if varies and backward else leaf)
            inputs[name] = _Given(array, own, leaf, tensor)
            return tensor

        values = self.values(batch, convert)
        with self.framework.kept_in_float64() if self.dtype == "float64" else contextlib.nullcontext():
            result = self.arguments.call(self.module, values)
        return dict(leaves(result, self.framework.is_tensor)), inputs

    def _send_back(
        self,
        returned: Mapping[str, Tensor],
        wanted: Mapping[str, Wanted],
        trial: Trial,
        seed: int,
        share: float,
    ) -> None:
        outputs, gradients = [], []
        for name, output in wanted.items():
            if name in returned and self.framework.is_differentiable(tensor := returned[name]):
                shape = tuple(tensor.shape)
                drawn = draws.normal(seed, f"{trial.name} {output.name}", shape) * output.real(
                    shape, trial.batch
                )
                # Two shares of a few bits each add up exactly in every dtype.
                upstream = share * np.round(np.asarray(drawn) * 16).clip(-63, 63) / 16
                outputs.append(tensor)
                gradients.append(
                    self.framework.tensor(np.asarray(upstream, self.framework.array(tensor).dtype))
                )
        if outputs:
            with self.framework.kept_in_float64() if self.dtype == "float64" else contextlib.nullcontext():
                # Paddle 2.6 cannot start backward from two outputs of one op, as an LSTM's are.
                self.framework.backward([output.clone() for output in outputs], gradients)

    def _of_inputs(self, inputs: Mapping[str, "_Given"], trial: Trial) -> Iterator[tuple[Key, np.ndarray]]:
        for name, given in inputs.items():
            if trial.call.watched:
                changed = self.framework.array(given.tensor) != given.array
                yield Key(NO_LAYER, FORWARD, f"{INPUT}.{name}"), np.array([changed.any()], np.float32)
            if self.framework.is_differentiable(given.leaf):
                memory = self.framework.gradient(given.leaf)
                zeros = np.zeros_like(given.array)
                gradient = zeros if memory is None else viewed(self.framework, given.layout, memory)
                real = real_elements(zeros.shape, trial.batch.compared)
                yield Key(NO_LAYER, BACKWARD, f"{INPUT}.{name}"), np.where(real, gradient, zeros)


@dataclass(frozen=True)
class _Given:
    """An input: its values, and the tensor that the model got, which is a view of `leaf` in this layout."""

    array: np.ndarray
    layout: str
    leaf: Tensor
    tensor: Tensor


def shown(
    arrays: Mapping[str, np.ndarray], wanted: Mapping[str, Wanted], batch: Batch
) -> dict[Key, np.ndarray]:
    """Outputs as a trace holds them."""
    return {
        Key(NO_LAYER, FORWARD, output.name): np.where(
            output.real(array.shape, batch), array, np.zeros((), array.dtype)
        )
        for name, output in wanted.items()
        if (array := arrays.get(name)) is not None
    }
