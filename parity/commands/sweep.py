"""`bert-parity sweep`."""

import argparse
import contextlib

from bert_parity.fixtures.core.errors import InputError
from bert_parity.parity.commands import module_check, options
from bert_parity.parity.core.results import Result
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.pipeline import stages
from bert_parity.parity.reports import seeds
from bert_parity.parity.reports.text import describe
from bert_parity.parity.reports.wording import subject_lines, verdict_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--seeds", type=int, default=10, metavar="N", help="how many, from --seed on (default: 10)"
    )
    options.add_fixture_options(parser)
    options.add_target_options(parser)
    options.add_scenario_options(parser)
    options.add_lineup_options(parser)
    options.add_verdict_options(parser, html=False)
    module_check.add_arguments(parser)


@module_check.unless_module
def run(arguments: argparse.Namespace) -> int:
    if arguments.fixture and not arguments.dropout:
        raise InputError(
            "On a --fixture file every seed would run alike. Give --preset, --checkpoint or --dropout."
        )
    lineup, reports = options.lineup_from(arguments), list[Result]()

    def check(settings: Settings) -> Result:
        return stages.run(pool, lineup, options.workload_from(arguments, pool, lineup, settings))

    with contextlib.closing(options.pool_from(arguments, lineup, reuse=True)) as pool:
        for report in options.over_seeds(arguments, check):
            if not reports:
                print(*subject_lines(report), verdict_line(report).partition(": ")[2], "", sep="\n")
            print(*seeds.seed_lines(report), sep="\n", flush=True)
            reports.append(report)
    if failed := [report for report in reports if not report.passed]:
        print(f"\nThe first seed that did not pass:\n\n{describe(failed[0])}")
    data = {"passed": not failed, "seeds": [seeds.seed_data(report) for report in reports]}
    options.publish(arguments, f"\n{seeds.verdict_line(reports)}", data)
    return seeds.deciding(reports).exit_status
