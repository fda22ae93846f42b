"""The report as one web page, with no script and nothing to fetch. Text from outside is escaped."""

from base64 import b64encode
from collections.abc import Iterable, Iterator
from html import escape
from pathlib import Path

from bert_parity.parity.core.results import (
    ERROR,
    FAILED,
    PASSED,
    SKIPPED,
    FixtureSummary,
    Result,
    ScenarioResult,
    TargetResult,
)
from bert_parity.parity.reports import figures, wording

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_URGENCY = (FAILED, ERROR, PASSED, SKIPPED)


def web_page(report: Result) -> str:
    results = sorted(report.targets, key=lambda result: _URGENCY.index(result.status))
    notes = [*report.not_checked, *(f"{item.name}: {note}" for item in results for note in item.not_checked)]
    return _page(
        wording.verdict_line(report),
        report.exit_status,
        f'<p class="soft">{escape("; ".join(wording.subject_lines(report)))}</p>',
        *(block for result in results for block in _findings(result, named=len(results) > 1)),
        *(block for result in results for block in _target(result, report)),
        _scenario_table(report),
        f"<h2>Not checked</h2>{_list(notes)}",
    )


def text_page(text: str, exit_status: int, png: bytes = b"") -> str:
    """A report that ends with its verdict, as a page, under a picture if there is one."""
    picture = f'<img alt="The curves" width="100%" src="data:image/png;base64,{b64encode(png).decode()}">'
    return _page(text.rpartition("\n")[2], exit_status, picture if png else "", f"<pre>{escape(text)}</pre>")


def _page(verdict: str, exit_status: int, *blocks: str) -> str:
    style = Path(__file__).with_name("page.css").read_text()
    parts = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(verdict)}</title><style>{style}</style></head><body>",
        f'<h1 class="{(PASSED, FAILED, ERROR)[exit_status]}">{escape(verdict)}</h1>',
    ]
    return "\n".join([*parts, *blocks]) + "</body></html>\n"


def _findings(result: TargetResult, named: bool) -> Iterator[str]:
    owner = f"{escape(result.name)}: " if named else ""
    for place, finding in wording.grouped_findings(result.findings):
        remedy = f"<p>Remedy: {escape(finding.remedy)}.</p>" if finding.remedy else ""
        what = (
            f"<b>{escape(finding.cause or 'unexplained')}</b> at {escape(place)}. {escape(finding.detail)}."
        )
        yield f'<div class="finding"><p>{owner}{what}</p>{remedy}</div>'
    if result.smallest:
        yield f"<p>{owner}{escape('. '.join(wording.smallest_lines(result.smallest)))}.</p>"
    yield from (f"<p>{owner}{escape(line)}</p>" for line in wording.skip_lines(result))


def _scenario_table(report: Result) -> str:
    """A row for each scenario and a column for each target. Rows that all passed are folded away."""
    results = [result for result in report.targets if result.scenarios]
    columns = [{item.name: item for item in result.scenarios} for result in results]
    names = list(dict.fromkeys(name for column in columns for name in column))
    if len(names) < 2:
        return ""

    def table(chosen: list[str]) -> str:
        head = "".join(f"<th>{escape(result.name)}</th>" for result in results)
        rows = [f"<tr><th>Scenario</th>{head}</tr>"]
        for name in chosen:
            cells = "".join(_scenario_cell(column.get(name)) for column in columns)
            rows.append(f"<tr><th>{escape(name)}</th>{cells}</tr>")
        return f'<div class="scroll"><table class="scenarios">{"".join(rows)}</table></div>'

    notable = {item.name for result in results for item in result.scenarios if item.status != PASSED}
    parts = ["<h2>Scenarios <small>with the worst error over allowance</small></h2>"]
    if notable:
        parts.append(table([name for name in names if name in notable]))
    if clean := [name for name in names if name not in notable]:
        summary = f"<summary>{wording.count(len(clean), 'scenario')} passed</summary>"
        parts.append(f"<details>{summary}{table(clean)}</details>")
    return "".join(parts)


def _scenario_cell(item: ScenarioResult | None) -> str:
    if item is None:
        return '<td class="soft">left out</td>'
    detail = item.reason or (wording.ratio_text(item.worst_ratio) if item.comparisons else "")
    status = f'<span class="{item.status}">{item.status}</span>'
    return f'<td>{status} <span class="soft">{escape(detail)}</span></td>'


def _target(result: TargetResult, report: Result) -> Iterator[str]:
    status = f'<span class="{result.status}">{result.status}</span>'
    yield f"<h2>{escape(result.name)} {status} <small>{escape(_machine(result))}</small></h2>"
    if result.reason:
        yield f"<pre>{escape(result.reason)}\n{escape(result.output)}</pre>"
    if result.divergence:
        lines = [
            f"First divergence: {result.first_divergence}",
            *wording.mismatch_lines(result.divergence, result.batch or report.subject),
        ]
        yield f"<p>{escape('. '.join(lines))}.</p>"
    yield from (f"<p>{escape(line)}.</p>" for line in wording.pooling_lines(result))
    if result.rounding:
        yield _list(wording.rounding_lines(result))
    for pair in report.pairs:
        if pair.second == result.name:
            yield f"<p>With {escape(pair.first)}: {escape(wording.pair_line(pair))}.</p>"
    if pairing := "\n".join(wording.pairing_lines(result)):
        yield f"<pre>{escape(pairing)}</pre>"
    if result.comparisons and isinstance(report.subject, FixtureSummary):
        yield figures.heat_map(result, report.subject) + figures.legend()
        pictures = figures.depth_chart(result, report.subject) + figures.token_map(
            result, result.batch or report.subject
        )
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
