"""Inputs derived from a fixture, the same for the targets and for the oracle."""

from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from bert_parity.fixtures.model.architecture import NormOrder
from bert_parity.fixtures.model.parameters import split_name
from bert_parity.fixtures.model.precision import Precision
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.fixtures.scenarios.generate import generate_outer_weights, random_tokens

_PROBE_SCALE = 2.0**-10
_PROBE_SEQUENCES = 6
# Every run, training step and comparison asks for these, and a word table is slow to draw.
_completed: WeakKeyDictionary[Fixture, Fixture] = WeakKeyDictionary()


def probe_fixture(fixture: Fixture, precision: Precision) -> Fixture:
    """The network with a far smaller residual stream, on the first few sequences.

    At a variance near 1 a norm's eps is lost in rounding. So the input and everything that writes to the
    stream are scaled down. What reads it is not scaled up to match, or it would magnify whatever a port
    leaves in its padded rows until no mask could hide that.
    """
    scale = np.float32(max(_PROBE_SCALE, precision.smallest_normal**0.5))  # Squares must stay clear of zero.

    def rescaled(name: str, array: np.ndarray) -> np.ndarray:
        return array if _reads_the_stream(fixture, name) else array * scale

    count = int(np.flatnonzero(fixture.lengths)[0]) + _PROBE_SEQUENCES
    return replace(
        fixture.without_embeddings(),
        weights={name: rescaled(name, array) for name, array in fixture.weights.items()},
        hidden_states=fixture.hidden_states[:count] * scale,
        mask=fixture.mask[:count],
        output_gradient=fixture.output_gradient[:count],
    )


def staged_fixture(fixture: Fixture, active: int) -> Fixture:
    """The network with all but its first `active` layers idle: they only standardise their input."""

    def staged(name: str, array: np.ndarray) -> np.ndarray:
        layer, role = split_name(name)
        if layer is None or layer < active or _reads_the_stream(fixture, name):
            return array
        return np.full_like(array, role.endswith("norm.weight"))

    weights = {name: staged(name, array) for name, array in fixture.weights.items()}
    return replace(fixture.without_embeddings(), weights=weights)


def with_embeddings(fixture: Fixture) -> Fixture:
    """The fixture with token ids, embeddings and a pooler: its own, or else generated ones."""
    if fixture.tokens and fixture.outer_weights:
        return fixture
    if fixture not in _completed:
        tokens = random_tokens(fixture.config, fixture.mask, 0)
        outer_weights = generate_outer_weights(fixture.config, 0)
        _completed[fixture] = replace(fixture, tokens=tokens, outer_weights=outer_weights)
    return _completed[fixture]


def _reads_the_stream(fixture: Fixture, parameter: str) -> bool:
    """Whether a parameter acts inside a branch, before its projection."""
    architecture = fixture.architecture
    role = architecture.owner(split_name(parameter)[1])
    return role == architecture.relative_bias or any(
        role in (*block.norms(NormOrder.PRE), *block.inputs) for block in architecture.blocks
    )
