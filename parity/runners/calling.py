"""How a model is called, and where its result is in what it returns."""

import re
from collections.abc import Mapping
from inspect import Parameter, signature
from typing import Any

import ml_dtypes
import numpy as np

from bert_parity.parity.core.arrays import cast
from bert_parity.parity.core.settings import MASK_CONVENTIONS
from bert_parity.parity.runners.framework import Framework, Module, Tensor
from bert_parity.parity.runners.spec import WrongShape

# What else a whole model may call Hugging Face's arguments.
TOKEN_ARGUMENTS = {
    "token_type_ids": r"(tok(en)?_?)?(type|seg(ment)?|sent(ence)?)s?(_(type_)?ids?)?|segment_(labels?|info)",
    "position_ids": r"(pos|position)s?(_ids?)?",
    "attention_mask": r"(?!masked|head|.*lm).*mask.*",
}


def mask_array(mask: np.ndarray, convention: str, dtype: str) -> np.ndarray:
    """A [B, S] mask of 1 for keep, in one of `settings.MASK_CONVENTIONS`."""
    if convention.startswith("additive"):
        # Half the range, so that adding a score cannot overflow.
        additive = cast(np.where(mask, 0.0, float(ml_dtypes.finfo(np.dtype(dtype)).min) / 2), dtype)
        return additive if convention == "additive-2d" else additive[:, None, None, :]
    plain = {"keep-float": cast(mask, dtype), "keep-bool": mask == 1, "padding": mask == 0}
    return plain.get(convention, mask.astype(np.int64))


def argument_names(model: Module) -> list[str]:
    return list(_parameters(model))


def _parameters(model: Module) -> Mapping[str, Parameter]:
    try:
        return signature(model.forward).parameters
    except (TypeError, ValueError, RuntimeError):  # Compiled code may have no signature.
        return {}


def second_is_optional(model: Module) -> bool:
    """Whether the signature says that the second argument may be None."""
    return any(item.default is None for item in list(_parameters(model).values())[1:2])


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


class TokenArguments:
    """Which arguments of a whole model take Hugging Face's inputs. The first takes the ids."""

    def __init__(self, model: Module) -> None:
        self._model, self._parameters = model, _parameters(model)
        later = list(self._parameters)[1:]
        self._names: dict[str, str] = {}
        for role, pattern in TOKEN_ARGUMENTS.items():
            if found := [name for name in later if re.fullmatch(pattern, name)]:
                self._names[role] = role if role in found else found[0]
        kinds = [item.kind for item in self._parameters.values()]
        spare = [name for name in later[:1] if name not in self._names.values()]
        self._mask_by_position = not self.takes("attention_mask") and (
            not kinds
            or Parameter.VAR_POSITIONAL in kinds
            or (bool(spare) and kinds[1] <= Parameter.POSITIONAL_OR_KEYWORD)
        )
        # With no place at all for a mask, the model must find the padding by its id.
        if not self._mask_by_position and Parameter.VAR_KEYWORD in kinds:
            self._names.setdefault("attention_mask", "attention_mask")

    def takes(self, role: str) -> bool:
        return role in self._names

    def needs(self, role: str) -> bool:
        return self.takes(role) and self._parameters[self._names[role]].default is Parameter.empty

    @property
    def takes_mask(self) -> bool:
        return self._mask_by_position or self.takes("attention_mask")

    @property
    def mask_is_optional(self) -> bool:
        if self._mask_by_position:
            return second_is_optional(self._model)
        mask = self._parameters.get(self._names.get("attention_mask", ""))
        return mask is not None and mask.default is None

    def call(self, inputs: Mapping[str, Tensor]) -> Any:
        named = {name: inputs[role] for role, name in self._names.items() if role in inputs}
        mask = [inputs["attention_mask"]] if self._mask_by_position else []
        return self._model(inputs["input_ids"], *mask, **named)


def hidden_output(framework: Framework, result: Any, shape: tuple[int, ...], tokens: int) -> Tensor:
    """A tensor, the last item of a list, or `last_hidden_state`: [B, S, H], or packed as [tokens, H]."""
    named = _field(result, "last_hidden_state")
    if named is not None:
        candidates = [named]
    elif isinstance(result, list | tuple):
        # Tuples also come as (output, attention maps or all layers' outputs), and as (all layers', pooled).
        candidates = [*reversed(result), *(item[-1] for item in result if isinstance(item, list) and item)]
    else:
        candidates = [result]
    tensors = [item for item in candidates if framework.is_tensor(item)]
    for wanted in (shape, (tokens, shape[-1])):
        if fitting := [item for item in tensors if tuple(item.shape) == wanted]:
            return fitting[0]
    found = f"a tensor of shape {list(tensors[0].shape)}" if tensors else type(result).__name__
    raise WrongShape(
        f"The model returned {found}. Return a tensor of shape {list(shape)}, "
        "a list that ends with one, or an object with last_hidden_state."
    )


def pooled_output(framework: Framework, result: Any, shape: tuple[int, ...]) -> Tensor | None:
    """The first [B, H] or [B, 1, H] item of a tuple, or such a field with "pool" in its name.

    `shape` is that of the hidden states.
    """
    names = result if isinstance(result, Mapping) else dir(result)
    candidates = [_field(result, name) for name in names if "pool" in str(name)]
    candidates += result if isinstance(result, list | tuple) else []
    shapes = {(shape[0], shape[2]), (shape[0], 1, shape[2])} - {shape}
    return next(
        (item for item in candidates if framework.is_tensor(item) and tuple(item.shape) in shapes), None
    )


def _field(result: Any, name: str) -> Any:
    return result.get(name) if isinstance(result, Mapping) else getattr(result, name, None)
