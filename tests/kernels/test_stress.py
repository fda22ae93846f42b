"""The whole layer on a GPU: repeats, streams, threads, staging and sizes past 32 bits."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from bert_parity.encoders.core.operation import Call
from bert_parity.encoders.layer.adapters import Adapters, AdapterSpec, bind_adapters
from bert_parity.encoders.layer.form import LayerForm
from bert_parity.encoders.layer.steps import (
    Layer,
    LayerBatch,
    LayerSpec,
    LayerWeights,
    layer_backward,
    layer_forward,
)
from bert_parity.kernels import ops
from bert_parity.kernels.backends import use_backend
from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer, split_heads
from bert_parity.kernels.core.positions import rotary_frequencies
from bert_parity.kernels.cuda.gemm import product_hopper
from bert_parity.kernels.cuda.launch.runtime import SpareRows

SPEC = LayerSpec(0, 4, "gelu_erf", 1e-12, 0.1, 0.1)
LENGTHS = [512, 0, 77, 300, 129, 448] * 6


def on_device(array):
    return Buffer(array.data.ptr, array.shape, array.dtype.name, array, 0)


def context_for(cupy, stream):
    """Memory comes from CuPy's pool, which keeps streams apart while `stream` is current."""
    return Context(lambda shape, dtype: on_device(cupy.empty(shape, dtype)), 0, stream.ptr)


def draw_layer(lengths=LENGTHS):
    random, (h, i) = np.random.default_rng(1), (256, 1024)
    shapes = [(3 * h, h), (3 * h,), (h, h), (h,), (h,), (h,), (i, h), (i,), (h, i), (h,), (h,), (h,)]
    arrays = [random.normal(0, shape[1] ** -0.5 if shape[1:] else 1, shape) for shape in shapes]
    arrays += [random.normal(size=(sum(lengths), h)) for _ in range(2)]
    return [array.astype(np.float16) for array in arrays] + [np.cumsum([0, *lengths])]


def step(ctx, buffers):
    *weights, x, d_out, offsets = buffers
    layer = Layer(SPEC, LayerWeights(*weights), LayerBatch(ops.plan_sequences(ctx, offsets, x.shape[0]), 11))
    out, saved = layer_forward(ctx, layer, x, save=True)
    d_x, d_weights, _ = layer_backward(ctx, layer, x, saved, d_out, dtypes=["float16"] * 12)
    return [out, d_x, *d_weights]


def step_with_every_option(ctx, buffers):
    """Once with a window and a relative bias, and once without, which may take the fused backward."""
    qkv, _, output, _, gain, _, gate_up, _, _, _, _, _, x, d_out, offsets = buffers
    down = Buffer(gate_up.pointer, (256, 512), "float16", gate_up.owner, gate_up.device)
    weights = LayerWeights(qkv, None, output, None, gain, None, gate_up, None, down, None, gain, None)
    origins = ctx.upload(np.arange(x.shape[0], dtype=np.int32) * 300 // 299)  # A gap here and there.
    sequences = replace(ops.plan_sequences(ctx, offsets, x.shape[0]), origins=origins)
    table = ctx.upload(np.linspace(-1, 1, 24, dtype=np.float16).reshape(6, 4))
    rotary, results = LayerForm("pre", "pre", gated=True, frequencies=rotary_frequencies(64, 1e4)), []
    for form, bias in ((rotary, None), (rotary._replace(window=64, bucket_starts=(0, 3, 91)), table)):
        layer = Layer(SPEC, weights, LayerBatch(sequences, 11, relative_bias=bias), form)
        out, saved = layer_forward(ctx, layer, x, save=True)
        found = layer_backward(ctx, layer, x, saved, d_out, dtypes=["float16", None] * 6)
        results += filter(None, [out, found.x, *found.weights, found.relative_bias])
    return results


def step_with_adapters(ctx, buffers):
    """Of rank 8 on the value, and of rank 3, which is padded, on the last product."""
    *weights, x, d_out, offsets = buffers
    sequences, random = ops.plan_sequences(ctx, offsets, x.shape[0]), np.random.default_rng(2)
    shapes = (8, 256), (256, 8), (3, 1024), (256, 3)
    tensors = [ctx.upload(random.normal(0, 0.05, shape).astype(np.float16)) for shape in shapes]
    specs = AdapterSpec("qkv", 512, 2.0, 0.1), AdapterSpec("ffn_out", 0, 0.5, 0.0)
    adapters = Adapters(ctx, bind_adapters(Call(ctx, 11), 0, sequences, specs, tensors), ["float16"] * 4)
    layer = Layer(SPEC, LayerWeights(*weights), LayerBatch(sequences, 11))
    out, saved = layer_forward(ctx, layer, x, save=True, adapters=adapters)
    found = layer_backward(ctx, layer, x, saved, d_out, dtypes=[None] * 12, adapters=adapters)
    return [out, found.x, *adapters.gradients]


def joined(cupy, results):
    return cupy.concatenate([result.owner.ravel() for result in results]).view(np.uint16)


def test_a_thousand_repeats_give_the_same_bits_in_the_same_memory(gpu_rig):
    cupy = gpu_rig.xp
    ctx, pool = context_for(cupy, cupy.cuda.Stream.null), cupy.get_default_memory_pool()
    buffers = [ctx.upload(array) for array in draw_layer()]
    first, differing = joined(cupy, step(ctx, buffers)), cupy.zeros((), np.int64)
    for repeat in range(1000):
        differing += (joined(cupy, step(ctx, buffers)) != first).sum()
        if repeat == 10:
            used = pool.used_bytes()
    assert pool.used_bytes() <= used
    assert int(differing) == 0 and bool(cupy.isfinite(first.view(np.float16)).all())


def test_two_threads_on_two_streams(gpu_rig):
    cupy, buffers = gpu_rig.xp, [gpu_rig.put(array) for array in draw_layer()]
    expected = b"".join(map(gpu_rig.bits, step(gpu_rig.ctx, buffers)))

    def work(_):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            results = [joined(cupy, step(context_for(cupy, stream), buffers)) for _ in range(20)]
            return {result.get().tobytes() for result in results}

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(work, range(2))) == [{expected}] * 2


def test_staged_host_tensors_give_the_same_bits(gpu_rig):
    arrays, staged = draw_layer(), Context()
    assert staged.backend == f"{gpu_rig.ctx.backend}-staged"
    direct = step(gpu_rig.ctx, [gpu_rig.put(array) for array in arrays])
    for ours, theirs in zip(step(staged, [Buffer.of(array) for array in arrays]), direct, strict=True):
        assert ours.array().tobytes() == gpu_rig.bits(theirs)


def test_more_than_two_to_the_31_elements(gpu_rig):
    """The same 64 rows, over and over, must give the same results at the far end as at the start."""
    cupy, width, copies = gpu_rig.xp, 1024, 2**15 + 3
    if cupy.cuda.runtime.memGetInfo()[0] < 36 * 2**30:
        pytest.skip("needs 36 GB of free GPU memory")
    ctx = context_for(cupy, cupy.cuda.Stream.null)
    block, block64 = gpu_rig.normal("float16", 64, width)
    (weight, _), (gain, _) = (
        gpu_rig.normal("float16", width, width, scale=1 / 32),
        gpu_rig.normal("float16", width),
    )

    def results(x):
        rows = x.shape[0]
        yield ops.linear(ctx, x, weight, gain, residual=x)[0]
        yield ops.elementwise(ctx, x, activation="relu")
        yield ops.gather_rows(ctx, x, on_device(cupy.arange(rows, dtype=np.int32)))
        statistics = (normalized := ops.layer_norm(ctx, x, gain, gain, 1e-12)).statistics
        yield normalized.out
        yield ops.layer_norm_gradient(ctx, normalized.out, x, statistics, gain).summed
        del normalized
        heads, sequences = split_heads(x, 4, 4)[1:], ops.uniform_sequences(ctx, rows // 64, 64)
        yield (attended := ops.attention(ctx, *heads, sequences))[0]
        d_x = on_device(cupy.zeros(x.shape, np.float16))
        ops.attention_gradient(
            ctx, attended[0], *attended, *heads, sequences, into=split_heads(d_x, 4, 4)[1:]
        )
        yield d_x

    large = on_device(cupy.tile(cupy.asarray(block64, np.float16), (copies, 1)))
    assert large.size > 2**31
    for small, big in zip(results(block), results(large), strict=True):
        for end in (big.owner[:64], big.owner[-64:]):
            gpu_rig.assert_close(end.get().astype(np.float64), gpu_rig.get(small), 2, "float16")
    large.owner[:-64] = 0
    d_weight, d_bias = ops.linear_weight_gradient(ctx, large, large)
    gpu_rig.assert_close(d_weight, block64.T @ block64)
    gpu_rig.assert_close(d_bias, block64.sum(axis=0))
    del large, big, end
    cupy.get_default_memory_pool().free_all_blocks()


def schedule_by(tilings, *problem):
    *sizes, grain = problem
    return product_hopper._schedule_with(next(one for one in tilings if one.columns % grain == 0), *sizes)


@pytest.mark.parametrize("tiling", product_hopper._TILINGS, ids=lambda x: f"{x.rows}x{x.columns}")
def test_a_product_skips_spare_tiles_for_the_sanitizer(gpu_rig, tiling, monkeypatch):
    rig, rows = gpu_rig, 7000
    if rig.ctx.backend != "cuda-hopper":
        pytest.skip("only Hopper's products skip")
    monkeypatch.setattr(product_hopper, "_schedule", partial(schedule_by, (tiling,)))
    (x, _), (weight, _) = rig.normal("float16", rows, 64), rig.normal("float16", 1024, 64)
    whole = rig.get(ops.linear(rig.ctx, x, weight)[0])
    for real in (0, 1, 257, 2500, 4300, 6999, rows, rows + 1):
        rig.ctx.queue.spare_rows = SpareRows(rows, rig.put([real], "int32"))
        found, needed = rig.get(ops.linear(rig.ctx, x, weight)[0]), real if real <= rows else 0
        np.testing.assert_array_equal(found[:needed], whole[:needed])
        assert np.isnan(found[needed + -needed % 256 :]).all()


@pytest.mark.parametrize("lengths", [[70, 0, 3], [300, 0, 129, *[33] * 31]])
@pytest.mark.parametrize("run", [step, step_with_every_option, step_with_adapters])
def test_a_small_step_for_the_sanitizer(gpu_rig, lengths, run, monkeypatch):
    """Small enough for compute-sanitizer. The longer batch takes the fused attention backward."""
    cupy, arrays = gpu_rig.xp, draw_layer(lengths)
    with use_backend("auto"):
        expected = [result.array().astype(np.float64) for result in run(Context(), map(Buffer.of, arrays))]
    # No pool, or the sanitizer could not tell where a buffer ends.
    with cupy.cuda.using_allocator(lambda size: cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)):
        ctx = context_for(cupy, cupy.cuda.Stream.null)
        for tiling in product_hopper._TILINGS if ctx.backend == "cuda-hopper" else [None]:
            # The second serves where a gate cannot take the first.
            monkeypatch.setattr(
                product_hopper, "_schedule", partial(schedule_by, (tiling, product_hopper._TILINGS[0]))
            )
            for actual, wanted in zip(run(ctx, map(ctx.upload, arrays)), expected, strict=True):
                gpu_rig.assert_close(actual, wanted, roundings=8)
