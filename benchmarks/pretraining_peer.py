"""Pre-training as a careful user writes it: unpadded, on FlashAttention-2, compiled, with fused AdamW."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from benchmarks.peers import flash_attention
from benchmarks.workloads import LENGTH
from bert_parity.encoders.pretraining.batch import PaddedBatch, pack
from bert_parity.fixtures import BertConfig

UNPADDED = "unpadded FlashAttention-2, compiled"
_PROJECTIONS = ("query", "key", "value")


def _dense(x: torch.Tensor, weights: Mapping[str, torch.Tensor], name: str) -> torch.Tensor:
    return functional.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])


def with_joined_projections(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    joined = {name: x for name, x in tensors.items() if name.split(".")[-2] not in _PROJECTIONS}
    for name in (name for name in tensors if ".query." in name):
        parts = [tensors[name.replace("query", part)] for part in _PROJECTIONS]
        joined[name.replace("query", "qkv")] = torch.cat(parts)
    return joined


class UnpaddedPreTraining:
    """float32 weights under autocast, with the masked-LM head on the labelled rows only.

    Autocast's norms return float32. With `narrow_residuals` they are rounded at once, as ours are.
    """

    def __init__(self, model: nn.Module, config: BertConfig, narrow_residuals: bool = True) -> None:
        tensors = with_joined_projections(dict(model.named_parameters()))
        self.weights = {name: x.detach().clone().requires_grad_() for name, x in tensors.items()}
        self.config, self.rate = config, config.hidden_dropout_prob
        self._residuals = torch.bfloat16 if narrow_residuals else torch.float32
        self._layers = [self._under(f"bert.encoder.layer.{at}.") for at in range(config.num_hidden_layers)]
        self._optimizer = torch.optim.AdamW(self.weights.values(), 1e-5, eps=1e-6, fused=True)
        self._compiled = torch.compile(self._layer), torch.compile(self._word_loss)

    def _under(self, prefix: str) -> dict[str, torch.Tensor]:
        return {name.removeprefix(prefix): x for name, x in self.weights.items() if name.startswith(prefix)}

    def _norm(self, x: torch.Tensor, weights: Mapping[str, torch.Tensor], name: str) -> torch.Tensor:
        gain, bias = weights[f"{name}.LayerNorm.weight"], weights[f"{name}.LayerNorm.bias"]
        return functional.layer_norm(x, gain.shape, gain, bias, self.config.layer_norm_eps).to(
            self._residuals
        )

    def _layer(self, x: torch.Tensor, offsets: torch.Tensor, weights: Any, rate: float) -> torch.Tensor:
        qkv = _dense(x, weights, "attention.self.qkv").unflatten(1, (3, self.config.num_attention_heads, -1))
        update = _dense(
            flash_attention(qkv, offsets, LENGTH, rate).flatten(1), weights, "attention.output.dense"
        )
        x = self._norm(x + functional.dropout(update, rate), weights, "attention.output")
        update = _dense(functional.gelu(_dense(x, weights, "intermediate.dense")), weights, "output.dense")
        return self._norm(x + functional.dropout(update, rate), weights, "output")

    def _word_loss(self, rows: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        weights, name = self.weights, "cls.predictions.transform"
        rows = self._norm(functional.gelu(_dense(rows, weights, f"{name}.dense")), weights, name)
        words, bias = weights["bert.embeddings.word_embeddings.weight"], weights["cls.predictions.bias"]
        return functional.cross_entropy(functional.linear(rows, words, bias), labels)

    def loss(self, batch: PaddedBatch, timed: bool = True) -> torch.Tensor:
        """Unless it is `timed`, it is neither compiled nor dropped."""
        (layer, word_loss), rate = (
            (self._compiled, self.rate) if timed else ((self._layer, self._word_loss), 0.0)
        )
        lookups, offsets, predicted, labels, sentences = (
            torch.from_numpy(array).pin_memory().to("cuda", non_blocking=True)
            for array in pack(batch, self.config)
        )
        weights, lookups = self.weights, lookups[: int(batch.mask.sum())]
        with torch.autocast("cuda", torch.bfloat16):
            tables = (
                weights[f"bert.embeddings.{x}_embeddings.weight"] for x in ("word", "token_type", "position")
            )
            x = sum(functional.embedding(lookups[:, at], table) for at, table in enumerate(tables))
            x = functional.dropout(self._norm(x, weights, "bert.embeddings"), rate)
            for own in self._layers:
                torch._dynamo.maybe_mark_dynamic(x, 0)
                x = layer(x, offsets, own, rate)
            pooled = _dense(x[offsets[:-1]], weights, "bert.pooler.dense").tanh()
            order = functional.cross_entropy(
                _dense(pooled, weights, "cls.seq_relationship"), sentences.long()
            )
            rows, labels = x[predicted], labels.long()
            for tensor in (rows, labels):
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
            return word_loss(rows, labels) + order

    def step(self, batch: PaddedBatch) -> torch.Tensor:
        self.loss(batch).backward()
        norm = nn.utils.clip_grad_norm_(self.weights.values(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return norm
