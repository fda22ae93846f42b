"""A module's check as text, as JSON and as a web page."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from html import escape
from typing import Any

from bert_parity.parity.core.comparison import Comparison
from bert_parity.parity.core.results import ERROR, FAILED, PASSED, SKIPPED, Pair
from bert_parity.parity.replacements.decoder import RUNS, Decoder
from bert_parity.parity.replacements.workload import Outcome, Result
from bert_parity.parity.reports.data import comparison_data, pair_data
from bert_parity.parity.reports.wording import count, ratio_text

_LOOSE = 0.5  # An allowance of this share of the tensor shows only gross faults.
_KEY_BIASES = "key_bias", "k_bias"
_VERDICTS = ("PASS", "FAIL", "ERROR")
_WORDS = {FAILED: "failed", ERROR: "could not run", PASSED: "passed", SKIPPED: "skipped"}


def exit_status(outcomes: Sequence[Outcome]) -> int:
    statuses = [outcome.exit_status for outcome in outcomes]
    return 1 if 1 in statuses else max(statuses)


def shown(outcomes: Sequence[Outcome]) -> Outcome:
    """The seed that a report describes in full: the first that decided the verdict."""
    status = exit_status(outcomes)
    return next(outcome for outcome in outcomes if outcome.exit_status == status)


def verdict_line(outcomes: Sequence[Outcome]) -> str:
    outcome = shown(outcomes)
    names = {status: [item.name for item in outcome.results if item.status == status] for status in _WORDS}
    parts = [f"{', '.join(names[status])} {word}" for status, word in _WORDS.items() if names[status]]
    if not names[FAILED]:
        parts += [f"{pair.first} and {pair.second} differ" for pair in outcome.pairs if not pair.passed]
    if required := [name for name in names[SKIPPED] if name in outcome.required]:
        parts.append(f"{', '.join(required)} had to run")
    if len(outcomes) > 1:
        passed, worst = sum(item.exit_status == 0 for item in outcomes), max(map(_worst, outcomes))
        parts.insert(
            0,
            f"{passed} of {count(len(outcomes), 'seed')} passed, worst {ratio_text(worst)} of the allowance",
        )
    return f"{_VERDICTS[outcome.exit_status]}: {'; '.join(parts)}"


def seed_lines(outcome: Outcome) -> list[str]:
    word = (PASSED, "FAILED", _WORDS[ERROR])[outcome.exit_status]
    head = f"seed {outcome.settings.seed}: {word}, worst error {ratio_text(_worst(outcome))} of the allowance"
    return [head, *(f"  {_pair_line(pair)}" for pair in outcome.pairs)]


def describe(outcomes: Sequence[Outcome]) -> str:
    outcome = shown(outcomes)
    subject, settings = outcome.subject, outcome.settings
    options = {name: value for name, value in asdict(subject).items() if value is not None and name != "time"}
    options |= {"dropout": settings.dropout or 0, "seed": settings.seed}
    sizes = ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in options.items())
    lines = [f"{subject.name} in {settings.dtype}: {sizes}", ""]
    for result in outcome.results:
        lines += [*_target_lines(result, subject), ""]
    lines += [*map(_pair_line, outcome.pairs), *_timing_lines(outcome.results)]
    return "\n".join(
        [*lines, f"Not checked: {'; '.join(_not_checked(outcome))}.", "", verdict_line(outcomes)]
    )


def web_page(text: str) -> str:
    verdict = escape(text.rpartition("\n")[2])
    head = f'<!doctype html><html lang="en"><head><meta charset="utf-8"><title>{verdict}</title></head>'
    return f"{head}<body><h1>{verdict}</h1><pre>{escape(text)}</pre></body></html>\n"


def report_data(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    outcome = shown(outcomes)
    settings = outcome.settings
    return {
        "passed": outcome.exit_status == 0,
        "verdict": verdict_line(outcomes),
        "exit_status": outcome.exit_status,
        "module": {"name": outcome.subject.name} | asdict(outcome.subject),
        "dtype": settings.dtype,
        "dropout": settings.dropout,
        "seed": settings.seed,
        "not_checked": _not_checked(outcome),
        "pairs": [pair_data(pair) for pair in outcome.pairs],
        "targets": [_summary(result) | _details(result) for result in outcome.results],
        "seeds": [
            {
                "seed": item.settings.seed,
                "exit_status": item.exit_status,
                "targets": [_summary(result) for result in item.results],
                "pairs": [pair_data(pair) for pair in item.pairs],
            }
            for item in outcomes
        ],
    }


def _worst(outcome: Outcome) -> float:
    return max(result.worst_ratio for result in outcome.results)


def _not_checked(outcome: Outcome) -> list[str]:
    settings, notes = outcome.settings, outcome.subject.not_checked(outcome.settings)
    comparisons = [item for result in outcome.results for item in result.comparisons]
    # A key bias's gradient is zero in theory, so it is always rounding error alone.
    if loose := {
        _place(item): None
        for item in comparisons
        if (item.allowance.rms or 0) > _LOOSE * item.magnitude and not item.key.name.endswith(_KEY_BIASES)
    }:
        notes.append(
            f"small faults in {count(len(loose), 'tensor')} of mostly rounding, from {next(iter(loose))}"
        )
    if settings.dtype != "float32":
        notes.append(f"faults that hide in {settings.dtype}'s rounding (use --dtype float32)")
    return [*notes, *["faults within the given tolerance"] * settings.overrides_allowance, "other sizes"]


def _place(comparison: Comparison) -> str:
    return f"{comparison.key.name}, {comparison.key.direction}"


def _pair_line(pair: Pair) -> str:
    differing = (
        f"{pair.differing:,} of {pair.elements:,} elements differ, by {pair.summed_difference:.3g} in all"
    )
    line = f"{pair.second} with {pair.first}: {'bitwise equal' if pair.bitwise else differing}"
    failed = next((item for item in pair.comparisons if not item.passed), None)
    return f"{line}; too much at {_place(failed)}" if failed else line


def _target_lines(result: Result, subject: object) -> Iterator[str]:
    if not result.comparisons:
        yield f"{result.name} {_WORDS[result.status]}: {result.reason}"
        yield from (f"    {line}" for line in result.output.splitlines())
        return
    worst = f"worst error {ratio_text(result.worst_ratio)} of the allowance"
    yield f"{result.name} on {result.backend}: {result.status}, {worst}"
    if result.divergence:
        yield f"  First divergence: {_place(result.divergence)}"
    rest = {
        item.key.name if item.key.name in result.relative else _place(item): item
        for item in result.comparisons
    }
    if isinstance(subject, Decoder) and len(result.relative) == len(result.comparisons):
        yield from _step_lines(result, subject.step_count, rest)
    yield f"  {'tensor':<36}{'rtol':>10}{'atol':>10}{'error / allowance':>20}"
    for item in result.comparisons:
        if item in rest.values():
            ratio = _marked(item) if item.difference else "missing or misshapen"
            yield f"  {_place(item):<36}{item.allowance.rtol:>10.2g}{item.allowance.atol:>10.2g}{ratio:>20}"


def _marked(item: Comparison) -> str:
    return ratio_text(item.ratio) if item.passed else f"FAIL {ratio_text(item.ratio)}"


def _step_lines(result: Result, steps: int, remaining: dict[str, Comparison]) -> Iterator[str]:
    """Takes the comparisons that it shows out of `remaining`."""
    titles = "free-running", "fed the oracle's input", "fresh random input"
    yield "  Relative difference from the oracle, and error / allowance:"
    yield "      " + "".join(f"{title:^37}" for title in titles).rstrip()
    yield "  step" + f"{'mean':>9}{'max':>9}{'min':>9}{'ratio':>10}" * len(RUNS)
    for step in range(steps):
        cells = (
            "".join(f"{value:>9.1e}" for value in result.relative[name])
            + f"{_marked(remaining.pop(name)):>10}"
            for name in (f"{run}.{step}" for run in RUNS)
        )
        yield f"  {step:>4}{''.join(cells)}"


def _timing_lines(results: Sequence[Result]) -> Iterator[str]:
    seconds = {result.name: result.seconds for result in results if result.seconds}
    for name, own in seconds.items():
        reference = name.replace("-fused", "-stock")
        ratio = (
            f", {seconds[reference] / own:.2f}x as fast as {reference}"
            if reference in seconds and reference != name
            else ""
        )
        yield f"{name} takes {own * 1000:.2f} ms for all steps{ratio}"


def _summary(result: Result) -> dict[str, Any]:
    return {
        "name": result.name,
        "status": result.status,
        "backend": result.backend,
        "cause": None,
        "worst_ratio": result.worst_ratio,
    }


def _details(result: Result) -> dict[str, Any]:
    def place(item: Comparison) -> dict[str, Any]:
        return {"layer": None, "tensor": item.key.name, "direction": item.key.direction}

    return {
        "first_divergence": result.divergence and place(result.divergence),
        "reason": result.reason or None,
        "output": result.output or None,
        "seconds": result.seconds,
        "relative_difference": {
            name: dict(zip(("mean", "max", "min"), values, strict=True))
            for name, values in result.relative.items()
        },
        "comparisons": [place(item) | comparison_data(item) for item in result.comparisons],
    }
