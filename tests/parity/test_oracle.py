import dataclasses
import math
import subprocess
import sys

import numpy as np
import pytest

from bert_parity.fixtures import BertConfig, generate_fixture
from bert_parity.fixtures.model.precision import BFLOAT16, FLOAT32
from bert_parity.kernels.core import dropout
from bert_parity.parity.core.arrays import cast, keep_mantissa, round_to, upload
from bert_parity.parity.core.probes import probe_fixture
from bert_parity.parity.core.tensors import BACKWARD, FORWARD, UNSEEN
from bert_parity.parity.oracle.arithmetic import Exact
from bert_parity.parity.oracle.model import Oracle
from bert_parity.parity.oracle.pooler import pool

KEY = 2**62 + 12345


def run_oracle(oracle, index=0):
    seen = {}

    def keep(direction, name, value):
        if name not in UNSEEN:
            seen[direction, name] = value
        return value

    layer = dataclasses.replace(oracle.layer(index), tap=keep)
    x, dy = (
        oracle.real_rows(a).astype(np.float64)
        for a in (oracle.fixture.hidden_states, oracle.fixture.output_gradient)
    )
    layer.backward(layer.forward(x)[1], dy)
    return seen


def run_autograd(torch, fixture, index, p):
    """The same layer from PyTorch's own operations, on padded tensors, in float64."""
    functional, config = torch.nn.functional, fixture.config
    real, heads = fixture.mask == 1, config.num_attention_heads
    weights = {
        n: torch.tensor(a, dtype=torch.float64, requires_grad=True)
        for n, a in fixture.layer_weights(index).items()
    }
    t = {"input": torch.tensor(fixture.hidden_states, dtype=torch.float64, requires_grad=True)}

    def kept(name):
        site, attention = dropout.site(index, name), name == "attention"
        keep = np.ones((len(real), heads, real.shape[1], real.shape[1]) if attention else t["input"].shape)
        for b, positions in enumerate(real):
            if (n := int(positions.sum())) and attention:
                bits = dropout.attention_keep(KEY, site, p, b, heads, n, n)
                keep[b][:, np.outer(positions, positions)] = bits.reshape(heads, -1)
            elif n:
                keep[b, positions] = dropout.hidden_keep(KEY, site, p, b, n, config.hidden_size)
        return torch.tensor(keep * dropout.keep_scale(p))

    def dense(name, x):
        return functional.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(name, x):
        return functional.layer_norm(
            x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"], config.layer_norm_eps
        )

    activate = {
        "gelu_erf": functional.gelu,
        "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
        "relu": functional.relu,
        "swish": functional.silu,
    }[config.hidden_act]
    t |= {f"attention.{name}": dense(name, t["input"]) for name in ("query", "key", "value")}
    q, k, v = (
        t[f"attention.{name}"].unflatten(-1, (heads, -1)).transpose(1, 2)
        for name in ("query", "key", "value")
    )
    scores = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(torch.tensor(~real)[:, None, None], -1e300)
    t["attention.context"] = (scores.softmax(-1) * kept("attention") @ v).transpose(1, 2).flatten(2)
    t["attention.residual"] = t["input"] + dense("attention_output", t["attention.context"]) * kept(
        "attention_output"
    )
    t["attention.norm"] = norm("attention_norm", t["attention.residual"])
    t["ffn.preactivation"] = dense("ffn_in", t["attention.norm"])
    t["ffn.activation"] = activate(t["ffn.preactivation"])
    t["ffn.residual"] = t["attention.norm"] + dense("ffn_out", t["ffn.activation"]) * kept("ffn_output")
    t["output"] = t["ffn.norm"] = norm("ffn_norm", t["ffn.residual"])
    for tensor in t.values():
        tensor.retain_grad()
    t["output"].backward(torch.tensor(fixture.output_gradient, dtype=torch.float64))
    return (
        {(FORWARD, name): tensor.detach().numpy()[real] for name, tensor in t.items()}
        | {(BACKWARD, name): tensor.grad.numpy()[real] for name, tensor in t.items()}
        | {(BACKWARD, name): tensor.grad.numpy() for name, tensor in weights.items()}
    )


@pytest.mark.parametrize("p", [0.0, 0.25])
@pytest.mark.parametrize("activation", ["gelu_erf", "gelu_tanh", "relu", "swish"])
def test_every_tensor_and_gradient_equals_autograd(activation, p):
    torch = pytest.importorskip("torch")
    fixture = generate_fixture(BertConfig(10, 24, 2, 3, 40, activation, layer_norm_eps=1e-3), [9] * 4, seed=1)
    mask = np.array(
        [[1] * 9, [0] * 9, [0, 0, 1, 1, 0, 1, 0, 1, 1], [1] + [0] * 8]
    )  # Full, empty, holes, one.
    fixture = dataclasses.replace(fixture, mask=mask)
    found, expected = run_oracle(Oracle(fixture, FLOAT32, p, KEY), 1), run_autograd(torch, fixture, 1, p)
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, rtol=1e-11, atol=1e-12, err_msg=str(name))


@pytest.mark.hub
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"])
def test_output_equals_hugging_faces_own_model_on_real_text(name, pretrained):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    fixture = pretrained(name)
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="sdpa").double().eval()
    with torch.no_grad():
        theirs = model(torch.tensor(fixture.tokens.input_ids), attention_mask=torch.tensor(fixture.mask))
    oracle = Oracle(fixture)
    ours = oracle.output()
    # The fixture keeps the embeddings' output in float32, and that rounding is the whole difference.
    np.testing.assert_allclose(ours, theirs.last_hidden_state.numpy()[fixture.mask == 1], rtol=0, atol=5e-6)
    np.testing.assert_allclose(pool(oracle, Exact(), ours), theirs.pooler_output, rtol=0, atol=5e-6)


def test_the_oracle_imports_none_of_the_kernels_arithmetic():
    code = "import sys, bert_parity.parity.oracle.model; print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "bert_parity.parity.oracle.layer" in modules
    assert not [
        name
        for name in modules
        if name.startswith(("bert_parity.kernels.cpu", "bert_parity.kernels.ops.", "bert_parity.encoders"))
    ]


def test_the_probe_shows_an_eps_that_the_fixture_hides(small):
    other = dataclasses.replace(small, config=small.config.replace(layer_norm_eps=1e-9))
    plain, probed = (
        [Oracle(view(f)).output() for f in (small, other)]
        for view in (lambda f: f, lambda f: probe_fixture(f, FLOAT32))
    )
    assert abs(plain[0] - plain[1]).max() < 1e-8 * abs(plain[0]).max()
    assert abs(probed[0] - probed[1]).max() > 1e-4 * abs(probed[0]).max()


def test_rounding_agrees_with_the_dtypes_own():
    values = np.random.default_rng(0).normal(size=20_000).astype(np.float32) * 100
    values[:2] = 1 + 2.0**-8, 1 + 3 * 2.0**-8  # Ties go to the even neighbour.
    np.testing.assert_array_equal(
        round_to(values, BFLOAT16), values.astype(BFLOAT16.stored).astype(np.float32)
    )
    np.testing.assert_array_equal(upload(cast(values, "bfloat16"), np), round_to(values, BFLOAT16))
    assert keep_mantissa(np.float32([-44.5477]), 10) == -44.5625


@pytest.mark.gpu
def test_cupy_gives_what_numpy_gives(small):
    import cupy

    found, expected = (run_oracle(Oracle(small, BFLOAT16, 0.1, KEY, xp)) for xp in (cupy, np))
    for name, array in expected.items():
        np.testing.assert_allclose(found[name].get(), array, rtol=1e-10, atol=1e-11, err_msg=str(name))
