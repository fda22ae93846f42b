"""`bert-parity record`."""

import argparse
import contextlib

from bert_parity.fixtures.core.errors import InputError
from bert_parity.parity.commands import options
from bert_parity.parity.pipeline.encoder import EncoderWorkload
from bert_parity.parity.pipeline.portable import export_trace
from bert_parity.parity.runners.spec import RunFailure


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_output_option(parser, "trace.h5")
    options.add_fixture_options(parser)
    options.add_target_options(parser)
    options.add_scenario_options(parser)


def run(arguments: argparse.Namespace) -> int:
    if len(arguments.target) != 1:
        raise InputError("A trace is of one target. Give --target once.")
    settings, lineup = options.settings_from(arguments), options.lineup_from(arguments)
    name, path = lineup.targets[0].name, options.output_from(arguments)
    with contextlib.closing(options.pool_from(arguments, lineup)) as pool:
        fixture = options.fixture_from(arguments, settings)
        workload = EncoderWorkload(fixture, settings)
        outcome = workload.start(pool, lineup)[name].result()
        if isinstance(outcome, RunFailure):
            raise InputError(f"{name} could not run: {outcome.reason}\n{outcome.output}".strip())
        export_trace(outcome, workload.fixture, path, workload.suite.scenarios)
    print(f"Wrote {path}: {name} in {outcome.header.dtype} on {outcome.header.backend}, {fixture.source}")
    return 0
