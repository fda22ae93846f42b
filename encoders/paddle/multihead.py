"""apex's attention modules and Ascend's attention op, for Paddle. Weights keep their [out, in] layout."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import paddle
from paddle import nn

from bert_parity.encoders.compat import apex
from bert_parity.encoders.compat.ascend import Ascend
from bert_parity.encoders.core.operation import Tensor
from bert_parity.encoders.paddle import health
from bert_parity.encoders.paddle.algebra import ALGEBRA
from bert_parity.encoders.paddle.bridge import BRIDGE, draw_seed, unconverted
from bert_parity.encoders.paddle.memory import set_parameter
from bert_parity.encoders.paddle.parameters import HostNormal, LayerNorm

multi_head_attention = unconverted(Ascend(BRIDGE).multi_head_attention)


def _add_zeros(layer: nn.Layer, name: str, shape: tuple[int, ...]) -> None:
    if not paddle.in_dynamic_mode():
        raise RuntimeError("build the attention layers in dynamic mode")
    start = HostNormal(0.0, 0.0)
    layer.add_parameter(
        name, layer.create_parameter(list(shape), None, paddle.get_default_dtype(), False, start)
    )


class _Layer(apex.ApexAttention, nn.Layer):
    _bridge, _algebra = BRIDGE, ALGEBRA
    forward = unconverted(apex.ApexAttention.forward)

    def __init__(self) -> None:
        super().__init__()
        health.warn_about_dead_kernels()

    def _add_parameter(self, name: str, shape: tuple[int, ...] | None) -> None:
        if shape is None:
            setattr(self, name, None)
        else:
            _add_zeros(self, name, shape)

    def _norm_module(self) -> nn.Layer:
        norm = LayerNorm("layer_norm")
        for name in ("weight", "bias"):
            _add_zeros(norm, name, (self.embed_dim,))
        return norm

    def _draw(self, weight: Tensor, gain: float) -> None:
        bound = gain * math.sqrt(6 / sum(weight.shape))
        set_parameter(weight, np.random.default_rng(draw_seed()).uniform(-bound, bound, weight.shape))

    def _fill(self, parameter: Tensor, value: float) -> None:
        set_parameter(parameter, np.full(parameter.shape, value))

    def set_state_dict(self, state_dict: Any, use_structured_name: bool = True) -> Any:
        renamed = dict(state_dict)
        self._adopt_norm_names(renamed)
        return super().set_state_dict(renamed, use_structured_name)

    set_dict = load_dict = set_state_dict


class SelfMultiheadAttn(apex.SelfAttention, _Layer):
    """apex's self-attention, with an optional pre-norm and residual. `impl="default"` is plain Paddle."""


class EncdecMultiheadAttn(apex.EncdecAttention, _Layer):
    """apex's encoder-decoder attention, whose keys and values both come from `key`."""
