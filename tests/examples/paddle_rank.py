"""One of two ranks under paddle.distributed.launch."""

import zlib  # noqa: F401  (before Paddle 2.6.2, which would corrupt it)
from unittest import mock

import numpy as np
import paddle
import pretrain_paddle as example
import pretraining
import pretraining_options
import ranks
from paddle import distributed


def gradients(batch):
    model = example.build_model(ranks.STILL, "float32", 0)
    example.loss_of(model, [paddle.to_tensor(array) for array in batch]).backward()
    return [parameter.grad.numpy() for parameter in model.parameters()]


def is_same_on_both_ranks(tensor):
    return np.array_equal(example.mean_over_ranks(tensor).numpy(), tensor.numpy())


def check_dropout():
    encoder = example.build_model(ranks.DROPPING, "float32", 0)._layers.encoder
    hidden = paddle.linspace(-1, 1, 8 * 64).reshape([1, 8, 64])
    with paddle.no_grad():
        assert not is_same_on_both_ranks(encoder(hidden)[-1])
        encoder.eval()
        assert is_same_on_both_ranks(encoder(hidden)[-1])


def main():
    example.main(["--steps", "2", "--batch-size", "4", "--device", "cpu"])
    own, joined = ranks.batches(distributed.get_rank())
    with mock.patch.object(distributed, "get_world_size", lambda: 1):
        expected = gradients(joined)
    ranks.assert_same_gradients(gradients(own), expected)
    check_dropout()
    with pretraining.workspace() as folder:
        example.train(
            pretraining_options.parse(pretraining_options.option_parser(""), ranks.lamb_words("together", 2)),
            folder,
        )
    distributed.barrier()


if __name__ == "__main__":
    main()
