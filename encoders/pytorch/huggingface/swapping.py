"""Swapping the fused classes into a loaded model, and out again."""

from __future__ import annotations

from types import MethodType
from typing import Any

import torch
import transformers
from torch import nn

from bert_parity.encoders.pytorch.encoder import compute_dtype_for
from bert_parity.encoders.pytorch.huggingface import heads, notices, stock
from bert_parity.encoders.pytorch.huggingface.classes import FUSED
from bert_parity.encoders.pytorch.huggingface.families import FAMILIES, stack_of
from bert_parity.encoders.pytorch.huggingface.model import packed_arguments
from bert_parity.encoders.pytorch.huggingface.rows import Reads
from bert_parity.encoders.pytorch.huggingface.snapshot import MEMORY
from bert_parity.fixtures.core.errors import InputError
from bert_parity.fixtures.model.config import resolve_config
from bert_parity.kernels.ops.attention import MAX_HEAD_SIZE

# A config that fails on these describes a model of which no layer could ever be fused.
_CHECKED_FIELDS = (
    *("model_type", "hidden_size", "num_attention_heads", "hidden_act", "position_embedding_type"),
    *("is_decoder", "add_cross_attention", "pruned_heads", "activation", "hidden_activation"),
)
_ADDED_ATTRIBUTES = (MEMORY, "compute_dtype", "compute_padding", "unknown_head", "_index", "_blueprint")


def _role_once_fused(module: Any) -> str | None:
    return stock.role_of(FUSED.get(type(module), type(module)))


def _check_config(config: Any) -> None:
    fields = {name: getattr(config, name) for name in _CHECKED_FIELDS if hasattr(config, name)}
    resolved = resolve_config(fields, type(config).__name__)
    if (size := resolved.hidden_size // resolved.num_attention_heads) > MAX_HEAD_SIZE:
        raise InputError(f"heads of {size} elements exceed the limit of {MAX_HEAD_SIZE}. Use more heads.")
    if config.output_attentions:
        raise InputError(
            "the fused encoder never forms attention maps. Set config.output_attentions to False."
        )


def _set_class(module: nn.Module, cls: type) -> None:
    """`accelerate` keeps a module's bound `forward` on the instance, where it would outlive the class."""
    attributes, old = vars(module), type(module).forward
    module.__class__ = cls
    for name in ("forward", "_old_forward", "_original_forward"):
        method = attributes.get(name)
        if isinstance(method, MethodType) and method.__self__ is module and method.__func__ is old:
            attributes[name] = MethodType(cls.forward, module)  # type: ignore[attr-defined]


def _fuse_class(module: nn.Module) -> None:
    if type(module) in FUSED:
        _set_class(module, FUSED[type(module)])


def keep_mask_small(base: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The pre-hook of a base model saved by release 0.1, whose class and whose head's are the stock ones."""
    notices.tell(base.encoder, notices.FUSED_LONG_AGO)
    fused: Any = FUSED.get(type(base))
    if fused is None:
        return None
    every = base.encoder.compute_padding or base.pooler is None  # a head, out of sight, may read any row
    arguments = dict(zip(fused.argument_names, args, strict=False)) | kwargs
    packed = packed_arguments(base, arguments, Reads(every=every))
    return packed and ((), packed)


def _remove_old_hook(base: nn.Module) -> None:
    for key, hook in list(base._forward_pre_hooks.items()):
        if hook is keep_mask_small:
            del base._forward_pre_hooks[key], base._forward_pre_hooks_with_kwargs[key]


def _bases(module: nn.Module, holder: nn.Module | None = None) -> list[tuple[Any, Any]]:
    """Each base model, with the closest Hugging Face model around it or None."""
    has_encoder = _role_once_fused(module._modules.get("encoder")) == "Encoder" and hasattr(
        module, "embeddings"
    )
    if has_encoder or (
        _role_once_fused(module) == "Model" and hasattr(FUSED.get(type(module), type(module)), "family")
    ):
        return [(module, holder)]
    if isinstance(module, transformers.PreTrainedModel):
        holder = module
    return [found for child in module.children() for found in _bases(child, holder)]


def fuse(model: nn.Module, compute_dtype: torch.dtype | str | None, compute_padding: bool) -> None:
    if transformers.__version__.partition(".")[0] != "5":
        raise InputError(
            f"fusing needs transformers 5, and {transformers.__version__} is installed. "
            'Run pip install "transformers>=5,<6".'
        )
    bases = _bases(model)
    if not bases:
        raise InputError(
            f"{type(model).__name__} holds no model of a family that can be fused "
            f"({', '.join(family.prefix for family in FAMILIES)}). "
            "To check a port of another family, give bert-parity check a --reference."
        )
    compute_dtype_for(compute_dtype, torch.empty(0, dtype=torch.float32))
    for base, _ in bases:
        _check_config(base.config if _role_once_fused(base) == "Model" else base.encoder.config)
    for base, holder in bases:
        _remove_old_hook(base)
        _fuse_class(base)
        encoder = stack_of(base)
        layers = [module for module in encoder.modules() if _role_once_fused(module) == "Layer"]
        for module in (encoder, *layers):
            _fuse_class(module)
        encoder.compute_dtype, encoder.compute_padding = compute_dtype, compute_padding
        for index, layer in enumerate(layers):
            layer.compute_dtype, layer._index = compute_dtype, index
        if stock.role_of(type(base)) != "Model":
            notices.tell(encoder, notices.unknown_reader(type(base).__name__))
        elif _role_once_fused(holder) == "Head":
            _fuse_class(holder)
            heads.link(holder)
            base.unknown_head = None
        else:
            base.unknown_head = None if holder is None else type(holder).__name__


def unfuse(model: nn.Module) -> None:
    fused = {name: module for name, module in model.named_modules() if hasattr(type(module), "stock_class")}
    for name, module in fused.items():
        if type(module) not in FUSED.values():
            raise InputError(
                f"{name or 'the model'} has become a {type(module).__name__} since it was fused. "
                "Load its state dict into a stock model instead."
            )
    for module in model.modules():
        _remove_old_hook(module)
    for module in fused.values():
        _set_class(module, type(module).stock_class)  # type: ignore[attr-defined]
        for name in _ADDED_ATTRIBUTES:
            vars(module).pop(name, None)
