"""Reading a base model, from its embeddings to its pooler, as a `Body` that runs without its modules."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from bert_parity.encoders.core.operation import Bridge
from bert_parity.encoders.layer.stack import Batch
from bert_parity.encoders.model.body import Body, Step
from bert_parity.encoders.model.embeddings import Embeddings, IndexTokens
from bert_parity.encoders.model.pooler import Pooler
from bert_parity.encoders.pytorch.huggingface import stock
from bert_parity.encoders.pytorch.huggingface.families import FAMILIES
from bert_parity.encoders.pytorch.huggingface.inspection import (
    StockLayer,
    StockModel,
    Weights,
    child,
    dropout_rate,
    stock_parts,
)
from bert_parity.encoders.pytorch.huggingface.layers import PackedCall
from bert_parity.encoders.pytorch.huggingface.snapshot import Reader

_TABLES = ("word_embeddings", "token_type_embeddings", "position_embeddings")
_EMBEDDING_PARTS = {**dict.fromkeys(_TABLES, "Embedding"), "LayerNorm": "LayerNorm", "dropout": "Dropout"}
_POOLER_PARTS = {"dense": "Linear", "activation": "Tanh"}


class Dtypes(NamedTuple):
    layers: str
    output: str
    pooler: str


class _CalledLayer(NamedTuple):
    """A step of a body that goes through the layer's module, so that gradient checkpointing applies."""

    layer: nn.Module
    position: int
    dtype: str
    tracks_input: bool

    def run(self, bridge: Bridge, x: Any, table: Any, parameters: Any, key: Any, origins: Any = None) -> Any:
        if self.tracks_input:
            x.requires_grad_()
        return self.layer(
            x, PackedCall(Batch(table, None, None, self.dtype, key), self.position, False, None)
        )


# Equal models share a body, and so its scripts. That also keeps those across `train()` and `eval()`.
_shared_body = functools.lru_cache(maxsize=256)(Body)


@dataclass
class WholeModel:
    """A base model whose embeddings and layers are stock, and are not watched."""

    embeddings: Embeddings
    count_after: int | None
    """As in `IndexTokens`."""
    layers: list[StockLayer]
    has_pooler: bool
    changed_pooler: nn.Module | None
    """A stock pooler with other parts, such as an adapter. It is called on the body's output."""
    weights: Weights
    """In the order of the body's steps."""
    outer_weights: Weights
    """The same without the layers'."""
    default_ids: Weights
    """The buffers from which the embeddings take the positions and token types that a call leaves out."""
    modules_to_call: list[nn.Module]
    """The layers, if they must be called while gradients are on."""
    tracks_input: bool
    """`enable_input_require_grads` is in force."""
    compute_dtype: torch.dtype | str | None
    _bodies: dict[tuple[Any, ...], Body] = field(default_factory=dict)

    @functools.cached_property
    def drops(self) -> bool:
        return bool(self.embeddings.dropout) or any(layer.drops for layer in self.layers)

    def body(self, width: int, dtypes: Dtypes, called: bool) -> Body:
        if (key := (width, dtypes, called)) not in self._bodies:
            self._bodies[key] = self._build(width, dtypes, called)
        return self._bodies[key]

    def _build(self, width: int, dtypes: Dtypes, called: bool) -> Body:
        body = _shared_body(
            tuple(layer.step(position, dtypes.layers) for position, layer in enumerate(self.layers)),
            width,
            dtypes.output,
            embeddings=Step(self.embeddings, (1,) * 5, training=True),
            pooler=Step(Pooler(dtypes.pooler), (1, 1)) if self.has_pooler else None,
        )
        if not called:
            return body
        steps: Any = tuple(
            _CalledLayer(layer, position, dtypes.layers, self.tracks_input and position == 0)
            for position, layer in enumerate(self.modules_to_call)
        )
        return replace(body, layers=steps, replays=False)


@functools.lru_cache(maxsize=64)
def indexing(word_rows: int, type_rows: int, position_rows: int, count_after: int | None) -> IndexTokens:
    return IndexTokens(word_rows, type_rows, position_rows, count_after)


def _parts(reader: Reader, module: Any, role: str, roles: dict[str, str]) -> dict[str, Any] | None:
    if stock.skipping_obstacle(reader, module, role):
        return None
    parts = stock_parts(reader, module, roles)
    return None if isinstance(parts, str) else parts


def _embeddings(reader: Reader, parts: dict[str, Any]) -> Embeddings | None:
    tables = [parts[name] for name in _TABLES]
    for table in tables:
        unusual = reader.value(table, "sparse") or reader.value(table, "scale_grad_by_freq")
        if unusual or reader.value(table, "max_norm") is not None:
            return None
    paddings = [reader.value(table, "padding_idx") for table in tables]
    rate = dropout_rate(reader, parts["dropout"])
    if paddings[1] is not None or any(row is not None and row < 0 for row in paddings) or not 0 <= rate < 1:
        return None
    return Embeddings(reader.value(parts["LayerNorm"], "eps"), rate, paddings[0], paddings[2])


def _on_one_device(reader: Reader, modules: list[nn.Module]) -> bool:
    """Whether the hooks of `accelerate` have nothing to move between these."""
    hooks = [hook for module in modules if (hook := stock.device_hook(reader, module))]
    return len({str(hook.execution_device) for hook in hooks}) <= 1 and not any(
        hook.offload for hook in hooks
    )


def inspect_whole(reader: Reader, model: Any, report: StockModel) -> WholeModel | None:
    """None unless all the modules can be skipped. `report` has vouched for the layers' code."""
    encoder, layers, pooler = model.encoder, list(model.encoder.layer), child(reader, model, "pooler")
    if not layers or stock.skipping_obstacle(reader, encoder, "Encoder"):
        return None
    if "_create_attention_masks" in vars(model) or any(
        stock.skipping_obstacle(reader, layer, "Layer") for layer in layers
    ):
        return None
    parts = _parts(reader, child(reader, model, "embeddings"), "Embeddings", _EMBEDDING_PARTS)
    pooler_parts = _parts(reader, pooler, "Pooler", _POOLER_PARTS) or {}
    if parts is None or report.reads_every_row or (embeddings := _embeddings(reader, parts)) is None:
        return None
    if not _on_one_device(reader, [*parts.values(), encoder, *layers, *pooler_parts.values()]):
        return None

    weights, outer, default_ids = Weights([], []), Weights([], []), Weights([], [])
    for name in _TABLES:
        outer.add(parts[name], "weight")
    outer.add(parts["LayerNorm"], "weight", "bias")
    weights.extend(outer)
    for layer in report.encoder.layers:
        weights.extend(layer.weights)
    if pooler_parts:
        for some in (weights, outer):
            some.add(pooler_parts["dense"], "weight", "bias")
    for name in ("position_ids", "token_type_ids"):
        default_ids.tables.append(vars(parts[""]) if name in vars(parts[""]) else parts[""]._buffers)
        default_ids.names.append(name)

    family = next(each for each in FAMILIES if isinstance(parts[""], each.stock_class("Embeddings")))
    tracks_input = stock.tracks_gradient(parts["word_embeddings"])
    checkpoints = [
        reader.value(layer, "gradient_checkpointing") and reader.value(layer, "training") for layer in layers
    ]
    return WholeModel(
        embeddings,
        reader.value(parts[""], "padding_idx") if family.counts_positions else None,
        report.encoder.layers,
        bool(pooler_parts),
        None if pooler_parts else pooler,
        weights,
        outer,
        default_ids,
        layers if tracks_input or any(checkpoints) else [],
        tracks_input,
        reader.value(encoder, "compute_dtype"),
    )
