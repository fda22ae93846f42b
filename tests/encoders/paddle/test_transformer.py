"""`fuse_transformer` gives what `paddle.nn.TransformerEncoder` gives, on the kernels or with a notice."""

import copy
import sys
import types
import warnings

import numpy as np
import paddle
import pytest
from paddle import nn

from bert_parity.encoders.paddle import fuse_transformer, unfuse_transformer
from bert_parity.encoders.paddle.transformer_inspection import PADDLENLP
from bert_parity.encoders.recording import recording
from bert_parity.fixtures.core.errors import InputError, InputNotice

pytestmark = pytest.mark.paddle

KEEP = np.arange(7) < np.array([[7], [4], [3]])
ADDITIVE = np.where(KEEP, 0, -1e4).astype(np.float32)[:, None, None]


@pytest.fixture(autouse=True)
def notices():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", InputNotice)
        yield lambda: [
            str(x.message) for x in caught if x.category is InputNotice and "CPU" not in str(x.message)
        ]


def stock_encoder(final_norm=False, **options):
    layer = nn.TransformerEncoderLayer(64, 2, 96, **{"activation": "gelu", "act_dropout": 0} | options)
    encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(64) if final_norm else None)
    for parameter in encoder.parameters():
        parameter.set_value(parameter + 0.1 * paddle.randn(parameter.shape))
    encoder.eval()
    return encoder


def twins(**options):
    stock = stock_encoder(**options)
    return stock, fuse_transformer(copy.deepcopy(stock))


def results(model, mask, read):
    """The rows that are `read`, and all gradients but that of the key's bias, which is only noise."""
    hidden, upstream = map(
        paddle.to_tensor, np.random.default_rng(0).standard_normal((2, 3, 7, 64), np.float32)
    )
    hidden.stop_gradient = False
    model.clear_gradients()
    output = model(hidden, None if mask is None else paddle.to_tensor(mask)) * paddle.to_tensor(
        read[..., None], "float32"
    )
    (output * upstream).sum().backward()
    gradients = [x.grad for name, x in model.named_parameters() if not name.endswith("k_proj.bias")]
    return [x.numpy() for x in (output, hidden.grad, *gradients)]


@pytest.fixture
def agree(close):
    def check(stock, fused, mask=ADDITIVE, read=KEEP):
        """Gives the number of rows of each layer that the kernels ran."""
        rows = []
        with recording(lambda _, name, way, x: (name, way) == ("output", "forward") and rows.append(len(x))):
            found = results(fused, mask, read)
        for ours, theirs in zip(found, results(stock, mask, read), strict=True):
            close(ours, theirs)
        return rows

    return check


@pytest.mark.parametrize(
    "options",
    [{}, {"normalize_before": True, "final_norm": True}, {"bias_attr": False, "activation": "swish"}],
)
def test_each_form_of_a_layer_in_both_kinds_of_graph(agree, same, notices, options):
    stock, fused = twins(dropout=0.0, **options)
    assert agree(stock, fused) == [14, 14]
    fused.train()  # or `to_static` builds no backward pass
    expected = results(fuse_transformer(fused, compute_padding=True), ADDITIVE, KEEP)
    same(results(paddle.jit.to_static(fused, full_graph=True), ADDITIVE, KEEP), expected)
    assert not notices()


def test_each_form_of_a_mask(agree):
    models, every = twins(), np.ones_like(KEEP)
    assert (
        agree(*models, KEEP[:, None, None])
        == agree(*models, KEEP[:, None, None].astype(np.int64))
        == [14, 14]
    )
    for mask in (None, ADDITIVE[..., ::-1].copy(), ADDITIVE / 5e3, np.tri(7, dtype=bool), ADDITIVE[1, 0, 0]):
        assert agree(*models, mask, every) == [21, 21]


class Tagger(nn.Layer):
    def __init__(self):
        super().__init__()
        self.encoder = stock_encoder()

    def forward(self, hidden, mask):
        return self.encoder(hidden, src_mask=mask).cumsum(1)


def test_an_unknown_model_gets_its_padded_rows(agree, notices, same):
    stock, every = Tagger(), np.ones_like(KEEP)
    fused = fuse_transformer(copy.deepcopy(stock))
    assert agree(stock, fused, read=every) == [21, 21] and "may read padded rows" in notices()[0]
    assert agree(stock, fuse_transformer(fused, compute_padding=False)) == [14, 14]
    assert list(fused.state_dict()) == list(stock.state_dict())
    same(results(unfuse_transformer(fused), ADDITIVE, every), results(stock, ADDITIVE, every))


def test_dropout_follows_the_seed_and_the_mode():
    _, fused = twins()
    evaluated = results(fused, ADDITIVE, KEEP)[0]
    fused.train()
    outputs = [(paddle.seed(seed), results(fused, ADDITIVE, KEEP)[0])[1] for seed in (1, 1, 2)]
    assert [np.array_equal(outputs[0], x) for x in (*outputs[1:], evaluated)] == [True, False, False]


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


# Each with what its notice says.
CHANGES = {
    "is a ": lambda layer: setattr(layer.linear1, "__class__", Doubling),
    "has a hook": lambda layer: layer.norm1.register_forward_post_hook(lambda _, __, output: 2 * output),
    "activation": lambda layer: setattr(layer, "activation", paddle.tanh),
    "two epsilons": lambda layer: setattr(layer.norm2, "_epsilon", 1e-3),
    "another mode": lambda layer: setattr(layer.dropout1, "mode", "downscale_in_infer"),
}


@pytest.mark.parametrize("notice", CHANGES)
def test_a_change_after_fusing_gives_stock_s_result(agree, notices, notice):
    models = twins()
    for model in models:
        CHANGES[notice](model.layers[1])
    assert not agree(*models) and notice in notices()[0]


def test_replaced_code_and_inner_dropout(agree, notices, monkeypatch, close):
    stock, fused = twins(act_dropout=0.5)
    for model in (stock, fused):
        model.train()
    close(*((paddle.seed(0), results(model, ADDITIVE, KEEP)[0])[1] for model in (fused, stock)))
    models, original = twins(), nn.LayerNorm.forward
    monkeypatch.setattr(nn.LayerNorm, "forward", lambda self, x: 2 * original(self, x))
    assert not agree(*models)
    assert "act_dropout" in notices()[0] and "replaced LayerNorm.forward" in notices()[1]


def test_paddlenlp_s_further_arguments(monkeypatch, notices):
    module = types.ModuleType(PADDLENLP)
    module.BaseModelOutputWithPastAndCrossAttentions = types.SimpleNamespace

    def forward(
        self,
        src,
        src_mask,
        cache=None,
        output_attentions=False,
        output_hidden_states=False,
        return_dict=False,
    ):
        return "stock"

    monkeypatch.setitem(sys.modules, PADDLENLP, module)
    monkeypatch.setattr(
        nn.TransformerEncoder,
        "forward",
        types.FunctionType(forward.__code__, vars(module), None, forward.__defaults__),
    )
    fused, hidden = twins()[1], paddle.randn([3, 7, 64])
    last, states = fused(hidden, output_hidden_states=True)
    assert len(states) == 3 and states[0] is hidden and states[-1] is last
    assert fused(hidden, return_dict=True).last_hidden_state.equal_all(last) and not notices()
    assert fused(hidden, output_attentions=True) == "stock"


def test_a_model_without_an_encoder_is_refused():
    with pytest.raises(InputError, match="Linear holds no paddle"):
        fuse_transformer(nn.Linear(2, 2))
