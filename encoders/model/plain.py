"""An encoder's layers as data, which can be run without calling their modules."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from bert_parity.encoders.core.operation import Tensor
from bert_parity.encoders.layer.final_norm import FinalNorm
from bert_parity.encoders.layer.form import BERT_FORM, LayerForm
from bert_parity.encoders.layer.fused_layer import EncoderLayer
from bert_parity.encoders.layer.stack import Request, StackWeights
from bert_parity.encoders.layer.steps import LayerSpec
from bert_parity.encoders.model.body import FUSED_QKV, POSITIONS, SEPARATE_QKV, Body, Order, Step, distinct


class Outline(NamedTuple):
    """All about some layers but the values of their parameters."""

    specs: tuple[LayerSpec, ...]
    training: tuple[bool, ...]
    forms: tuple[LayerForm, ...]
    separate_qkv: bool
    order: Order
    final_norm_eps: float | None


class PlainLayers(NamedTuple):
    """Layers that need not be called: they have no hooks, and nothing has replaced or wrapped them."""

    outline: Outline
    parameters: list[Tensor]


def plain_layers(
    layers: Sequence[Any], weights: Sequence[Sequence[Tensor | None]], shared: StackWeights
) -> PlainLayers:
    """`weights` has each layer's, as `FUSED_QKV` or `SEPARATE_QKV` takes them."""
    forms = tuple([layer.form for layer in layers])
    parameters: list[Any] = []
    for form, own in zip(forms, weights, strict=True):
        parameters += own
        if form.needs_positions:
            parameters.append(shared.relative_bias)
    eps = None
    if shared.final_norm_weight is not None:
        parameters += shared.final_norm_weight, shared.final_norm_bias
        eps = shared.eps
    order: Order = ()
    if forms.count(BERT_FORM) < len(forms):  # BERT's layers have all their parameters, and share none.
        parameters, order = distinct(parameters)
    specs, training = tuple([layer.spec for layer in layers]), tuple([layer.training for layer in layers])
    separate = len(weights[0]) == sum(SEPARATE_QKV)
    return PlainLayers(Outline(specs, training, forms, separate, order, eps), parameters)


@functools.lru_cache(maxsize=256)
def encoder_body(outline: Outline, width: int, request: Request, output_dtype: str) -> Body:
    arguments, eps = SEPARATE_QKV if outline.separate_qkv else FUSED_QKV, outline.final_norm_eps
    layers = tuple(
        Step(
            EncoderLayer.of(spec, form, request.dtype, request.recompute),
            arguments + POSITIONS * form.needs_positions,
            training,
        )
        for spec, form, training in zip(outline.specs, outline.forms, outline.training, strict=True)
    )
    final_norm = None if eps is None else Step(FinalNorm(eps), (1, 1))
    every_layer = request.outputs == "all"
    return Body(layers, width, output_dtype, every_layer, final_norm=final_norm, order=outline.order)
