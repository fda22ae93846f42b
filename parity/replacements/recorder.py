"""Running one target on a module's inputs, and passing its results on in a trace."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bert_parity.fixtures.core.errors import InputError
from bert_parity.parity.core.tensors import FORWARD, Key
from bert_parity.parity.core.trace import MODULE, Header, Tensors, TraceWriter
from bert_parity.parity.replacements.replacement import Arrays, Trial
from bert_parity.parity.replacements.table import REPLACEMENTS, TARGETS
from bert_parity.parity.runners.framework import framework_module, imported_frameworks, serving
from bert_parity.parity.runners.spec import Job, Target
from bert_parity.parity.runners.user_model import user_function


def record(target: Target, given: Arrays, job: Job, writer: TraceWriter, header: Header) -> None:
    module = REPLACEMENTS[job.options["name"]](**job.options["fields"])
    name, plain, stand_in = _resolve(target)
    framework = framework_module(name).Adapter(job.settings.device)
    with (
        framework.prepared(job.settings.seed),
        serving(framework, not plain and not stand_in, job) as backend,
    ):
        for result, array in module.run(Trial(framework, job.settings, given, plain, stand_in)).items():
            writer.write(*_place(result), array)
        framework.fill_in(header, backend)


def recorded(trace: Tensors, result: str) -> np.ndarray | None:
    case, key = _place(result)
    return trace.read(case, key) if key in trace.keys(case) else None


def _place(result: str) -> tuple[str, Key]:
    group, name = result.split("/")
    return MODULE + group, Key(0, FORWARD, name)


def _resolve(target: Target) -> tuple[str, bool, Callable[..., Any] | None]:
    """The framework, whether the target is the plain reference, and what a user gave in place of ours."""
    if target.function is None and target.name in TARGETS:
        return *TARGETS[target.name], None
    stand_in, names = user_function(target), imported_frameworks()
    if len(names) > 1:
        roots = {cls.__module__.partition(".")[0] for cls in getattr(stand_in, "__mro__", ())}
        roots |= {getattr(value, "__name__", "") for value in getattr(stand_in, "__globals__", {}).values()}
        names = [name for name in names if name in roots]
    if len(names) != 1:
        raise InputError("Its file must import either torch or paddle, to say which tensors it takes.")
    return names[0], False, stand_in
