"""Reading from a layer's modules what the kernels must compute, or why they cannot.

Settings come from the modules and not from the config, since that is where stock's forward pass finds them.
"""

from __future__ import annotations

import functools
from operator import getitem
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import modeling_utils

from bert_parity.encoders.layer.adapters import AdapterSpec
from bert_parity.encoders.layer.form import LayerForm
from bert_parity.encoders.layer.fused_layer import EncoderLayer
from bert_parity.encoders.layer.steps import LayerSpec
from bert_parity.encoders.model.body import ABSENT, ORIGINS, Step
from bert_parity.encoders.pytorch.huggingface import lora, stock
from bert_parity.encoders.pytorch.huggingface.families import FAMILIES
from bert_parity.encoders.pytorch.huggingface.parts import LayerParts
from bert_parity.encoders.pytorch.huggingface.snapshot import Reader
from bert_parity.kernels.ops.attention import MAX_HEAD_SIZE

_ACTIVATIONS = {
    **dict.fromkeys(("GELU", "GELUActivation"), "gelu_erf"),
    **dict.fromkeys(("GELUTanh", "NewGELUActivation", "FastGELUActivation"), "gelu_tanh"),
    "AccurateGELUActivation": "gelu_tanh",
    "ReLU": "relu",
    **dict.fromkeys(("SiLU", "SiLUActivation"), "swish"),
}
_ATTENTION_FUNCTIONS = {
    "sdpa": "sdpa_attention_forward",
    "flex_attention": "flex_attention_forward",
    **{f"flash_attention_{version}": "flash_attention_forward" for version in (2, 3, 4)},
}


class Weights(NamedTuple):
    """Where some parameters are found. Sharding and `functional_call` swap them, so none is kept."""

    tables: list[dict[str, Any]]
    names: list[str]

    def fetch(self) -> list[Any]:
        return list(map(getitem, self.tables, self.names))

    def add(self, module: nn.Module, *names: str) -> None:
        for name in names:
            # FSDP 1 and `DataParallel` set plain tensors in place of parameters.
            is_parameter = name in module._parameters and name not in vars(module)
            self.tables.append(module._parameters if is_parameter else vars(module))
            self.names.append(name)

    def add_affine(self, reader: Reader, modules: list[nn.Module]) -> tuple[int, int]:
        """The weights of modules that stand side by side, then their biases. Gives their `Step.arguments`."""
        biased = not all([reader.is_absent(module, "bias") for module in modules])
        for name in ("weight", "bias") if biased else ("weight",):
            for module in modules:
                self.add(module, name)
        return len(modules), len(modules) if biased else ABSENT

    def extend(self, other: Weights) -> None:
        self.tables.extend(other.tables)
        self.names.extend(other.names)


class StockLayer(NamedTuple):
    """A layer that the kernels can run."""

    spec: LayerSpec
    """With index 0. The rate of a dropout module that is not training is 0."""
    weights: Weights
    """Those of the adapters come last."""
    arguments: tuple[int, ...]
    """Of `Step`, for the others."""
    form: LayerForm
    """Its model's inspection adds the rotation and the relative bias."""
    head_size: int
    attention: str
    """The name of stock's attention function, which decides the form of its masks."""
    adapters: tuple[AdapterSpec, ...] = ()

    @property
    def drops(self) -> bool:
        rates = self.spec.hidden_dropout, self.spec.attention_dropout
        return any([*rates, *[adapter.dropout for adapter in self.adapters]])

    def step(self, position: int, dtype: str) -> Step:
        spec, form, arguments = self.spec, self.form, self.arguments
        if form.needs_positions:
            arguments += (1 if form.bucket_starts else ABSENT, ORIGINS)
        settings = spec.heads, spec.activation, spec.eps, spec.hidden_dropout, spec.attention_dropout
        operation = EncoderLayer(position, *settings, False, dtype, form=form, adapters=self.adapters)
        return Step(operation, arguments + (1, 1) * len(self.adapters), training=True)

    def with_relative_bias(self, items: list[Any], bias: list[Any]) -> list[Any]:
        """What its step takes, from an item for each of `weights` and one for the table, if there is one."""
        own = len(items) - 2 * len(self.adapters)
        return [*items[:own], *bias, *items[own:]]


def stock_parts(
    reader: Reader, root: nn.Module, roles: dict[str, str], may_be_identity: tuple[str, ...] = ()
) -> dict[str, Any] | str:
    """The modules under `root` by their paths, or the obstacle to skipping one of them."""
    parts: dict[str, Any] = {"": root}
    for path, role in roles.items():
        parent, _, name = path.rpartition(".")
        parts[path] = part = child(reader, parts[parent], name)
        is_identity = path in may_be_identity and type(part) is nn.Identity
        if obstacle := stock.skipping_obstacle(reader, part, "Identity" if is_identity else role):
            return f"{path} {obstacle}"
    return parts


def is_plain_table(reader: Reader, table: nn.Module) -> bool:
    unusual = reader.value(table, "sparse") or reader.value(table, "scale_grad_by_freq")
    return not unusual and reader.value(table, "max_norm") is None


def child(reader: Reader, parent: nn.Module, name: str) -> Any:
    return reader.value(parent, name) if name in vars(parent) else getattr(parent, name, None)


def _activation(reader: Reader, module: Any) -> str | None:
    """The kernels' name for what the module computes."""
    role = stock.role_of(type(module)) or ""
    if stock.skipping_obstacle(reader, module, role) or role not in _ACTIVATIONS:
        return None
    if role == "GELU" and reader.value(module, "approximate") == "tanh":
        return "gelu_tanh"
    if role not in ("GELUActivation", "GELUTanh"):
        return _ACTIVATIONS[role]
    function, options = reader.value(module, "act"), {}
    if isinstance(function, MethodType):
        own = getattr(type(module), "_gelu_python" if role == "GELUActivation" else "_gelu_tanh_python")
        return _ACTIVATIONS[role] if function.__func__ is own else None
    if isinstance(function, functools.partial) and not function.args:
        options = function.keywords
        function = function.func
    if function is not torch._C._nn.gelu:  # type: ignore[attr-defined]
        return None
    return "gelu_tanh" if options.get("approximate") == "tanh" else "gelu_erf"


@torch.compiler.assume_constant_result
def _is_stock_attention(name: str) -> bool:
    registered = modeling_utils.ALL_ATTENTION_FUNCTIONS.get(name)
    if name != "eager":
        return name in _ATTENTION_FUNCTIONS and stock.is_original(
            registered, "transformers", _ATTENTION_FUNCTIONS[name]
        )
    return registered is None and all(
        stock.is_original(family.modeling.eager_attention_forward, "transformers", "eager_attention_forward")
        for family in FAMILIES
        if not family.layer.predates_capture
    )


def attention_name(reader: Reader, config: Any) -> str:
    return reader.value(config, "_attn_implementation_internal") or "eager"


def _attention_obstacle(reader: Reader, attention: Any, name: str, size: int) -> str | None:
    registry = modeling_utils.ALL_ATTENTION_FUNCTIONS
    reader.depend_on_entry(registry._local_mapping, name)
    reader.depend_on_entry(registry._global_mapping, name)
    for family in FAMILIES:
        reader.depend_on_code(family.modeling, ("eager_attention_forward", *family.functions))
    if not _is_stock_attention(name):
        return f"uses the attention function {name!r}, which is not a stock one"
    if reader.value(attention, "is_causal"):
        return "is causal"
    return (
        None
        if reader.value(attention, "scaling") in (None, size**-0.5)
        else "scales its scores in its own way"
    )


def dropout_rate(reader: Reader, dropout: nn.Module | None) -> float:
    """The rate in effect."""
    return (
        reader.value(dropout, "p")
        if isinstance(dropout, nn.Dropout) and reader.value(dropout, "training")
        else 0.0
    )


def _score_dropout_rate(reader: Reader, layout: LayerParts, parts: dict[str, Any]) -> float:
    scorer, dropout = parts[layout.scorer], parts.get(layout.score_dropout)
    if layout.predates_capture:
        return dropout_rate(reader, dropout)
    # Stock calls no dropout module here. It reads the rate, and goes by the attention's own flag.
    if not reader.value(scorer, "training"):
        return 0.0
    return reader.value(scorer, layout.score_dropout) if dropout is None else reader.value(dropout, "p")


def _read_spec(reader: Reader, layout: LayerParts, parts: dict[str, Any], heads: int) -> LayerSpec | str:
    parent, _, name = layout.activation.rpartition(".")
    activation = _activation(reader, child(reader, parts[parent], name))
    if activation is None:
        return f"{layout.activation} is not a stock GELU, ReLU or swish without hooks"
    blocks = layout.attention, layout.feed_forward
    epsilons = [
        reader.value(parts[at.norm], "eps") for at in blocks if type(parts[at.norm]) is not nn.Identity
    ]
    rates = [dropout_rate(reader, parts[at.dropout]) for at in blocks if at.dropout]
    if epsilons[0] != epsilons[-1] or rates[0] != rates[-1]:
        first, second = [at.norm.removesuffix(".LayerNorm") for at in blocks]
        return f"{second} differs from {first} in eps or dropout"
    score_rate = _score_dropout_rate(reader, layout, parts)
    if not (0 <= rates[0] < 1 and 0 <= score_rate < 1):
        return "dropout has a rate outside [0, 1)"
    if layout.inner_dropout and dropout_rate(reader, parts[layout.inner_dropout]):
        return f"{layout.inner_dropout} drops inside the feed-forward block"
    return LayerSpec(0, heads, activation, epsilons[0], rates[0], score_rate)


def _read_form(reader: Reader, layout: LayerParts, parts: dict[str, Any]) -> LayerForm:
    sites = ("attention_output", layout.attention), ("ffn_output", layout.feed_forward)
    reach = reader.value(parts[layout.scorer], layout.reach) if layout.reach else None
    return LayerForm(
        attention_norm="none" if type(parts[layout.attention.norm]) is nn.Identity else layout.norm_order,
        ffn_norm=layout.norm_order,
        gated=layout.gated,
        window=None if reach is None else reach - 1,
        without_dropout=tuple([site for site, block in sites if block.dropout is None]),
    )


def _add_linears(reader: Reader, layout: LayerParts, parts: dict[str, Any]) -> list[lora.Adapter] | str:
    """Put the layer's dense modules among its `parts`, and give their adapters or the obstacle."""
    adapters: list[lora.Adapter] = []
    for product, paths in layout.products.items():
        column = 0
        for path in paths:
            parent, _, name = path.rpartition(".")
            linear = lora.linear_of(reader, child(reader, parts[parent], name), product, column)
            if isinstance(linear, str):
                return f"{path} {linear}"
            parts[path] = linear.base
            adapters += linear.adapters
            column += linear.base.out_features
    return adapters


def inspect_layer(reader: Reader, layer: Any) -> StockLayer | str:
    """A layer of our class, or the obstacle, which starts with a path inside the layer."""
    if obstacle := stock.code_obstacle(reader, layer) or stock.functional_obstacle(reader):
        return f"forward {obstacle}"
    layout: LayerParts = layer.family.layer
    parts = stock_parts(reader, layer, layout.roles, layout.may_be_identity)
    if isinstance(parts, str):
        return parts
    adapters = _add_linears(reader, layout, parts)
    if isinstance(adapters, str):
        return adapters
    scorer, projections = parts[layout.scorer], [parts[path] for path in layout.attention.inputs]
    size, width, name = reader.value(scorer, layout.head_size), projections[0].in_features, "eager"
    if not layout.predates_capture:
        name = attention_name(reader, reader.value(scorer, "config"))
        if obstacle := _attention_obstacle(reader, scorer, name, size):
            return f"{layout.scorer} {obstacle}"
    if reader.value(parts[layout.scorer.rpartition(".")[0]], "is_cross_attention"):
        return f"{layout.scorer} is called as cross-attention"
    if size > MAX_HEAD_SIZE or width % size or sum([at.out_features for at in projections]) != 3 * width:
        return f"{layout.scorer} has heads that are pruned or too large"
    spec = _read_spec(reader, layout, parts, width // size)
    if isinstance(spec, str):
        return spec
    weights, arguments = Weights([], []), [0]
    for block in (layout.attention, layout.feed_forward):
        for paths in (block.inputs, (block.projection,), (block.norm,)):
            modules = [parts[path] for path in paths]
            arguments += (
                (ABSENT, ABSENT) if type(modules[0]) is nn.Identity else weights.add_affine(reader, modules)
            )
    for adapter in adapters:
        weights.add(adapter.down, "weight")
        weights.add(adapter.up, "weight")
    form, specs = _read_form(reader, layout, parts), tuple([adapter.spec for adapter in adapters])
    return StockLayer(spec, weights, tuple(arguments), form, size, name, specs)
