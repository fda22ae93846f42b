"""Tests that take `device` leave Paddle nothing to compute, so they also run where its own kernels do not."""

import numpy as np
import pytest

from bert_parity.kernels.backends import use_backend

pytest.importorskip("paddle")

import paddle

from bert_parity.encoders.paddle import BertEncoder
from bert_parity.encoders.paddle.memory import set_parameter, to_numpy, to_tensor


@pytest.fixture(autouse=True)
def on_the_host():
    previous = paddle.get_device()
    paddle.set_device("cpu")
    paddle.seed(0)
    yield
    paddle.disable_static()
    paddle.set_default_dtype("float32")
    paddle.set_device(previous)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, on_the_host):
    """With "cuda", a GPU build of Paddle lends its memory, and a CPU build's tensors are staged."""
    if request.param == "cuda" and paddle.is_compiled_with_cuda():
        paddle.set_device("gpu:0")
    with use_backend("cuda" if request.param == "cuda" else "auto"):
        yield request.param


@pytest.fixture
def enable_static():
    """Paddle's own returns to the default device, which in a GPU build is the card."""

    def enable():
        chosen = paddle.get_device()
        paddle.enable_static()
        paddle.set_device(chosen)

    return enable


@pytest.fixture
def build(make_config):
    """An encoder with seeded weights, whose biases and norms are not trivial."""

    def make(dropout=0.0, dtype="float32", **changes):
        encoder, random = BertEncoder(make_config(dropout, **changes), dtype=dtype), np.random.default_rng(1)
        for name, parameter in encoder.named_parameters():
            gain = len(parameter.shape) == 1 and name.endswith("weight")
            set_parameter(parameter, random.normal(gain, 0.15, parameter.shape).astype(np.float32))
        return encoder

    return make


@pytest.fixture
def step():
    """One pass over arrays: the last output, the input's gradient and every parameter's."""

    def run(model, hidden, mask, gradient, call=None, **options):
        for parameter in model.parameters():
            parameter.clear_gradient(False)
        hidden = to_tensor(hidden, stop_gradient=False)
        output = (call or model)(hidden, None if mask is None else to_tensor(mask), **options)[-1]
        paddle.autograd.backward([output], [to_tensor(gradient)])
        gradients = [hidden.grad, *(parameter.grad for parameter in model.parameters())]
        return [None if tensor is None else to_numpy(tensor) for tensor in (output, *gradients)]

    return run


@pytest.fixture
def same():
    def check(actual, expected):
        assert len(actual) == len(expected) > 0
        for index, (first, second) in enumerate(zip(actual, expected, strict=True)):
            assert first.dtype == second.dtype and np.array_equal(first, second), index
        assert expected[0].astype(np.float32).any()

    return check
