"""The definition of our dropout bits. cuda/device/dropout.cuh draws the same ones.

A decision is a pure function of a 64-bit key, a site and the element's logical coordinates: an 8-bit number
from Philox4x32-7 (Salmon et al., 2011), kept if it is at least `threshold(p)`. Positions count real
tokens only, so packing changes nothing. The functions run under NumPy, or under CuPy with `xp=cupy`.
"""

from __future__ import annotations

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.sequences import Sequences

SITES = ("attention", "attention_output", "ffn_output")

_LEVELS = 256
_ROUNDS = 7
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_WORD = 0xFFFFFFFF


@dataclass(frozen=True, slots=True)
class Dropout:
    """One use of dropout.

    `key` is a number, or an int64 buffer of one element, which a CUDA graph can change between replays.
    `sequences` gives the rows of a [tokens, width] tensor their coordinates; without it they form one
    sequence. Attention takes coordinates from its own arguments.
    """

    probability: float
    key: int | Buffer
    site: int = 0
    sequences: Sequences | None = None

    def host_key(self) -> int:
        return self.key if isinstance(self.key, int) else int(self.key.array().item())


def site(layer: int, name: str) -> int:
    """The number of one of a layer's three `SITES`."""
    return layer * len(SITES) + SITES.index(name)


def threshold(probability: float) -> int:
    """How many of the 256 equally likely draws are dropped. The real rate is within 1/512 of the asked."""
    if not 0 <= probability <= 1:
        raise ValueError(f"a dropout probability must lie between 0 and 1, not {probability}")
    return round(probability * _LEVELS)


def keep_scale(probability: float) -> float:
    """The factor on kept elements: the inverse of the real keep rate, or 0 if nothing is kept."""
    kept = _LEVELS - threshold(probability)
    return _LEVELS / kept if kept else 0.0


def philox(key: int, counter: tuple[Any, ...], xp: ModuleType = np, rounds: int = _ROUNDS) -> list[Any]:
    """Four 32-bit words, held in uint64 arrays, for the four words of `counter`, which broadcast."""
    a, b, c, d = xp.broadcast_arrays(*(xp.asarray(word, dtype=xp.uint64) for word in counter))
    word, half = np.uint64(_WORD), np.uint64(32)
    for index in range(rounds):
        low_key = np.uint64((key + index * _KEY_STEPS[0]) & _WORD)
        high_key = np.uint64(((key >> 32) + index * _KEY_STEPS[1]) & _WORD)
        first, second = a * np.uint64(_MULTIPLIERS[0]), c * np.uint64(_MULTIPLIERS[1])
        a, b, c, d = (
            (second >> half) ^ b ^ low_key,
            second & word,
            (first >> half) ^ d ^ high_key,
            first & word,
        )
    return [a, b, c, d]


def hidden_keep(
    key: int, site: int, probability: float, sequence: int, length: int, width: int, xp: ModuleType = np
) -> Any:
    """Which elements of one sequence's [length, width] activations are kept.

    The counter (feature // 16, position, sequence, site) gives 16 bytes, one for each feature.
    """
    groups = -(-width // 16)
    words = philox(key, (xp.arange(groups), xp.arange(length)[:, None], sequence, site), xp)
    draws = xp.stack(words, axis=-1).astype(xp.uint32).view(xp.uint8).reshape(length, groups * 16)
    return draws[:, :width].astype(xp.int16) >= threshold(probability)


def attention_keep(
    key: int,
    site: int,
    probability: float,
    sequence: int,
    heads: int,
    queries: int,
    keys: int,
    xp: ModuleType = np,
) -> Any:
    """Which of one sequence's [heads, queries, keys] probabilities are kept.

    The layout follows the tensor cores: one thread holds 32 elements of a block of 16 queries and 64 keys,
    and decides them together. Eight words hold one bit each of its 32 draws, the lowest bit first.
    Each head gets a seed from the key, and those words come from the seed under a zero key, which
    leaves the kernels no key schedule to keep in registers.
    """
    query_blocks, key_blocks = -(-queries // 16), -(-keys // 64)
    seed = philox(key, (xp.arange(heads)[:, None, None], _WORD, sequence, site), xp)
    row = xp.arange(query_blocks * 8, dtype=xp.uint64)[:, None]
    column = xp.arange(key_blocks * 4, dtype=xp.uint64)

    limit = threshold(probability)
    kept = xp.full((heads, len(row), len(column)), _WORD if limit < _LEVELS else 0, xp.uint64)
    for call in range(2 if limit < _LEVELS else 0):
        draw = column * np.uint64(2) + np.uint64(call)
        planes = philox(0, (seed[0] ^ row, seed[1], seed[2] ^ draw, seed[3]), xp)
        for bit, plane in enumerate(planes, start=4 * call):
            kept = kept & plane if limit >> bit & 1 else kept | plane

    # Byte 2 * h + e, bit 7 - j of thread (g, t)'s word is query 8 * h + g and key 8 * j + 2 * t + e.
    bits = xp.unpackbits(kept.astype(xp.uint32).view(xp.uint8).ravel())
    bits = bits.reshape(heads, query_blocks, 8, key_blocks, 4, 2, 2, 8).transpose(0, 1, 5, 2, 3, 7, 4, 6)
    return bits.reshape(heads, query_blocks * 16, key_blocks * 64)[:, :queries, :keys].astype(bool)
