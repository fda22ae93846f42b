"""Models that are checked with the weights that they loaded themselves."""

import dataclasses

import pytest
from ports import found, port

from bert_parity.fixtures import export_weights, generate_fixture

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture(scope="module")
def whole(small):
    return generate_fixture(small.config, [20, 7, 13], seed=5, embeddings=True)


def swap(state, first, second):
    for kind in ("weight", "bias"):
        state[f"{first}.{kind}"], state[f"{second}.{kind}"] = (
            state[f"{second}.{kind}"],
            state[f"{first}.{kind}"],
        )


LAYER = "encoder.layer.1"
CONVERSIONS = {
    "right": (lambda s: None, (None, None)),
    "transposed": (
        lambda s: s.update(
            {f"{LAYER}.attention.self.value.weight": s[f"{LAYER}.attention.self.value.weight"].T}
        ),
        ("weight-transposed", (1, "value.weight")),
    ),
    "swapped": (
        lambda s: swap(s, f"{LAYER}.attention.self.query", f"{LAYER}.attention.self.key"),
        ("qkv-layout", (1, "query.weight")),
    ),
    "forgotten": (
        lambda s: [s.pop(name) for name in list(s) if name.startswith(LAYER)],
        ("weights-not-loaded", (1, "query.weight")),
    ),
    "no-bias": (lambda s: s.pop(f"{LAYER}.output.dense.bias"), ("bias-missing", (1, "ffn_out.bias"))),
    "half": (
        lambda s: s.update({name: value.half() for name, value in s.items() if name.startswith(LAYER)}),
        ("reduced-precision", (1, "query.weight")),
    ),
    "norms": (
        lambda s: swap(s, f"{LAYER}.output.LayerNorm", f"{LAYER}.attention.output.LayerNorm"),
        (None, (1, "attention_norm.weight")),
    ),
    "pooler": (
        lambda s: s.update({"pooler.dense.weight": s["pooler.dense.weight"].T}),
        ("weight-transposed", (3, "pooler.weight")),
    ),
    "positions": (
        lambda s: s.pop("embeddings.position_embeddings.weight"),
        ("weights-not-loaded", (-1, "embeddings.position.weight")),
    ),
}


@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_keep_weights_checks_the_users_conversion(run, whole, transformers, conversion):
    mistake, expected = CONVERSIONS[conversion]

    def build(config):
        arrays = export_weights(whole.weights, whole.config, "huggingface", whole.outer_weights)
        state = {name: torch.tensor(array) for name, array in arrays.items()}
        mistake(state)
        model = transformers.BertModel(config)
        model.load_state_dict(state, strict=False)
        return model

    assert found(run(build, fixture=whole, keep_weights=True)) == expected
    if conversion == "transposed":  # Loading the fixture would have papered over it.
        assert run(build, fixture=whole).passed


def test_a_model_is_left_with_the_weights_that_it_came_with(run, small):
    model = port()(small.config)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    assert found(run(model, keep_weights=True))[0] == "weights-not-loaded"
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert type(model.layer[0].output.dense) is nn.Linear


@pytest.mark.hub
def test_a_pretrained_model_with_its_own_weights(run, pretrained, transformers):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    report = run(
        lambda _: transformers.AutoModel.from_pretrained(name),
        fixture=pretrained(name),
        keep_weights=True,
        forward_only=True,
    )
    assert report.passed, str(report)


def test_a_parameter_from_another_layer_is_named_though_the_two_are_alike(run, small):
    first = small.weights["layer.0.ffn_norm.weight"]
    fixture = dataclasses.replace(small, weights={**small.weights, "layer.1.ffn_norm.weight": first * 1.1})

    def build(config):
        model = port()(config)
        weights = export_weights(
            {**fixture.weights, "layer.1.ffn_norm.weight": first}, fixture.config, "huggingface"
        )
        model.load_state_dict(
            {name.removeprefix("encoder."): torch.tensor(array) for name, array in weights.items()}
        )
        return model

    assert "holds layer 0's ffn_norm.weight" in str(run(build, fixture=fixture, keep_weights=True))
