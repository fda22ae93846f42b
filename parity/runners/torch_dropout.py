"""PyTorch's dropout: turning it off, and reading the masks that it draws."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from bert_parity.parity.core.dropout_trial import UNKNOWN
from bert_parity.parity.runners.framework import MaskSeen, confirmed_mask

_ATTENTION, _MULTI_HEAD = functional.scaled_dot_product_attention, functional.multi_head_attention_forward

# The position and the name of each function's dropout probability.
_RATES: dict[Callable[..., Any], tuple[int, str]] = {
    functional.dropout: (1, "p"),
    torch.dropout: (1, "p"),
    _ATTENTION: (4, "dropout_p"),
    _MULTI_HEAD: (10, "dropout_p"),
}


class WithoutDropout(TorchFunctionMode):
    """Under a mode a fused Hugging Face model runs its stock modules, unless the mode `spares_fused`."""

    def __init__(self, spares_fused: bool = False) -> None:
        super().__init__()
        self.spares_fused = spares_fused

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        if func in _RATES:
            position, name = _RATES[func]
            if position < len(args):
                args[position] = 0.0
            else:
                kwargs[name] = 0.0
        return func(*args, **kwargs)


class WatchedDropout(TorchFunctionMode):
    """Each function that drops something is first called on inputs that show its mask, from the same seed.

    The model computes just what it would have.
    """

    spares_fused = True

    def __init__(self, seen: MaskSeen) -> None:
        super().__init__()
        self._seen = seen

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _RATES or torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if func is not _MULTI_HEAD:
            return self._watch(func, *args, **kwargs)
        # A mode is off inside the function that it is handling.
        inner: Any = {item.__name__: partial(self._watch, item) for item in (functional.dropout, _ATTENTION)}
        with mock.patch.multiple(functional, **inner):
            return func(*args, **kwargs)

    def _watch(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        position, name = _RATES.get(func, (1, "p"))
        if not (args[position] if position < len(args) else kwargs.get(name)):
            return func(*args, **kwargs)
        named, inputs = dict(kwargs), ("query", "key", "value") if func is _ATTENTION else ("input",)
        tensors = [*args[: len(inputs)], *(named.pop(item) for item in inputs[len(args) :])]

        def replayed(*shown: torch.Tensor) -> np.ndarray:
            # Needing gradients is among the things by which PyTorch chooses a kernel.
            pairs = zip(shown, tensors, strict=True)
            with _apart(shown[0].device):
                alike = (item.detach().requires_grad_(real.requires_grad).clone() for item, real in pairs)
                return _non_zero(func(*alike, *args[len(inputs) :], **named))

        if any(tensor.is_nested for tensor in tensors):
            self._seen(None)
        elif func is _ATTENTION:
            with WithoutDropout():
                visible = _attention_mask(replayed, *tensors)
            self._seen(np.where(visible, _attention_mask(replayed, *tensors), UNKNOWN))
        elif not (keep := replayed(torch.ones_like(tensors[0]))).all():
            result = func(*args, **kwargs)
            self._seen(confirmed_mask(keep, _non_zero(result)))
            return result
        return func(*args, **kwargs)


@contextlib.contextmanager
def _apart(device: torch.device) -> Iterator[None]:
    """Unnoticed by the generator, and by activation checkpointing, which counts the saved tensors."""
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor),
    ):
        yield


def _non_zero(tensor: torch.Tensor) -> np.ndarray:
    return (tensor != 0).cpu().numpy()


def _attention_mask(
    replayed: Callable[..., np.ndarray], query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> np.ndarray:
    """With equal scores, and columns of the identity as V, the output is the mask's columns."""
    keys, size = value.shape[-2:]
    identity = torch.eye(keys, keys + size, device=value.device)
    columns = [
        replayed(torch.zeros_like(query), key, torch.empty_like(value).copy_(identity[:, at : at + size]))
        for at in range(0, keys, size)
    ]
    return np.concatenate(columns, axis=-1)[..., :keys]
