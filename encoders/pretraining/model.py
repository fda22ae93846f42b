"""One call of the pre-training model, from a padded batch to its loss.

Each layer is an autograd node of its own, so that data parallelism sends its gradients while the earlier
layers' are still being computed.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bert_parity.encoders.core.operation import Bridge, Tensor, checked_float
from bert_parity.encoders.core.passes import Memory, placement_of
from bert_parity.encoders.layer import float8
from bert_parity.encoders.layer.form import BERT_FORM
from bert_parity.encoders.layer.fused_layer import EncoderLayer
from bert_parity.encoders.layer.packing import Plan
from bert_parity.encoders.layer.stack import relayed
from bert_parity.encoders.layer.steps import LayerWeights
from bert_parity.encoders.model.embeddings import Embeddings
from bert_parity.encoders.pretraining import parameters
from bert_parity.encoders.pretraining.batch import PackedBatch, PaddedBatch, pack
from bert_parity.encoders.pretraining.body import LayerCopies, LayerOnCopies, TiedEmbeddings
from bert_parity.encoders.pretraining.copies import KeptCopies
from bert_parity.encoders.pretraining.heads import Heads, HeadWeights, Questions
from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.float8 import FLOAT8, storage_dtype
from bert_parity.kernels.core.indices import Labels

_CLASS_MULTIPLE = 8  # Hopper's products take no other widths.


def _both(*paths: str) -> list[str]:
    return [f"{path}.{kind}" for path in paths for kind in ("weight", "bias")]


_EMBEDDINGS = (
    *(f"bert.embeddings.{name}_embeddings.weight" for name in ("word", "token_type", "position")),
    *_both("bert.embeddings.LayerNorm"),
)
_HEADS = HeadWeights._make(
    [
        *_both("cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm"),
        *(parameters.WORDS, parameters.WORD_BIAS),
        *_both("bert.pooler.dense", "cls.seq_relationship"),
    ]
)


def _layer_names(index: int) -> list[str]:
    """In the order of `LayerOnCopies`."""
    names = [f"{path}.{kind}" for kind in ("weight", "bias") for path in parameters.PROJECTIONS]
    return [f"bert.encoder.layer.{index}.{name}" for name in (*names, *_both(*parameters.AFTER_PROJECTIONS))]


class Options(NamedTuple):
    dtype: str
    dropout_key: int | None
    recompute: bool


class _Working(NamedTuple):
    """The copies of the weights, and the masters and dtype that they were made for."""

    made_for: tuple[Any, ...]
    copies: KeptCopies
    layers: list[LayerCopies]
    heads: HeadWeights


def _layer_copies(ctx: Context, kept: KeptCopies, masters: list[Buffer], dtype: str) -> LayerCopies:
    joined = masters[:3], masters[3:6], *([master] for master in masters[6:])
    if dtype != FLOAT8:
        return LayerCopies([kept.rounded(ctx, parts, dtype) for parts in joined], ())
    groups, copies = dict(zip(LayerWeights._fields, joined, strict=True)), {}
    for name, parts in groups.items():
        bias = groups["ffn_in_bias"][0] if name == "ffn_in_weight" else None
        copies[name] = kept.add(ctx, parts, float8.forms_for(name, (float8.FORWARD, float8.BACKWARD)), bias)
    return LayerCopies([copies[name].rounded or groups[name][0] for name in groups], float8.flattened(copies))


def _questions(ctx: Context, batch: PackedBatch, words: int) -> Questions:
    sentences = batch.sentence_labels
    return Questions(
        ctx.upload(batch.predicted_rows),
        Labels(ctx.upload(batch.word_labels), len(batch.word_labels), words),
        Labels(ctx.upload(sentences), int((sentences >= 0).sum()), 2),
    )


class PreTraining:
    """All of the model but its parameters, which a framework holds."""

    def __init__(self, config: Any) -> None:
        self.blueprint = parameters.blueprint_of(config)
        self.config = self.blueprint.config
        self.modules = parameters.modules_of(self.config)
        self.shapes = {f"{x.path}.{kind}": shape for x in self.modules for kind, shape in x.shapes.items()}
        self._layers = list(map(_layer_names, range(self.config.num_hidden_layers)))
        self._working: _Working | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_working": None}

    @property
    def has_dropout(self) -> bool:
        return bool(self.config.hidden_dropout_prob or self.config.attention_probs_dropout_prob)

    def _refreshed(self, ctx: Context, memory: Memory, tensors: Mapping[str, Tensor], dtype: str) -> _Working:
        made_for = dtype, placement_of(memory, list(tensors.values()))
        if self._working is None or self._working.made_for != made_for:
            self._working = None  # Its memory goes first.
            masters = dict(zip(tensors, memory.buffers_of(tensors.values()), strict=True))
            self._working = self._allocate(ctx, masters, dtype, made_for)
        self._working.copies.refresh(ctx)
        return self._working

    def _allocate(
        self, ctx: Context, masters: Mapping[str, Buffer], dtype: str, made_for: tuple[Any, ...]
    ) -> _Working:
        for name, master in masters.items():
            if checked_float(ctx, name, master).shape != self.shapes[name]:
                raise ValueError(
                    f"{name} has shape {list(master.shape)}, not the config's {list(self.shapes[name])}"
                )
        copies = KeptCopies()
        layers = [_layer_copies(ctx, copies, [masters[x] for x in names], dtype) for names in self._layers]
        scoring = _HEADS.decoder_weight, _HEADS.decoder_bias, _HEADS.sentence_weight, _HEADS.sentence_bias
        heads = [
            copies.rounded(ctx, [masters[x]], storage_dtype(dtype), _CLASS_MULTIPLE if x in scoring else 1)
            for x in _HEADS
        ]
        return _Working(made_for, copies, layers, HeadWeights(*heads))

    def run(
        self,
        bridge: Bridge,
        memory: Memory,
        tensors: Mapping[str, Tensor],
        given: PaddedBatch,
        options: Options,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, the masked-LM accuracy, and how many words were predicted."""
        config, batch, (dtype, key, recompute) = self.config, pack(given, self.config), options
        ctx = memory.context_on(memory.buffers_of([tensors[parameters.WORDS]])[0].device)
        working = self._refreshed(ctx, memory, tensors, dtype)
        questions = _questions(ctx, batch, config.vocab_size)
        arrays = batch.lookups, batch.offsets, np.array(questions.words.count, np.int64)
        lookups, offsets, count = (memory.tensor_of(ctx.upload(array)) for array in arrays)

        (table,) = bridge.apply(Plan(), (lookups, offsets))
        embeddings = Embeddings(config.layer_norm_eps, config.hidden_dropout_prob, config.pad_token_id)
        inputs = lookups, table, *(tensors[name] for name in _EMBEDDINGS)
        x, decoder_weight = bridge.apply(TiedEmbeddings(embeddings, storage_dtype(dtype)), inputs, key)
        relay: list[Tensor] = []
        for index, (names, copies) in enumerate(zip(self._layers, working.layers, strict=True)):
            layer = EncoderLayer.of(self.blueprint.layer_spec(index), BERT_FORM, dtype, recompute)
            x = relayed(
                bridge, LayerOnCopies(layer, copies), (x, table, *map(tensors.get, names)), key, relay
            )
        weights = HeadWeights(*map(tensors.get, _HEADS))._replace(decoder_weight=decoder_weight)
        heads = Heads(working.heads, questions, config.hidden_act, config.layer_norm_eps)
        loss, accuracy = bridge.apply(heads, (x, table, *weights))
        return loss, accuracy, count
