"""`bert-parity check`."""

import argparse
import contextlib
import sys

from bert_parity.parity.commands import module_check, options
from bert_parity.parity.pipeline import stages
from bert_parity.parity.pipeline.failures import save_failure


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_fixture_options(parser)
    options.add_target_options(parser)
    options.add_scenario_options(parser).add_argument(
        "--save-failure",
        type=options.output_path,
        metavar="F.h5",
        help="write the smallest batch that fails, as a fixture",
    )
    options.add_lineup_options(parser)
    options.add_verdict_options(parser)
    module_check.add_arguments(parser)


@module_check.unless_module
def run(arguments: argparse.Namespace) -> int:
    settings, lineup = options.settings_from(arguments), options.lineup_from(arguments)
    with contextlib.closing(options.pool_from(arguments, lineup)) as pool:
        report = stages.run(pool, lineup, options.workload_from(arguments, pool, lineup, settings))
    status = options.publish_encoders(report, arguments)
    if arguments.save_failure and (name := save_failure(report, arguments.save_failure)):
        print(
            f"Wrote {arguments.save_failure}, on which {name} fails. Check it with --fixture.",
            file=sys.stderr,
        )
    return status
