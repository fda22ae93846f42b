"""The report as one web page, with no script and nothing to fetch. Text from outside is escaped."""

from collections.abc import Iterable, Iterator
from html import escape
from pathlib import Path

from bert_parity.parity.core.results import ERROR, FAILED, PASSED, SKIPPED, Report, TargetResult
from bert_parity.parity.reports import figures, wording

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_URGENCY = (FAILED, ERROR, PASSED, SKIPPED)


def web_page(report: Report) -> str:
    verdict = escape(wording.verdict_line(report))
    results = sorted(report.targets, key=lambda result: _URGENCY.index(result.status))
    notes = [*report.not_checked, *(f"{item.name}: {note}" for item in results for note in item.not_checked)]
    parts = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{verdict}</title><style>{Path(__file__).with_name('page.css').read_text()}</style></head><body>",
        f'<h1 class="{(PASSED, FAILED, ERROR)[report.exit_status]}">{verdict}</h1>',
        f'<p class="soft">{escape("; ".join(wording.subject_lines(report)))}</p>',
        *(block for result in results for block in _findings(result, named=len(results) > 1)),
        *(block for result in results for block in _target(result, report)),
        f"<h2>Not checked</h2>{_list(notes)}</body></html>",
    ]
    return "\n".join(parts) + "\n"


def _findings(result: TargetResult, named: bool) -> Iterator[str]:
    owner = f"{escape(result.name)}: " if named else ""
    for place, finding in wording.grouped_findings(result.findings):
        remedy = f"<p>Remedy: {escape(finding.remedy)}.</p>" if finding.remedy else ""
        what = (
            f"<b>{escape(finding.cause or 'unexplained')}</b> at {escape(place)}. {escape(finding.detail)}."
        )
        yield f'<div class="finding"><p>{owner}{what}</p>{remedy}</div>'


def _target(result: TargetResult, report: Report) -> Iterator[str]:
    status = f'<span class="{result.status}">{result.status}</span>'
    yield f"<h2>{escape(result.name)} {status} <small>{escape(_machine(result))}</small></h2>"
    if result.reason:
        yield f"<pre>{escape(result.reason)}\n{escape(result.output)}</pre>"
    if result.divergence:
        lines = [
            f"First divergence: {result.first_divergence}",
            *wording.mismatch_lines(result.divergence, report.subject),
        ]
        yield f"<p>{escape('. '.join(lines))}.</p>"
    for pair in report.pairs:
        if pair.second == result.name:
            yield f"<p>With {escape(pair.first)}: {escape(wording.pair_line(pair))}.</p>"
    if result.comparisons:
        yield figures.heat_map(result, report.subject) + figures.legend()
        pictures = figures.depth_chart(result, report.subject) + figures.token_map(result, report.subject)
        yield f'<div class="figures">{pictures}</div>'


def _machine(result: TargetResult) -> str:
    if (header := result.header) is None:
        return ""
    facts = [
        header.backend,
        header.device,
        "TF32 on" if header.tf32 else "",
        *map(" ".join, header.versions.items()),
    ]
    return ", ".join(dict.fromkeys(filter(None, facts)))


def _list(items: Iterable[str]) -> str:
    return f"<ul>{''.join(f'<li>{escape(item)}</li>' for item in items)}</ul>"
