"""What the harness needs of a shipped model. To add a format, write its `Graph` and a row in `files.py`."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType

import numpy as np

from bert_parity.fixtures.model.precision import Quantisation
from bert_parity.parity.core.trace import Header

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Input:
    """
    Attributes:
        dtype, shape: None where the model does not say. So is the size of a free axis.
        limits: The largest size of each free axis that has one.
        optional: The model can be called without it.
    """

    name: str
    dtype: np.dtype | None = None
    shape: tuple[int | None, ...] | None = None
    limits: Mapping[int, int] = field(default_factory=dict)
    optional: bool = False

    def __str__(self) -> str:
        if self.shape is None:
            return repr(self.name)
        sizes = ", ".join("any" if size is None else str(size) for size in self.shape)
        return f"{self.name!r} ({self.dtype} [{sizes}])"


class Program(ABC):
    """A model that takes named arrays and returns named arrays."""

    inputs: Sequence[Input]

    @abstractmethod
    def run(self, arrays: Arrays) -> dict[str, np.ndarray]:
        """The outputs, computed as for a user: nothing is watched, and every optimisation is on."""

    @abstractmethod
    def describe(self, header: Header) -> None:
        """Fill in the back end and its version."""


class Graph(Program):
    """A program whose steps can be watched, and cut apart.

    Attributes:
        reads: For each computed tensor, in running order, those whose values it needs. A step that needs
            only their shapes reads none.
        outputs: For each output's name, its tensor.
        constants: The stored tensors. Quantised ones have the real values that they stand for.
        steps: For each quantised constant, the distance between two neighbouring values, per element.
        quantisation: How it rounds, if it is quantised.
        private: Tensors that stand for integers, or that the harness added. None is one of the model's own.
    """

    reads: Mapping[str, Sequence[str]]
    outputs: Mapping[str, str]
    constants: Arrays
    steps: Arrays = MappingProxyType({})
    quantisation: Quantisation | None = None
    private: Collection[str] = ()

    @abstractmethod
    def tensors(self, arrays: Arrays, wanted: Collection[str], fed: Arrays) -> dict[str, np.ndarray]:
        """Those of the `wanted` tensors that hold real numbers.

        Whatever reads a tensor or a constant in `fed` gets the given value, but the computed one is returned.
        """

    def without_rounding(self, constants: Arrays) -> "Graph":
        """A quantised graph with the same steps and scales, that rounds nothing and has these constants."""
        raise NotImplementedError


def ancestors(
    reads: Mapping[str, Sequence[str]], names: Iterable[str], ends: Collection[str] = ()
) -> set[str]:
    """The tensors that `names` are computed from, and themselves. None is sought behind those in `ends`."""
    found = set(names)
    waiting = [source for name in found for source in reads.get(name, ())]
    while waiting:
        if (name := waiting.pop()) not in found and name not in ends:
            found.add(name)
            waiting += reads.get(name, ())
    return found


def is_real(value: object) -> bool:
    """Whether it is an array of floating-point numbers. NumPy gives bfloat16 the kind V."""
    return isinstance(value, np.ndarray) and value.dtype.kind in "fV"
