"""Softmax, dropout and masks over scores that lie in memory."""

from __future__ import annotations

import numpy as np

from bert_parity.kernels.core import keep_bits
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.dropout import Dropout, attention_keep, keep_scale
from bert_parity.kernels.cpu.numeric import load


def softmax_rows(scores: np.ndarray) -> np.ndarray:
    """Softmax over the last axis, with zeros for a row that is hidden entirely."""
    largest = scores.max(axis=-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - np.where(largest == -np.inf, np.float32(0), largest))
    total = weights.sum(axis=-1, keepdims=True)
    return weights / np.where(total == 0, np.float32(1), total)


def hiding_mask(flags: Buffer, *, out: Buffer) -> None:
    out.array()[...] = np.where(flags.array() != 0, -np.inf, 0)


def attention_factors(dropout: Dropout | None, *, out: Buffer) -> None:
    if dropout is None or out.size == 0:
        out.array()[...] = 1
        return
    heads, queries, keys = out.shape
    keep = attention_keep(dropout.host_key(), dropout.site, dropout.probability, 0, heads, queries, keys)
    out.array()[...] = keep * np.float32(keep_scale(dropout.probability))


def draw_keep_bits(shape: tuple[int, ...], probability: float, key: int | Buffer, *, bits: Buffer) -> None:
    if probability:
        keep = keep_bits.draw_keep(Dropout(probability, key).host_key(), probability, shape)
    else:
        keep = np.ones(shape, bool)
    bits.array()[...] = keep_bits.pack(keep)


def copy_keep_bits(given: Buffer, *, bits: Buffer) -> None:
    bits.array()[...] = given.array()


def _dropped(values: np.ndarray, bits: Buffer, scale: float) -> np.ndarray:
    return np.where(keep_bits.unpack(bits.array(), values.shape), values * np.float32(scale), np.float32(0))


def softmax(
    scores: Buffer, mask: Buffer, bits: Buffer, scale: float, *, probabilities: Buffer, dropped: Buffer
) -> None:
    probabilities.array()[...] = softmax_rows(load(scores) + load(mask))
    dropped.array()[...] = _dropped(load(probabilities), bits, scale)


def softmax_gradient(
    d_dropped: Buffer, probabilities: Buffer, bits: Buffer, scale: float, *, out: Buffer
) -> None:
    weights, upstream = load(probabilities), _dropped(load(d_dropped), bits, scale)
    out.array()[...] = weights * (upstream - (weights * upstream).sum(axis=-1, keepdims=True))
