"""Reading peft's LoRA wrapper of an `nn.Linear`."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import nn

from bert_parity.encoders.layer.adapters import AdapterSpec
from bert_parity.encoders.pytorch.huggingface import stock
from bert_parity.encoders.pytorch.huggingface.snapshot import Reader


class Adapter(NamedTuple):
    spec: AdapterSpec
    down: nn.Module
    up: nn.Module


class AdaptedLinear(NamedTuple):
    base: Any
    adapters: list[Adapter]
    """Those in effect."""


def is_wrapper(module: Any) -> bool:
    cls = type(module)
    return (cls.__module__, cls.__name__) == ("peft.tuners.lora.layer", "Linear")


def _entry(reader: Reader, wrapper: nn.Module, table: str, name: str) -> Any:
    """None if this one of the wrapper's `ModuleDict`s has nothing for the adapter."""
    reader.visit(modules := wrapper._modules[table])
    reader.depend_on_entry(modules._modules, name)  # type: ignore[union-attr]
    return modules._modules.get(name)  # type: ignore[union-attr]


def _adapter(
    reader: Reader, wrapper: Any, name: str, product: str, first_column: int
) -> Adapter | str | None:
    down, up, dropout = (
        _entry(reader, wrapper, table, name) for table in ("lora_A", "lora_B", "lora_dropout")
    )
    if down is None:
        return None
    variants, scales = reader.value(wrapper, "lora_variant"), reader.value(wrapper, "scaling")
    if variants is None:
        return "is from a release of peft before 0.16"
    reader.depend_on_contents(variants)
    reader.depend_on_contents(scales)
    if name in variants or not isinstance(scales[name], int | float):
        return "has an adapter that is not plain LoRA"
    drops = not isinstance(dropout, nn.Identity)
    for module, role in ((down, "Linear"), (up, "Linear"), (dropout, "Dropout" if drops else "Identity")):
        if obstacle := stock.skipping_obstacle(reader, module, role):
            return f"has an adapter with a part that {obstacle}"
    if down.bias is not None or up.bias is not None:
        return "has an adapter with a bias"
    for module in (down, up):
        reader.depend_on_entry(module._parameters, "bias")
    rate = reader.value(dropout, "p") if drops and reader.value(dropout, "training") else 0.0
    if not 0 <= rate < 1:
        return "has an adapter whose dropout rate is outside [0, 1)"
    return Adapter(AdapterSpec(product, first_column, float(scales[name]), rate), down, up)


def linear_of(reader: Reader, module: Any, product: str, first_column: int = 0) -> AdaptedLinear | str:
    """A stock `nn.Linear`, wrapped or not, or the obstacle to skipping it. The rest is for `AdapterSpec`."""
    if not is_wrapper(module):
        return stock.skipping_obstacle(reader, module, "Linear") or AdaptedLinear(module, [])
    reader.visit(module)
    if obstacle := stock.code_obstacle(reader, module) or stock.hook_obstacle(reader, module):
        return obstacle
    if obstacle := stock.skipping_obstacle(reader, module.base_layer, "Linear"):
        return f"wraps a layer that {obstacle}"
    merged, active = reader.value(module, "merged_adapters"), reader.value(module, "_active_adapter")
    disabled = reader.value(module, "_disable_adapters")
    reader.depend_on_contents(merged)
    reader.depend_on_contents(active)
    if merged and disabled:
        return "has disabled adapters that are still merged"
    found = AdaptedLinear(module.base_layer, [])
    for name in [] if merged or disabled else [active] if isinstance(active, str) else active:
        adapter = _adapter(reader, module, name, product, first_column)
        if isinstance(adapter, str):
            return adapter
        if adapter is not None:
            found.adapters.append(adapter)
    return found
