import itertools

import numpy as np
import pytest

from bert_parity.kernels import ops
from bert_parity.kernels.core.buffer import NUMPY_DTYPES, Buffer
from bert_parity.kernels.core.sequences import TILE_ROWS


@pytest.mark.parametrize("mask_dtype", NUMPY_DTYPES)
def test_unpad_and_pad_with_holes(rig, mask_dtype):
    keep = rig.random.random((37, 45)) < 0.6
    keep[3] = False
    index = ops.index_mask(rig.ctx, rig.put(keep, mask_dtype))
    np.testing.assert_array_equal(rig.get(index.offsets), np.cumsum([0, *keep.sum(axis=1)]))
    np.testing.assert_array_equal(rig.get(index.counts), [keep.sum(), keep.sum(), 0, 0])
    for width in (7, 1032):
        x, x64 = rig.normal("float16", keep.size, width)
        packed = ops.gather_rows(rig.ctx, x, index.to_packed, int(keep.sum()) + 2)
        np.testing.assert_array_equal(rig.get(packed), np.vstack([x64[keep.ravel()], np.zeros((2, width))]))
        padded = ops.gather_rows(rig.ctx, packed, index.to_padded)
        np.testing.assert_array_equal(rig.get(padded), x64 * keep.reshape(-1, 1))


@pytest.mark.parametrize("additive", [True, None])
def test_additive_mask_keeps_its_zeros(rig, additive):
    index = ops.index_mask(rig.ctx, rig.put([[0, -1e4, 0], [-np.inf, 0, -0.5]], "float32"), additive)
    np.testing.assert_array_equal(rig.get(index.to_padded), [0, -1, 1, -1, 2, -1])
    np.testing.assert_array_equal(rig.get(index.counts), [3, 0, 2, 1])


@pytest.mark.parametrize("source_dtype", NUMPY_DTYPES)
def test_convert_reads_strided_views_of_any_dtype(rig, dtype, source_dtype):
    base = rig.put(rig.random.uniform(0, 100, (5, 6, 7)), source_dtype)
    expected = rig.ctx.download(base).astype(np.float32).astype(NUMPY_DTYPES[dtype]).astype(np.float64)
    np.testing.assert_array_equal(rig.get(ops.convert(rig.ctx, base, dtype)), expected)
    view = Buffer(base.pointer + base.itemsize, (3, 5, 6), source_dtype, base, base.device, (2, 42, 7))
    np.testing.assert_array_equal(
        rig.get(ops.convert(rig.ctx, view, dtype)), expected.transpose(2, 0, 1)[1::2]
    )


@pytest.mark.parametrize("count", [2, 12, 13, 30])
def test_convert_all_gives_each_array_what_convert_would(rig, count):
    sizes = [3000, 0, 1, 1024, 1025, *rig.random.integers(0, 5000, 25).tolist()][:count]
    kinds = itertools.cycle(["float32", "float32", "bfloat16", "float16"])
    sources = [rig.normal(next(kinds), size)[0] for size in sizes]
    for source, result in zip(sources, ops.convert_all(rig.ctx, sources, "float16"), strict=True):
        assert (result is source) == (source.dtype == "float16")
        assert rig.bits(result) == rig.get(source).astype(np.float16).tobytes()


def test_convert_copies_nothing_that_is_ready(rig):
    x, _ = rig.normal("float16", 4, 8)
    assert ops.convert(rig.ctx, x, "float16") is x


def test_int64_offsets_plan_like_int32(rig):
    plans = [
        ops.plan_sequences(rig.ctx, rig.put([0, 200, 200, 333], kind), 340) for kind in ("int32", "int64")
    ]
    assert rig.bits(plans[0].table) == rig.bits(plans[1].table)
    assert rig.bits(ops.uniform_sequences(rig.ctx, 3, 130).table) == rig.bits(rig.plan([130] * 3).table)


def test_plan_lists_every_tile_longest_first(gpu_rig):
    lengths = [*gpu_rig.random.integers(0, 700, 150).tolist(), 5]
    sequences = gpu_rig.plan(lengths[:-1], spare=lengths[-1])
    table, starts = gpu_rig.ctx.download(sequences.table), np.cumsum([0, *lengths])
    tiles = table[: 4 * sequences.tile_count].reshape(-1, 4)
    expected = [[i, at, starts[i], n] for i, n in enumerate(lengths) for at in range(0, n, TILE_ROWS)]
    assert sorted(tiles[tiles[:, 3] > 0].tolist()) == expected
    assert (np.diff(-(-tiles[:, 3] // 64)) <= 0).all()
    order = table[4 * sequences.tile_count :][: 4 * sequences.count].reshape(-1, 4)
    firsts = [tile for tile in tiles.tolist() if tile[1] == 0 < tile[3] and tile[0] < sequences.count]
    assert order[order[:, 3] > 0].tolist() == firsts
    coordinates = table[4 * (sequences.tile_count + sequences.count) :][: 2 * sequences.rows].reshape(-1, 2)
    assert coordinates.tolist() == [[i, at] for i, n in enumerate(lengths) for at in range(n)]


def test_bad_offsets_on_a_device_are_clamped(gpu_rig):
    sequences = ops.plan_sequences(gpu_rig.ctx, gpu_rig.put([3, -5, 9, 4, 2**40, 1], "int64"), 20)
    assert gpu_rig.ctx.download(sequences.table)[-7:].tolist() == [0, 0, 9, 9, 20, 20, 20]
