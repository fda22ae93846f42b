"""A pre-training batch, checked and packed on the host. So a step never waits for the device."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from bert_parity.fixtures.model.config import BertConfig
from bert_parity.kernels.core.indices import LOOKUP_WIDTH
from bert_parity.kernels.core.sequences import bucket


class PaddedBatch(NamedTuple):
    """[B, S] each, but for the last."""

    input_ids: np.ndarray
    segment_ids: np.ndarray
    mask: np.ndarray
    masked_lm_labels: np.ndarray
    """0 or less where no word is predicted: MLPerf writes 0, and Hugging Face -100."""
    next_sentence_labels: np.ndarray
    """[B] or [B, 1]. A negative one is ignored."""


class PackedBatch(NamedTuple):
    """All int32."""

    lookups: np.ndarray
    """[rows, LOOKUP_WIDTH]: the real tokens, and spare rows up to a bucket."""
    offsets: np.ndarray
    predicted_rows: np.ndarray
    word_labels: np.ndarray
    sentence_labels: np.ndarray


def _require_shapes(batch: PaddedBatch) -> None:
    shape = batch.input_ids.shape
    if len(shape) != 2 or 0 in shape:
        raise ValueError(f"input_ids has shape {list(shape)}, expected [batch, length] with tokens in it")
    for name, array in batch._asdict().items():
        shapes = [shape[:1], (shape[0], 1)] if name == "next_sentence_labels" else [shape]
        if array.shape not in shapes:
            raise ValueError(f"{name} has shape {list(array.shape)}, expected {list(shapes[0])}")
        if name != "mask" and array.dtype.kind not in "iub":
            raise TypeError(f"{name} is {array.dtype}, expected integers")


def _require_below(name: str, values: np.ndarray, field: str, limit: int) -> None:
    if (outside := values[(values < 0) | (values >= limit)]).size:
        raise ValueError(f"{name} holds {outside[0]}, but {field} is {limit}")


def pack(batch: PaddedBatch, config: BertConfig) -> PackedBatch:
    _require_shapes(batch)
    keep, labelled = batch.mask == 1, batch.masked_lm_labels > 0
    sentence_labels = batch.next_sentence_labels.ravel().astype(np.int64).clip(min=-1)
    if (batch.mask[~keep] != 0).any():
        raise ValueError("mask holds values other than 1, for a token, and 0, for padding")
    if (labelled & ~keep).any():
        raise ValueError("masked_lm_labels has a label on padding. Write 0 or -100 there")
    if (sentence_labels[~keep[:, 0]] >= 0).any():
        raise ValueError(
            "the next-sentence head reads the first position, which is padding in a sequence. "
            "Pad on the right, or give that sequence the label -1"
        )
    words, segments, positions = batch.input_ids[keep], batch.segment_ids[keep], keep.nonzero()[1]
    word_labels = batch.masked_lm_labels[labelled]
    _require_below("input_ids", words, "vocab_size", config.vocab_size)
    _require_below("masked_lm_labels", word_labels, "vocab_size", config.vocab_size)
    _require_below("segment_ids", segments, "type_vocab_size", config.type_vocab_size)
    _require_below("a position", positions, "max_position_embeddings", config.max_position_embeddings)
    _require_below("next_sentence_labels", sentence_labels.clip(min=0), "the number of classes", 2)

    lookups = np.zeros((bucket(max(len(words), 1)), LOOKUP_WIDTH), np.int32)
    lookups[: len(words), :3] = np.stack([words, segments, positions], axis=1)
    offsets, predicted_rows = np.cumsum([0, *keep.sum(axis=1)]), labelled[keep].nonzero()[0]
    arrays = lookups, offsets, predicted_rows, word_labels, sentence_labels
    return PackedBatch(*(array.astype(np.int32, copy=False) for array in arrays))
