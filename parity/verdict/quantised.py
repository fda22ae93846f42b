"""The verdict on a quantised model as it ships, and what its rounding costs. docs/shipped.md has the method.

Its other runs have the rounding taken out, and are judged like any model's. The runs here have it back in,
and may differ from those by a small multiple of what the oracle loses by rounding in the same way.
"""

import math
from dataclasses import replace

import numpy as np

from bert_parity.fixtures.model.embeddings import embed
from bert_parity.fixtures.model.precision import Quantisation
from bert_parity.parity.core.comparison import relative_error
from bert_parity.parity.core.results import LayerCost, RoundingCost
from bert_parity.parity.core.tensors import (
    CHAIN,
    EMBEDDINGS,
    FORWARD,
    ISOLATED,
    ROUNDED,
    ROUNDED_ALONE,
    ROUNDED_REPADDED,
    ROUNDED_WEIGHTS,
    Key,
)
from bert_parity.parity.core.trace import PADDING, Tensors
from bert_parity.parity.oracle.model import Oracle
from bert_parity.parity.oracle.quantised import quantised_layer
from bert_parity.parity.verdict.allowance import expect
from bert_parity.parity.verdict.judge import Judgement

# With calibrated ranges the padding has no part in any result, unless a range cuts off the mask. What it may
# change, as a share of what rounding does, leaves room for a value that rounds the other way.
_LEAK = 1 / 16


class QuantisedTrace:
    def __init__(self, oracle: Oracle, trace: Tensors) -> None:
        self._oracle, self._trace = replace(oracle, xp=np), trace
        self._scheme = Quantisation(**trace.header.quantisation)
        self._real = oracle.fixture.mask.ravel() == 1
        self._last = Key(oracle.depth - 1, FORWARD, "encoder.output")

    def judge(self, judgement: Judgement) -> RoundingCost:
        """Add a comparison for each layer alone and one for the whole model, and return what they lose."""
        for layer in range(self._oracle.depth):
            key = Key(layer, FORWARD, "output")
            if self._has(key, ISOLATED, ROUNDED_ALONE) and (x := self._input(layer)) is not None:
                self._compare(judgement, key, ISOLATED, ROUNDED_ALONE, *self._layer_runs(layer, x))
        exact, honest = self._stack_runs()
        self._compare(judgement, self._last, CHAIN, ROUNDED, exact, honest)
        if self._has(self._last, ROUNDED_REPADDED):
            nearly = exact + _LEAK * (honest - exact)
            self._compare(judgement, self._last, ROUNDED, ROUNDED_REPADDED, exact, nearly)
        return self._cost()

    def _cost(self) -> RoundingCost:
        outputs = (Key(layer, FORWARD, "output") for layer in range(self._oracle.depth))
        layers = [
            LayerCost(self._error(key, ISOLATED, ROUNDED_ALONE), self._error(key, CHAIN, ROUNDED))
            for key in outputs
        ]
        lengths = self._oracle.fixture.lengths[self._oracle.fixture.lengths > 0]
        means = (
            np.add.reduceat(self._trace.read(case, self._last).astype(np.float64), lengths.cumsum() - lengths)
            for case in (CHAIN, ROUNDED)
        )
        pooled = Key(self._oracle.depth, FORWARD, "pooler.output")
        poolers = [self._trace.read(case, pooled) for case in (CHAIN, ROUNDED) if self._has(pooled, case)]
        return RoundingCost(
            self._scheme.name,
            layers,
            self._error(self._last, CHAIN, ROUNDED) or 0.0,
            lowest_cosine(*means),
            lowest_cosine(*poolers) if len(poolers) == 2 else None,
        )

    def _compare(
        self, judgement: Judgement, key: Key, base: str, case: str, exact: np.ndarray, honest: np.ndarray
    ) -> None:
        """The run `case` may be as far from the run `base` as `honest`'s error allows."""
        value, actual = (self._trace.read(name, key).astype(np.float64) for name in (base, case))
        expected = replace(expect(exact, honest, self._oracle.precision), value=value)
        if self._scheme.static:  # A calibrated range may cut off an outlier, at any cost to that element.
            whole = (expected.allowance.rms or 0.0) * math.sqrt(value.size)
            expected = replace(expected, allowance=replace(expected.allowance, atol=whole))
        judgement.add(expected.compare(case, key, actual), actual, expected)

    def _layer_runs(self, index: int, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        exact, _ = self._oracle.layer(index, alone=True).forward(x[self._real])
        return exact, self._quantised(index, x, alone=True)[self._real]

    def _stack_runs(self) -> tuple[np.ndarray, np.ndarray]:
        fixture = self._oracle.fixture
        x = fixture.hidden_states
        if fixture.tokens and (tables := self._stored(EMBEDDINGS)):
            x = embed(fixture.tokens, {**fixture.outer_weights, **tables}, fixture.config.layer_norm_eps)
        x = x.reshape(len(self._real), -1).astype(np.float64)
        x = self._scheme.rounded(x) if self._scheme.static else x
        for index in range(self._oracle.depth):
            x = self._quantised(index, x, alone=False)
        return self._oracle.output(), x[self._real]

    def _quantised(self, index: int, x: np.ndarray, alone: bool) -> np.ndarray:
        layer = quantised_layer(self._oracle, index, self._scheme, self._stored(index), alone)
        return layer.forward(x)[0]

    def _stored(self, layer: int) -> dict[str, np.ndarray]:
        keys = (key for key in self._trace.keys(ROUNDED_WEIGHTS) if key.layer == layer)
        return {key.name: self._trace.read(ROUNDED_WEIGHTS, key) for key in keys}

    def _input(self, layer: int) -> np.ndarray | None:
        """All rows that the layer was given. Padding that the model removed has no part in its scales."""
        given, padding = Key(layer, FORWARD, "input"), Key(layer, FORWARD, PADDING)
        if not self._has(given, ROUNDED_ALONE):
            return None
        rows = self._trace.read(ROUNDED_ALONE, given).astype(np.float64)
        x = np.tile(rows[0], (len(self._real), 1))
        x[self._real] = rows
        if self._has(padding, ROUNDED_ALONE):
            x[~self._real] = self._trace.read(ROUNDED_ALONE, padding)
        return x

    def _has(self, key: Key, *cases: str) -> bool:
        return all(key in self._trace.keys(case) for case in cases)

    def _error(self, key: Key, unrounded: str, rounded: str) -> float | None:
        if not self._has(key, unrounded, rounded):
            return None
        return relative_error(self._trace.read(rounded, key), self._trace.read(unrounded, key))


def lowest_cosine(first: np.ndarray, second: np.ndarray) -> float:
    """Of two arrays' rows."""
    first, second = first.astype(np.float64), second.astype(np.float64)
    lengths = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
    return float(((first * second).sum(axis=-1) / lengths).min())
