"""The `bert-parity` command.

To add a command, write a module with `add_arguments(parser)` and `run(arguments) -> exit status`, and give
it a row in `COMMANDS`. It refuses bad input by raising `InputError`.
"""

import argparse
import importlib
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

from bert_parity.fixtures.core.errors import InputError, InputNotice, first_line

# Name: (module in `commands`, summary).
COMMANDS = {
    "check": ("check", "run encoders and compare them with the oracle and with each other"),
    "sweep": ("sweep", "repeat a check over many seeds"),
    "blind-spots": ("blind_spots", "plant every known fault, and list those that a check would miss"),
    "record": ("record", "run one encoder and write its trace, to be compared anywhere"),
    "compare": ("compare", "judge traces, or compare two files of named arrays"),
    "convert": ("convert", "write a checkpoint under another library's names"),
    "doctor": ("doctor", "test the frameworks and back ends on this machine"),
    "fixture": ("fixture", "write weights and a batch to an HDF5 file"),
    "train": ("train", "train encoders side by side, and compare loss and weights step by step"),
}

_BAD_INPUT = 2
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGXCPU)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    # One that is ignored, as under nohup, stays so.
    heeded = [number for number in _ENDING_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, _exit_on_signal) for number in heeded}
    try:
        arguments = _parser(words).parse_args(words)
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return int(arguments.run(arguments))
    except KeyboardInterrupt:
        _complain("interrupted")
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python complains as it exits.
    except InputError as error:
        _complain(str(error))
    except MemoryError as error:
        _complain(f"ran out of memory ({first_line(error)}). Use a smaller batch or fewer layers.")
    except OSError as error:
        _complain(f"{first_line(error)}. Check the path, and that the disk has room.")
    except Exception:
        # Python's own status for this would be 1, which here means that the models differ.
        traceback.print_exc()
        _complain("this is a fault in bert-parity itself, and no verdict on any model")
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return _BAD_INPUT


def _parser(words: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bert-parity",
        description="Prove that BERT encoders compute the same thing, or find where and why they do not.",
        epilog="Exit status: 0 all agree, 1 a mismatch, 2 bad input or a target that could not run.",
    )
    parser.add_argument("--version", action="version", version=_version() if "--version" in words else "")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (module_name, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if words[:1] == [name]:  # The others' imports would only cost time.
            module = importlib.import_module(f"bert_parity.parity.commands.{module_name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def _version() -> str:
    from importlib import metadata

    try:
        return f"bert-parity {metadata.version('bert-parity')}"
    except metadata.PackageNotFoundError:
        return "bert-parity (not installed)"


def _exit_on_signal(number: int, frame: object) -> None:
    for each in _ENDING_SIGNALS:  # A closing terminal sends two, and the second would cut the cleaning short.
        if signal.getsignal(each) == _exit_on_signal:
            signal.signal(each, signal.SIG_IGN)
    raise SystemExit(128 + number)  # Unwinding ends the targets and removes their traces.


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    _complain(f"{'note' if issubclass(category, InputNotice) else 'warning'}: {message}")


def _complain(message: str) -> None:
    print(f"bert-parity: {message}", file=sys.stderr)
