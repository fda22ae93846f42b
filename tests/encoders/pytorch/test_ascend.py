import numpy as np
import pytest

torch = pytest.importorskip("torch")

from bert_parity.encoders.pytorch import multi_head_attention  # noqa: E402

BATCH, HEADS, SIZE, SOURCE, TARGET = 2, 3, 5, 7, 3
WIDTH = HEADS * SIZE
SCORES = BATCH, HEADS, TARGET, SOURCE


def arguments(device="cpu", dtype=torch.float32):
    shapes = {
        "query": (BATCH * TARGET, WIDTH),
        "key": (BATCH * SOURCE, WIDTH),
        "value": (BATCH * SOURCE, WIDTH),
    }
    for name in ("query", "key", "value", "out_proj"):
        shapes |= {f"{name}_weight": (WIDTH, WIDTH), f"{name}_bias": (WIDTH,)}
    leaves = {
        name: (0.4 * torch.randn(shape)).to(device, dtype).requires_grad_() for name, shape in shapes.items()
    }
    sizes = {"attn_head_num": HEADS, "attn_dim_per_head": SIZE, "src_len": SOURCE, "tgt_len": TARGET}
    mask = torch.randn(SCORES).to(device, dtype)
    return leaves, sizes | {
        "attn_mask": mask,
        "dropout_mask": None,
        "dropout_prob": 0.3,
        "softmax_use_float": True,
    }


def train(leaves, options, function=multi_head_attention):
    results = function(**leaves, **options)
    return [*results, *torch.autograd.grad(results[0].square().sum(), list(leaves.values()))]


@pytest.mark.parametrize("use_float", [True, False])
def test_results_have_upstreams_shapes_and_dtypes(device, use_float):
    leaves, options = arguments(device, torch.float16)
    results = multi_head_attention(**leaves, **options | {"softmax_use_float": use_float})
    rows, half, keys = (BATCH * TARGET, WIDTH), torch.float16, (BATCH, HEADS, SOURCE, SIZE)
    assert [(result.shape, result.dtype) for result in results] == [
        (rows, half),
        ((16,), torch.uint8),
        ((BATCH, HEADS, TARGET, SIZE), half),
        (keys, half),
        (keys, half),
        (SCORES, torch.float32 if use_float else half),
        (SCORES, half),
        (rows, half),
    ]
    assert [result.requires_grad for result in results] == [True] + [False] * 7


def test_the_mask_has_the_documented_bit_order_and_the_exact_scale(device, close):
    leaves, options = arguments(device)
    _, bits, _, _, _, probabilities, dropped, _ = multi_head_attention(**leaves, **options)
    flat = np.array([bits[index // 8].item() >> index % 8 & 1 for index in range(probabilities.numel())])
    assert 0 < flat.sum() < flat.size
    close(dropped, probabilities.cpu() * torch.tensor(flat).view(SCORES) / 0.7)


def test_a_returned_mask_replays_and_leaves_the_generator_alone(device, same):
    leaves, options = arguments(device)
    first = train(leaves, options)
    assert not torch.equal(train(leaves, options)[1], first[1])
    torch.manual_seed(1)
    same(train(leaves, options | {"dropout_mask": first[1]}), first)
    following = torch.rand(3, device=device)
    torch.manual_seed(1)
    assert torch.equal(following, torch.rand(3, device=device))


def test_a_broadcast_mask_and_absent_biases_count_as_full_and_zero(same):
    leaves, options = arguments()
    mask, options = torch.randn(BATCH, 1, 1, SOURCE), options | {"dropout_prob": 0.0}
    biases = [name for name in leaves if name.endswith("bias")]
    weights = {name: leaf for name, leaf in leaves.items() if name not in biases}
    full = {"attn_mask": mask.expand(SCORES).contiguous()} | dict.fromkeys(biases, torch.zeros(WIDTH))
    same(
        train(weights, options | {"attn_mask": mask} | dict.fromkeys(biases)), train(weights, options | full)
    )


def test_compiles_as_one_graph(device, same):
    leaves, options = arguments(device)
    options["dropout_key"] = 3
    compiled = torch.compile(multi_head_attention, fullgraph=True, backend="aot_eager")
    same(train(leaves, options, compiled), train(leaves, options))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"tgt_len": 4}, "query has shape"),
        ({"src_len": 6}, "key has shape"),
        ({"attn_head_num": 0}, "positive"),
        ({"dropout_prob": -0.1}, "dropout_prob"),
        ({"attn_mask": None}, "attn_mask is None"),
        ({"attn_mask": torch.zeros(BATCH, HEADS, SOURCE, TARGET)}, "attn_mask has shape"),
        ({"attn_mask": torch.zeros(SCORES, dtype=torch.bool)}, "the mask is bool"),
        ({"value_bias": torch.zeros(WIDTH + 1)}, "value_bias has shape"),
        ({"dropout_mask": torch.zeros(15, dtype=torch.uint8)}, r"bits take \[16\]"),
    ],
)
def test_bad_arguments_are_refused(change, complaint):
    leaves, options = arguments()
    with pytest.raises((ValueError, TypeError), match=complaint):
        multi_head_attention(**leaves | options | change)
