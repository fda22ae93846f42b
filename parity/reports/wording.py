"""Sentences that the text, the web page and the pytest cases share."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from bert_parity.fixtures.core.errors import some_of
from bert_parity.fixtures.scenarios.plans import OWN
from bert_parity.parity.core.comparison import Comparison
from bert_parity.parity.core.results import (
    ERROR,
    FAILED,
    PASSED,
    REFUSED,
    SKIPPED,
    Finding,
    FixtureSummary,
    ModelSummary,
    Pair,
    Result,
    ScenarioResult,
    SmallestFailure,
    TargetResult,
)
from bert_parity.parity.core.tensors import (
    CHAIN,
    ISOLATED,
    NO_LAYER,
    PADDED,
    PROBE,
    QKV,
    ROUNDED,
    ROUNDED_ALONE,
    ROUNDED_REPADDED,
    SEGMENTED,
    STIRRED,
    UNTYPED,
    WEIGHTS,
)
from bert_parity.parity.verdict import dropout

VERDICTS = ("PASS", "FAIL", "ERROR")  # By exit status.
STATUS_WORDS = {FAILED: "failed", ERROR: "could not run", PASSED: "passed", SKIPPED: "skipped"}

_RUNS = {
    CHAIN: "in the whole stack",
    ISOLATED: "with the layer run alone",
    PROBE: "on the low-variance probe",
    UNTYPED: "in a call without token types",
    SEGMENTED: "in a call with two token types",
    PADDED: "between two batches that differ only in their padding",
    dropout.REPLAY: "with the model's own dropout masks",
    dropout.READ_BACK: "with the attention mask that the forward pass shows",
    dropout.RATE: "in the share of elements that dropout drops",
    dropout.REPEATS: "in how two calls with dropout differ",
    dropout.SHARED: "in the share dropped where another mask drops",
    dropout.SPREAD: "in how far dropout moves the output",
    dropout.SCALING: "in the mean output with dropout",
    dropout.SENSITIVITY: "in how the gradients follow forward's dropout",
    WEIGHTS: "in the loaded weights",
    OWN: "on the check's own batch",
    STIRRED: "with noise added to the weights",
    ROUNDED: "in the whole stack, with its rounding",
    ROUNDED_REPADDED: "with its rounding, when words fill the padding",
    ROUNDED_ALONE: "with the layer run alone, with its rounding",
}
_MOST_SPELLED = 32  # Entries of a mask.
_BY_HEAD = (*QKV, "attention.context")


def subject_lines(report: Result) -> list[str]:
    subject, settings = report.subject, report.settings
    mode = "evaluation mode" if settings.dropout is None else f"training mode, dropout {settings.dropout:g}"
    if isinstance(subject, ModelSummary):
        mask = f", a mask of the kind {subject.convention}" if subject.convention else ""
        return [
            f"{subject.source}: {subject.inputs}{mask}",
            f"{settings.dtype}, {mode}, against {subject.reference} in float64: "
            f"{subject.model}, {count(subject.parameters, 'parameter')}",
        ]
    batch, length = subject.mask.shape
    return [
        f"{subject.source}: {count(subject.layers, 'layer')}, H {subject.hidden_size}, "
        f"{count(subject.heads, 'head')}, {subject.activation}, eps {subject.eps:g}",
        f"{batch} x {length} tokens ({subject.mask.sum()} real), {settings.dtype}, {mode}, "
        f"against {subject.reference or 'the oracle'} in float64",
        *([f"Guessed: {subject.guessed}"] if subject.guessed else []),
    ]


def verdict_line(report: Result) -> str:
    parts = verdict_parts(report)
    if not any(item.status in (PASSED, FAILED) for item in report.targets):
        parts.append("nothing was compared")
    return f"{VERDICTS[report.exit_status]}: {'; '.join(parts)}"


def verdict_parts(report: Result, words: Mapping[str, str] = STATUS_WORDS) -> list[str]:
    """The targets by status, and whatever else decided the verdict."""
    names = {status: [item.name for item in report.targets if item.status == status] for status in words}
    parts = [f"{', '.join(names[status])} {word}" for status, word in words.items() if names[status]]
    if not names[FAILED]:
        parts += [f"{pair.first} and {pair.second} differ" for pair in report.pairs if not pair.passed]
    for item in report.targets:
        parts += [f"{item.name} {words}" for words in item.unjudged]
        if refused := item.scenarios_that(REFUSED):
            parts.append(f"{item.name} refused {', '.join(scenario.name for scenario in refused)}")
        if chosen := " and ".join(f"{name} {value}" for name, value in item.chosen.items()):
            parts.append(f"{item.name} has {chosen}, not what was guessed where the config is silent")
    if required := [item.name for item in report.targets if item.required and item.status == SKIPPED]:
        parts.append(f"{', '.join(required)} had to run")
    return parts


def position(comparison: Comparison, subject: FixtureSummary) -> dict[str, int]:
    """Where the deciding element is: by sequence, token and head, or by a parameter's row and column."""
    if comparison.difference is None:
        return {}
    key, index = comparison.key, np.unravel_index(comparison.difference.index, comparison.shape)
    if key.layer == NO_LAYER:
        return {f"axis {axis}": int(place) for axis, place in enumerate(index)}
    if key.is_other_output:
        return dict(zip(("sequence", "element")[-len(index) :], map(int, index), strict=False))
    if key.is_parameter:
        return dict(zip(("row", "column") if len(index) > 1 else ("element",), map(int, index), strict=False))
    mask = subject.mask[:, :1] if key.name == "pooler.output" else subject.mask
    sequence, token = np.argwhere(mask)[index[0]]
    where = {"sequence": int(sequence), "token": int(token), "feature": int(index[1])}
    if key.name in _BY_HEAD:
        where["head"] = where["feature"] // (subject.hidden_size // subject.heads)
    return where


def mismatch_lines(comparison: Comparison, subject: FixtureSummary) -> list[str]:
    difference, allowance = comparison.difference, comparison.allowance
    if difference is None:
        return [f"It is empty, or its shape is not {list(comparison.shape)}."]
    where = ", ".join(f"{name} {value}" for name, value in position(comparison, subject).items())
    if comparison.key.layer == NO_LAYER:
        where = f"index {list(position(comparison, subject).values())}"
    values = f"{difference.actual:.7g}, expected {difference.expected:.7g}"
    if difference.non_finite:
        return [f"{count(difference.non_finite, 'element')} not finite, the first at {where}: {values}"]
    run = _RUNS.get(comparison.case, f"in scenario {comparison.case}")
    lines = [
        f"Error {ratio_text(comparison.ratio)} times the allowance, {run}",
        f"Worst at {where}: {values}",
    ]
    if difference.excess > allowance.atol:
        needed = f"atol={difference.excess * 1.05:.2g} would pass that element"
    else:
        needed = f"each element passes, but the rms error {difference.rms:.2g} is above {allowance.rms:.2g}"
    return [*lines, f"Allowed rtol={allowance.rtol:.2g}, atol={allowance.atol:.2g}; {needed}"]


def scenario_tally(result: TargetResult) -> str:
    """Empty if only the fixture's own batch was run."""
    counts = [
        f"{len(found)} {status}" for status in (FAILED, REFUSED) if (found := result.scenarios_that(status))
    ]
    total = count(len(result.scenarios), "scenario") if len(result.scenarios) > 1 else ""
    return total and total + (f" ({', '.join(counts)})" if counts else "")


def pooling_lines(result: TargetResult) -> list[str]:
    return [f"{name} is {words}" for name, words in result.poolings.items()]


def refusal_lines(result: TargetResult) -> list[str]:
    """Each error once, with the scenarios that met it. Numbers in a message are taken to be sizes."""
    groups: dict[str, list[ScenarioResult]] = {}
    for item in result.scenarios_that(REFUSED):
        groups.setdefault(re.sub(r"\d+", "", item.reason), []).append(item)
    return [
        f"Refused {some_of([item.name for item in group])}: {group[0].reason}" for group in groups.values()
    ]


def pairing_lines(result: TargetResult) -> list[str]:
    """How its parameters were paired with the reference's, and each kind of pair that was assumed."""
    ways = Counter(link["paired_by"] for link in result.parameters)
    tally = [f"{number} by {way}" for way, number in ways.items()]
    tally += (
        [f"{turned} transposed"] if (turned := sum(link["transposed"] for link in result.parameters)) else []
    )
    kinds: dict[str, list[str]] = {}
    for link in (link for link in result.parameters if link["ambiguous"]):
        pair = f"{link['target']} = {link['reference']}{', transposed' * link['transposed']}"
        kinds.setdefault(re.sub(r"\.\d+(?=\.\w+\.)", "", pair), []).append(pair)
    assumed = [f"  {first}" + f" (and {len(rest)} alike)" * bool(rest) for first, *rest in kinds.values()]
    heading = ["Ambiguous, and so assumed (--mapping overrides):"] * bool(assumed)
    return [f"Parameters paired: {', '.join(tally)}", *heading, *assumed] if tally else []


def rounding_lines(result: TargetResult) -> list[str]:
    """What a quantised model loses by rounding."""
    if (cost := result.rounding) is None:
        return []
    if not cost.layers:
        moved = f"Rounding to {cost.scheme} moves the first output by {cost.error:.1%}"
        return [f"{moved}; the lowest cosine of a sample is {cost.mean_cosine:.4f}"]

    def by_layer(errors: Iterable[float | None]) -> str:
        return " ".join("-" if error is None else f"{100 * error:.1f}" for error in errors)

    pooler = "" if cost.pooler_cosine is None else f", {cost.pooler_cosine:.4f} of the pooler's outputs"
    return [
        f"Rounding to {cost.scheme} moves the last hidden states by {cost.error:.1%}",
        f"Lowest cosine: {cost.mean_cosine:.4f} of the mean-pooled outputs{pooler}",
        f"By layer, alone, in %: {by_layer(layer.alone for layer in cost.layers)}",
        f"By layer, in the stack: {by_layer(layer.in_stack for layer in cost.layers)}",
    ]


def smallest_lines(smallest: SmallestFailure) -> list[str]:
    mask = smallest.fixture.mask
    size = f"{count(len(mask), 'sequence')} of {count(mask.shape[1], 'token')}"
    if not mask.all():
        rows = " ".join("".join(map(str, row)) for row in mask)
        size += f", with the mask {rows}" if mask.size <= _MOST_SPELLED else f", {mask.sum()} real"
    return [f"Smallest failure: {size}", *(f"It {words}" for words in smallest.boundaries)]


def skip_lines(result: TargetResult) -> list[str]:
    """How to skip the scenarios that failed, unless the fixture's own batch failed too."""
    if result.scenario in (None, OWN):
        return []
    names = ",".join(item.name for item in result.scenarios_that(FAILED))
    return [f"If the model is not meant for these scenarios, give --skip-scenarios {names}"]


def grouped_findings(findings: Iterable[Finding]) -> list[tuple[str, Finding]]:
    """Each fault once, with the words for all the layers that have it."""
    groups: dict[object, list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.cause, finding.detail, finding.key[1:]), []).append(finding)
    return [(_place(group), group[0]) for group in groups.values()]


def pair_line(pair: Pair) -> str:
    if pair.bitwise:
        return f"bitwise equal in {count(len(pair.comparisons), 'tensor')}"
    if pair.passed:
        return f"agree, at {ratio_text(pair.worst_ratio)} of the allowance"
    first = min((item.key for item in pair.comparisons if not item.passed), key=lambda key: key.order)
    return f"differ, first at {first}"


def bits_line(pair: Pair) -> str:
    differing = (
        f"{pair.differing:,} of {pair.elements:,} elements differ, by {pair.summed_difference:.3g} in all"
    )
    return f"{pair.second} with {pair.first}: {'bitwise equal' if pair.bitwise else differing}"


def ratio_text(ratio: float) -> str:
    if math.isinf(ratio):
        return "inf"
    if ratio > 1e9:  # A weight's allowance is next to nothing.
        return ">1e9"
    if ratio >= 1e4:
        return f"{ratio:.0e}".replace("e+0", "e")
    return f"{ratio:.2f}" if ratio < 10 else f"{ratio:.0f}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _place(group: Sequence[Finding]) -> str:
    key, layers = group[0].key, sorted({finding.key.layer for finding in group})
    if len(layers) == 1:
        return str(key)
    unbroken = len(layers) > 2 and layers[-1] - layers[0] == len(layers) - 1
    numbers = f"{layers[0]} to {layers[-1]}" if unbroken else " and ".join(map(str, layers))
    return f"layers {numbers}, {key.name}, {key.direction}"
