"""How a model is called, and where its result is in what it returns."""

import inspect
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from bert_parity.fixtures.errors import InputError
from bert_parity.parity.arrays import cast, numpy_dtype
from bert_parity.parity.settings import MASK_CONVENTIONS
from bert_parity.parity.targets.framework import Framework, Module, Tensor


def mask_array(mask: np.ndarray, convention: str, dtype: str) -> np.ndarray:
    """A [B, S] mask of 1 for keep, in one of `settings.MASK_CONVENTIONS`."""
    if convention.startswith("additive"):
        # Half the range, so that adding a score cannot overflow.
        additive = cast(np.where(mask, 0.0, float(ml_dtypes.finfo(numpy_dtype(dtype)).min) / 2), dtype)
        return additive if convention == "additive-2d" else additive[:, None, None, :]
    plain = {"keep-float": cast(mask, dtype), "keep-bool": mask == 1, "padding": mask == 0}
    return plain.get(convention, mask.astype(np.int64))


def argument_names(model: Module) -> list[str]:
    try:
        return list(inspect.signature(model.forward).parameters)
    except (TypeError, ValueError, RuntimeError):  # Compiled code may have no signature.
        return []


def takes_hidden_states(model: Module) -> bool:
    """Whether a model that has embeddings says, by its first argument's name, that it starts after them."""
    first = next(iter(argument_names(model)), "")
    return any(word in first for word in ("hidden", "embed", "feature", "state"))


def how_it_was_called(with_ids: bool, convention: str) -> str:
    """For a model that raised an error, which may be because it wanted other arguments."""
    first = (
        "token ids, since it has embeddings; name its first argument hidden_states to start after them"
        if with_ids
        else "hidden states as [B, S, H]"
    )
    mask = f"{convention} ({MASK_CONVENTIONS[convention]}); --mask chooses another kind"
    return f"The model was given {first}.\nIts mask was {mask}."


def call_with_ids(model: Module, inputs: Mapping[str, Tensor]) -> Any:
    """`inputs` has Hugging Face's names. The ids and the mask may go by position."""
    names = argument_names(model)
    named = {name: value for name, value in inputs.items() if name in names and name != "input_ids"}
    if "attention_mask" in named:
        return model(inputs["input_ids"], **named)
    if mask_name := next((name for name in names[1:] if "mask" in name), None):
        return model(inputs["input_ids"], **named, **{mask_name: inputs["attention_mask"]})
    return model(inputs["input_ids"], inputs["attention_mask"], **named)


def hidden_output(framework: Framework, result: Any, shape: tuple[int, ...], tokens: int) -> Tensor:
    """A tensor, the last item of a list, or `last_hidden_state`: [B, S, H], or packed as [tokens, H]."""
    named = _field(result, "last_hidden_state")
    if named is not None:
        candidates = [named]
    elif isinstance(result, list | tuple):
        # Tuples also come as (output, attention maps), and as (all layers' outputs, pooled).
        candidates = [item[-1] if isinstance(item, list) and item else item for item in reversed(result)]
    else:
        candidates = [result]
    tensors = [item for item in candidates if framework.is_tensor(item)]
    for wanted in (shape, (tokens, shape[-1])):
        if fitting := [item for item in tensors if tuple(item.shape) == wanted]:
            return fitting[0]
    found = f"a tensor of shape {list(tensors[0].shape)}" if tensors else type(result).__name__
    raise InputError(
        f"The model returned {found}. Return a tensor of shape {list(shape)}, "
        "a list that ends with one, or an object with last_hidden_state."
    )


def pooled_output(framework: Framework, result: Any, shape: tuple[int, int]) -> Tensor | None:
    named = _field(result, "pooler_output")
    candidates = list(result) if named is None and isinstance(result, list | tuple) else [named]
    return next(
        (item for item in candidates if framework.is_tensor(item) and tuple(item.shape) == shape), None
    )


def _field(result: Any, name: str) -> Any:
    return result.get(name) if isinstance(result, Mapping) else getattr(result, name, None)
