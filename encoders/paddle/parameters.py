"""The layers that hold an encoder's parameters, under MLPerf's names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import nn

from bert_parity.encoders.compat import mlperf
from bert_parity.encoders.compat.mlperf import Blueprint
from bert_parity.encoders.layer.stack import StackWeights
from bert_parity.encoders.paddle import health, static
from bert_parity.encoders.paddle.bridge import draw_seed
from bert_parity.encoders.paddle.memory import dtype_name, set_parameter
from bert_parity.kernels.core.buffer import NUMPY_DTYPES

_OTHER_NAME = {"layer_norm": "fused_dropout_add_ln", "fused_dropout_add_ln": "layer_norm"}


class HostNormal(nn.initializer.Initializer):
    """Normal numbers drawn by NumPy, since Paddle's own initialisers are kernels that may not run."""

    def __init__(self, mean: float, deviation: float) -> None:
        super().__init__()
        self.mean, self.deviation = mean, deviation

    def _draw(self, shape: Sequence[int], dtype: str) -> np.ndarray:
        values = np.full(shape, self.mean, np.float32)
        if self.deviation:
            values += np.random.default_rng(draw_seed()).standard_normal(shape, np.float32) * self.deviation
        return values.astype(NUMPY_DTYPES[dtype], copy=False)

    def forward(self, variable: Any, block: Any = None) -> Any:
        shape, dtype = tuple(variable.shape), dtype_name(variable.dtype)
        if paddle.in_dynamic_mode():
            return set_parameter(variable, self._draw(shape, dtype))
        if paddle.framework.use_pir_api():
            stock = nn.initializer.Normal(self.mean, self.deviation)
            return (stock if self.deviation else nn.initializer.Constant(self.mean))(variable, block)
        return static.append_filler(self._check_block(block), variable, lambda: self._draw(shape, dtype))


class Holder(nn.Layer):
    """A node of the parameter tree. A norm inside it answers to both of upstream's names."""

    def __getattr__(self, name: str) -> Any:
        children = self.__dict__.get("_sub_layers", {})
        if name not in children and _OTHER_NAME.get(name) in children:
            name = _OTHER_NAME[name]
        return super().__getattr__(name)


class LayerNorm(Holder):
    """Paddle derives parameter names from this class's, and weight decay skips those with "norm" in them."""


def build_parameters(layer: Any, blueprint: Blueprint, dtype: str) -> None:
    for slot in blueprint.slots:
        is_norm = len(slot.shape) == 1
        owner = layer
        for depth, name in enumerate(slot.path, start=1):
            if name not in owner._sub_layers:
                is_leaf = depth == len(slot.path)
                owner.add_sublayer(name, LayerNorm("layer_norm") if is_norm and is_leaf else Holder(name))
            owner = owner._sub_layers[name]
        start = HostNormal(1.0, 0.0) if is_norm else HostNormal(0.0, blueprint.config.initializer_range)
        weight = owner.create_parameter(list(slot.shape), dtype=dtype, default_initializer=start)
        owner.add_parameter(slot.weight, weight)
        if slot.bias:
            owner.add_parameter(slot.bias, _zeros(owner, slot.width, dtype))


def _zeros(owner: Any, width: int, dtype: str) -> Any:
    return owner.create_parameter([width], None, dtype, True, HostNormal(0.0, 0.0))


def build_stack_parameters(encoder: Any, blueprint: Blueprint, dtype: str) -> None:
    """Those in no layer."""
    config, architecture = blueprint.config, blueprint.architecture
    for role in architecture.stack_roles:
        is_norm = role is architecture.final_norm
        owner = encoder.add_sublayer(role.name, LayerNorm("layer_norm") if is_norm else Holder(role.name))
        start = HostNormal(1.0, 0.0) if is_norm else HostNormal(0.0, config.initializer_range)
        shape = role.shapes(config)[role.weight]
        owner.add_parameter("weight", owner.create_parameter(list(shape), None, dtype, False, start))
        if role.has_bias:
            owner.add_parameter("bias", _zeros(owner, shape[0], dtype))


def stack_weights(encoder: Any) -> StackWeights:
    table, norm = map(encoder._sub_layers.get, ("relative_bias", "final_norm"))
    return StackWeights(
        None if table is None else table.weight,
        None if norm is None else norm.weight,
        None if norm is None else getattr(norm, "bias", None),
        encoder._blueprint.config.layer_norm_eps,
    )


def layer_weights(layer: Any) -> list[Any]:
    """Of a layer that has its own."""
    dynamic, tensors = paddle.in_dynamic_mode(), []
    for slot in layer._blueprint.slots:
        owner = layer
        for name in slot.path:
            owner = owner._sub_layers[name]
        if dynamic:
            tensors += [owner._parameters[slot.weight], slot.bias and owner._parameters[slot.bias]]
        else:  # under `to_static`, this is what turns a parameter into a variable of the program
            tensors += [getattr(owner, slot.weight), slot.bias and getattr(owner, slot.bias)]
    return mlperf.join_projections(layer._blueprint.with_absent_norm(tensors), join_qkv)


def join_qkv(parts: list[Any]) -> Any:
    """Separate projections are [in, out]."""
    if problem := health.kernel_problem():
        raise RuntimeError(
            f"{problem}, or set unpad and unpad_fmha: separate Q, K and V need Paddle to join them"
        )
    joined = paddle.concat(parts, axis=-1)
    return joined if len(joined.shape) == 1 else joined.transpose([1, 0])
