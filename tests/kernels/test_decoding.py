import numpy as np
import pytest

from bert_parity.kernels import ops

HEADS = 3
SIZES = [("float16", 64), ("bfloat16", 20), ("float32", 128), ("float16", 200)]


def attend(query, keys, values):
    """One sequence: [width], and [length, width] twice."""
    size = len(query) // HEADS
    scores = np.einsum("hd,khd->hk", query.reshape(HEADS, size), keys.reshape(-1, HEADS, size)) / size**0.5
    powers = np.exp(scores)
    weights = powers / np.maximum(powers.sum(axis=1, keepdims=True), 1e-300)
    return np.einsum("hk,khd->hd", weights, values.reshape(-1, HEADS, size)).ravel()


@pytest.mark.parametrize(("dtype", "size"), SIZES)
def test_steps_are_stored_and_attended_to(rig, dtype, size):
    width, position = HEADS * size, rig.ctx.empty((1,), "int32")
    for step in (0, 1, 69):
        qkv, rows = rig.normal(dtype, 2, 3 * width)
        values = rig.random.standard_normal((2, 2, 70, 2, width))
        values[:, :, step:] = np.nan
        cache = rig.put(values, dtype)
        expected = rig.get(cache)
        queries, expected[1, 0, step], expected[1, 1, step] = np.split(rows, 3, axis=1)
        ops.set_position(rig.ctx, position, step)
        out = ops.attend_to_steps(rig.ctx, qkv, HEADS, cache, 1, position)
        assert np.array_equal(rig.get(cache), expected, equal_nan=True)
        contexts = [attend(query, *expected[1, :, : step + 1, at]) for at, query in enumerate(queries)]
        rig.assert_close(out, np.stack(contexts), roundings=2)


@pytest.mark.parametrize(("dtype", "size"), SIZES)
def test_memory_is_read_up_to_each_length(rig, dtype, size):
    lengths, width = [131, 0, 1, 64, 17], HEADS * size
    query, rows = rig.normal(dtype, len(lengths), width)
    values = rig.random.standard_normal((2, 2, len(lengths), 140, width))
    for sequence, length in enumerate(lengths):
        values[:, :, sequence, length:] = np.nan
    cache = rig.put(values, dtype)
    out = ops.attend_to_memory(rig.ctx, query, HEADS, cache, 1, rig.put(lengths, "int32"), 131)
    stored = rig.get(cache)[1]
    expected = [attend(rows[at], *stored[:, at, :length]) for at, length in enumerate(lengths)]
    rig.assert_close(out, np.stack(expected), roundings=2)


def test_wild_lengths_and_positions_on_a_device_stay_inside_the_cache(gpu_rig):
    rig = gpu_rig
    query, _ = rig.normal("float16", 2, HEADS * 64)
    cache, _ = rig.normal("float16", 1, 2, 2, 9, HEADS * 64)
    wild, tame = (
        ops.attend_to_memory(rig.ctx, query, HEADS, cache, 0, rig.put(lengths, "int32"), 7)
        for lengths in ([2**31 - 1, -(2**31)], [7, 0])
    )
    assert rig.bits(wild) == rig.bits(tame)
    qkv, _ = rig.normal("float16", 9, 3 * HEADS * 64)
    for position in (2**31 - 1, -5):
        out = ops.attend_to_steps(rig.ctx, qkv, HEADS, cache, 0, rig.put([position], "int32"))
        assert np.isfinite(rig.get(out)).all()


def test_bad_lengths_on_the_host_are_refused(host_rig):
    rig = host_rig
    query, _ = rig.normal("float32", 2, HEADS * 4)
    cache, _ = rig.normal("float32", 1, 2, 2, 9, HEADS * 4)
    for lengths in ([8, 1], [-1, 1]):
        with pytest.raises(ValueError, match="between 0 and 7"):
            ops.attend_to_memory(rig.ctx, query, HEADS, cache, 0, rig.put(lengths, "int32"), 7)
    with pytest.raises(ValueError, match="no layer 1"):
        ops.attend_to_memory(rig.ctx, query, HEADS, cache, 1, rig.put([1, 1], "int32"), 7)
