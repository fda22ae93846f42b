"""`bert-parity train`."""

import argparse
import contextlib

from bert_parity.fixtures.core.atomic import write_text
from bert_parity.fixtures.core.errors import InputError
from bert_parity.parity.commands import options
from bert_parity.parity.reports import training as reports
from bert_parity.parity.reports.data import as_json
from bert_parity.parity.training.task import LEARNING_RATES, Recipe
from bert_parity.parity.training.workload import run_training, timeout_for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_fixture_options(parser)
    options.add_target_options(parser)
    add = parser.add_argument_group("training").add_argument
    add("--steps", type=int, default=Recipe.steps, metavar="N", help=f"default: {Recipe.steps}")
    add("--optimizer", choices=list(LEARNING_RATES), default=Recipe.optimizer, help="default: %(default)s")
    rates = ", ".join(f"{rate:g} for {name}" for name, rate in LEARNING_RATES.items())
    add("--learning-rate", type=float, metavar="R", help=f"default: {rates}")
    add = parser.add_argument_group("verdict").add_argument
    add("--require", action="append", default=[], metavar="NAME", help="a target that may not be skipped")
    add("--json", type=options.output_path, metavar="F", help="also write every curve as JSON")
    add("--plot", type=options.output_path, metavar="F.png|svg|pdf", help="also draw the curves")


def run(arguments: argparse.Namespace) -> int:
    rate = LEARNING_RATES[arguments.optimizer] if arguments.learning_rate is None else arguments.learning_rate
    recipe = Recipe(arguments.steps, arguments.optimizer, rate)
    if arguments.plot:
        try:
            from bert_parity.parity.reports import plot
        except ModuleNotFoundError as error:
            raise InputError(f"--plot needs {error.name}. Install matplotlib.") from error
        plot.format_of(arguments.plot)
    settings, lineup = options.settings_from(arguments), options.lineup_from(arguments)
    fixture = options.fixture_from(arguments, settings)
    if arguments.timeout is None:
        arguments.timeout = timeout_for(fixture, recipe)
    with contextlib.closing(options.pool_from(arguments, lineup)) as pool:
        report = run_training(pool, lineup, fixture, settings, recipe)
    try:
        print(reports.describe(report), flush=True)
    finally:
        if arguments.json:
            write_text(arguments.json, as_json(reports.report_data(report)))
        if arguments.plot:
            plot.save_plot(report, arguments.plot)
    return report.exit_status
