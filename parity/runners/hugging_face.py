"""Hugging Face's own model for a checkpoint, of any family. No code from the checkpoint is run."""

import contextlib
from types import ModuleType
from typing import Any, NoReturn

from bert_parity.fixtures.core.errors import InputError, first_line, some_of
from bert_parity.parity.runners.framework import Module, framework_module
from bert_parity.parity.runners.spec import HUGGING_FACE, CannotRun, Target


def preload(target: Target) -> None:
    _transformers().PreTrainedModel  # noqa: B018  It is imported on first use.


def opened(*_: Any) -> NoReturn:
    raise InputError(f"{HUGGING_FACE} runs only in a check or a sweep. Give FILE.py:FUNCTION.")


def checkpoint_config(folder: str) -> Any:
    try:
        return _transformers().AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"{folder}: transformers cannot read its config ({first_line(error)}).") from error


def pretrained(folder: str, head: bool, decoder: bool, eager: bool) -> Module:
    """With `head`, the task's model that the checkpoint was saved from, and its body's outputs too.

    Otherwise an encoder-decoder model is its encoder alone, unless `decoder`.
    """
    transformers, config = _transformers(), checkpoint_config(folder)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if getattr(config, "use_cache", False):
        config.use_cache = False
    saved_as = getattr(transformers, (config.architectures or [""])[0], None) if head else None
    options = {"attn_implementation": "eager"} if eager else {}
    try:
        model, report = (saved_as or transformers.AutoModel).from_pretrained(
            folder, config=config, output_loading_info=True, trust_remote_code=False, **options
        )
    except Exception as error:  # The readers of its several formats have no common base.
        raise InputError(f"{folder}: transformers cannot load it ({first_line(error)}).") from error
    missing = sorted(report["missing_keys"])
    if hasattr(model, "encoder") and hasattr(model, "decoder") and not (head or decoder):
        model, missing = model.get_encoder(), [name for name in missing if not name.startswith("decoder.")]
    if any(name.startswith("pooler.") for name in missing):
        model.pooler = None  # It would be random.
    if missing := [name for name in missing if not name.startswith("pooler.") and "mask" not in name]:
        raise InputError(f"{folder}: it lacks {some_of(missing)}, which {type(model).__name__} needs.")
    if head and model.base_model is not model:
        _return_the_body_too(model)
    return model


def _return_the_body_too(model: Module) -> None:
    body: dict[str, Any] = {}
    model.base_model.register_forward_hook(lambda _, inputs, outputs: body.update(outputs))
    model.register_forward_hook(lambda _, inputs, outputs: {**outputs, **body})


def _transformers() -> ModuleType:
    framework_module("torch")
    with contextlib.suppress(ModuleNotFoundError):
        import transformers

        return transformers
    raise CannotRun("transformers is not installed; run: pip install transformers")
