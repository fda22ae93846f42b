"""The interface of apex's `SelfMultiheadAttn` and `EncdecMultiheadAttn`, for both frameworks to inherit."""

from __future__ import annotations

import math
import numbers
from collections.abc import MutableMapping
from typing import Any, ClassVar, NamedTuple

from bert_parity.encoders.compat import apex_plain
from bert_parity.encoders.compat.algebra import Algebra
from bert_parity.encoders.compat.apex_fused import ADDITIVE, PADDING, TIME, MultiheadAttention
from bert_parity.encoders.core.operation import Bridge, Tensor
from bert_parity.kernels.core.buffer import FLOAT_DTYPES
from bert_parity.kernels.ops.attention import MAX_HEAD_SIZE

NORM_NAMES = {
    "fast": ("lyr_nrm_gamma_weights", "lyr_nrm_beta_weights"),
    "default": ("lyr_nrm.weight", "lyr_nrm.bias"),
}


class UsageError(ValueError, AssertionError):
    """A bad argument. apex asserts its arguments, so its callers may catch either kind."""


class Dense(NamedTuple):
    """A weight of [parts * width, width], and its bias."""

    weight: str
    bias: str
    parts: int

    @property
    def gain(self) -> float:
        """The Xavier gain under which it starts as a square weight would."""
        return math.sqrt((self.parts + 1) / 2)


_OUTPUT = Dense("out_proj_weight", "out_proj_bias", 1)
JOINED = Dense("in_proj_weight", "in_proj_bias", 3), _OUTPUT
SEPARATE = *(Dense(f"{name}_weight", f"{name}_bias", 1) for name in "qkv"), _OUTPUT
ENCDEC = (
    Dense("in_proj_weight_q", "in_proj_bias_q", 1),
    Dense("in_proj_weight_kv", "in_proj_bias_kv", 2),
    _OUTPUT,
)


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise UsageError(complaint)


class ApexAttention:
    """Settings, parameter names and the call. A framework adds the parameters themselves."""

    _bridge: ClassVar[Bridge]
    _algebra: ClassVar[Algebra]
    mask_additive = False
    lyr_nrm: Any
    lyr_nrm_gamma_weights: Tensor
    lyr_nrm_beta_weights: Tensor

    def _set_up(
        self,
        dense: tuple[Dense, ...],
        embed_dim: int,
        num_heads: int,
        dropout: float,
        bias: bool,
        include_norm_add: bool,
        impl: str,
    ) -> None:
        _require(impl in NORM_NAMES, f'impl is {impl!r}; choose "fast" or "default"')
        for name, size in (("embed_dim", embed_dim), ("num_heads", num_heads)):
            _require(
                isinstance(size, numbers.Integral) and size > 0,
                f"{name} is {size!r}; give a positive integer",
            )
        _require(
            embed_dim % num_heads == 0, f"embed_dim {embed_dim} is not divisible by num_heads {num_heads}"
        )
        _require(0 <= dropout <= 1, f"dropout must lie between 0 and 1, not {dropout}")
        _require(not (self.mask_additive and include_norm_add), "mask_additive excludes include_norm_add")
        _require(
            impl != "fast" or embed_dim // num_heads <= MAX_HEAD_SIZE,
            f'impl="fast" takes heads of at most {MAX_HEAD_SIZE} elements; use more heads, or impl="default"',
        )
        self._dense, self._crosses = dense, dense is ENCDEC
        self.embed_dim, self.num_heads, self.head_dim = (
            int(embed_dim),
            int(num_heads),
            int(embed_dim // num_heads),
        )
        self.dropout, self.scaling = float(dropout), self.head_dim**-0.5
        self.bias, self.include_norm_add, self.impl = bias, include_norm_add, impl

        # Optimizers save their state by position, so the order is apex's: all weights, then all biases.
        for item in dense:
            self._add_parameter(item.weight, (item.parts * self.embed_dim, self.embed_dim))
        for item in dense:
            self._add_parameter(item.bias, (item.parts * self.embed_dim,) if bias else None)
        if include_norm_add:
            for name in NORM_NAMES["fast"]:
                self._add_parameter(name, (self.embed_dim,) if impl == "fast" else None)
            self.lyr_nrm = None if impl == "fast" else self._norm_module()
        self.reset_parameters()

    def _add_parameter(self, name: str, shape: tuple[int, ...] | None) -> None:
        raise NotImplementedError

    def _norm_module(self) -> Any:
        raise NotImplementedError

    def _draw(self, weight: Tensor, gain: float) -> None:
        raise NotImplementedError

    def _fill(self, parameter: Tensor, value: float) -> None:
        raise NotImplementedError

    def reset_parameters(self) -> None:
        """Weights uniform within sqrt(3 / embed_dim), biases of zero and a norm that changes nothing."""
        for item in self._dense:
            self._draw(getattr(self, item.weight), item.gain)
            if self.bias:
                self._fill(getattr(self, item.bias), 0.0)
        if self.include_norm_add:
            for parameter, value in zip(self._norm(), (1.0, 0.0), strict=True):
                self._fill(parameter, value)

    def extra_repr(self) -> str:
        names = "embed_dim", "num_heads", "dropout", "bias", "include_norm_add", "impl"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def _adopt_norm_names(self, state: MutableMapping[str, Any], prefix: str = "") -> None:
        """Rename the norm of a state dict that the other `impl` saved."""
        other = "default" if self.impl == "fast" else "fast"
        for theirs, ours in zip(NORM_NAMES[other], NORM_NAMES[self.impl], strict=True):
            if self.include_norm_add and prefix + theirs in state and prefix + ours not in state:
                state[prefix + ours] = state.pop(prefix + theirs)

    def _norm(self) -> tuple[Tensor, Tensor]:
        if not self.include_norm_add:
            return None, None
        if self.lyr_nrm is None:
            return self.lyr_nrm_gamma_weights, self.lyr_nrm_beta_weights
        return self.lyr_nrm.weight, self.lyr_nrm.bias

    def forward(
        self,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = False,
        attn_mask: Tensor | None = None,
        is_training: bool = True,
        *,
        dropout_key: Any = None,
    ) -> tuple[Tensor, None]:
        """Attention over [time, batch, embed_dim] tensors. The second result is always None.

        `value` is never read, and self-attention reads `query` alone. A non-zero entry of `key_padding_mask`,
        [batch, keys], or of `attn_mask`, [queries, keys], hides a key. Dropout follows `is_training`, not
        `eval()`; `dropout_key` replaces the one draw from the framework's generator.
        """
        bridge, (length, batch, keys) = self._bridge, self._sizes(query, key)
        mask, kind = self._mask(key_padding_mask, attn_mask, length, batch, keys)
        inputs = [query, key if self._crosses else None, mask, *self._norm()]
        for item in (self._dense[-1], *self._dense[:-1]):
            inputs += [getattr(self, item.weight), getattr(self, item.bias)]

        rate = self.dropout if is_training else 0.0
        drawn = bridge.dropout_key(query, dropout_key) if rate else None
        if self.impl != "fast" or batch == 0:
            return apex_plain.attend(self._algebra, bridge, inputs, self.num_heads, kind, rate, drawn), None
        operation = MultiheadAttention(bridge.compute_dtype(query), self.num_heads, rate, kind)
        return bridge.apply(operation, inputs, drawn)[0], None

    def _sizes(self, query: Tensor, key: Tensor | None) -> tuple[int, int, int]:
        """The query's length, the batch and the key's length."""
        shape = query.shape
        if len(shape) != 3 or shape[2] != self.embed_dim:
            raise UsageError(f"query has shape {list(shape)}, expected [time, batch, {self.embed_dim}]")
        if not self._crosses:
            return shape[0], shape[1], shape[0]
        if key is None or len(key.shape) != 3 or key.shape[1] != shape[1] or key.shape[2] != shape[2]:
            found = None if key is None else list(key.shape)
            raise UsageError(f"key has shape {found}, expected [time, {shape[1]}, {shape[2]}]")
        return shape[0], shape[1], key.shape[0]

    def _mask(
        self, padding: Tensor | None, time: Tensor | None, length: int, batch: int, keys: int
    ) -> tuple[Tensor | None, str]:
        if time is None:
            name, mask, rows, kind = (
                "key_padding_mask",
                padding,
                batch,
                ADDITIVE if self.mask_additive else PADDING,
            )
        else:
            _require(padding is None, "give key_padding_mask or attn_mask, not both")
            _require(not self.mask_additive, "mask_additive excludes attn_mask")
            name, mask, rows, kind = "attn_mask", time, length, TIME
        if mask is None:
            return None, kind
        if len(mask.shape) != 2 or mask.shape[0] != rows or mask.shape[1] != keys:
            raise UsageError(f"{name} has shape {list(mask.shape)}, expected [{rows}, {keys}]")
        if kind == ADDITIVE and self._bridge.dtype(mask) not in (*FLOAT_DTYPES, "float64"):
            raise TypeError(f"under mask_additive, {name} is added to the scores, but it is {mask.dtype}")
        # Flags have no gradient. An additive mask's is refused by the fused kernels, rather than lost.
        return mask if kind == ADDITIVE else mask.detach(), kind


class SelfAttention(ApexAttention):
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = False,
        include_norm_add: bool = False,
        impl: str = "fast",
        separate_qkv_params: bool = False,
        mask_additive: bool = False,
    ) -> None:
        super().__init__()
        self.separate_qkv_params, self.mask_additive = separate_qkv_params, mask_additive
        dense = SEPARATE if separate_qkv_params else JOINED
        self._set_up(dense, embed_dim, num_heads, dropout, bias, include_norm_add, impl)


class EncdecAttention(ApexAttention):
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = False,
        include_norm_add: bool = False,
        impl: str = "fast",
    ) -> None:
        super().__init__()
        self._set_up(ENCDEC, embed_dim, num_heads, dropout, bias, include_norm_add, impl)
