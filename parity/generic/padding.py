"""Which elements of a tensor belong to real tokens, judged by its shape alone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Sighting(NamedTuple):
    """A tensor's shape on a batch of this many sequences of this length."""

    shape: Sequence[int]
    batch: int
    length: int


class Axes(NamedTuple):
    """`batch` may have heads or tokens folded into it. Attention's scores have two `tokens`."""

    batch: int | None
    tokens: tuple[int, ...] = ()


def axes_of(*sightings: Sighting) -> Axes:
    """A second sighting, at other sizes, tells the tokens from a width that happens to equal their number."""
    alike = [item for item in sightings if len(item.shape) == len(sightings[0].shape)]
    axes = range(len(sightings[0].shape))
    batches = [axis for axis in axes if all(item.shape[axis] == item.batch for item in alike)]
    lengths = [axis for axis in axes if all(item.shape[axis] == item.length for item in alike)]
    for axis in batches:
        if axis + 1 in lengths:
            return Axes(axis, (axis + 1,))
    if 1 in batches and 0 in lengths:
        return Axes(1, (0,))
    later = tuple(axis for axis in lengths if axis)
    folded = later and all(item.shape[0] % item.batch == 0 for item in alike)
    return Axes(0, later) if 0 in batches or folded else Axes(None)


def real_elements(shape: Sequence[int], mask: np.ndarray | None, *others: Sighting) -> np.ndarray:
    """True where a tensor of this shape is compared; it broadcasts to the shape.

    A pooled row is left out if its sequence starts with padding, since poolers read the first token.
    """
    if mask is None or mask.all():
        return np.ones((), bool)
    own = Sighting(shape, *mask.shape)
    axes, ones = axes_of(own, *others), [1] * len(shape)
    if axes.batch is None:
        if shape and shape[0] == mask.size:
            return mask.reshape(-1, *ones[1:])
        return np.asarray(mask[:, 0].all())
    rows = np.repeat(mask, shape[axes.batch] // len(mask), axis=0)
    if not axes.tokens:
        return rows[:, 0].reshape(-1, *ones[1:])
    real = np.ones((), bool)
    for axis in axes.tokens:
        real = real & np.moveaxis(rows.reshape(*rows.shape, *ones[2:]), (0, 1), (axes.batch, axis))
    return real
