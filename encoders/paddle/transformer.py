"""Running a model that is built on `paddle.nn.TransformerEncoder` on the fused kernels.

Only the encoder's class changes, so parameters, names and optimisers stay. Every call is inspected, and one
that the kernels are not known to get right runs stock's code, with a notice.
"""

from __future__ import annotations

import functools
import inspect
import re
import sys
from typing import Any, TypeVar

import paddle
from paddle import nn

from bert_parity.encoders.layer import stack
from bert_parity.encoders.layer.packing import is_float
from bert_parity.encoders.layer.stack import NO_STACK_WEIGHTS, Convention, Request, StackWeights
from bert_parity.encoders.model.body import distinct, in_order
from bert_parity.encoders.model.plain import plain_layers
from bert_parity.encoders.model.static import WholeEncoder
from bert_parity.encoders.paddle import health
from bert_parity.encoders.paddle.bridge import BRIDGE, unconverted
from bert_parity.encoders.paddle.encoder import named_dtype
from bert_parity.encoders.paddle.parameters import join_qkv
from bert_parity.encoders.paddle.transformer_inspection import (
    PADDLENLP,
    Obstacle,
    StockLayer,
    home_of,
    inspect_encoder,
)
from bert_parity.fixtures.core.errors import InputError, notify
from bert_parity.kernels.core.buffer import FLOAT_DTYPES

_Model = TypeVar("_Model")
_HIDDEN = -1000.0
# PaddleNLP's models whose outputs and losses read no padded row but the first.
_SKIP_PADDING = re.compile(
    r"paddlenlp\.transformers\.(bert|ernie)\.modeling\.(Bert|Ernie)(Model|ForSequenceClassification|ForMultipleChoice)"
)
_signature = functools.lru_cache(maxsize=8)(inspect.signature)


class _Options:
    def __init__(self, compute_dtype: str | None, compute_padding: bool) -> None:
        self.compute_dtype, self.compute_padding = compute_dtype, compute_padding
        self.notices: set[str] = set()

    def tell(self, message: str) -> None:
        if message not in self.notices:
            self.notices.add(message)
            notify(message)


class FusedEncoder(nn.TransformerEncoder):
    _fusion: _Options

    def forward(self, src: Any, src_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
        return _call(self, src, src_mask, *args, **kwargs)


@unconverted
def _call(encoder: FusedEncoder, *args: Any, **kwargs: Any) -> Any:
    stock = nn.TransformerEncoder.forward
    try:
        layers = inspect_encoder(encoder)
        arguments = _signature(stock).bind(encoder, *args, **kwargs).arguments
        _check_call(encoder, arguments)
    except Obstacle as obstacle:
        encoder._fusion.tell(f"{obstacle}, so the fused encoder runs stock's code. Undo that for full speed.")
        return stock(encoder, *args, **kwargs)
    src, every = arguments["src"], bool(arguments.get("output_hidden_states"))
    outputs = _run(encoder, layers, src, arguments.get("src_mask"), every)
    states = [src, *outputs] if every else None
    if arguments.get("return_dict"):
        output_class = sys.modules[PADDLENLP].BaseModelOutputWithPastAndCrossAttentions
        return output_class(last_hidden_state=outputs[-1], hidden_states=states)
    return (outputs[-1], tuple(states)) if states else outputs[-1]


def _check_call(encoder: FusedEncoder, arguments: dict[str, Any]) -> None:
    src, mask = arguments["src"], arguments.get("src_mask")
    keeps_cache = home_of(nn.TransformerEncoder.forward) == PADDLENLP and getattr(
        encoder, "_use_cache", False
    )
    if arguments.get("cache") is not None or keeps_cache or arguments.get("output_attentions"):
        raise Obstacle("the call asks for a cache or for attention maps")
    if len(src.shape) != 3 or BRIDGE.dtype(src) not in FLOAT_DTYPES:
        raise Obstacle(f"the input is {BRIDGE.dtype(src)} {list(src.shape)}")
    if mask is not None and (
        len(mask.shape) > 4 or (is_float(BRIDGE.dtype(mask)) and not mask.stop_gradient)
    ):
        raise Obstacle("the mask needs a gradient, or has more than four axes")
    if not paddle.in_dynamic_mode() and (problem := health.static_problem()):
        raise Obstacle(problem)


def _read_mask(mask: Any, src: Any, compute_padding: bool) -> tuple[Any, Convention]:
    """Stock adds a float mask to the scores, reads any other as 1 for keep, and broadcasts both."""
    if mask is None:
        return None, "additive"
    if not is_float(BRIDGE.dtype(mask)):
        mask = (mask.astype("float32") - 1.0) * 1e9
    if missing := 4 - len(mask.shape):
        mask = mask.unsqueeze(list(range(missing)))
    if compute_padding or list(mask.shape) != [src.shape[0], 1, 1, src.shape[1]]:
        return mask, "additive"
    values = BRIDGE.read(mask)
    # A pooler reads a sequence's first row even if that is padding.
    if values is None or values[..., :1].any() or not ((values == 0) | (values <= _HIDDEN)).all():
        return mask, "additive"
    return mask == 0, "keep"


def _weights(layer: Any) -> list[Any]:
    """As `LayerWeights`."""
    attention = layer.self_attn
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    biases = None if attention.q_proj.bias is None else join_qkv([part.bias for part in projections])
    others = attention.out_proj, layer.norm1, layer.linear1, layer.linear2, layer.norm2
    return [
        join_qkv([part.weight for part in projections]),
        biases,
        *(x for part in others for x in (part.weight, part.bias)),
    ]


def _run(encoder: FusedEncoder, layers: list[StockLayer], src: Any, mask: Any, every: bool) -> list[Any]:
    options, norm = encoder._fusion, encoder.norm
    if paddle.in_dynamic_mode() and src.place.is_cpu_place():
        options.tell("the fused encoder is running on a CPU, where stock is often faster. Move it to a GPU.")
    mask, convention = _read_mask(mask, src, options.compute_padding)
    dtype, recompute = (
        options.compute_dtype or BRIDGE.compute_dtype(src),
        getattr(encoder, "enable_recompute", False),
    )
    request = Request(convention, "all" if every else "last", dtype, bool(recompute))
    shared = NO_STACK_WEIGHTS if norm is None else StackWeights(None, norm.weight, norm.bias, norm._epsilon)
    key, weights = stack.draw_key(BRIDGE, layers, src, None), [_weights(layer.module) for layer in layers]
    if paddle.in_dynamic_mode():
        steps = [
            functools.partial(stack.apply_layer, BRIDGE, layer.spec, own, True, form=layer.form)
            for layer, own in zip(layers, weights, strict=True)
        ]
        return stack.encode(BRIDGE, steps, src, mask, request, key, shared)
    outline, listed = plain_layers(layers, weights, shared)
    parameters, order = distinct(in_order(listed, outline.order))  # any bias may be absent
    return list(
        BRIDGE.apply(WholeEncoder(outline._replace(order=order), request), (src, mask, *parameters), key)
    )


def _encoders(model: Any, *classes: type) -> list[Any]:
    return [layer for layer in model.sublayers(include_self=True) if type(layer) in classes]


def fuse_transformer(
    model: _Model, *, compute_dtype: Any = None, compute_padding: bool | None = None
) -> _Model:
    """Move each `paddle.nn.TransformerEncoder` in `model` onto the fused kernels, in place.

    Args:
        compute_dtype: What the layers compute in, with or without `auto_cast`.
        compute_padding: Whether padded rows get their stock values, or are skipped and come out as zeros. By
            default they are skipped only if `model` is known to read none: the encoder itself, or PaddleNLP's
            BERT or ERNIE with no head or with a sequence classifier.

    Raises:
        InputError: The model holds no such encoder. It is left as it was.
    """
    encoders, name = _encoders(model, nn.TransformerEncoder, FusedEncoder), type(model).__name__
    if not encoders:
        raise InputError(f"{name} holds no paddle.nn.TransformerEncoder to fuse. A subclass does not count.")
    if problem := health.kernel_problem():
        raise InputError(f"{problem}. The model's other layers need them too.")
    dtype = None if compute_dtype is None else named_dtype(compute_dtype, "compute_dtype")
    if compute_padding is None:
        compute_padding = model is not encoders[0] and not _SKIP_PADDING.fullmatch(
            f"{type(model).__module__}.{name}"
        )
        if compute_padding:
            notify(
                f"{name} may read padded rows, so the fused layers compute them all. "
                "If it reads none, pass compute_padding=False."
            )
    for encoder in encoders:
        object.__setattr__(encoder, "__class__", FusedEncoder)
        encoder._fusion = _Options(dtype, compute_padding)
    return model


def unfuse_transformer(model: _Model) -> _Model:
    """Undo `fuse_transformer`, as `paddle.jit.save` needs it."""
    for encoder in _encoders(model, FusedEncoder):
        object.__setattr__(encoder, "__class__", nn.TransformerEncoder)
        del vars(encoder)["_fusion"]
    return model
