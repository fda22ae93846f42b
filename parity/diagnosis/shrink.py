"""Shrinking a scenario that fails, and finding the nearest ones that pass."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from bert_parity.fixtures.scenarios.batches import drawn_batch, embedded, first_position, rearranged
from bert_parity.fixtures.scenarios.call import PLAIN, Call
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.fixtures.scenarios.scenario import Scenario

# True if a scenario fails and False if it passes. None if it was refused, or there is no time left.
Trial = Callable[[Scenario], bool | None]

_FEW = 6  # Up to this many sequences are tried one by one.


def shrink(scenario: Scenario, trial: Trial, model: Fixture | None = None) -> tuple[Scenario, list[str]]:
    """The smallest failing scenario that was found, and in words each small change that makes it pass.

    `model` is the check's own, if `scenario` may have unusual values, ids or weights.
    """
    search = _Search(scenario, trial)
    search.simplify_call()
    search.drop_sequences()
    search.simplify_mask()
    search.drop_tokens()
    return search.smallest, list(search.boundaries(model))


class _Search:
    def __init__(self, scenario: Scenario, trial: Trial) -> None:
        self.smallest, self._trial = scenario, trial
        self._known: dict[object, bool | None] = {}

    @property
    def _mask(self) -> np.ndarray:
        return self.smallest.fixture.mask

    def simplify_call(self) -> None:
        if self.smallest.call != PLAIN:
            self._keep(self._called_plainly())

    def drop_sequences(self) -> None:
        lengths = self.smallest.fixture.lengths
        order = np.argsort(lengths, kind="stable")
        for sequence in order if len(order) <= _FEW else order[[0, len(order) // 2, -1]]:
            if len(order) > 1 and self._keep(self._part([sequence])):
                return
        self._keep_least(len(lengths), lambda count: self._part(range(count)))
        for sequence in reversed(range(len(self._mask) if len(self._mask) <= _FEW else 0)):
            self._keep(self._part(np.delete(np.arange(len(self._mask)), sequence)))

    def simplify_mask(self) -> None:
        if not self._mask.all() and not self._keep(self._unpadded()):
            self._keep(self._right_padded())

    def drop_tokens(self) -> None:
        self._keep_least(self._mask.shape[1], lambda count: self._part(columns=range(count)))
        if not self._mask.all():
            length = self._mask.shape[1]
            self._keep_least(length, lambda count: self._part(columns=range(length - count, length)))

    def boundaries(self, model: Fixture | None) -> Iterator[str]:
        mask, (batch, length) = self._mask, self._mask.shape
        if self.smallest.call != PLAIN and self._passes(self._called_plainly()):
            yield f"fails {_call_words(self.smallest.call)}; passes in a plain call"
        if model and not self.smallest.call.given_positions and self._passes(self._ordinary(model)):
            resized = model.config != self.smallest.fixture.config
            unusual = "ids" if self.smallest.needs_ids else "config" if resized else "values"
            yield f"fails with this scenario's {unusual}; passes with ordinary ones"
        yield from self._mask_boundary()
        shorter = any(self._passes(self._part(columns=range(start, start + length - 1))) for start in (0, 1))
        longer = bool(mask.all()) and self._passes(self._part(columns=[*range(length), 0]))
        yield from _size_words(length, "token", shorter, longer)
        fewer = batch > 1 and self._passes(self._part(range(batch - 1)))
        yield from _size_words(batch, "sequence", fewer, self._passes(self._part([*range(batch), batch - 1])))

    def _mask_boundary(self) -> Iterator[str]:
        mask = self._mask
        if mask.all():
            padded = np.pad(mask, ((0, 0), (0, 1)))
            if self._passes(self._part(columns=[*range(mask.shape[1]), 0], mask=padded)):
                yield "fails without padding; passes with some"
        elif not mask.any(axis=1).all():
            if self._passes(self._part(mask=mask | (np.arange(mask.shape[1]) == 0))):
                yield "fails with an empty sequence; passes with one token in it"
        elif (mask[:, 1:] > mask[:, :-1]).any() and self._passes(self._right_padded()):
            left = (mask[:, 1:] >= mask[:, :-1]).all()
            yield f"fails with {'left padding' if left else 'a hole in the mask'}; passes with right padding"
        elif self._passes(self._unpadded()):
            yield "fails with padding; passes without"

    def _keep_least(self, size: int, of_size: Callable[[int], Scenario | None]) -> None:
        """Sizes just past each power of two come first: a fault at a tile's edge skips the sizes between."""
        start, low, high = self.smallest, 0, size
        ladder = itertools.takewhile(lambda count: count < size, (2**power // 2 + 1 for power in range(32)))
        best = start
        for count in ladder:
            if self._fails(candidate := of_size(count)):
                high, best = count, candidate or start
                break
            low = count
        while high - low > 1:
            # One less is tried first, since the ladder often lands on the edge itself.
            count = high - 1 if high - 1 in (2 * low - 2, size - 1) else (low + high) // 2
            if self._fails(candidate := of_size(count)):
                high, best = count, candidate or start
            else:
                low = count
        self.smallest = best

    def _keep(self, candidate: Scenario | None) -> bool:
        if candidate is None or not self._fails(candidate):
            return False
        self.smallest = candidate
        return True

    def _passes(self, candidate: Scenario | None) -> bool:
        return self._fails(candidate) is False

    def _fails(self, candidate: Scenario | None) -> bool | None:
        if candidate is None:
            return None
        batch = candidate.fixture
        key = (
            batch.call,
            batch.mask.shape,
            batch.mask.tobytes(),
            hash(batch.hidden_states.tobytes()),
            id(batch.weights),
        )
        if key not in self._known:
            self._known[key] = self._trial(candidate)
        return self._known[key]

    def _part(
        self, sequences: object = None, columns: object = None, mask: np.ndarray | None = None
    ) -> Scenario | None:
        """None if it would have no token, more than the model has positions for, or padding but no mask."""
        scenario, fixture = self.smallest, self.smallest.fixture
        rows, kept = (
            np.asarray(range(size) if given is None else given, np.int64)
            for given, size in zip((sequences, columns), fixture.mask.shape, strict=True)
        )
        new = fixture.mask[rows[:, None], kept] if mask is None else mask
        limit = fixture.config.max_position_embeddings - first_position(fixture)
        if (
            not new.any()
            or (fixture.tokens and new.shape[1] > limit)
            or (scenario.call.no_mask and not new.all())
        ):
            return None
        return _with_batch(scenario, rearranged(fixture, rows, kept, mask))

    def _unpadded(self) -> Scenario | None:
        return self._part(mask=np.ones_like(self._mask))

    def _right_padded(self) -> Scenario | None:
        return self._part(columns=np.argsort(1 - self._mask, axis=1, kind="stable"))

    def _called_plainly(self) -> Scenario:
        plain, (batch, length) = self.smallest.fixture.with_call(PLAIN), self._mask.shape
        return _with_batch(self.smallest, rearranged(plain, np.arange(batch), np.arange(length), None))

    def _ordinary(self, model: Fixture) -> Scenario | None:
        scenario = self.smallest
        if self._mask.shape[1] + first_position(model) > model.config.max_position_embeddings:
            return None
        batch = drawn_batch(model, self._mask, 0, bool(scenario.fixture.tokens and model.outer_weights))
        generated = bool(model.outer_weights) and not model.tokens
        ordinary = replace(scenario, other_weights=False, generated=generated)
        return _with_batch(ordinary, batch.with_call(scenario.call))


def _with_batch(scenario: Scenario, batch: Fixture) -> Scenario:
    return replace(scenario, fixture=batch if scenario.other_hidden_states else embedded(batch))


def _size_words(size: int, noun: str, one_less_passes: bool, one_more_passes: bool) -> Iterator[str]:
    amount = f"{size} {noun}{'s' * (size != 1)}"
    if one_more_passes:
        yield f"fails at {amount}; passes at {f'{size - 1} and at ' * one_less_passes}{size + 1}"
    elif one_less_passes:
        yield f"fails from {amount}; passes at {size - 1}"


def _call_words(call: Call) -> str:
    words = {
        "in training mode": call.training,
        "without gradients": call.no_gradients,
        "with no mask given": call.no_mask,
        "with position ids given": call.given_positions,
        f"on {call.layout} tensors": call.layout != PLAIN.layout,
        "after a call on other data": call.follows_another,
        "when another call follows its forward pass": call.other_call == "between",
        "when two backward passes add up": call.accumulated,
        "when the caller's tensors are compared afterwards": call.watched,
    }
    return ", ".join(phrase for phrase, applies in words.items() if applies)
