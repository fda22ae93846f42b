"""The fused ops alone, with Paddle's autograd, in dynamic and static graphs."""

from bert_parity.encoders.ops.functional import Functional, Packing
from bert_parity.encoders.paddle.bridge import BRIDGE, unconverted

__all__ = ["Packing", "attention", "attention_qkv", "dropout_add_layer_norm", "linear", "pad", "unpad"]

_ops = Functional(BRIDGE)
attention = unconverted(_ops.attention)
attention_qkv = unconverted(_ops.attention_qkv)
dropout_add_layer_norm = unconverted(_ops.dropout_add_layer_norm)
linear = unconverted(_ops.linear)
pad = unconverted(_ops.pad)
unpad = unconverted(_ops.unpad)
