import dataclasses

import numpy as np
import pytest

from bert_parity.kernels import ops
from bert_parity.kernels.core.indices import RowSource, TokenIds
from bert_parity.kernels.core.views import broadcast, narrow, permute, select

PAD = 1


@pytest.mark.parametrize(("batch", "length"), [(1, 1), (3, 32), (37, 150), (400, 5), (2, 3000)])
@pytest.mark.parametrize("positions", ["columns", "counted", "given"])
def test_index_tokens_small_enough_for_the_sanitizer(rig, batch, length, positions):
    words, types = rig.random.integers(0, 6, (2, batch, length))
    given, mask = rig.random.integers(0, 200, (1, length)), rig.random.integers(0, 3, (batch, length))
    words[-1, -1] = 2**32 + 1  # Outside the table, although its low half is not.
    counted = words != PAD
    expected = {"columns": np.arange(length), "counted": counted.cumsum(1) * counted + PAD, "given": given}
    ids = TokenIds(
        rig.put(words),
        permute(rig.put(types.T.copy(), "int32"), 1, 0),
        broadcast(rig.put(given), words.shape) if positions == "given" else None,
        (6, 5, 3100),
        PAD if positions == "counted" else None,
    )
    index, lookups = ops.index_tokens(rig.ctx, ids, rig.put(mask))
    columns = np.where(words < 6, words, -1), np.where(types < 5, types, -1), expected[positions], 0
    wanted = np.stack(np.broadcast_arrays(*columns), axis=-1)
    packed = np.vstack([wanted[mask != 0], np.zeros(((mask == 0).sum(), 4))])
    np.testing.assert_array_equal(rig.get(lookups), packed)
    counts = [(mask != 0).sum(), (wanted < 0).any(-1).sum(), (mask[:, 0] == 0).sum()]
    np.testing.assert_array_equal(rig.get(index.counts)[[0, 4, 5]], counts)
    np.testing.assert_array_equal(rig.get(index.to_packed)[: counts[0]], np.flatnonzero(mask))
    for rows in (counts[0] // 2, mask.size + 3):  # Guard bands would show a write beyond them.
        room = dataclasses.replace(index, to_packed=rig.ctx.empty((rows,), "int32"))
        ops.index_tokens(rig.ctx, ids, rig.put(mask), (room, cut := rig.ctx.empty((rows, 4), "int32")))
        np.testing.assert_array_equal(rig.get(cut), np.vstack([packed, np.zeros((3, 4))])[:rows])
        np.testing.assert_array_equal(rig.get(room.to_packed), [*np.flatnonzero(mask), *[-1] * rows][:rows])
        np.testing.assert_array_equal(rig.get(room.counts)[[0, 4, 5]], counts)
    unmasked, _ = ops.index_tokens(rig.ctx, ids, None)
    np.testing.assert_array_equal(rig.get(unmasked.offsets), np.arange(batch + 1) * length)


@pytest.mark.parametrize("width", [26, 384, 1032])
def test_embed(rig, dtype, width):
    buffers, tables = zip(*(rig.normal(dtype, rows, width) for rows in (50, 2, 9)), strict=True)
    lookups = rig.random.integers(0, [50, 2, 9, 1], (70, 4))
    expected = sum(table[lookups[:, column]] for column, table in enumerate(tables))
    lookups[0, 0], lookups[1, 2] = -1, 9
    out = rig.get(ops.embed(rig.ctx, rig.put(lookups, "int32"), *buffers))
    assert np.isnan(out[:2]).all()
    rig.assert_close(out[2:], expected[2:], dtype=dtype)


@pytest.mark.parametrize(
    ("rows", "count", "width"), [(0, 3, 8), (1, 1, 26), (700, 2, 1100), (300, 5, 1032), (1500, 900, 64)]
)
def test_sum_by_id_small_enough_for_the_sanitizer(rig, dtype, rows, count, width):
    (x, values), ids = rig.normal(dtype, rows, width), rig.random.integers(-1, count + 1, (rows, 4))
    expected = np.zeros((count + 2, width))
    np.add.at(expected, ids[:, 2], values)
    expected[1] = 0
    column = select(permute(rig.put(ids, "int32"), 1, 0), 2)
    rig.assert_close(ops.sum_by_id(rig.ctx, x, column, count, "float32", skipped=1), expected[:count])
    for narrower in ("float16", "bfloat16"):
        rig.assert_close(ops.sum_by_id(rig.ctx, x, column, count, narrower, skipped=1), expected[:count])


@pytest.mark.parametrize("width", [3, 8, 600])
def test_copy_rows_serves_many_unaligned_copies_and_fills_what_is_missing(rig, width):
    x, values = rig.normal("float16", 6, width)
    outs = [narrow(rig.allocate((9, width), "float16"), 0, 1, 8) for _ in range(14)]
    key, index = rig.allocate((1, 1), "int64"), rig.put([5, -1, 6, 0], "int32")
    sources = [*[RowSource(x), RowSource(x, index)] * 7, RowSource(None, fill=2**62 + 2**33 + 2**17 + 1)]
    ops.copy_rows(rig.ctx, sources, [*outs, key])
    padded = np.concatenate([values, np.zeros((1, width))])
    for out, rows in zip(outs, [[0, 1, 2, 3, 4, 5, 6, 6], [5, 6, 6, 0, 6, 6, 6, 6]] * 7, strict=True):
        np.testing.assert_array_equal(rig.get(out), padded[rows])
    assert rig.ctx.download(key).item() == 2**62 + 2**33 + 2**17 + 1
