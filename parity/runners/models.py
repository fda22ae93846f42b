"""The two kinds of model that can be recorded: a framework's module, and a static Program."""

from typing import Any, Protocol

import numpy as np

from bert_parity.encoders.recording import recording
from bert_parity.fixtures.naming.parameter_map import ParameterMap
from bert_parity.parity.core.tensors import BACKWARD, CHAIN, FORWARD, Key
from bert_parity.parity.runners import calling
from bert_parity.parity.runners.framework import Framework, Module, Tensor
from bert_parity.parity.runners.observer import Observer
from bert_parity.parity.runners.rows import Arrangements
from bert_parity.parity.runners.run import Run
from bert_parity.parity.runners.whole import WholeModel

_OUR_ENCODERS = "bert_parity.encoders."


class Model(Protocol):
    """
    Attributes:
        identities: Equal for two names of one parameter.
        uncertain, embedded, not_checked: For the trace's header, once it has run.
    """

    framework: Framework
    fused: bool
    shapes: dict[str, tuple[int, ...]]
    identities: dict[str, object]
    uncertain: set[str]
    embedded: dict[str, bool]
    not_checked: list[str]

    def starts_at_hidden_states(self) -> bool: ...
    def set_parameter(self, name: str, array: np.ndarray) -> None: ...
    def get_parameter(self, name: str) -> np.ndarray: ...
    def is_frozen(self, name: str) -> bool: ...
    def is_stored_in_out(self, name: str) -> bool: ...

    def stray_arrays(self, path: str) -> list[np.ndarray]:
        """What the module at `path` holds besides its parameters."""

    def gradient(self, name: str) -> np.ndarray | None:
        """From the last run; None if no gradient reached the parameter."""

    def run(self, run: Run, names: ParameterMap) -> np.ndarray:
        """Record everything but the parameters' gradients, and return the output's real rows."""

    def differentiate_ends(self, run: Run, names: ParameterMap) -> None:
        """Send a gradient through the embeddings and one through the pooler, if the model has them."""


class StaticModel:
    """Paddle's Program and Executor, around the fused encoder."""

    fused = True

    def __init__(self, framework: Framework, program: Any) -> None:
        self.framework, self._program = framework, program
        self.shapes = {name: tuple(shape) for name, shape in program.shapes.items()}
        self.identities: dict[str, object] = {name: name for name in self.shapes}
        self.uncertain: set[str] = set()
        self.embedded: dict[str, bool] = {}
        self.not_checked: list[str] = []
        self._gradients: dict[str, np.ndarray] = {}

    def starts_at_hidden_states(self) -> bool:
        return True

    def set_parameter(self, name: str, array: np.ndarray) -> None:
        self._program.set_parameter(name, array)

    def get_parameter(self, name: str) -> np.ndarray:
        return self._program.get_parameter(name)

    def is_frozen(self, name: str) -> bool:
        return False

    def is_stored_in_out(self, name: str) -> bool:
        return False

    def stray_arrays(self, path: str) -> list[np.ndarray]:
        return []

    def gradient(self, name: str) -> np.ndarray | None:
        return self._gradients.get(name)

    def run(self, run: Run, names: ParameterMap) -> np.ndarray:
        fixture = run.fixture
        real = Arrangements(fixture.mask).batch_major.real
        upstream = run.given(fixture.output_gradient) if run.backward else None
        with recording(run.put_fused):
            output, dx, self._gradients = self._program.run(
                run.given(fixture.hidden_states), fixture.mask, upstream
            )
        rows = real(output)
        run.put(Key(run.depth - 1, FORWARD, "encoder.output"), rows)
        if run.backward:
            run.differentiated.update(range(run.depth))
            run.put(Key(0, BACKWARD, "encoder.input"), real(dx))
        return rows

    def differentiate_ends(self, run: Run, names: ParameterMap) -> None:
        """It has neither."""


class DynamicModel:
    """A `torch.nn.Module` or a `paddle.nn.Layer`."""

    def __init__(self, framework: Framework, module: Module, built_in: bool) -> None:
        self.framework, self.module, self._built_in = framework, module, built_in
        self._modules = dict(framework.modules(module))
        self.parameters = framework.parameters(module)
        self.shapes = {name: tuple(item.shape) for name, item in self.parameters.items()}
        self.identities: dict[str, object] = {name: id(item) for name, item in self.parameters.items()}
        self._has_run = False
        self.fused = any(_is_ours(item) for item in self._modules.values())
        self.uncertain: set[str] = set()
        self.embedded: dict[str, bool] = {}
        self.not_checked: list[str] = []

    @property
    def takes_dropout_key(self) -> bool:
        return "dropout_key" in calling.argument_names(self.module)

    def starts_at_hidden_states(self) -> bool:
        return calling.takes_hidden_states(self.module)

    def set_parameter(self, name: str, array: np.ndarray) -> None:
        self.framework.assign(self.parameters[name], array)

    def get_parameter(self, name: str) -> np.ndarray:
        return self.framework.array(self.parameters[name])

    def is_frozen(self, name: str) -> bool:
        return not self.framework.is_differentiable(self.parameters[name])

    def is_stored_in_out(self, name: str) -> bool:
        owner = type(self._modules[name.rpartition(".")[0]])
        return self.framework.name == "paddle" and any(cls.__name__ == "Linear" for cls in owner.__mro__)

    def stray_arrays(self, path: str) -> list[np.ndarray]:
        return [self.framework.array(item) for item in self.framework.stray_tensors(self._modules[path])]

    def gradient(self, name: str) -> np.ndarray | None:
        return self.framework.gradient(self.parameters[name])

    def run(self, run: Run, names: ParameterMap) -> np.ndarray:
        framework, fixture = self.framework, run.fixture
        self._clear_gradients()
        arrangements = Arrangements(fixture.mask)
        observer = Observer(framework, run, arrangements)
        hidden = framework.tensor(run.given(fixture.hidden_states), run.backward)
        watching = (
            recording(run.put_fused)
            if self.fused
            else observer.attached(self._modules, self.parameters, names)
        )
        with framework.running(gradients=not run.job.settings.forward_only), watching:
            # A clone, because a user's model may change its input in place.
            output = self.forward(run, names, hidden if self._built_in else hidden.clone())
            array = framework.array(output)
            arrangement = Arrangements(fixture.mask).of(array.shape)
            assert arrangement is not None
            rows = arrangement.real(array)
            observer.end_forward()
            if run.feeds is None:
                last = Key(run.depth - 1, FORWARD, "encoder.output")
                run.put(last, rows)
                run.stand_in(last, last._replace(name="output"))
            if run.backward and run.feeds is None:
                self._backward(
                    run, hidden, output, arrangement.spread(run.given(fixture.output_gradient), array.shape)
                )
            elif run.backward:
                self._backward_each_layer(run, observer)
            observer.end_backward()
        self.uncertain |= observer.uncertain
        return rows

    def differentiate_ends(self, run: Run, names: ParameterMap) -> None:
        if self.embedded:
            self._clear_gradients()
            whole = WholeModel(self.framework, self._modules, names, run)
            with self.framework.running(gradients=True):
                whole.differentiate(self._mask(run, "keep")[1], self.embedded)
            self.not_checked += whole.not_checked

    def _clear_gradients(self) -> None:
        for parameter in self.parameters.values():
            self.framework.clear_gradient(parameter)

    def _mask(self, run: Run, usual: str) -> tuple[str, Tensor]:
        """With the name of its convention."""
        chosen = run.job.settings.mask
        convention = usual if chosen == "auto" or self._built_in else chosen
        mask = calling.mask_array(run.fixture.mask, convention, run.job.compute_dtype)
        return convention, self.framework.tensor(mask)

    def _backward(self, run: Run, hidden: Tensor, output: Tensor, upstream: np.ndarray) -> None:
        framework, fixture = self.framework, run.fixture
        run.differentiated.update(range(run.depth))
        if framework.is_differentiable(output):
            framework.backward([output], [framework.tensor(upstream)])
        dx = (
            run.given(np.zeros_like(fixture.hidden_states))
            if hidden.grad is None
            else framework.array(hidden.grad)
        )
        run.put(Key(0, BACKWARD, "encoder.input"), Arrangements(fixture.mask).batch_major.real(dx))

    def _backward_each_layer(self, run: Run, observer: Observer) -> None:
        pairs = {}
        for layer, output in observer.outputs.items():
            gradient = observer.fed(Key(layer, BACKWARD, "output"), output)
            if gradient is not None and self.framework.is_differentiable(output):
                pairs[layer] = output, gradient
        run.differentiated.update(pairs)
        if pairs:
            self.framework.backward(*zip(*pairs.values(), strict=True))

    def forward(self, run: Run, names: ParameterMap, hidden: Tensor) -> Tensor:
        framework, fixture = self.framework, run.fixture
        whole = names.module_path(None, "embeddings.word") is not None
        stock = None if whole else framework.stock_call(self.module)
        usual, call = stock or ("keep", self.module)
        convention, mask = self._mask(run, usual)
        try:
            if whole:
                model = WholeModel(framework, self._modules, names, run)
                result = model(hidden, mask)
                if run.case == CHAIN:
                    self.embedded = model.embedded
                    self.not_checked += model.not_checked
            else:
                result = call(hidden, mask, **self._options(run))  # type: ignore[call-arg]
        except Exception as error:
            if not self._built_in and not self._has_run:
                error.add_note(calling.how_it_was_called(whole, convention))
            raise
        self._has_run = True
        return calling.hidden_output(framework, result, fixture.hidden_states.shape, int(fixture.mask.sum()))

    def _options(self, run: Run) -> dict[str, Any]:
        options: dict[str, Any] = (
            {"dropout_key": run.job.settings.dropout_key} if run.job.settings.dropout else {}
        )
        if _is_ours(self.module) and "output_all_encoded_layers" in calling.argument_names(self.module):
            options["output_all_encoded_layers"] = False
        return options


def _is_ours(module: Module) -> bool:
    """One of our fused encoders, which record themselves."""
    return any(
        cls.__module__.startswith(_OUR_ENCODERS) and "Encoder" in cls.__name__ for cls in type(module).__mro__
    )
