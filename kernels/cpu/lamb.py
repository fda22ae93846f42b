"""One step of LAMB, as MLPerf's BERT takes it. The copies of the weights are left to their next refresh."""

from __future__ import annotations

import numpy as np

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.weights import (
    CLIP_EPS,
    GROWTH_STEPS,
    GradientRule,
    LambCounters,
    LambSettings,
    LambTensor,
)


def _squares(values: np.ndarray) -> float:
    return float(np.square(values).sum(dtype=np.float64))


def _adjust_loss_scale(counters: LambCounters, finite: bool) -> None:
    scale, since = counters.loss_scale.array(), counters.steps_since_overflow.array()
    since += 1
    if not finite or since >= GROWTH_STEPS:
        scale[...], since[...] = np.clip(scale * (2 if finite else 0.5), 2.0**-24, 2.0**64), 0


def _update(tensor: LambTensor, settings: LambSettings, factor: float, steps: float) -> None:
    gradient = tensor.gradient.array() * np.float32(factor)
    weight, mean, variance = tensor.weight.master.array(), tensor.mean.array(), tensor.variance.array()
    mean += np.float32(settings.gain1) * (gradient - mean)
    variance += np.float32(settings.gain2) * (np.square(gradient) - variance)
    spread = np.sqrt(variance / np.float32(1 - (1 - settings.gain2) ** steps)) + np.float32(settings.eps)
    adam = np.where(mean == 0, mean, mean / np.float32(1 - (1 - settings.gain1) ** steps) / spread)
    update = adam + np.float32(settings.weight_decay) * weight
    squares = _squares(weight), _squares(update)
    trust = (squares[0] / squares[1]) ** 0.5 if settings.weight_decay and all(squares) else 1.0
    weight -= np.float32(settings.learning_rate * trust) * update


def step(
    rule: GradientRule,
    settings: Buffer,
    *,
    tensors: tuple[LambTensor, ...],
    counters: LambCounters,
    norm: Buffer,
) -> None:
    scale = float(counters.loss_scale.array()) if rule.scaled else 1.0
    total = sum(_squares(tensor.gradient.array() / np.float32(scale)) for tensor in tensors)
    norm.array()[...] = length = total**0.5 / rule.passes
    finite = bool(np.isfinite(length))
    if rule.scaled:
        _adjust_loss_scale(counters, finite)
    if finite:
        counters.steps.array()[...] += 1
        factor = min(1.0, rule.max_norm / (length + CLIP_EPS)) / (scale * rule.passes)
        for tensor, row in zip(tensors, settings.array().tolist(), strict=True):
            _update(tensor, LambSettings(*row), factor, float(counters.steps.array()))
