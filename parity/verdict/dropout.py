"""Judging a dropout trial. docs/dropout.md has the method.

Where all masks were recovered, the call is replayed in the oracle with them. Otherwise the model's calls are
compared, as a sample, with the oracle's own. Whichever masks are known are tested for rate and independence.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from bert_parity.fixtures.scenarios.batches import with_hidden_states
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.parity.core import dropout_trial
from bert_parity.parity.core.arrays import upload
from bert_parity.parity.core.comparison import Allowance, Comparison, Expected, root_mean_square
from bert_parity.parity.core.dropout_trial import (
    ACTIVATION,
    ATTENTION,
    DRAWS,
    EMBEDDING_SITE,
    EVALUATION,
    FIRST_CALL,
    SECOND_CALL,
    UNKNOWN,
    Site,
    Trial,
    mask_key,
)
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.tensors import BACKWARD, CHAIN, EMBEDDINGS, FORWARD, Key
from bert_parity.parity.core.trace import Tensors, layer_input
from bert_parity.parity.oracle.dropout import Factors, MaskedOracle, Pass, scaled
from bert_parity.parity.verdict.judge import Judge
from bert_parity.parity.verdict.references import OracleReference
from bert_parity.parity.verdict.shown_masks import ShownLayer
from bert_parity.parity.verdict.statistics import RankTest, ShareTest, Test

FALSE_ALARMS = 1e-6  # The chance that a correct model fails any statistical test of one trial.

# The `case` of each kind of comparison.
REPLAY, RATE, REPEATS, SHARED = "dropout", "dropout-rate", "dropout-calls", "dropout-independence"
SPREAD, SCALING, SENSITIVITY = "dropout-spread", "dropout-scaling", "dropout-backward"
READ_BACK = "dropout-attention"

_RATE_STEP = 2**-8  # FlashAttention, for one, draws 8 bits for each element.
_EMBEDDED = Key(EMBEDDINGS, FORWARD, "embeddings.output")


class _Call:
    """One call of a trial, as the CHAIN of an encoder's trace."""

    def __init__(self, trace: Tensors, case: str) -> None:
        self._trace, self._case, self.header = trace, case, replace(trace.header, embedded={})

    def keys(self, case: str) -> set[Key]:
        return self._trace.keys(self._case) if case == CHAIN else set()

    def read(self, case: str, key: Key) -> np.ndarray:
        return self._trace.read(self._case, key)


def trial_judges(trace: Tensors, fixture: Fixture, settings: Settings) -> Iterator["TrialJudge"]:
    """One for each trial that the trace has."""
    for trial in dropout_trial.trials(trace.header.dropout or 0.0):
        if trace.keys(trial.case(EVALUATION)):
            yield TrialJudge(trace, fixture, trial, settings)


class TrialJudge:
    def __init__(self, trace: Tensors, fixture: Fixture, trial: Trial, settings: Settings) -> None:
        self.trial, self._trace, self._settings = trial, trace, settings
        self.oracle = MaskedOracle(dropout_trial.trial_batch(fixture), settings.precision)
        self.output_key = Key(self.oracle.depth - 1, FORWARD, "encoder.output")
        self.is_replayed = not trace.keys(trial.case(0))
        self.has_gradients = not trace.header.forward_only

    def comparisons(self, masks_only: bool = False) -> list[Comparison]:
        """`masks_only` is for a model whose arithmetic is not the oracle's."""
        tests: list[Test] = list(self._mask_tests())
        tests += [] if self.is_replayed or masks_only else self.sample_tests(self.oracle_sample())
        found = [test.outcome(FALSE_ALARMS / len(tests)) for test in tests]
        # Of a site's many tests of one kind, the report needs only the worst.
        worst = {(item.case, item.key): item for item in sorted(found, key=lambda item: item.ratio)}
        backed = self._replay() if self.is_replayed else self._attention_gradients()
        return [*worst.values(), *self._embeddings(), *(() if masks_only else backed)]

    def read(self, call: str | int, key: Key) -> np.ndarray:
        return upload(self._trace.read(self.trial.case(call), key), np)

    def has(self, call: str | int, key: Key) -> bool:
        return key in self._trace.keys(self.trial.case(call))

    @cached_property
    def masks(self) -> dict[str, dict[Site, np.ndarray]]:
        """For each of the two observed calls, those that are known."""
        return {
            call: self._embedding_mask(call) | (self._recovered(call) or self._read_off(call))
            for call in (FIRST_CALL, SECOND_CALL)
        }

    @cached_property
    def sites(self) -> list[Site]:
        """Those that act on the encoder. The embeddings' does if it follows the module that returns them."""
        layers = itertools.product(range(self.oracle.depth), self._names)
        return [*[EMBEDDING_SITE] * (self._has_embedding_site and not self._drops_in_embeddings), *layers]

    @property
    def _has_embedding_site(self) -> bool:
        return self.has(EVALUATION, _EMBEDDED) and dropout_trial.has_embedding_site(self.oracle.fixture)

    @cached_property
    def _drops_in_embeddings(self) -> bool:
        return self._has_embedding_site and bool(
            ((self.read(FIRST_CALL, _EMBEDDED) == 0) & (self.read(EVALUATION, _EMBEDDED) != 0)).any()
        )

    def _embedding_mask(self, call: str) -> dict[Site, np.ndarray]:
        if not self._drops_in_embeddings:
            return {}
        kept, shown = (self.read(each, _EMBEDDED) != 0 for each in (call, EVALUATION))
        return {EMBEDDING_SITE: self._spread(kept, shown)}

    def _recovered(self, call: str) -> dict[Site, np.ndarray]:
        sites = [*self.sites, *((layer, ACTIVATION) for layer in range(self.oracle.depth))]
        return {
            site: self.read(call, mask_key(site)).astype(np.int8)
            for site in sites
            if self.has(call, mask_key(site))
        }

    def _read_off(self, call: str) -> dict[Site, np.ndarray]:
        return {
            (index, name): mask
            for index, layer in self._shown_layers(call)
            for name, mask in layer.masks().items()
            if name in self._names
        }

    def _shown_layers(self, call: str) -> Iterator[tuple[int, ShownLayer]]:
        view = _Call(self._trace, self.trial.case(call))
        for index in range(self.oracle.depth):
            if (x := layer_input(view, CHAIN, index)) is not None:
                yield index, ShownLayer(self.oracle, view, index, x)

    def _attention_gradients(self) -> Iterator[Comparison]:
        """A mask that is wrong only on the way back changes too little for statistics to show."""
        exact = self.has_gradients and not self.oracle.precision.is_narrow
        for index, layer in self._shown_layers(FIRST_CALL) if exact else ():
            if (mask := self.masks[FIRST_CALL].get((index, ATTENTION))) is not None:
                yield from layer.attention_gradients(mask, self.trial.attention_rate, READ_BACK)

    def _spread(self, kept: np.ndarray, known: np.ndarray) -> np.ndarray:
        """A mask, from its real rows."""
        real = self.oracle.fixture.mask == 1
        mask = np.full((*real.shape, kept.shape[-1]), UNKNOWN, np.int8)
        mask[real] = np.where(known, kept, UNKNOWN)
        return mask

    @property
    def _names(self) -> list[str]:
        return dropout_trial.site_names(self.oracle.fixture.architecture)

    def _mask_tests(self) -> Iterator[ShareTest]:
        first, second = self.masks[FIRST_CALL], self.masks[SECOND_CALL]
        for position, (site, mask) in enumerate(first.items()):
            key, rate, known = mask_key(site), self.trial.rate(site[1]), int((mask != UNKNOWN).sum())
            low, high = max(0.0, rate - _RATE_STEP), min(1.0, rate + _RATE_STEP)
            if known:
                yield ShareTest(RATE, key, int((mask == 0).sum()), known, low, high)
            pairs = [(REPEATS, mask, second[site])] if site in second else []
            pairs += [
                (SHARED, mask, other)
                for other in list(first.values())[:position]
                if other.shape == mask.shape
            ]
            for along in (
                np.moveaxis(mask, axis, 0) for axis in range(mask.ndim)
            ):  # Neighbours on each axis.
                pairs.append((SHARED, along[: len(along) // 2 * 2 : 2], along[1::2]))
            for case, one, other in pairs:
                # Whatever `other` dropped, `one` must drop at its usual rate.
                there = one[(other == 0) & (one != UNKNOWN)]
                if there.size and rate:
                    yield ShareTest(case, key, int((there == 0).sum()), there.size, low, high)

    def _embeddings(self) -> Iterator[Comparison]:
        for site, mask in self._embedding_mask(FIRST_CALL).items():
            factors = scaled({site: mask[self.oracle.fixture.mask == 1]}, self.trial.rate)[site]
            value, precision = (
                self.read(EVALUATION, _EMBEDDED) * factors.astype(np.float64),
                self.oracle.precision,
            )
            size, roundoff = root_mean_square(value), precision.unit_roundoff
            expected = Expected(value, Allowance(8 * roundoff, 8 * roundoff * size), size)
            yield expected.compare(REPLAY, _EMBEDDED, self.read(FIRST_CALL, _EMBEDDED))

    def _replay(self) -> Iterator[Comparison]:
        factors, fixture = scaled(self.right_masks, self.trial.rate), self.oracle.fixture
        if EMBEDDING_SITE in factors:
            fixture = with_hidden_states(
                fixture, self.oracle.given(fixture.hidden_states) * factors[EMBEDDING_SITE]
            )
        oracle = replace(self.oracle, fixture=fixture, factors=factors)
        judge = Judge(oracle.fixture, self._settings, OracleReference(oracle, not self.has_gradients))
        judgement = judge.judge_stack({"": _Call(self._trace, self.trial.case(FIRST_CALL))})[""]
        # The model's input is then what entered that dropout, and the oracle's is what left it.
        beyond = {Key(0, BACKWARD, "encoder.input")} if EMBEDDING_SITE in factors else set()
        yield from (replace(item, case=REPLAY) for item in judgement.comparisons if item.key not in beyond)

    @property
    def right_masks(self) -> dict[Site, np.ndarray]:
        """The first call's, at the sites that the model should have."""
        return {site: mask for site, mask in self.masks[FIRST_CALL].items() if site in self.sites}

    def oracle_sample(
        self,
        change: Callable[[Factors, int], tuple[Factors, Factors]] = lambda factors, _: (factors, {}),
        backward: bool = True,
    ) -> list[Pass]:
        """`change` plants a fault: from a draw's factors and its number, those of forward and of backward."""
        upstream = (lambda output: output - self._still) if backward and self.has_gradients else None
        passes = []
        for number in range(DRAWS):
            forward, back = change(
                scaled(self.oracle.drawn(self.sites, number, self.trial.rate), self.trial.rate), number
            )
            passes.append(self.oracle.run(forward, upstream, back))
        return passes

    def sample_tests(self, passes: Sequence[Pass]) -> list[RankTest]:
        """The model's calls against these of the oracle."""
        effects = self._effects, np.stack([item.output - self._still for item in passes])
        # A rate that is off by half a step changes each of these statistics by about this share.
        share = _RATE_STEP / 2 / min(self.trial.hidden_rate, self.trial.attention_rate) + 0.01
        key = Key(self.oracle.depth - 1, FORWARD, "dropout.all")

        def test(case: str, key: Key, samples: Sequence[np.ndarray], size: float | None = None) -> RankTest:
            found, expected = (np.asarray(sample, np.float64) for sample in samples)
            return RankTest(
                case, key, found, expected, share * (abs(expected.mean()) if size is None else size)
            )

        tests = [
            test(SPREAD, key, [np.square(item).mean(axis=(1, 2)) for item in effects]),
            test(REPEATS, key, [np.square(item[::2] - item[1::2]).mean(axis=(1, 2)) for item in effects]),
        ]
        for name, direction in self._unscaled.items():
            along = [(item * direction).sum(axis=(1, 2)) / np.square(direction).sum() for item in effects]
            tests.append(test(SCALING, key._replace(name=f"dropout.{name}"), along, 2.0))
        for weight in passes[0].sensitivities:
            if all(self.has(number, weight) for number in range(DRAWS)):
                found = np.concatenate([self.read(number, weight) for number in range(DRAWS)])
                tests.append(
                    test(
                        SENSITIVITY,
                        weight,
                        [found, np.array([item.sensitivities[weight] for item in passes])],
                    )
                )
        return tests

    @cached_property
    def _still(self) -> np.ndarray:
        return self.oracle.run({}).output

    @cached_property
    def _effects(self) -> np.ndarray:
        """What dropout did to the model's output in each call: [calls, tokens, H]."""
        outputs = np.stack([self.read(number, self.output_key) for number in range(DRAWS)])
        return outputs.astype(np.float32) - self.read(EVALUATION, self.output_key).astype(np.float32)

    @cached_property
    def _unscaled(self) -> Mapping[str, np.ndarray]:
        """For each site, how the output moves on average if what it keeps is not divided by 1 - p."""

        def unscaled(name: str) -> Factors:
            return {site: 1 - self.trial.rate(name) for site in self.sites if site[1] == name}

        names = dict.fromkeys(name for _, name in self.sites)
        return {name: self.oracle.run(unscaled(name)).output - self._still for name in names}
