"""MLPerf's Paddle `BertEncoder` and `NewBertEncoder` on the fused kernels."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import nn

from bert_parity.encoders.compat import mlperf
from bert_parity.encoders.compat.mlperf import Blueprint
from bert_parity.encoders.core.operation import Tensor, checked_dtype
from bert_parity.encoders.layer import stack
from bert_parity.encoders.layer.form import LayerForm
from bert_parity.encoders.layer.packing import MaskFromIndices, is_float
from bert_parity.encoders.layer.stack import (
    NO_STACK_WEIGHTS,
    Batch,
    Convention,
    Outputs,
    Request,
    StackWeights,
)
from bert_parity.encoders.model import calls
from bert_parity.encoders.model.plain import PlainLayers, plain_layers
from bert_parity.encoders.model.static import WholeEncoder
from bert_parity.encoders.paddle import health
from bert_parity.encoders.paddle.bridge import BRIDGE, unconverted
from bert_parity.encoders.paddle.memory import dtype_name
from bert_parity.encoders.paddle.parameters import (
    build_parameters,
    build_stack_parameters,
    layer_weights,
    stack_weights,
)


def named_dtype(dtype: Any, argument: str) -> str:
    """A float dtype's name, from that name or from Paddle's or NumPy's object."""
    if not isinstance(dtype, str):
        dtype = np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else dtype_name(dtype)
    return checked_dtype("bfloat16" if dtype == "uint16" else dtype, argument)


def compute_dtype_for(chosen: Any, hidden: Tensor) -> str:
    return BRIDGE.compute_dtype(hidden) if chosen is None else named_dtype(chosen, "compute_dtype")


def _convention(blueprint: Blueprint, mask: Tensor | None) -> Convention:
    """Like Paddle's stock encoder, the padded modes add a float mask and read any other as 1 for keep."""
    if blueprint.convention == "additive" and mask is not None and not is_float(BRIDGE.dtype(mask)):
        return "keep"
    return blueprint.convention


class BertLayer(nn.Layer):
    """One layer, which is one autograd node."""

    _lender: tuple[BertLayer, ...] = ()
    """The earlier layer whose parameters this one shares, as in ALBERT. A tuple is no sublayer."""

    def __init__(
        self, config: Any, index: int = 0, *, dtype: Any = None, _lender: BertLayer | None = None
    ) -> None:
        super().__init__()
        blueprint = config if isinstance(config, Blueprint) else mlperf.paddle_blueprint(config)
        self._blueprint, self.spec = blueprint.at(index), blueprint.layer_spec(index)
        if _lender is None:
            build_parameters(self, self._blueprint, named_dtype(dtype or paddle.get_default_dtype(), "dtype"))
        else:
            self._lender = (_lender,)

    @property
    def form(self) -> LayerForm:
        return self._blueprint.form

    @property
    def _owner(self) -> BertLayer:
        return self._lender[0] if self._lender else self

    def forward(self, hidden_states: Tensor, attention_mask: Any = None) -> Tensor:
        """Alone, a layer takes and returns [B, S, H]. An encoder passes it packed rows and their `Batch`."""
        return _call_layer(self, hidden_states, attention_mask)

    def extra_repr(self) -> str:
        return f"heads={self.spec.heads}, activation={self.spec.activation}"


@unconverted
def _call_layer(layer: BertLayer, x: Tensor, mask: Any) -> Tensor:
    if isinstance(mask, Batch):
        weights = layer_weights(layer._owner)
        return stack.apply_layer(BRIDGE, layer.spec, weights, layer.training, x, mask, layer.form)
    request = Request(_convention(layer._blueprint, mask), "last", BRIDGE.compute_dtype(x))
    return _encode([layer], [layer.forward], x, mask, request, None, NO_STACK_WEIGHTS)[0]


_LAYER_FORWARD = BertLayer.forward


def _is_watched(layer: Any) -> bool:
    """Whether calling it does more than `BertLayer.forward`."""
    return bool(
        type(layer) is not BertLayer
        or BertLayer.forward is not _LAYER_FORWARD
        or "forward" in vars(layer)
        or layer._forward_pre_hooks
        or layer._forward_post_hooks
    )


def _described(layers: Sequence[Any], shared: StackWeights) -> PlainLayers:
    # Once for each owner: under `to_static`, every look at a parameter makes another variable.
    weights = {id(owner): layer_weights(owner) for owner in {id(x._owner): x._owner for x in layers}.values()}
    return plain_layers(layers, [weights[id(layer._owner)] for layer in layers], shared)


def _plain_layers(layers: Sequence[Any], shared: StackWeights) -> PlainLayers | None:
    # Separate projections are joined by Paddle's own kernels, into tensors that are new on every call.
    if any(_is_watched(layer) or layer._blueprint.slots[0].role != "qkv" for layer in layers):
        return None
    return _described(layers, shared)


def _encode(
    layers: Sequence[Any],
    callables: Sequence[Any],
    hidden: Tensor,
    mask: Tensor | None,
    request: Request,
    dropout_key: int | None,
    shared: StackWeights,
) -> list[Tensor]:
    key = stack.draw_key(BRIDGE, layers, hidden, dropout_key)
    if paddle.in_dynamic_mode():
        sums_gradients = shared.relative_bias is not None or any(layer._lender for layer in layers)
        if sums_gradients and paddle.is_grad_enabled() and (problem := health.kernel_problem()):
            raise RuntimeError(
                f"{problem}, or use a static graph: Paddle must add up a shared parameter's gradients"
            )
        plain = functools.partial(_plain_layers, callables, shared)
        return calls.encode(BRIDGE, callables, plain, hidden, mask, request, key, shared)
    outline, parameters = _described(layers, shared)
    return list(BRIDGE.apply(WholeEncoder(outline, request), (hidden, mask, *parameters), key))


@unconverted
def _call_padded(
    encoder: BertEncoder, hidden: Tensor, mask: Tensor | None, indices: Any, every: bool, *options: Any
) -> list[Tensor]:
    """`indices` is upstream's (attention_indices, batch, maxseqlen, cu_seqlens)."""
    flags = encoder._blueprint.flags
    rows, count, length, offsets = indices
    if mask is None and rows is not None:
        if "unpad_embed" not in flags and min(hidden.shape[:2]) >= 0:
            count, length = hidden.shape[:2]
        (mask,) = BRIDGE.apply(MaskFromIndices(count, length), (rows,))
    if mask is None and (offsets is not None or "unpad_embed" in flags or ("unpad" in flags and every)):
        raise ValueError("pass attention_mask or attention_indices, which say where the packed rows belong")
    convention: Convention = "packed" if "unpad_embed" in flags else _convention(encoder._blueprint, mask)
    outputs: Outputs = "last" if not every else "all packed, then last" if "unpad" in flags else "all"
    return _call(encoder, hidden, mask, convention, outputs, *options)


@unconverted
def _call_packed(
    encoder: BertEncoder, tokens: Tensor, offsets: Tensor, every: bool, *options: Any
) -> list[Tensor]:
    if offsets is None:
        raise ValueError("packed tokens need their offsets")
    return _call(encoder, tokens, offsets, "offsets", "all" if every else "last", *options)


def _call(
    encoder: BertEncoder,
    hidden: Tensor,
    mask: Tensor | None,
    convention: Convention,
    outputs: Outputs,
    recompute: bool,
    dropout_key: int | None,
) -> list[Tensor]:
    dtype = compute_dtype_for(encoder.compute_dtype, hidden)
    layers, request = list(encoder.layers), Request(convention, outputs, dtype, bool(recompute))
    return _encode(layers, layers, hidden, mask, request, dropout_key, stack_weights(encoder))


class BertEncoder(nn.Layer):
    """A stack of fused layers of any known family, with MLPerf's signature and parameter names.

    Parameters have `dtype`, or Paddle's default one. The kernels compute in `compute_dtype` if that is set,
    else in `auto_cast`'s dtype, else in the input's. Outputs have the input's dtype.
    """

    def __init__(self, config: Any, *, dtype: Any = None, compute_dtype: Any = None) -> None:
        super().__init__()
        self.config = config
        self.compute_dtype = None if compute_dtype is None else named_dtype(compute_dtype, "compute_dtype")
        self._blueprint = mlperf.paddle_blueprint(config)
        health.warn_about_dead_kernels()
        blueprint, dtype = self._blueprint, named_dtype(dtype or paddle.get_default_dtype(), "dtype")
        self.layers = nn.LayerList()
        for index in range(blueprint.config.num_hidden_layers):
            owner = blueprint.architecture.owner_of_layer(index)
            lender: Any = self.layers[owner] if owner < index else None
            self.layers.append(BertLayer(blueprint, index, dtype=dtype, _lender=lender))
        build_stack_parameters(self, blueprint, dtype)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        output_all_encoded_layers: bool = False,
        batch: int = 56,
        maxseqlen: int = 512,
        hidden_size: int = 1024,
        zero_tensor: Tensor | None = None,
        attention_indices: Tensor | None = None,
        new_attention_mask: Tensor | None = None,
        seqlen: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        host_cu_seqlens: Tensor | None = None,
        actual_seqlens: Tensor | None = None,
        maxseqlen_in_batch: Any = None,
        checkpoint_activations: bool = False,
        dropout_key: int | None = None,
    ) -> list[Tensor]:
        """A list of the last layer's output for a [B, S, H] batch, or of every layer's.

        All that upstream's further arguments hold follows from `attention_mask`. Only without that are
        `attention_indices`, `batch` and `maxseqlen` read. `dropout_key` fixes the dropout of a training call.
        """
        indices = attention_indices, batch, maxseqlen, cu_seqlens
        every = output_all_encoded_layers
        return _call_padded(
            self, hidden_states, attention_mask, indices, every, checkpoint_activations, dropout_key
        )

    def forward_packed(
        self,
        tokens: Tensor,
        offsets: Tensor,
        output_all_encoded_layers: bool = False,
        checkpoint_activations: bool = False,
        dropout_key: int | None = None,
    ) -> list[Tensor]:
        """`forward` for [T, H] packed rows and their [B + 1] cumulative lengths, with no wait for the device.

        Rows after `offsets[-1]` are spare: they must be finite, and give zeros.
        """
        return _call_packed(
            self, tokens, offsets, output_all_encoded_layers, checkpoint_activations, dropout_key
        )

    def set_state_dict(self, state_dict: Mapping[str, Any], use_structured_name: bool = True) -> Any:
        """Paddle's method, which here also takes the names that upstream gives under other flags."""
        state = dict(state_dict)
        for index in range(len(self.layers) if use_structured_name else 0):
            mlperf.adopt_names(state, f"layers.{index}.", self._blueprint.slots, _join_arrays, _split_array)
        return super().set_state_dict(state, use_structured_name)

    set_dict = load_dict = set_state_dict


def _join_arrays(parts: list[Any]) -> np.ndarray:
    return np.ascontiguousarray(np.concatenate([np.asarray(part).T for part in parts]))


def _split_array(qkv: Any) -> list[np.ndarray]:
    return [np.ascontiguousarray(part.T) for part in np.array_split(np.asarray(qkv), 3)]


class NewBertEncoder(BertEncoder):
    """The name under which Baidu's tests import the encoder."""
