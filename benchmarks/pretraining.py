"""A whole pre-training step of Hugging Face's BERT-large: embeddings, 24 layers, both heads, clipping, AdamW.

All contenders share one set of float32 parameters and one fused optimiser, and run under autocast.
"""

from __future__ import annotations

import copy
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch.nn import functional

from benchmarks.case import OURS, Case, Goal, reason
from benchmarks.workloads import describe, lengths_of
from bert_parity.encoders.pytorch import fuse_hugging_face
from bert_parity.parity.verdict.allowance import OVERALL_FACTOR

DTYPE = "bfloat16"
LARGE = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
VOCABULARY = 30528  # Padded as in MLPerf, since cuBLAS is slower on 30,522.
ROUNDS, STEPS_A_ROUND, BUCKETS, VERIFIED_SEQUENCES = 5, 2, 4, 4

SWAPPED, STOCK = f"{OURS}, full head", "Hugging Face, full head"
TUNED, COMPILED = "Hugging Face", "Hugging Face, compiled layers"
BUCKETED = f"Hugging Face, sorted into {BUCKETS} micro-batches"
_IGNORED = -100


class Batch(NamedTuple):
    """`labels` is Hugging Face's [B, S]. `predicted` lists its real ones, as flat positions."""

    inputs: dict[str, torch.Tensor]
    labels: torch.Tensor
    predicted: torch.Tensor
    next_sentence: torch.Tensor


Loss = Callable[[Any, Batch], torch.Tensor]


def make_batch(lengths: np.ndarray, vocabulary: int, device: str) -> Batch:
    """Padded to the longest sequence, as a collator does it. About 15% of the tokens are predicted."""
    count, width = len(lengths), -(-int(lengths.max()) // 8) * 8
    positions, ends = torch.arange(width, device=device), torch.tensor(lengths, device=device)[:, None]
    mask = positions < ends
    ids = torch.randint(1, vocabulary, (count, width), device=device) * mask
    labels = ids.where(mask & (positions % 20 % 7 == 1), _IGNORED)
    inputs = {
        "input_ids": ids,
        "attention_mask": mask,
        "token_type_ids": (mask & (2 * positions >= ends)).long(),
    }
    predicted = (labels.flatten() != _IGNORED).nonzero()[:, 0]
    return Batch(inputs, labels, predicted, torch.randint(2, (count,), device=device))


def full_head_loss(model: Any, batch: Batch) -> torch.Tensor:
    """Hugging Face's own, which scores the whole vocabulary at every position, padding included."""
    return model(**batch.inputs, labels=batch.labels, next_sentence_label=batch.next_sentence).loss


def masked_head_loss(model: Any, batch: Batch) -> torch.Tensor:
    """The same value, from the predicted positions alone, as MLPerf computes it."""
    output = model.bert(**batch.inputs)
    words, order = model.cls(output.last_hidden_state.flatten(0, 1)[batch.predicted], output.pooler_output)
    answers = batch.labels.flatten()[batch.predicted]
    return functional.cross_entropy(words.float(), answers) + functional.cross_entropy(
        order.float(), batch.next_sentence
    )


class Race:
    def __init__(self, sizes: dict[str, int], vocabulary: int, lengths: np.ndarray, device: str) -> None:
        self.device, self.unavailable = device, {}
        config = transformers.BertConfig(vocab_size=vocabulary, **sizes, attn_implementation="sdpa")
        with torch.device(device):
            self.stock = transformers.BertForPreTraining(config).train()
        self.fused, self.compiled = fuse_hugging_face(self._twin()), self._twin()
        self.optimizer = torch.optim.AdamW(self.stock.parameters(), 1e-5, eps=1e-6, fused=True)
        self.batch = make_batch(lengths, vocabulary, device)
        self.small_batch = make_batch(np.resize(lengths, VERIFIED_SEQUENCES), vocabulary, device)
        buckets = [make_batch(part, vocabulary, device) for part in np.array_split(np.sort(lengths), BUCKETS)]
        self.entrants: dict[str, tuple[Any, Loss, Sequence[Batch]]] = {
            OURS: (self.fused, masked_head_loss, [self.batch]),
            SWAPPED: (self.fused, full_head_loss, [self.batch]),
            STOCK: (self.stock, full_head_loss, [self.batch]),
            TUNED: (self.stock, masked_head_loss, [self.batch]),
            BUCKETED: (self.stock, masked_head_loss, buckets),
        }

    def _twin(self) -> Any:
        """Other modules over the same parameters."""
        return copy.deepcopy(self.stock, {id(parameter): parameter for parameter in self.stock.parameters()})

    def _autocast(self, enabled: bool = True) -> torch.autocast:
        return torch.autocast(self.device, getattr(torch, DTYPE), enabled)

    def compile_peer(self) -> None:
        """All layers share one compiled graph. Two are enough to make it, in little of the card's memory."""
        encoder = self.compiled.bert.encoder
        layers = encoder.layer
        for layer in layers:
            layer.compile(dynamic=False)
        encoder.layer = layers[:2]
        try:
            with self._autocast():
                loss = masked_head_loss(self.compiled, self.batch)
            loss.backward()
        except Exception as error:
            self.unavailable[COMPILED] = reason(error)
        else:
            self.entrants[COMPILED] = self.compiled, masked_head_loss, [self.batch]
        encoder.layer = layers
        self.optimizer.zero_grad()

    def step(self, name: str) -> torch.Tensor:
        model, loss_of, batches = self.entrants[name]
        for batch in batches:
            with self._autocast():
                loss = loss_of(model, batch) / len(batches)
            loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def _milliseconds(self, name: str, steps: int) -> float:
        start = time.perf_counter()
        norms = [self.step(name) for _ in range(steps)]
        if not torch.stack(norms).isfinite().all():  # Reading it also waits for the card.
            raise AssertionError(f"the gradients of {name} are not finite")
        return (time.perf_counter() - start) * 1e3 / steps

    @functools.cached_property
    def samples(self) -> dict[str, list[float]]:
        """In turns, after one step each to warm up. Each round starts with another contender."""
        names = list(self.entrants)
        for name in names:
            self._milliseconds(name, 1)
        samples: dict[str, list[float]] = {name: [] for name in names}
        for first in range(ROUNDS):
            for name in names[first:] + names[:first]:
                samples[name].append(self._milliseconds(name, STEPS_A_ROUND))
        return samples

    def _gradients(self, model: Any, loss_of: Loss, autocast: bool) -> dict[str, torch.Tensor]:
        """Without dropout, joined by layer."""
        with self._autocast(autocast):
            loss = loss_of(model.eval(), self.small_batch)
        model.train()
        parameters, groups = dict(model.named_parameters()), {}
        gradients = torch.autograd.grad(loss, [*parameters.values()], materialize_grads=True)
        for name, gradient in zip(parameters, gradients, strict=True):
            group = ".".join(name.split(".")[:4]) if ".layer." in name else "the rest"
            groups.setdefault(group, []).append(gradient.flatten())
        return {group: torch.cat(parts).float() for group, parts in groups.items()}

    def verify(self) -> None:
        """The stock model in float32 gives the gradients, and in half precision their allowances."""
        exact = self._gradients(self.stock, full_head_loss, autocast=False)

        def errors(model: Any, loss_of: Loss, autocast: bool) -> dict[str, float]:
            found = self._gradients(model, loss_of, autocast)
            return {group: float((found[group] - exact[group]).norm()) for group in exact}

        honest = errors(copy.deepcopy(self.stock).to(getattr(torch, DTYPE)), masked_head_loss, False)
        for name in (OURS, SWAPPED, STOCK, TUNED):  # The other two run TUNED's modules and loss.
            for group, error in errors(*self.entrants[name][:2], True).items():
                if not error <= OVERALL_FACTOR * honest[group]:
                    ratio = error / (OVERALL_FACTOR * honest[group])
                    raise AssertionError(f"the gradient of {group} in {name} errs by {ratio:.3g} allowances")


def cases() -> list[Case]:
    race = Race(LARGE, VOCABULARY, lengths_of("wikipedia"), "cuda")
    race.compile_peer()
    goals = [
        Goal("Pre-training step, against Hugging Face at its fastest", 2.0, OURS, (STOCK, TUNED, COMPILED)),
        Goal("Pre-training step, the swap alone, against Hugging Face as it comes", None, SWAPPED, (STOCK,)),
        Goal("Pre-training step, against Hugging Face on a batch split by length", None, OURS, (BUCKETED,)),
    ]
    # Measured in the case's own turn only: the stock model needs most of an 80 GB card.
    contenders = {name: lambda name=name: race.samples[name] for name in race.entrants}
    workload = f"BERT-large, 24 layers, {describe('wikipedia')}"
    return [Case(workload, DTYPE, goals, contenders, race.verify, "own", unavailable=race.unavailable)]
