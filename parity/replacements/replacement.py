"""What the check needs to know of a module. To add one, subclass `Replacement` and list it in table.py."""

import importlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import numpy as np

from bert_parity.fixtures.core.errors import InputError
from bert_parity.fixtures.model.precision import PRECISIONS
from bert_parity.fixtures.scenarios import draws
from bert_parity.parity.core.arrays import Array, cast, round_to, upload
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.oracle.arithmetic import Exact
from bert_parity.parity.runners.framework import Framework, Tensor

Arrays = dict[str, np.ndarray]
"""Results are named "direction/tensor". Those in SEEDED and TIMING are not the oracle's."""

SEEDED, TIMING = "seeded", "timing"


@dataclass
class OracleResults:
    """The oracle's results. `terms` holds, for a sum that may cancel, the rows that were added."""

    values: dict[str, Array] = field(default_factory=dict)
    terms: dict[str, Array] = field(default_factory=dict)


class Trial(NamedTuple):
    """One target's run. It is `plain` framework code, or ours, or a user's `stand_in` for ours."""

    framework: Framework
    settings: Settings
    given: Arrays
    plain: bool = False
    stand_in: Callable[..., Any] | None = None

    def ours(self, module: str = "") -> Any:
        return importlib.import_module(f"bert_parity.encoders.{_PACKAGES[self.framework.name]}{module}")

    def tensor(self, name: str, differentiable: bool = False) -> Tensor:
        array = self.given[name]
        stored = cast(array, self.settings.dtype) if array.dtype.kind == "f" else array
        return self.framework.tensor(stored, differentiable)

    def gradients(self, output: Tensor, leaves: Mapping[str, Tensor]) -> Arrays:
        """Those that exist, from the given "upstream" gradient."""
        self.framework.backward([output], [self.tensor("upstream")])
        return {
            name: self.framework.array(leaf.grad) for name, leaf in leaves.items() if leaf.grad is not None
        }


_LEAST_WIDTH = 12
_PACKAGES = {"torch": "pytorch", "paddle": "paddle"}


@dataclass(frozen=True)
class Replacement(ABC):
    """Its fields are its options on the command line."""

    name: ClassVar[str]

    batch: int = 3
    length: int = 24
    heads: int = 4
    head_size: int = 32

    def __post_init__(self) -> None:
        for item in fields(self):
            value = getattr(self, item.name)
            if type(value) is int and value < 1:
                raise InputError(f"--{item.name.replace('_', '-')} is {value}. Give 1 or more.")

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    def require_measurable(self) -> None:
        """An allowance is a statistic of one honest run, which a handful of numbers cannot give."""
        if self.width < _LEAST_WIDTH:
            raise InputError(
                f"{self.heads} heads of {self.head_size} are too few numbers to measure an allowance from. "
                f"Give --heads and --head-size a product of at least {_LEAST_WIDTH}."
            )

    @abstractmethod
    def elements(self) -> int:
        """Roughly how many numbers the inputs, the weights and the results hold."""

    @abstractmethod
    def inputs(self, settings: Settings, xp: ModuleType) -> Arrays:
        """What every target and the oracle are given. Floats are rounded to the tested dtype on use."""

    @abstractmethod
    def truth(self, given: Mapping[str, Array], arithmetic: Exact, settings: Settings) -> OracleResults: ...

    @abstractmethod
    def run(self, trial: Trial) -> Arrays: ...

    @abstractmethod
    def not_checked(self, settings: Settings) -> list[str]: ...


def for_oracle(given: Arrays, arithmetic: Exact, dtype: str, xp: ModuleType) -> dict[str, Array]:
    """Floats as the targets receive them, in the arithmetic's dtype. The others stay on the host."""
    return {
        name: round_to(upload(array, xp), PRECISIONS[dtype]).astype(arithmetic.dtype)
        if array.dtype.kind == "f"
        else array
        for name, array in given.items()
    }


def draw_parameter(
    seed: int, name: str, shape: tuple[int, ...], fan_in: int, gain: bool = False
) -> np.ndarray:
    """Matrices keep their input's size, so that a bias or a gain shows beside them."""
    if len(shape) == 2:
        return draws.normal(seed, name, shape, 1 / math.sqrt(fan_in))
    return draws.normal(seed, name, shape, 0.25) + np.float32(gain)


def require_keys(count: int) -> None:
    if count < 2:
        raise InputError("With one key, attention has nothing to choose. Give a length of 2 or more.")


def draw_lengths(seed: int, batch: int, longest: int) -> np.ndarray:
    """Uneven lengths. With two sequences or more, the last is full and the first is not."""
    lengths = draws.integers(seed, "lengths", (batch,), 1, longest + 1)
    lengths[-1], lengths[0] = longest, (2 * longest + 1) // 3
    return lengths.astype(np.int32)
