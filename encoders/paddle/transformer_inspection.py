"""Reading from a `paddle.nn.TransformerEncoder` what the kernels must compute, or why they cannot.

It goes by an allow-list: stock classes with Paddle's own code, or PaddleNLP's, and no hooks.
"""

from __future__ import annotations

import functools
from types import BuiltinFunctionType
from typing import Any, NamedTuple

from paddle import nn
from paddle.nn import functional

from bert_parity.encoders.layer.form import LayerForm
from bert_parity.encoders.layer.steps import LayerSpec
from bert_parity.kernels.ops.attention import MAX_HEAD_SIZE

PADDLENLP = "paddlenlp.transformers.model_outputs"
"""Importing it replaces the `forward` of the encoder and of its layer with ones that return more."""

_PARTS = {
    "self_attn": nn.MultiHeadAttention,
    **dict.fromkeys(("linear1", "linear2"), nn.Linear),
    **dict.fromkeys(("norm1", "norm2"), nn.LayerNorm),
    **dict.fromkeys(("dropout", "dropout1", "dropout2"), nn.Dropout),
}
_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "out_proj")
_METHODS = ("forward", "_prepare_qkv", "compute_kv")
_FUNCTIONS = ("linear", "layer_norm", "dropout", "softmax")
_ACTIVATIONS = {"gelu": "gelu_erf", "relu": "relu", "swish": "swish", "silu": "swish"}


class Obstacle(Exception):
    """Says what is not on the allow-list, starting with a path inside the encoder."""


class StockLayer(NamedTuple):
    spec: LayerSpec
    """The rate of a dropout that is not training is 0."""
    form: LayerForm
    module: Any
    training: bool = True


def home_of(function: Any) -> str:
    return getattr(function, "__globals__", {}).get("__name__", "")


@functools.lru_cache(maxsize=256)
def _is_paddles(function: Any, name: str) -> bool:
    """Whether Paddle defined it under this name, and nobody else has wrapped it."""
    if isinstance(function, BuiltinFunctionType):
        return function.__name__ == name
    if home_of(function) == PADDLENLP:
        return name.startswith("TransformerEncoder")
    if home_of(function).partition(".")[0] != "paddle":
        return False
    if hasattr(function, "__wrapped__"):
        return _is_paddles(function.__wrapped__, name)
    return function.__code__.co_qualname in (name, f"_{name}")  # Paddle 3 generates some as the latter


def require_stock_code(path: str, cls: type) -> None:
    for name in _METHODS:
        if name in vars(cls) and not _is_paddles(vars(cls)[name], f"{cls.__name__}.{name}"):
            raise Obstacle(f"{path} runs a replaced {cls.__name__}.{name}")


def require_stock(path: str, module: Any, cls: Any) -> None:
    found = type(module)
    if found is not cls:
        raise Obstacle(f"{path} is a {found.__module__}.{found.__name__}")
    require_stock_code(path, cls)
    if not vars(module).keys().isdisjoint(_METHODS):
        raise Obstacle(f"{path} has its own forward")
    if module._forward_pre_hooks or module._forward_post_hooks:
        raise Obstacle(f"{path} has a hook")
    if cls is nn.LayerNorm and (
        module._parameters.get("weight") is None or len(module._normalized_shape) != 1
    ):
        raise Obstacle(f"{path} has no gain, or spans several axes")
    if cls is nn.Dropout and (module.axis is not None or module.mode != "upscale_in_train"):
        raise Obstacle(f"{path} has an axis or another mode")


def _rate(dropout: Any) -> float:
    return dropout.p if dropout.training else 0.0


def _inspect_layer(index: int, layer: Any) -> StockLayer:
    path = f"layers.{index}"
    require_stock(path, layer, nn.TransformerEncoderLayer)
    for name, cls in _PARTS.items():
        require_stock(f"{path}.{name}", getattr(layer, name), cls)
    attention = layer.self_attn
    for name in _PROJECTIONS:
        require_stock(f"{path}.self_attn.{name}", getattr(attention, name), nn.Linear)
    width, heads = attention.num_heads * attention.head_dim, attention.num_heads
    projections = [getattr(attention, name) for name in _PROJECTIONS]
    if attention.head_dim > MAX_HEAD_SIZE or any(list(x.weight.shape) != [width, width] for x in projections):
        raise Obstacle(f"{path}.self_attn has heads that are pruned or too large")
    if len({x.bias is None for x in projections[:3]}) > 1:
        raise Obstacle(f"{path}.self_attn has biases for only some of query, key and value")
    activation = getattr(layer.activation, "__name__", "").removeprefix("_")
    if activation not in _ACTIVATIONS or not _is_paddles(layer.activation, activation):
        raise Obstacle(f"{path}.activation is not Paddle's gelu, relu or swish")
    if _rate(layer.dropout):
        raise Obstacle(f"{path} has an act_dropout above 0")
    rates = _rate(layer.dropout1), attention.dropout if attention.training else 0.0
    if layer.norm1._epsilon != layer.norm2._epsilon or rates[0] != _rate(layer.dropout2):
        raise Obstacle(f"{path} has two epsilons or two rates of dropout")
    if not all(0 <= rate < 1 for rate in rates):
        raise Obstacle(f"{path} has a rate of dropout outside [0, 1)")
    spec = LayerSpec(index, heads, _ACTIVATIONS[activation], layer.norm1._epsilon, *rates, transposed=True)
    order = "pre" if layer.normalize_before else "post"
    return StockLayer(spec, LayerForm(order, order), layer)


def inspect_encoder(encoder: Any) -> list[StockLayer]:
    """Raises `Obstacle`."""
    require_stock_code("the encoder", nn.TransformerEncoder)
    for name in _FUNCTIONS:
        if not _is_paddles(getattr(functional, name), name):
            raise Obstacle(f"paddle.nn.functional.{name} has been replaced")
    if encoder.norm is not None:
        require_stock("norm", encoder.norm, nn.LayerNorm)
    layers = [_inspect_layer(index, layer) for index, layer in enumerate(encoder.layers)]
    if not layers:
        raise Obstacle("layers is empty")
    # PaddleNLP's layer sets this flag by itself.
    if home_of(nn.TransformerEncoderLayer.forward) != PADDLENLP and any(
        x.module.self_attn.need_weights for x in layers
    ):
        raise Obstacle("an attention has need_weights set")
    return layers
