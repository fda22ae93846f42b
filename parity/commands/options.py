"""Groups of options that several commands share, and what they turn into."""

import argparse
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from bert_parity.fixtures.core.atomic import write_text
from bert_parity.fixtures.core.errors import InputError
from bert_parity.fixtures.model.precision import CHECKED
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.fixtures.scenarios.generate import PRESETS
from bert_parity.fixtures.scenarios.plans import DEFAULT, GROUPS
from bert_parity.parity.core.results import Result
from bert_parity.parity.core.settings import DEVICES, MASK_CONVENTIONS, Settings
from bert_parity.parity.generic.choosing import choose_workload, with_stock_reference
from bert_parity.parity.pipeline.inputs import FIXTURE_OPTIONS, choose_fixture, read_mapping
from bert_parity.parity.pipeline.stages import Lineup, Workload
from bert_parity.parity.reports.data import as_json, report_data
from bert_parity.parity.reports.html import web_page
from bert_parity.parity.reports.text import describe
from bert_parity.parity.runners.pool import Pool, Progress
from bert_parity.parity.runners.spec import BUILT_IN, HUGGING_FACE, Target


def add_fixture_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("weights and inputs").add_argument
    add("--preset", choices=list(PRESETS), help="generated weights and inputs (default: tiny)")
    add("--checkpoint", metavar="NAME|DIR|FILE", help="trained weights, run on real text")
    add("--fixture", metavar="F.h5", help="a file from `bert-parity fixture`")
    add("--text", metavar="FILE", help="sentences for the checkpoint, one a line")
    add("--config", metavar="F.json", help="the checkpoint's config, if it is not beside it")
    add("--shard", metavar="F.hdf5", help="take the token ids from an MLPerf pre-training shard")
    add(
        "--lengths",
        type=_lengths,
        metavar="mixed|full|N,N,...",
        help="a preset's sequence lengths (default: mixed)",
    )
    add("--batch", type=int, metavar="N", help="sequences in a preset's or a shard's batch")
    add("--max-length", type=int, metavar="N", help="a preset's padded length")
    add("--layers", type=int, metavar="N", help="the number of layers")
    add("--seed", type=int, default=0, metavar="N", help="for everything random (default: 0)")


def add_target_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("targets").add_argument
    built_in = ", ".join(BUILT_IN)
    add(
        "--target",
        action="append",
        default=[],
        metavar="NAME|FILE.py:FUNCTION|MODEL",
        help=f"may be repeated; MODEL is an .onnx, a .pt2 or a Paddle inference file; built in: {built_in}",
    )
    add_dtype_option(parser)
    add("--device", choices=DEVICES, default="auto", help="default: auto, the GPU if there is one")
    add(
        "--dropout",
        type=float,
        metavar="P",
        help="training mode with this dropout (default: evaluation mode)",
    )
    masks = "; ".join(f"{name}: {meaning}" for name, meaning in MASK_CONVENTIONS.items())
    add(
        "--mask",
        choices=list(MASK_CONVENTIONS),
        default="auto",
        metavar="KIND",
        help=f"the mask that your model takes. {masks}",
    )
    add(
        "--mapping",
        metavar="F.json",
        help="roles, or the reference's names, for parameters that are not recognised",
    )
    add("--keep-weights", action="store_true", help="check the weights that your model loaded itself")
    add("--forward-only", action="store_true", help="run without gradients")
    add_python_option(parser)
    add(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="for each target on each batch (default: 120, and more for a large fixture)",
    )
    add("--quiet", action="store_true", help="print no progress")


def add_scenario_options(parser: argparse.ArgumentParser, default: str = DEFAULT) -> Any:
    group = parser.add_argument_group("scenarios", f"Their groups are {', '.join(GROUPS)}.")
    group.add_argument(
        "--scenarios",
        default=default,
        metavar="default|fixture|all|NAME,...",
        help="default: what any port of this config must get right. fixture: the fixture's batch alone. "
        "all: also other configs, longer sequences and harsher values",
    )
    group.add_argument(
        "--skip-scenarios", default="", metavar="NAME,...", help="scenarios or groups to leave out"
    )
    return group


def add_python_option(parser: argparse.ArgumentParser) -> None:
    whose = "for a target's name, for torch or paddle's built-in targets, or without WHO for all"
    parser.add_argument(
        "--python", action="append", default=[], metavar="[WHO=]PATH", help=f"another interpreter: {whose}"
    )


def add_dtype_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", choices=list(CHECKED), default="float32", help="default: float32")


def add_lineup_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what counts").add_argument
    add(
        "--reference",
        metavar=f"FILE.py:FUNCTION|{HUGGING_FACE}",
        help="a model to run in float64, in place of the oracle. "
        "A function with no parameter may build one of any architecture",
    )
    add(
        "--inputs",
        metavar="F.npz|FILE.py:FUNCTION",
        help="the arguments of a model of any architecture (default: made from its signature)",
    )
    add(
        "--require",
        action="append",
        default=[],
        metavar="NAME",
        help="a default target that may not be skipped",
    )


def add_verdict_options(parser: argparse.ArgumentParser, html: bool = True) -> None:
    add = parser.add_argument_group("verdict").add_argument
    add("--rtol", type=float, help="replaces the measured allowance")
    add("--atol", type=float, help="replaces the measured allowance")
    add("--json", type=output_path, metavar="F", help="also write the result as JSON")
    if html:
        add("--html", type=output_path, metavar="F", help="also write the result as one web page")


def add_output_option(parser: argparse.ArgumentParser, default: str) -> None:
    either = parser.add_mutually_exclusive_group()
    either.add_argument(
        "path", nargs="?", type=output_path, metavar="OUT", help=f"the file to write (default: {default})"
    )
    either.add_argument("-o", "--out", "--output", type=output_path, default=default, help="the same")


def output_from(arguments: argparse.Namespace) -> str:
    return arguments.path or arguments.out


def settings_from(arguments: argparse.Namespace) -> Settings:
    given = {item.name: getattr(arguments, item.name) for item in fields(Settings) if item.name in arguments}
    given["mapping"] = read_mapping(given.get("mapping"), roles=not getattr(arguments, "reference", None))
    return Settings(**given)


def fixture_from(arguments: argparse.Namespace, settings: Settings) -> Fixture:
    return choose_fixture(settings, **{name: getattr(arguments, name) for name in FIXTURE_OPTIONS})


def lineup_from(arguments: argparse.Namespace) -> Lineup:
    reference = getattr(arguments, "reference", None)
    targets = [Target.of(name) for name in arguments.target]
    lineup = Lineup.of(
        targets, None if reference is None else Target.of(reference), getattr(arguments, "require", ())
    )
    return (
        with_stock_reference(lineup, arguments.inputs, arguments.checkpoint, arguments.config)
        if "inputs" in arguments
        else lineup
    )


def workload_from(
    arguments: argparse.Namespace, pool: Pool, lineup: Lineup, settings: Settings
) -> Workload[Any]:
    sources = {name: getattr(arguments, name) for name in FIXTURE_OPTIONS}
    saves = bool(getattr(arguments, "save_failure", None))
    return choose_workload(pool, lineup, settings, arguments.inputs, saves, **sources)


def interpreters_from(arguments: argparse.Namespace) -> dict[str, str]:
    return dict(item.rpartition("=")[::2] for item in arguments.python)


def pool_from(
    arguments: argparse.Namespace, lineup: Lineup, reuse: bool = False, in_turn: bool = False
) -> Pool:
    progress = None if arguments.quiet or reuse else progress_printer()
    return Pool(lineup.everyone, interpreters_from(arguments), arguments.timeout, progress, reuse, in_turn)


def progress_printer() -> Progress:
    """Lines on standard error. A step that repeats is shown every few seconds."""
    start = time.monotonic()
    shown: dict[str, float] = {}

    def show(message: str) -> None:
        now, step = time.monotonic(), message.partition(",")[0]
        if step not in shown or now - shown[step] > 5:
            shown[step] = now
            sys.stderr.write(f"[{now - start:5.1f} s] {message}\n")

    return show


def publish(
    arguments: argparse.Namespace, text: str, data: dict[str, Any], page: Callable[[], str] | None = None
) -> None:
    """Print the report, and write the files that were asked for, even if the reader has gone."""
    try:
        print(text, flush=True)
    finally:
        if arguments.json:
            write_text(arguments.json, as_json(data))
        if page and getattr(arguments, "html", None):
            write_text(arguments.html, page())


def publish_encoders(report: Result, arguments: argparse.Namespace) -> int:
    publish(arguments, describe(report), report_data(report), lambda: web_page(report))
    return report.exit_status


def over_seeds(arguments: argparse.Namespace, check: Callable[[Settings], Result]) -> Iterator[Result]:
    """One result for each of `--seeds`, until one is an error, which another seed would not mend."""
    first, seeds = settings_from(arguments), getattr(arguments, "seeds", 1)
    if seeds < 1:
        raise InputError(f"--seeds is {seeds}. Give 1 or more.")
    for seed in range(first.seed, first.seed + seeds):
        yield (report := check(replace(first, seed=seed)))
        if report.exit_status == 2:
            break


def output_path(path: str) -> str:
    """Refuse now what would be refused after the work is done."""
    folder = next(parent for parent in Path(path).absolute().parents if parent.exists())
    if os.path.isdir(path):
        raise argparse.ArgumentTypeError(f"{path} is a folder. Give the name of a file.")
    if not os.path.exists(path) and not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise argparse.ArgumentTypeError(f"{path} cannot be written. Give a path in a writable folder.")
    return path


def _lengths(text: str) -> str | list[int]:
    try:
        return text if text in ("mixed", "full") else [int(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r}: give mixed, full, or numbers such as 24,7,1") from None
