"""Encoding token ids in float16, against the fastest stock forms."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers

from benchmarks.case import OURS, Case, Goal
from benchmarks.everyday.race import (
    GRAPHED,
    STOCK,
    Contender,
    Race,
    graphed,
    require_as_close,
    with_ready_mask,
)
from benchmarks.everyday.workload import Batch, Workload
from bert_parity.encoders.pytorch import fuse_hugging_face

COMPILED, COMPILED_AND_GRAPHED = "Hugging Face, compiled", "Hugging Face, compiled, in a CUDA graph"
JOBS = {  # with the ratio to reach, and the steps of a sample
    "minilm": (Workload("MiniLM-L6", 32, 128), 2.0, 40),
    "base": (Workload("BERT-base", 32, 128), 2.0, 30),
    "single": (Workload("BERT-base", 1, 128), 1.5, 30),
    "long": (Workload("BERT-base", 128, 512), 4.0, 4),
    "mpnet": (Workload("MPNet-base", 128, 512), 4.0, 3),
}
_UNSEEN = 10**6


def _encoder(model: Any, prepare: Callable[[Batch], Batch] = dict) -> Callable[[Batch], torch.Tensor]:
    return torch.no_grad()(lambda batch: model(**prepare(batch)).last_hidden_state)


def _with_additive_mask(batch: Batch) -> Batch:
    """`with_ready_mask` for eager attention, which is all that MPNet has."""
    hidden = batch["attention_mask"][:, None, None, :] == 0
    return batch | {"attention_mask": hidden.half() * torch.finfo(torch.float16).min}


def job_cases(workload: Workload, target: float, steps: int) -> list[Case]:
    if workload.size.startswith("MPNet"):
        fields = {"attn_implementation": "eager", "max_position_embeddings": 514}
        exact, ready = workload.model(transformers.MPNetModel, **fields).eval(), _with_additive_mask
    else:
        exact, ready = workload.model(transformers.BertModel).eval(), with_ready_mask
    stock = copy.deepcopy(exact).half()
    contenders = {
        OURS: Contender(_encoder(fuse_hugging_face(copy.deepcopy(stock))), workload.batch),
        STOCK: Contender(_encoder(stock), workload.batch),
    }
    if workload.device == "cuda":
        compiled = _encoder(torch.compile(stock, dynamic=False), ready)
        padded = {
            GRAPHED: graphed(_encoder(stock, ready)),
            COMPILED: compiled,
            COMPILED_AND_GRAPHED: graphed(compiled),
        }
        draw = functools.partial(workload.batch, to_cap=True)
        contenders |= {name: Contender(step, draw, fixed_shape=True) for name, step in padded.items()}
    race = Race(contenders, steps, warm_up=max(2 * steps, 40))

    def real_rows(contender: Contender) -> torch.Tensor:
        return contender.run([_UNSEEN])[1][contender.draw(_UNSEEN)["attention_mask"].bool()]

    def verify() -> None:
        expected = real_rows(Contender(_encoder(exact), workload.batch)), real_rows(contenders[STOCK])
        for name, contender in race.contenders.items():
            require_as_close(name, real_rows(contender), *expected)

    goals = [
        Goal("Encoding", target, against=(STOCK, COMPILED, GRAPHED)),
        Goal("Encoding, against a compiled model in a CUDA graph", against=(COMPILED_AND_GRAPHED,)),
    ]
    return race.cases(str(workload), "float16", goals, verify)


def cases(job: str) -> list[Case]:
    return job_cases(*JOBS[job])
