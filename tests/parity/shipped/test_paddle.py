import numpy as np
import pytest

from bert_parity.fixtures import BertConfig, generate_fixture
from bert_parity.parity import check

pytestmark = pytest.mark.paddle

# Paddle's names for the modules of its own layer.
ROLES = {
    "self_attn.q_proj": "query",
    "self_attn.k_proj": "key",
    "self_attn.v_proj": "value",
    "self_attn.out_proj": "attention_output",
    "linear1": "ffn_in",
    "linear2": "ffn_out",
    "norm1": "attention_norm",
    "norm2": "ffn_norm",
}


def saved(fixture, folder, activations):
    paddle = pytest.importorskip("paddle")

    class Encoder(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.layers = paddle.nn.LayerList(
                paddle.nn.TransformerEncoderLayer(64, 4, 160, activation=name) for name in activations
            )

        def forward(self, hidden_states, attention_mask):
            mask = (attention_mask.astype("float32")[:, None, None] - 1) * 1e9
            for layer in self.layers:
                hidden_states = layer(hidden_states, mask)
            return hidden_states

    model = Encoder()
    for index, layer in enumerate(model.layers):
        weights = fixture.layer_weights(index)
        for name, parameter in layer.named_parameters():
            module, _, kind = name.rpartition(".")
            parameter.set_value(np.ascontiguousarray(weights[f"{ROLES[module]}.{kind}"].T))
    model.eval()
    inputs = [
        paddle.static.InputSpec([None, None, 64], "float32", "hidden_states"),
        paddle.static.InputSpec([None, None], "int64", "attention_mask"),
    ]
    paddle.jit.save(model, str(folder / "model"), inputs)
    return next(path for path in folder.iterdir() if path.suffix in (".json", ".pdmodel"))


@pytest.mark.parametrize(("middle", "findings"), [("gelu", []), ("relu", [("activation", 1)])])
def test_an_inference_model(middle, findings, tmp_path):
    config = BertConfig(200, 64, 3, 4, 160, "gelu_erf", layer_norm_eps=1e-5)
    fixture = generate_fixture(config, [20, 7, 13])
    path = saved(fixture, tmp_path, ["gelu", middle, "gelu"])
    (result,) = check(path, fixture=fixture, scenarios="holes").targets
    assert {item.status for item in result.scenarios} == {"failed" if findings else "passed"}
    assert [(item.cause, item.key.layer) for item in result.findings] == findings
    assert {item.key.layer for item in result.comparisons if item.case == "isolated"} == {0, 1, 2}
