"""Low-rank adapters (LoRA) on a layer's products: `x @ W.T + scale * dropout(x) @ down.T @ up.T`.

The forward pass makes that one deeper product, `[x, dropout(x) @ down.T] @ [W, scale * up].T`. So every
epilogue applies as it is, and an update too small to change a rounded `W` still counts. The backward pass
computes the narrow factor again, and never forms a gradient of the size of `W`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from bert_parity.encoders.core.operation import Buffers, Call, Wanted, checked_float
from bert_parity.kernels import ops
from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.dropout import SITES, Dropout, site
from bert_parity.kernels.core.indices import RowSource
from bert_parity.kernels.core.sequences import Sequences
from bert_parity.kernels.core.views import broadcast, narrow

_DEPTH_GRAIN = 8  # The fast products need rows of whole 16-byte chunks.
_SITE_STRIDE = 2**20  # Between a layer's adapters, and far above the sites of the layers themselves.


class AdapterSpec(NamedTuple):
    """Exported programs hold these fields in this order."""

    product: str
    """"qkv", "attention_output", "ffn_in" or "ffn_out"."""
    first_column: int
    """Of the product's result. The adapter adds to as many columns as `up` has rows."""
    scale: float
    dropout: float


class Adapter(NamedTuple):
    number: int
    spec: AdapterSpec
    down: Buffer
    """[rank, in]"""
    up: Buffer
    """[out, rank]"""
    dropout: Dropout | None


def zeros(ctx: Context, shape: tuple[int, int], dtype: str) -> Buffer:
    out = ctx.empty(shape, dtype)
    ops.copy_rows(ctx, [RowSource(None)], [out])
    return out


def _with_more_columns(ctx: Context, matrix: Buffer, count: int, zero: Buffer | None) -> Buffer:
    """A copy. The new columns are filled with the [1, 1] `zero`, if that is given."""
    rows, columns = matrix.shape
    wide = ctx.empty((rows, columns + count), matrix.dtype)
    ops.copy_into(ctx, matrix, narrow(wide, 1, 0, columns))
    if zero:
        ops.copy_into(ctx, broadcast(zero, (rows, count)), narrow(wide, 1, columns, count))
    return wide


def _dropped(ctx: Context, x: Buffer, dropout: Dropout | None) -> Buffer:
    return ops.elementwise(ctx, x, dropout=dropout) if dropout else x


def bind_adapters(
    call: Call, layer_index: int, sequences: Sequences, specs: Sequence[AdapterSpec], tensors: Buffers
) -> list[Adapter]:
    """`tensors` go by down, up, down, up..."""
    checked, first_site = (
        [checked_float(call.ctx, "an adapter", x) for x in tensors],
        site(layer_index, SITES[0]),
    )
    return [
        Adapter(
            at, spec, down, up, call.dropout(spec.dropout, first_site + (at + 1) * _SITE_STRIDE, sequences)
        )
        for at, (spec, down, up) in enumerate(zip(specs, checked[::2], checked[1::2], strict=True))
    ]


class Adapters:
    """Those of one layer, in one pass. `wanted` and `gradients` go by down, up, down, up..."""

    def __init__(self, ctx: Context, adapters: Sequence[Adapter] = (), wanted: Wanted = ()) -> None:
        self._ctx, self._wanted = ctx, wanted
        self._by_product: dict[str, list[Adapter]] = {}
        self.gradients: list[Buffer | None] = [None] * len(wanted)
        for adapter in adapters:
            self._by_product.setdefault(adapter.spec.product, []).append(adapter)

    def _of(self, product: str, dtype: str) -> list[Adapter]:
        adapters = self._by_product[product]
        tensors = iter(ops.convert_all(self._ctx, [x for at in adapters for x in (at.down, at.up)], dtype))
        return [adapter._replace(down=next(tensors), up=next(tensors)) for adapter in adapters]

    def operands(self, product: str, x: Buffer, weight: Buffer) -> tuple[Buffer, Buffer]:
        """What to multiply in place of `x` and the [out, in] `weight`."""
        if product not in self._by_product:
            return x, weight
        ctx, adapters, column = self._ctx, self._of(product, x.dtype), x.shape[1]
        ranks = sum(adapter.down.shape[0] for adapter in adapters)
        extra, zero = ranks + -ranks % _DEPTH_GRAIN, zeros(ctx, (1, 1), x.dtype)
        wide_x = _with_more_columns(ctx, x, extra, zero if extra > ranks else None)
        wide_weight = _with_more_columns(ctx, weight, extra, zero)
        for _, spec, down, up, dropout in adapters:
            low, rank = ops.linear(ctx, _dropped(ctx, x, dropout), down)[0], down.shape[0]
            ops.copy_into(ctx, low, narrow(wide_x, 1, column, rank))
            rows = narrow(wide_weight, 0, spec.first_column, up.shape[0])
            ops.copy_into(ctx, up, narrow(rows, 1, column, rank), spec.scale)
            column += rank
        return wide_x, wide_weight

    def backward(self, product: str, d_out: Buffer, x: Buffer, d_x: Buffer | None = None) -> Buffer | None:
        """Fills in `gradients`, and returns `d_x` plus the adapters' share of the gradient of `x`."""
        if product not in self._by_product:
            return d_x
        ctx, dtype = self._ctx, x.dtype
        # `up` starts at zero, so what flows back through it is too small for float16's range.
        widens = dtype == "float16" and any(at.up.dtype == "float32" for at in self._by_product[product])
        inner = "float32" if widens else dtype
        d_out, x, d_x = (
            ops.convert(ctx, d_out, inner),
            ops.convert(ctx, x, inner),
            d_x and ops.convert(ctx, d_x, inner),
        )
        for number, spec, down, up, dropout in self._of(product, inner):
            d_update = ctx.empty((x.shape[0], up.shape[0]), inner)
            ops.copy_into(ctx, narrow(d_out, 1, spec.first_column, up.shape[0]), d_update, spec.scale)
            d_low = ops.linear_input_gradient(ctx, d_update, up)
            d_x = ops.linear(ctx, d_low, down, transposed=True, dropout=dropout, residual=d_x)[0]
            down_dtype, up_dtype = self._wanted[2 * number : 2 * number + 2]
            if down_dtype or up_dtype:
                dropped = _dropped(ctx, x, dropout)
                low = ops.linear(ctx, dropped, down)[0]
                (d_down, _), (d_up, _) = ops.linear_weight_gradients(
                    ctx, ops.Dense(d_low, dropped, dtype=down_dtype), ops.Dense(d_update, low, dtype=up_dtype)
                )
                self.gradients[2 * number : 2 * number + 2] = d_down, d_up
        return d_x and ops.convert(ctx, d_x, dtype)
