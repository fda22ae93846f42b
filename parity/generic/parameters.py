"""A model's parameters and buffers, and how values cross from one model's to another's."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from bert_parity.fixtures.scenarios import draws
from bert_parity.parity.core.arrays import cast
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.generic.batch import is_float
from bert_parity.parity.runners.framework import Framework, Module, Tensor

_KINDS = {
    "bias": r"(.*_)?(bias|beta|b|shift)",
    "mean": r"(running)?_mean",
    "variance": r"running_var|_variance",
}


@dataclass
class Slot:
    """One tensor of a model's state.

    Attributes:
        names: Every path to it: several if it is tied.
        learned: It is a parameter, and not a buffer. `trainable` says that it gets a gradient.
        saved: A checkpoint would hold it.
        transposed: Whether a matrix is [in, out]. None if its module does not tell.
    """

    names: list[str]
    shape: list[int]
    learned: bool = True
    trainable: bool = True
    saved: bool = True
    transposed: bool | None = None

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def kind_of(name: str) -> str:
    """A weight, or what goes with one: a bias, or a batch norm's mean or variance."""
    last = name.rpartition(".")[2]
    return next((kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, last)), "weight")


def state_of(framework: Framework, model: Module) -> tuple[list[Slot], dict[str, Tensor]]:
    """The slots in the order of their declaration, and the tensor of each by its first name."""
    slots: dict[int, Slot] = {}
    tensors: dict[str, Tensor] = {}
    for path, module in framework.modules(model):
        own = [(name, item, True, True) for name, item in module._parameters.items() if item is not None]
        own += [(name, item, False, saved) for name, item, saved in framework.buffers(module)]
        for last, tensor, learned, saved in own:
            name = f"{path}.{last}".lstrip(".")
            if id(tensor) in slots:
                slots[id(tensor)].names.append(name)
                continue
            trainable = learned and framework.is_differentiable(tensor)
            learned &= trainable or kind_of(name) not in ("mean", "variance")  # Paddle's are parameters.
            layout = framework.stores_transposed(module)
            slots[id(tensor)] = Slot([name], list(tensor.shape), learned, trainable, saved, layout)
            tensors[name] = tensor
    return list(slots.values()), tensors


def rounded(array: np.ndarray, dtype: str) -> np.ndarray:
    return np.asarray(cast(cast(array, dtype), "float32")) if is_float(array) else array


def stirred(slot: Slot, array: np.ndarray, settings: Settings) -> np.ndarray:
    """Fresh models have biases of 0, gains of 1 and small matrices, all of which hide faults."""
    if not is_float(array) or not array.size or not (slot.learned or kind_of(slot.name) != "weight"):
        return array
    return rounded(_with_noise(slot, array, settings.seed), settings.dtype)


def _with_noise(slot: Slot, array: np.ndarray, seed: int) -> np.ndarray:
    values, noise = array.astype(np.float32), draws.normal(seed, f"stirred {slot.name}", array.shape)
    if kind_of(slot.name) == "variance":
        return values * np.exp(0.2 * noise)
    if sum(size > 1 for size in array.shape) < 2:
        return values + 0.15 * noise
    inputs = array.shape[0] if slot.transposed else array.size // array.shape[0]
    lacking = math.sqrt(max(1 / inputs - float(np.mean(values**2)), 0.0))
    # An embedding's padding row stays 0, since Paddle returns 0 for it whatever it holds.
    blank = ~values.any(axis=-1, keepdims=True) & values.any()
    return np.where(blank, values, values + np.float32(lacking) * noise)


@dataclass(frozen=True)
class Piece:
    """A slot, or one of the three projections that a fused one holds side by side.

    Attributes:
        name: What it is paired by; for a part, the name that it would have alone.
    """

    slot: Slot = field(compare=False)
    name: str
    part: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.slot.shape)
        if self.part is not None:
            shape[self._axis] //= 3
        return tuple(shape)

    @property
    def index(self) -> tuple[slice, ...]:
        if self.part is None:
            return ()
        width = self.shape[self._axis]
        return (*[slice(None)] * self._axis, slice(self.part * width, (self.part + 1) * width))

    @property
    def _axis(self) -> int:
        return int(np.argmax(self.slot.shape))

    def __str__(self) -> str:
        return self.slot.name if self.part is None else f"part {self.part + 1} of {self.slot.name}"


@dataclass(frozen=True)
class Link:
    """The same values in both models. `how` is "mapping", "name", "value" or "order"."""

    reference: Piece
    target: Piece
    how: str
    transposed: bool = False


def carried(
    links: Sequence[Link], read: Callable[[str], np.ndarray], to_target: bool
) -> Iterator[tuple[str, np.ndarray]]:
    """The arrays of one model's slots, put together from the other's, which `read` gives by name."""
    sources: Mapping[str, list[tuple[Piece, Piece, bool]]] = defaultdict(list)
    for link in links:
        source, destination = (link.reference, link.target) if to_target else (link.target, link.reference)
        sources[destination.slot.name].append((source, destination, link.transposed))
    for name, pieces in sources.items():
        whole = None
        for source, destination, transposed in reversed(pieces):  # Of two for one place, the first counts.
            values = np.asarray(read(source.slot.name)[source.index])
            whole = np.zeros(destination.slot.shape, values.dtype) if whole is None else whole
            whole[destination.index] = (values.T if transposed else values).reshape(destination.shape)
        assert whole is not None
        yield name, whole
