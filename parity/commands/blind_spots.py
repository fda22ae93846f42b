"""`bert-parity blind-spots`."""

import argparse
from dataclasses import asdict

from bert_parity.fixtures.core.errors import InputError
from bert_parity.parity.commands import options
from bert_parity.parity.diagnosis.blind_spots import Experiment, affordable
from bert_parity.parity.reports.wording import ratio_text

_ROW = "{:<20}{:<8}{:>15}  {:<14}{:.50}"
_WORDS = {True: "caught", False: "MISSED"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_fixture_options(parser)
    options.add_dtype_option(parser)
    parser.add_argument("--layer", type=int, metavar="N", help="where to plant (default: the middle)")
    parser.add_argument("--forward-only", action="store_true", help="as a check without gradients")
    options.add_verdict_options(parser, html=False)


def run(arguments: argparse.Namespace) -> int:
    settings = options.settings_from(arguments)
    whole = options.fixture_from(arguments, settings)
    fixture, depth = affordable(whole), whole.config.num_hidden_layers
    layer = depth // 2 if arguments.layer is None else arguments.layer
    if not 0 <= layer < depth:
        raise InputError(f"--layer is {layer}. Give 0 to {depth - 1}.")
    tolerance = "the given tolerance" if settings.overrides_allowance else "measured allowances"
    part = "" if fixture is whole else f", on {len(fixture.mask)} of its {len(whole.mask)} sequences"
    print(f"{fixture.source}{part}: each fault in layer {layer}, {settings.dtype}, {tolerance}\n")
    experiment, results = Experiment(fixture, settings), []
    print(_ROW.format("fault", "fixture", "error/allowance", "output alone", "planted"), flush=True)
    for trial in experiment.trials(layer):
        results.append(trial)
        print(
            _ROW.format(
                trial.cause,
                _WORDS[trial.caught],
                ratio_text(trial.ratio),
                _WORDS[trial.by_output],
                trial.detail,
            )
        )
    missed = [trial.cause for trial in results if not trial.caught]
    print()
    if experiment.false_alarms:
        print("This tolerance fails a correct model too, in tensors that are therefore left out")
    if unseen := [trial.cause for trial in results if not trial.by_output]:
        print(f"Comparing the output alone would miss {', '.join(unseen)}")
    if probed := [trial.cause for trial in results if trial.by_probe and not trial.caught]:
        print(f"Only the low-variance probe, which changes the weights, would show {', '.join(probed)}")
    verdict = (
        f"BLIND: {', '.join(missed)} would slip through" if missed else "Every known fault would be caught"
    )
    data = {"passed": not missed, "missed": missed, "faults": [asdict(trial) for trial in results]}
    options.publish(arguments, verdict, data)
    return 1 if missed else 0
