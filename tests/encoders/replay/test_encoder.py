"""A replayed `BertEncoder` behaves as one that runs layer by layer."""

import copy
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from bert_parity.encoders.recording import recording
from bert_parity.kernels.backends import backend_name, use_backend, use_replay
from bert_parity.kernels.cuda.gemm.library import MOST_OWN_ROWS

torch = pytest.importorskip("torch")

from bert_parity.encoders.pytorch import BertEncoder  # noqa: E402

WIDTH = 64


@pytest.fixture
def encoder(make_config, device):
    return BertEncoder(make_config(0.1)).to(device)


def batch(device, seed, count=5, length=None, width=WIDTH):
    """Hidden states and a mask with holes. Each seed has a length and a token count of its own."""
    random = torch.Generator().manual_seed(seed)
    length = length or 9 + seed % 7
    mask = torch.rand(count, length, generator=random) < 0.7
    mask[0, 0], mask[-1, -1] = True, False
    return torch.randn(count, length, width, generator=random).to(device), mask.to(device)


def gradients(encoder, hidden, outputs):
    upstream = [torch.sin(x.detach() * 3) for x in outputs]
    leaves = [x for x in (hidden, *encoder.parameters()) if x.requires_grad]
    return list(torch.autograd.grad(outputs, leaves, upstream, allow_unused=True))


def step(encoder, hidden, mask, every=False, used=slice(None), **options):
    hidden = hidden.detach().requires_grad_()
    outputs = encoder(hidden, mask, every, **{"dropout_key": 7} | options)
    return [*outputs, *gradients(encoder, hidden, outputs[used])]


def without_replay(run, *arguments, **options):
    with use_replay(False):
        return run(*arguments, **options)


@pytest.mark.parametrize("form", ["bool", "additive", "full", "none"])
@pytest.mark.parametrize("every", [False, True])
def test_fresh_batches_give_the_same_results_and_keep_them(encoder, device, same, passes_run, form, every):
    masks = {
        "bool": lambda x: x,
        "additive": lambda x: ~x * -1e4,
        "full": torch.ones_like,
        "none": lambda x: None,
    }
    batches = [(hidden, masks[form](mask)) for hidden, mask in (batch(device, seed) for seed in range(4))]
    kept = [step(encoder, *tensors, every, dropout_key=seed) for seed, tensors in enumerate(batches)]
    assert len(passes_run) == 8
    for seed, tensors in enumerate(batches):
        same(kept[seed], without_replay(step, encoder, *tensors, every, dropout_key=seed))
    assert len(passes_run) == 8


@pytest.mark.parametrize("every", [False, True])
def test_each_family_on_masks_with_gaps(make_config, family, device, same, passes_run, every):
    encoder = BertEncoder(make_config(0.1, **family)).to(device)
    for seed in range(3):
        arguments = encoder, *batch(device, seed), every
        same(step(*arguments), without_replay(step, *arguments))
    assert len(passes_run) == 6


def test_packed_rows_with_spare_ones(encoder, device, same, passes_run):
    def packed_step():
        tokens = batch(device, 0)[0].flatten(0, 1).requires_grad_()
        outputs = encoder.forward_packed(tokens, torch.tensor([0, 9, 9, 28], device=device), dropout_key=3)
        return [*outputs, *gradients(encoder, tokens, outputs)]

    same(packed_step(), without_replay(packed_step))
    assert len(passes_run) == 2


@pytest.mark.parametrize("flags", [{"unpad": False}, {"unpad": True, "unpad_fmha": True}])
@pytest.mark.parametrize("compute_dtype", [None, "bfloat16"])
def test_separate_projections_and_master_weights(
    make_config, device, same, close, passes_run, flags, compute_dtype
):
    encoder = BertEncoder(make_config(0.1, **flags), compute_dtype=compute_dtype).to(device)
    hidden, mask = batch(device, 1)
    arguments = encoder, hidden, mask if flags["unpad"] else None
    found, expected = step(*arguments), without_replay(step, *arguments)
    assert len(passes_run) == 2
    if device == "cuda":
        same(found, expected)
    # The key's bias has no true gradient, only rounding noise, so all are compared as one.
    close(
        *(torch.cat([x.flatten() for x in tensors]) for tensors in (found, expected)),
        compute_dtype or "float32",
    )


def test_inference_comes_from_one_graph_whatever_the_batch_and_the_kept_outputs(
    encoder, device, same, replays
):
    batches = [batch(device, seed) for seed in range(7)]  # 64 rows hold the tokens of each.
    with torch.no_grad():
        kept = [encoder.eval()(*tensors, False)[-1] for tensors in batches]
        assert len(replays) == 6
        same(kept, [without_replay(encoder, *tensors, False)[-1] for tensors in batches])


def test_two_forwards_before_two_backwards_accumulate(encoder, device, same):
    def run():
        encoder.zero_grad()
        losses = [encoder(*batch(device, seed), False, dropout_key=seed)[-1].sin().sum() for seed in range(2)]
        for loss in (*losses, losses[0]):
            loss.backward(retain_graph=True)
        return [parameter.grad for parameter in encoder.parameters()]

    for found in [run() for _ in range(3)]:
        same(found, without_replay(run))


def test_dropout_is_fresh_and_follows_the_seed(encoder, device, same):
    def run():
        torch.manual_seed(1)
        with torch.no_grad():
            return [encoder(*batch(device, 0), False)[-1] for _ in range(4)]

    outputs = run()
    assert not any(torch.equal(*pair) for pair in itertools.combinations(outputs, 2))
    same(outputs, without_replay(run))


CHANGES = {
    "in place": lambda encoder, dense: dense.weight.data.neg_(),
    "moved": lambda encoder, dense: setattr(dense.weight, "data", -dense.weight.data),
    "replaced": lambda encoder, dense: setattr(dense, "weight", torch.nn.Parameter(-dense.weight)),
    "transposed view": lambda encoder, dense: setattr(dense.weight, "data", dense.weight.data.T),
    "reloaded": lambda encoder, dense: encoder.load_state_dict(
        {name: 2 * value for name, value in encoder.state_dict().items()}, assign=True
    ),
    "narrowed": lambda encoder, dense: dense.bfloat16(),
    "frozen": lambda encoder, dense: encoder.layer[0].requires_grad_(False),
    "one layer in evaluation": lambda encoder, dense: encoder.layer[1].eval(),
    "a layer fewer": lambda encoder, dense: encoder.layer.pop(0),
    "a layer twice": lambda encoder, dense: encoder.layer.append(encoder.layer[0]),
    "a hook": lambda encoder, dense: encoder.layer[0].register_forward_hook(lambda *seen: -seen[-1]),
    "another forward": lambda encoder, dense: setattr(encoder.layer[0], "forward", lambda x, _: x),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_capture_is_seen(encoder, device, same, change):
    tensors = batch(device, 2)
    for _ in range(3):
        before = step(encoder, *tensors)
    CHANGES[change](encoder, encoder.layer[0].attention.output.dense)
    after = step(encoder, *tensors)
    same(after, without_replay(step, encoder, *tensors))
    assert len(after) != len(before) or not torch.equal(after[0], before[0])


def test_layers_that_no_used_output_depends_on_get_no_gradient(encoder, device, same):
    found = step(encoder, *batch(device, 3), every=True, used=slice(1))
    assert found[-1] is None
    same(found, without_replay(step, encoder, *batch(device, 3), every=True, used=slice(1)))


def test_hooks_recording_and_checkpointing_change_nothing(encoder, device, same):
    tensors, rows = batch(device, 4), []
    expected = step(encoder, *tensors)
    same(step(encoder, *tensors, checkpoint_activations=True), expected)
    with recording(lambda layer, name, direction, array: rows.append(len(array))):
        same(step(encoder, *tensors), expected)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        same(step(encoder, *tensors), expected)
    encoder.layer[1].register_forward_hook(lambda *seen: rows.append(len(seen[-1])))
    same(step(encoder, *tensors), expected)
    assert set(rows) == {int(tensors[1].sum())} and len(rows) == 33


def test_a_weight_written_between_forward_and_backward_is_noticed(encoder, device):
    output = encoder(*batch(device, 0), False)[-1]
    with torch.no_grad():
        encoder.layer[0].output.dense.weight.neg_()
    with pytest.raises(RuntimeError, match="inplace"):
        output.sum().backward()


def test_an_optimiser_takes_the_same_steps(encoder, device, same):
    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        for seed in range(4):
            model(*batch(device, seed), False, dropout_key=seed)[-1].sin().mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad(set_to_none=seed % 2 == 0)
        return [parameter.detach() for parameter in model.parameters()]

    same(train(copy.deepcopy(encoder)), without_replay(train, encoder))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "cuda-portable"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(("count", "length"), [(3, 50), (40, 77), (130, 90)])
def test_spare_rows_change_no_bit_where_sums_are_split(
    make_config, same, passes_run, backend, dtype, count, length
):
    encoder = BertEncoder(make_config(0.1, hidden_size=256, num_attention_heads=4)).to("cuda", dtype)
    with use_backend(backend):
        for seed in (0, 1, 0, 0):
            hidden, mask = batch("cuda", seed, count, length, 256)
            same(step(encoder, hidden.to(dtype), mask), without_replay(step, encoder, hidden.to(dtype), mask))
        replayed = backend_name(0) == "cuda-hopper" or mask.sum() <= MOST_OWN_ROWS
    assert len(passes_run) == (8 if replayed else 0)


@pytest.mark.gpu
@pytest.mark.parametrize("own_streams", [False, True])
def test_threads_and_streams_share_an_encoder(make_config, same, own_streams):
    encoder, batches = BertEncoder(make_config(0.1)).cuda(), [batch("cuda", seed) for seed in range(6)]

    def run(tensors):
        with torch.no_grad():
            inferred = encoder(*tensors, dropout_key=1)
        return inferred + step(encoder, *tensors)

    def repeatedly(tensors):
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else None):
            results = [run(tensors) for _ in range(20)]
            torch.cuda.current_stream().synchronize()
        return results

    expected = [without_replay(run, tensors) for tensors in batches]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(len(batches)) as pool:
        for results, wanted in zip(pool.map(repeatedly, batches), expected, strict=True):
            for found in results:
                same(found, wanted)


@pytest.mark.gpu
def test_memory_stops_growing_over_ten_thousand_random_shapes(make_config):
    process = pytest.importorskip("psutil").Process()
    encoder, marks = BertEncoder(make_config(0.1, num_hidden_layers=1)).to("cuda", torch.float16), []
    for number, (count, length) in enumerate(
        (torch.rand(10_000, 2) * torch.tensor([48, 127]) + 1).int().tolist()
    ):
        hidden = torch.randn(count, length, WIDTH, device="cuda", dtype=torch.float16)
        mask = torch.arange(length, device="cuda") < torch.randint(length, (count, 1), device="cuda") + 1
        with torch.set_grad_enabled(number % 4 == 0):
            output = encoder(hidden, mask, False)[-1]
        if output.requires_grad:
            output.sum().backward()
        if number % 5000 == 4999:
            marks.append((torch.cuda.memory_reserved(), process.memory_info().rss, script_counts()))
    print(marks)
    (reserved, resident, _), (later_reserved, later_resident, (scripts, graphs)) = marks
    assert later_reserved <= 1.1 * reserved and later_resident <= resident + 2**26
    assert scripts == 256 and graphs == 512


def script_counts():
    from bert_parity.encoders.model.passes import passes_for
    from bert_parity.kernels.cuda.launch.script import _visits

    return passes_for.cache_info().currsize, _visits.cache_info().currsize
