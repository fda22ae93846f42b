"""`bert-parity record`."""

import argparse
import contextlib

from bert_parity.fixtures.core.errors import InputError
from bert_parity.parity.checking import on_this_machine, oracle_for, start_targets
from bert_parity.parity.commands import options
from bert_parity.parity.portable import export_trace
from bert_parity.parity.runners.recorder import Mishap
from bert_parity.parity.sizes import require_disk
from bert_parity.parity.verdict.yardsticks import OracleYardstick


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_output_option(parser, "trace.h5")
    options.add_fixture_options(parser)
    options.add_target_options(parser)


def run(arguments: argparse.Namespace) -> int:
    if len(arguments.target) != 1:
        raise InputError("A trace is of one target. Give --target once.")
    settings, plan = on_this_machine(options.settings_from(arguments)), options.plan_from(arguments)
    name, path = plan.targets[0].name, options.output_from(arguments)
    with contextlib.closing(options.pool_from(arguments, plan)) as pool:
        fixture = options.fixture_from(arguments, settings)
        require_disk(fixture, settings.dtype, 1, pool.folder)
        yardstick = OracleYardstick(oracle_for(fixture, settings), settings.forward_only)
        outcome = start_targets(pool, plan.targets, fixture, settings, yardstick)[name].result()
        if isinstance(outcome, Mishap):
            raise InputError(f"{name} could not run: {outcome.reason}\n{outcome.output}".strip())
        export_trace(outcome, fixture, path)
    print(f"Wrote {path}: {name} in {settings.dtype} on {outcome.header.backend}, {fixture.source}")
    return 0
