"""Running suites: each in a process of its own. All prepare at once, since compiling the peers takes far
longer than timing them. Then they take turns with the card."""

from __future__ import annotations

import contextlib
import multiprocessing
import statistics
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.case import Case, is_peer, reason
from benchmarks.suites import load_suite

Result = dict[str, Any]


def _warm_up(case: Case) -> None:
    for name, step in list(case.contenders.items()):
        try:
            step()
            step()
        except Exception as error:
            if not is_peer(name):
                raise
            case.unavailable[name] = reason(error)
            del case.contenders[name]


def _measure(case: Case) -> Result:
    from benchmarks.timing import race

    case.verify()
    if case.measure == "own":
        samples = {name: list(measure()) for name, measure in case.contenders.items()}
    else:
        samples = race(case.contenders, case.measure == "graph", case.slow)
    figures = {
        name: {"median": statistics.median(values), "min": min(values), "max": max(values)}
        for name, values in samples.items()
    }
    described = {
        name: getattr(case, name) for name in ("workload", "dtype", "measure", "unit", "unavailable")
    }
    return described | {"goals": [asdict(goal) for goal in case.goals], "figures": figures}


def _serve(suite: str, parent: Connection) -> None:
    """Prepare, report that, wait for the turn, and send each case's result or error."""
    import torch

    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    torch.manual_seed(0)
    cases = list(load_suite(suite)())
    for case in cases:
        if case.measure != "own":
            _warm_up(case)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    parent.send("ready")
    parent.recv()
    for case in cases:
        try:
            parent.send(_measure(case))
        except Exception as error:
            traceback.print_exc()
            parent.send({"error": f"{case.workload}: {reason(error)}"})
    parent.send(None)


def _run_together(suites: Sequence[str]) -> Iterator[Result]:
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as cleanup:
        children = {}
        for suite in suites:
            ours, theirs = spawn.Pipe()
            process = spawn.Process(target=_serve, args=(suite, theirs))
            process.start()
            cleanup.callback(process.kill)
            theirs.close()
            children[suite] = process, ours
        for _, pipe in children.values():
            with contextlib.suppress(EOFError):
                pipe.recv()
        for suite, (process, pipe) in children.items():
            try:
                pipe.send("go")
                yield from ({"suite": suite} | result for result in iter(pipe.recv, None))
            except (EOFError, OSError):
                yield {"suite": suite, "error": "its process ended early; see the output above"}
            process.kill()
            process.join()


def run(suites: Sequence[str], jobs: int) -> Iterator[Result]:
    for first in range(0, len(suites), jobs):
        yield from _run_together(suites[first : first + jobs])
