"""The runner of a `torch.nn.Module` or a `paddle.nn.Layer`."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np

from bert_parity.encoders.recording import recording
from bert_parity.fixtures.core.errors import InputError
from bert_parity.fixtures.model.families import other_family
from bert_parity.fixtures.scenarios.call import PLAIN
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.fixtures.scenarios.scenario import Scenario
from bert_parity.parity.core.tensors import BACKWARD, CHAIN, FORWARD, Key
from bert_parity.parity.core.trace import Header
from bert_parity.parity.runners import caller, calling, returned
from bert_parity.parity.runners.framework import Framework, Module, Tensor
from bert_parity.parity.runners.observer import Observer
from bert_parity.parity.runners.rows import Arrangements
from bert_parity.parity.runners.run import Run
from bert_parity.parity.runners.spec import CannotRun, Job, Target, WrongShape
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
        self.replays_dropout = "dropout_key" in calling.argument_names(module)
        self._has_run = False
        self._rank = 0  # Of its first output.
        self.uncertain: set[str] = set()
        self.embedded: dict[str, bool] = {}
        self.not_checked: list[str] = []
        self.unjudged: list[str] = []

    def describe(self, header: Header) -> None:
        super().describe(header)
        header.uncertain, header.embedded = sorted(self.uncertain), self.embedded
        header.not_checked += [*self.not_checked, *self.unjudged]
        header.unjudged = self.unjudged

    def load(self, remember_initial: bool = False) -> None:
        try:
            super().load(remember_initial)
        except InputError as error:
            own = getattr(getattr(self.module, "config", None), "model_type", None)
            raise InputError(f"{other_family(own, self._fixture.config)}{error}") from None

    def dropout_disabled(self) -> AbstractContextManager[Any]:
        return self.framework.dropout_disabled(spares_fused=True)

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

    def takes(self, scenario: Scenario) -> bool:
        call, fixture = scenario.call, scenario.fixture
        if (call.layout != PLAIN.layout or call.accumulated) and not self._framework_computes():
            return False
        if not self._is_whole:
            optional = calling.second_is_optional(self.module) or self.framework.stock_call(self.module)
            return not (call.given_positions or scenario.needs_ids) and (not call.no_mask or bool(optional))
        arguments, tokens = calling.TokenArguments(self.module), fixture.tokens
        if tokens is None:
            return fixture.mask.shape[1] <= fixture.config.max_position_embeddings
        ids_show_mask = np.array_equal(tokens.input_ids != fixture.config.pad_token_id, fixture.mask == 1)
        return (
            (ids_show_mask or arguments.takes_mask)
            and (not call.no_mask or arguments.mask_is_optional)
            and (not call.given_positions or arguments.takes("position_ids"))
        )

    def call(self, run: Run) -> np.ndarray:
        framework, settings, call = self.framework, run.job.settings, run.scenario.call
        self._clear_gradients()
        hidden = framework.tensor(
            caller.stored(run.scenario.call.layout, run.given(run.fixture.hidden_states)), run.backward
        )
        upstream = run.fixture.output_gradient
        with (
            framework.running(gradients=not (settings.forward_only or call.no_gradients)),
            contextlib.nullcontext() if settings.forward_only else framework.fast_paths_disabled(),
            self._training() if call.training and settings.dropout is None else contextlib.nullcontext(),
        ):
            if call.accumulated:
                part = upstream * (np.arange(upstream.shape[-1]) % 2).astype(np.float32)
                self._pass(run, hidden, part)
                upstream = upstream - part
            return self._pass(run, hidden, upstream)

    @contextlib.contextmanager
    def _training(self) -> Iterator[None]:
        """The config's rates are 0, but a model may have some of its own."""
        self.module.train()
        try:
            with self.dropout_disabled():
                yield
        finally:
            self.module.eval()

    def _pass(self, run: Run, hidden: Tensor, upstream: np.ndarray) -> np.ndarray:
        """Forward, and backward if the scenario says so."""
        framework, mask = self.framework, run.fixture.mask
        observer = Observer(framework, run, Arrangements(mask))
        # A clone, because a user's model may change its input in place.
        given = caller.viewed(
            framework, run.scenario.call.layout, hidden if self._built_in else hidden.clone()
        )
        caller.watch(framework, run, "hidden_states", given)
        watched = framework.dropout_watched(run.masks_seen) if run.masks_seen else contextlib.nullcontext()
        with self._observed(run, observer), watched:
            output = self.forward(run, given)
        array = framework.array(output)
        # With one sequence or one token, an axis that was squeezed away looks like packed rows.
        self._rank = self._rank or array.ndim
        if array.ndim < self._rank and 1 in mask.shape:
            raise WrongShape(
                f"The model returned a tensor of shape {list(array.shape)}. Keep axes of size 1."
            )
        arrangement = Arrangements(mask).of(array.shape)
        assert arrangement is not None
        rows = arrangement.real(array)
        upstream = run.upstream(rows) if run.upstream else upstream
        observer.end_forward()
        if run.feeds is None:
            last = Key(run.depth - 1, FORWARD, "encoder.output")
            run.put(last, rows)
            if not run.fixture.architecture.final_norm:
                run.stand_in(last, last._replace(name="output"))
        if run.scenario.call.other_call == "between":
            run.watched.append(("output", lambda: framework.array(output).tobytes() != array.tobytes()))
            other = Run(run.job, replace(run.scenario, fixture=run.scenario.other), run.writer, None)
            leaf = framework.tensor(run.given(other.fixture.hidden_states), run.backward)
            self.forward(other, leaf if self._built_in else leaf.clone())
        with self._observed(run, observer):
            if run.backward and run.feeds is None:
                self._backward(run, hidden, output, arrangement.spread(run.given(upstream), array.shape))
            elif run.backward:
                self._backward_each_layer(run, observer)
        observer.end_backward()
        self.uncertain |= observer.uncertain
        return rows

    def _observed(self, run: Run, observer: Observer) -> AbstractContextManager[Any]:
        if not run.scenario.observed or run.scenario.call.accumulated:  # Each pass has only a part.
            return contextlib.nullcontext()
        if self.fused:
            return recording(run.put_fused)
        return observer.attached(self._modules, self.parameters, self.names)

    @property
    def _is_whole(self) -> bool:
        return self.names.module_path(None, "embeddings.word") is not None

    def _framework_computes(self) -> bool:
        """Views and sums of gradients are the framework's work, even around the fused encoder."""
        try:
            self.framework.require_own_kernels(self._job.compute_dtype)
        except CannotRun:
            return False
        return True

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
        return convention, None if run.scenario.call.no_mask else caller.given_tensor(
            self.framework, run, "mask", mask
        )

    def _backward(self, run: Run, hidden: Tensor, output: Tensor, upstream: np.ndarray) -> None:
        framework, fixture = self.framework, run.fixture
        run.differentiated.update(range(run.depth))
        if framework.is_differentiable(output):
            framework.backward([output], [caller.given_tensor(framework, run, "upstream", upstream)])
        dx = (
            run.given(np.zeros_like(fixture.hidden_states))
            if hidden.grad is None
            else caller.viewed(framework, run.scenario.call.layout, framework.array(hidden.grad))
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
        whole = self._is_whole
        stock = None if whole else framework.stock_call(self.module)
        usual, call = stock or ("keep", self.module)
        convention, mask = self._mask(run, usual)
        try:
            if whole:
                model = WholeModel(framework, self._modules, self.names, run)
                result = model(hidden, mask)
                self.embedded = self.embedded or model.embedded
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
        output = calling.hidden_output(
            framework, result, fixture.hidden_states.shape, int(fixture.mask.sum())
        )
        returned.record_result(framework, run, result, output, self.embedded.get("pooler", False))
        return output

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
