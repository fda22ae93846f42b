"""Training the oracle twice: exactly, and as a correct implementation in the tested dtype might."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bert_parity.fixtures.core.errors import InputError
from bert_parity.parity.core.arrays import Array
from bert_parity.parity.oracle.arithmetic import Exact, Honest
from bert_parity.parity.oracle.model import Oracle
from bert_parity.parity.training import task
from bert_parity.parity.training.task import History, HistoryBuilder, Recipe, Task

Arrays = dict[str, Array]


class AdamW:
    """Loshchilov and Hutter, 2019, algorithm 2. Scalars have the dtype too, as they do in Paddle."""

    def __init__(self, weights: Arrays, learning_rate: float, scalar: Callable[[float], Any]) -> None:
        self._rate, self._betas = scalar(learning_rate), [scalar(beta) for beta in task.BETAS]
        self._powers = [scalar(1), scalar(1)]
        self._spreads: Arrays = {}
        self._moments = {name: (0 * weight, 0 * weight) for name, weight in weights.items()}

    def step(self, weights: Arrays, gradients: Arrays) -> None:
        for name, direction in self._directions(gradients):
            weights[name] *= 1 - self._rate * task.WEIGHT_DECAY
            weights[name] -= self._rate * direction

    def response(self, name: str, error: float) -> Array:
        """How far an error of this size in the last step's gradient moves each weight, in the end."""
        return self._rate * error / (self._spreads[name] + error)

    def _directions(self, gradients: Arrays) -> Iterator[tuple[str, Array]]:
        """Adam's step for each parameter, at a learning rate of 1."""
        beta1, beta2 = self._betas
        power1, power2 = self._powers = [self._powers[0] * beta1, self._powers[1] * beta2]
        for name, (mean, square) in self._moments.items():
            gradient = gradients[name]
            mean += (1 - beta1) * (gradient - mean)
            square += (1 - beta2) * (gradient * gradient - square)
            self._spreads[name] = spread = (square / (1 - power2)) ** 0.5 + task.EPSILON
            yield name, mean / (1 - power1) / spread


class Lamb(AdamW):
    """You et al., 2020, algorithm 2, as MLPerf has it: clipped, and with no trust ratio without decay."""

    def step(self, weights: Arrays, gradients: Arrays) -> None:
        norm = math.hypot(*map(_norm, gradients.values()))
        self._clip, self._trust = (
            min(1.0, task.MAX_GRADIENT_NORM / (norm + 1e-6)),
            dict.fromkeys(weights, 1.0),
        )
        for name, direction in self._directions(
            {name: self._clip * each for name, each in gradients.items()}
        ):
            if task.decays_under_lamb(name):
                direction += task.WEIGHT_DECAY * weights[name]
                if (size := _norm(weights[name])) and (length := _norm(direction)):
                    self._trust[name] = size / length
            weights[name] -= self._rate * self._trust[name] * direction

    def response(self, name: str, error: float) -> Array:
        return self._trust[name] * super().response(name, self._clip * error)


def _norm(array: Array) -> float:
    return math.sqrt((array * array).sum())


class Momentum:
    def __init__(self, weights: Arrays, learning_rate: float, scalar: Callable[[float], Any]) -> None:
        self._rate = scalar(learning_rate)
        self._velocities = {name: 0 * weight for name, weight in weights.items()}

    def step(self, weights: Arrays, gradients: Arrays) -> None:
        for name, velocity in self._velocities.items():
            velocity *= task.MOMENTUM
            velocity += gradients[name]
            weights[name] -= self._rate * velocity

    def response(self, name: str, error: float) -> Array:
        return self._rate * error


_OPTIMIZERS: dict[str, type[AdamW | Momentum]] = {"adamw": AdamW, "sgd": Momentum, "lamb": Lamb}


class Pass(NamedTuple):
    loss: float
    output: Array
    gradients: Arrays


class Learner:
    """The oracle's layers over master weights, which are rounded to the tested dtype for each step."""

    def __init__(self, oracle: Oracle, arithmetic: Exact, recipe: Recipe) -> None:
        self._count, dtype = arithmetic, arithmetic.dtype
        self._names = [oracle.fixture.layer_names(index) for index in range(oracle.depth)]
        self._layers = [
            replace(oracle.layer(index), weights={}, arithmetic=arithmetic) for index in range(oracle.depth)
        ]
        self.weights = {name: oracle.xp.array(array, dtype) for name, array in oracle.fixture.weights.items()}
        self.optimizer = _OPTIMIZERS[recipe.optimizer](self.weights, recipe.learning_rate, dtype)

    def step(self, inputs: Array, goal: Array) -> Pass:
        """One update, on real rows."""
        rounded, tape = self._count.rounded, []
        gradients: Arrays = {}

        def collect(index: int, direction: str, name: str, value: Array) -> Array:
            if parameter := self._names[index].get(name):
                gradients[parameter] = (
                    rounded(gradients[parameter] + value) if parameter in gradients else value
                )
            return value

        x = rounded(inputs.astype(self._count.dtype))
        for index, layer in enumerate(self._layers):
            weights = {short: rounded(self.weights[name]) for short, name in self._names[index].items()}
            layer = replace(layer, weights=weights, tap=partial(collect, index))
            x, saved = layer.forward(x)
            tape.append((layer, saved))
        gradient = rounded((x - goal) * (2 / len(x)))
        for layer, saved in reversed(tape):
            gradient = layer.backward(saved, gradient)
        self.optimizer.step(self.weights, gradients)
        return Pass(float(task.squared_error(x, goal, 1 / len(x))), x, gradients)


@dataclass(frozen=True)
class Twins:
    """
    Attributes:
        noise: What the loss and each weight would typically be off by, given the size of the honest run's
            errors in its output and its gradients. Its actual errors are one draw of that, and can be
            small by luck: under AdamW they rest on the few elements whose gradient is near zero.
    """

    exact: History
    honest: History
    noise: History


def train_twins(oracle: Oracle, recipe: Recipe, seed: int, progress: Callable[[str], None]) -> Twins:
    fixture, xp = oracle.fixture, oracle.xp
    problem, real = Task(fixture, seed), fixture.mask == 1
    goal = xp.asarray(problem.goal[real])
    exact, honest = (
        Learner(oracle, arithmetic, recipe) for arithmetic in (Exact(), Honest(oracle.precision))
    )
    noise = {name: xp.zeros(array.shape, np.float32) for name, array in fixture.weights.items()}
    histories = [HistoryBuilder(fixture, seed) for _ in range(3)]
    states = exact.weights, honest.weights, noise
    for step in range(1, recipe.steps + 1):
        inputs = xp.asarray(problem.inputs(step)[real])
        right, rough = exact.step(inputs, goal), honest.step(inputs, goal)
        if not math.isfinite(right.loss + rough.loss):
            raise InputError(
                f"{fixture.source}: even a correct run overflows {oracle.precision.name} at step {step}. "
                "Use a smaller --learning-rate or a wider --dtype."
            )
        for name, gradient in right.gradients.items():
            error = float(xp.linalg.norm(rough.gradients[name] - gradient)) / math.sqrt(gradient.size)
            noise[name] = (noise[name] ** 2 + honest.optimizer.response(name, error) ** 2) ** 0.5
        loss_noise = (
            2 / len(goal) * float(xp.linalg.norm((right.output - goal) * (rough.output - right.output)))
        )
        for history, loss, arrays in zip(
            histories, (right.loss, rough.loss, loss_noise), states, strict=True
        ):
            history.add(loss, arrays)
        progress(f"training the oracle, step {step} of {recipe.steps}")
    return Twins(*(history.finish(arrays) for history, arrays in zip(histories, states, strict=True)))
