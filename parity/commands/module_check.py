"""`bert-parity check --module` and `sweep --module`."""

import argparse
from collections.abc import Callable
from dataclasses import fields, replace

from bert_parity.fixtures.core.atomic import write_text
from bert_parity.fixtures.core.errors import InputError
from bert_parity.parity.commands import options
from bert_parity.parity.replacements.apex import MASKS
from bert_parity.parity.replacements.replacement import Replacement
from bert_parity.parity.replacements.table import REPLACEMENTS, TARGETS
from bert_parity.parity.replacements.workload import check_module, in_workers
from bert_parity.parity.reports import modules as report
from bert_parity.parity.reports.data import as_json
from bert_parity.parity.runners import pool
from bert_parity.parity.runners.spec import Target

# What means the same for a module as for an encoder. `batch` and `layers` are fields of a subject.
_SHARED = {"seed", "seeds", "target", "dtype", "device", "dropout", "python", "timeout", "quiet", "require"}
_SHARED |= {"rtol", "atol", "json", "html", "module"}
_OWN = {item.name for subject in REPLACEMENTS.values() for item in fields(subject)} - {"batch", "layers"}


Command = Callable[[argparse.Namespace], int]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "apex, Ascend and FasterTransformer modules",
        "These also take --batch, --layers and the options for targets and the verdict. "
        "A target's FUNCTION is the class or function that stands in for ours.",
    )
    add, switch = group.add_argument, argparse.BooleanOptionalAction
    add("--module", choices=list(REPLACEMENTS), help="check this, and not a BERT encoder")
    add("--length", type=int, metavar="N", help="of the queries, or of the decoder's memory (default: 24)")
    add("--source-length", type=int, metavar="N", help="of the keys (default: --length)")
    add("--heads", type=int, metavar="N", help="default: 4")
    add("--head-size", type=int, metavar="N", help="default: 32")
    add("--bias", action=switch, help="default: with biases")
    add("--norm-add", action=switch, help="apex's include_norm_add")
    add("--separate-qkv", action=switch, help="apex's separate_qkv_params")
    add("--attention-mask", choices=MASKS, help="apex's kind of mask (default: padding)")
    add("--evaluation", action=switch, help="apex's is_training=False")
    add("--float-softmax", action=switch, help="Ascend's softmax_use_float (default: on)")
    add("--steps", type=int, metavar="N", help="of the decoder (default: --length)")
    add("--time", action=switch, help="also time each decoder")
    parser.set_defaults(default_of=parser.get_default)


def unless_module(run_encoders: Command) -> Command:
    """A command that checks a module if it is given `--module`, and otherwise encoders."""

    def run(arguments: argparse.Namespace) -> int:
        given = {name for name, value in vars(arguments).items() if value != arguments.default_of(name)}
        if arguments.module is None:
            _refuse(given & _OWN, "needs --module")
            return run_encoders(arguments)
        kind = REPLACEMENTS[arguments.module]
        own = given & {item.name for item in fields(kind)}
        _refuse(given - own - _SHARED, f"does not apply to --module {kind.name}")
        return _run(kind(**{name: getattr(arguments, name) for name in own}), arguments)

    return run


def _refuse(names: set[str], complaint: str) -> None:
    if names:
        raise InputError(f"--{min(names).replace('_', '-')} {complaint}.")


def _interpreters(arguments: argparse.Namespace) -> dict[str, str | None]:
    targets = [Target.of(name) for name in arguments.target or TARGETS]
    for name in [target.name for target in targets if target.built_in] + arguments.require:
        if name not in TARGETS or name not in [target.name for target in targets]:
            raise InputError(f"{name} is not run here. A module's targets are {', '.join(TARGETS)}.")
    pool.check_timeout(arguments.timeout)
    return pool.interpreters_for(targets, options.interpreters_from(arguments))


def _run(subject: Replacement, arguments: argparse.Namespace) -> int:
    first, seeds = options.settings_from(arguments), getattr(arguments, "seeds", 1)
    if seeds < 1:
        raise InputError(f"--seeds is {seeds}. Give 1 or more.")
    required, outcomes, lines = [*arguments.target, *arguments.require], [], []
    with in_workers(_interpreters(arguments), arguments.timeout) as runner:
        for seed in range(first.seed, first.seed + seeds):
            outcomes.append(check_module(subject, replace(first, seed=seed), runner, required))
            if "seeds" in arguments:
                lines += (latest := report.seed_lines(outcomes[-1]))
                print(*latest, sep="\n", flush=True)
            if outcomes[-1].exit_status == 2:  # Another seed would not help.
                break
    text = report.describe(outcomes)
    try:
        print("\n" * bool(lines) + text, flush=True)
    finally:
        if arguments.json:
            write_text(arguments.json, as_json(report.report_data(outcomes)))
        if getattr(arguments, "html", None):
            write_text(arguments.html, report.web_page("\n".join([*lines, text])))
    return report.exit_status(outcomes)
