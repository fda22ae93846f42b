"""Finding the first module whose input is right and whose output is wrong.

Going backward, a module's input is the gradient at its output, and its outputs are the gradients of its
inputs and parameters. Modules are paired by the parameters that they hold, else by what they compute.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache

import numpy as np

from bert_parity.fixtures.model.precision import Precision
from bert_parity.parity.core.comparison import Comparison
from bert_parity.parity.core.tensors import BACKWARD, FORWARD, Key
from bert_parity.parity.core.trace import Tensors
from bert_parity.parity.generic.expectations import Expectations
from bert_parity.parity.generic.subject import INPUT, OUTPUT
from bert_parity.parity.generic.survey import case_of
from bert_parity.parity.generic.watching import ModuleCall

# Two modules that split the work differently are much further apart than this, relative to their size.
_NEAR_MISS = 1e-3


@dataclass(frozen=True)
class Place:
    """A call of the target's, the path of the reference's counterpart, and the tensor that it got wrong."""

    call: ModuleCall
    counterpart: str
    comparison: Comparison

    @property
    def is_near_miss(self) -> bool:
        return self.comparison.relative_error < _NEAR_MISS


class Placer:
    """One trial of both models. `shared` has the target's names for each of the reference's parameters."""

    def __init__(
        self,
        reference: Tensors,
        target: Tensors,
        trial: str,
        shared: Mapping[str, Sequence[str]],
        precision: Precision,
    ) -> None:
        self._target, self._trial, self._case = target, trial, case_of(trial, inner=True)
        self._expected, self._shared = Expectations(reference, self._case, precision), shared
        self._theirs, self.calls = (
            [ModuleCall(**call) for call in trace.header.details["calls"].get(trial, ())]
            for trace in (reference, target)
        )
        aliases = reference.header.details["names"]
        self._their_holdings = _holdings({name: aliases[name] for name in shared})
        self._our_holdings = _holdings(shared)
        self._read = lru_cache(maxsize=64)(lambda key: target.read(self._case, key))
        self._value = lru_cache(maxsize=64)(self._expected.value)
        self._compare = cache(self._compared)
        self._counterpart = cache(self._paired)

    def forward(self, outputs_pass: bool) -> Place | None:
        """Where the model's outputs pass, only a near miss is a fault."""
        for call in sorted(self.calls, key=lambda call: call.end):
            if (place := self._fault(call, FORWARD)) is None:
                continue
            # A difference that is gone by the end of an enclosing module was one of convention.
            undone = outputs_pass or any(self._is_right(outer) for outer in self.calls if outer.holds(call))
            if place.is_near_miss or not undone:
                return self._narrowed(place, FORWARD)
        return None

    def backward(self, wrong: Mapping[str, Comparison]) -> Place | None:
        """`wrong` has the parameters whose gradients failed, by the reference's names."""
        blamed: dict[str, Comparison] = {}
        for name, comparison in wrong.items():
            users = {self.user_of(own) for own in self._shared.get(name, ())}
            if all(self._sources_agree(call, BACKWARD) for call in self.calls if call.path in users):
                blamed |= dict.fromkeys(users, comparison)
        for call in reversed(self.calls):
            if (counterpart := self._counterpart(call)) and call.path in blamed:
                return Place(call, counterpart.path, blamed[call.path])
            if self._is_right(call) and (place := self._fault(call, BACKWARD)):
                return self._narrowed(place, BACKWARD)
        return self._around_a_wrong_gradient()

    def _around_a_wrong_gradient(self) -> Place | None:
        """A module that takes ids has no input gradient, so its fault shows only at a module inside it."""
        for call in sorted(self.calls, key=lambda call: -call.end):
            counterpart = self._counterpart(call)
            wrong = counterpart and self._wrong(_sources(counterpart, BACKWARD), _sources(call, BACKWARD))
            around = [outer for outer in self.calls if outer.holds(call) and self._counterpart(outer)]
            if wrong and around and (theirs := self._counterpart(around[-1])):
                return Place(around[-1], theirs.path, wrong[0])
        return None

    def user_of(self, parameter: str) -> str:
        """The innermost module above one of the target's parameters that was called."""
        paths = {call.path for call in self.calls}
        return next((path for path in _ancestors(parameter) if path in paths), "")

    def _fault(self, call: ModuleCall, direction: str) -> Place | None:
        counterpart = self._counterpart(call)
        if counterpart is None:
            return None
        for key in self._informative(_results(counterpart, direction)):
            nearest = self._nearest(key, _results(call, direction))
            if not nearest or nearest.passed or not self._sources_agree(call, direction):
                continue
            given = self._nearest(key, _sources(call, direction))
            passes_on = call.path == counterpart.path and given and given.passed  # As dropout does.
            if direction == BACKWARD or passes_on or not self._appears_after(key, call):
                return Place(call, counterpart.path, nearest)
        return None

    def _is_right(self, call: ModuleCall) -> bool:
        counterpart = self._counterpart(call)
        keys = self._informative(counterpart.keys(FORWARD, OUTPUT)) if counterpart else ()
        found = [item for key in keys if (item := self._nearest(key, call.keys(FORWARD, OUTPUT)))]
        return bool(found) and all(item.passed for item in found)

    def _sources_agree(self, call: ModuleCall, direction: str) -> bool:
        counterpart = self._counterpart(call)
        return not (counterpart and self._wrong(_sources(counterpart, direction), _sources(call, direction)))

    def _wrong(self, theirs: Sequence[Key], ours: Sequence[Key]) -> list[Comparison]:
        found = (self._nearest(key, ours) for key in self._informative(theirs))
        return [item for item in found if item and not item.passed]

    def _appears_after(self, key: Key, call: ModuleCall) -> bool:
        """Whether the target computes this tensor of the reference's after all, only later."""
        later = [own for other in self.calls if other.end > call.end for own in other.keys(FORWARD, OUTPUT)]
        later += [own for other in self.calls if other.start > call.end for own in other.keys(FORWARD, INPUT)]
        return any((found := self._compare(key, own)) and found.passed for own in later)

    def _narrowed(self, place: Place, direction: str) -> Place:
        """To a module inside it that has no counterpart, such as an activation that is a function there."""
        inside = [call for call in self.calls if place.call.holds(call)]
        wrong = [place.comparison]
        for call in inside:
            if counterpart := self._counterpart(call):
                wrong += self._wrong(_sources(counterpart, direction), _sources(call, direction))
        unpaired = [call for call in inside if not self._counterpart(call)]
        for call in sorted(unpaired, key=lambda call: call.end if direction == FORWARD else -call.start):
            sources, results = (self._shown(keys(call, direction)) for keys in (_sources, _results))
            for comparison in wrong:
                made = self._among(comparison.key, results) and not self._among(comparison.key, sources)
                if made and sources and all(map(self._is_the_references, sources)):
                    return Place(call, place.counterpart, comparison)
        return place

    def _is_the_references(self, ours: Key) -> bool:
        keys = (key for key in self._expected.keys if key.direction == ours.direction)
        return any((found := self._compare(key, ours)) and found.passed for key in keys)

    def _among(self, key: Key, others: Iterable[Key]) -> bool:
        return any(np.array_equal(self._read(key), self._read(other), equal_nan=True) for other in others)

    def _paired(self, call: ModuleCall) -> ModuleCall | None:
        if not call.path:
            return self._theirs[0] if self._theirs else None
        held = self._our_holdings[call.path]
        alike = [other for other in self._theirs if self._their_holdings[other.path] == held]
        if held:
            alike = [other for other in alike if other.number == call.number] or alike
        named = [other for other in alike if (other.path, other.number) == (call.path, call.number)]
        if named and (held or self._same_input(named[0], call)):
            return named[0]
        alike = alike if held else [other for other in alike if self._same_input(other, call)]
        return min(alike, key=lambda other: self._distance(other, call), default=None)

    def _same_input(self, theirs: ModuleCall, ours: ModuleCall) -> bool:
        keys = list(self._informative(theirs.keys(FORWARD, INPUT)))
        found = [item for key in keys if (item := self._nearest(key, ours.keys(FORWARD, INPUT)))]
        return any(item.passed for item in found) or (not keys and theirs.path == ours.path)

    def _distance(self, theirs: ModuleCall, ours: ModuleCall) -> float:
        found = (self._nearest(key, ours.keys(FORWARD, OUTPUT)) for key in theirs.keys(FORWARD, OUTPUT))
        return min((item.relative_error for item in found if item), default=math.inf)

    def _informative(self, keys: Iterable[Key]) -> Iterator[Key]:
        """Not the masks, which two correct models may spell differently."""
        for key in (key for key in keys if key in self._expected.keys):
            value = self._value(key)
            meant = value[~np.isnan(value)]
            varied = meant.size and ((meant != meant.min()) & (meant != meant.max())).any()
            if varied or (meant.size and (key.direction == BACKWARD or (meant != meant.round()).any())):
                yield key

    def _shown(self, keys: Iterable[Key]) -> list[Key]:
        return [key for key in keys if key in self._target.keys(self._case)]

    def _nearest(self, theirs: Key, ours: Iterable[Key]) -> Comparison | None:
        found = [item for key in self._shown(ours) if (item := self._compare(theirs, key))]
        return min(found, key=lambda item: (not item.passed, item.error), default=None)

    def _compared(self, theirs: Key, ours: Key) -> Comparison | None:
        """Under the target's key, in whichever layout fits best. None if the sizes differ."""
        if theirs not in self._expected.keys or ours not in self._target.keys(self._case):
            return None
        value, actual = self._value(theirs), self._read(ours)
        meant = ~np.isnan(value)
        if actual.size == value.size:
            layouts: Iterable[np.ndarray] = (array[meant] for array in _layouts(actual, value.shape))
        elif actual.size == meant.sum() and actual.shape[-1:] == value.shape[-1:]:
            layouts = [actual.reshape(-1)]  # The real tokens, packed.
        else:
            return None
        expected, best = self._expected.of(theirs, value[meant]), None
        for array in layouts:
            found = expected.compare(self._trial, ours, array)
            best = found if best is None or found.error < best.error else best
            if found.passed:
                break
        if best is None or best.difference is None:
            return None
        index = int(np.flatnonzero(meant)[best.difference.index])
        return replace(best, shape=value.shape, difference=replace(best.difference, index=index))


def _sources(call: ModuleCall, direction: str) -> list[Key]:
    return call.keys(direction, INPUT if direction == FORWARD else OUTPUT)


def _results(call: ModuleCall, direction: str) -> list[Key]:
    return call.keys(direction, OUTPUT if direction == FORWARD else INPUT)


def _layouts(array: np.ndarray, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """As it is, and with its axes in any other order that gives this shape."""
    yield array.reshape(shape)
    if array.shape != shape and array.ndim == len(shape) <= 5:
        for axes in itertools.permutations(range(array.ndim)):
            if tuple(array.shape[axis] for axis in axes) == shape:
                yield array.transpose(axes)


def _ancestors(name: str) -> Iterator[str]:
    while name:
        yield (name := name.rpartition(".")[0])


def _holdings(names: Mapping[str, Collection[str]]) -> Mapping[str, set[str]]:
    """For each module's path, the keys of `names` that have a name under it."""
    held: dict[str, set[str]] = defaultdict(set)
    for parameter, own in names.items():
        for path in (path for name in own for path in _ancestors(name)):
            held[path].add(parameter)
    return held
