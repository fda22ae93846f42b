"""The ops' contract. Each checks its arguments, allocates its results and calls a back end."""

from bert_parity.kernels.ops.attention import attention, attention_gradient
from bert_parity.kernels.ops.convert import convert, convert_all
from bert_parity.kernels.ops.decoding import attend_to_memory, attend_to_steps, set_position
from bert_parity.kernels.ops.embedding import embed, index_tokens, sum_by_id
from bert_parity.kernels.ops.float8 import empty_float8, float8_product
from bert_parity.kernels.ops.linear import (
    Dense,
    elementwise,
    gate_gradient,
    gated_input_gradient,
    gated_linear,
    linear,
    linear_input_gradient,
    linear_weight_gradient,
    linear_weight_gradients,
    rotary_linear,
)
from bert_parity.kernels.ops.loss import cross_entropy, cross_entropy_gradient
from bert_parity.kernels.ops.norm import layer_norm, layer_norm_gradient, round_rows
from bert_parity.kernels.ops.packing import (
    copy_rows,
    gather_rows,
    index_mask,
    plan_sequences,
    uniform_sequences,
)
from bert_parity.kernels.ops.probabilities import (
    attention_factors,
    copy_keep_bits,
    draw_keep_bits,
    hiding_mask,
    softmax_dropout,
    softmax_dropout_gradient,
)
from bert_parity.kernels.ops.rotary import plan_rotation
from bert_parity.kernels.ops.strided import batched_product, copy_into
from bert_parity.kernels.ops.weights import allocate_copies, lamb_step, refresh_copies

__all__ = [
    "Dense",
    "allocate_copies",
    "attend_to_memory",
    "attend_to_steps",
    "attention",
    "attention_factors",
    "attention_gradient",
    "batched_product",
    "convert",
    "convert_all",
    "copy_into",
    "copy_keep_bits",
    "copy_rows",
    "cross_entropy",
    "cross_entropy_gradient",
    "draw_keep_bits",
    "elementwise",
    "embed",
    "empty_float8",
    "float8_product",
    "gate_gradient",
    "gated_input_gradient",
    "gated_linear",
    "gather_rows",
    "hiding_mask",
    "index_mask",
    "index_tokens",
    "lamb_step",
    "layer_norm",
    "layer_norm_gradient",
    "linear",
    "linear_input_gradient",
    "linear_weight_gradient",
    "linear_weight_gradients",
    "plan_rotation",
    "plan_sequences",
    "refresh_copies",
    "rotary_linear",
    "round_rows",
    "set_position",
    "softmax_dropout",
    "softmax_dropout_gradient",
    "sum_by_id",
    "uniform_sequences",
]
