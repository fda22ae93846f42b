"""Paddle's own optimisers, in the dynamic graph and inside a static program, and our LAMB."""

import contextlib
from typing import Any

import numpy as np
import paddle
from paddle.base import framework as graphs

from bert_parity.encoders.paddle import BertEncoder, Lamb
from bert_parity.encoders.paddle.program import EncoderProgram
from bert_parity.fixtures.model.config import BertConfig
from bert_parity.fixtures.naming.matching import match_parameters
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.runners.framework import Tensor
from bert_parity.parity.runners.module_runner import ModuleRunner
from bert_parity.parity.runners.runner import with_dropout
from bert_parity.parity.training import task
from bert_parity.parity.training.stepping import Step, Trained, Trainer
from bert_parity.parity.training.task import Recipe, Task, squared_error


def trainer(model: ModuleRunner, trained: list[Trained], recipe: Recipe, dtype: str) -> Trainer:
    optimizer = _optimizer(recipe, trained)
    for layer in model.module.sublayers(include_self=True):
        if isinstance(layer, BertEncoder):
            layer.compute_dtype = dtype  # On a CPU `auto_cast` switches itself off.

    def autocast() -> Any:
        if dtype == "float32" or not model.framework.on_gpu:
            return contextlib.nullcontext()
        return paddle.amp.auto_cast(dtype="float16" if dtype == "float16" else "bfloat16")

    def update(loss: Tensor) -> None:
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()

    return Trainer(autocast, update)


def static_trainer(fixture: Fixture, problem: Task, recipe: Recipe, settings: Settings) -> tuple[Any, Step]:
    program = _TrainingProgram(with_dropout(fixture.config, settings.dropout or 0.0), recipe, settings)
    fixed = {"mask": fixture.mask, "goal": problem.goal, "row_weights": problem.row_weights}
    return program, lambda inputs: program.step(fixed | {"hidden": inputs})


class _TrainingProgram(EncoderProgram):
    """The encoder, the loss and the optimiser in one program, so that a step is one run of the Executor."""

    def __init__(self, config: BertConfig, recipe: Recipe, settings: Settings) -> None:
        self._recipe = recipe
        super().__init__(
            config, "float32", training=True, dropout_key=settings.dropout_key, compute_dtype=settings.dtype
        )

    def _build(self, config: Any, training: bool, dropout_key: int | None) -> None:
        encoder = BertEncoder(config, dtype=self.dtype, compute_dtype=self._compute_dtype)
        parameters = dict(encoder.named_parameters())
        self.shapes = {name: tuple(parameter.shape) for name, parameter in parameters.items()}
        self._variables = {name: parameter.name for name, parameter in parameters.items()}
        widths = {"hidden": config.hidden_size, "goal": config.hidden_size, "row_weights": 1}
        hidden, goal, row_weights = (
            paddle.static.data(name, [-1, -1, width], self.dtype) for name, width in widths.items()
        )
        output = encoder(hidden, paddle.static.data("mask", [-1, -1], "int32"), dropout_key=dropout_key)[-1]
        self._loss = squared_error(output, goal, row_weights)
        bindings = match_parameters(self.shapes, config, "paddle").bindings
        trained = [Trained(parameters[binding.name], binding.canonical[0]) for binding in bindings]
        _optimizer(self._recipe, trained).minimize(self._loss)

    def step(self, feed: dict[str, np.ndarray]) -> float:
        with graphs._dygraph_guard(None):
            (loss,) = self._executor.run(self.program, feed, [self._loss], scope=self._scope)
        return float(loss.item())


def _optimizer(recipe: Recipe, trained: list[Trained]) -> paddle.optimizer.Optimizer:
    parameters, (beta1, beta2) = [each.tensor for each in trained], task.BETAS
    if recipe.optimizer == "lamb":
        decaying = {tensor.name for tensor, canonical in trained if task.decays_under_lamb(canonical)}
        # Ours cannot be part of a static program.
        return (Lamb if paddle.in_dynamic_mode() else paddle.optimizer.Lamb)(
            *(recipe.learning_rate, task.WEIGHT_DECAY, beta1, beta2, task.EPSILON, parameters),
            grad_clip=paddle.nn.ClipGradByGlobalNorm(task.MAX_GRADIENT_NORM),
            exclude_from_weight_decay_fn=lambda parameter: parameter.name not in decaying,
        )
    if recipe.optimizer == "adamw":
        return paddle.optimizer.AdamW(
            recipe.learning_rate, beta1, beta2, task.EPSILON, parameters, task.WEIGHT_DECAY
        )
    return paddle.optimizer.Momentum(recipe.learning_rate, task.MOMENTUM, parameters)
