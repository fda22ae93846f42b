"""The model families that can be fused, and the names of their classes in `transformers`."""

from __future__ import annotations

from types import ModuleType
from typing import Any, NamedTuple

from transformers.models.bert import modeling_bert
from transformers.models.roberta import modeling_roberta
from transformers.models.xlm_roberta import modeling_xlm_roberta


class Family(NamedTuple):
    prefix: str
    """What its classes' names start with."""
    modeling: ModuleType
    heads: dict[str, str]
    """What each head reads, by the rest of its name: the "pooled" output, or the "first" row, the
    "labelled" rows or "every" row of the last hidden state."""
    counts_positions: bool = False
    """By default, positions count the tokens that are not padding, from after the padding id."""

    def stock_class(self, suffix: str) -> Any:
        """None if the family has no such class."""
        return getattr(self.modeling, self.prefix + suffix, None)


_HEADS = {
    "ForMultipleChoice": "pooled",
    "ForTokenClassification": "labelled",
    "ForMaskedLM": "labelled",
    "ForQuestionAnswering": "every",  # its softmax runs over all positions
}
_BERT_HEADS = _HEADS | {
    "ForSequenceClassification": "pooled",
    "ForNextSentencePrediction": "pooled",
    "ForPreTraining": "labelled",
}
_ROBERTA_HEADS = _HEADS | {"ForSequenceClassification": "first"}

FAMILIES = (
    Family("Bert", modeling_bert, _BERT_HEADS),
    Family("Roberta", modeling_roberta, _ROBERTA_HEADS, counts_positions=True),
    Family("XLMRoberta", modeling_xlm_roberta, _ROBERTA_HEADS, counts_positions=True),
)
