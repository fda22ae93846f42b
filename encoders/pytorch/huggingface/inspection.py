"""Reading from a model's modules what the kernels must compute, or why they cannot.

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

from bert_parity.encoders.compat.mlperf import projections_together
from bert_parity.encoders.layer.adapters import AdapterSpec
from bert_parity.encoders.layer.fused_layer import EncoderLayer
from bert_parity.encoders.layer.steps import LayerSpec
from bert_parity.encoders.model.body import SEPARATE_QKV, Step
from bert_parity.encoders.pytorch.huggingface import lora, stock
from bert_parity.encoders.pytorch.huggingface.families import FAMILIES
from bert_parity.encoders.pytorch.huggingface.snapshot import Reader
from bert_parity.kernels.ops.attention import MAX_HEAD_SIZE

# The role of the module at each path. A parent comes before its children.
_LAYER_PARTS = {
    "attention": "Attention",
    "attention.self": "SelfAttention",
    "attention.self.query": "Linear",
    "attention.self.key": "Linear",
    "attention.self.value": "Linear",
    "attention.self.dropout": "Dropout",
    "attention.output": "SelfOutput",
    "attention.output.dense": "Linear",
    "attention.output.dropout": "Dropout",
    "attention.output.LayerNorm": "LayerNorm",
    "intermediate": "Intermediate",
    "intermediate.dense": "Linear",
    "output": "Output",
    "output.dense": "Linear",
    "output.dropout": "Dropout",
    "output.LayerNorm": "LayerNorm",
}

# The product that each of those linear layers is, or the third of it.
_PRODUCTS = {
    "attention.self.query": ("qkv", 0),
    "attention.self.key": ("qkv", 1),
    "attention.self.value": ("qkv", 2),
    "attention.output.dense": ("attention_output", 0),
    "intermediate.dense": ("ffn_in", 0),
    "output.dense": ("ffn_out", 0),
}
_OTHER_PARTS = {path: role for path, role in _LAYER_PARTS.items() if path not in _PRODUCTS}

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
# These call the layer inside them with the arguments that they are given.
_WRAPPERS = {
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "CheckpointWrapper": "_checkpoint_wrapped_module",
    "OptimizedModule": "_orig_mod",
}
_FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_BACKWARD_HOOKS = ("_backward_pre_hooks", "_backward_hooks")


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

    def extend(self, other: Weights) -> None:
        self.tables.extend(other.tables)
        self.names.extend(other.names)


class StockLayer(NamedTuple):
    """A layer that the kernels can run."""

    spec: LayerSpec
    """With index 0. The rate of a dropout module that is not training is 0."""
    weights: Weights
    """In the order of `SEPARATE_QKV`, and then those of the adapters."""
    attention: str
    """The name of stock's attention function, which decides the form of its masks."""
    adapters: tuple[AdapterSpec, ...] = ()

    @property
    def drops(self) -> bool:
        rates = self.spec.hidden_dropout, self.spec.attention_dropout
        return any([*rates, *[adapter.dropout for adapter in self.adapters]])

    def step(self, position: int, dtype: str) -> Step:
        spec = self.spec
        settings = spec.heads, spec.activation, spec.eps, spec.hidden_dropout, spec.attention_dropout
        operation = EncoderLayer(position, *settings, False, dtype, adapters=self.adapters)
        return Step(operation, SEPARATE_QKV + (1, 1) * len(self.adapters), training=True)


class StockEncoder(NamedTuple):
    """An encoder whose layers can all run on packed rows."""

    layers: list[StockLayer]
    weights: Weights
    """Those of the layers whose weights are in place before they are called."""
    hooks: list[list[Any]]
    """The user's forward hooks on each layer."""


def stock_parts(reader: Reader, root: nn.Module, roles: dict[str, str]) -> dict[str, Any] | str:
    """The modules under `root` by their paths, or the obstacle to skipping one of them."""
    parts: dict[str, Any] = {"": root}
    for path, role in roles.items():
        parent, _, name = path.rpartition(".")
        parts[path] = child(reader, parts[parent], name)
        if obstacle := stock.skipping_obstacle(reader, parts[path], role):
            return f"{path} {obstacle}"
    return parts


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
    )


def attention_name(reader: Reader, config: Any) -> str:
    return reader.value(config, "_attn_implementation_internal") or "eager"


def _attention_obstacle(reader: Reader, attention: Any, name: str) -> str | None:
    registry = modeling_utils.ALL_ATTENTION_FUNCTIONS
    reader.depend_on_entry(registry._local_mapping, name)
    reader.depend_on_entry(registry._global_mapping, name)
    for family in FAMILIES:
        reader.depend_on_code(family.modeling, ("eager_attention_forward",))
    if not _is_stock_attention(name):
        return f"attention.self uses the attention function {name!r}, which is not a stock one"
    if reader.value(attention, "is_causal"):
        return "attention.self is causal"
    size, width = reader.value(attention, "attention_head_size"), attention.query.in_features
    if size > MAX_HEAD_SIZE or width % size or attention.query.out_features != width:
        return "attention.self has heads that are pruned or too large"
    if reader.value(attention, "scaling") != size**-0.5:
        return "attention.self scales its scores in its own way"
    return None


def dropout_rate(reader: Reader, dropout: nn.Module, switch: nn.Module | None = None) -> float:
    """The rate in effect. `switch` is the module whose training flag decides, if that is another."""
    training = reader.value(dropout if switch is None else switch, "training")
    return reader.value(dropout, "p") if training else 0.0


def inspect_layer(reader: Reader, layer: Any) -> StockLayer | str:
    """A layer of our class, or the obstacle, which starts with a path inside the layer."""
    if obstacle := stock.code_obstacle(reader, layer) or stock.functional_obstacle(reader):
        return f"forward {obstacle}"
    parts = stock_parts(reader, layer, _OTHER_PARTS)
    if isinstance(parts, str):
        return parts
    adapters: list[lora.Adapter] = []
    for path, (product, third) in _PRODUCTS.items():
        parent, _, name = path.rpartition(".")
        column = third and third * parts["attention.self.query"].out_features
        linear = lora.linear_of(reader, child(reader, parts[parent], name), product, column)
        if isinstance(linear, str):
            return f"{path} {linear}"
        parts[path] = linear.base
        adapters += linear.adapters
    activation = _activation(reader, child(reader, parts["intermediate"], "intermediate_act_fn"))
    if activation is None:
        return "intermediate.intermediate_act_fn is not a stock GELU, ReLU or swish without hooks"
    attention = parts["attention.self"]
    name = attention_name(reader, reader.value(attention, "config"))
    if obstacle := _attention_obstacle(reader, attention, name):
        return obstacle
    blocks = parts["attention.output"], parts["output"]
    first, second = [(reader.value(at.LayerNorm, "eps"), dropout_rate(reader, at.dropout)) for at in blocks]
    if first != second:
        return "output differs from attention.output in eps or dropout"
    eps, hidden_rate = first
    # Stock never calls this dropout module. It reads the rate, and goes by the attention's own flag.
    attention_rate = dropout_rate(reader, attention.dropout, attention)
    if not (0 <= hidden_rate < 1 and 0 <= attention_rate < 1):
        return "dropout has a rate outside [0, 1)"
    weights = Weights([], [])
    for path, role in _LAYER_PARTS.items():
        if role in ("Linear", "LayerNorm"):
            weights.add(parts[path], "weight", "bias")
    weights = Weights(projections_together(weights.tables), projections_together(weights.names))
    for adapter in adapters:
        weights.add(adapter.down, "weight")
        weights.add(adapter.up, "weight")
    heads = attention.query.out_features // attention.attention_head_size
    spec = LayerSpec(0, heads, activation, eps, hidden_rate, attention_rate)
    return StockLayer(spec, weights, name, tuple([adapter.spec for adapter in adapters]))


def _unwrapped(reader: Reader, module: Any) -> list[Any]:
    """The wrappers around a layer, from the outermost, and then the layer."""
    chain = [module]
    while type(module).__name__ in _WRAPPERS and type(module).__module__.startswith("torch."):
        reader.visit(module)
        module = module._modules[_WRAPPERS[type(module).__name__]]
        chain.append(module)
    return chain


def inspect_encoder(reader: Reader, encoder: Any) -> StockEncoder | str:
    """An encoder of our class, or the obstacle, which starts with a path inside the encoder."""
    if obstacle := stock.module_obstacle(reader, encoder.layer, "ModuleList"):
        return f"layer {obstacle}"
    found = StockEncoder([], Weights([], []), [])
    for index, listed in enumerate(encoder.layer):
        chain = _unwrapped(reader, listed)
        layer = chain[-1]
        if obstacle := stock.module_obstacle(reader, layer, "Layer"):
            return f"layer.{index} {obstacle}"
        report = inspect_layer(reader, layer)
        if isinstance(report, str):
            return f"layer.{index}.{report}"
        if any(stock.foreign_hooks(module, _BACKWARD_HOOKS) for module in chain):
            return f"layer.{index} has a backward hook"
        found.layers.append(report)
        found.hooks.append([hook for at in chain for hook in stock.foreign_hooks(at, _FORWARD_HOOKS)])
        if layer is listed and not stock.is_sharded(layer):
            found.weights.extend(report.weights)
    return found


class StockModel(NamedTuple):
    """A base model whose encoder can be given packed rows."""

    encoder: StockEncoder
    attention: str
    weights: Weights
    """Those of the encoder's that are in place before it is called."""
    hooks: tuple[Any, ...]
    """The code of each hook that would see packed rows, or the mask that stands in for stock's."""
    reads_first_row: bool
    reads_every_row: bool
    """Something between the layers and the model's outputs is not known to leave padded rows alone."""


def inspect_model(reader: Reader, model: Any) -> StockModel | str:
    """A base model, or the obstacle, which starts with a path inside the model."""
    config, encoder, pooler = reader.value(model, "config"), model.encoder, child(reader, model, "pooler")
    for flag in ("is_decoder", "is_causal"):
        if reader.value(config, flag):
            return f"config.{flag} is set"
    # A wrapper on the instance, as for mixed precision, has had its turn by now. The class's code has not.
    if patched := stock.class_obstacle(reader, type(model)):
        return f"forward {patched}"
    if obstacle := stock.module_obstacle(reader, encoder, "Encoder"):
        return f"encoder {obstacle}"
    report = inspect_encoder(reader, encoder)
    if isinstance(report, str):
        return f"encoder.{report}"
    hooks = stock.foreign_hooks(encoder, ("_forward_pre_hooks",))
    hooks += [hook for on_layer in report.hooks for hook in on_layer]
    changed_pooler = pooler is not None and bool(
        stock.module_obstacle(reader, pooler, "Pooler") or stock.foreign_hooks(pooler)
    )
    return StockModel(
        report,
        attention_name(reader, config),
        Weights([], []) if stock.is_sharded(encoder) else report.weights,
        tuple(getattr(hook, "__code__", type(hook)) for hook in hooks),
        reads_first_row=pooler is not None,
        reads_every_row=changed_pooler
        or bool(stock.foreign_hooks(encoder, ("_forward_hooks", *_BACKWARD_HOOKS))),
    )
