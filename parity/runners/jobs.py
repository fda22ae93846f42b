"""Doing one job in this process: it ends in a whole trace, or in the reason why there is none."""

import contextlib
import importlib
import os
import platform
import sys
import sysconfig
import traceback
from importlib import metadata
from pathlib import Path

import h5py
import numpy as np

from bert_parity.fixtures.core.errors import InputError, first_line
from bert_parity.fixtures.io.fixture_file import load_fixture, save_fixture
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.parity.core.results import ERROR, SKIPPED
from bert_parity.parity.core.trace import Header, writing
from bert_parity.parity.runners.spec import CannotRun, Job, RunFailure, Target

# What a job runs on: an encoder's fixture, or a module's named arrays.
Inputs = Fixture | dict[str, np.ndarray]

_FRAMES_SHOWN = 4


def attempt(target: Target, inputs: Inputs, job: Job) -> RunFailure | None:
    settings, content_hash = job.settings, inputs.content_hash if isinstance(inputs, Fixture) else ""
    header = Header(
        target.name, content_hash, settings.dtype, settings.dropout, settings.seed, settings.forward_only
    )
    header.versions["python"] = platform.python_version()
    try:
        with writing(job.trace) as writer, np.errstate(all="ignore"):
            importlib.import_module(job.recorder).record(target, inputs, job, writer, header)
            header.versions |= _library_versions()
            writer.finish(header)
    except CannotRun as error:
        return RunFailure(SKIPPED, str(error))
    except InputError as error:
        return RunFailure(ERROR, str(error))
    except (Exception, SystemExit) as error:
        exhausted = isinstance(error, MemoryError) or "out of memory" in str(error).lower()
        what = "ran out of memory" if exhausted else "crashed"
        return RunFailure(ERROR, f"{what}: {type(error).__name__}: {first_line(error)}", _where(error))
    return None


def save_inputs(inputs: Inputs, path: Path) -> None:
    """For a worker, which reads them with `load_inputs`."""
    if isinstance(inputs, Fixture):
        save_fixture(inputs, path)
    else:
        with path.open("wb") as file:
            np.savez(file, **inputs)  # type: ignore[arg-type]


def load_inputs(path: str) -> Inputs:
    return load_fixture(path) if h5py.is_hdf5(path) else dict(np.load(path))


def _library_versions() -> dict[str, str]:
    imported = [name for name in ("numpy", "cupy", "transformers") if sys.modules.get(name)]
    versions = {name: str(sys.modules[name].__version__) for name in imported}
    with contextlib.suppress(metadata.PackageNotFoundError):
        versions["bert-parity"] = metadata.version("bert-parity")
    return versions


def _where(error: BaseException) -> str:
    """The last frames of the user's own code, or failing that of anyone's, and the whole message."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = (str(Path(__file__).parents[1]) + os.sep, sysconfig.get_path("stdlib"), "<frozen")
    theirs = [
        frame for frame in frames if not frame.filename.startswith(ours) and "-packages" not in frame.filename
    ]
    lines = traceback.format_list((theirs or frames)[-_FRAMES_SHOWN:]) + traceback.format_exception_only(
        error
    )
    return "".join(lines).rstrip()
