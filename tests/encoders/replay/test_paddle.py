"""Paddle's encoder is replayed by the same code, and asks Paddle to compute nothing for it."""

import numpy as np
import pytest

from bert_parity.kernels.backends import use_replay

pytestmark = pytest.mark.paddle


@pytest.fixture(params=["pretend", pytest.param("gpu", marks=pytest.mark.gpu)])
def paddle(request, pretend):
    pytest.importorskip("bert_parity.encoders.paddle")
    import paddle

    from bert_parity.encoders.paddle import memory

    if request.param == "gpu" and not paddle.is_compiled_with_cuda():
        pytest.skip("needs a GPU build of Paddle")
    before = paddle.get_device()
    paddle.set_device("gpu" if request.param == "gpu" else "cpu")
    yield paddle, lambda: request.param == "gpu" or pretend(memory)
    paddle.set_device(before)


@pytest.mark.filterwarnings("ignore:.*kernels")
@pytest.mark.parametrize("every", [False, True])
def test_a_replayed_step_gives_the_same_results(paddle, make_config, arrays, same, passes_run, every):
    from bert_parity.encoders.paddle import BertEncoder
    from bert_parity.encoders.paddle.memory import to_tensor

    (paddle, install), (hidden, mask, gradient) = paddle, arrays
    encoder = BertEncoder(make_config(0.1))
    encoder.layers[0].output.dense.bias.stop_gradient = True
    batches = [
        (to_tensor(hidden, False), to_tensor(np.roll(mask, shift))) for shift in range(3) for _ in "ab"
    ]
    upstream = to_tensor(gradient)
    install()

    def step(x, keep, key):
        outputs = encoder(x, keep, every, dropout_key=key)
        paddle.autograd.backward(
            [outputs[0]], [upstream]
        )  # Of all the layers' outputs, only the first is used.
        found = [None if leaf.grad is None else leaf.grad.numpy() for leaf in (x, *encoder.parameters())]
        for parameter in encoder.parameters():
            parameter.clear_gradient(False)
        return [*(output.numpy() for output in outputs), *found]

    for key in range(3):
        replayed = step(*batches[2 * key], key)
        with use_replay(False):
            same(replayed, step(*batches[2 * key + 1], key))
    assert len(passes_run) == 6


@pytest.mark.filterwarnings("ignore:.*kernels")
def test_inference_waits_for_its_first_batch_alone(paddle, make_config, arrays, same, waits):
    from bert_parity.encoders.paddle import BertEncoder
    from bert_parity.encoders.paddle.memory import to_tensor

    (paddle, install), (hidden, mask, _) = paddle, arrays
    encoder = BertEncoder(make_config())
    batches = [(to_tensor(hidden), to_tensor(np.roll(mask, shift))) for shift in range(3)]
    install()
    with paddle.no_grad():
        kept = [encoder(*tensors, False)[-1] for tensors in batches]
        assert len(waits) == 1
        with use_replay(False):
            same([x.numpy() for x in kept], [encoder(*tensors, False)[-1].numpy() for tensors in batches])
