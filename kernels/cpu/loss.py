"""Mean cross-entropy, and its gradient."""

from __future__ import annotations

import numpy as np

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.indices import Labels
from bert_parity.kernels.cpu.numeric import load


def forward(
    logits: Buffer,
    labels: Labels,
    earlier: Buffer | None,
    *,
    loss: Buffer,
    accuracy: Buffer,
    row_figures: Buffer,
) -> None:
    scores, answers, count = load(logits)[:, : labels.classes], labels.values.array(), max(labels.count, 1)
    largest = scores.max(axis=1)
    sums = np.exp(scores - largest[:, None]).sum(axis=1)
    own = scores[np.arange(len(scores)), answers.clip(0, labels.classes - 1)]
    losses = np.where(answers < labels.classes, np.log(sums) + (largest - own), np.nan)
    losses, hits = np.where(answers < 0, 0, losses), scores.argmax(axis=1) == answers
    row_figures.array()[...] = np.stack([largest, sums, losses, hits], axis=1)
    loss.array()[...] = np.float32(losses.sum(dtype=np.float64) / count) + (load(earlier) if earlier else 0)
    accuracy.array()[...] = hits.sum() / count


def backward(
    d_loss: Buffer, logits: Buffer, labels: Labels, row_figures: Buffer, *, d_logits: Buffer
) -> None:
    answers, figures = labels.values.array()[:, None], load(row_figures)
    probabilities = np.exp(load(logits)[:, : labels.classes] - figures[:, :1]) / figures[:, 1:2]
    values = (probabilities - (np.arange(labels.classes) == answers)) * (load(d_loss) / max(labels.count, 1))
    d_logits.array()[...] = 0
    d_logits.array()[:, : labels.classes] = np.where(answers < 0, 0, values)
