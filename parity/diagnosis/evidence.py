"""What a target recorded of some layers, and the oracle run with faults in step with it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from bert_parity.parity.core.arrays import Array, upload
from bert_parity.parity.core.comparison import Comparison
from bert_parity.parity.core.tensors import BACKWARD, FORWARD, ISOLATED, UNSEEN, Key
from bert_parity.parity.core.trace import PADDING, Header, Tensors, layer_gradient, layer_input
from bert_parity.parity.diagnosis.edits import Fault
from bert_parity.parity.diagnosis.faulty_layer import FaultyLayer
from bert_parity.parity.oracle.layer import Masks, Saved
from bert_parity.parity.oracle.model import Oracle
from bert_parity.parity.verdict.allowance import expect_in_layer, for_target


class PlacedFault(NamedTuple):
    """A known fault in some layers."""

    cause: str
    fault: Fault
    layers: tuple[int, ...]


@dataclass(frozen=True)
class Stack:
    """Consecutive layers of the oracle on some sequences. `real` marks the rows that are not padding."""

    oracle: Oracle
    layers: Mapping[int, FaultyLayer]
    x: np.ndarray
    dy: np.ndarray | None
    real: np.ndarray

    @classmethod
    def of_batch(cls, oracle: Oracle, backward: bool) -> "Stack":
        """Every layer, on all rows of the fixture's batch."""
        fixture = oracle.fixture
        x, dy = (
            oracle.given(array).reshape(fixture.mask.size, -1)
            for array in (fixture.hidden_states, fixture.output_gradient)
        )
        return cls.over(oracle, range(oracle.depth), range(len(fixture.mask)), x, dy if backward else None)

    @classmethod
    def over(
        cls,
        oracle: Oracle,
        layers: Sequence[int],
        sequences: Sequence[int],
        x: Array,
        dy: Array | None,
        alone: bool = False,
    ) -> "Stack":
        """`x` and `dy` have the real rows of these sequences, or all of their rows.

        `alone` leaves out the model's final norm.
        """
        mask = oracle.fixture.mask == 1
        chosen = mask[list(sequences)]
        present = np.ones_like(chosen) if len(x) == chosen.size else chosen

        def built(index: int) -> FaultyLayer:
            layer = oracle.layer(index, sequences, alone)
            masks = _padded_masks(layer.masks, chosen) if layer.masks and present.all() else layer.masks
            layer = replace(layer, columns=[np.flatnonzero(row) for row in present], masks=masks)
            return FaultyLayer(**vars(layer), mask=mask, sequences=list(map(int, sequences)))

        return cls(oracle, {index: built(index) for index in layers}, x, dy, chosen[present])

    def run(
        self, faults: Sequence[PlacedFault], forced: Mapping[Key, Array], honest: bool = False
    ) -> dict[Key, Array]:
        """Every tensor's real rows. The computation goes on from each value that is in `forced`."""
        results: dict[Key, Array] = {}
        dtype, steps = np.float32 if honest else np.float64, []
        x = self.x.astype(dtype)
        for index in self.layers:
            layer = self.faulty(index, faults, forced, results, honest)
            x, saved = layer.forward(x)
            steps.append((layer, saved))
        if self.dy is not None:
            gradient = self.dy.astype(dtype)
            for layer, saved in reversed(steps):
                gradient = layer.backward(saved, gradient)
        return results

    def saved_by(self, wanted: int, honest: bool) -> Saved:
        """What one layer keeps for its backward pass, with no faults."""
        x = self.x.astype(np.float32 if honest else np.float64)
        for index in range(wanted + 1):
            x, saved = self.faulty(index, [], {}, {}, honest).forward(x)
        return saved

    def faulty(
        self,
        index: int,
        faults: Sequence[PlacedFault],
        forced: Mapping[Key, Array],
        results: dict[Key, Array],
        honest: bool = False,
    ) -> FaultyLayer:
        """One layer, which puts what it computes into `results`."""
        architecture = self.oracle.fixture.architecture

        def tap(direction: str, name: str, value: Array) -> Array:
            if name in UNSEEN:
                return value
            key = Key(index, direction, name)
            if architecture.is_shared(name):
                key = key._replace(layer=architecture.layer_holding(name, index))
                value = layer.arithmetic.rounded(results.get(key, 0) + value)
            results[key] = value if key.is_parameter else value[self.real]
            if key in forced and not key.is_parameter:
                value = value.copy()
                value[self.real] = forced[key]
            return value

        layer = replace(self.oracle.honest(self.layers[index]) if honest else self.layers[index], tap=tap)
        for placed in faults:
            layer = placed.fault.edit(layer) if index in placed.layers else layer
        return layer


@dataclass(frozen=True)
class Evidence:
    """What a target showed of some layers, given their input.

    Each step of a replay starts from the target's own tensors, so it is judged apart from the steps before.
    """

    case: str
    header: Header
    stack: Stack
    seen: Mapping[Key, np.ndarray]
    beside_padding: np.ndarray  # For each real row, whether its sequence has padding.
    sample: "Evidence | None" = None  # The same on fewer sequences, to screen many suspects quickly.
    _inputs: dict[tuple[object, ...], Array] = field(default_factory=dict, init=False)

    @classmethod
    def of(
        cls,
        oracle: Oracle,
        trace: Tensors,
        case: str,
        layers: Sequence[int],
        sequences: Sequence[int],
        direction: str,
    ) -> "Evidence | None":
        """None if the layers' input or gradient is missing or not finite."""
        mask = oracle.fixture.mask == 1
        chosen = np.isin(np.arange(len(mask)), sequences)
        rows = np.repeat(chosen, mask.sum(axis=1))

        def usable(array: np.ndarray | None) -> np.ndarray | None:
            fits = array is not None and array.shape == (len(rows), oracle.fixture.config.hidden_size)
            picked = upload(array[rows], np) if array is not None and fits else None
            return picked if picked is not None and np.isfinite(picked).all() else None

        x = layer_input(trace, case, layers[0])
        x = usable(oracle.real_rows(oracle.fixture.hidden_states) if x is None and layers[0] == 0 else x)
        dy, architecture = None, oracle.fixture.architecture
        has_final_norm = bool(architecture.final_norm) and case != ISOLATED and layers[-1] == oracle.depth - 1
        if direction == BACKWARD:
            dy = None if has_final_norm else layer_gradient(trace, case, layers[-1])
            last = dy is None and layers[-1] == oracle.depth - 1
            dy = usable(oracle.real_rows(oracle.fixture.output_gradient) if last else dy)
        if x is None or (direction == BACKWARD and dy is None):
            return None
        if direction == FORWARD:
            x = _with_padding(oracle, trace, case, layers[0], chosen, x)
        seen = {}
        for key, stored in _shown(trace, case, layers, direction, has_final_norm).items():
            if not key.is_parameter:
                seen[key] = upload(trace.read(case, stored)[rows], np)
            elif chosen.all() and (len(layers) == oracle.depth or not architecture.is_shared(key.name)):
                seen[key] = upload(trace.read(case, stored), np)
        beside_padding = np.repeat(~mask[chosen].all(axis=1), mask[chosen].sum(axis=1))
        stack = Stack.over(oracle, layers, sequences, x, dy, alone=not has_final_norm)
        return cls(case, trace.header, stack, seen, beside_padding)

    def without_inner_tensors(self) -> "Evidence":
        outer = {
            key: array
            for key, array in self.seen.items()
            if key.is_parameter or key.name in ("input", "output", "encoder.output")
        }
        return replace(self, seen=outer, sample=self.sample and self.sample.without_inner_tensors())

    def residual(self, faults: Sequence[PlacedFault], key: Key) -> np.ndarray:
        """What the target has, less what the oracle has with these faults."""
        rows = self._rows(faults, key)
        return self.seen[key][rows] - self.replayed(faults, key)[rows]

    def replayed(self, faults: Sequence[PlacedFault], key: Key) -> np.ndarray:
        if key.direction == BACKWARD:
            return self.stack.run(faults, self.seen)[key]
        results: dict[Key, Array] = {}
        self.stack.faulty(key.layer, faults, self.seen, results).forward(self._input(key.layer, faults))
        return results[key]

    def _input(self, index: int, faults: Sequence[PlacedFault]) -> Array:
        """A layer's input. It is kept unless the last fault, the one on trial, has a part in it."""
        if index - 1 not in self.stack.layers:
            return self.stack.x.astype(np.float64)
        earlier = [placed for placed in faults if placed.layers[0] < index]
        if (x := self._inputs.get(name := (index, *earlier))) is None:
            x, _ = self.stack.faulty(index - 1, faults, self.seen, {}).forward(self._input(index - 1, faults))
            if not earlier or earlier[-1] is not faults[-1]:
                self._inputs[name] = x
        return x

    def judge(self, faults: Sequence[PlacedFault], direction: str) -> dict[Key, Comparison]:
        exact, honest = (self.stack.run(faults, self.seen, honest) for honest in (False, True))
        comparisons = {}
        for key, actual in self.seen.items():
            rows = self._rows(faults, key)
            if key.direction == direction and key in exact and actual[rows].size:
                values = exact | {key: exact[key][rows]}
                precision, architecture = (
                    self.stack.oracle.precision,
                    self.stack.layers[key.layer].architecture,
                )
                expected = expect_in_layer(key, values, honest[key][rows], precision, {}, architecture)
                tokens, fixture = len(self.beside_padding), self.stack.oracle.fixture
                expected = for_target(expected, key, self.header, tokens, fixture)
                comparisons[key] = expected.compare(self.case, key, actual[rows])
        return comparisons

    def _rows(self, faults: Sequence[PlacedFault], key: Key) -> np.ndarray | slice:
        narrow = any(placed.fault.padded_only for placed in faults) and not key.is_parameter
        return self.beside_padding if narrow else slice(None)


def failing_in(
    evidence: Sequence[Evidence], faults: Sequence[PlacedFault], direction: str
) -> dict[Key, tuple[Comparison, Evidence]]:
    """Each tensor that is wrong even with these faults, and where it is most wrong."""
    worst: dict[Key, tuple[Comparison, Evidence]] = {}
    for item in evidence:
        for key, comparison in item.judge(faults, direction).items():
            if not comparison.passed and (key not in worst or comparison.ratio > worst[key][0].ratio):
                worst[key] = comparison, item
    return worst


def few_sequences(mask: np.ndarray, rows: int, including: int | None = None) -> list[int]:
    """Enough of a batch to show a fault: the given sequence, one that is half padding, and what fits."""
    lengths = mask.sum(axis=1)
    padded = sorted(
        np.flatnonzero((lengths > 0) & (lengths < mask.shape[1])),
        key=lambda index: abs(2 * lengths[index] - mask.shape[1]),
    )
    wanted: list[Array] = [*([] if including is None else [including]), *padded[:1], *np.flatnonzero(lengths)]
    return sorted(list(dict.fromkeys(map(int, wanted)))[: max(2, rows // mask.shape[1])])


def _shown(
    trace: Tensors, case: str, layers: Sequence[int], direction: str, has_final_norm: bool
) -> dict[Key, Key]:
    """The tensors that these layers computed, as a map from the oracle's key to the trace's."""
    last = "encoder.output" if has_final_norm else "output"
    given = {Key(layers[0], FORWARD, "input"), Key(layers[-1], BACKWARD, last)}
    keys = {
        key
        for key in trace.keys(case) - given
        if key.layer in layers and key.direction in (FORWARD, direction)
    }
    shown = {
        key: key
        for key in keys
        if key.name == last or not key.name.startswith(("encoder.", "extra.", PADDING))
    }
    if (entry := Key(0, BACKWARD, "encoder.input")) in keys:
        shown.setdefault(entry._replace(name="input"), entry)
    return shown


def _with_padding(
    oracle: Oracle, trace: Tensors, case: str, layer: int, chosen: np.ndarray, x: np.ndarray
) -> np.ndarray:
    """All rows of the chosen sequences, if the padded ones are known: a wrong mask lets them in."""
    mask, key = oracle.fixture.mask == 1, Key(layer, FORWARD, PADDING)
    if key in trace.keys(case):
        padding = upload(trace.read(case, key), np)[np.repeat(chosen, (~mask).sum(axis=1))]
    elif layer == 0:
        padding = oracle.given(oracle.fixture.hidden_states[chosen][~mask[chosen]])
    else:
        return x
    if not np.isfinite(padding).all():
        return x
    everything, real = np.empty((len(x) + len(padding), x.shape[1]), x.dtype), mask[chosen].ravel()
    everything[real], everything[~real] = x, padding
    return everything


def _padded_masks(masks: Masks, real: np.ndarray) -> Masks:
    def rows(keep: Array) -> Array:
        spread = np.ones((real.size, keep.shape[1]), bool)
        spread[real.ravel()] = keep
        return spread

    def square(keep: Array, positions: np.ndarray) -> Array:
        if keep is None:  # An empty sequence.
            return True
        spread = np.ones((len(keep), len(positions), len(positions)), bool)
        spread[:, np.outer(positions, positions)] = keep.reshape(len(keep), -1)
        return spread

    attention = [square(keep, positions) for keep, positions in zip(masks.attention, real, strict=True)]
    return Masks(attention, {site: rows(keep) for site, keep in masks.branches.items()}, masks.scale)
