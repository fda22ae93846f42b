"""Ports that are correct, but not written or configured in the usual way."""

import json
from dataclasses import replace

import pytest
from ports import port
from whole_ports import whole_port

from bert_parity.fixtures import BertConfig, generate_fixture
from bert_parity.parity import check
from bert_parity.parity.reports.wording import verdict_line

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:.*has no tokenizer")


@pytest.fixture(scope="module")
def small():
    return generate_fixture(BertConfig(60, 32, 2, 2, 48, "gelu_erf", max_position_embeddings=40), [4, 9, 6])


def one_by_one(*wrong, trimmed=False):
    """It takes the longest sequence first."""

    class Model(whole_port("torch", *wrong)):
        def compute(self, ids, mask, types=None, positions=None):
            hidden, pooled = {}, {}
            for row in mask.sum(1).argsort(descending=True).tolist():
                part = slice(row, row + 1), slice(int(mask[row].sum()) if trimmed else None)
                given = (None if item is None else item[part] for item in (ids, mask, types, positions))
                output, pooled[row] = super().compute(*given)
                hidden[row] = torch.nn.functional.pad(output, (0, 0, 0, ids.shape[1] - output.shape[1]))
            return tuple(torch.cat([each[row] for row in range(len(ids))]) for each in (hidden, pooled))

    return Model


@pytest.mark.parametrize("trimmed", [False, True])
def test_a_whole_model_may_loop_over_the_sequences(run, trimmed):
    right, wrong = run(one_by_one(trimmed=trimmed), one_by_one("positions-halved", trimmed=trimmed)).targets
    assert (right.status, wrong.cause) == ("passed", "gradient-scale")


def with_weights(weights_of):
    class Encoder(port()):
        def forward(self, hidden_states, mask):
            x = hidden_states
            for layer in self.layer:
                weights = weights_of(layer)
                x = torch.func.functional_call(
                    layer, weights, (x.to(next(iter(weights.values())).dtype), mask)
                )
            return x.to(hidden_states.dtype)

    return Encoder


def test_a_port_may_compute_in_a_wider_dtype(run):
    report = run(with_weights(lambda layer: {name: item.double() for name, item in layer.named_parameters()}))
    assert report.passed and "apart from the others" not in str(report)


def test_a_port_may_copy_its_weights_at_its_first_call(run):
    def copied_once(layer):
        matrices = {name: item.clone() for name, item in layer.named_parameters() if item.ndim == 2}
        return vars(layer).setdefault("copies", matrices)

    assert run(with_weights(copied_once)).passed


def test_positions_are_listed_as_unchecked_for_a_roberta_that_takes_none(run):
    class Roberta(whole_port()):
        def forward(self, input_ids, attention_mask, token_type_ids=None):
            return self.compute(input_ids, attention_mask, token_type_ids)

    assert "how the model counts positions" in str(run(Roberta))


def test_a_pooler_has_no_tanh_if_the_config_says_so(run, small):
    fixture = replace(small, config=small.config.replace(pool_act="none"))
    plain, with_tanh = run(whole_port("torch", "no-tanh"), whole_port(), fixture=fixture).targets
    assert (plain.status, with_tanh.cause) == ("passed", "activation")


def saved(transformers, folder, family, **fields):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
    config = transformers.AutoConfig.for_model(family, vocab_size=60, initializer_range=0.2, **sizes)
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    written = json.loads((folder / "config.json").read_text()) | fields
    (folder / "config.json").write_text(json.dumps({k: v for k, v in written.items() if v is not None}))
    return folder


def test_a_roberta_checkpoint_gives_its_own_config(transformers, tmp_path):
    folder = saved(transformers, tmp_path, "roberta")
    auto, bert = check(
        transformers.AutoModel.from_config, transformers.BertModel, checkpoint=folder, device="cpu"
    ).targets
    assert auto.status == "passed"
    assert "Positions count from 0" in bert.findings[0].detail


def test_a_port_is_not_blamed_for_what_the_config_leaves_open(transformers, tmp_path):
    folder = saved(transformers, tmp_path, "bert", model_type=None, layer_norm_eps=None, architectures=None)

    def fixed(eps):
        return lambda config: transformers.BertModel(
            transformers.BertConfig(**config.to_dict() | {"layer_norm_eps": eps, "hidden_act": "gelu"})
        )

    report = check(transformers.BertModel, fixed(1e-5), checkpoint=folder, device="cpu")
    assert report.passed and "Guessed: eps 1e-12" in str(report)
    assert report.targets[1].chosen == {"layer_norm_eps": 1e-5, "hidden_act": "gelu_erf"}
    assert "layer_norm_eps 1e-05" in verdict_line(report)
    (unusual,) = check(fixed(1e-3), checkpoint=folder, device="cpu").targets
    assert unusual.cause == "layernorm-eps" and "only a guess" in unusual.findings[0].detail
