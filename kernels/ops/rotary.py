"""The angles of rotary positions. `linear` turns queries and keys, and `attention_gradient` turns back."""

from __future__ import annotations

from bert_parity.kernels.context import Context
from bert_parity.kernels.core.positions import Rotation, turns_dtype
from bert_parity.kernels.core.sequences import Sequences
from bert_parity.kernels.cpu import rotary as cpu
from bert_parity.kernels.cuda.rows import rotary as cuda
from bert_parity.kernels.ops.checks import require_float, require_sequences


def plan_rotation(ctx: Context, sequences: Sequences, frequencies: tuple[float, ...], dtype: str) -> Rotation:
    """Pair m of a head turns by `position * frequencies[m]`. `dtype` is the heads'."""
    head_size = 2 * len(frequencies)
    if not 0 < head_size <= cuda.MAX_HEAD_SIZE:
        raise ValueError(f"rotary positions need a head size up to {cuda.MAX_HEAD_SIZE}, not {head_size}")
    require_float("the heads' dtype", dtype)
    require_sequences(ctx, "the sequences", sequences, sequences.rows)
    turns = ctx.empty((sequences.rows, head_size), turns_dtype(dtype))
    ctx.run(cpu.make_turns, cuda.make_turns, sequences, frequencies, turns=turns)
    return Rotation(turns)
