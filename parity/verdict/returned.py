"""Judging what a model returns besides its hidden states.

A usual pooling is recognised on the survey batch, and is then held to that pooling of the model's own hidden
states on every batch. Any other output must be finite, must not change with the padding, and must be the
reference model's if there is one.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bert_parity.fixtures.core.errors import some_of
from bert_parity.fixtures.model.precision import CHECKED
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.parity.core.arrays import upload
from bert_parity.parity.core.comparison import Allowance, Comparison, Expected, root_mean_square
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.tensors import AGAIN, CHAIN, FORWARD, PADDED, POOLED, SURVEY, Key
from bert_parity.parity.core.trace import HIDDEN, MASK, RETURNED, Tensors
from bert_parity.parity.oracle.poolings import FIRST, POOLINGS, Pooling

# A pooling rounds a few times, and its divisor often has an eps of up to 1e-5 added.
_POOLING_ROUNDOFFS, _DIVISOR_EPS = 8, 4e-5
# It is recognised only well inside its allowance, so that one which is merely similar cannot fail later.
_RECOGNISED = 0.25
# An unknown function may magnify the relative difference of two runs' hidden states by this much.
_MAGNIFIED, _LEAST_DIFFERENCE = 8, 1e-5
_WORST_OF_MANY = 5  # The allowance of one element, over that of the root mean square.


class _Check(NamedTuple):
    expected: Expected
    actual: np.ndarray


@dataclass(frozen=True)
class _Axes:
    """Which of an output's `count` axes run over the sequences, and over the tokens."""

    batch: int
    tokens: tuple[int, ...]
    count: int

    def real_part(self, array: np.ndarray, mask: np.ndarray) -> np.ndarray | None:
        """[B, values], with zeros where `mask` has them. None if the array is not of this batch."""
        batch, length = mask.shape
        if array.ndim != self.count or array.shape[self.batch] != batch:
            return None
        if any(array.shape[axis] < length for axis in self.tokens):
            return None
        array = np.moveaxis(array, (self.batch, *self.tokens), range(1 + len(self.tokens)))
        array = array[(slice(None), *[slice(length)] * len(self.tokens))].astype(np.float64)
        array[~mask.any(axis=1)] = 0
        for axis in range(1, 1 + len(self.tokens)):
            np.moveaxis(array, axis, 1)[mask == 0] = 0
        return array.reshape(batch, -1)


class Outputs:
    """The other outputs in one trace, whose CHAIN ran on `fixture`. `reference` is a reference model's."""

    def __init__(self, trace: Tensors, fixture: Fixture, reference: Tensors | None = None) -> None:
        self._trace, self._mask, self._depth = trace, fixture.mask, fixture.config.num_hidden_layers
        self.has_pooler = trace.header.embedded.get("pooler", False)
        self.reference = Outputs(reference, fixture) if reference else None
        self._stored = {
            case: {key.name for key in trace.keys(RETURNED + case)} for case in (CHAIN, SURVEY, PADDED, AGAIN)
        }
        self.names = sorted(self._stored[CHAIN] - {HIDDEN, MASK}, key=lambda name: (len(name), name))

    def on_its_batch(self, settings: Settings) -> list[Comparison]:
        checks = ((name, check) for name in self.names for check in (self._alone(name), self._beside(name)))
        return list(self._compared(CHAIN, checks, settings))

    def with_other_padding(self, settings: Settings) -> list[Comparison]:
        """A pooling that is known to be right is spared this."""
        doubted = [name for name in self.names if not (found := self.pooling(name)) or found.meant]
        return list(self._compared(PADDED, ((name, self._repadded(name)) for name in doubted), settings))

    def poolings(self) -> dict[str, str]:
        return {name: found.words for name in self.names if (found := self.pooling(name))}

    def caveats(self, scenarios: Iterable[Fixture]) -> Iterator[str]:
        """What a verdict must say after the model's name, given the other batches that it ran."""
        if unjudged := self._unjudged(scenarios):
            yield f"was not judged on {some_of(unjudged, 6)}"
        if missing := self._trace.header.missing_weights:
            yield f"lacks the checkpoint's {some_of(missing, 6)}"
        if self.pooling(POOLED) is FIRST:
            yield "returns its first token with no pooler"

    def _unjudged(self, scenarios: Iterable[Fixture]) -> list[str]:
        masks, copies = [self._mask, *(fixture.mask for fixture in scenarios)], self._copies()
        notes = list(self._trace.header.unjudged)
        for name in self.names:
            found, pooler = self.pooling(name), name == POOLED and self.has_pooler
            if pooler or found:
                judged = (found.meant or found) if found else FIRST
                if any((mask.any(axis=1) & ~judged.sequences(mask)).any() for mask in masks):
                    notes.append(f"{'pooler.output' if pooler else name} {judged.exception}")
            elif name not in copies and not self._beside(name):
                notes.append(name)
        theirs = self.reference.names if self.reference else []
        return notes + [
            f"{name}, which only the reference returns" for name in theirs if name not in self.names
        ]

    def pooling(self, name: str) -> Pooling | None:
        return self._poolings.get(name)

    def matches(self, pooling: Pooling, name: str, case: str = CHAIN, share: float = 1.0) -> bool:
        """Whether an output is this pooling, to within a share of the allowance."""
        check = self._as_pooling(pooling, name, case)
        if check is None or check.actual.shape != check.expected.value.shape:
            return False
        error = root_mean_square(check.actual - check.expected.value)
        return error <= share * (check.expected.allowance.rms or 0)

    @cached_property
    def _poolings(self) -> dict[str, Pooling]:
        """What each output is on the survey batch, if that is long enough to tell poolings apart."""
        if self._survey_mask is None or self._survey_mask.sum(axis=1).max() < 3:
            return {}
        size = len(self._survey_mask) * self._hidden(SURVEY).shape[-1]
        names = (name for name in self.names if name in self._stored[SURVEY])
        return {
            name: pooling
            for name in names
            if self._read(SURVEY, name).size == size and not (name == POOLED and self.has_pooler)
            for pooling in reversed(POOLINGS)  # The earliest has the last word.
            if self.matches(pooling, name, SURVEY, _RECOGNISED)
        }

    def _compared(
        self, case: str, checks: Iterable[tuple[str, _Check | None]], settings: Settings
    ) -> Iterator[Comparison]:
        for name, check in checks:
            if check:
                expected = check.expected.overridden(settings.rtol, settings.atol)
                yield expected.compare(case, Key(self._depth, FORWARD, name), check.actual)

    def _alone(self, name: str) -> _Check | None:
        """An output against its pooling. Of any other there is a check only if it is not finite."""
        if found := self.pooling(name):
            check = self._as_pooling(found.meant or found, name, CHAIN)
            if check and (check.expected.value.any() or not np.isfinite(check.actual).all()):
                return check
        values = self._real(name, CHAIN, self._mask)
        if values is None and self._mask.all():
            values = self._read(CHAIN, name).ravel()
        if values is None or np.isfinite(values).all():
            return None
        finite = np.nan_to_num(values, posinf=0, neginf=0)
        return _Check(_expected(finite, root_mean_square(finite), 0.0), values)

    def _as_pooling(self, pooling: Pooling, name: str, case: str) -> _Check | None:
        """None too if the hidden states are not finite, which fails by itself."""
        if not self._stored[case] >= {name, HIDDEN, MASK}:
            return None
        mask, actual = self._read(case, MASK), self._read(case, name)
        value, terms = pooling.of(self._hidden(case), mask)
        if not np.isfinite(value).all():
            return None
        if actual.size == value.size:
            # Where implementations may differ, it need only be finite.
            actual = actual.reshape(value.shape)
            elsewhere = np.where((mask.sum(axis=1, keepdims=True) > 0) & ~np.isfinite(actual), actual, 0)
            actual = np.where(pooling.sequences(mask)[:, None], actual, elsewhere)
        share = _POOLING_ROUNDOFFS * self._roundoff(name) + _DIVISOR_EPS
        allowance = Allowance(share, share * float(terms.max()), share * root_mean_square(terms))
        return _Check(Expected(value, allowance, root_mean_square(value)), actual)

    def _repadded(self, name: str) -> _Check | None:
        if (mask := self._survey_mask) is None or not self._is_steady(name):
            return None
        before, after = (self._real(name, case, mask) for case in (SURVEY, PADDED))
        if before is None or after is None or not np.isfinite(before).all():
            return None
        hidden = (self._hidden(case)[:, : mask.shape[1]][mask == 1] for case in (SURVEY, PADDED))
        return _Check(_expected(before, root_mean_square(before), self._share(name, *hidden)), after)

    def _beside(self, name: str) -> _Check | None:
        """The reference's output and this model's, less any sequence whose first row is padding."""
        if (reference := self.reference) is None or name not in reference.names:
            return None
        if name == POOLED and self.has_pooler and reference.has_pooler:
            return None  # They are compared as pooler.output.
        if not (self._is_comparable(name) and reference._is_comparable(name)):
            return None
        mask = self._mask * FIRST.sequences(self._mask)[:, None]
        theirs, ours = (outputs._real(name, CHAIN, mask) for outputs in (reference, self))
        if theirs is None or ours is None or theirs.shape != ours.shape:
            return None
        last = Key(self._depth - 1, FORWARD, "encoder.output")
        if not mask.any() or not np.isfinite(theirs).all() or last not in self._trace.keys(CHAIN):
            return None
        hidden = (upload(outputs._trace.read(CHAIN, last), np) for outputs in (reference, self))
        # A few logits can be small by chance, while their errors are not.
        survey = reference._survey_mask
        usual = None if survey is None else reference._real(name, SURVEY, survey)
        size = max(root_mean_square(theirs), 0.0 if usual is None else root_mean_square(usual))
        return _Check(_expected(theirs, size, self._share(name, *hidden)), ours)

    def _is_comparable(self, name: str) -> bool:
        """Whether another model with the same weights must give the same."""
        if self.pooling(name) or (name == POOLED and self.has_pooler):
            return True
        return not self._trace.header.own_weights and self._is_steady(name)

    def _is_steady(self, name: str) -> bool:
        """Neither random, nor whole numbers such as the index of a largest value, which rounding changes."""
        if name not in self._stored[SURVEY]:
            return False
        values = self._read(SURVEY, name)
        repeats = name not in self._stored[AGAIN] or np.array_equal(values, self._read(AGAIN, name))
        return repeats and not (values == values.round()).all()

    def _read(self, case: str, name: str) -> np.ndarray:
        return upload(self._trace.read(RETURNED + case, Key(0, FORWARD, name)), np)

    def _roundoff(self, name: str) -> float:
        """Of the tested dtype, or of the output's own if that is coarser."""
        own = self._trace.read(RETURNED + CHAIN, Key(0, FORWARD, name)).dtype.name
        return max(CHECKED[item].unit_roundoff for item in {own, self._trace.header.dtype} & {*CHECKED})

    @cached_property
    def _survey_mask(self) -> np.ndarray | None:
        surveyed = all(self._stored[case] >= {HIDDEN, MASK} for case in (SURVEY, PADDED))
        return self._read(SURVEY, MASK) if surveyed else None

    def _hidden(self, case: str) -> np.ndarray:
        """[B, S, H]. A model that returns packed rows has zeros for its padding."""
        hidden, real = self._read(case, HIDDEN), self._read(case, MASK) == 1
        if hidden.ndim == 2:
            hidden, packed = np.zeros((*real.shape, hidden.shape[-1]), hidden.dtype), hidden
            hidden[real] = packed
        return hidden

    def _axes(self, name: str) -> _Axes | None:
        if name == POOLED and self.has_pooler:
            return _Axes(0, (), self._read(CHAIN, name).ndim)
        if self._survey_mask is None or not all(name in self._stored[case] for case in (SURVEY, PADDED)):
            return None
        (batch, length), longer = self._survey_mask.shape, self._read(PADDED, MASK).shape[1]
        sizes = list(zip(*(self._read(case, name).shape for case in (SURVEY, PADDED)), strict=False))
        if (batch, batch) not in sizes:
            return None
        first = sizes.index((batch, batch))
        tokens = tuple(axis for axis, pair in enumerate(sizes) if pair == (length, longer) and axis != first)
        fixed = all(one == other for axis, (one, other) in enumerate(sizes) if axis not in tokens)
        return _Axes(first, tokens, len(sizes)) if fixed else None

    def _real(self, name: str, case: str, mask: np.ndarray) -> np.ndarray | None:
        axes = self._axes(name) if name in self._stored[case] else None
        return axes.real_part(self._read(case, name), mask) if axes else None

    def _share(self, name: str, first: np.ndarray, second: np.ndarray) -> float:
        """The relative difference allowed between the outputs of two runs with these hidden states."""
        difference = root_mean_square(first.astype(np.float64) - second) / (root_mean_square(first) or 1)
        measured = difference if math.isfinite(difference) else 0
        return _MAGNIFIED * max(measured, self._roundoff(name), _LEAST_DIFFERENCE)

    def _copies(self) -> set[str]:
        """The outputs that are the layers' own, in order, and so have been compared already."""
        edges = [Key(0, FORWARD, "input"), *(Key(layer, FORWARD, "output") for layer in range(self._depth))]
        edges = [key for key in edges if key in self._trace.keys(CHAIN)]
        copies, real = set(), self._mask == 1
        for name in self.names:
            array = self._read(CHAIN, name)
            rows = array[real] if array.shape[:2] == real.shape else array
            shown = (upload(self._trace.read(CHAIN, key), np) for key in edges)
            found = next((at for at, edge in enumerate(shown) if np.array_equal(edge, rows)), None)
            if found is not None:
                copies.add(name)
                del edges[: found + 1]
        return copies


def _expected(value: np.ndarray, size: float, share: float) -> Expected:
    peak = max(_WORST_OF_MANY * size, float(abs(value).max()))
    return Expected(value, Allowance(share, share * peak, share * size), root_mean_square(value))
