"""A stack of apex's attention modules in training, beside PyTorch's own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import cupy
import torch
from torch import nn

from benchmarks.case import OURS, Case, Goal
from benchmarks.verification import require_close
from bert_parity.encoders.pytorch import EncdecMultiheadAttn, SelfMultiheadAttn
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.replacements.apex import EncdecAttention, SelfAttention
from bert_parity.parity.replacements.workload import expectations

LAYERS, HEADS, HEAD_SIZE, DROPOUT = 18, 16, 64, 0.1
WIDTH = HEADS * HEAD_SIZE
STOCK = "nn.MultiheadAttention"
SETTINGS = Settings("float16", "cuda", DROPOUT)
KINDS = {"self": (SelfMultiheadAttn, SelfAttention), "encdec": (EncdecMultiheadAttn, EncdecAttention)}


def _stock_twin(ours: Any) -> nn.MultiheadAttention:
    """The same weights, with each projection's rows together rather than interleaved by head."""
    *projections, out = ours.parameters()
    by_head = torch.cat([weight.view(HEADS, -1, HEAD_SIZE, WIDTH) for weight in projections], dim=1)
    stock = nn.MultiheadAttention(WIDTH, HEADS, DROPOUT, bias=False, device="cuda", dtype=torch.float16)
    stock.load_state_dict(
        {"in_proj_weight": by_head.transpose(0, 1).reshape(-1, WIDTH), "out_proj.weight": out}
    )
    return stock


def _training_step(
    layers: Sequence[nn.Module], query: torch.Tensor, memory: Any, upstream: torch.Tensor
) -> Callable[[], Any]:
    leaves = [query, *([] if memory is None else [memory]), *nn.ModuleList(layers).parameters()]

    def step() -> Any:
        x = query
        for layer in layers:
            key = x if memory is None else memory
            x, _ = layer(x, key, key, need_weights=False)
        return torch.autograd.grad(x, leaves, upstream)

    return step


def _case(kind: str, ours: Sequence[Any], stock: Sequence[Any], sequences: int, length: int) -> Case:
    def draw() -> torch.Tensor:
        return torch.randn(length, sequences, WIDTH, device="cuda", dtype=torch.float16, requires_grad=True)

    query, memory, upstream = draw(), draw() if kind == "encdec" else None, draw().detach()

    def verify() -> None:
        """One layer of each. PyTorch's cannot take our dropout masks, so it is held to evaluation."""
        subject = KINDS[kind][1](sequences, length, HEADS, HEAD_SIZE, attention_mask="none", bias=False)
        tensors = {"query": query, "key": memory, "upstream": upstream} | dict(ours[0].named_parameters())
        given = {name: x.detach().cpu().numpy() for name, x in tensors.items() if x is not None}
        key = query if memory is None else memory
        runs = (
            (OURS, subject, ours[0](query, key, key, dropout_key=SETTINGS.dropout_key)),
            (STOCK, replace(subject, evaluation=True), stock[0].eval()(query, key, key, need_weights=False)),
        )
        stock[0].train()
        for name, checked, (output, _) in runs:
            expected = expectations(checked, SETTINGS, given, cupy)
            results = output, *torch.autograd.grad(output, query, upstream)
            require_close(name, results, [expected["forward/output"], expected["backward/query"]])
        cupy.get_default_memory_pool().free_all_blocks()

    contenders = {
        name: _training_step(layers, query, memory, upstream)
        for name, layers in ((OURS, ours), (STOCK, stock))
    }
    goal = Goal(f"apex {kind} attention in training, against {STOCK}", 1.5 if length == 64 else None)
    return Case(
        f"{LAYERS} layers, {sequences} x {length}, dropout {DROPOUT}", "float16", [goal], contenders, verify
    )


def cases(kind: str) -> list[Case]:
    ours = [KINDS[kind][0](WIDTH, HEADS, DROPOUT).cuda().half() for _ in range(LAYERS)]
    stock = [_stock_twin(layer) for layer in ours]
    sizes = (5, 64), (80, 64), (20, 512)
    return [_case(kind, ours, stock, *size) for size in sizes]
