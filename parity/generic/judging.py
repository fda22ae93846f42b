"""The verdict on one target: its outputs and gradients in every trial, and what that leaves unchecked."""

from collections.abc import Iterator

import numpy as np

from bert_parity.fixtures.core.errors import some_of
from bert_parity.fixtures.scenarios.plans import OWN
from bert_parity.parity.core.comparison import Allowance, Comparison, Expected, relative_error
from bert_parity.parity.core.results import (
    ERROR,
    FAILED,
    PASSED,
    REFUSED,
    RoundingCost,
    ScenarioResult,
    TargetResult,
)
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.tensors import BACKWARD, FORWARD, ROUNDED, STIRRED, WEIGHTS, Key
from bert_parity.parity.core.trace import Tensors
from bert_parity.parity.generic.expectations import Expectations
from bert_parity.parity.generic.placing import Placer
from bert_parity.parity.generic.subject import INPUT
from bert_parity.parity.generic.survey import STATE, Survey, case_of, named
from bert_parity.parity.generic.target import Account
from bert_parity.parity.verdict.allowance import expect_weight
from bert_parity.parity.verdict.quantised import lowest_cosine

# With an allowance this large a share of the tensor itself, only gross faults would show.
_LOOSE = 0.5


class Verdict:
    """`measured` is the reference's trace of the trials that this target answered."""

    def __init__(self, trace: Tensors, measured: Tensors, survey: Survey, settings: Settings) -> None:
        self._trace, self._measured, self._survey, self._settings = trace, measured, survey, settings
        self.account = Account(**trace.header.details)
        self._left_out: dict[str, str] = measured.header.details["left_out"]
        self._loose: dict[Key, bool] = {}
        self._trials = [name for name in self.account.answered if name not in self._left_out]

    def result(self, name: str) -> TargetResult:
        by_trial = {trial: list(self._comparisons(trial)) for trial in self._trials}
        own = [*self._weights(), *by_trial.pop(OWN), *by_trial.pop(STIRRED, ())]
        if all(item.passed for item in own) and not self._settings.overrides_allowance:
            own += self._near_misses()
        if self._trace.header.quantisation:
            own += self._comparisons(ROUNDED)
        result = TargetResult(
            name, PASSED, self._trace.header, comparisons=own, parameters=self.account.links
        )
        result.scenarios = [ScenarioResult(OWN, _status(own))]
        result.scenarios += [
            ScenarioResult(trial, _status(found), "", found) for trial, found in by_trial.items()
        ]
        refused = {trial: why for trial, why in self.account.refused.items() if trial not in self._left_out}
        result.scenarios += [ScenarioResult(trial, REFUSED, why) for trial, why in refused.items()]
        result.rounding = self._cost() if self._trace.header.quantisation else None
        result.not_checked, result.unjudged = list(self._not_checked()), list(self._unjudged())
        failures = [item for found in (own, *by_trial.values()) for item in found if not item.passed]
        if reason := self._obstacle(bool(failures)):
            result.status, result.reason = ERROR, reason
        elif failures:
            result.status, result.divergence = FAILED, failures[0]
        return result

    def placer(self, trial: str) -> Placer:
        return Placer(self._measured, self._trace, trial, self.account.shared, self._settings.precision)

    def _comparisons(self, trial: str) -> Iterator[Comparison]:
        """The outputs in their order, then the gradients."""
        case, settings = case_of(trial), self._settings
        expectations = Expectations(self._measured, case, settings.precision)
        order = {name: place for place, name in enumerate([*self._survey.facts.outputs, *self._survey.slots])}
        for key in sorted(
            expectations.keys, key=lambda key: (key.direction != FORWARD, order.get(key.name, -1), key)
        ):
            is_output = key.direction == FORWARD and key.name in self._survey.facts.outputs
            if key not in self._trace.keys(case) and not is_output:
                continue  # Of a parameter that it lacks, which the verdict names, or of an unused input.
            value = expectations.value(key)
            actual = self._trace.read(case, key) if key in self._trace.keys(case) else np.empty(0)
            actual = (
                actual.reshape(value.shape) if actual.squeeze().shape == value.squeeze().shape else actual
            )
            if (
                key.direction == FORWARD and not is_output
            ):  # 1 if the call changed this input, as the reference may.
                yield Expected(value * actual, Allowance(0, 0), 1.0).compare(trial, key, actual)
                continue
            expected = expectations.of(key, value)
            if trial in (OWN, STIRRED) and not expectations.vanishes(key, value):
                loose = (expected.allowance.rms or 0) > _LOOSE * expected.magnitude
                self._loose[key] = self._loose.get(key, True) and loose
            chosen = expected.overridden(settings.rtol, settings.atol) if trial == OWN else expected
            yield chosen.compare(trial, key, actual)

    def _cost(self) -> RoundingCost | None:
        """On the first output. A sample's cosine is that of its sum over the tokens, if it has any."""
        paired = [named(name) for name in self._survey.facts.outputs if name in self.account.outputs.values()]
        if not paired:
            return None
        plain, rounded = (self._trace.read(case_of(trial), paired[0]) for trial in (OWN, ROUNDED))
        rows = (np.atleast_2d(item.sum(axis=1) if item.ndim == 3 else item) for item in (plain, rounded))
        cosine = lowest_cosine(*(item.reshape(len(item), -1) for item in rows))
        return RoundingCost(
            self._trace.header.quantisation["name"], [], relative_error(rounded, plain), cosine, None
        )

    def _weights(self) -> Iterator[Comparison]:
        """Those of a target that keeps its own."""
        held = {key.name: key for key in self._trace.keys(STATE)}
        for name in (name for name in self._survey.slots if name in held):
            expected = expect_weight(self._survey.weight(name, False), self._settings.precision)
            if expected.value.size:
                yield expected.compare(WEIGHTS, held[name], self._trace.read(STATE, held[name]))

    def _near_misses(self) -> list[Comparison]:
        """A small fault can fade before it reaches an output, and yet be plain at its module."""
        trials = [trial for trial in (OWN, STIRRED) if trial in self.account.calls]
        places = (self.placer(trial).forward(outputs_pass=True) for trial in trials)
        return next(([place.comparison] for place in places if place), [])

    def _obstacle(self, failed: bool) -> str:
        """Why neither a pass nor a failure would mean anything."""
        account = self.account
        unloaded = account.needed or (account.unplaced if failed and self._trace.header.forward_only else [])
        if unloaded and not (self._settings.keep_weights or self._trace.header.quantisation):
            spare = f", and the reference's {some_of(account.unused)} none here" if account.unused else ""
            return (
                f"Its {some_of(unloaded)} found no partner in the reference{spare}. "
                "Pair them with --mapping, or load the weights yourself and give --keep-weights."
            )
        outputs = [loose for key, loose in self._loose.items() if key.direction == FORWARD]
        if all(outputs) and not failed:
            return (
                f"The reference's outputs are zero, or mostly rounding error in {self._settings.dtype}, "
                "so nothing is proved. Give a wider --dtype, or other --inputs."
            )
        return ""

    def _unjudged(self) -> Iterator[str]:
        """What the verdict line must name."""
        account = self.account
        if lacking := [name for name in self._survey.facts.outputs if name not in account.outputs.values()]:
            yield f"lacks the reference's {some_of(lacking)}"
        if account.extra_outputs:
            yield f"returns {some_of(account.extra_outputs)}, which the reference does not"
        if account.unused:
            yield f"has no partner for the reference's {some_of(account.unused)}"
        if account.overwritten:
            yield f"had other values in {some_of(account.overwritten)}, which the reference's replaced"
        if account.fixed_batch:
            yield f"takes only batches of {account.fixed_batch}"
        if guessed := sum(link["ambiguous"] for link in account.links):
            yield f"had {guessed} of its parameters paired by assumption"

    def _not_checked(self) -> Iterator[str]:
        account, header = self.account, self._trace.header
        yield from dict.fromkeys([*self._measured.header.not_checked, *header.not_checked])
        if header.forward_only and not self._settings.forward_only:
            yield "gradients, since it runs forward only"
        elif not header.forward_only and not any(key.direction == BACKWARD for key in self._loose):
            yield "gradients, since the reference's outputs have none"
        frozen = [name for name, slot in self._survey.slots.items() if slot.learned and not slot.trainable]
        if frozen and not header.forward_only:
            yield f"the gradients of {some_of(frozen)}, which the reference freezes"
        if account.unplaced:
            yield f"its {some_of(account.unplaced)}, for which the reference has no partner"
        if account.unstored:
            yield f"the stored values of {some_of(account.unstored)}, which the export dropped or changed"
        if self._left_out:
            name, why = next(iter(self._left_out.items()))
            yield f"{some_of(list(self._left_out))}, which the reference cannot run ({name}: {why})"
        if loose := [key for key, loose in self._loose.items() if loose and not key.name.startswith(INPUT)]:
            yield f"small faults in {len(loose)} tensors that are mostly rounding error, such as {loose[0]}"


def _status(comparisons: list[Comparison]) -> str:
    return PASSED if all(item.passed for item in comparisons) else FAILED
