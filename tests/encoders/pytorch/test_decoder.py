import copy
import gc
import inspect
import weakref

import pytest

torch = pytest.importorskip("torch")

from bert_parity.encoders.pytorch.decoder import (  # noqa: E402
    CustomDecoder,
    DecoderWeights,
    ONMTDecoder,
    init_onmt_cache,
    init_op_cache,
    sequence_mask,
)

LAYERS, HEADS, SIZE, BATCH, LENGTH = 2, 2, 8, 3, 5
WIDTH = HEADS * SIZE


class Generation:
    """Both decoders over one memory, with weights small enough to show a fault."""

    def __init__(self, device="cpu"):
        self.device, self.weights = device, DecoderWeights(LAYERS, WIDTH)
        for layer in self.weights.w:
            layer[:] = [(x * (2 / len(x) ** 0.5 if x.ndim == 2 else 1)).to(device) for x in layer]
        self.fused = CustomDecoder(LAYERS, HEADS, SIZE, self.weights, False, "/no/such/library.so", True)
        self.plain = ONMTDecoder(LAYERS, HEADS, SIZE, self.weights)
        self.memory = torch.randn(BATCH, LENGTH, WIDTH, device=device)
        self.lengths = torch.tensor([2, 5, 1], dtype=torch.int32, device=device)

    def inputs(self, steps):
        return torch.randn(steps, BATCH, 1, WIDTH, device=self.device)

    def caches(self, length=LENGTH):
        return init_op_cache(LAYERS, BATCH, 1, length, WIDTH, False, device=self.device)

    def run(self, inputs, caches=None, decoder=None):
        caches, outputs = caches or self.caches(), []
        for x in inputs:
            output, *caches = (self.fused if decoder is None else decoder)(
                x, self.memory, self.lengths, *caches
            )
            outputs.append(output)
        return torch.stack(outputs), caches

    @torch.no_grad()
    def expected(self, inputs):
        cache, padding = init_onmt_cache(LAYERS, self.memory), ~sequence_mask(self.lengths, LENGTH)[:, None]
        return torch.stack([self.plain(x, self.memory, padding, cache, 0) for x in inputs])


def test_signatures_are_those_of_version_3():
    def positional(function):
        return " ".join(
            name
            for name, item in inspect.signature(function).parameters.items()
            if item.kind != item.KEYWORD_ONLY
        )

    assert positional(init_op_cache) == "layer_num batch_size beam_width max_seq_len hidden_dim is_fp16"
    assert positional(CustomDecoder) == "layer_num head_num head_size weights is_fp16 path use_ths"
    assert positional(CustomDecoder.forward) == "self inputs memory memory_seq_lens self_cache mem_cache"
    assert positional(ONMTDecoder.forward) == "self inputs memory src_pad_msk cache step"
    own, memory = init_op_cache(2, 3, 4, 5, 8, True)
    assert (own.shape, memory.shape, memory.dtype) == ((2, 2, 0, 12, 8), (2, 2, 12, 5, 8), torch.float16)
    assert sequence_mask(torch.tensor([1, 2])).tolist() == [[True, False], [True, True]]


def test_weights_start_as_upstreams_and_convert_in_place():
    weights = DecoderWeights(2, 64)
    layer = weights.w[1]
    assert [len(layer), layer[22].shape, layer[24].shape] == [26, (64, 256), (256, 64)]
    assert all(-1 <= x.min() < -0.8 and 0.8 < x.max() <= 1 for x in layer)
    assert weights.to_half() is None and {x.dtype for x in layer} == {torch.float16}


def test_the_cache_grows_in_place_and_is_copied_only_when_full(device, close):
    generation = Generation(device)
    inputs, caches, outputs, addresses = generation.inputs(40), generation.caches(LENGTH + 2), [], []
    memory_cache = caches[1]
    for step in range(len(inputs)):
        output, caches = generation.run(inputs[step : step + 1], caches)
        assert caches[0].shape == (LAYERS, 2, step + 1, BATCH, WIDTH) and caches[1] is memory_cache
        outputs.append(output)
        addresses.append(caches[0].data_ptr())
    assert len(set(addresses[:32])) == len(set(addresses[32:])) == 1
    close(torch.cat(outputs), generation.expected(inputs))


def test_continuing_twice_from_one_cache_disturbs_neither_branch(device, close):
    generation = Generation(device)
    start, left, right = generation.inputs(2), generation.inputs(2), generation.inputs(2)
    _, shared = generation.run(start)
    branches = [generation.run(inputs[:1], shared)[1] for inputs in (left, right)]
    for inputs, caches in zip((left, right), branches, strict=True):
        close(generation.run(inputs[1:], caches)[0][0], generation.expected(torch.cat([start, inputs]))[-1])


def test_caches_may_be_reordered_as_beam_search_does(device, close):
    generation = Generation(device)
    inputs, order = generation.inputs(4), torch.tensor([2, 0, 0], device=device)
    _, (own, remembered) = generation.run(inputs[:2])
    generation.memory, generation.lengths = generation.memory[order], generation.lengths[order].long()
    outputs, _ = generation.run(inputs[2:], (own.index_select(3, order), remembered.index_select(2, order)))
    close(outputs, generation.expected(torch.cat([inputs[:2, order], inputs[2:]]))[2:])


def test_padding_is_never_read_and_memory_only_on_the_first_step(device):
    generation = Generation(device)
    inputs = generation.inputs(3)
    expected, _ = generation.run(inputs)
    generation.memory[~sequence_mask(generation.lengths)] = torch.nan
    _, caches = generation.run(inputs[:1])
    generation.memory.fill_(torch.nan)
    assert torch.equal(generation.run(inputs[1:], caches)[0], expected[1:])


def test_a_new_sequence_sees_weights_changed_in_place_and_a_copy_does_not(device, close):
    generation = Generation(device)
    inputs, twin = generation.inputs(3), copy.deepcopy(generation.fused)
    for _ in range(3):
        before, _ = generation.run(inputs)
    for tensor in generation.weights.w[0]:
        tensor *= 0.7
    close(generation.run(inputs)[0], generation.expected(inputs))
    assert torch.equal(generation.run(inputs, decoder=twin)[0], before)


def test_a_dropped_cache_frees_its_memory():
    generation = Generation()
    _, caches = generation.run(generation.inputs(2))
    storage = weakref.ref(caches[0]._base)
    del caches
    gc.collect()
    assert storage() is None


def test_compiles_as_one_graph_for_all_steps(device):
    generation = Generation(device)
    inputs, backend = generation.inputs(12), "inductor" if device == "cuda" else "aot_eager"
    outputs, caches = generation.run(
        inputs, decoder=torch.compile(generation.fused, fullgraph=True, backend=backend)
    )
    expected, expected_caches = generation.run(inputs)
    assert torch.equal(outputs, expected) and all(map(torch.equal, caches, expected_caches))


def test_many_decoders_share_one_compilation():
    torch.compiler.reset()
    for _ in range(torch._dynamo.config.recompile_limit + 1):
        generation = Generation()
        inputs, compiled = (
            generation.inputs(3),
            torch.compile(generation.fused, fullgraph=True, backend="eager"),
        )
        assert torch.equal(generation.run(inputs, decoder=compiled)[0], generation.run(inputs)[0])


def test_bad_arguments_are_refused():
    generation = Generation()
    fused, memory, lengths, weights = (
        generation.fused,
        generation.memory,
        generation.lengths,
        generation.weights,
    )
    x, caches = generation.inputs(1)[0], generation.caches()
    for call, complaint in (
        (lambda: CustomDecoder(LAYERS, HEADS, SIZE, weights, True), "to_half"),
        (lambda: CustomDecoder(3, HEADS, SIZE, weights, False), "have 2 layers"),
        (lambda: ONMTDecoder(LAYERS, HEADS, 2 * SIZE, weights), r"w\[0\]\[0\]"),
        (lambda: fused(x[:, 0], memory, lengths, *caches), "inputs has shape"),
        (lambda: fused(x.half(), memory, lengths, *caches), "inputs is float16"),
        (lambda: fused(x, memory, lengths[:2], *caches), "memory_seq_lens has shape"),
        (lambda: fused(x, memory, lengths.float(), *caches), "integers"),
        (lambda: fused(x, memory, lengths + 1, *caches), "between 0 and 5"),
        (lambda: fused(x, memory, lengths, *generation.caches(4)), "mem_cache holds 4"),
        (lambda: fused(x, memory, lengths, *caches[::-1]), "self_cache has shape"),
    ):
        with pytest.raises((ValueError, TypeError), match=complaint):
            call()


@pytest.mark.gpu
def test_steps_replay_from_one_graph(cuda, close, monkeypatch):
    from bert_parity.kernels.cuda.launch.runtime import Queue

    generation, launches, launch = Generation(cuda), [], Queue.launch_all
    inputs = generation.inputs(12)
    _, caches = generation.run(inputs[:2])
    monkeypatch.setattr(Queue, "launch_all", lambda queue, some: launches.extend(some) or launch(queue, some))
    outputs, _ = generation.run(inputs[2:], caches)
    assert len(launches) == 3 * 10  # the input, the position and the output
    close(outputs, generation.expected(inputs)[2:])


@pytest.mark.gpu
def test_runs_on_a_side_stream_and_inside_a_callers_graph(cuda, close):
    generation, stream, graph = Generation(cuda), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    inputs = generation.inputs(4)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        close(generation.run(inputs)[0], generation.expected(inputs))
    with torch.cuda.graph(graph):
        outputs, _ = generation.run(inputs)
    inputs.normal_()
    graph.replay()
    close(outputs, generation.expected(inputs))
