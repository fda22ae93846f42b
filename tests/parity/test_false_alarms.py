"""Correct encoders over many seeds. PARITY_SEEDS=100 gives the figures in docs/tolerances.md."""

import os

import pytest

from bert_parity.fixtures.parameters import LAYER_PARAMETERS
from bert_parity.parity import check, checking
from bert_parity.parity.arrays import DTYPES

SEEDS = range(int(os.environ.get("PARITY_SEEDS", "1")))
PARTS = min(5, len(SEEDS))  # Separate tests, to spread over pytest-xdist's workers.


def torch_models():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

    def eager(config):
        return transformers.BertModel._from_config(config, attn_implementation="eager").encoder

    def sdpa(config):
        return transformers.BertModel._from_config(config, attn_implementation="sdpa").encoder

    def torch_nn(config):
        sizes = config.hidden_size, config.num_attention_heads, config.intermediate_size
        layer = torch.nn.TransformerEncoderLayer(
            *sizes, activation="gelu", layer_norm_eps=config.layer_norm_eps
        )
        return torch.nn.TransformerEncoder(layer, config.num_hidden_layers, enable_nested_tensor=False)

    return [eager, sdpa, torch_nn]


def sweep(models, seeds, dtype, device):
    worst = dict.fromkeys((model.__name__ for model in models), 0.0)
    failures = []
    for seed in seeds:
        report = check(*models, dtype=dtype, device=device, seed=seed)
        failures += [] if report.passed else [str(report)]
        worst = {result.name: max(worst[result.name], result.worst_ratio) for result in report.targets}
    print(
        f"WORST {device} {dtype}, {len(seeds)} seeds:",
        *(f"{name} {ratio:.2f}" for name, ratio in worst.items()),
    )
    assert not failures, f"{len(failures)} false alarms, the first:\n{failures[0]}"


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_pytorch_encoders(device, dtype, part):
    sweep(torch_models(), SEEDS[part::PARTS], dtype, device)


@pytest.mark.paddle
@pytest.mark.parametrize("part", range(PARTS))
def test_paddles_encoder(part):
    paddle = pytest.importorskip("paddle")

    def paddle_nn(config):
        sizes = config.hidden_size, config.num_attention_heads, config.intermediate_size
        layer = paddle.nn.TransformerEncoderLayer(*sizes, activation="gelu")
        encoder = paddle.nn.TransformerEncoder(layer, config.num_hidden_layers)
        for each in encoder.layers:
            each.norm1._epsilon = each.norm2._epsilon = config.layer_norm_eps
        return encoder

    sweep([paddle_nn], SEEDS[part::PARTS], "float32", "cpu")


@pytest.mark.hub
@pytest.mark.parametrize(("dtype", "factor"), [("float32", 1.0001), ("bfloat16", 1.25)])
def test_outlying_features_raise_no_alarm_and_hide_no_wrong_gradient(pretrained, monkeypatch, dtype, factor):
    monkeypatch.setattr(checking, "diagnose", lambda *_: [])  # Fifteen faults take long to name.
    eager = torch_models()[0]

    def wrong(config):
        model = eager(config)
        for parameter in model.layer[1].parameters():
            parameter.register_hook(lambda gradient: gradient * factor)
        return model

    fixture = pretrained("sentence-transformers/all-MiniLM-L6-v2", seed=1)
    right, spoiled = check(eager, wrong, fixture=fixture, dtype=dtype, device="cpu").targets
    assert right.status == "passed"
    failed = {(item.key.layer, item.key.name) for item in spoiled.comparisons if not item.passed}
    assert failed == {(1, name) for name in LAYER_PARAMETERS if name != "key.bias"}
