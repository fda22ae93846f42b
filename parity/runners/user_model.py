"""A user's target: a function of the config, or FILE.py:FUNCTION, that returns a module or a callable."""

import contextlib
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from bert_parity.fixtures.core.errors import InputError
from bert_parity.fixtures.model.config import BertConfig
from bert_parity.fixtures.model.hugging_face import hugging_face_config
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.parity.runners.framework import (
    Framework,
    Module,
    forward_owner,
    framework_module,
    imported_frameworks,
    serving,
)
from bert_parity.parity.runners.module_runner import ModuleRunner, is_fused
from bert_parity.parity.runners.runner import Runner
from bert_parity.parity.runners.shipped.function import Function
from bert_parity.parity.runners.shipped.runner import ShippedRunner
from bert_parity.parity.runners.spec import Job, Target, names_file


def preload(target: Target) -> None:
    user_function(target)


@contextlib.contextmanager
def opened(target: Target, fixture: Fixture, config: BertConfig, job: Job) -> Iterator[Runner]:
    with contextlib.ExitStack() as stack:

        @cache
        def prepared(name: str) -> Framework:
            framework = framework_module(name).Adapter(job.settings.device)
            stack.enter_context(framework.prepared(job.settings.seed))
            return framework

        framework, returned = _built(target, prepared, config)
        if framework is None:
            yield ShippedRunner(Function(returned), fixture, job)
            return
        module = _body(returned)
        kind = stack.enter_context(_runner_type(framework, module))
        backend = stack.enter_context(serving(framework, is_fused(framework, module), job))
        runner = kind(target, fixture, job, framework, backend, module)
        runner.unjudged += [] if module is returned else ["its task head"]
        yield runner


def _built(
    target: Target, prepared: Callable[[str], Framework], config: BertConfig
) -> tuple[Framework | None, Any]:
    """A framework's module with that framework, or a plain callable with None."""
    function = user_function(target)
    for name in imported_frameworks():
        prepared(name)
    module = function(hugging_face_config(config)) if takes_config(function) else function()
    for name in imported_frameworks():  # The function may have imported one.
        if isinstance(module, prepared(name).module_type):
            return prepared(name), module
    if callable(module) and not isinstance(module, type):
        return None, module
    raise InputError(
        f"It returned {type(module).__name__}. "
        "Return a torch.nn.Module, a paddle.nn.Layer or a callable over NumPy arrays."
    )


@contextlib.contextmanager
def _runner_type(framework: Framework, module: Module) -> Iterator[type[ModuleRunner]]:
    if framework.name != "torch":
        yield ModuleRunner
        return
    from bert_parity.parity.runners import int8_linears  # It imports PyTorch.

    with int8_linears.stand_ins(module) as is_quantised:
        yield int8_linears.Int8Runner if is_quantised else ModuleRunner


def _body(module: Module) -> Module:
    """A Hugging Face model without its task head."""
    stock = forward_owner(module).__module__.startswith("transformers.")
    return getattr(module, "base_model", module) if stock else module


def takes_config(function: Callable[..., Any]) -> bool:
    """Whether it has a parameter that can be given by position, even an optional one."""
    # `AutoModel.from_config` wraps a bound method, and `signature` would drop its config as a second `cls`.
    if inspect.ismethod(function) and inspect.ismethod(wrapped := inspect.unwrap(function)):
        function = wrapped
    try:
        inspect.signature(function).bind_partial(None)
    except TypeError:
        return False
    except ValueError:  # It has no signature.
        return True
    return True


def user_function(target: Target) -> Callable[..., Any]:
    function = target.function
    if function is None:
        location, _, name = target.name.rpartition(":")
        function = getattr(_import(location), name, None)
        if not callable(function):
            raise InputError(
                f"{location} has no function {name}. Define {name}(config), returning the model."
            )
    # Hugging Face's models insist on its own config class, which is used only once it has been imported.
    if any(
        name.startswith("transformers")
        for name in getattr(getattr(function, "__code__", None), "co_names", ())
    ):
        importlib.import_module("transformers")
    return function


@cache
def _import(location: str) -> ModuleType:
    sys.path.append(os.getcwd())
    if not names_file(location):
        return importlib.import_module(location)
    path = Path(location).resolve()
    sys.path.insert(0, str(path.parent))  # As when the file is run, it can import its neighbours.
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_target"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise InputError(f"{location}: is no Python file. Give FILE.py:FUNCTION.")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
