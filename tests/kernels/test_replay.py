import numpy as np
import pytest

from bert_parity.kernels import ops, replay
from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer


def two_products(ctx, x, weight):
    inner, _ = ops.linear(ctx, x, weight, activation="relu")
    return [None, ops.linear(ctx, inner, weight, residual=x)[0].reshape(x.size)]


def test_a_graph_is_replayed_at_the_same_addresses_and_only_there(gpu_rig):
    rig, runs, settings = gpu_rig, [], object()
    (x, _), (other, _), (weight, _) = (rig.normal("float16", 64, 64, scale=0.2) for _ in range(3))
    memory = {}

    def caching(shape, dtype):
        if runs and (shape, dtype) in memory:
            return memory[shape, dtype]
        memory[shape, dtype] = rig.allocate(shape, dtype)
        return memory[shape, dtype]

    def call(source):
        def run(ctx):
            results = two_products(ctx, source, weight)
            runs.append(source)
            return results

        absent, out = replay.replayed(Context(caching, 0), run, (source, weight), settings)
        assert absent is None
        assert rig.bits(out) == rig.bits(two_products(rig.ctx, source, weight)[1])

    for _ in range(6):
        ops.copy_into(rig.ctx, rig.normal("float16", 64, 64)[0], x)
        call(x)
    assert len(runs) == 3  # the rehearsal, the first visit and the capture
    call(other)
    assert runs[3:] == [other]


def test_ops_find_the_planned_places_without_overlap(host_rig):
    (x, _), (weight, _) = host_rig.normal("float32", 5, 8), host_rig.normal("float32", 8, 8)
    script, expected = replay._rehearse(Context(), 0, lambda ctx: two_products(ctx, x, weight))
    assert script.results == [None, ((40,), "float32")]
    results = [None, host_rig.allocate((40,), "float32")]
    scratch = host_rig.allocate((script.scratch_bytes,), "uint8")
    two_products(Context(replay._placing(script, results, scratch)), x, weight)
    assert host_rig.bits(results[1]) == host_rig.bits(expected[1])


def test_a_result_that_is_not_an_allocation_is_refused():
    with pytest.raises(RuntimeError, match="allocated themselves"):
        replay._rehearse(Context(), 0, lambda ctx: [Buffer.of(np.zeros(3))])
