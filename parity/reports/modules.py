"""What the reports say of a module. `seeds` has one result, or one for each seed of a sweep."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from bert_parity.parity.core.comparison import Comparison
from bert_parity.parity.core.results import Pair, Result, TargetResult
from bert_parity.parity.replacements.decoder import RUNS, Decoder
from bert_parity.parity.reports.data import comparison_data, failure_data, verdict_data
from bert_parity.parity.reports.seeds import deciding, seed_data, tally
from bert_parity.parity.reports.wording import STATUS_WORDS, VERDICTS, bits_line, ratio_text, verdict_parts


def describe(*seeds: Result) -> str:
    report = deciding(seeds)
    module, settings = report.subject, report.settings
    options = {name: value for name, value in asdict(module).items() if value is not None and name != "time"}
    options |= {"dropout": settings.dropout or 0, "seed": settings.seed}
    sizes = ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in options.items())
    lines = [f"{module.name} in {settings.dtype}: {sizes}", ""]
    for result in report.targets:
        lines += [*_target_lines(result, module), ""]
    lines += [*map(pair_line, report.pairs), *_timing_lines(report.targets)]
    return "\n".join([*lines, f"Not checked: {'; '.join(report.not_checked)}.", "", _verdict_line(seeds)])


def report_data(*seeds: Result) -> dict[str, Any]:
    report = deciding(seeds)
    own = seed_data(report)
    return verdict_data(report, _verdict_line(seeds)) | {
        "module": {"name": report.subject.name} | asdict(report.subject),
        "pairs": own["pairs"],
        "targets": [
            row | _details(result) for row, result in zip(own["targets"], report.targets, strict=True)
        ],
        "seeds": [seed_data(item) for item in seeds],
    }


def pair_line(pair: Pair) -> str:
    failed = next((item for item in pair.comparisons if not item.passed), None)
    return f"{bits_line(pair)}; too much at {_place(failed)}" if failed else bits_line(pair)


def _verdict_line(seeds: Sequence[Result]) -> str:
    report, sweep = deciding(seeds), [", worst ".join(tally(seeds))] * (len(seeds) > 1)
    return f"{VERDICTS[report.exit_status]}: {'; '.join([*sweep, *verdict_parts(report)])}"


def _place(comparison: Comparison) -> str:
    return f"{comparison.key.name}, {comparison.key.direction}"


def _target_lines(result: TargetResult, subject: object) -> Iterator[str]:
    if not result.comparisons:
        yield f"{result.name} {STATUS_WORDS[result.status]}: {result.reason}"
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


def _step_lines(result: TargetResult, steps: int, remaining: dict[str, Comparison]) -> Iterator[str]:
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


def _timing_lines(results: Sequence[TargetResult]) -> Iterator[str]:
    seconds = {result.name: result.seconds for result in results if result.seconds}
    for name, own in seconds.items():
        reference = name.replace("-fused", "-stock")
        ratio = (
            f", {seconds[reference] / own:.2f}x as fast as {reference}"
            if reference in seconds and reference != name
            else ""
        )
        yield f"{name} takes {own * 1000:.2f} ms for all steps{ratio}"


def _details(result: TargetResult) -> dict[str, Any]:
    def place(item: Comparison) -> dict[str, Any]:
        return {"layer": None, "tensor": item.key.name, "direction": item.key.direction}

    return {
        "first_divergence": result.divergence and place(result.divergence),
        **failure_data(result),
        "seconds": result.seconds,
        "relative_difference": {
            name: dict(zip(("mean", "max", "min"), values, strict=True))
            for name, values in result.relative.items()
        },
        "comparisons": [place(item) | comparison_data(item) for item in result.comparisons],
    }
