"""Launches product_hopper.cu, with a tiling chosen by rule. Every tiling gives the same bits."""

from __future__ import annotations

import functools
from ctypes import Structure
from typing import NamedTuple

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.cuda.launch.arguments import EPILOGUE, address, ceil_div
from bert_parity.kernels.cuda.launch.compiler import Program, program
from bert_parity.kernels.cuda.launch.runtime import Kernel, Queue
from bert_parity.kernels.cuda.launch.structs import (
    INT,
    POINTER,
    fields_of,
    struct,
)
from bert_parity.kernels.cuda.launch.tensor_map import BOX, TENSOR_MAP, matrix_map

_PARAMETERS = struct(
    "Parameters",
    a=TENSOR_MAP,
    b=TENSOR_MAP,
    epilogue=EPILOGUE,
    **fields_of(POINTER, "bias", "real_rows"),
    **fields_of(INT, "steps", "whole_tiles", "items", "across"),
    stride=INT * 2,
)
_HALVED_COLUMNS = 256  # tiles this wide can be cut in two


class _Tiling(NamedTuple):
    rows: int
    columns: int
    stages: int
    blocks: int
    """Blocks in a cluster, whose tiles lie one above the other."""
    step: float
    """Microseconds for 64 of a tile's depth on a busy H200. Only the ratios matter."""
    tail: float
    """Microseconds from launch to end, beside the steps."""

    def kernel(self, source: Program) -> Kernel:
        staging = self.rows // 2 * (2 * self.columns + 16)
        shared = 2 * self.stages * (self.rows + self.columns) * BOX + staging + 256
        # Two consumer warpgroups take over the registers of a third, of which one thread fetches.
        threads = 384 if self.rows == 128 else 160
        return Kernel(source, f"product_{self.rows}x{self.columns}", threads, shared, starts_early=True)


_TILINGS = (
    _Tiling(128, 256, stages=4, blocks=2, step=0.66, tail=5.0),
    _Tiling(128, 192, stages=4, blocks=1, step=0.54, tail=4.0),
    _Tiling(128, 128, stages=6, blocks=1, step=0.38, tail=3.5),
    _Tiling(64, 128, stages=8, blocks=1, step=0.24, tail=3.0),
    _Tiling(64, 64, stages=12, blocks=1, step=0.16, tail=2.7),
)
_HALF_TILE = 0.55


class _Schedule(NamedTuple):
    time: float
    tiling: _Tiling
    blocks: int
    whole_tiles: int
    items: int


def _schedule_with(tiling: _Tiling, rows: int, columns: int, depth: int, processors: int) -> _Schedule:
    tiles = ceil_div(rows, tiling.rows * tiling.blocks) * ceil_div(columns, tiling.columns)
    clusters = processors // tiling.blocks
    waves, last_wave = divmod(tiles, clusters)
    halved = last_wave if tiling.columns == _HALVED_COLUMNS and 2 * last_wave <= clusters else 0
    steps = (waves + (_HALF_TILE if halved else last_wave > 0)) * ceil_div(depth, BOX)
    items = tiles + halved
    blocks = min(items, clusters) * tiling.blocks
    return _Schedule(steps * tiling.step + tiling.tail, tiling, blocks, tiles - halved, items)


@functools.lru_cache(maxsize=4096)
def _schedule(rows: int, columns: int, depth: int, processors: int, grain: int) -> _Schedule:
    """The fastest whose tiles are a multiple of `grain` wide."""
    tilings = (tiling for tiling in _TILINGS if tiling.columns % grain == 0)
    return min(_schedule_with(tiling, rows, columns, depth, processors) for tiling in tilings)


def launch(
    queue: Queue, macros: dict[str, int], a: Buffer, b: Buffer, bias: Buffer | None, epilogue: Structure
) -> None:
    (rows, depth), columns, grain = a.shape, epilogue.columns, BOX
    if macros["GATED"] and not macros["DERIVATIVE"]:  # A box of gates and a box of ups, in turn.
        columns, grain = 2 * BOX * ceil_div(columns, BOX), 2 * BOX
    schedule = _schedule(rows, columns, depth, queue.card.processors, grain)
    across = ceil_div(columns, schedule.tiling.columns)
    down, along = divmod(schedule.blocks // schedule.tiling.blocks, across)
    # Within one wave, skipping tiles would save less time than reading the count takes.
    spare = queue.spare_rows if schedule.items * schedule.tiling.blocks > schedule.blocks else None
    parameters = _PARAMETERS(
        a=matrix_map(queue, a),
        b=matrix_map(queue, b),
        epilogue=epilogue,
        bias=address(bias),
        real_rows=spare.first.pointer if spare and spare.total == rows else 0,
        steps=ceil_div(depth, BOX),
        whole_tiles=schedule.whole_tiles,
        items=schedule.items,
        across=across,
        stride=(along, down),
    )
    kernel = schedule.tiling.kernel(program("product_hopper", _PARAMETERS, **macros))
    queue.launch(kernel, schedule.blocks, parameters)
