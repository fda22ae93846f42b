"""Correct encoders over many seeds.

PARITY_SEEDS=100 adds the scenarios, and gives the figures in docs/tolerances.md.
"""

import os
from dataclasses import replace

import pytest
from ports import port, torch_encoder

from bert_parity.fixtures import generate_fixture, preset_fixture
from bert_parity.fixtures.model.families import BERT
from bert_parity.fixtures.model.precision import PRECISIONS
from bert_parity.parity import assert_parity, check
from bert_parity.parity.pipeline import explaining

SEEDS = range(int(os.environ.get("PARITY_SEEDS", "1")))
PARTS = min(5, len(SEEDS))  # Separate tests, to spread over pytest-xdist's workers.

pytestmark = [pytest.mark.suite] if len(SEEDS) > 1 else []


def torch_models():
    pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")

    def eager(config):
        return transformers.BertModel._from_config(config, attn_implementation="eager").encoder

    def sdpa(config):
        return transformers.BertModel._from_config(config, attn_implementation="sdpa").encoder

    def torch_nn(config):
        return torch_encoder(config)

    return [eager, sdpa, torch_nn]


def failures_of(result):
    return {(item.key.layer, item.key.name) for item in result.comparisons if not item.passed}


def sweep(models, seeds, dtype, device, embeddings=False):
    worst = dict.fromkeys((model.__name__ for model in models), 0.0)
    failures = []
    for seed in seeds:
        fixture = preset_fixture(seed=seed, embeddings=embeddings)
        report = check(*models, fixture=fixture, dtype=dtype, device=device, seed=seed)
        failures += [] if report.passed else [str(report)]
        for result in report.targets:  # On the fixture's own batch.
            worst[result.name] = max(worst[result.name], *(item.ratio for item in result.comparisons))
    print(
        f"WORST {device} {dtype}, {len(seeds)} seeds:",
        *(f"{name} {ratio:.2f}" for name, ratio in worst.items()),
    )
    assert not failures, f"{len(failures)} false alarms, the first:\n{failures[0]}"


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_pytorch_encoders(device, dtype, part):
    sweep(torch_models(), SEEDS[part::PARTS], dtype, device)


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_whole_model_and_its_encoder(transformers, device, dtype, part):
    sweep([transformers.BertModel], SEEDS[part::PARTS], dtype, device, embeddings=True)


def test_a_lucky_honest_run_on_extreme_values_raises_no_alarm():
    assert_parity(torch_models()[0], seed=1, dtype="float16", device="cpu", scenarios="large-scores")


def test_a_running_sum_of_equal_terms_raises_no_alarm():
    fixture = preset_fixture(seed=88)
    assert_parity(
        torch_models()[2], fixture=fixture, seed=88, dtype="bfloat16", device="cpu", scenarios="expanded"
    )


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
    monkeypatch.setattr(explaining, "diagnose", lambda *_: [])  # Fifteen faults take long to name.
    eager = torch_models()[0]

    def wrong(config):
        model = eager(config)
        for parameter in model.layer[1].parameters():
            parameter.register_hook(lambda gradient: gradient * factor)
        return model

    fixture = pretrained("sentence-transformers/all-MiniLM-L6-v2", seed=1)
    right, spoiled = check(eager, wrong, fixture=fixture, dtype=dtype, device="cpu").targets
    assert right.status == "passed"
    assert failures_of(spoiled) == {(1, name) for name in BERT.layer_parameters if name != "key.bias"}


@pytest.mark.hub
@pytest.mark.paddle
def test_a_lone_token_that_is_nearly_all_one_feature_raises_no_alarm(pretrained):
    pytest.importorskip("paddle")
    fixture = pretrained("sentence-transformers/all-MiniLM-L6-v2", layers=2)
    assert_parity("paddle-stock", fixture=fixture, device="cpu", scenarios="length-1")


def changed(fixture, part, change):
    weights = {name: change(array) if part in name else array for name, array in fixture.weights.items()}
    return replace(fixture, weights=weights)


def test_the_least_exact_erf_in_use_passes(small):
    """PyTorch has it only on some CPUs, so it is spelled out. Trained models have such biases."""
    torch, eager = pytest.importorskip("torch"), torch_models()[0]

    class Gelu(torch.nn.Module):
        def forward(self, x):
            t = 1 / (1 + 0.3275911 * 0.5**0.5 * x.abs())
            powers = 0.254829592 + t * (
                -0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))
            )
            return 0.5 * x * (1 + x.sign() * (1 - t * powers * (-0.5 * x * x).exp()))

    def build(config):
        model = eager(config)
        for layer in model.layer:
            layer.intermediate.intermediate_act_fn = Gelu()
        return model

    fixture = changed(small, "ffn_in.bias", lambda bias: bias / 10 - 0.05)
    assert_parity(build, fixture=fixture, device="cpu", forward_only=True)


@pytest.mark.paddle
def test_paddles_tanh_gelu_passes_where_it_nearly_saturates(small):
    pytest.importorskip("paddle")
    fixture = generate_fixture(small.config.replace(hidden_act="gelu_tanh"), [20, 7, 13])
    fixture = changed(fixture, "ffn_in.bias", lambda bias: bias / 10 - 4.5)
    assert_parity(
        port("paddle", dict.fromkeys(range(3), "tanh")), fixture=fixture, device="cpu", forward_only=True
    )


def test_sharp_attention_raises_no_alarm_and_hides_no_wrong_gradient():
    sdpa = torch_models()[1]

    def wrong(config):
        model = sdpa(config)
        model.layer[1].attention.self.value.bias.register_hook(lambda gradient: gradient * 1.0001)
        return model

    fixture = changed(preset_fixture("tiny"), "query", lambda array: array * 20)
    right, spoiled = check(sdpa, wrong, fixture=fixture, device="cpu").targets
    assert right.status == "passed"
    assert failures_of(spoiled) == {(1, "value.bias")}


@pytest.mark.parametrize("activation", ["gelu", "gelu_new"], ids=["bert", "variant"])
def test_a_very_exact_reference_raises_no_alarm_and_hides_no_wrong_gradient(activation):
    eager, sdpa, _ = torch_models()

    def of(build, factor=1.0):
        def model(config):
            config.hidden_act = activation
            built = build(config)
            built.layer[1].attention.self.value.bias.register_hook(lambda gradient: gradient * factor)
            return built

        return model

    fixture = changed(preset_fixture("tiny"), "query", lambda array: array * 8)
    report = check(of(sdpa), of(sdpa, 1.0001), reference=of(eager), fixture=fixture, device="cpu")
    right, spoiled = report.targets
    assert right.status == "passed"
    assert failures_of(spoiled) == {(1, "value.bias")}
    assert ("reference differs from the oracle" in str(report)) == (activation != "gelu")
