"""A whole pre-training step of Hugging Face's BERT-large: embeddings, 24 layers, both heads, clipping, AdamW.

The Hugging Face contenders share one set of float32 parameters and one fused optimiser. All run under
autocast.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch.nn import functional

from benchmarks.case import OURS, Case, Goal, reason
from benchmarks.everyday import race as timing
from benchmarks.pretraining_batches import LARGE, wikipedia_batch
from benchmarks.pretraining_peer import UNPADDED, UnpaddedPreTraining
from benchmarks.workloads import BATCH, describe
from bert_parity.encoders.pretraining.batch import PaddedBatch
from bert_parity.encoders.pytorch import fuse_hugging_face
from bert_parity.fixtures import BertConfig
from bert_parity.parity.verdict.allowance import OVERALL_FACTOR

DTYPE = "bfloat16"
STEPS_A_ROUND, BUCKETS, VERIFIED_SEQUENCES = 2, 4, 4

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


def collate(batch: PaddedBatch, rows: np.ndarray, device: str) -> Batch:
    """Some of its sequences, padded to the longest of them."""
    width = -(-int(batch.mask[rows].sum(axis=1).max()) // 8) * 8
    ids, segments, mask, labels = (array[rows, :width] for array in batch[:4])
    arrays = ids, mask.astype(bool), segments, np.where(labels, labels, _IGNORED), np.flatnonzero(labels)
    tensors = [
        torch.tensor(x).to(device, non_blocking=True) for x in (*arrays, batch.next_sentence_labels[rows])
    ]
    return Batch(
        dict(zip(("input_ids", "attention_mask", "token_type_ids"), tensors, strict=False)), *tensors[3:]
    )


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


class Entrant(NamedTuple):
    model: Any
    loss_of: Loss
    micro_batches: int = 1


class Race:
    def __init__(self, config: BertConfig, first: PaddedBatch, device: str) -> None:
        self.device, self.first, self.unavailable = device, first, {}
        sizes = config.to_dict() | {"hidden_act": "gelu"}
        with torch.device(device):
            stock = transformers.BertForPreTraining(
                transformers.BertConfig(**sizes, attn_implementation="sdpa")
            )
        self.stock = stock.train()
        self.fused, self.compiled = fuse_hugging_face(self._twin()), self._twin()
        self.optimizer = torch.optim.AdamW(self.stock.parameters(), 1e-5, eps=1e-6, fused=True)
        self.small_batch = collate(first, np.arange(VERIFIED_SEQUENCES), device)
        self.entrants = {
            OURS: Entrant(self.fused, masked_head_loss),
            SWAPPED: Entrant(self.fused, full_head_loss),
            STOCK: Entrant(self.stock, full_head_loss),
            TUNED: Entrant(self.stock, masked_head_loss),
            BUCKETED: Entrant(self.stock, masked_head_loss, BUCKETS),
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
                loss = masked_head_loss(self.compiled, collate(self.first, np.arange(BATCH), self.device))
            loss.backward()
        except Exception as error:
            self.unavailable[COMPILED] = reason(error)
        else:
            self.entrants[COMPILED] = Entrant(self.compiled, masked_head_loss)
        encoder.layer = layers
        self.optimizer.zero_grad()

    def step(self, name: str, batch: PaddedBatch) -> torch.Tensor:
        model, loss_of, parts = self.entrants[name]
        for rows in np.array_split(batch.mask.sum(axis=1).argsort(), parts):
            with self._autocast():
                loss = loss_of(model, collate(batch, rows, self.device)) / parts
            loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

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
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would make a plan for each new width.
    race = Race(LARGE, wikipedia_batch(0), "cuda")
    race.compile_peer()
    steps = {name: functools.partial(race.step, name) for name in race.entrants}
    steps[UNPADDED] = UnpaddedPreTraining(race.stock, LARGE).step
    steps[UNPADDED](wikipedia_batch(0))
    torch.cuda.empty_cache()
    entered = {name: timing.Contender(step, wikipedia_batch) for name, step in steps.items()}
    timed = functools.cache(lambda: timing.Race(entered, STEPS_A_ROUND, warm_up=1))
    goals = [
        Goal("Pre-training step, against padded Hugging Face", 2.0, OURS, (STOCK, TUNED, COMPILED)),
        Goal("Pre-training step, against unpadded FlashAttention-2", None, OURS, (UNPADDED,)),
        Goal("Pre-training step, the swap alone, against Hugging Face as it comes", None, SWAPPED, (STOCK,)),
        Goal("Pre-training step, against Hugging Face on a batch split by length", None, OURS, (BUCKETED,)),
    ]
    # Measured in the case's own turn only: the stock model needs most of an 80 GB card.
    contenders = {name: lambda name=name: timed().samples(name) for name in steps}
    workload = f"BERT-large, 24 layers, {describe('wikipedia')}, fresh batches"
    return [Case(workload, DTYPE, goals, contenders, race.verify, "own", unavailable=race.unavailable)]
