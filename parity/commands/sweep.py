"""`bert-parity sweep`."""

import argparse
import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from bert_parity.fixtures.core.atomic import write_text
from bert_parity.fixtures.core.errors import InputError
from bert_parity.parity.commands import module_check, options
from bert_parity.parity.core.results import Report
from bert_parity.parity.pipeline.encoder import run_check
from bert_parity.parity.reports.data import as_json, pair_data
from bert_parity.parity.reports.wording import count, ratio_text, subject_lines, verdict_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--seeds", type=int, default=10, metavar="N", help="how many, from --seed on (default: 10)"
    )
    options.add_fixture_options(parser)
    options.add_target_options(parser)
    options.add_lineup_options(parser)
    options.add_verdict_options(parser, html=False)
    module_check.add_arguments(parser)


@module_check.unless_module
def run(arguments: argparse.Namespace) -> int:
    first, lineup = options.settings_from(arguments), options.lineup_from(arguments)
    if arguments.seeds < 1:
        raise InputError(f"--seeds is {arguments.seeds}. Give 1 or more.")
    if arguments.fixture and not first.dropout:
        raise InputError(
            "On a --fixture file every seed would run alike. Give --preset, --checkpoint or --dropout."
        )
    rows: list[dict[str, Any]] = []
    shown: Report | None = None
    with contextlib.closing(options.pool_from(arguments, lineup, reuse=True)) as pool:
        for seed in range(first.seed, first.seed + arguments.seeds):
            settings = replace(first, seed=seed)
            report = run_check(pool, lineup, options.fixture_from(arguments, settings), settings)
            if not rows:
                print(*subject_lines(report), verdict_line(report).partition(": ")[2], "", sep="\n")
            print(*_lines(report), sep="\n", flush=True)
            rows.append(_row(report))
            shown = shown or (None if report.passed else report)
            if report.exit_status == 2:  # Another seed would not help.
                break
    if shown:
        print(f"\nThe first seed that did not pass:\n\n{shown}")
    statuses = [row["exit_status"] for row in rows]
    status = 1 if 1 in statuses else max(statuses)
    print(f"\n{('PASS', 'FAIL', 'ERROR')[status]}: {_summary(rows)}")
    if arguments.json:
        write_text(arguments.json, as_json({"passed": status == 0, "seeds": rows}))
    return status


def _lines(report: Report) -> list[str]:
    worst = ratio_text(max(result.worst_ratio for result in report.targets))
    status = "passed" if report.passed else "FAILED"
    lines = [f"seed {report.settings.seed}: {status}, worst error {worst} of the allowance"]
    for pair in report.pairs:
        differing = (
            f"{pair.differing:,} of {pair.elements:,} elements differ, by {pair.summed_difference:.3g} in all"
        )
        lines.append(f"  {pair.second} with {pair.first}: {'bitwise equal' if pair.bitwise else differing}")
    return lines


def _row(report: Report) -> dict[str, Any]:
    targets = [
        {
            "name": item.name,
            "status": item.status,
            "backend": item.backend,
            "cause": item.cause,
            "worst_ratio": item.worst_ratio,
        }
        for item in report.targets
    ]
    pairs = [pair_data(pair) for pair in report.pairs]
    return {
        "seed": report.settings.seed,
        "exit_status": report.exit_status,
        "targets": targets,
        "pairs": pairs,
    }


def _summary(rows: Sequence[dict[str, Any]]) -> str:
    passed = sum(row["exit_status"] == 0 for row in rows)
    worst = max(target["worst_ratio"] for row in rows for target in row["targets"])
    skipped = [target["name"] for target in rows[0]["targets"] if target["status"] == "skipped"]
    summary = (
        f"{passed} of {count(len(rows), 'seed')} passed; worst error {ratio_text(worst)} of the allowance"
    )
    return f"{summary}; {', '.join(skipped)} skipped" if skipped else summary
