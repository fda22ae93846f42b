"""The targets of a check, run side by side, and the temporary files that they share."""

import contextlib
import itertools
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from bert_parity.fixtures.core.errors import InputError, first_line
from bert_parity.fixtures.io.fixture_file import save_fixture
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.parity.core.results import ERROR
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.sizes import default_timeout
from bert_parity.parity.core.tensors import CHAIN, Key
from bert_parity.parity.core.trace import Header, Trace, writing
from bert_parity.parity.runners.framework import FRAMEWORKS
from bert_parity.parity.runners.process import Worker, usable_cores
from bert_parity.parity.runners.recorder import RunFailure, try_to_record
from bert_parity.parity.runners.spec import Job, Target

Outcome = Trace | RunFailure
Progress = Callable[[str], None]


class Pool:
    """Closing it ends every process and removes every file.

    Args:
        python: The interpreter for a target's name, for a framework's built-in targets, or under "" for all.
        reuse: Keep each process for another job. Otherwise it ends at once, to free its memory.
    """

    def __init__(
        self,
        targets: Sequence[Target],
        python: Mapping[str, str] | None = None,
        timeout: float | None = None,
        progress: Progress | None = None,
        reuse: bool = False,
    ) -> None:
        check_timeout(timeout)
        interpreters = interpreters_for(targets, python or {})
        self.progress: Progress = progress or (lambda _: None)
        self._timeout, self._reuse = timeout, reuse
        self._numbers = itertools.count()
        self._saved: Path | None = None
        self._workers: dict[str, Worker] = {}
        at_once = max(2, min(len(targets), usable_cores()))
        with contextlib.ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bert-parity-")))
            self._files = stack.enter_context(contextlib.ExitStack())
            self._executor = ThreadPoolExecutor(at_once)
            stack.callback(self._executor.shutdown, cancel_futures=True)
            for name, interpreter in interpreters.items():
                log = self.folder / f"{next(self._numbers)}.log"
                self._workers[name] = Worker(name, interpreter, log, max(1, usable_cores() // at_once))
                stack.callback(self._workers[name].close)
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def forget(self) -> None:
        """Remove the last fixture and its traces."""
        self._files.close()
        self._saved = None

    def submit(
        self, target: Target, fixture: Fixture, settings: Settings, feeds: str | None = None, **how: Any
    ) -> Future[Outcome]:
        """Start a target. Until `forget`, the fixture must stay the same."""
        job = Job(settings, str(self._new_file()), feeds, **how)
        if target.function is not None:
            done: Future[Outcome] = Future()
            done.set_result(self._outcome(target, job, lambda: try_to_record(target, fixture, job)))
            return done
        if self._saved is None:
            self._saved = self._new_file()
            save_fixture(fixture, self._saved)
        worker, saved, timeout = (
            self._workers[target.name],
            self._saved,
            self._timeout or default_timeout(fixture),
        )

        def run() -> RunFailure | None:
            failure = worker.run(saved, job, timeout)
            if not (self._reuse or job.float64):  # A reference runs again, in the tested dtype.
                worker.stop()
            return failure

        return self._executor.submit(self._outcome, target, job, run)

    def store_feeds(self, feeds: Iterator[tuple[Key, np.ndarray]], settings: Settings) -> str | None:
        path = self._new_file()
        with writing(path) as writer:
            for key, array in feeds:
                writer.write(CHAIN, key, array)
            writer.finish(Header("feeds", "", settings.dtype))
            return str(path) if writer.written else None

    def _outcome(self, target: Target, job: Job, run: Callable[[], RunFailure | None]) -> Outcome:
        start = time.monotonic()
        if failure := run():
            self.progress(f"{target.name} did not run")
            return failure
        try:
            trace = self._files.enter_context(contextlib.closing(Trace(job.trace)))
        except InputError as error:
            return RunFailure(ERROR, f"left no whole trace: {first_line(error)}")
        self.progress(f"{target.name} ran on {trace.header.backend} ({time.monotonic() - start:.1f} s)")
        return trace

    def _new_file(self) -> Path:
        path = self.folder / f"{next(self._numbers)}.h5"
        self._files.callback(path.unlink, missing_ok=True)
        return path


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not timeout > 0:
        raise InputError(f"--timeout is {timeout}. Give a number of seconds above 0.")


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


def interpreters_for(targets: Sequence[Target], python: Mapping[str, str]) -> dict[str, str | None]:
    check_interpreters(python, targets)
    return {
        target.name: next(
            (python[key] for key in (target.name, target.framework or "", "") if key in python), None
        )
        for target in targets
        if target.function is None
    }
