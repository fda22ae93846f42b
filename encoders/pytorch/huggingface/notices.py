"""Saying once that a fused model is slower than its user may think, or differs in what it shows."""

from __future__ import annotations

import torch
from torch import nn

from bert_parity.encoders.pytorch.huggingface.snapshot import memory_of
from bert_parity.fixtures.core.errors import notify

ON_A_CPU = (
    "the fused model is running on a CPU, where its kernels are NumPy code and often slower than stock. "
    "Move it to a GPU, or call unfuse_hugging_face."
)
HOOKS_SEE_PACKED_ROWS = (
    "hooks on the fused layers see the real tokens alone, as [tokens, hidden]. "
    "For stock's shape, fuse with compute_padding=True."
)
BOUNDARIES_IGNORED = (
    "this attention implementation of transformers does not read cu_seq_lens_q, so the samples of the "
    "flattened batch attend to each other, fused or not. Load the model with flash attention, or pad."
)
FUSED_LONG_AGO = (
    "this model was fused by an earlier release, and computes more padded rows than it needs. "
    "Call fuse_hugging_face on it again."
)


def on_stock_modules(obstacle: str) -> str:
    return (
        f"{obstacle}, so the fused model computes padded rows too, and runs stock's modules wherever it "
        "must. The result is stock's; undo that for full speed."
    )


def unknown_reader(name: str) -> str:
    return (
        f"{name} is not a stock model and may read padded rows, so the fused layers compute them all. "
        "If it reads none, pass only the stock base model to fuse_hugging_face."
    )


@torch.compiler.assume_constant_result
def _tell_while_compiling(message: str) -> bool:
    notify(message)
    return True


def tell(encoder: nn.Module, message: str) -> None:
    """Warn, unless this model has already."""
    if torch.compiler.is_compiling():
        _tell_while_compiling(message)
    elif message not in (given := memory_of(encoder).notices):
        given.add(message)
        notify(message)
