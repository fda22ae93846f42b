"""Building a model afresh for each set of weights, since it may cache what it derives from them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from bert_parity.fixtures.core.errors import InputError
from bert_parity.fixtures.model.config import BertConfig
from bert_parity.fixtures.model.hugging_face import hugging_face_config
from bert_parity.parity.generic.programs import ProgramSubject
from bert_parity.parity.generic.subject import ModuleSubject, Subject
from bert_parity.parity.runners import hugging_face
from bert_parity.parity.runners.framework import framework_module, imported_frameworks, serving
from bert_parity.parity.runners.module_runner import is_fused
from bert_parity.parity.runners.shipped import files
from bert_parity.parity.runners.shipped.function import Function
from bert_parity.parity.runners.spec import HUGGING_FACE, Job, Target
from bert_parity.parity.runners.user_model import takes_config, user_function


@contextlib.contextmanager
def built(target: Target, job: Job, dtype: str, is_reference: bool = False) -> Iterator[Subject]:
    """A module is still in the dtype that it was built in."""
    settings = job.settings
    if target.is_file:
        yield ProgramSubject(files.load(target.name), dtype)
        return
    build = _builder(target, job, is_reference)
    with contextlib.ExitStack() as stack:
        frameworks: dict[str, Any] = {}
        model = None
        # The function may import a framework, whose generator has then not been seeded.
        while model is None or set(imported_frameworks()) - set(frameworks):
            for name in imported_frameworks():
                frameworks[name] = framework_module(name).Adapter(settings.device)
                stack.enter_context(frameworks[name].prepared(settings.seed))
            if (model := build()) is None:
                raise InputError("It returned None. Return a torch.nn.Module or a paddle.nn.Layer.")
        framework = next((item for item in frameworks.values() if isinstance(model, item.module_type)), None)
        if framework is not None:
            backend = stack.enter_context(serving(framework, is_fused(framework, model), job))
            kind: type[ModuleSubject] = ModuleSubject
            if framework.name == "torch" and not is_reference:
                from bert_parity.parity.generic.int8 import Int8Subject  # These import PyTorch.
                from bert_parity.parity.runners.int8_linears import stand_ins

                kind = Int8Subject if stack.enter_context(stand_ins(model)) else kind
            yield kind(framework, model, backend, settings.dtype, dtype)
        elif callable(model) and not is_reference:
            yield ProgramSubject(Function(model), dtype)
        else:
            raise InputError(
                f"It returned {type(model).__name__}. Return a torch.nn.Module or a paddle.nn.Layer."
            )


def _builder(target: Target, job: Job, is_reference: bool) -> Callable[[], Any]:
    folder = job.options["checkpoint"]
    if target.function is None and target.name == HUGGING_FACE:
        hugging_face.preload(target)
        return lambda: hugging_face.pretrained(
            folder, job.options["head"], job.options["decoder"], eager=is_reference
        )
    function = user_function(target)
    if not takes_config(function):
        return function
    if folder:
        return lambda: function(hugging_face.checkpoint_config(folder))
    return lambda: function(hugging_face_config(BertConfig.from_dict(job.options["config"])))
