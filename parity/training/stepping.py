"""Training one target, in this process, and passing its history on in a trace."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from bert_parity.fixtures.naming.parameter_map import ParameterMap
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.fixtures.scenarios.scenario import Scenario
from bert_parity.parity.core.tensors import CHAIN, FORWARD, Key
from bert_parity.parity.core.trace import Header, Tensors, TraceWriter
from bert_parity.parity.runners.built_in import ProgramRunner
from bert_parity.parity.runners.framework import Tensor
from bert_parity.parity.runners.module_runner import ModuleRunner
from bert_parity.parity.runners.run import Run
from bert_parity.parity.runners.runner import opened
from bert_parity.parity.runners.spec import CannotRun, Job, Target
from bert_parity.parity.runners.weights import LoadingRunner
from bert_parity.parity.training.task import History, HistoryBuilder, Recipe, Task, squared_error

_WATCHED, _FINAL = "training-watched", "training-final"
_LOSS = Key(0, FORWARD, "loss")

# Takes a batch of inputs, makes one update, and returns the loss.
Step = Callable[[np.ndarray], float]


class Trained(NamedTuple):
    tensor: Tensor
    canonical: str  # Its name; the first, where it joins several parameters.


@dataclass(frozen=True)
class Trainer:
    """What a framework's module here (`torch_steps`, `paddle_steps`) makes for a dynamic model.

    Attributes:
        autocast: Returns the context in which the forward pass runs.
        update: Given the loss, runs backward and the optimiser, and clears the gradients.
    """

    autocast: Callable[[], Any]
    update: Callable[[Tensor], None]


def record(target: Target, fixture: Fixture, job: Job, writer: TraceWriter, header: Header) -> None:
    settings, recipe, task = job.settings, Recipe(**job.options), Task(fixture, job.settings.seed)
    # Master weights and inputs are float32. The tested dtype is only what the model computes in.
    masters = replace(job, settings=replace(settings, dtype="float32"))
    with opened(target, fixture, masters, settings.dropout or 0.0) as model:
        if not isinstance(model, ModuleRunner | ProgramRunner):
            raise CannotRun("it has no gradients to train with")
        if settings.dropout and not model.replays_dropout:
            why = ": its forward has no dropout_key argument. Leave out --dropout"
            raise CannotRun(f"it cannot take our dropout masks{'' if target.built_in else why}")
        # Even around the fused encoder, the loss and the optimiser are the framework's own kernels.
        model.framework.require_own_kernels("float32" if model.fused else settings.dtype)
        steps = importlib.import_module(f"{__package__}.{model.framework.name}_steps")
        if isinstance(model, ModuleRunner):
            model.load()
            trainer = steps.trainer(model, _trainable(model, fixture), recipe, settings.dtype)
            step = _dynamic_step(model, trainer, task, Run(masters, Scenario(CHAIN, fixture), writer, None))
        else:
            model.program, step = steps.static_trainer(fixture, task, recipe, settings)
            model.load()
        history = HistoryBuilder(fixture, settings.seed)
        for number in range(1, recipe.steps + 1):
            loss = step(task.inputs(number))
            weights = _weights(model, fixture)
            history.add(loss, weights)
        _write_history(writer, history.finish(weights), fixture)
        model.describe(header)


def read_history(trace: Tensors, fixture: Fixture) -> History:
    watched, final = (
        {name: trace.read(case, key) for name, key in _keys(fixture).items()} for case in (_WATCHED, _FINAL)
    )
    return History(trace.read(_WATCHED, _LOSS), watched, final)


def _write_history(writer: TraceWriter, history: History, fixture: Fixture) -> None:
    writer.write(_WATCHED, _LOSS, history.losses)
    for name, key in _keys(fixture).items():
        writer.write(_WATCHED, key, history.watched[name])
        writer.write(_FINAL, key, history.final[name])


def _keys(fixture: Fixture) -> dict[str, Key]:
    return {
        name: Key.of_parameter(name, FORWARD, fixture.config.num_hidden_layers) for name in fixture.weights
    }


def _held(names: ParameterMap, fixture: Fixture) -> list[str]:
    """The model's names for the encoder's parameters. Embeddings and heads are not trained."""
    return [binding.name for binding in names.bindings if binding.canonical[0] in fixture.weights]


def _trainable(model: ModuleRunner, fixture: Fixture) -> list[Trained]:
    canonical = {binding.name: binding.canonical[0] for binding in model.names.bindings}
    distinct = {
        model.identities[name]: name for name in _held(model.names, fixture) if not model.is_frozen(name)
    }
    return [Trained(model.parameters[name], canonical[name]) for name in distinct.values()]


def _weights(model: LoadingRunner, fixture: Fixture) -> Mapping[str, np.ndarray]:
    """A bias that the model lacks counts as one that stays at zero."""
    names = model.names
    absent = {name: np.zeros_like(fixture.weights[name]) for name in names.missing if name in fixture.weights}
    return absent | names.to_canonical({name: model.get_parameter(name) for name in _held(names, fixture)})


def _dynamic_step(model: ModuleRunner, trainer: Trainer, task: Task, run: Run) -> Step:
    framework = model.framework
    goal, row_weights = framework.tensor(task.goal), framework.tensor(task.row_weights)
    # Padded rows may hold anything, NaN too, so a weight of zero would not keep them out of the loss.
    real = framework.tensor(np.flatnonzero(run.fixture.mask))

    def real_rows(tensor: Tensor) -> Tensor:
        return tensor if len(tensor.shape) == 2 else tensor.flatten(0, 1)[real]

    goal, row_weights = real_rows(goal), real_rows(row_weights)

    def step(inputs: np.ndarray) -> float:
        with framework.running(gradients=True):
            with trainer.autocast():
                output = model.forward(run, framework.tensor(inputs))
            loss = squared_error(real_rows(output), goal, row_weights)
            trainer.update(loss)
        return float(framework.array(loss).item())

    return step
