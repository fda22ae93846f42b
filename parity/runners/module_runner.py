"""The runner of a `torch.nn.Module` or a `paddle.nn.Layer`."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from bert_parity.encoders.recording import recording
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.parity.core.tensors import BACKWARD, CHAIN, FORWARD, Key
from bert_parity.parity.core.trace import Header
from bert_parity.parity.runners import calling
from bert_parity.parity.runners.framework import Framework, Module, Tensor
from bert_parity.parity.runners.observer import Observer
from bert_parity.parity.runners.rows import Arrangements
from bert_parity.parity.runners.run import Run
from bert_parity.parity.runners.spec import Job, Target
from bert_parity.parity.runners.weights import LoadingRunner
from bert_parity.parity.runners.whole import WholeModel

_OUR_ENCODERS = "bert_parity.encoders."


class ModuleRunner(LoadingRunner):
    """Puts the module on the framework's device, in the job's dtype and mode."""

    def __init__(
        self, target: Target, fixture: Fixture, job: Job, framework: Framework, backend: str, module: Module
    ) -> None:
        super().__init__(target, fixture, job, framework, backend)
        framework.convert(module, job.compute_dtype)
        if job.settings.dropout is None:
            module.eval()
        else:
            module.train()
        self.module, self._modules = module, dict(framework.modules(module))
        self.parameters = framework.parameters(module)
        self.shapes = {name: tuple(item.shape) for name, item in self.parameters.items()}
        self.identities = {name: id(item) for name, item in self.parameters.items()}
        self.fused = is_fused(framework, module)
        self.takes_feeds = not self.fused
        self._has_run = False
        self.uncertain: set[str] = set()
        self.embedded: dict[str, bool] = {}
        self.not_checked: list[str] = []

    def describe(self, header: Header) -> None:
        super().describe(header)
        header.uncertain, header.embedded = sorted(self.uncertain), self.embedded
        header.not_checked += self.not_checked

    def dropout_disabled(self) -> AbstractContextManager[Any]:
        return self.framework.dropout_disabled()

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

    def call(self, run: Run) -> np.ndarray:
        framework, fixture = self.framework, run.fixture
        self._clear_gradients()
        arrangements = Arrangements(fixture.mask)
        observer = Observer(framework, run, arrangements)
        hidden = framework.tensor(run.given(fixture.hidden_states), run.backward)
        watching = (
            recording(run.put_fused)
            if self.fused
            else observer.attached(self._modules, self.parameters, self.names)
        )
        with framework.running(gradients=not run.job.settings.forward_only), watching:
            # A clone, because a user's model may change its input in place.
            output = self.forward(run, hidden if self._built_in else hidden.clone())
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

    def differentiate_outer(self, run: Run) -> None:
        if self.embedded:
            self._clear_gradients()
            whole = WholeModel(self.framework, self._modules, self.names, run)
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

    def forward(self, run: Run, hidden: Tensor) -> Tensor:
        framework, fixture = self.framework, run.fixture
        whole = self.names.module_path(None, "embeddings.word") is not None
        stock = None if whole else framework.stock_call(self.module)
        usual, call = stock or ("keep", self.module)
        convention, mask = self._mask(run, usual)
        try:
            if whole:
                model = WholeModel(framework, self._modules, self.names, run)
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


def is_fused(framework: Framework, module: Module) -> bool:
    return any(_is_ours(item) for _, item in framework.modules(module))


def _is_ours(module: Module) -> bool:
    """One of our fused encoders, which record themselves."""
    return any(
        cls.__module__.startswith(_OUR_ENCODERS) and "Encoder" in cls.__name__ for cls in type(module).__mro__
    )
