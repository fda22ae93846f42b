import numpy as np
import pytest

from bert_parity.fixtures.model.config import BertConfig

NOISE = {"float32": 2e-5, "float16": 6e-3, "bfloat16": 5e-2}


def in_float64(values):
    if type(values).__module__.startswith("torch"):
        values = values.detach().double().cpu().numpy()
    return np.asarray(values).astype(np.float64)


@pytest.fixture
def make_config():
    """Two small layers. Large initial weights keep attention from being flat."""

    def make(dropout=0.0, **changes):
        sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 96}
        rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
        return BertConfig(**(sizes | rates | {"initializer_range": 0.15} | changes))

    return make


@pytest.fixture
def arrays():
    """Hidden states, a mask with left padding, a hole and an empty sequence, and an upstream gradient."""
    random = np.random.default_rng(0)
    mask = np.array([[1] * 7, [0, 0, 1, 1, 1, 1, 1], [0] * 7, [1, 1, 0, 1, 0, 0, 0]], np.int32)
    hidden, gradient = random.standard_normal((2, 4, 7, 64), np.float32)
    return hidden, mask, gradient * mask[..., None].astype(np.float32)


@pytest.fixture
def close():
    """Asserts that the largest error is small beside the largest value. NaN and all-zero references fail."""

    def check(actual, expected, dtype="float32"):
        actual, expected = in_float64(actual), in_float64(expected)
        assert actual.shape == expected.shape
        assert np.abs(actual - expected).max() < NOISE[dtype] * np.abs(expected).max()

    return check


FAMILIES = {
    "modernbert": {"local_attention": 4, "global_attn_every_n_layers": 2},
    "modernbert with biases": {
        "local_attention": 4,
        "attention_bias": True,
        "mlp_bias": True,
        "norm_bias": True,
    },
    "mpnet": {},
    "nomic_bert": {},
    "albert": {"num_hidden_groups": 2},
}


@pytest.fixture(params=FAMILIES)
def family(request):
    """What a config needs for three layers that are not BERT's."""
    return {"model_type": request.param.split()[0], "num_hidden_layers": 3, **FAMILIES[request.param]}
