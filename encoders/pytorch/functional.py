"""The fused ops alone, with PyTorch's autograd."""

from bert_parity.encoders.ops.functional import Functional, Packing
from bert_parity.encoders.pytorch.bridge import BRIDGE

__all__ = ["Packing", "attention", "attention_qkv", "dropout_add_layer_norm", "linear", "pad", "unpad"]

_ops = Functional(BRIDGE)
attention, attention_qkv, linear = _ops.attention, _ops.attention_qkv, _ops.linear
dropout_add_layer_norm, pad, unpad = _ops.dropout_add_layer_norm, _ops.pad, _ops.unpad
