from bert_parity.kernels import ops, replay
from bert_parity.kernels.cuda.launch.graph import Graph


def two_products(ctx, inputs, key=None):
    x, weight = inputs
    inner, _ = ops.linear(ctx, x, weight, activation="relu")
    return [None, ops.linear(ctx, inner, weight, residual=x)[0].reshape(x.size)]


def test_a_graph_is_replayed_at_the_same_addresses_and_only_there(gpu_rig, monkeypatch):
    rig, memory, replays, launch = gpu_rig, {}, [], Graph.launch
    monkeypatch.setattr(Graph, "launch", lambda *arguments: replays.append(launch(*arguments)))
    (x, _), (other, _), (weight, _) = (rig.normal("float16", 64, 64, scale=0.2) for _ in range(3))

    def caching(shape, dtype):
        return memory.setdefault((shape, dtype), rig.allocate(shape, dtype))

    def call(*inputs):
        absent, out = replay.repeat(rig.ctx, two_products, rig, inputs, graphs=True, allocate=caching)
        assert absent is None
        assert rig.bits(out) == rig.bits(two_products(rig.ctx, inputs)[1])

    for _ in range(6):
        ops.copy_into(rig.ctx, rig.normal("float16", 64, 64)[0], x)
        call(x, weight)
    assert len(replays) == 5  # All but the first visit.
    call(other, weight)
    assert len(replays) == 5
