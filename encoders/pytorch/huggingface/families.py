"""The model families that can be fused: their classes in `transformers`, and how those are put together."""

from __future__ import annotations

import importlib
import importlib.util
from dataclasses import dataclass, field, replace
from typing import Any

from transformers import modeling_outputs as outputs

from bert_parity.encoders.pytorch.huggingface import parts
from bert_parity.encoders.pytorch.huggingface.parts import EmbeddingParts, LayerParts


@dataclass(frozen=True)
class Family:
    """Paths start at the base model."""

    prefix: str
    """What its classes' names start with."""
    package: str
    """The end of its modeling file's name."""
    heads: dict[str, str]
    """What each head reads, by the rest of its name: the "pooled" output, or of the last hidden state the
    "first" row and the "real" ones, those and the "labelled" rows, or "every" row."""
    layer: LayerParts = parts.BERT_LAYER
    embeddings: EmbeddingParts = field(default_factory=EmbeddingParts)
    output: type = outputs.BaseModelOutputWithPoolingAndCrossAttentions
    layer_class: str = "Layer"
    layers: str = "encoder.layer"
    """The list of its layers, or of ALBERT's groups."""
    stack_parts: dict[str, str] = field(default_factory=dict)
    """The role of each module around the layers whose work we do. Empty if it has BERT's encoder."""
    projection: str | None = None
    """From the embeddings' width to the layers'. A model may lack it."""
    functions: tuple[str, ...] = ()
    """Those of its modeling file that we stand in for."""
    flash_reads_positions: bool = True
    """Flash attention is given `position_ids`, by which it splits a flattened batch."""
    modeling: Any = None

    @property
    def has_berts_encoder(self) -> bool:
        return self.layer is parts.BERT_LAYER

    def stock_class(self, role: str) -> Any:
        """None if the family has no such class."""
        return getattr(self.modeling, self.prefix + role, None) or getattr(self.modeling, role, None)


_HEADS = {
    "ForSequenceClassification": "pooled",
    "ForMultipleChoice": "pooled",
    "ForNextSentencePrediction": "pooled",
    "ForTokenClassification": "labelled",
    "ForMaskedLM": "labelled",
    "ForPreTraining": "labelled",
    "ForQuestionAnswering": "every",  # its softmax runs over all positions
}
_ROBERTA_HEADS = _HEADS | {"ForSequenceClassification": "first"}
_POOLERLESS_HEADS = _ROBERTA_HEADS | {"ForMultipleChoice": "first"}
_ROTARY_FUNCTIONS = ("apply_rotary_pos_emb", "rotate_half", "create_bidirectional_mask")

_ROBERTA = Family("Roberta", "roberta", _ROBERTA_HEADS, embeddings=EmbeddingParts(counts_positions=True))
_KNOWN = (
    Family("Bert", "bert", _HEADS),
    _ROBERTA,
    replace(_ROBERTA, prefix="XLMRoberta", package="xlm_roberta"),
    replace(_ROBERTA, prefix="Camembert", package="camembert"),
    replace(_ROBERTA, prefix="Data2VecText", package="data2vec_text"),
    Family("Ernie", "ernie", _HEADS, embeddings=EmbeddingParts(tasks="task_type_embeddings")),
    Family(
        "Electra",
        "electra",
        _ROBERTA_HEADS | {"ForPreTraining": "real", "ForMultipleChoice": "every"},
        output=outputs.BaseModelOutputWithPastAndCrossAttentions,
        projection="embeddings_project",
    ),
    Family(
        "DistilBert",
        "distilbert",
        _POOLERLESS_HEADS,
        parts.DISTILBERT_LAYER,
        EmbeddingParts(types=None, default_ids=("position_ids",)),
        outputs.BaseModelOutput,
        layer_class="TransformerBlock",
        layers="transformer.layer",
        stack_parts={"transformer": "Transformer"},
        functions=("create_bidirectional_mask",),
        flash_reads_positions=False,
    ),
    Family(
        "Albert",
        "albert",
        _HEADS,
        parts.ALBERT_LAYER,
        output=outputs.BaseModelOutputWithPooling,
        layers="encoder.albert_layer_groups",
        stack_parts={"encoder": "AlbertTransformer"},
        projection="encoder.embedding_hidden_mapping_in",
        functions=("create_bidirectional_mask",),
    ),
    Family(
        "MPNet",
        "mpnet",
        _ROBERTA_HEADS,
        parts.MPNET_LAYER,
        EmbeddingParts(types=None, default_ids=(), counts_positions=True),
        outputs.BaseModelOutputWithPooling,
        stack_parts={"encoder": "MPNetEncoder", "encoder.relative_attention_bias": "Embedding"},
        functions=("create_position_ids_from_input_ids", "create_bidirectional_mask"),
    ),
    Family(
        "ModernBert",
        "modernbert",
        _POOLERLESS_HEADS,
        parts.MODERNBERT_LAYER,
        EmbeddingParts("tok_embeddings", None, None, norm="norm", dropout="drop", default_ids=()),
        outputs.BaseModelOutput,
        layer_class="EncoderLayer",
        layers="layers",
        stack_parts={"rotary_emb": "ModernBertRotaryEmbedding", "final_norm": "LayerNorm"},
        functions=(*_ROTARY_FUNCTIONS, "create_bidirectional_sliding_window_mask"),
        flash_reads_positions=False,
    ),
    Family(
        "NomicBert",
        "nomic_bert",
        _HEADS,
        parts.NOMIC_LAYER,
        EmbeddingParts(positions=None),
        outputs.BaseModelOutputWithPooling,
        layers="layers",
        stack_parts={"rotary_emb": "NomicBertRotaryEmbedding"},
        functions=_ROTARY_FUNCTIONS,
    ),
)

# Early releases of transformers 5 lack some.
FAMILIES = tuple(
    replace(family, modeling=importlib.import_module(f"{package}.modeling_{family.package}"))
    for family in _KNOWN
    if importlib.util.find_spec(package := f"transformers.models.{family.package.removesuffix('_text')}")
)


def stack_of(model: Any) -> Any:
    """What has a fused base model's `family`, options and notices: BERT's encoder, or the model."""
    return model if hasattr(type(model), "family") else model.encoder
