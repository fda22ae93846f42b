"""Both frameworks in one process."""

import numpy as np
import paddle
import pytest

from bert_parity.encoders.paddle import BertConfig, NewBertEncoder
from bert_parity.encoders.paddle import functional as paddle_functional
from bert_parity.encoders.paddle.memory import to_numpy, to_tensor

torch = pytest.importorskip("torch")

from bert_parity.encoders.pytorch import BertEncoder  # noqa: E402
from bert_parity.encoders.pytorch import functional as torch_functional  # noqa: E402

pytestmark = pytest.mark.paddle

FLAGS = ("unpad", "unpad_fmha", "fused_bias_mha", "fused_bias_fc", "weight_transpose", "fused_dropout_add_ln")


@pytest.fixture
def torch_device(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    return device


def draw_weights(hidden, wide):
    random = np.random.default_rng(0)
    shapes = {
        "qkv": (3 * hidden, hidden),
        "out": (hidden, hidden),
        "in": (wide, hidden),
        "ffn": (hidden, wide),
    }
    dense = {name: random.normal(0, shape[1] ** -0.5, shape) for name, shape in shapes.items()}
    weights = dense | {name: random.normal(1, 0.1, hidden) for name in ("norm", "last")}
    return {
        name: (weight.astype(np.float16), random.normal(0, 0.1, len(weight)).astype(np.float16))
        for name, weight in weights.items()
    }


def set_paddle_weights(layer, weights):
    layer.attention.fmha.Wqkv.set_value(weights["qkv"][0])
    layer.attention.fmha.Bqkv.set_value(weights["qkv"][1])
    for module, name in (
        (layer.attention.output.dense, "out"),
        (layer.attention.output.layer_norm, "norm"),
        (layer.attention.output.fused_dropout_add_ln, "norm"),
        (layer.intermediate.dense, "in"),
        (layer.output.dense, "ffn"),
        (layer.output.layer_norm, "last"),
    ):
        module.weight.set_value(weights[name][0])
        module.bias.set_value(weights[name][1])


def set_torch_weights(layer, weights, device):
    layer.attention.self.Wqkv, layer.attention.self.Bqkv = (
        torch.from_numpy(x).to(device) for x in weights["qkv"]
    )
    for module, name in (
        (layer.attention.output.dense, "out"),
        (layer.attention.output.LayerNorm, "norm"),
        (layer.intermediate.dense, "in"),
        (layer.output.dense, "ffn"),
        (layer.output.LayerNorm, "last"),
    ):
        module.weight.data = torch.from_numpy(weights[name][0].T.copy().T).to(device)
        module.bias.data = torch.from_numpy(weights[name][1]).to(device)
    assert not layer.output.dense.weight.is_contiguous()


def test_the_mlperf_comparison_script(torch_device, same, enable_static):
    """At the benchmark's size on a GPU, and small on the host."""
    count, length, hidden, heads = (56, 512, 1024, 16) if torch_device == "cuda" else (3, 20, 128, 2)
    config = BertConfig(30522, hidden, 1, heads, 4 * hidden, "gelu", 0.0, 0.0)
    for flag in FLAGS:
        setattr(config, flag, True)
    weights, random = draw_weights(hidden, 4 * hidden), np.random.default_rng(1)
    x = random.standard_normal((count, length, hidden), np.float32).astype(np.float16)
    mask = (np.arange(length) < random.integers(1, length, (count, 1))).astype(np.int32)

    theirs = BertEncoder(config)
    set_torch_weights(theirs.layer[0], weights, torch_device)
    expected = theirs(*(torch.from_numpy(array).to(torch_device) for array in (x, mask)), False)[-1]
    expected = [expected.detach().cpu().numpy()]

    paddle.set_default_dtype(np.float16)
    ours = NewBertEncoder(config)
    set_paddle_weights(ours.layers[0], weights)
    state = {name: value.numpy() for name, value in ours.state_dict().items()}
    same([ours(paddle.to_tensor(x), paddle.to_tensor(mask))[-1].numpy()], expected)

    enable_static()
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, startup), paddle.static.scope_guard(paddle.static.Scope()):
        ours, executor = NewBertEncoder(config), paddle.static.Executor()
        output = ours(
            paddle.static.data("x", x.shape, "float16"), paddle.static.data("mask", mask.shape, "int32")
        )
        executor.run(startup)
        assert ours.set_state_dict(state) == ([], [])
        same(executor.run(main, {"x": x, "mask": mask}, output[-1:]), expected)


OFFSETS, KEY_OFFSETS, MASK = np.array([0, 3, 9]), np.array([0, 5, 7]), np.array([[1, 0, 1], [0, 1, 1]])
DROPOUT = {"dropout": 0.25, "dropout_key": 7}

CASES = {
    "attention": (
        lambda ops, put, *qkv: ops.attention(*qkv, put(OFFSETS), put(KEY_OFFSETS), **DROPOUT),
        [(9, 2, 32), (7, 2, 32), (7, 2, 32)],
    ),
    "qkv": (lambda ops, put, qkv: ops.attention_qkv(qkv, put(OFFSETS), **DROPOUT), [(10, 3, 2, 64)]),
    "linear": (
        lambda ops, put, *given: ops.linear(*given, activation="gelu_erf"),
        [(2, 5, 8), (24, 8), (24,)],
    ),
    "norm": (
        lambda ops, put, *given: ops.dropout_add_layer_norm(*given, offsets=put(OFFSETS), **DROPOUT),
        [(9, 32), (9, 32), (32,), (32,)],
    ),
    "packing": (lambda ops, put, x: ops.pad(*ops.unpad(x, put(MASK))), [(2, 3, 8)]),
}


@pytest.mark.parametrize("case", CASES)
def test_each_op_gives_the_bits_of_its_pytorch_twin(torch_device, same, case):
    call, shapes = CASES[case]
    random = np.random.default_rng(0)
    arrays = [random.normal(size=shape).astype(np.float16) for shape in shapes]

    def put(array):
        return torch.from_numpy(array).to(torch_device)

    theirs = [put(array).requires_grad_() for array in arrays]
    expected = call(torch_functional, put, *theirs)
    expected.backward(put(gradient := random.normal(size=expected.shape).astype(np.float16)))
    ours = [to_tensor(array, stop_gradient=False) for array in arrays]
    output = call(paddle_functional, to_tensor, *ours)
    paddle.autograd.backward([output], [to_tensor(gradient)])
    same(
        [to_numpy(tensor) for tensor in (output, *(x.grad for x in ours))],
        [tensor.detach().cpu().numpy() for tensor in (expected, *(x.grad for x in theirs))],
    )
