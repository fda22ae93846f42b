"""What is Paddle's own in the twins. tests/parity/replacements holds their numbers to PyTorch's."""

import zlib  # noqa: F401  Paddle 2.6.2 breaks it unless it is loaded first.

import numpy as np
import pytest

paddle = pytest.importorskip("paddle")

from bert_parity.encoders.paddle import EncdecMultiheadAttn, SelfMultiheadAttn, decoder  # noqa: E402
from bert_parity.encoders.paddle.memory import set_parameter, to_tensor  # noqa: E402

pytestmark = [pytest.mark.paddle, pytest.mark.filterwarnings("ignore:Paddle .* own kernels")]


def normal(*shape):
    return to_tensor(np.random.default_rng(sum(shape)).standard_normal(shape, np.float32))


@pytest.mark.parametrize("kind", [SelfMultiheadAttn, EncdecMultiheadAttn])
def test_a_seed_gives_both_impls_the_same_weights_within_apexs_bound(kind):
    weights = []
    for impl in ("fast", "default"):
        paddle.seed(3)
        weights.append(
            [x.numpy() for x in kind(64, 4, bias=True, include_norm_add=True, impl=impl).parameters()]
        )
    assert all(np.array_equal(*pair) for pair in zip(*weights, strict=True))
    assert all(0.99 < abs(x).max() / (3 / 64) ** 0.5 < 1.00001 for x in weights[0] if x.ndim == 2)
    assert (weights[0][-2] == 1).all() and not weights[0][-1].any()


@pytest.mark.parametrize("impls", [("fast", "default"), ("default", "fast")])
def test_a_state_dict_of_the_other_impl_loads(impls):
    source, target = (SelfMultiheadAttn(16, 2, include_norm_add=True, impl=impl) for impl in impls)
    for parameter in source.parameters():
        set_parameter(parameter, normal(*parameter.shape).numpy())
    assert target.set_state_dict(source.state_dict()) == ([], [])
    pairs = zip(source.parameters(), target.parameters(), strict=True)
    assert all(np.array_equal(first.numpy(), second.numpy()) for first, second in pairs)


def test_the_decoders_cache_grows_in_place():
    weights = decoder.DecoderWeights(2, 16)
    weights.to_half()
    fused, caches = decoder.CustomDecoder(2, 2, 8, weights, True), decoder.init_op_cache(2, 3, 1, 5, 16, True)
    x, memory = (to_tensor(normal(3, length, 16).numpy().astype(np.float16)) for length in (1, 5))
    lengths, addresses = to_tensor(np.array([1, 5, 3], np.int32)), set()
    for step in range(4):
        x, *caches = fused(x, memory, lengths, *caches)
        assert caches[0].shape == [2, 2, step + 1, 3, 16]
        addresses.add(caches[0].data_ptr())
    assert len(addresses) == 1 and np.isfinite(x.numpy()).all()
    assert decoder.sequence_mask(lengths).numpy().sum(axis=1).tolist() == [1, 5, 3]


@pytest.mark.parametrize("full_graph", [False, True])
def test_to_static_gives_the_dynamic_results(full_graph):
    class Model(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.attention = EncdecMultiheadAttn(16, 2, 0.2, bias=True, include_norm_add=True)

        def forward(self, query, key, hidden):
            return self.attention(query, key, key, hidden, dropout_key=5)[0] * 2

    def train(call):
        query = normal(5, 3, 16)
        query.stop_gradient = False
        model.clear_gradients()
        output = call(query, normal(4, 3, 16), to_tensor(np.eye(3, 4, dtype=bool)))
        paddle.autograd.backward([output], [normal(5, 3, 16)])
        return [
            x.numpy() for x in (output, query.grad, *(parameter.grad for parameter in model.parameters()))
        ]

    model = Model()
    expected = train(model)
    found = train(paddle.jit.to_static(model, full_graph=full_graph))
    assert all(np.array_equal(*pair) and pair[0].any() for pair in zip(found, expected, strict=True))
