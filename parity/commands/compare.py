"""`bert-parity compare`."""

import argparse
from collections.abc import Sequence
from typing import Any

import numpy as np

from bert_parity.fixtures.core.errors import InputError, require_file
from bert_parity.fixtures.scenarios.plans import ALL
from bert_parity.parity.commands import options
from bert_parity.parity.core.results import FAILED, PASSED
from bert_parity.parity.core.settings import DEVICES, Settings
from bert_parity.parity.core.tensors import FORWARD
from bert_parity.parity.pipeline.portable import compare_traces, is_trace
from bert_parity.parity.reports.data import comparison_data
from bert_parity.parity.reports.wording import count, ratio_text
from bert_parity.parity.verdict.dumps import Entry, compare_dumps


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "files", nargs="+", metavar="FILE", help="traces from `record`; or two .npz, HDF5 or reprod_log files"
    )
    add("--device", choices=DEVICES, default="auto", help="where the oracle runs")
    add("--common-keys", action="store_true", help="compare only the arrays that both plain files have")
    options.add_scenario_options(parser, ALL)
    options.add_verdict_options(parser)


def run(arguments: argparse.Namespace) -> int:
    settings, files = options.settings_from(arguments), arguments.files
    for path in files:
        require_file(path)
    if any(map(is_trace, files)):  # Then `Trace` refuses each that is not one.
        return options.publish_encoders(compare_traces(files, settings), arguments)
    if len(files) != 2:
        raise InputError(
            f"{files[0]} is no trace. Give traces from `bert-parity record`, or exactly two plain files."
        )
    if arguments.html:
        raise InputError("--html needs traces from `bert-parity record`. For plain files give --json.")
    return _plain_files(arguments, settings)


def _plain_files(arguments: argparse.Namespace, settings: Settings) -> int:
    first, second = arguments.files
    entries = []
    for entry in compare_dumps(first, second, settings.rtol, settings.atol, arguments.common_keys):
        print(f"{'ok  ' if entry.passed else 'FAIL'}  {entry.key}: {_described(entry)}")
        entries.append(entry)
    wrong = [entry for entry in entries if not entry.passed]
    if not settings.overrides_allowance:
        print(
            "\nWithout an oracle the tolerance is fixed by dtype, not measured. --rtol and --atol change it."
        )
    total = count(len(entries), "key")
    verdict = (
        f"FAIL: {len(wrong)} of {total} differ, first {wrong[0].key}" if wrong else f"PASS: {total} agree"
    )
    options.publish(arguments, verdict, _data(second, entries, wrong))
    return 1 if wrong else 0


def _described(entry: Entry) -> str:
    if entry.comparison is None or (difference := entry.comparison.difference) is None:
        return entry.problem
    if not difference.differing:
        return "equal"
    where = [int(index) for index in np.unravel_index(difference.index, entry.comparison.shape)]
    size = (
        f"{difference.non_finite} not finite"
        if difference.non_finite
        else f"{ratio_text(entry.comparison.ratio)} of the tolerance"
    )
    return f"{size}; at {where}, {difference.expected:.7g} and {difference.actual:.7g}"


def _data(name: str, entries: Sequence[Entry], wrong: Sequence[Entry]) -> dict[str, Any]:
    comparisons = [
        {"tensor": entry.key}
        | (
            comparison_data(entry.comparison)
            if entry.comparison
            else {"passed": False, "problem": entry.problem}
        )
        for entry in entries
    ]
    target = {
        "name": name,
        "status": FAILED if wrong else PASSED,
        "backend": None,
        "cause": None,
        "first_divergence": {"layer": None, "tensor": wrong[0].key, "direction": FORWARD} if wrong else None,
        "comparisons": comparisons,
    }
    return {"passed": not wrong, "targets": [target]}
