"""`make bench`: run the suites, write results.json, and rewrite the figures in the docs from it."""

from __future__ import annotations

import argparse
import fnmatch
import functools
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks import report, runner
from benchmarks.suites import SUITES
from bert_parity.kernels.backends import cuda_problem

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results.json"
_GIGABYTES_A_JOB = 8


def _commit() -> str:
    described = subprocess.run(
        ["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True
    )
    return described.stdout.strip() or "unknown"


def _measure(suites: list[str], jobs: int | None, commit: str | None) -> tuple[dict[str, Any], int]:
    import cupy
    import torch
    import transformers

    card = torch.cuda.get_device_properties(0)
    jobs = jobs or max(1, min(os.cpu_count() or 1, card.total_memory // 2**30 // _GIGABYTES_A_JOB))
    versions = {"PyTorch": torch.__version__, "cuDNN": torch.backends.cudnn.version()}
    versions |= {"CuPy": cupy.__version__, "transformers": transformers.__version__}
    run: dict[str, Any] = {
        "card": card.name,
        "commit": commit or _commit(),
        "versions": versions,
        "results": [],
    }
    errors = 0
    print(f"Preparing {len(suites)} suites on {card.name}, {jobs} at a time", flush=True)
    for result in runner.run(suites, jobs):
        if "error" in result:
            errors += 1
            print(f"{result['suite']} FAILED: {result['error']}", flush=True)
        else:
            run["results"].append(result)
            print(*map(report.line, report.rows(result)), sep="\n", flush=True)
    return run, errors


def _publish(run: dict[str, Any]) -> None:
    RESULTS.write_text(json.dumps(run, indent=1) + "\n")
    report.rewrite_page(ROOT / "docs" / "performance.md", run)
    report.draw_chart(ROOT / "docs" / "performance.png", run["results"], run["card"])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"names or patterns (default: all): {', '.join(SUITES)}")
    parser.add_argument("--jobs", type=int, help="suites that are prepared at once")
    parser.add_argument("--json", type=Path, help="write the results here, and leave the docs alone")
    parser.add_argument("--commit", help="the commit to record, in a copy without git history")
    parser.add_argument(
        "--publish",
        nargs="*",
        type=Path,
        metavar="JSON",
        help="measure nothing: put the suites of these runs into results.json, and rewrite the docs from it",
    )
    options = parser.parse_args()
    if options.publish is not None:
        _publish(
            functools.reduce(report.merged, (json.loads(x.read_text()) for x in (RESULTS, *options.publish)))
        )
        return 0
    for pattern in options.suites:
        if not fnmatch.filter(SUITES, pattern):
            parser.error(f"no suite matches {pattern!r}")
    if problem := cuda_problem():
        parser.exit(2, f"The benchmarks need a GPU: {problem}\n")

    suites = [name for name in SUITES if any(fnmatch.fnmatch(name, p) for p in options.suites or ["*"])]
    run, errors = _measure(suites, options.jobs, options.commit)
    # Only a whole, clean run replaces the published figures.
    if options.json:
        options.json.write_text(json.dumps(run, indent=1) + "\n")
    elif not (options.suites or errors):
        _publish(run)
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())
