"""The report for a terminal."""

import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from bert_parity.parity.core.comparison import Comparison
from bert_parity.parity.core.results import FAILED, FixtureSummary, ModelSummary, Result, TargetResult
from bert_parity.parity.core.tensors import BACKWARD, FORWARD
from bert_parity.parity.reports import wording

_WIDTH = 100
_MOST_ROWS = 12  # Deeper stacks share rows, so that the table fits one screen.
_MOST_FINDINGS = 8
_COLUMN = 15


def describe(report: Result) -> str:
    ran = [result for result in report.targets if result.comparisons]
    return paragraphs(
        wording.subject_lines(report),
        _table(ran, report.subject.layers) if isinstance(report.subject, FixtureSummary) else [],
        summaries(
            report,
            lambda result: [
                _summary(result, report),
                *wording.pairing_lines(result),
                *wording.pooling_lines(result),
                *wording.refusal_lines(result),
                *wording.rounding_lines(result),
            ],
        ),
        not_checked(report) if ran else [],
        *([f"{item.name}:", *diagnosis_lines(item, report.subject)] for item in ran if item.status == FAILED),
        [wording.verdict_line(report)],
    )


def paragraphs(*blocks: Iterable[str]) -> str:
    return "\n\n".join(text for block in blocks if (text := "\n".join(block)))


def diagnosis_lines(result: TargetResult, subject: FixtureSummary) -> Iterator[str]:
    yield f"  First divergence: {result.first_divergence}"
    if result.batch:
        subject = result.batch
        yield f"    In scenario {result.scenario}, {' x '.join(map(str, subject.mask.shape))} tokens"
    if result.divergence:
        if result.divergence.key != result.first_divergence:
            yield f"    First seen at {result.divergence.key}"
        yield from (f"    {line}" for line in wording.mismatch_lines(result.divergence, subject))
    groups = wording.grouped_findings(result.findings)
    for number, (place, finding) in enumerate(groups[:_MOST_FINDINGS]):
        yield f"  {'Also' if number else 'Cause'}: {finding.cause or 'unexplained'} ({place})"
        yield _wrapped(f"{finding.detail}.", "    ")
        if finding.remedy:
            yield _wrapped(f"Remedy: {finding.remedy}.", "    ")
    if len(groups) > _MOST_FINDINGS:
        yield f"  And {len(groups) - _MOST_FINDINGS} more, which --json and --html list."
    if result.smallest:
        first, *boundaries = wording.smallest_lines(result.smallest)
        yield f"  {first}"
        yield from (f"    {line}" for line in boundaries)
    yield from (f"  {line}" for line in wording.skip_lines(result))


def _table(results: Sequence[TargetResult], depth: int) -> Iterator[str]:
    if not results:
        return
    yield "Error over allowance for each layer's worst tensor, forward / backward. ! marks a failure."
    widths = [max(_COLUMN, len(result.name)) for result in results]

    def row(label: str, cells: Sequence[str]) -> str:
        return f"{label:<7}" + "".join(f" {cell:>{width}}" for cell, width in zip(cells, widths, strict=True))

    yield row("layer", [result.name for result in results])
    rows = {"embed": [-1]}
    for part in np.array_split(np.arange(depth), min(depth, _MOST_ROWS)):
        rows[f"{part[0]}-{part[-1]}" if len(part) > 1 else str(part[0])] = part.tolist()
    for label, layers in (rows | {"pooler": [depth]}).items():
        found = [[item for item in result.comparisons if item.key.layer in layers] for result in results]
        if any(found):
            yield row(
                label, [" / ".join(_cell(items, way) for way in (FORWARD, BACKWARD)) for items in found]
            )


def _cell(comparisons: Sequence[Comparison], direction: str) -> str:
    chosen = [item for item in comparisons if item.key.direction == direction]
    if not chosen:
        return f"{'-':>5}"
    mark = "" if all(item.passed for item in chosen) else "!"
    return f"{mark + wording.ratio_text(max(item.ratio for item in chosen)):>5}"


def summaries(report: Result, details: Callable[[TargetResult], Sequence[str]]) -> Iterator[str]:
    """A line for each target. For one that ran, `details` gives the end of that line, and any more lines."""
    width = max(len(result.name) for result in report.targets)
    for result in report.targets:
        if result.reason:
            ending, *more = f": {result.reason}", *result.output.splitlines()
        else:
            ending, *more = details(result)
        yield f"{result.name:<{width}}  {result.status}{ending}"
        yield from (f"    {line}" for line in more)


def _summary(result: TargetResult, report: Result) -> str:
    tf32 = " with TF32" if result.header and result.header.tf32 else ""
    pairs = (
        f"; with {pair.first}: {wording.pair_line(pair)}"
        for pair in report.pairs
        if pair.second == result.name
    )
    facts = [
        f"{result.backend}{tf32}",
        f"{len(result.comparisons)} comparisons",
        wording.scenario_tally(result),
        f"worst error {wording.ratio_text(result.worst_ratio)} of the allowance"
        * isinstance(report.subject, ModelSummary),
    ]
    return f" on {', '.join(filter(None, facts))}{''.join(pairs)}"


def not_checked(report: Result) -> Iterator[str]:
    yield "Not checked:"
    yield from (_wrapped(note, "  ") for note in report.not_checked)
    owners: dict[str, list[str]] = {}
    for result in report.targets:
        for note in result.not_checked:
            owners.setdefault(note, []).append(result.name)
    yield from (_wrapped(f"{', '.join(names)}: {note}", "  ") for note, names in owners.items())


def _wrapped(text: str, indent: str) -> str:
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=f"{indent}  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
