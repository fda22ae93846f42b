"""Attention with a window, a relative bias or rotary positions, against float64."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from bert_parity.kernels import ops
from bert_parity.kernels.core.buffer import split_heads
from bert_parity.kernels.core.dropout import Dropout, attention_keep, keep_scale
from bert_parity.kernels.core.positions import RelativeBias, rotary_frequencies
from bert_parity.kernels.core.sequences import bucket
from bert_parity.kernels.cuda.attention import attention as launcher

KEY, SITE, THETA, HEADS = 2**61 + 7, 4, 1000.0, 3
STARTS = (*range(9), 12, 16, 23, 32, 46, 64, 91)


def contiguous(*lengths):
    return [np.arange(length) for length in lengths]


def with_gaps(rig, *lengths):
    """Each sequence's columns. The first has no gaps, and the last has one wider than any window."""
    columns = [np.cumsum(1 + (rig.random.random(length) < 0.2) * 3) for length in lengths]
    columns[-1][len(columns[-1]) // 2 :] += 500
    return [np.arange(lengths[0]) + 7, *columns[1:]]


def plan(rig, columns, spare=0):
    sequences = rig.plan([len(own) for own in columns], spare)
    if all(np.array_equal(own, np.arange(len(own))) for own in columns):
        return sequences
    origins = [own + 10000 * index for index, own in enumerate(columns)]
    return replace(sequences, origins=rig.put(np.concatenate([*origins, [-1] * spare]), "int32"))


def turn(heads, columns, sign=1):
    """[rows, heads, size], as complex numbers times a phase."""
    half = heads.shape[2] // 2
    positions = np.concatenate([own - own[:1].sum() for own in columns])
    phases = np.exp(sign * 1j * positions[:, None, None] * THETA ** (-np.arange(half) / half))
    turned = (heads[..., :half] + 1j * heads[..., half:]) * phases
    return np.concatenate([turned.real, turned.imag], axis=2)


def reference(qkv, d_out, columns, window, table, mask, rate):
    """The context, the gradients of [rows, 3, heads, size] `qkv` and of the table, and the latter's terms."""
    context, d_qkv, scale = np.zeros_like(d_out), np.zeros_like(qkv), qkv.shape[3] ** -0.5
    d_table, squares = np.zeros((2, 2 * len(STARTS), HEADS))
    starts = np.cumsum([0, *map(len, columns)])
    for (index, own), head in itertools.product(enumerate(columns), range(HEADS)):
        if not len(own):
            continue
        rows, ahead = slice(*starts[index : index + 2]), own[None] - own[:, None]
        (q, k, v), d = qkv[rows, :, head].swapaxes(0, 1), d_out[rows, head]
        scores = q @ k.T * scale + (0 if mask is None else mask[index, 0, 0, : len(own)])
        if table is not None:
            buckets = sum(abs(ahead) >= start for start in STARTS[1:]) + 16 * (ahead > 0)
            scores += table[buckets, head]
        if window is not None:
            scores[abs(ahead) > window] = -np.inf
        p = np.exp(scores - scores.max(axis=1, keepdims=True))
        p /= p.sum(axis=1, keepdims=True)
        kept = attention_keep(KEY, SITE, rate, index, HEADS, *p.shape)[head] * keep_scale(rate) if rate else 1
        d_p = d @ v.T * kept
        d_scores = p * (d_p - (p * d_p).sum(axis=1, keepdims=True))
        context[rows, head] = (p * kept) @ v
        d_qkv[rows, :, head] = np.stack([d_scores @ k * scale, d_scores.T @ q * scale, (p * kept).T @ d], 1)
        if table is not None:
            np.add.at(d_table[:, head], buckets, d_scores)
            np.add.at(squares[:, head], buckets, (p * d_p) ** 2)
    return context, d_qkv, d_table, np.sqrt(squares.mean())


def run(rig, dtype, qkv, d_out, sequences, rotary=False, **options):
    rows, size = len(qkv), qkv.shape[3]
    packed, upstream = rig.put(qkv.reshape(rows, -1), dtype), rig.put(d_out.reshape(rows, -1), dtype)
    inputs, d_qkv = (*split_heads(packed, HEADS, 3), sequences), rig.allocate(packed.shape, dtype)
    context, statistics = ops.attention(rig.ctx, *inputs, **options)
    options["rotation"] = (
        ops.plan_rotation(rig.ctx, sequences, rotary_frequencies(size, THETA), dtype) if rotary else None
    )
    into = split_heads(d_qkv, HEADS, 3)
    d_table = ops.attention_gradient(rig.ctx, upstream, context, statistics, *inputs, into=into, **options)
    return rig.get(context).reshape(d_out.shape), rig.get(d_qkv).reshape(qkv.shape), d_table


def check(rig, dtype, columns, size=64, window=None, biased=False, rotary=False, masked=False, rate=0.0):
    rows, longest = sum(map(len, columns)), max(map(len, columns))
    qkv, d_out = rig.normal(dtype, rows, 3, HEADS, size)[1], rig.normal(dtype, rows, HEADS, size)[1]
    table, exact_table = rig.normal("float32", 2 * len(STARTS), HEADS) if biased else (None, None)
    mask, exact_mask = rig.normal("float32", len(columns), 1, 1, longest) if masked else (None, None)
    options = {"mask": mask, "dropout": Dropout(rate, KEY, SITE), "window": window}
    bias = table and RelativeBias(table, STARTS)
    context, d_qkv, d_table = run(rig, dtype, qkv, d_out, plan(rig, columns), rotary, bias=bias, **options)
    exact, d_exact, d_exact_table, terms = reference(
        qkv, d_out, columns, window, exact_table, exact_mask, rate
    )
    roundings = 4
    if rotary:
        for part in (0, 1):
            d_exact[:, part] = turn(d_exact[:, part], columns, -1)
        roundings += (dtype == "float32") * columns[-1][-1] / 8  # Its angles are float32 too.
    ends = np.cumsum(list(map(len, columns)))
    for actual, expected in (
        (context, exact),
        *zip(d_qkv.swapaxes(0, 1), d_exact.swapaxes(0, 1), strict=True),
    ):
        for part, wanted in zip(np.split(actual, ends), np.split(expected, ends), strict=True):
            seen = len(part) if window is None else min(len(part), 2 * window + 1)
            rig.assert_close(part, wanted, roundings, dtype, floor=max(seen, 1) ** -0.5)
    if biased:
        rig.assert_close(d_table, d_exact_table, roundings, dtype, floor=terms)


def lengths(rig):
    return [0, 1, 63, 64, 65, 128, 129, 193, 257, 700] if rig.on_gpu else [0, 1, 65, 140]


@pytest.mark.parametrize("rate", [0.0, 0.1])
def test_windows_on_either_side_of_a_tile(rig, dtype, rate):
    for window in (0, 5, 63, 64, 65, 200, 2**40):
        check(rig, dtype, contiguous(*lengths(rig)), window=window, rate=rate)


@pytest.mark.parametrize("rate", [0.0, 0.1])
def test_relative_bias(rig, dtype, rate):
    check(rig, dtype, contiguous(*lengths(rig)), biased=True, rate=rate)
    check(rig, dtype, with_gaps(rig, 70, 3, 300, 130), biased=True, rate=rate)


@pytest.mark.parametrize("fused", [False, True])
def test_gradients_turn_back(rig, dtype, fused, monkeypatch):
    monkeypatch.setattr(launcher, "_fills_the_card", lambda *_: fused)
    check(rig, dtype, contiguous(*lengths(rig)), rotary=True)
    check(rig, dtype, with_gaps(rig, 70, 3, 300), rotary=True)


def test_a_window_counts_the_gaps(rig, dtype):
    for window in (2, 64):
        check(rig, dtype, with_gaps(rig, 200, 3, 300, 130), window=window, rotary=True)


@pytest.mark.parametrize(("size", "masked"), [(8, False), (26, False), (32, False), (64, True), (128, False)])
def test_everything_at_once(rig, size, masked):
    options = {"window": 70, "biased": True, "rotary": True, "masked": masked, "rate": 0.1}
    check(rig, "float16", with_gaps(rig, 300, 3, 140), size, **options)


def test_length_8192(gpu_rig):
    check(gpu_rig, "bfloat16", contiguous(8192, 5), window=64, rotary=True)


def test_many_sequences(gpu_rig):
    """More work than the persistent kernel has blocks, so each one's ring of stages goes round."""
    columns = contiguous(*gpu_rig.random.integers(0, 513, 120))
    check(gpu_rig, "bfloat16", columns, window=64, rotary=True)
    check(gpu_rig, "bfloat16", columns, biased=True)


def test_very_negative_scores_after_a_hidden_tile(rig):
    qkv, d_out = rig.normal("float16", 200, 3, HEADS, 64)[1], rig.normal("float16", 200, HEADS, 64)[1]
    qkv[:, 0, :, 0], qkv[:, 1, :, 0] = 32, -32
    context = run(rig, "float16", qkv, d_out, plan(rig, contiguous(200)), window=5)[0]
    rig.assert_close(context, reference(qkv, d_out, contiguous(200), 5, None, None, 0.0)[0], 3, "float16")


def test_the_bias_gradient_repeats_whatever_the_spare_rows_hold(rig):
    columns = contiguous(300, 70, 0, 201)
    qkv, d_out = rig.normal("float16", 640, 3, HEADS, 64)[1], rig.normal("float16", 640, HEADS, 64)[1]
    qkv[571:] = d_out[571:] = np.nan
    bias, found = RelativeBias(rig.normal("float32", 32, HEADS)[0], STARTS), set()
    for rows in (571, 571, bucket(571)):
        sequences = plan(rig, columns, rows - 571)
        found.add(rig.bits(run(rig, "float16", qkv[:rows], d_out[:rows], sequences, bias=bias)[2]))
    assert len(found) == 1 and np.isfinite(np.frombuffer(found.pop(), np.float32)).all()


@pytest.mark.parametrize("size", [16, 26, 64, 128])
def test_the_product_rotates_queries_and_keys(rig, dtype, size):
    for counts in (
        ([70, 3, 30], [900, 2100, 1800], [500] * 41) if rig.on_gpu and size == 64 else ([70, 3, 30],)
    ):
        columns, rows, width = with_gaps(rig, *counts), sum(counts), 4 * size
        (x, a), (weight, b) = rig.normal(dtype, rows, 72), rig.normal(dtype, 3 * width, 72, scale=0.1)
        bias, c = rig.normal(dtype, 3 * width)
        rotation = ops.plan_rotation(rig.ctx, plan(rig, columns), rotary_frequencies(size, THETA), dtype)
        out = ops.rotary_linear(rig.ctx, x, weight, bias, rotation, 2 * width)
        expected = (a @ b.T + c).reshape(rows, 12, size)
        expected[:, :8] = turn(expected[:, :8], columns)
        rig.assert_close(out, expected.reshape(rows, -1), 2 + (dtype == "float32") * columns[-1][-1] / 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": -1}, "must not be negative"),
        ({"starts": (1, 2)}, "rise from 0"),
        ({"starts": tuple(range(17))}, "up to 16 buckets"),
        ({"starts": (0, 1, 2)}, r"relative bias has shape \[4, 3\], expected \[6, 3\]"),
    ],
)
def test_refusals(host_rig, options, message):
    heads = split_heads(host_rig.normal("float32", 5, 72)[0], HEADS, 3)
    bias = RelativeBias(host_rig.normal("float32", 4, HEADS)[0], options.get("starts", (0, 1)))
    with pytest.raises(ValueError, match=message):
        ops.attention(host_rig.ctx, *heads, host_rig.plan([5]), window=options.get("window"), bias=bias)
