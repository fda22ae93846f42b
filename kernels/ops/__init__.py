"""The ops' contract. Each checks its arguments, allocates its results and calls a back end."""

from bert_parity.kernels.ops.attention import attention, attention_gradient
from bert_parity.kernels.ops.convert import convert
from bert_parity.kernels.ops.linear import (
    elementwise,
    linear,
    linear_input_gradient,
    linear_weight_gradient,
)
from bert_parity.kernels.ops.norm import layer_norm, layer_norm_gradient
from bert_parity.kernels.ops.packing import gather_rows, index_mask, plan_sequences, uniform_sequences

__all__ = [
    "attention",
    "attention_gradient",
    "convert",
    "elementwise",
    "gather_rows",
    "index_mask",
    "layer_norm",
    "layer_norm_gradient",
    "linear",
    "linear_input_gradient",
    "linear_weight_gradient",
    "plan_sequences",
    "uniform_sequences",
]
