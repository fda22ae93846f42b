"""Reading a base model, from its embeddings to its pooler, as a `Body` that runs without its modules."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from bert_parity.encoders.core.operation import Bridge
from bert_parity.encoders.layer.form import LayerForm
from bert_parity.encoders.layer.packing import Packing
from bert_parity.encoders.layer.stack import Batch
from bert_parity.encoders.model.body import ABSENT, Body, Order, Step
from bert_parity.encoders.model.embeddings import Embeddings, IndexTokens, Projection
from bert_parity.encoders.model.pooler import Pooler
from bert_parity.encoders.pytorch.huggingface import stock
from bert_parity.encoders.pytorch.huggingface.families import FAMILIES, stack_of
from bert_parity.encoders.pytorch.huggingface.inspection import (
    StockLayer,
    Weights,
    child,
    dropout_rate,
    is_plain_table,
    stock_parts,
)
from bert_parity.encoders.pytorch.huggingface.layers import PackedCall, call_layer
from bert_parity.encoders.pytorch.huggingface.parts import EmbeddingParts
from bert_parity.encoders.pytorch.huggingface.snapshot import Reader
from bert_parity.encoders.pytorch.huggingface.stack_inspection import StockModel
from bert_parity.encoders.pytorch.huggingface.staged import pool

_POOLER = {"pooler": "Pooler", "pooler.dense": "Linear", "pooler.activation": "Tanh"}
_ALBERT_POOLER = {"pooler": "Linear", "pooler_activation": "Tanh"}


class Dtypes(NamedTuple):
    layers: str
    output: str
    outer: str
    """Of the projection and the pooler."""


class _CalledLayer(NamedTuple):
    """A step of a body that goes through the layer's module, so that gradient checkpointing applies."""

    layer: nn.Module
    position: int
    dtype: str
    tracks_input: bool
    form: LayerForm

    def run(
        self,
        bridge: Bridge,
        x: Any,
        table: Any,
        parameters: Any,
        key: Any,
        origins: Any = None,
        relay: Any = None,
    ) -> Any:
        """The `relay` is passed over, since other code runs between these layers."""
        if self.tracks_input:
            x.requires_grad_()
        bias = next(parameters) if self.form.bucket_starts else None
        batch = Batch(table, None, Packing(None, origins, None, None), self.dtype, key, relative_bias=bias)
        return call_layer(self.layer, x, PackedCall(batch, self.position, False, self.form))


class _Parameters(NamedTuple):
    """A body's, with each that its steps share listed once."""

    weights: Weights
    order: Order

    @staticmethod
    def of(*groups: Weights) -> _Parameters:
        weights, order = Weights([], []), []
        places: dict[tuple[int, str], int] = {}
        for group in groups:
            for table, name in zip(*group, strict=True):
                order.append(places.setdefault((id(table), name), len(places)))
                if order[-1] == len(weights.names):
                    weights.extend(Weights([table], [name]))
        return _Parameters(weights, tuple(order) if len(order) > len(places) else ())


# Equal models share a body, and so its scripts. That also keeps those across `train()` and `eval()`.
_shared_body = functools.lru_cache(maxsize=256)(Body)


@dataclass
class WholeModel:
    """A base model whose embeddings and layers are stock, and are not watched."""

    embeddings: Step
    table_places: tuple[int | None, ...]
    """Of the token type and position tables among the parameters, which start with the word table."""
    count_after: int | None
    """As in `IndexTokens`."""
    projection: tuple[int, ...]
    """Its `Step.arguments`, or none if the model has no projection."""
    layers: list[StockLayer]
    final_norm: Step | None
    has_pooler: bool
    changed_pooler: Callable[[torch.Tensor], torch.Tensor] | None
    """A stock pooler with other parts, such as an adapter. It is called on the body's output."""
    output: type
    parameters: _Parameters
    outer_parameters: _Parameters
    """The same without the layers' own."""
    default_ids: Weights
    """The buffers from which the embeddings take the positions and token types that a call leaves out."""
    modules_to_call: list[nn.Module]
    """The layers, if they must be called while gradients are on."""
    tracks_input: bool
    """`enable_input_require_grads` is in force."""
    compute_dtype: torch.dtype | str | None
    drops: bool
    _bodies: dict[tuple[Any, ...], Body] = field(default_factory=dict)

    @property
    def rotates(self) -> bool:
        return bool(self.layers[0].form.frequencies)

    def body(self, width: int, dtypes: Dtypes, called: bool) -> Body:
        if (key := (width, dtypes, called)) not in self._bodies:
            self._bodies[key] = self._build(width, dtypes, called)
        return self._bodies[key]

    def _build(self, width: int, dtypes: Dtypes, called: bool) -> Body:
        first = self.layers[0]
        body = _shared_body(
            tuple(layer.step(position, dtypes.layers) for position, layer in enumerate(self.layers)),
            first.spec.heads * first.head_size if self.projection else width,
            dtypes.output,
            embeddings=self.embeddings,
            projection=Step(Projection(dtypes.outer), self.projection) if self.projection else None,
            final_norm=self.final_norm,
            pooler=Step(Pooler(dtypes.outer), (1, 1)) if self.has_pooler else None,
            order=self.parameters.order,
        )
        if not called:
            return body
        steps: Any = tuple(
            _CalledLayer(module, at, dtypes.layers, self.tracks_input and at == 0, self.layers[at].form)
            for at, module in enumerate(self.modules_to_call)
        )
        return replace(body, layers=steps, replays=False, order=self.outer_parameters.order)


@functools.lru_cache(maxsize=64)
def indexing(word_rows: int, type_rows: int, position_rows: int, count_after: int | None) -> IndexTokens:
    return IndexTokens(word_rows, type_rows, position_rows, count_after)


def _parts(reader: Reader, module: Any, roles: dict[str, str]) -> dict[str, Any]:
    """Empty unless all can be skipped."""
    parts = stock_parts(reader, module, roles)
    return {} if isinstance(parts, str) else {path: parts[path] for path in roles}


def _embeddings(
    reader: Reader, module: Any, names: EmbeddingParts, weights: Weights
) -> tuple[Step, list[Any]] | None:
    """Their step and their modules, the word table first. Their parameters are added to `weights`."""
    if stock.skipping_obstacle(reader, module, "Embeddings"):
        return None
    tasks = [names.tasks] if names.tasks and reader.value(module, "use_task_id") else []
    listed = [names.words, names.types, names.positions, *tasks]
    roles = {name: "Embedding" for name in listed if name} | {
        names.norm: "LayerNorm",
        names.dropout: "Dropout",
    }
    if not (parts := _parts(reader, module, roles)):
        return None
    tables = [parts[name] if name else None for name in listed]
    words, types, positions, *others = [table and reader.value(table, "padding_idx") for table in tables]
    rate = dropout_rate(reader, parts[names.dropout])
    if (
        any(row is not None for row in (types, *others))
        or min(words or 0, positions or 0) < 0
        or not 0 <= rate < 1
    ):
        return None
    for table in filter(None, tables):
        if not is_plain_table(reader, table):
            return None
        weights.add(table, "weight")
    arguments = (
        *(1 if table else ABSENT for table in tables),
        *weights.add_affine(reader, [parts[names.norm]]),
    )
    operation = Embeddings(reader.value(parts[names.norm], "eps"), rate, words, positions)
    return Step(operation, arguments, training=True), [*parts.values(), module]


def inspect_whole(reader: Reader, model: Any, report: StockModel) -> WholeModel | None:
    """None unless all the modules can be skipped. `report` has vouched for the layers' code."""
    stack, encoder, pooler = stack_of(model), report.encoder, child(reader, model, "pooler")
    family, skipped = stack.family, list(encoder.modules)
    if not skipped or report.reads_every_row or "_create_attention_masks" in vars(model):
        return None
    if any(stock.skipping_obstacle(reader, layer, "Layer") for layer in skipped):
        return None
    if stack is not model:
        skipped.append(stack)
        if stock.skipping_obstacle(reader, stack, "Encoder"):
            return None
    first, last, embedder = Weights([], []), Weights([], []), child(reader, model, "embeddings")
    alike = [each for each in FAMILIES if each.layer is family.layer]  # they are called in the same way
    names = next(
        (each.embeddings for each in alike if type(embedder) is each.stock_class("Embeddings")), None
    )
    if names is None or (embedded := _embeddings(reader, embedder, names, first)) is None:
        return None
    embeddings, embedding_parts = embedded

    parent, _, name = (family.projection or "").rpartition(".")
    projection = child(reader, model.get_submodule(parent), name) if name else None
    if projection is not None:
        skipped.append(projection)
        if stock.skipping_obstacle(reader, projection, "Linear"):
            return None

    activation = child(reader, model, "pooler_activation") if family.package == "albert" else None
    pooler_parts = _parts(reader, model, _POOLER if activation is None else _ALBERT_POOLER)
    last.extend(encoder.final_norm_weights)
    if pooler_parts:
        dense = pooler_parts.get("pooler.dense", pooler)
        last.add(dense, "weight", "bias")
    if not stock.on_one_device(reader, [*skipped, *embedding_parts, *pooler_parts.values()]):
        return None

    default_ids = Weights([], [])
    for name in names.default_ids:
        default_ids.extend(Weights([vars(embedder) if name in vars(embedder) else embedder._buffers], [name]))
    has_table = [count == 1 for count in embeddings.arguments[:3]]
    projection_arguments = () if projection is None else first.add_affine(reader, [projection])
    tracks_input = stock.tracks_gradient(embedding_parts[0])
    checkpoints = [
        reader.value(layer, "gradient_checkpointing") and reader.value(layer, "training")
        for layer in encoder.modules
    ]
    bias = encoder.relative_bias
    in_layers = [
        Weights(
            x.with_relative_bias(x.weights.tables, bias.tables),
            x.with_relative_bias(x.weights.names, bias.names),
        )
        for x in encoder.layers
    ]
    return WholeModel(
        embeddings=embeddings,
        table_places=tuple(sum(has_table[:at]) if has_table[at] else None for at in (1, 2)),
        count_after=reader.value(embedder, "padding_idx") if names.counts_positions else None,
        projection=projection_arguments,
        layers=encoder.layers,
        final_norm=encoder.final_norm,
        has_pooler=bool(pooler_parts),
        changed_pooler=None
        if pooler_parts or pooler is None
        else functools.partial(pool, pooler, activation),
        output=family.output,
        parameters=_Parameters.of(first, *in_layers, last),
        outer_parameters=_Parameters.of(first, *[bias] * len(in_layers), last),
        default_ids=default_ids,
        modules_to_call=encoder.modules if tracks_input or any(checkpoints) else [],
        tracks_input=tracks_input,
        compute_dtype=reader.value(stack, "compute_dtype"),
        drops=bool(embeddings.operation.dropout) or any(layer.drops for layer in encoder.layers),  # type: ignore[attr-defined]
    )
