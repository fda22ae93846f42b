"""Launches product_hopper.cu, with a tiling chosen by rule. Every tiling gives the same bits."""

from __future__ import annotations

import functools
import struct
from typing import NamedTuple

from bert_parity.kernels.buffer import Buffer
from bert_parity.kernels.cuda.arguments import address, ceil_div
from bert_parity.kernels.cuda.compiler import Program
from bert_parity.kernels.cuda.runtime import Kernel, Queue
from bert_parity.kernels.cuda.tensor_map import BOX, matrix_map

_TAIL = struct.Struct("=Q3i")
_PART_COLUMNS = 128


class _Tiling(NamedTuple):
    rows: int
    columns: int
    stages: int
    blocks: int
    """Blocks in a cluster, whose tiles lie one above the other."""
    cost: float
    """The time of one tile, relative to the largest."""

    def kernel(self, source: Program) -> Kernel:
        staging = self.rows * min(self.columns, _PART_COLUMNS)
        shared = 2 * (self.stages * (self.rows + self.columns) * BOX + staging) + 256
        warps = self.rows // 16 + (4 if self.columns > _PART_COLUMNS else 5)
        return Kernel(source, f"product_{self.rows}x{self.columns}", 32 * warps, shared)


_TILINGS = (
    _Tiling(128, 256, stages=4, blocks=2, cost=1.0),
    _Tiling(128, 128, stages=6, blocks=1, cost=0.6),
    _Tiling(64, 128, stages=8, blocks=1, cost=0.42),
    _Tiling(64, 64, stages=12, blocks=1, cost=0.28),
)
_HALF_TILE_COST = 0.57


class _Schedule(NamedTuple):
    time: float
    tiling: _Tiling
    blocks: int
    whole_tiles: int
    items: int


def _schedule_with(tiling: _Tiling, rows: int, columns: int, processors: int) -> _Schedule:
    tiles = ceil_div(rows, tiling.rows * tiling.blocks) * ceil_div(columns, tiling.columns)
    clusters = processors // tiling.blocks
    waves, last_wave = divmod(tiles, clusters)
    halved = last_wave if tiling.columns > _PART_COLUMNS and 2 * last_wave <= clusters else 0
    time = (waves + (_HALF_TILE_COST if halved else last_wave > 0)) * tiling.cost
    items = tiles + halved
    return _Schedule(time, tiling, min(items, clusters) * tiling.blocks, tiles - halved, items)


@functools.lru_cache(maxsize=4096)
def _schedule(rows: int, columns: int, processors: int) -> _Schedule:
    return min(_schedule_with(tiling, rows, columns, processors) for tiling in _TILINGS)


def launch(
    queue: Queue, source: Program, a: Buffer, b: Buffer, bias: Buffer | None, epilogue: bytes, columns: int
) -> None:
    rows, depth = a.shape
    schedule = _schedule(rows, columns, queue.card.processors)
    tail = _TAIL.pack(address(bias), depth, schedule.whole_tiles, schedule.items)
    parameters = matrix_map(queue, a) + matrix_map(queue, b) + epilogue + tail
    queue.launch(schedule.tiling.kernel(source), schedule.blocks, parameters)
