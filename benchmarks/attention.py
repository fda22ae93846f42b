"""Attention alone, forward and backward. It is timed in a CUDA graph: called from Python, every contender
would be limited by the host on short sequences."""

from __future__ import annotations

import functools

import cupy
import torch

from benchmarks.attention_peers import PEERS, Problem, Step
from benchmarks.case import OURS, Case, Goal, reason
from benchmarks.verification import DROPOUT_KEY, formula_results, require_close
from benchmarks.workloads import DROPOUT, describe, lengths_of, offsets_of, random
from bert_parity.encoders.pytorch import functional
from bert_parity.kernels.core.dropout import attention_keep, keep_scale

WIDTH = 1024


def _formula(problem: Problem, dropout: float, *qkv: torch.Tensor) -> torch.Tensor:
    contexts = []
    for index, parts in enumerate(
        zip(*(tensor.split(problem.lengths.tolist()) for tensor in qkv), strict=True)
    ):
        q, k, v = (part.transpose(0, 1) for part in parts)
        heads, length, size = q.shape
        weights = torch.softmax(q @ k.mT * size**-0.5, dim=-1)
        if dropout:
            keep = attention_keep(DROPOUT_KEY, 0, dropout, index, heads, length, length, cupy)
            weights = weights * torch.from_dlpack(keep) * keep_scale(dropout)
        contexts.append((weights @ v).transpose(0, 1))
    return torch.cat(contexts)


def _case(lengths: str, dtype: str, dropout: float, head_size: int, goal: Goal) -> Case:
    counts = lengths_of(lengths)
    shape = int(counts.sum()), WIDTH // head_size, head_size
    q, k, v = (random(dtype, *shape, gradient=True) for _ in range(3))
    problem = Problem((q, k, v), random(dtype, *shape), counts, offsets_of(counts))

    def ours(key: int | None) -> Step:
        options = {"query_offsets": problem.offsets, "dropout": dropout, "dropout_key": key}
        return problem.step(functools.partial(functional.attention, **options))

    contenders, unavailable = {OURS: ours(None)}, {}
    for name, make in PEERS.items():
        try:
            contenders[name] = make(problem, dropout)
        except Exception as error:
            unavailable[name] = reason(error)

    def verify() -> None:
        """A peer's masks are unknown, so the case without dropout vouches for it."""
        expected = formula_results(
            functools.partial(_formula, problem, dropout), problem.qkv, problem.upstream
        )
        for name, step in ({OURS: ours(DROPOUT_KEY)} if dropout else contenders).items():
            require_close(name, step(), expected)

    return Case(describe(lengths), dtype, [goal], contenders, verify, "graph", unavailable=unavailable)


def cases(dtype: str) -> list[Case]:
    goals = {
        DROPOUT: Goal("Attention forward and backward, dropout 0.1", 1.5),
        0.0: Goal("Attention forward and backward, no dropout", 1.0),
    }
    found = [_case(kind, dtype, rate, 64, goals[rate]) for rate in goals for kind in ("full", "wikipedia")]
    for size in (32, 128) if dtype == "float16" else ():
        found.append(
            _case("wikipedia", dtype, DROPOUT, size, Goal(f"{goals[DROPOUT].row}, head size {size}"))
        )
    return found
