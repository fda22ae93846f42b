"""The encoders that a PyTorch user has today."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from bert_parity.fixtures import BertConfig


def flash_attention(qkv: torch.Tensor, offsets: torch.Tensor, longest: int, dropout: float) -> torch.Tensor:
    """The FlashAttention-2 that ships in PyTorch, on packed [tokens, 3, heads, size] rows."""
    return flash_attention_split(*qkv.unbind(1), offsets, longest, dropout)


def flash_attention_split(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    offsets: torch.Tensor,
    longest: int,
    dropout: float,
    window: int | None = None,
) -> torch.Tensor:
    return torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        offsets,
        offsets,
        longest,
        longest,
        dropout,
        is_causal=False,
        return_debug_mask=False,
        window_size_left=window,
        window_size_right=window,
    )[0]


def hugging_face_encoder(config: BertConfig) -> Any:
    import transformers
    from transformers.models.bert.modeling_bert import BertEncoder

    names = "hidden_size num_hidden_layers num_attention_heads intermediate_size layer_norm_eps"
    names += " hidden_dropout_prob attention_probs_dropout_prob"
    fields = {name: getattr(config, name) for name in names.split()}
    return BertEncoder(transformers.BertConfig(**fields, attn_implementation="sdpa"))


def stock_encoder(config: BertConfig, nested: bool = True) -> nn.TransformerEncoder:
    layer = nn.TransformerEncoderLayer(
        config.hidden_size,
        config.num_attention_heads,
        config.intermediate_size,
        config.hidden_dropout_prob,
        "gelu",
        config.layer_norm_eps,
        batch_first=True,
    )
    return nn.TransformerEncoder(
        layer, config.num_hidden_layers, enable_nested_tensor=nested, mask_check=False
    )


class UnpaddedEncoder(nn.Module):
    """What a careful user writes by hand: packed rows, one QKV product and FlashAttention-2.

    It borrows the parameters of `nn.TransformerEncoder`, which has the same ones.
    """

    def __init__(self, config: BertConfig):
        super().__init__()
        self.layers = stock_encoder(config).layers
        self.heads, self.rate = config.num_attention_heads, config.hidden_dropout_prob

    def forward(self, x: torch.Tensor, offsets: torch.Tensor, longest: int) -> torch.Tensor:
        for layer in self.layers:
            x = self.run_layer(layer, x, offsets, longest)
        return x

    def run_layer(self, layer: Any, x: torch.Tensor, offsets: torch.Tensor, longest: int) -> torch.Tensor:
        rate, attention = self.rate * self.training, layer.self_attn
        qkv = functional.linear(x, attention.in_proj_weight, attention.in_proj_bias)
        context = flash_attention(qkv.unflatten(1, (3, self.heads, -1)), offsets, longest, rate)
        x = layer.norm1(x + functional.dropout(attention.out_proj(context.flatten(1)), rate))
        return layer.norm2(x + functional.dropout(layer.linear2(functional.gelu(layer.linear1(x))), rate))

    def compile_layers(self) -> UnpaddedEncoder:
        self.run_layer = torch.compile(self.run_layer, dynamic=False)  # type: ignore[method-assign]
        return self
