"""A Paddle port of BERT's encoder with two mistakes that real ports have had. It runs, and looks right.

bert-parity check --target examples/broken_paddle_port.py:build    # finds both
bert-parity check --target examples/broken_paddle_port.py:mended   # passes
"""

from typing import Any

import paddle
from paddle import nn
from paddle.nn import functional


class Layer(nn.Layer):
    def __init__(self, config: Any, eps: float, approximate: bool) -> None:
        super().__init__()
        self.self_attn = nn.MultiHeadAttention(config.hidden_size, config.num_attention_heads)
        self.norm1 = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.linear1 = nn.Linear(config.hidden_size, config.intermediate_size)
        self.linear2 = nn.Linear(config.intermediate_size, config.hidden_size)
        self.norm2 = nn.LayerNorm(config.hidden_size, eps)
        self.approximate = approximate

    def forward(self, hidden: paddle.Tensor, bias: paddle.Tensor) -> paddle.Tensor:
        hidden = self.norm1(hidden + self.self_attn(hidden, attn_mask=bias))
        inner = functional.gelu(self.linear1(hidden), approximate=self.approximate)
        return self.norm2(hidden + self.linear2(inner))


class Encoder(nn.Layer):
    def __init__(self, config: Any, eps: float, approximate: bool) -> None:
        super().__init__()
        self.layers = nn.LayerList([Layer(config, eps, approximate) for _ in range(config.num_hidden_layers)])

    def forward(self, hidden: paddle.Tensor, mask: paddle.Tensor) -> paddle.Tensor:
        bias = (1 - mask.astype(hidden.dtype))[:, None, None, :] * -1e4
        for layer in self.layers:
            hidden = layer(hidden, bias)
        return hidden


def build(config: Any) -> Encoder:
    return Encoder(config, eps=1e-5, approximate=True)  # Paddle's default eps, and the faster GELU.


def mended(config: Any) -> Encoder:
    return Encoder(config, eps=config.layer_norm_eps, approximate=False)
