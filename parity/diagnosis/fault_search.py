"""Searching for the known faults that explain one layer, or several that a target does not show apart."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from bert_parity.fixtures.model.families import BERT
from bert_parity.parity.core.comparison import Comparison, root_mean_square
from bert_parity.parity.core.results import Finding
from bert_parity.parity.core.tensors import FORWARD, PROBE, QKV, UNSEEN, Key, shown_as
from bert_parity.parity.diagnosis import signatures
from bert_parity.parity.diagnosis.edits import Fault, FittedFault, LayerUnderTest
from bert_parity.parity.diagnosis.evidence import Evidence, PlacedFault, failing_in
from bert_parity.parity.diagnosis.faults import KNOWN
from bert_parity.parity.diagnosis.fitting import fit, roundings

_SHRINK = 0.5  # A replay must at least halve the error, or one just over the allowance would fit by chance.
_PROGRESS = 0.9  # One that shrinks it this far may be a part of the explanation.
_EXACT = 1e-6
_MOST_UNEXPLAINED = 3
_SCORE_OPERATIONS = 600  # What one attention score costs, with its share of the softmax.

# Tensors that hold only a part of what the next steps read.
_BESIDE_OTHERS = (*QKV, "ffn.up")

UNEXPLAINED = "No known fault reproduces this difference"
_CUT_SHORT = "The search for a cause was cut short; on the tiny preset it is complete"

Failing = dict[Key, tuple[Comparison, Evidence]]


class _Attempt(NamedTuple):
    placed: PlacedFault
    share: float  # The share of the error that is left once it is replayed.
    fitted: bool = False


class _OutOfBudget(Exception):
    pass


@dataclass
class SearchState:
    """Shared by all searches of one target: the operations left in its budget, and the faults found."""

    operations: float
    found: list[PlacedFault]


class FaultSearch:
    """A greedy search of the `suspected` layers. Up to `together` faults may explain one tensor."""

    def __init__(
        self,
        evidence: Sequence[Evidence],
        suspected: Mapping[int, LayerUnderTest],
        direction: str,
        state: SearchState,
        together: int = 1,
    ) -> None:
        self._evidence, self._suspected, self._direction = evidence, suspected, direction
        self._state, self._together = state, together
        self._accepted: list[PlacedFault] = []

    def findings(self) -> list[Finding]:
        findings: list[Finding] = []
        done: set[Key] = set()
        failing = self._failing()
        while (
            failing.keys() - done and sum(finding.cause is None for finding in findings) < _MOST_UNEXPLAINED
        ):
            key = min(failing.keys() - done, key=lambda key: key.order)
            done.add(key)
            try:
                if faults := self._explain(key, failing):
                    self._accepted += faults
                    self._state.found += faults
                    findings += [finding for placed in faults for finding in _findings_of(placed, key)]
                    failing = self._failing()
                elif marked := self._signature(key, failing[key][0]):
                    return findings + marked  # Such a fault spoils all that follows.
                else:
                    findings.append(Finding(key, None, UNEXPLAINED))
            except _OutOfBudget:
                return [*findings, Finding(key, None, _CUT_SHORT)]
        return findings

    def _failing(self, *more: PlacedFault) -> Failing:
        return failing_in(self._evidence, [*self._accepted, *more], self._direction)

    def _explain(self, key: Key, before: Failing) -> list[PlacedFault]:
        """The faults whose replay makes this tensor right and no other wrong."""
        if not before[key][1].seen[key].any() and key.direction != FORWARD:
            return []  # No gradient got here, and no known fault cuts the graph.
        # Most faults are in every layer, so the ones already found come first.
        share = self._measure(key, before[key][1], [])[1]
        again = dict.fromkeys(placed._replace(layers=(key.layer,)) for placed in self._state.found)
        possible = (placed for placed in again if placed.fault.applies(self._suspected[key.layer]))
        tried = [_Attempt(placed, share(placed)) for placed in possible if self._reaches(placed, key)]
        if found := self._vanishing(key, before, [], tried):
            return found
        partial: list[PlacedFault] = []
        failing = before
        while key in failing:
            tried = list(self._try_all(key, failing[key][1], partial))
            if found := self._vanishing(key, before, partial, tried):
                return self._without_redundant(key, found)
            helping = [
                item
                for item in tried
                if not item.fitted and item.share < _PROGRESS and not KNOWN[item.placed.cause].yields
            ]
            if not helping or len(partial) + 1 == self._together:
                break
            partial.append(min(helping, key=lambda item: item.share).placed)
            failing = self._failing(*partial)
        return []

    def _vanishing(
        self, key: Key, before: Failing, partial: list[PlacedFault], tried: Sequence[_Attempt]
    ) -> list[PlacedFault]:
        """`partial` and the attempt that makes the tensor pass, unless several causes or none do."""
        passing = []
        for placed, share, _ in tried:
            if share <= _SHRINK:
                after = self._failing(*partial, placed)
                if key not in after and after.keys() <= before.keys():
                    passing.append((len(after), share, placed))
        if not passing:
            return []
        fewest, least = min(entry[:2] for entry in passing)
        best = [placed for left, share, placed in passing if left == fewest and share <= 1.5 * least + 1e-4]
        best = [placed for placed in best if not KNOWN[placed.cause].yields] or best
        # A wrong cause is worse than none.
        return [*partial, best[0]] if len({placed.cause for placed in best}) == 1 else []

    def _without_redundant(self, key: Key, faults: list[PlacedFault]) -> list[PlacedFault]:
        """Drop each guessed fault that the others already explain."""
        for placed in faults[:-1]:
            rest = [other for other in faults if other is not placed]
            faults = faults if key in self._failing(*rest) else rest
        return faults

    def _try_all(self, key: Key, evidence: Evidence, partial: list[PlacedFault]) -> Iterator[_Attempt]:
        residual, share = self._measure(key, evidence, partial)

        def try_values(cause: str, fitted_fault: FittedFault, layers: tuple[int, ...]) -> Iterator[_Attempt]:
            def at(value: float) -> PlacedFault:
                return PlacedFault(cause, fitted_fault.at(value), layers)

            left, start = min((share(at(value)), value) for value in fitted_fault.usual)
            yield _Attempt(at(start), left)
            worth_fitting = _EXACT < left < math.inf and left != 1
            value = (
                fit(lambda value: residual(at(value)), start, fitted_fault.plausible)
                if worth_fitting
                else None
            )
            if value is not None and share(at(value)) <= _SHRINK:
                yield from (
                    _Attempt(at(each), share(at(each)), True)
                    for each in roundings(value)
                    if fitted_fault.plausible(each)
                )

        for scope in self._scopes():
            for cause, known in KNOWN.items():
                for suspect in known.suspects(self._suspected[scope[0]]):
                    fault = suspect.example if isinstance(suspect, FittedFault) else suspect
                    layers = tuple(layer for layer in scope if fault.applies(self._suspected[layer]))
                    if not layers or not self._reaches(placed := PlacedFault(cause, fault, layers), key):
                        continue
                    if isinstance(suspect, FittedFault):
                        yield from try_values(cause, suspect, layers)
                    else:
                        yield _Attempt(placed, share(placed))

    def _measure(
        self, key: Key, evidence: Evidence, partial: list[PlacedFault]
    ) -> tuple[Callable[[PlacedFault], np.ndarray], Callable[[PlacedFault], float]]:
        """What one more fault leaves of the error: as an array, and as a share."""
        sample, faults = evidence.sample or evidence, [*self._accepted, *partial]

        @cache
        def error_before(whole_batch: bool) -> float:
            return root_mean_square((evidence if whole_batch else sample).residual(faults, key))

        def residual(placed: PlacedFault) -> np.ndarray:
            source = evidence if placed.fault.whole_batch else sample
            self._spend(source, placed, key)
            return source.residual([*faults, placed], key)

        def share(placed: PlacedFault) -> float:
            left, base = residual(placed), error_before(placed.fault.whole_batch)
            if not left.size or not base or not math.isfinite(error := root_mean_square(left)):
                return math.inf
            return error / base if math.isfinite(base) else 0.0

        return residual, share

    def _scopes(self) -> list[tuple[int, ...]]:
        """Where a fault is tried: in each layer alone, and in all of them."""
        layers = tuple(self._suspected)
        return [*zip(layers), layers] if len(layers) > 1 else [layers]

    def _reaches(self, placed: PlacedFault, key: Key) -> bool:
        """Whether a fault acts between the last tensor that the target shows and this one."""
        fault = placed.fault
        site = Key(placed.layers[0 if fault.direction == FORWARD else -1], fault.direction, fault.site)
        if fault.direction != key.direction or site.order > key.order:
            return False
        # Another order of the norms changes what the tensors of its layer are, and what it hands on.
        if site == key or (placed.cause == "norm-order" and key.layer - site.layer <= 1):
            return True
        architecture = self._suspected[site.layer].architecture  # The key's own layer may not be suspected.
        if key.is_parameter and architecture.is_shared(key.name):
            return True  # Every layer adds to it.
        if site.layer > key.layer + 1:  # Going backward, the layer between would have shown it.
            return False
        restarts = (
            seen for seen in self._evidence[0].seen if seen.direction == key.direction and _is_restart(seen)
        )
        if architecture.is_gated:
            restarts = (seen for seen in restarts if seen.name != "ffn.preactivation")
        return not site.is_parameter and not any(site.order <= seen.order < key.order for seen in restarts)

    def _signature(self, key: Key, comparison: Comparison) -> list[Finding]:
        if comparison.difference and comparison.difference.non_finite:
            return self._overflow(key) or [non_finite(key)]
        evidence = next((item for item in self._evidence if item.case != PROBE), None)
        if evidence is None or key not in failing_in([evidence], self._accepted, self._direction):
            return []
        dropout = signatures.matching_dropout(evidence, self._accepted, key)
        if dropout and key not in failing_in([evidence], [*self._accepted, dropout], self._direction):
            return _findings_of(dropout, key)
        sample = evidence.sample or evidence
        rounding = signatures.matching_rounding(sample, self._accepted, key, self._roundings(sample, key))
        rounding = rounding or signatures.matching_rounding(
            evidence, self._accepted, key, self._roundings(evidence, key, whole_batch=True)
        )
        return _findings_of(rounding, key) if rounding else []

    def _overflow(self, key: Key) -> list[Finding]:
        """An overflow whose replay is not finite in the very elements in which the target is not."""
        for layers in self._scopes():
            for cause in ("softmax-overflow", "norm-overflow"):
                for fault in KNOWN[cause].suspects(self._suspected[layers[0]]):
                    assert isinstance(fault, Fault)
                    placed = PlacedFault(cause, fault, layers)
                    if self._reaches(placed, key) and any(
                        signatures.spoils_the_same(evidence, [*self._accepted, placed], key)
                        for evidence in self._evidence
                    ):
                        return _findings_of(placed, key)
        return []

    def _roundings(
        self, evidence: Evidence, key: Key, whole_batch: bool = False
    ) -> Iterator[tuple[PlacedFault, float]]:
        for fault, needed in signatures.rounding_suspects(evidence.stack.oracle.fixture.architecture, key):
            for layers in self._scopes() if fault.whole_batch == whole_batch else ():
                if self._reaches(placed := PlacedFault("reduced-precision", fault, layers), key):
                    self._spend(evidence, placed, key)
                    yield placed, needed

    def _spend(self, evidence: Evidence, placed: PlacedFault, key: Key) -> None:
        stack = evidence.stack
        passes = key.layer - placed.layers[0] + 1 if key.direction == FORWARD else 3 * len(stack.layers)
        layer = stack.layers[key.layer]
        weights = sum(array.size for array in layer.weights.values())
        scores = layer.heads * sum(len(columns) ** 2 for columns in layer.columns)
        self._state.operations -= (2 * len(stack.x) * weights + _SCORE_OPERATIONS * scores) * passes
        if self._state.operations < 0:
            raise _OutOfBudget


def non_finite(key: Key) -> Finding:
    return Finding(key, "non-finite", "NaN or infinity first appears here", KNOWN["non-finite"].remedy)


def _is_restart(key: Key) -> bool:
    """Whether a replay that starts afresh from this tensor forgets all that came before it."""
    if key.direction == FORWARD:
        return key.name not in _BESIDE_OTHERS
    return key.name == "output" or any(
        key.name in (block.residual, block.norm.writes) for block in BERT.blocks
    )


def _findings_of(placed: PlacedFault, key: Key) -> list[Finding]:
    fault, remedy = placed.fault, KNOWN[placed.cause].remedy
    return [
        Finding(_shown_at(fault, layer, key), placed.cause, fault.detail, remedy, fault.setting)
        for layer in placed.layers
    ]


def _shown_at(fault: Fault, layer: int, key: Key) -> Key:
    """The first tensor that the fault changes, which the target may not have shown."""
    if fault.direction == FORWARD:
        return Key(layer, FORWARD, shown_as(fault.site))
    if layer == key.layer:
        return key
    return Key(layer, fault.direction, "input" if fault.site in UNSEEN else fault.site)
