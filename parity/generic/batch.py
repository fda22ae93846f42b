"""A model's inputs, as arrays under the names of its arguments."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bert_parity.fixtures.model.precision import BFLOAT16
from bert_parity.fixtures.scenarios import draws
from bert_parity.parity.generic.padding import Sighting, axes_of, real_elements
from bert_parity.parity.runners.calling import mask_array


def is_float(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" or array.dtype == BFLOAT16.stored


@dataclass(frozen=True)
class Batch:
    """
    Attributes:
        arrays: In the order of the reference's arguments, the mask among them.
        constants: The arguments that are no arrays.
        real: [B, S], true for a real token. None if the inputs are not sequences.
        mask_name: The argument that says which tokens are real, and `convention`, how it says so.
        ignored: Whether the padded rows mean nothing, and so are not compared.
        limit: The longest sequence that the reference takes, as far as is known.
        fixed: A target takes sequences of this batch's length and no other.
        vocabulary, token_types: How many ids of each kind it has, or 0.
    """

    arrays: dict[str, np.ndarray]
    constants: dict[str, Any] = field(default_factory=dict)
    real: np.ndarray | None = None
    mask_name: str | None = None
    convention: str = "keep"
    ignored: bool = True
    limit: int = 512
    fixed: bool = False
    vocabulary: int = 0
    token_types: int = 0
    pad_id: int | None = None

    @property
    def compared(self) -> np.ndarray | None:
        """Where padding counts, empty sequences are still left out: attention over no key is undefined."""
        if self.real is None or self.ignored:
            return self.real
        return np.broadcast_to(self.real.any(axis=1, keepdims=True), self.real.shape)

    @property
    def size(self) -> int:
        first = self.real if self.real is not None else next(iter(self.arrays.values()))
        return len(first) if first.ndim else 0

    def sighting(self, shape: tuple[int, ...]) -> list[Sighting]:
        return [] if self.real is None else [Sighting(shape, *self.real.shape)]

    def adding(self, name: str, array: np.ndarray) -> "Batch":
        return replace(self, arrays=self.arrays | {name: array})

    def without_mask(self) -> "Batch":
        arrays = {name: array for name, array in self.arrays.items() if name != self.mask_name}
        return replace(self, arrays=arrays, mask_name=None)

    def in_convention(self, convention: str, dtype: str) -> "Batch":
        if self.mask_name is None or self.real is None:
            return self
        mask = mask_array(self.real, convention, dtype)
        mask = mask.astype(np.float32) if is_float(mask) else mask
        return replace(self.adding(self.mask_name, mask), convention=convention)

    def with_rows(self, rows: np.ndarray) -> "Batch":
        arrays = {
            name: array[rows] if array.shape[:1] == (self.size,) else array
            for name, array in self.arrays.items()
        }
        return replace(self, arrays=arrays, real=None if self.real is None else self.real[rows])

    def with_tokens(self, real: np.ndarray, seed: int, name: str) -> "Batch":
        """A batch of another shape and mask, with every position drawn from this one's real tokens."""
        assert self.real is not None
        choices = np.argwhere(self.real)
        drawn = choices[draws.integers(seed, f"{name} tokens", real.shape, 0, len(choices))]
        return self._gathered(real, drawn[..., 0], drawn[..., 1])

    def with_length(self, length: int) -> "Batch":
        """Cut short, or else padded."""
        assert self.real is not None
        sequences, tokens = np.indices((self.size, length))
        inside = tokens < self.real.shape[1]
        tokens = np.where(inside, tokens, self.real.shape[1] - 1)
        real = self.real[sequences, tokens] & (inside | (self.mask_name is None))
        return self._gathered(real, sequences, tokens)

    def _gathered(self, real: np.ndarray, sequences: np.ndarray, tokens: np.ndarray) -> "Batch":
        """Each position holds what this batch has at the given sequence and token."""
        arrays = {}
        for argument, array in self.arrays.items():
            axes = axes_of(*self.sighting(array.shape))
            if argument == self.mask_name:
                arrays[argument] = self._mask_for(real)
            elif argument == "position_ids":
                counted = array.min() + np.arange(real.shape[1], dtype=array.dtype)
                arrays[argument] = np.tile(counted, (len(real), 1))
            elif axes.batch is None or array.shape[axes.batch] != self.size:
                arrays[argument] = array
            elif len(axes.tokens) == 1:
                places = (axes.batch, axes.tokens[0])
                picked = np.moveaxis(array, places, (0, 1))[sequences, tokens]
                arrays[argument] = np.ascontiguousarray(np.moveaxis(picked, (0, 1), places))
            else:
                arrays[argument] = array[sequences[:, 0]]
        return replace(self, arrays=arrays, real=real)

    def other(self, seed: int) -> "Batch":
        """Other data in the same shapes."""
        if self.real is not None:
            return self.with_tokens(np.roll(self.real, 1, 0), seed, "other")
        rolled = {name: np.roll(array, 1, range(array.ndim)) for name, array in self.arrays.items()}
        return replace(self, arrays=rolled)

    def redrawn(self, seed: int, padding: bool) -> "Batch":
        """With something else at the padded positions, or else at the real ones."""
        assert self.real is not None
        drawn, arrays = self.with_tokens(self.real, seed, "padding").arrays, dict(self.arrays)
        for name, array in self.arrays.items():
            axes = axes_of(*self.sighting(array.shape))
            if name not in (self.mask_name, "position_ids") and len(axes.tokens) == 1:
                arrays[name] = np.where(real_elements(array.shape, self.real) == padding, array, drawn[name])
        return replace(self, arrays=arrays)

    def _mask_for(self, real: np.ndarray) -> np.ndarray:
        """With the dtype, the rank and the two values of this batch's mask."""
        assert self.mask_name is not None and self.real is not None
        own = self.arrays[self.mask_name]
        flat, usual = own.reshape(self.real.shape), mask_array(np.zeros((1, 1)), self.convention, "float16")
        padding = usual.item() if self.real.all() else flat[~self.real][0]
        mask = np.where(real, flat[self.real][0], padding).astype(own.dtype)
        return mask.reshape(len(real), *own.shape[1:-1], real.shape[1])
