"""`bert-parity doctor`."""

import argparse
import json
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from bert_parity.fixtures.core.atomic import write_text
from bert_parity.parity.commands import options
from bert_parity.parity.reports.data import as_json
from bert_parity.parity.runners import health
from bert_parity.parity.runners.framework import FRAMEWORKS
from bert_parity.parity.runners.health import BROKEN, MARK, OK, Result
from bert_parity.parity.runners.pool import check_interpreters
from bert_parity.parity.runners.process import python_command

_TIMEOUT = 180


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_python_option(parser)
    parser.add_argument("--json", type=options.output_path, metavar="F", help="also write the result as JSON")


def run(arguments: argparse.Namespace) -> int:
    python, parts = options.interpreters_from(arguments), (*FRAMEWORKS, "kernels")
    check_interpreters(python, ())
    print(f"Python {platform.python_version()} at {sys.executable}\n", flush=True)
    results: list[Result] = []
    with ThreadPoolExecutor() as executor:
        for found in executor.map(lambda part: _examine(part, python.get(part, python.get(""))), parts):
            for result in found:
                print(f"{result.part:<26}{result.status:<8}{result.detail}", flush=True)
                if result.remedy:
                    print(f"{'':<34}To mend: {result.remedy}")
            results += found
    status = 0
    if broken := [result.part for result in results if result.status == BROKEN]:
        status = 1
        print(f"\nBroken: {', '.join(broken)}")
    elif not any(result.status == OK and result.part.startswith(FRAMEWORKS) for result in results):
        status = 2
        print("\nNo framework is installed, so nothing can be checked")
    else:
        print("\nAll that is installed works")
    if arguments.json:
        write_text(
            arguments.json,
            as_json({"passed": status == 0, "parts": [result._asdict() for result in results]}),
        )
    return status


def _examine(part: str, python: str | None) -> list[Result]:
    command = python_command(python, health.__name__, f"child.main({part!r})")
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT)
    except subprocess.TimeoutExpired:
        return [
            Result(
                part, BROKEN, f"no answer within {_TIMEOUT} s", "check that the GPU and its driver respond"
            )
        ]
    results = [
        Result(*json.loads(line.removeprefix(MARK)))
        for line in done.stdout.splitlines()
        if line.startswith(MARK)
    ]
    if done.returncode or not results:
        last = "".join(done.stderr.strip().splitlines()[-1:])
        results.append(
            Result(part, BROKEN, f"crashed with status {done.returncode}: {last}", f"reinstall {part}")
        )
    return results
