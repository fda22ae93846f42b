"""From a target's name to a model on its device, in its dtype and mode."""

import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from bert_parity.fixtures.core.errors import InputError
from bert_parity.fixtures.model.config import BertConfig, hugging_face_config
from bert_parity.kernels.backends import backend_name, cuda_problem, use_backend
from bert_parity.parity.runners.framework import (
    Framework,
    Module,
    forward_owner,
    framework_module,
    imported_frameworks,
)
from bert_parity.parity.runners.models import DynamicModel, Model, StaticModel
from bert_parity.parity.runners.spec import BUILT_IN, CannotRun, Job, Target, names_file

_NO_MASKS = "it cannot take our dropout masks"


def preload(target: Target) -> None:
    """The slow imports, which can be done while the fixture is being made."""
    if target.framework:
        framework_module(target.framework)
    else:
        user_function(target)


@contextlib.contextmanager
def built(target: Target, config: BertConfig, job: Job) -> Iterator[tuple[Model, str]]:
    """The model and the name of the back end that serves it. Use it inside the block only."""
    with contextlib.ExitStack() as stack:

        @cache
        def prepared(name: str) -> Framework:
            framework = framework_module(name).Adapter(job.settings.device)
            stack.enter_context(framework.prepared(job.settings.seed))
            return framework

        if target.framework:
            framework = prepared(target.framework)
            backend = stack.enter_context(serving(framework, target.fused, job))
            yield _built_in(target, framework, config, job), backend
            return
        framework, returned = _users(target, prepared, config)
        module = _body(returned)
        backend = stack.enter_context(serving(framework, DynamicModel(framework, module, False).fused, job))
        model = _ready(framework, module, job, built_in=False)
        model.not_checked += [] if module is returned else ["its task head"]
        if job.settings.dropout and not model.takes_dropout_key:
            raise CannotRun(f"{_NO_MASKS}: its forward has no dropout_key argument. Leave out --dropout")
        yield model, backend


def _built_in(target: Target, framework: Framework, config: BertConfig, job: Job) -> Model:
    settings, build = job.settings, getattr(framework_module(framework.name), BUILT_IN[target.name][2])
    if settings.dropout and not target.fused:
        raise CannotRun(_NO_MASKS)
    if target.name == "paddle-static":
        training = settings.dropout is not None
        return StaticModel(framework, build(config, job.compute_dtype, training, settings.dropout_key))
    return _ready(framework, build(config, job.compute_dtype), job, built_in=True)


def _users(
    target: Target, prepared: Callable[[str], Framework], config: BertConfig
) -> tuple[Framework, Module]:
    function = user_function(target)
    for name in imported_frameworks():
        prepared(name)
    module = function(hugging_face_config(config))
    for name in imported_frameworks():  # The function may have imported one.
        if isinstance(module, prepared(name).module_type):
            return prepared(name), module
    raise InputError(f"It returned {type(module).__name__}. Return a torch.nn.Module or a paddle.nn.Layer.")


def _body(module: Module) -> Module:
    """A Hugging Face model without its task head."""
    stock = forward_owner(module).__module__.startswith("transformers.")
    return getattr(module, "base_model", module) if stock else module


def _ready(framework: Framework, module: Module, job: Job, built_in: bool) -> DynamicModel:
    framework.convert(module, job.compute_dtype)
    if job.settings.dropout is None:
        module.eval()
    else:
        module.train()
    return DynamicModel(framework, module, built_in)


@contextlib.contextmanager
def serving(framework: Framework, fused: bool, job: Job) -> Iterator[str]:
    device = job.settings.device
    if not fused:
        if device == "cuda" and not framework.on_gpu:
            raise CannotRun(f"this build of {framework.name} cannot use a GPU here; give --device cpu")
        framework.require_own_kernels(job.compute_dtype)
        yield "cuda" if framework.on_gpu else "cpu"
        return
    if job.float64:
        raise CannotRun("the fused encoder has no float64, which a reference needs")
    if device == "cpu":
        yield backend_name(None)
        return
    if problem := cuda_problem():
        raise CannotRun(f"the CUDA kernels cannot run: {problem}")
    # A build of the framework that has no GPU is staged through the kernels.
    with contextlib.nullcontext() if backend_name(None) != "numpy" else use_backend("cuda"):
        yield backend_name(0 if framework.on_gpu else None)


def user_function(target: Target) -> Callable[[Any], Any]:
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
