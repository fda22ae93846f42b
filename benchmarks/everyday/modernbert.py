"""ModernBERT in bfloat16, against the same model unpadded by hand, on FlashAttention-2 and compiled."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch.nn import functional

from benchmarks.case import OURS, Case, Goal
from benchmarks.everyday.race import Contender, Race, require_as_close
from benchmarks.everyday.workload import Batch, Workload
from benchmarks.peers import flash_attention_split
from bert_parity.encoders.pytorch import fuse_hugging_face

UNPADDED = "unpadded FlashAttention-2, compiled"
JOBS = {"short": Workload("ModernBERT-base", 128, 512), "long": Workload("ModernBERT-base", 4, 8192)}
_FIELDS = {"vocab_size": 50368, "intermediate_size": 1152}
_STEPS, _WARM_UP, _TARGET = 6, 24, 1.3
_UNSEEN = 10**6


def _layer(
    layer: Any, x: Any, pending: Any, turns: Any, offsets: Any, longest: int, window: int | None
) -> Any:
    """The stream and the last branch, whose sum is left for the next layer's norm to fuse."""
    x = x if pending is None else x + pending
    query, key, value = (
        layer.attn.Wqkv(layer.attn_norm(x)).unflatten(1, (3, -1, layer.attn.head_dim)).unbind(1)
    )
    cos, sin = turns

    def rotated(heads: torch.Tensor) -> torch.Tensor:
        first, second = heads.float().chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype)

    context = flash_attention_split(rotated(query), rotated(key), value, offsets, longest, 0.0, window)
    x = x + layer.attn.Wo(context.flatten(1))
    return x, layer.mlp(layer.mlp_norm(x))


class Unpadded:
    """A stock model's parameters, run as a careful user would write it."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._embed = torch.compile(model.embeddings, dynamic=True)
        self._layer = torch.compile(_layer, dynamic=True)
        self._finish = torch.compile(lambda x, pending: model.final_norm(x + pending), dynamic=True)

    def packed(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The real rows of the last hidden state, their places in the batch, and the sequences' offsets."""
        model, mask, length = self._model, batch["attention_mask"], batch["input_ids"].shape[1]
        places = mask.flatten().nonzero()[:, 0]
        offsets = functional.pad(mask.sum(1).cumsum(0, dtype=torch.int32), (1, 0))
        turns = {}
        for kind in model.rotary_emb.layer_types:
            angles = (places % length)[:, None, None] * getattr(model.rotary_emb, f"{kind}_inv_freq").float()
            turns[kind] = angles.cos(), angles.sin()
        x, pending = self._embed(batch["input_ids"].flatten()[places]), None
        for layer in model.layers:
            window = layer.attn.sliding_window and layer.attn.sliding_window - 1
            x, pending = self._layer(layer, x, pending, turns[layer.attention_type], offsets, length, window)
        return self._finish(x, pending), places, offsets

    def padded(self, batch: Batch) -> torch.Tensor:
        rows, places, _ = self.packed(batch)
        out = rows.new_zeros(*batch["input_ids"].shape, rows.shape[1])
        out.flatten(0, 1)[places] = rows
        return out

    def first_rows(self, batch: Batch) -> torch.Tensor:
        rows, _, offsets = self.packed(batch)
        return rows[offsets[:-1]]


def _in_bfloat16(model: Any) -> Any:
    """As `from_pretrained` loads it: the rotary frequencies stay float32."""
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    return model


def _hidden(model: Any) -> Callable[[Batch], torch.Tensor]:
    return lambda batch: model(batch["input_ids"], batch["attention_mask"]).last_hidden_state


def _peak_megabytes(contender: Contender) -> float:
    """Above what was allocated before its first step, so that what it keeps between steps counts."""
    before = torch.cuda.memory_allocated()
    contender.run(range(_WARM_UP))
    torch.cuda.reset_peak_memory_stats()
    contender.run(range(_WARM_UP))
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def _cases(row: str, workload: Workload, steps: dict[str, Any], verify: Callable[[], None]) -> list[Case]:
    draw = functools.partial(workload.batch, labelled=True)
    contenders = {name: Contender(step, draw) for name, step in steps.items()}
    peaks = {name: _peak_megabytes(contender) for name, contender in contenders.items()}
    timed = Race(contenders, _STEPS, _WARM_UP).cases(str(workload), "bfloat16", [Goal(row, _TARGET)], verify)[
        0
    ]
    memory: dict[str, Any] = {name: lambda peak=peak: [peak] for name, peak in peaks.items()}
    return [
        timed,
        Case(str(workload), "bfloat16", [Goal(f"{row}, memory", 1.0)], memory, timed.verify, "own", "MiB"),
    ]


def encoding_cases(job: str) -> list[Case]:
    workload = JOBS[job]
    exact = workload.model(transformers.ModernBertModel, **_FIELDS).eval()
    stock = _in_bfloat16(exact)
    steps = {OURS: _hidden(fuse_hugging_face(_in_bfloat16(exact))), UNPADDED: Unpadded(stock).padded}
    steps = {name: torch.no_grad()(step) for name, step in steps.items()}

    @torch.no_grad()
    def verify() -> None:
        batch = workload.batch(_UNSEEN)
        real = batch["attention_mask"].bool()
        expected = [_hidden(model)(batch)[real] for model in (exact, stock)]
        for name, step in steps.items():
            require_as_close(name, step(batch)[real], *expected)

    return _cases("ModernBERT encoding", workload, steps, verify)


def _losses(model: Any, unpadded: bool = False) -> Callable[[Batch], torch.Tensor]:
    if not unpadded:
        return lambda batch: model(batch["input_ids"], batch["attention_mask"], labels=batch["labels"]).loss
    body = Unpadded(model.model)
    return lambda batch: functional.cross_entropy(
        model.classifier(model.head(body.first_rows(batch))), batch["labels"]
    )


def _training_step(model: Any, loss_of: Callable[[Batch], torch.Tensor]) -> Callable[[Batch], torch.Tensor]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step(batch: Batch) -> torch.Tensor:
        loss = loss_of(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def training_cases(job: str) -> list[Case]:
    workload = JOBS[job]
    exact = workload.model(transformers.ModernBertForSequenceClassification, **_FIELDS).train()
    models = {OURS: fuse_hugging_face(_in_bfloat16(exact)), UNPADDED: _in_bfloat16(exact)}
    losses = {name: _losses(model, unpadded=name == UNPADDED) for name, model in models.items()}

    def gradient(model: Any, loss_of: Callable[[Batch], torch.Tensor]) -> torch.Tensor:
        """On a batch that stock has the memory for."""
        batch = workload._replace(sequences=4, cap=min(workload.cap, 2048)).batch(_UNSEEN, labelled=True)
        return torch.cat([x.flatten() for x in torch.autograd.grad(loss_of(batch), [*model.parameters()])])

    def verify() -> None:
        expected = [gradient(model, _losses(model)) for model in (exact, _in_bfloat16(exact))]
        for name, model in models.items():
            model.load_state_dict(exact.state_dict())
            require_as_close(f"the gradient of {name}", gradient(model, losses[name]), *expected)

    steps = {name: _training_step(model, losses[name]) for name, model in models.items()}
    return _cases("ModernBERT training", workload, steps, verify)
