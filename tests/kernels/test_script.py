"""A repeated script launches exactly what the ops would have. No GPU is needed to see that."""

import hashlib
import itertools
from contextlib import nullcontext

import numpy as np
import pytest

from bert_parity.encoders.core.operation import Call
from bert_parity.encoders.layer import fused_layer
from bert_parity.kernels import context, ops, replay
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.sequences import Sequences
from bert_parity.kernels.cuda.launch import dry_run, runtime, tensor_map

ROWS, WIDTH, COUNT = 3000, 256, 40


@pytest.fixture(params=["cuda-hopper", "cuda-portable"])
def launches(request, monkeypatch):
    """Every launch, on a card that is not there."""
    seen = []

    def load(kernel, device):
        return lambda blocks, parameters, stream: seen.append((kernel, blocks, parameters))

    monkeypatch.setattr(context, "backend_name", lambda _: request.param)
    monkeypatch.setattr(runtime, "card", lambda _: runtime.Card(90, 132))
    monkeypatch.setattr(runtime, "_launcher", load)
    monkeypatch.setattr(runtime, "load_programs", lambda *_: None)
    monkeypatch.setattr(runtime, "on_device", lambda _: nullcontext())
    monkeypatch.setattr(
        tensor_map, "_encode", lambda *what: hashlib.shake_128(repr(what).encode()).digest(128)
    )
    replay._slot.cache_clear()
    yield seen
    replay._slot.cache_clear()


def allocator(addresses):
    return lambda shape, dtype: Buffer(next(addresses), shape, dtype, device=0)


def step(ctx, index, key, master, base):
    new, h = allocator(itertools.count(base, 2**28)), WIDTH
    shapes = [
        (3 * h, h),
        (3 * h,),
        (h, h),
        (h,),
        (h,),
        (h,),
        (4 * h, h),
        (4 * h,),
        (h, 4 * h),
        (h,),
        (h,),
        (h,),
    ]
    weights = [new(shape, "float32" if master else "float16") for shape in shapes]
    weights[3].pointer += 4 * master
    inputs = [new((ROWS, h), "float16"), new((Sequences.table_size(COUNT, ROWS),), "int32"), None, *weights]
    operation = fused_layer.EncoderLayer(index, 4, "gelu_erf", 1e-12, 0.1, 0.2, dtype="float16")
    call = Call(ctx, new((1,), "int64") if key == "tensor" else key, save=True)
    out, *saved = operation.forward(call, inputs)
    wanted = ["float16", None, None, *(weight.dtype for weight in weights)]
    return [out, *saved, *operation.backward(call, inputs, saved, [new(out.shape, "float16")], wanted)]


@pytest.mark.parametrize("master", [False, True])
@pytest.mark.parametrize("key", [None, 2**62 + 5, "tensor"])
def test_a_later_layer_repeats_the_first_ones_script(launches, monkeypatch, key, master):
    layouts, lay_out = [], dry_run.lay_out
    monkeypatch.setattr(replay, "lay_out", lambda *given: layouts.append(lay_out(*given)) or layouts[-1])
    step(
        context.Context(allocator(itertools.count(2**40, 2**30)), 0),
        0,
        1 if isinstance(key, int) else key,
        master,
        2**41,
    )
    assert len(layouts) == 2
    launches.clear()
    dealt = []

    def allocate(shape, dtype):
        dealt.append(Buffer(2**42 + 2**30 * len(dealt), shape, dtype, device=0))
        return dealt[-1]

    results = step(context.Context(allocate, 0), 7, key, master, 2**43)
    repeated = launches.copy()
    assert len(layouts) == 2 and len(repeated) >= 17

    # The ops themselves, with every allocation where the script put it.
    scratches = [buffer.pointer for buffer in dealt if buffer.dtype == "uint8"]
    monkeypatch.setattr(fused_layer, "is_recording", lambda: True)
    probe = step(context.Context(allocator(itertools.count(0, 512)), 0), 7, key, master, 2**43)
    kept_at = {
        found.pointer // 512: real.pointer for found, real in zip(probe, results, strict=True) if found
    }
    temporaries = (
        scratch + offsets[region]
        for (offsets, _), scratch in zip(layouts, scratches, strict=True)
        for region in sorted(offsets, key=lambda region: region.born)
    )
    direct = (kept_at.get(turn) or next(temporaries) for turn in itertools.count())
    launches.clear()
    step(context.Context(allocator(direct), 0), 7, key, master, 2**43)
    assert launches == repeated


@pytest.mark.parametrize("tightly", [False, True])
def test_temporaries_share_scratch_only_when_their_lives_do_not_overlap(tightly):
    random = np.random.default_rng(0)
    regions = [dry_run.Region(0, size, None) for size in random.integers(0, 5000, 30).tolist()]
    events = random.permutation([*regions, *regions[3:]]).tolist()  # Three never die.
    for time, region in enumerate(events):
        setattr(region, "born" if region.born is None else "died", time)
    offsets, total = dry_run.lay_out(regions, tightly)
    live = set()
    for region in events:
        live ^= {region}
        ranges = sorted((offsets[other], offsets[other] + other.size) for other in live)
        assert all(a[1] <= b[0] for a, b in itertools.pairwise([*ranges, (total, total)]))
    assert total < sum(region.size for region in regions)


def test_a_result_that_is_not_an_allocation_of_its_own_is_refused(launches):
    new = allocator(itertools.count(2**40, 2**30))
    with pytest.raises(RuntimeError, match="allocated themselves"):
        replay.repeat(context.Context(new, 0), lambda ctx, inputs, key: inputs, (), [new((3,), "float32")])


def test_a_weight_that_is_no_input_keeps_its_address(launches):
    """As the decoder's do. On Hopper that address lies inside a tensor map."""
    new = allocator(itertools.count(2**40, 2**28))
    x, weight, out = (new((WIDTH, WIDTH), "float16") for _ in range(3))
    ctx = context.Context(lambda shape, dtype: Buffer(out.pointer, shape, dtype, device=0), 0)
    ops.linear(ctx, x, weight)
    replay.repeat(ctx, lambda ctx, given, _: ops.linear(ctx, given[0], weight)[:1], "linear", [x])
    direct, repeated = launches
    assert repeated == direct
