"""The targets of a check, run side by side, and the temporary files that they share."""

import contextlib
import itertools
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from bert_parity.fixtures.core.errors import InputError, first_line
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.fixtures.scenarios.scenario import Scenario
from bert_parity.parity.core.results import ERROR
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.suite_file import write_scenarios
from bert_parity.parity.core.tensors import CHAIN, Key
from bert_parity.parity.core.trace import Header, Trace, writing
from bert_parity.parity.runners.framework import FRAMEWORKS
from bert_parity.parity.runners.jobs import Inputs, attempt, save_inputs
from bert_parity.parity.runners.process import Worker, usable_cores
from bert_parity.parity.runners.spec import Job, RunFailure, Target

Outcome = Trace | RunFailure
Progress = Callable[[str], None]


class Pool:
    """Closing it ends every process and removes every file.

    Args:
        targets: Those that have a name get a process each. Any other runs in this one.
        python: The interpreter for a target's name, for a framework's built-in targets, or under "" for all.
        reuse: Keep each process for another job. Otherwise it ends at once, to free its memory.
        in_turn: Run one target at a time, on all cores, so that each can be timed.
    """

    def __init__(
        self,
        targets: Sequence[Target],
        python: Mapping[str, str] | None = None,
        timeout: float | None = None,
        progress: Progress | None = None,
        reuse: bool = False,
        in_turn: bool = False,
    ) -> None:
        if timeout is not None and not timeout > 0:
            raise InputError(f"--timeout is {timeout}. Give a number of seconds above 0.")
        python = python or {}
        check_interpreters(python, targets)
        self.progress: Progress = progress or (lambda _: None)
        self._timeout, self._reuse = timeout, reuse
        self._numbers = itertools.count()
        # By the inputs' id, which holding them keeps unique.
        self._saved: dict[int, tuple[Inputs, Path]] = {}
        self._workers: dict[str, Worker] = {}
        at_once = 1 if in_turn else max(2, min(len(targets), usable_cores()))
        with contextlib.ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bert-parity-")))
            self._files = stack.enter_context(contextlib.ExitStack())
            self._executor = ThreadPoolExecutor(at_once)
            stack.callback(self._executor.shutdown, cancel_futures=True)
            for target in (target for target in targets if target.function is None):
                whose = next((key for key in (target.name, target.framework or "") if key in python), "")
                threads = max(1, usable_cores() // at_once)
                if target.name not in self._workers:
                    self._workers[target.name] = Worker(target.name, python.get(whose), threads)
                    stack.callback(self._workers[target.name].close)
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def forget(self) -> None:
        """Remove the last inputs and their traces."""
        self._files.close()
        self._saved.clear()

    def submit(
        self, target: Target, inputs: Inputs, job: Job, timeout: float, quiet: bool = False
    ) -> Future[Outcome]:
        """Start a target. The user's timeout outranks this one. Until `forget`, `inputs` may not change."""
        job = replace(job, trace=str(self._new_file()))
        progress: Progress = (lambda _: None) if quiet else self.progress
        if target.function is not None or target.name not in self._workers:
            done: Future[Outcome] = Future()
            done.set_result(self._outcome(target, job, lambda: attempt(target, inputs, job), progress))
            return done
        if id(inputs) not in self._saved:
            self._saved[id(inputs)] = inputs, self._new_file()
            save_inputs(*self._saved[id(inputs)])
        worker, saved = self._workers[target.name], self._saved[id(inputs)][1]

        def run() -> RunFailure | None:
            failure = worker.run(
                saved,
                job,
                self._timeout or timeout,
                lambda step: progress(f"{target.name} is running, {step}"),
            )
            if not (self._reuse or job.keep_worker):
                worker.stop()
            return failure

        return self._executor.submit(self._outcome, target, job, run, progress)

    def store_scenarios(self, scenarios: Sequence[Scenario], fixture: Fixture) -> str | None:
        if not scenarios:
            return None
        with h5py.File(path := self._new_file(), "w") as file:
            write_scenarios(file, scenarios, fixture)
        return str(path)

    def store_feeds(self, feeds: Iterator[tuple[Key, np.ndarray]], settings: Settings) -> str | None:
        path = self._new_file()
        with writing(path) as writer:
            for key, array in feeds:
                writer.write(CHAIN, key, array)
            writer.finish(Header("feeds", "", settings.dtype))
            return str(path) if writer.written else None

    def _outcome(
        self, target: Target, job: Job, run: Callable[[], RunFailure | None], progress: Progress
    ) -> Outcome:
        start = time.monotonic()
        if failure := run():
            progress(f"{target.name} did not run")
            return failure
        try:
            trace = self._files.enter_context(contextlib.closing(Trace(job.trace)))
        except InputError as error:
            return RunFailure(ERROR, f"left no whole trace: {first_line(error)}")
        progress(f"{target.name} ran on {trace.header.backend} ({time.monotonic() - start:.1f} s)")
        return trace

    def _new_file(self) -> Path:
        path = self.folder / f"{next(self._numbers)}.h5"
        self._files.callback(path.unlink, missing_ok=True)
        return path


def check_interpreters(python: Mapping[str, str], targets: Sequence[Target]) -> None:
    known = {"", *FRAMEWORKS, *(target.name for target in targets)}
    for whose, interpreter in python.items():
        if whose not in known:
            raise InputError(
                f"--python names {whose!r}, which is not being run. Give torch, paddle or a target."
            )
        if not shutil.which(interpreter):
            raise InputError(
                f"--python {interpreter}: no such program. Give the path of a Python interpreter."
            )
