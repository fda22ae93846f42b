import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bert_parity.kernels import ops
from bert_parity.kernels.core.buffer import split_heads
from bert_parity.kernels.core.dropout import Dropout, attention_keep, keep_scale
from bert_parity.kernels.cuda.attention import attention as launcher

KEY, SITE = 2**61 + 7, 4
EDGES = [0, 1, 2, 15, 16, 17, 63, 64, 65, 127, 128, 129, 191, 192, 193, 255, 256, 257]


ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda fused", "cuda-portable")]


@pytest.fixture(params=["numpy", *ON_GPU])
def rig(request, open_rig, monkeypatch):
    """Hopper's fused backward is meant for large batches. Here it is made to take the small ones too."""
    backend, _, fused = request.param.partition(" ")
    monkeypatch.setattr(launcher, "_fills_the_card", lambda *_: bool(fused))
    yield from open_rig(backend)


def reference(q, k, v, d_out, query_lengths, key_lengths, mask, rate):
    """The context and three gradients, in float64, for [rows, heads, size] arrays."""
    results = [np.zeros_like(like) for like in (q, q, k, v)]
    query_starts, key_starts = np.cumsum([0, *query_lengths]), np.cumsum([0, *key_lengths])
    scale = q.shape[2] ** -0.5
    for index, (queries, keys) in enumerate(zip(query_lengths, key_lengths, strict=True)):
        if not queries or not keys:
            continue
        rows, columns = slice(*query_starts[index : index + 2]), slice(*key_starts[index : index + 2])
        a, b, c, d = (x.transpose(1, 0, 2) for x in (q[rows], k[columns], v[columns], d_out[rows]))
        scores = a @ b.swapaxes(1, 2) * scale
        if mask is not None:
            scores = scores + mask[index % len(mask), :, :queries, :keys]
        p = np.exp(scores - np.maximum(scores.max(axis=2, keepdims=True), -1e300))
        p /= np.maximum(p.sum(axis=2, keepdims=True), 1e-300)
        factors = (
            attention_keep(KEY, SITE, rate, index, len(a), queries, keys) * keep_scale(rate) if rate else 1
        )
        d_p = d @ c.swapaxes(1, 2) * factors
        d_scores = p * (d_p - (p * d_p).sum(axis=2, keepdims=True)) * scale
        parts = (p * factors) @ c, d_scores @ b, d_scores.swapaxes(1, 2) @ a, (p * factors).swapaxes(1, 2) @ d
        for result, where, part in zip(results, (rows, rows, columns, columns), parts, strict=True):
            result[where] = part.transpose(1, 0, 2)
    return results


def run(rig, dtype, arrays, query_lengths, key_lengths, mask=None, rate=0.0):
    """The ops' context and gradients. Keys and values share one buffer, interleaved as in apex."""
    q, k, v, d_out = arrays
    heads, width = q.shape[1], q.shape[1] * q.shape[2]
    queries = rig.plan(query_lengths, len(q) - sum(query_lengths))
    keys = queries if key_lengths == query_lengths else rig.plan(key_lengths, len(k) - sum(key_lengths))
    query, pairs = (
        rig.put(q.reshape(-1, width), dtype),
        rig.put(np.stack([k, v], 2).reshape(-1, 2 * width), dtype),
    )
    d_query, d_pairs = rig.allocate(query.shape, dtype), rig.allocate(pairs.shape, dtype)
    inputs = *split_heads(query, heads), *split_heads(pairs, heads, 2, interleaved=True), queries, keys
    into = *split_heads(d_query, heads), *split_heads(d_pairs, heads, 2, interleaved=True)
    options = {
        "mask": None if mask is None else rig.put(mask, "float32"),
        "dropout": Dropout(rate, KEY, SITE),
    }
    context, statistics = ops.attention(rig.ctx, *inputs, **options)
    upstream = rig.put(d_out.reshape(-1, width), dtype)
    ops.attention_gradient(rig.ctx, upstream, context, statistics, *inputs, into=into, **options)
    d_key, d_value = np.moveaxis(rig.get(d_pairs).reshape(len(k), heads, 2, q.shape[2]), 2, 0)
    return [rig.get(context).reshape(q.shape), rig.get(d_query).reshape(q.shape), d_key, d_value]


def draw(rig, dtype, query_rows, key_rows, heads=2, size=64, scale=1.0):
    return [
        rig.normal(dtype, rows, heads, size, scale=factor)[1]
        for rows, factor in ((query_rows, scale), (key_rows, scale), (key_rows, 1), (query_rows, 1))
    ]


def check(rig, dtype, query_lengths, key_lengths=None, mask=None, rate=0.0, roundings=3, **shape):
    key_lengths = key_lengths or query_lengths
    arrays = draw(rig, dtype, sum(query_lengths), sum(key_lengths), **shape)
    results = run(rig, dtype, arrays, query_lengths, key_lengths, mask, rate)
    for actual, expected in zip(
        results, reference(*arrays, query_lengths, key_lengths, mask, rate), strict=True
    ):
        assert np.isfinite(actual).all()
        # A short sequence's values are larger than a long one's, and so are its errors.
        lengths = query_lengths if len(actual) == sum(query_lengths) else key_lengths
        for part, exact in zip(*(np.split(x, np.cumsum(lengths)) for x in (actual, expected)), strict=True):
            rig.assert_close(
                part, exact, roundings, dtype, floor=shape.get("scale", 1) / max(len(part), 1) ** 0.5
            )


@pytest.mark.parametrize("rate", [0.0, 0.1])
@pytest.mark.parametrize("size", [32, 64, 128])
def test_lengths_on_either_side_of_every_tile_edge(rig, dtype, size, rate):
    check(rig, dtype, [*EDGES, 511, 512, 700] if rig.on_gpu else EDGES[:9], rate=rate, size=size)


@pytest.mark.parametrize("size", [8, 24, 26, 48, 80])
def test_other_head_sizes(rig, dtype, size):
    check(rig, dtype, [70, 3, 300], rate=0.1, size=size, heads=3)


@pytest.mark.parametrize("rate", [0.0, 0.75])
def test_separate_query_and_key_lengths(rig, dtype, rate):
    check(rig, dtype, [130, 0, 5, 64, 9], [7, 20, 0, 300, 129], rate=rate)


@pytest.mark.parametrize(
    ("shape", "size"), [((3, 2, 140, 150), 64), ((3, 1, 1, 150), 32), ((1, 1, 140, 150), 128)]
)
def test_additive_mask(rig, dtype, shape, size):
    mask = rig.random.standard_normal(shape).astype(np.float32)
    mask[rig.random.random(shape) < 0.3] = -np.inf
    mask[0, 0, -1, :70] = -1e4
    mask[-1, -1, 0] = -np.inf  # no visible key
    check(rig, dtype, [140, 3, 66], [150, 40, 65], mask=mask.astype(np.float64), rate=0.1, size=size)


def test_a_row_masked_by_the_lowest_float_is_uniform(rig):
    check(rig, "float16", [70], mask=np.full((1, 1, 1, 70), float(np.finfo(np.float32).min)), rate=0.1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_many_sequences_and_heads(gpu_rig, dtype):
    lengths = [512, 512, *gpu_rig.random.integers(0, 513, 22).tolist()]
    check(gpu_rig, dtype, lengths, rate=0.1, heads=12)


@pytest.mark.parametrize("rig", ON_GPU, indirect=True)
def test_length_8192(rig):
    check(rig, "float16", [8200, 5], rate=0.1, heads=1)


def test_very_negative_scores_beside_a_ragged_edge(rig):
    """A key past the end scores 0, far above the real ones, and must still count for nothing."""
    arrays = draw(rig, "float16", 70, 70)
    arrays[0][..., 0], arrays[1][..., 0] = 32, -32
    results, expected = run(rig, "float16", arrays, [70], [70]), reference(*arrays, [70], [70], None, 0.0)
    assert np.isfinite(results[1]).all()
    rig.assert_close(results[1][..., 1:], expected[1][..., 1:], 3, "float16")


@settings(max_examples=12, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.sampled_from(EDGES), st.sampled_from(EDGES)), min_size=1, max_size=4))
def test_any_mix_of_lengths(rig, pairs):
    check(rig, "float16", *map(list, zip(*pairs, strict=True)), rate=0.1)


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9, 1.0])
def test_dropout_has_the_defined_bits(rig, rate):
    """With flat attention and one-hot values, the context spells out the mask, and dV its transpose."""
    zeros, eye = np.zeros((190, 2, 64)), np.tile(np.eye(64)[:, None], (1, 2, 1))
    keep = attention_keep(KEY, SITE, rate, 1, 2, 190, 190)
    for first in (0, 64, 126):
        picker = zeros.copy()
        picker[first : first + 64] = eye
        context, _, _, d_value = run(
            rig, "float16", [zeros, zeros, picker, picker], [0, 190], [0, 190], rate=rate
        )
        np.testing.assert_array_equal(context.transpose(1, 0, 2) > 0, keep[:, :, first : first + 64])
        np.testing.assert_array_equal(d_value.transpose(1, 2, 0) > 0, keep[:, first : first + 64])


def test_spare_rows_and_neighbours_full_of_nan_do_not_leak(rig, dtype):
    arrays = draw(rig, dtype, 141, 141)
    expected = reference(*arrays, [2, 5, 70], [2, 5, 70], None, 0.0)
    for array in arrays:
        array[2:7] = array[77:] = np.nan
    real = np.r_[0:2, 7:77]
    for actual, exact in zip(run(rig, dtype, arrays, [2, 5, 70], [2, 5, 70]), expected, strict=True):
        rig.assert_close(actual[real], exact[real], 3, dtype)
        assert not actual[77:].any()
        assert np.isnan(actual[2:7]).all()


def test_one_key_each_with_large_inputs(rig):
    check(rig, "float16", [76, 34, 146], [1, 1, 1], scale=3.0)


def test_scores_that_keep_growing(rig, dtype):
    """Later keys dwarf the first tile's, so the running softmax must move its shift."""
    arrays = draw(rig, dtype, 400, 400)
    arrays[1] *= np.repeat([0.125, 1, 2, 8], 100)[:, None, None]
    expected = reference(*arrays, [400], [400], None, 0.1)
    for actual, exact in zip(run(rig, dtype, arrays, [400], [400], rate=0.1), expected, strict=True):
        rig.assert_close(actual, exact, 12, dtype)


def test_scores_near_the_float16_limit(rig):
    arrays = draw(rig, "float16", 200, 200, scale=128.0)
    results = run(rig, "float16", arrays, [200], [200])
    expected = reference(*arrays, [200], [200], None, 0.0)
    assert all(np.isfinite(result).all() for result in results)
    # float32 holds such a score to 0.004, and so a probability to 0.4%.
    for index in (0, 3):
        rig.assert_close(results[index], expected[index], 8, "float16")
