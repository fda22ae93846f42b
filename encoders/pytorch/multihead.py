"""apex's attention modules and Ascend's attention op, for PyTorch."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from bert_parity.encoders.compat import apex
from bert_parity.encoders.compat.apex_fused import EPS
from bert_parity.encoders.compat.ascend import Ascend
from bert_parity.encoders.pytorch.algebra import ALGEBRA
from bert_parity.encoders.pytorch.bridge import BRIDGE

multi_head_attention = Ascend(BRIDGE).multi_head_attention


class _Module(apex.ApexAttention, nn.Module):
    _bridge, _algebra = BRIDGE, ALGEBRA

    def _add_parameter(self, name: str, shape: tuple[int, ...] | None) -> None:
        self.register_parameter(name, None if shape is None else nn.Parameter(torch.empty(shape)))

    def _norm_module(self) -> nn.Module:
        return nn.LayerNorm(self.embed_dim, EPS)

    def _draw(self, weight: torch.Tensor, gain: float) -> None:
        nn.init.xavier_uniform_(weight, gain)

    def _fill(self, parameter: torch.Tensor, value: float) -> None:
        nn.init.constant_(parameter, value)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        self._adopt_norm_names(state_dict, prefix)  # `load_state_dict` works on a copy
        super()._load_from_state_dict(state_dict, prefix, *arguments)


class SelfMultiheadAttn(apex.SelfAttention, _Module):
    """apex's self-attention, with an optional pre-norm and residual. `impl="default"` is plain PyTorch."""


class EncdecMultiheadAttn(apex.EncdecAttention, _Module):
    """apex's encoder-decoder attention, whose keys and values both come from `key`."""
