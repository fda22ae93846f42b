"""`bert-parity train`."""

import argparse
import contextlib
from dataclasses import replace
from pathlib import Path

from bert_parity.fixtures.core.atomic import atomic_path
from bert_parity.parity.commands import options
from bert_parity.parity.pipeline import stages
from bert_parity.parity.reports import training
from bert_parity.parity.reports.html import text_page
from bert_parity.parity.training.task import LEARNING_RATES, Recipe
from bert_parity.parity.training.workload import TrainingWorkload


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
    add("--html", type=options.output_path, metavar="F", help="also write the result as one web page")
    add("--plot", type=options.output_path, metavar="F.png|svg|pdf", help="also draw the curves")


def run(arguments: argparse.Namespace) -> int:
    rate = LEARNING_RATES[arguments.optimizer] if arguments.learning_rate is None else arguments.learning_rate
    recipe = Recipe(arguments.steps, arguments.optimizer, rate)
    if arguments.plot or arguments.html:
        from bert_parity.parity.reports import plot  # matplotlib is slow to import.

        kind = arguments.plot and plot.format_of(arguments.plot)
    settings, lineup = options.settings_from(arguments), options.lineup_from(arguments)
    lineup = replace(lineup, named=[*lineup.named, *lineup.required])
    with contextlib.closing(options.pool_from(arguments, lineup)) as pool:
        workload = TrainingWorkload(options.fixture_from(arguments, settings), settings, recipe)
        report = stages.run(pool, lineup, workload)
    text, status = training.describe(report), report.exit_status
    try:
        options.publish(
            arguments, text, training.report_data(report), lambda: text_page(text, status, plot.draw(report))
        )
    finally:
        if arguments.plot:
            with atomic_path(arguments.plot) as temporary:
                Path(temporary).write_bytes(plot.draw(report, kind))
    return status
