"""Running suites: each in a process of its own. All prepare at once, since compiling and verifying the
contenders takes far longer than timing them. Then they take turns with the card."""

from __future__ import annotations

import contextlib
import multiprocessing
import statistics
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Semaphore
from typing import Any

from benchmarks.case import Case, is_peer, reason
from benchmarks.suites import load_suite
from bert_parity.parity.core.arrays import release_memory

Result = dict[str, Any]
_JOBS_AN_ORACLE = 3  # an oracle may take the card's memory of so many suites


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

    if case.measure == "own":
        if case.verify:
            case.verify()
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


def _failure(case: Case, error: Exception) -> Result:
    traceback.print_exc()
    return {"error": f"{case.workload}: {reason(error)}"}


def _serve(suite: str, parent: Connection, oracles: Semaphore) -> None:
    """Prepare, report that, wait for the turn, and send each case's result or error."""
    import cupy
    import torch

    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    torch.manual_seed(0)
    cases = list(load_suite(suite)())
    timed = {index: case for index, case in enumerate(cases) if case.measure != "own"}
    for case in timed.values():
        _warm_up(case)
    wrong = {}
    torch.cuda.empty_cache()
    with oracles:
        for index, case in timed.items():
            try:
                case.verify()
            except Exception as error:
                wrong[index] = _failure(case, error)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        release_memory(cupy)
    parent.send("ready")
    parent.recv()
    for index, case in enumerate(cases):
        try:
            parent.send(wrong.get(index) or _measure(case))
        except Exception as error:
            parent.send(_failure(case, error))
    parent.send(None)


def _run_together(suites: Sequence[str]) -> Iterator[Result]:
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as cleanup:
        children, oracles = {}, spawn.Semaphore(max(1, len(suites) // _JOBS_AN_ORACLE))
        for suite in suites:
            ours, theirs = spawn.Pipe()
            process = spawn.Process(target=_serve, args=(suite, theirs, oracles))
            process.start()
            cleanup.callback(process.kill)
            theirs.close()
            children[suite] = process, ours
        for _, pipe in children.values():
            with contextlib.suppress(EOFError):
                pipe.recv()
        print("Timing", flush=True)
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
