"""`bert-parity doctor`."""

import argparse
import json
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from bert_parity.parity.commands import options
from bert_parity.parity.runners import health
from bert_parity.parity.runners.framework import FRAMEWORKS
from bert_parity.parity.runners.health import BROKEN, MARK, OK, Health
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
    results: list[Health] = []
    with ThreadPoolExecutor() as executor:
        for found in executor.map(lambda part: _examine(part, python.get(part, python.get(""))), parts):
            for result in found:
                print(f"{result.part:<26}{result.status:<8}{result.detail}", flush=True)
                if result.remedy:
                    print(f"{'':<34}To mend: {result.remedy}")
            results += found
    status, verdict = 0, "All that is installed works"
    if broken := [result.part for result in results if result.status == BROKEN]:
        status, verdict = 1, f"Broken: {', '.join(broken)}"
    elif not any(result.status == OK and result.part.startswith(FRAMEWORKS) for result in results):
        status, verdict = 2, "No framework is installed, so nothing can be checked"
    data = {"passed": status == 0, "parts": [result._asdict() for result in results]}
    options.publish(arguments, f"\n{verdict}", data)
    return status


def _examine(part: str, python: str | None) -> list[Health]:
    command = python_command(python, health.__name__, f"child.main({part!r})")
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT)
    except subprocess.TimeoutExpired:
        return [
            Health(
                part, BROKEN, f"no answer within {_TIMEOUT} s", "check that the GPU and its driver respond"
            )
        ]
    results = [
        Health(*json.loads(line.removeprefix(MARK)))
        for line in done.stdout.splitlines()
        if line.startswith(MARK)
    ]
    if done.returncode or not results:
        last = "".join(done.stderr.strip().splitlines()[-1:])
        results.append(
            Health(part, BROKEN, f"crashed with status {done.returncode}: {last}", f"reinstall {part}")
        )
    return results
