"""A layer's products in FP8.

A product takes FP8 operands if a norm, or another such product, made its input: that kernel writes the FP8
rows beside its usual result. The two products that read attention's results stay in bfloat16, as do
attention itself, the residuals and the weight gradients.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from bert_parity.encoders.core.operation import Buffers
from bert_parity.encoders.layer.form import LayerForm
from bert_parity.encoders.layer.steps import LayerWeights
from bert_parity.kernels import ops
from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.float8 import BESIDE_FLOAT8, Float8Matrix, Float8Rows
from bert_parity.kernels.ops.norm import Normalized, NormGradients
from bert_parity.kernels.ops.weights import Copies, Forms

FORWARD, BACKWARD = "forward", "backward"


class Use(NamedTuple):
    weight: str
    direction: str


USES = (
    *(Use(f"{name}_weight", FORWARD) for name in ("qkv", "ffn_in", "ffn_out")),
    *(Use(f"{name}_weight", BACKWARD) for name in ("ffn_out", "ffn_in", "attention_output")),
)
"""The products in FP8."""


def require_support(form: LayerForm, has_adapters: bool) -> None:
    if has_adapters:
        raise ValueError("float8 does not take adapters. Merge them into the weights, or use bfloat16")
    if form.gated or form.frequencies or (form.attention_norm, form.ffn_norm) != ("post", "post"):
        raise ValueError("float8 is for post-norm layers without gates or rotary positions; use bfloat16")


def _is_swapped(use: Use, transposed: bool) -> bool:
    """Whether the product reads the weight across the way it is stored."""
    return (use.direction == BACKWARD) != (transposed and use.weight != "qkv_weight")


def forms_for(weight: str, directions: Sequence[str], transposed: bool = False) -> Forms:
    """The copies of one of `LayerWeights` that these passes read."""
    swaps = [_is_swapped(use, transposed) for way in directions if (use := Use(weight, way)) in USES]
    return Forms(BESIDE_FLOAT8 if len(swaps) < len(directions) else None, False in swaps, True in swaps)


def flattened(copies: Mapping[str, Copies], transposed: bool = False) -> list[Buffer | None]:
    """The values and then the facts of each of `USES`, with None for those that were not made."""
    buffers: list[Buffer | None] = []
    for use in USES:
        own = copies.get(use.weight)
        matrix = own and (own.transposed if _is_swapped(use, transposed) else own.float8)
        buffers += (matrix.values, matrix.facts) if matrix else (None, None)
    return buffers


def round_weights(
    ctx: Context, given: LayerWeights, directions: Sequence[str], transposed: bool
) -> tuple[LayerWeights, Buffers]:
    """Copies for one call: the weights in bfloat16 where that is read, and what `flattened` gives."""
    weights = {name: x and ops.convert(ctx, x, x.dtype) for name, x in given._asdict().items()}
    copies, bias = {}, weights["ffn_in_bias"]
    for name, master in weights.items():
        forms = forms_for(name, directions, transposed)
        if master and master.dtype == forms.dtype:
            forms = forms._replace(dtype=None)
        if master and any(forms):
            own_bias = bias if name == "ffn_in_weight" else None
            copies[name] = ops.allocate_copies(ctx, [master], forms, kept=False, bias=own_bias)
    ops.refresh_copies(ctx, [part for own in copies.values() for part in own.parts], kept=False)
    weights |= {name: own.rounded for name, own in copies.items() if own.rounded}
    return LayerWeights(**weights), flattened(copies, transposed)


class Float8Products:
    """Stands in for four of the ops. It knows the FP8 form of each weight, and of the rows that await use."""

    def __init__(self, weights: LayerWeights, matrices: Buffers) -> None:
        self._matrices = {
            (getattr(weights, use.weight), use.direction): Float8Matrix(values, facts)
            for use, values, facts in zip(USES, matrices[::2], matrices[1::2], strict=True)
            if values
        }
        self.rows: dict[Buffer, Float8Rows] = {}

    def _take(self, ctx: Context, x: Buffer) -> Float8Rows:
        if x not in self.rows:
            self.rows[x] = ops.empty_float8(ctx, x.shape)
            ops.round_rows(ctx, x, self.rows[x])
        return self.rows.pop(x)

    def _product(
        self, ctx: Context, x: Buffer, *operands: Any, **options: Any
    ) -> tuple[Buffer, Buffer | None]:
        out, preactivation, rows = ops.float8_product(ctx, self._take(ctx, x), *operands, **options)
        if rows:
            out = out or rows.values  # Only the next product reads it then.
            self.rows[out] = rows
        assert out is not None
        return out, preactivation

    def layer_norm(self, ctx: Context, x: Buffer, *inputs: Any, **options: Any) -> Normalized:
        rows = ops.empty_float8(ctx, x.shape)
        found = ops.layer_norm(ctx, x, *inputs, float8=rows, **options)
        self.rows[found.out] = rows
        return found

    def layer_norm_gradient(self, ctx: Context, d_out: Buffer, *inputs: Any, **options: Any) -> NormGradients:
        rows = ops.empty_float8(ctx, d_out.shape)
        found = ops.layer_norm_gradient(ctx, d_out, *inputs, float8=rows, **options)
        self.rows[found.x] = rows
        return found

    def linear(
        self, ctx: Context, x: Buffer, weight: Buffer, bias: Buffer | None, **options: Any
    ) -> tuple[Buffer, Buffer | None]:
        if (weight, FORWARD) not in self._matrices:
            return ops.linear(ctx, x, weight, bias, **options)
        options.pop("transposed", None)
        options["keep"] = options.pop("keep_preactivation", False)
        return self._product(ctx, x, self._matrices[weight, FORWARD], bias, **options)

    def linear_input_gradient(self, ctx: Context, d_out: Buffer, weight: Buffer, **options: Any) -> Buffer:
        if (weight, BACKWARD) not in self._matrices:
            return ops.linear_input_gradient(ctx, d_out, weight, **options)
        options.pop("transposed", None)
        options["derivative_at"] = options.pop("preactivation", None)
        return self._product(ctx, d_out, self._matrices[weight, BACKWARD], **options)[0]
