"""Telling a shipped model's outputs apart, and fitting a batch to a model whose shape is fixed."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from bert_parity.fixtures.scenarios.batches import rearranged
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.parity.runners.rows import Arrangements
from bert_parity.parity.runners.shipped.program import Arrays, is_real
from bert_parity.parity.runners.spec import WrongShape

_HIDDEN = r"last_hidden_states?|token_embeddings|sequence_output"


def hidden_names(results: Arrays, fixture: Fixture) -> list[str]:
    """The outputs that could be the last hidden states: the one named so, or all of that shape."""
    shapes = (fixture.hidden_states.shape, (int(fixture.mask.sum()), fixture.config.hidden_size))
    names = next(filter(None, (_shaped(results, [shape]) for shape in shapes)), [])
    return [name for name in names if re.fullmatch(_HIDDEN, name)] or names


def no_hidden_states(results: Arrays, fixture: Fixture) -> WrongShape:
    found = ", ".join(f"{name} as {array.dtype} {list(array.shape)}" for name, array in results.items())
    return WrongShape(
        f"The model returned {found or 'no array'}. This checkpoint's hidden states are "
        f"{list(fixture.hidden_states.shape)}: check that the two belong together."
    )


def real_rows(hidden: np.ndarray, fixture: Fixture) -> np.ndarray:
    arrangement = Arrangements(fixture.mask).of(hidden.shape)
    assert arrangement is not None
    return arrangement.real(hidden)


def vector_names(results: Arrays, fixture: Fixture) -> list[str]:
    """The outputs with one vector of the model's width for each sequence."""
    batch, _, width = shape = fixture.hidden_states.shape
    return _shaped(results, list({(batch, width), (batch, 1, width)} - {shape}))


def layer_edges(results: Arrays, fixture: Fixture) -> list[str]:
    """The items of a returned list that has each layer's output, and perhaps first the embeddings'."""
    lists: dict[str, list[str]] = {}
    for name in _shaped(results, [fixture.hidden_states.shape]):
        lists.setdefault(name.rpartition(".")[0], []).append(name)
    depth = fixture.config.num_hidden_layers
    return next((names for owner, names in lists.items() if owner and len(names) - depth in (0, 1)), [])


def _shaped(results: Arrays, shapes: Sequence[tuple[int, ...]]) -> list[str]:
    return [name for name, array in results.items() if is_real(array) and array.shape in shapes]


def pieces(fixture: Fixture, batch: int | None, length: int | None) -> Iterator[Fixture]:
    """The batch, padded and split to a fixed shape. Nothing if it has that shape, or is too long."""
    own_batch, own_length = fixture.mask.shape
    batch, length = batch or own_batch, length or own_length
    if (batch, length) == fixture.mask.shape or length < own_length:
        return
    columns = np.arange(length)
    for start in range(0, own_batch, batch):
        sequences, kept = np.arange(start, start + batch) % own_batch, columns.clip(max=own_length - 1)
        mask = fixture.mask[sequences][:, kept] * (columns < own_length)
        if not mask.any():  # A fixture needs a real token. No row of this piece is compared.
            mask[:, 0] = 1
        yield rearranged(fixture, sequences, kept, mask)


def joined(results: Sequence[Arrays], fixed: tuple[int, ...], own: tuple[int, ...]) -> dict[str, np.ndarray]:
    """The outputs for the whole batch, from those for its `pieces`. The two shapes are their masks'."""
    whole = {
        name: np.concatenate([result[name] for result in results])[: own[0]]
        for name, array in results[0].items()
        if array.shape[:1] == fixed[:1]
    }
    return {
        name: array[:, : own[1]] if array.ndim == 3 and array.shape[1] == fixed[1] else array
        for name, array in whole.items()
    }
