"""What is learnt, and how: the part of a training run that the oracle and all targets share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bert_parity.fixtures.core.errors import InputError
from bert_parity.fixtures.scenarios import draws
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.parity.core.arrays import Array, download

LEARNING_RATES = {"adamw": 1e-4, "sgd": 1e-3, "lamb": 3e-4}
BETAS = (0.9, 0.999)
# BERT's 1e-6, for a loss that is summed over about 1,000 features where BERT's would be a mean. Far less
# would blow the rounding errors of a gradient that is zero in theory up into full steps.
EPSILON = 1e-3
WEIGHT_DECAY = 0.01
MOMENTUM = 0.9
MAX_GRADIENT_NORM = 1.0  # Under LAMB.

WATCHED = 256  # Elements of each parameter that are compared at every step.
_NOISE = 0.5  # As a share of the input's size.


@dataclass(frozen=True)
class Recipe:
    steps: int = 200
    optimizer: str = "adamw"
    learning_rate: float = LEARNING_RATES["adamw"]

    def __post_init__(self) -> None:
        if self.steps < 1:
            raise InputError(f"--steps is {self.steps}. Give 1 or more.")
        if self.optimizer not in LEARNING_RATES:
            raise InputError(f"--optimizer is {self.optimizer!r}. Give one of {', '.join(LEARNING_RATES)}.")
        if not 0 < self.learning_rate < math.inf:
            raise InputError(f"--learning-rate is {self.learning_rate}. Give a finite number above 0.")


def decays_under_lamb(name: str) -> bool:
    """Whether a canonical parameter gets weight decay, and with it a step that is scaled by its norm.

    Only the two output projections do. Libraries join the others, such as Q, K and V, in different ways,
    and the norm of a joined tensor gives other steps.
    """
    return name.endswith((".attention_output.weight", ".ffn_out.weight"))


class Task:
    """Recover the fixture's input from a noisy copy.

    The noise is new at each step. One fixed batch would be learnt by heart, and near a loss of zero
    correct runs part company within a few steps.

    Attributes:
        goal: float32 [B, S, H].
        row_weights: float32 [B, S, 1]: one over the number of tokens, and 0 on padded rows.
    """

    def __init__(self, fixture: Fixture, seed: int) -> None:
        self.goal, self._seed = fixture.hidden_states, seed
        self.row_weights = (fixture.mask / fixture.mask.sum()).astype(np.float32)[..., None]
        size = math.sqrt(np.square(self.goal[fixture.mask == 1], dtype=np.float64).mean())
        self._deviation = float(np.float32(_NOISE * size))

    def inputs(self, step: int) -> np.ndarray:
        return self.goal + draws.normal(self._seed, f"step {step}", self.goal.shape, self._deviation)


def squared_error(output: Any, goal: Any, row_weights: Any) -> Any:
    """The loss, in any framework's tensors: summed over features, and averaged over real tokens."""
    difference = output - goal
    return (difference * difference * row_weights).sum()


@dataclass(frozen=True)
class History:
    """A whole run. Parameters go by their canonical names.

    Attributes:
        losses: [steps], each before its step's update.
        watched: [steps, up to WATCHED], each row after its step's update.
        final: Every element after the last step.
    """

    losses: np.ndarray
    watched: Mapping[str, np.ndarray]
    final: Mapping[str, np.ndarray]


class HistoryBuilder:
    """Collects a `History`. Whole weights at every step would be gigabytes, even for a small model."""

    def __init__(self, fixture: Fixture, seed: int) -> None:
        self._elements = watched_elements(fixture, seed)
        self._losses: list[float] = []
        self._rows: dict[str, list[np.ndarray]] = {name: [] for name in self._elements}

    def add(self, loss: float, weights: Mapping[str, Array]) -> None:
        self._losses.append(loss)
        for name, elements in self._elements.items():
            self._rows[name].append(download(weights[name].ravel()[elements]))

    def finish(self, weights: Mapping[str, Array]) -> History:
        watched = {name: np.stack(rows) for name, rows in self._rows.items()}
        return History(np.array(self._losses), watched, {name: download(weights[name]) for name in watched})


def watched_elements(fixture: Fixture, seed: int) -> dict[str, np.ndarray]:
    """Flat indices, one from each of up to WATCHED equal stretches of a parameter."""
    elements = {}
    for name, array in fixture.weights.items():
        edges = np.linspace(0, array.size, min(array.size, WATCHED) + 1).astype(np.int64)
        offsets = draws.uniform(seed, f"watched {name}", (len(edges) - 1,)) * np.diff(edges)
        elements[name] = edges[:-1] + offsets.astype(np.int64)
    return elements
