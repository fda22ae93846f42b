"""Each family against its model in `transformers`: the oracle, `convert` and a whole check."""

import importlib
import json
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from ports import torch_encoder

from bert_parity.fixtures import (
    InputError,
    checkpoint_fixture,
    convert_checkpoint,
    generate_fixture,
    load_fixture,
    preset_fixture,
    save_fixture,
)
from bert_parity.fixtures.io.checkpoint import read_checkpoint
from bert_parity.fixtures.io.export import export_weights
from bert_parity.fixtures.io.pretrained import token_fixture
from bert_parity.fixtures.naming.matching import match_parameters
from bert_parity.fixtures.scenarios.generate import PRESETS
from bert_parity.parity import check
from bert_parity.parity.core.outer_inputs import looked_up
from bert_parity.parity.core.tensors import BACKWARD, CHAIN
from bert_parity.parity.oracle.arithmetic import Exact
from bert_parity.parity.oracle.embeddings import embedding_gradients
from bert_parity.parity.oracle.model import Oracle

SIZES = {"hidden_size": 24, "num_attention_heads": 3, "num_hidden_layers": 4, "intermediate_size": 40}
NO_SPECIAL_IDS = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"))
MODERNBERT = SIZES | NO_SPECIAL_IDS | {"pad_token_id": 0}

# Name: (model_type, the fields of Hugging Face's config).
MODELS = {
    "distilbert": ("distilbert", {"dim": 24, "n_heads": 3, "n_layers": 2, "hidden_dim": 40}),
    "electra": ("electra", SIZES | {"embedding_size": 10}),
    "albert": ("albert", SIZES | {"embedding_size": 10}),
    "albert-groups": ("albert", SIZES | {"embedding_size": 10, "num_hidden_groups": 3}),
    "camembert": ("camembert", SIZES),
    "ernie": ("ernie", SIZES | {"use_task_id": True}),
    "mpnet": ("mpnet", SIZES),
    "modernbert": ("modernbert", MODERNBERT),
    "modernbert-biases": (
        "modernbert",
        MODERNBERT
        | dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias"), True)
        | {"local_attention": 10, "layer_types": ["sliding_attention", "full_attention"] * 2},
    ),
    "nomic_bert": ("nomic_bert", SIZES),
}
FAMILY_PRESETS = [name for name, preset in PRESETS.items() if preset.fields]

# Past the window and the last bucket: full, padded on the left, and with holes.
COLUMNS = np.arange(150)
MASK = np.stack([COLUMNS >= 0, COLUMNS >= 67, (COLUMNS % 7 > 1) & (COLUMNS < 140)]).astype(np.int32)


@pytest.fixture(scope="module", params=MODELS)
def saved(request, transformers, tmp_path_factory):
    """A random model with a task head, and the folder that its own library saved it to."""
    torch = pytest.importorskip("torch")
    model_type, fields = MODELS[request.param]
    config = transformers.AutoConfig.for_model(model_type, vocab_size=50, **fields)
    torch.manual_seed(0)
    model = transformers.AutoModelForMaskedLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.25 * torch.randn_like(parameter)
    folder = tmp_path_factory.mktemp(request.param)
    model.save_pretrained(folder)
    return model.base_model.double(), folder


def token_ids(config):
    return np.where(MASK, np.random.default_rng(0).integers(2, 50, MASK.shape), config.pad_token_id)


def hidden_states(model):
    torch = pytest.importorskip("torch")
    ids, mask = torch.tensor(token_ids(model.config)), torch.tensor(MASK)
    return model(ids, attention_mask=mask).last_hidden_state[mask == 1]


def run_oracle(fixture):
    """The output, and every parameter's gradient by its canonical name."""
    oracle, gradients, tape = Oracle(fixture), {}, []

    def add(names, direction, name, value):
        if name in names:
            gradients[names[name]] = gradients.get(names[name], 0) + value
        return value

    output = oracle.real_rows(fixture.hidden_states).astype(np.float64)
    for index in range(oracle.depth):
        layer = replace(oracle.layer(index), tap=partial(add, fixture.layer_names(index)))
        output, kept = layer.forward(output)
        tape.append((layer, kept))
    gradient = oracle.real_rows(fixture.output_gradient).astype(np.float64)
    for layer, kept in reversed(tape):
        gradient = layer.backward(kept, gradient)
    upstream = np.zeros_like(fixture.hidden_states)
    upstream[MASK == 1] = gradient
    ids = looked_up(fixture, {"token_type": fixture.config.type_vocab_size > 0}, CHAIN)
    outer = embedding_gradients(oracle, Exact(), ids, upstream).items()
    return output, gradients | {key.name: array for key, array in outer if key.direction == BACKWARD}


def test_the_oracle_has_the_output_and_every_gradient_of_transformers(saved):
    model, folder = saved
    ids = token_ids(model.config)
    fixture = token_fixture(read_checkpoint(folder), ids, 0 * ids, MASK, 0, embeddings=True, source="")
    output, gradients = run_oracle(fixture)
    theirs = hidden_states(model)
    theirs.backward(theirs.new_tensor(fixture.output_gradient[MASK == 1]))
    # A fixture keeps its embeddings in float32, and transformers its angles and some softmaxes.
    np.testing.assert_allclose(output, theirs.detach(), rtol=0, atol=2e-5)
    expected = {name: item.grad.numpy() for name, item in model.named_parameters()}
    shapes = {name: array.shape for name, array in expected.items()}
    found = match_parameters(shapes, fixture.config, "torch", whole_model=True).from_canonical(gradients)
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(
            found[name], array, rtol=0, atol=2e-5 * (abs(array).max() + 1), err_msg=name
        )


@pytest.mark.filterwarnings("ignore:.*left out")
def test_a_model_converted_to_paddle_and_back_computes_the_same(saved, transformers, tmp_path):
    model, folder = saved
    convert_checkpoint(folder, tmp_path / "paddle" / "model_state.pdparams")
    convert_checkpoint(tmp_path / "paddle", tmp_path / "canonical", scheme="canonical")
    convert_checkpoint(tmp_path / "canonical", tmp_path / "back")
    back = transformers.AutoModel.from_pretrained(tmp_path / "back").double()
    np.testing.assert_allclose(
        hidden_states(back).detach(), hidden_states(model).detach(), rtol=0, atol=1e-12
    )


@pytest.mark.parametrize("preset", FAMILY_PRESETS)
def test_the_familys_own_model_passes_on_its_preset(transformers, preset):
    report = check(
        transformers.AutoModel.from_config,
        preset=preset,
        device="cpu",
        scenarios="fixture,left-padding,given-positions",
    )
    assert report.passed, str(report)
    fixture, compared = preset_fixture(preset), report.targets[0].comparisons
    gradients = {item.key for item in compared if item.key.direction == BACKWARD and item.key.is_parameter}
    assert len({key for key in gradients if 0 <= key.layer < fixture.config.num_hidden_layers}) == len(
        fixture.weights
    )


@pytest.mark.parametrize("model_type", ["deberta-v2", "eurobert", "roformer"])
def test_an_unknown_family_is_refused_by_name(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps(SIZES | {"model_type": model_type}))
    for call in (checkpoint_fixture, partial(convert_checkpoint, destination=tmp_path / "copy")):
        with pytest.raises(InputError, match=f"'{model_type}' is not implemented.*--reference"):
            call(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "words"),
    [
        ("deberta-v2", "'deberta-v2' is not implemented.*--reference"),
        ("mpnet", "is mpnet.*--checkpoint"),
    ],
)
def test_a_model_of_another_family_than_the_fixtures_is_named(transformers, small, model_type, words):
    model = transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(model_type, vocab_size=50, **SIZES)
    )
    report = check(model, fixture=small, device="cpu")
    assert report.exit_status == 2 and re.search(words, report.targets[0].reason)


@pytest.mark.parametrize("preset", ["albert", "mpnet", "modernbert", "nomic_bert"])
def test_the_fused_encoder_passes(framework, preset):
    encoder = importlib.import_module(
        f"bert_parity.encoders.{framework.replace('torch', 'pytorch')}"
    ).BertEncoder
    fixture = preset_fixture(preset, lengths=[20, 7])
    report = check(encoder, fixture=fixture, device="cpu", dropout=0.1, scenarios="fixture,holes")
    assert report.passed, str(report)


def test_one_stock_layer_used_three_times_is_albert():
    def build(config):
        encoder = torch_encoder(config, batch_first=True)
        encoder.layers[1] = encoder.layers[2] = encoder.layers[0]
        return encoder

    config = PRESETS["albert"].config().replace(hidden_act="gelu_erf")
    report = check(build, fixture=generate_fixture(config, [9, 4]), device="cpu")
    assert report.passed, str(report)


@pytest.mark.parametrize(
    ("preset", "names"),
    [
        (
            "albert",
            ["embeddings.layer_norm", "encoder.albert_layer_groups.0.albert_layers.0.attention.layer_norm"],
        ),
        (
            "mpnet",
            ["encoder.layer.2.attention.q", "encoder.layer.2.ffn_output", "encoder.layer.2.layer_norm"],
        ),
    ],
)
def test_paddlenlp_has_names_of_its_own(preset, names):
    fixture = preset_fixture(preset, lengths=[2], embeddings=True)
    arrays = export_weights(fixture.weights, fixture.config, "paddlenlp", fixture.outer_weights)
    assert {f"{name}.weight" for name in names} <= arrays.keys()


@pytest.mark.parametrize("preset", FAMILY_PRESETS)
def test_a_fixture_file_keeps_the_family(tmp_path, preset):
    fixture = preset_fixture(preset, lengths=[3], embeddings=True)
    save_fixture(fixture, tmp_path / "fixture.h5")
    loaded = load_fixture(tmp_path / "fixture.h5")
    assert (loaded.architecture, loaded.content_hash) == (fixture.architecture, fixture.content_hash)


def test_modernbert_serves_as_a_reference_where_a_window_holds_only_padding(transformers):
    model, fixture = (
        transformers.AutoModel.from_config,
        preset_fixture("modernbert", lengths=[24, 3], layers=2),
    )
    assert check(model, reference=model, fixture=fixture, device="cpu").passed


def test_modernberts_missing_first_norm_is_named(transformers):
    def build(config):
        model = transformers.AutoModel.from_config(config)
        model.embeddings.norm = pytest.importorskip("torch").nn.Identity()
        return model

    (finding,) = check(build, preset="modernbert", layers=2, device="cpu").targets[0].findings
    assert (finding.key.name, finding.cause) == ("embeddings.output", "norm-missing")


@pytest.mark.hub
def test_the_real_albert_passes(transformers, pretrained):
    fixture = pretrained("albert/albert-base-v2", layers=2)
    report = check(transformers.AutoModel.from_config, fixture=fixture, device="cpu", forward_only=True)
    assert report.passed, str(report)
