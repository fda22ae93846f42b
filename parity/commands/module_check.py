"""`bert-parity check --module` and `sweep --module`."""

import argparse
import contextlib
from collections.abc import Callable
from dataclasses import fields

from bert_parity.fixtures.core.errors import InputError
from bert_parity.parity.commands import options
from bert_parity.parity.pipeline import stages
from bert_parity.parity.pipeline.stages import Lineup
from bert_parity.parity.replacements.apex import MASKS
from bert_parity.parity.replacements.replacement import Replacement
from bert_parity.parity.replacements.table import REPLACEMENTS, TARGETS
from bert_parity.parity.replacements.workload import ModuleWorkload
from bert_parity.parity.reports import modules, seeds
from bert_parity.parity.reports.html import text_page
from bert_parity.parity.runners.spec import Target

# What means the same for a module as for an encoder. `batch` and `layers` are fields of a `Replacement`.
_SHARED = {"seed", "seeds", "target", "dtype", "device", "dropout", "python", "timeout", "quiet", "require"}
_SHARED |= {"rtol", "atol", "json", "html", "module"}
_OWN = {item.name for kind in REPLACEMENTS.values() for item in fields(kind)} - {"batch", "layers"}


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


def _lineup(arguments: argparse.Namespace) -> Lineup:
    targets = [Target.of(name) for name in dict.fromkeys(arguments.target or TARGETS)]
    for name in [target.name for target in targets if target.built_in] + arguments.require:
        if name not in TARGETS or name not in [target.name for target in targets]:
            raise InputError(f"{name} is not run here. A module's targets are {', '.join(TARGETS)}.")
    return Lineup(targets, required=[*arguments.target, *arguments.require])


def _run(module: Replacement, arguments: argparse.Namespace) -> int:
    lineup, reports, is_sweep = _lineup(arguments), [], "seeds" in arguments
    with contextlib.closing(options.pool_from(arguments, lineup, reuse=True, in_turn=True)) as pool:
        for report in options.over_seeds(
            arguments, lambda settings: stages.run(pool, lineup, ModuleWorkload(module, settings))
        ):
            reports.append(report)
            if is_sweep:
                print(*seeds.seed_lines(report, "could not run", modules.pair_line), sep="\n", flush=True)
    text, status = modules.describe(*reports), seeds.deciding(reports).exit_status
    options.publish(
        arguments, "\n" * is_sweep + text, modules.report_data(*reports), lambda: text_page(text, status)
    )
    return status
