"""Which padded rows a model's head reads, so that its losses and logits have stock's value."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import nn

from bert_parity.encoders.pytorch.huggingface import notices, stock
from bert_parity.encoders.pytorch.huggingface.calls import READS, NoAttentions
from bert_parity.encoders.pytorch.huggingface.families import stack_of
from bert_parity.encoders.pytorch.huggingface.rows import IGNORED_LABEL, Reads
from bert_parity.encoders.pytorch.huggingface.snapshot import Reader, inspected, memory_of

# What peft puts around a head's modules. Like every class of `stock.ROLES` there, these mix no rows.
_PEFT_PARTS = (
    ("peft.utils.other", "ModulesToSaveWrapper"),
    ("peft.tuners.lora.layer", "Linear"),
    ("torch.nn.modules.container", "ModuleDict"),
    ("torch.nn.modules.container", "ParameterDict"),
)


def _keeps_rows_apart(reader: Reader, module: Any) -> bool:
    if module is None:
        return True
    cls = type(module)
    reader.visit(module)
    if stock.role_of(cls) is None and (cls.__module__, cls.__name__) not in _PEFT_PARTS:
        return False
    if cls is nn.CrossEntropyLoss and reader.value(module, "ignore_index") != IGNORED_LABEL:
        return False
    if stock.code_obstacle(reader, module) or stock.foreign_hooks(module):
        return False
    return all(_keeps_rows_apart(reader, child) for child in module._modules.values())


def _inspect_head(reader: Reader, head: Any) -> str:
    """What the head reads, as in `Family.heads`, or "unknown"."""
    if stock.class_obstacle(reader, type(head)):
        return "unknown"
    parts = [part for name, part in head._modules.items() if name != head.base_model_prefix]
    if head.reads in ("pooled", "every") or all(_keeps_rows_apart(reader, part) for part in parts):
        return head.reads
    return "unknown"


def run_head(head: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    base, reads = getattr(head, head.base_model_prefix), inspected(head, _inspect_head)
    if stock.role_of(type(base)) != "Model":
        return head.stock_class.forward(head, *args, **kwargs)
    if reads == "labelled":
        position = head.argument_names.index("labels")
        wanted = Reads(labels=args[position] if position < len(args) else kwargs.get("labels"))
    else:
        wanted = Reads(first=reads == "first", every=reads in ("every", "unknown"))
    if reads == "unknown":
        notices.tell(stack_of(base), notices.unknown_reader(f"this {type(head).__name__}"))
    if stack_of(base).family.layer.predates_capture:
        arguments = dict(**dict(zip(head.argument_names[: len(args)], args, strict=True)), **kwargs)
        if not arguments.get("output_attentions"):
            arguments["output_attentions"] = NoAttentions(wanted)
        return head.stock_class.forward(head, **arguments)
    return head.stock_class.forward(head, *args, **kwargs, **{READS: wanted})


def link(head: Any) -> None:
    """Let the base model see its head, should that come to call it from other code than `run_head`."""
    memory_of(getattr(head, head.base_model_prefix)).head = weakref.ref(head)


def reads_of_caller(base: nn.Module) -> Reads:
    """For a base model that is called without a word from a stock head."""
    name = getattr(base, "unknown_head", None)
    if not torch.compiler.is_compiling() and (reference := memory_of(base).head) is not None:
        head = reference()
        if head is not None and (stock.role_of(type(head)) != "Head" or stock.code_obstacle(Reader(), head)):
            name = f"this {type(head).__name__}"
    if name is None:
        return Reads()
    notices.tell(stack_of(base), notices.unknown_reader(name))  # type: ignore[arg-type]
    return Reads(every=True)
