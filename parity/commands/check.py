"""`bert-parity check`."""

import argparse
import contextlib

from bert_parity.parity.checking import run_check
from bert_parity.parity.commands import module_check, options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_fixture_options(parser)
    options.add_target_options(parser)
    options.add_plan_options(parser)
    options.add_verdict_options(parser)
    module_check.add_arguments(parser)


@module_check.unless_module
def run(arguments: argparse.Namespace) -> int:
    settings, plan = options.settings_from(arguments), options.plan_from(arguments)
    with contextlib.closing(options.pool_from(arguments, plan)) as pool:
        report = run_check(pool, plan, options.fixture_from(arguments, settings), settings)
    return options.publish(report, arguments)
