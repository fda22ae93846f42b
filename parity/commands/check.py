"""`bert-parity check`."""

import argparse
import contextlib

from bert_parity.parity.commands import module_check, options
from bert_parity.parity.pipeline import stages
from bert_parity.parity.pipeline.encoder import EncoderWorkload


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_fixture_options(parser)
    options.add_target_options(parser)
    options.add_lineup_options(parser)
    options.add_verdict_options(parser)
    module_check.add_arguments(parser)


@module_check.unless_module
def run(arguments: argparse.Namespace) -> int:
    settings, lineup = options.settings_from(arguments), options.lineup_from(arguments)
    with contextlib.closing(options.pool_from(arguments, lineup)) as pool:
        report = stages.run(
            pool, lineup, EncoderWorkload(options.fixture_from(arguments, settings), settings)
        )
    return options.publish_encoders(report, arguments)
