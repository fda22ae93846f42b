"""Running one target on a module's inputs: in this process, or as the body of a worker's."""

import traceback
import zlib  # noqa: F401  Paddle 2.6.2 breaks it for the whole process unless it is loaded first.
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bert_parity.fixtures.core.errors import InputError, first_line
from bert_parity.fixtures.model.precision import BFLOAT16
from bert_parity.parity.core.results import ERROR, SKIPPED
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.replacements.replacement import Arrays, Replacement, Trial
from bert_parity.parity.replacements.table import REPLACEMENTS, TARGETS
from bert_parity.parity.runners import building, worker
from bert_parity.parity.runners.framework import framework_module, imported_frameworks
from bert_parity.parity.runners.recorder import RunFailure
from bert_parity.parity.runners.spec import CannotRun, Job, Target

_ABOUT = "about"
_FRAMES_SHOWN = 4


@dataclass(frozen=True)
class Recording:
    framework: str
    backend: str
    arrays: Arrays

    def save(self, path: Path) -> None:
        save_arrays(path, self.arrays | {_ABOUT: np.array([self.framework, self.backend])})

    @classmethod
    def load(cls, path: Path) -> "Recording":
        arrays = load_arrays(path)
        framework, backend = arrays.pop(_ABOUT).tolist()
        return cls(framework, backend, arrays)


@dataclass(frozen=True)
class Request:
    """What a worker is sent. It leaves a `Recording` at `path`."""

    module: str
    options: dict[str, Any]
    settings: dict[str, Any]
    path: str


def save_arrays(path: Path, arrays: Arrays) -> None:
    stored: dict[str, Any] = {
        name: array.astype(np.float32) if array.dtype == BFLOAT16.stored else array
        for name, array in arrays.items()
    }
    np.savez(path, **stored)


def load_arrays(path: Path) -> Arrays:
    with np.load(path) as file:
        return dict(file)


def record(target: Target, subject: Replacement, settings: Settings, given: Arrays) -> Recording | RunFailure:
    try:
        return _record(target, subject, settings, given)
    except CannotRun as error:
        return RunFailure(SKIPPED, str(error))
    except InputError as error:
        return RunFailure(ERROR, str(error))
    except (Exception, SystemExit) as error:
        where = "".join(traceback.format_tb(error.__traceback__)[-_FRAMES_SHOWN:])
        return RunFailure(ERROR, f"crashed: {type(error).__name__}: {first_line(error)}", where)


def _record(target: Target, subject: Replacement, settings: Settings, given: Arrays) -> Recording:
    name, plain, stand_in = _resolve(target)
    framework = framework_module(name).Adapter(settings.device)
    with (
        framework.prepared(settings.seed),
        building.serving(framework, not plain and stand_in is None, Job(settings, "")) as backend,
    ):
        return Recording(name, backend, subject.run(Trial(framework, settings, given, plain, stand_in)))


def _resolve(target: Target) -> tuple[str, bool, Callable[..., Any] | None]:
    """The framework, whether the target is the plain reference, and what a user gave in place of ours."""
    if target.function is None and target.name in TARGETS:
        return *TARGETS[target.name], None
    stand_in, names = building.user_function(target), imported_frameworks()
    if len(names) > 1:
        roots = {cls.__module__.partition(".")[0] for cls in getattr(stand_in, "__mro__", ())}
        roots |= {getattr(value, "__name__", "") for value in getattr(stand_in, "__globals__", {}).values()}
        names = [name for name in names if name in roots]
    if len(names) != 1:
        raise InputError("Its file must import either torch or paddle, to say which tensors it takes.")
    return names[0], False, stand_in


def main(descriptor: int, name: str) -> None:
    """Serve `process.Worker`, as `targets.worker` does for encoders."""
    worker.serve(descriptor, name, _handle)


def _handle(target: Target, message: dict[str, Any]) -> RunFailure | None:
    request = Request(**message["job"])
    subject, settings = REPLACEMENTS[request.module](**request.options), Settings(**request.settings)
    outcome = record(target, subject, settings, load_arrays(Path(message["fixture"])))
    if isinstance(outcome, RunFailure):
        return outcome
    outcome.save(Path(request.path))
    return None
