"""Swapping the fused encoder into a loaded Hugging Face model.

Only the classes of the encoder and its layers change. Modules, parameters and their names stay, so whatever
goes by those (saving, optimisers, output capture, checkpointing, FSDP's wrapping) works as before.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions
from transformers.models.bert import modeling_bert
from transformers.models.roberta import modeling_roberta
from transformers.models.xlm_roberta import modeling_xlm_roberta

from bert_parity.encoders.compat import mlperf
from bert_parity.encoders.compat.mlperf import Blueprint
from bert_parity.encoders.layer import packing, stack
from bert_parity.encoders.layer.stack import Batch, Convention, Request
from bert_parity.encoders.layer.steps import LayerSpec
from bert_parity.encoders.pytorch.bridge import BRIDGE
from bert_parity.encoders.pytorch.encoder import compute_dtype_for, layer_weights
from bert_parity.fixtures.core.errors import InputError

_Model = TypeVar("_Model", bound=nn.Module)


class _Padded(NamedTuple):
    """A batch whose layers take and return padded tensors, because `transformers` is collecting those."""

    batch: Batch


class _FusedLayer(nn.Module):
    attention: Any
    output: Any
    _blueprint: Blueprint
    _index: int

    @property
    def spec(self) -> LayerSpec:
        """Read from the modules on each call, since scripts change dropout there."""
        config, projection = self._blueprint.config, self.attention.output
        rate, eps = projection.dropout.p, projection.LayerNorm.eps
        if (rate, eps) != (self.output.dropout.p, self.output.LayerNorm.eps):
            raise ValueError(
                "a fused layer's two hidden dropout rates must be equal, and so must its two eps"
            )
        heads, attention_rate = config.num_attention_heads, self.attention.self.dropout.p
        return LayerSpec(self._index, heads, config.hidden_act, eps, rate, attention_rate)

    def forward(self, hidden_states: torch.Tensor, attention_mask: Any = None, **kwargs: Any) -> torch.Tensor:
        if isinstance(attention_mask, Batch):
            return self._run(hidden_states, attention_mask)
        if isinstance(attention_mask, _Padded):
            batch = attention_mask.batch
            x = (
                hidden_states
                if batch.packing is None
                else packing.unpad(BRIDGE, hidden_states, batch.packing)
            )
        else:
            x, batch = _arrange([self], hidden_states, attention_mask)
        return stack.restore(BRIDGE, self._run(x, batch), batch, BRIDGE.dtype(hidden_states))

    def _run(self, x: torch.Tensor, batch: Batch) -> torch.Tensor:
        weights = layer_weights(self, self._blueprint.slots)
        return stack.apply_layer(BRIDGE, self.spec, weights, self.training, x, batch)


def _arrange(
    layers: list[Any], hidden: torch.Tensor, mask: Any, chosen: Any = None, pack: bool = True
) -> tuple[torch.Tensor, Batch]:
    """A mask over keys alone is served by packing, and any other by adding it to the scores."""
    if mask is not None and not (isinstance(mask, torch.Tensor) and mask.ndim == 4):
        raise TypeError('the fused layers take a 4-dimensional mask; keep attn_implementation="sdpa"')
    convention: Convention = "additive"
    if mask is not None and mask.dtype == torch.bool:
        if pack and mask.shape[:3] == (hidden.shape[0], 1, 1):
            convention = "keep"
        else:
            mask = torch.where(mask, 0.0, -torch.inf)
    request = Request(convention, "last", compute_dtype_for(chosen, hidden))
    return stack.arrange(BRIDGE, hidden, mask, request, stack.draw_key(BRIDGE, layers, hidden, None))


class _FusedEncoder(nn.Module):
    config: Any
    layer: nn.ModuleList
    compute_dtype: torch.dtype | str | None
    compute_padding: bool

    def forward(self, hidden_states: torch.Tensor, attention_mask: Any = None, **kwargs: Any) -> Any:
        if kwargs.get("output_attentions", self.config.output_attentions):
            raise ValueError(
                "the fused encoder forms no attention maps; turn output_attentions off, or use a stock model"
            )
        for name in ("encoder_hidden_states", "past_key_values", "cache", "head_mask", "cu_seq_lens_q"):
            if kwargs.get(name) is not None:
                raise ValueError(f"the fused encoder does not take {name}; use a stock model for that")
        layers = list(self.layer)
        x, batch = _arrange(
            layers, hidden_states, attention_mask, self.compute_dtype, not self.compute_padding
        )
        if kwargs.get("output_hidden_states", self.config.output_hidden_states):
            for layer in layers:
                hidden_states = layer(hidden_states, _Padded(batch))
        else:
            (hidden_states,) = stack.run_layers(BRIDGE, layers, x, batch, "last")
        return BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=hidden_states)  # type: ignore[arg-type]


# The stock names, since `transformers` and `accelerate` find the layers to wrap by their class's name.


class BertLayer(_FusedLayer, modeling_bert.BertLayer): ...  # type: ignore[misc]


class BertEncoder(_FusedEncoder, modeling_bert.BertEncoder): ...  # type: ignore[misc]


class RobertaLayer(_FusedLayer, modeling_roberta.RobertaLayer): ...  # type: ignore[misc]


class RobertaEncoder(_FusedEncoder, modeling_roberta.RobertaEncoder): ...  # type: ignore[misc]


class XLMRobertaLayer(_FusedLayer, modeling_xlm_roberta.XLMRobertaLayer): ...  # type: ignore[misc]


class XLMRobertaEncoder(_FusedEncoder, modeling_xlm_roberta.XLMRobertaEncoder): ...  # type: ignore[misc]


_FUSED: dict[type, type] = {
    stock_or_fused: fused
    for fused in (BertLayer, BertEncoder, RobertaLayer, RobertaEncoder, XLMRobertaLayer, XLMRobertaEncoder)
    for stock_or_fused in (fused.__bases__[1], fused)
}


def _keep_mask_small(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Give a [B, S] mask four dimensions, which `transformers` passes on instead of widening it to S x S."""
    mask = args[1] if len(args) > 1 else kwargs.get("attention_mask")
    if mask is None or mask.ndim != 2:
        return None
    mask = mask.bool()[:, None, None, :]
    return (
        ((args[0], mask, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"attention_mask": mask})
    )


def _checked_blueprint(base: Any) -> Blueprint:
    # With a flag attached and off, the blueprint has separate Q, K and V under Hugging Face's names.
    fields = {name: value for name, value in base.config.to_dict().items() if name not in mlperf.FLAGS}
    blueprint = mlperf.pytorch_blueprint(fields | {"unpad": False})
    if base.config.output_attentions:
        raise InputError(
            "the fused encoder never forms attention maps. Set config.output_attentions to False."
        )
    for layer in base.encoder.layer:
        if type(layer) not in _FUSED:
            raise InputError(
                f"a layer is a {type(layer).__name__}. Fuse the model before wrapping or sharding it."
            )
        with torch.no_grad():
            layer_weights(layer, blueprint.slots)
    return blueprint


def fuse(model: _Model, compute_dtype: torch.dtype | str | None, compute_padding: bool) -> _Model:
    bases: list[Any] = [
        module
        for module in model.modules()
        if type(getattr(module, "encoder", None)) in _FUSED and hasattr(module, "embeddings")
    ]
    if not bases:
        raise InputError(f"{type(model).__name__} holds no BERT, RoBERTa or XLM-RoBERTa model to fuse.")
    for base, blueprint in [(base, _checked_blueprint(base)) for base in bases]:
        if base.config._attn_implementation not in ("eager", "sdpa"):
            base.set_attn_implementation("sdpa")  # this now decides only the form of the masks
        if not isinstance(base.encoder, _FusedEncoder):
            base.register_forward_pre_hook(_keep_mask_small, with_kwargs=True)
        base.encoder.__class__ = _FUSED[type(base.encoder)]
        base.encoder.compute_dtype, base.encoder.compute_padding = compute_dtype, compute_padding
        for index, layer in enumerate(base.encoder.layer):
            layer.__class__ = _FUSED[type(layer)]
            layer._blueprint, layer._index = blueprint, index
    return model
