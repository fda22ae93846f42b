"""The fused subclass of each stock class.

They keep the stock names, since `transformers` and `accelerate` find the layers to wrap, and name the
architecture that they save, by those.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from bert_parity.encoders.pytorch.huggingface import heads, stock
from bert_parity.encoders.pytorch.huggingface.families import FAMILIES
from bert_parity.encoders.pytorch.huggingface.layers import FusedEncoder, FusedLayer
from bert_parity.encoders.pytorch.huggingface.model import run_model
from bert_parity.encoders.pytorch.huggingface.walks import QuickWalks

FUSED: dict[type, type] = {}
"""By stock class."""


def _define(role: str, original: type, bases: tuple[type, ...], **attributes: Any) -> None:
    FUSED[original] = type(original.__name__, bases, {"stock_class": original, **attributes})
    stock.ROLES[FUSED[original]] = role


def blank_model(stock_class: type) -> Any:
    """What unpickling starts from. Saved models name this function, so it must stay here."""
    return object.__new__(FUSED[stock_class])


def _reduce(model: Any, protocol: int) -> Any:
    stock_class = model.stock_class
    if type(model) is not FUSED[stock_class]:
        return object.__reduce_ex__(model, protocol)
    return blank_model, (stock_class,), model.__getstate__()


def _restore_head(head: Any, state: dict[str, Any]) -> None:
    nn.Module.__setstate__(head, state)
    heads.link(head)


def _define_model(role: str, original: Any, run: Callable[..., Any], **attributes: Any) -> None:
    """A whole model's class also keeps the stock signature, which `Trainer` reads, and the stock module.

    `transformers` looks up what a model can output by its class's full name, and peft saves that name.
    """

    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return run(self, args, kwargs)

    # When `accelerate` takes its own wrappers off, it follows `__wrapped__` as far as that leads.
    del forward.__wrapped__
    vars(forward)["__signature__"] = signature = inspect.signature(original.forward)
    parameters = list(signature.parameters.values())[1:]
    names = tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)
    attributes |= {"__module__": original.__module__, "__doc__": original.__doc__, "__reduce_ex__": _reduce}
    # The walks come after `transformers`' own methods, and take the place of PyTorch's alone.
    _define(role, original, (original, QuickWalks), forward=forward, argument_names=names, **attributes)


for _family in FAMILIES:
    _ours = {"__module__": __package__, "family": _family}
    _layer = _family.stock_class(_family.layer_class)
    _define("Layer", _layer, (FusedLayer, _layer), **_ours)
    _options: dict[str, Any] = {}
    if _family.has_berts_encoder:
        _encoder = _family.stock_class("Encoder")
        _define("Encoder", _encoder, (FusedEncoder, _encoder), **_ours)
    else:
        _options = {"family": _family, "compute_dtype": None, "compute_padding": None}
    _define_model("Model", _family.stock_class("Model"), run_model, unknown_head=None, **_options)
    for _suffix, _reads in _family.heads.items():
        if _head := _family.stock_class(_suffix):
            _define_model("Head", _head, heads.run_head, reads=_reads, __setstate__=_restore_head)
