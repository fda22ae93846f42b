"""Saying where a target went wrong. With no roles, no known fault can be replayed: few causes are named."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from bert_parity.fixtures.core.errors import some_of
from bert_parity.fixtures.scenarios.plans import OWN
from bert_parity.parity.core.comparison import Comparison, relative_error
from bert_parity.parity.core.results import Finding, TargetResult
from bert_parity.parity.core.tensors import BACKWARD, FORWARD, ROUNDED, STIRRED, WEIGHTS, Key
from bert_parity.parity.core.trace import Tensors
from bert_parity.parity.generic.placing import Place, Placer
from bert_parity.parity.generic.subject import INPUT, OUTPUT
from bert_parity.parity.generic.survey import STATE, Survey
from bert_parity.parity.generic.target import Account
from bert_parity.parity.pipeline.shipped import rounding_finding

_SAME_WEIGHTS = 2**-7  # Two roundoffs of the coarsest dtype.


def is_placed_forward(result: TargetResult, placer: Placer) -> bool:
    """Whether what was recorded anyway is enough, so that the models need not run again."""
    assert result.divergence is not None
    case = result.divergence.case
    if case in (WEIGHTS, ROUNDED) or _changed_input(result.divergence):
        return True
    return case in (OWN, STIRRED) and _forward_place(result, placer) is not None


def clearest_failure(result: TargetResult, placer_for: Callable[[str], Placer]) -> Comparison:
    """With fresh weights a fault may fade at once, and so show earlier when they are stirred."""
    first = result.divergence
    assert first is not None
    failures = (item for item in result.comparisons if not item.passed and item.key.direction == FORWARD)
    stirred = next((item for item in failures if item.case == STIRRED), None)
    if first.case != OWN or stirred is None:
        return first
    own, other = _forward_place(result, placer_for(OWN)), placer_for(STIRRED).forward(outputs_pass=False)
    return stirred if other and (own is None or other.call.end < own.call.end) else first


def explain(result: TargetResult, account: Account, placer: Placer, survey: Survey, trace: Tensors) -> None:
    """Fill in the result's module and findings."""
    seen = result.divergence
    assert seen is not None
    key = seen.key
    if seen.case == WEIGHTS:
        result.findings = list(_wrong_weights(result, account, survey, trace))
        result.module = account.shared[key.name][0].rpartition(".")[0]
        return
    if rounding := rounding_finding([seen]):
        result.findings = [rounding]
        return
    wrong = {item.key.name: item for item in _failures(result) if item.key.direction == BACKWARD}
    if _changed_input(seen):
        detail = f"The model changed the caller's {key.name.removeprefix(f'{INPUT}.')}"
        finding = Finding(key, "input-changed", detail, "Work on a copy, and not in place")
    elif place := _forward_place(result, placer) or (
        placer.backward(wrong) if key.direction == BACKWARD else None
    ):
        finding, result.module = _at(place, account), place.call.path
        result.divergence = replace(place.comparison, key=finding.key, case=seen.case)
    else:
        result.module = "" if account.is_module else None
        finding = Finding(key, None, "No module inside it was found to be the first that differs")
    result.findings = [finding, *_doubts(finding.key, account, survey)]


def _failures(result: TargetResult) -> list[Comparison]:
    """Those of the trial that failed first."""
    assert result.divergence is not None
    everything = [*result.comparisons, *(item for each in result.scenarios for item in each.comparisons)]
    return [item for item in everything if item.case == result.divergence.case and not item.passed]


def _forward_place(result: TargetResult, placer: Placer) -> Place | None:
    failed = any(item.key.direction == FORWARD and "#" not in item.key.name for item in _failures(result))
    return placer.forward(outputs_pass=not failed)


def _changed_input(comparison: Comparison) -> bool:
    return (
        comparison.key.direction == FORWARD
        and comparison.key.name.startswith(f"{INPUT}.")
        and "#" not in comparison.key.name
    )


def _at(place: Place, account: Account) -> Finding:
    call, key = place.call, place.comparison.key
    name = call.path or "the model's own forward"
    name += f", in its call number {call.number + 1}," if call.number else ""
    if key.name in account.shared:
        own, what = account.shared[key.name][0], "the gradient at its output is right, and this one is wrong"
    elif key.direction == FORWARD:
        own, what = f"{call.path}.{OUTPUT}".lstrip("."), "the input is right and the output is wrong"
    else:
        own = f"{call.path}.{INPUT}".lstrip(".")
        what = "the gradient at its output is right, and the one that it sends on is wrong"
    there = f" The reference computes it in {place.counterpart or 'its own forward'}"
    detail = f"In {name} {what}" + (f".{there}" if place.counterpart != call.path else "")
    return Finding(key._replace(name=own), None, detail)


def _wrong_weights(
    result: TargetResult, account: Account, survey: Survey, trace: Tensors
) -> Iterator[Finding]:
    for item in _failures(result):
        name, held = item.key.name, trace.read(STATE, item.key)
        key = item.key._replace(name=account.shared[name][0])
        alike = [
            other for other, slot in survey.slots.items() if other != name and tuple(slot.shape) == held.shape
        ]
        if held.ndim == 2 and relative_error(held.T, survey.weight(name, False)) <= _SAME_WEIGHTS:
            yield Finding(
                key, "weight-transposed", f"It is the transpose of what {name} should give", "Transpose it"
            )
        elif source := next(
            (each for each in alike if relative_error(held, survey.weight(each, False)) <= _SAME_WEIGHTS),
            None,
        ):
            yield Finding(key, None, f"It holds the reference's {source}, and not its {name}")
        else:
            yield Finding(key, None, f"It does not hold the reference's {name}")


def _doubts(key: Key, account: Account, survey: Survey) -> Iterator[Finding]:
    """What we assumed, or what differs in the models' make, and may be the reason."""
    if any(link["ambiguous"] for link in account.links):
        remedy = "Check the pairs that are listed, and correct any with --mapping"
        yield Finding(
            key, None, "Some parameters were paired by assumption, and a wrong pair fails like this", remedy
        )
    for name, slot in survey.slots.items():
        copies = [link["target"] for link in account.links if link["reference"] == name]
        if len(copies) > 1:
            yield Finding(
                key, None, f"The reference ties {some_of(slot.names)}; this model has {some_of(copies)} apart"
            )
    if account.convention not in (None, survey.batch.convention):
        detail = f"Its mask was {account.convention}, and the reference's {survey.batch.convention}"
        yield Finding(key, None, detail, "--mask chooses another kind")
