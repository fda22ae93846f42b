"""`--dropout` on models that draw their own masks."""

import math

import pytest
from ports import torch_encoder

from bert_parity.fixtures import BertConfig, generate_fixture
from bert_parity.fixtures.model.config import resolve_config
from bert_parity.parity.reports.html import web_page
from bert_parity.parity.runners.framework import framework_module

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional


@pytest.fixture(scope="module")
def small():
    return generate_fixture(BertConfig(60, 32, 2, 2, 48, "gelu_erf", max_position_embeddings=40), [17, 9, 14])


def stock(x, rate, site):
    return functional.dropout(x, rate)


def by_hand(x, rate, site, generator=None):
    return x * (torch.rand(x.shape, generator=generator) >= rate) / (1 - rate)


def redrawn(drop):
    def faulty(x, rate, site):
        backward = by_hand(x, rate, site)
        return drop(x.detach(), rate, site) + backward - backward.detach()

    return faulty


def at(where, fault, otherwise):
    return lambda x, rate, site: (fault if site.endswith(where) else otherwise)(x, rate, site)


def port(drop, attention_rate="attention_probs_dropout_prob"):
    class Layer(nn.Module):
        def __init__(self, config, index):
            super().__init__()
            size, inner, self.config, self.index = config.hidden_size, config.intermediate_size, config, index
            self.query, self.key, self.value, self.attention_output = (
                nn.Linear(size, size) for _ in range(4)
            )
            self.ffn_in, self.ffn_out = nn.Linear(size, inner), nn.Linear(inner, size)
            self.attention_norm, self.ffn_norm = (nn.LayerNorm(size, config.layer_norm_eps) for _ in range(2))

        def dropped(self, x, site, field="hidden_dropout_prob"):
            return drop(x, getattr(self.config, field), f"{self.index} {site}") if self.training else x

        def forward(self, x, mask):
            heads = self.config.num_attention_heads, -1
            q, k, v = (
                each(x).unflatten(-1, heads).transpose(1, 2) for each in (self.query, self.key, self.value)
            )
            scores = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(mask[:, None, None] == 0, -1e4)
            context = (
                (self.dropped(scores.softmax(-1), "scores", attention_rate) @ v).transpose(1, 2).flatten(2)
            )
            x = self.attention_norm(x + self.dropped(self.attention_output(context), "projection"))
            return self.ffn_norm(x + self.dropped(self.ffn_out(functional.gelu(self.ffn_in(x))), "ffn"))

    class Encoder(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.layer = nn.ModuleList(Layer(config, index) for index in range(config.num_hidden_layers))

        def forward(self, x, mask):
            for layer in self.layer:
                x = layer(x, mask)
            return x

    return Encoder


def unscaled(drop):
    return lambda x, rate, site: drop(x, rate, site) * (1 - rate)


def seeded(x, rate, site):
    return by_hand(x, rate, site, torch.Generator().manual_seed(sum(site.encode())))


def along_axis_1(x, rate, site):
    return x * by_hand(torch.ones_like(x[:, :1]), rate, site)


def was_sampled(result):
    return any("as a sample" in note for note in result.not_checked)


@pytest.mark.parametrize(("drop", "dtype"), [(stock, "float16"), (by_hand, "float32")])
def test_correct_dropout_passes_by_replay_or_by_statistics(run, drop, dtype):
    (result,) = run(port(drop), dropout=0.1, dtype=dtype).targets
    assert result.status == "passed" and was_sampled(result) == (drop is by_hand)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_the_masks_of_hugging_face_are_replayed(run, transformers, attention):
    def build(config):
        return transformers.AutoModel.from_config(config, attn_implementation=attention)

    (result,) = run(build, dropout=0.2).targets
    assert result.status == "passed" and not was_sampled(result)


def test_the_stock_encoders_are_replayed_and_not_compared_with_each_other(run, framework):
    def build(config):
        return framework_module(framework).stock_encoder(resolve_config(config), "float32")

    report = run(build, port(stock), dropout=0.1)
    assert report.passed and not report.pairs and not was_sampled(report.targets[0])


# Fault: (its port, its cause, words of its description).
FAULTS = {
    "unscaled": (port(at("ffn", unscaled(stock), stock)), "dropout-scale", "at ffn_output is not divided"),
    "unscaled-by-hand": (port(at("scores", unscaled(by_hand), by_hand)), "dropout-scale", "at attention is"),
    "rate": (port(lambda x, rate, site: stock(x, 2 * rate, site)), "dropout-rate", "expected 0.2"),
    "missing": (
        port(at("projection", lambda x, *_: x, stock)),
        "dropout-site",
        "no dropout at attention_output",
    ),
    "extra": (lambda config: torch_encoder(config, dropout=0.2), "dropout-site", "a dropout at activation"),
    "seeded": (port(seeded), "dropout-repeats", "from call to call"),
    "broadcast": (port(at("ffn", along_axis_1, by_hand)), "dropout-repeats", "token"),
    "redrawn": (port(at("ffn", redrawn(stock), stock)), "dropout-backward", "at ffn_output"),
    "redrawn-in-attention": (
        port(at("scores", redrawn(by_hand), by_hand)),
        "dropout-backward",
        "at attention",
    ),
    "one-mask-for-all-heads": (port(at("scores", along_axis_1, by_hand)), "dropout-repeats", "at attention"),
    "redrawn-by-hand": (port(at("ffn", redrawn(by_hand), by_hand)), "dropout-backward", "at ffn_output"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_fault_is_named(run, fault):
    target, cause, words = FAULTS[fault]
    report = run(target, dropout=0.2)
    assert (report.exit_status, report.targets[0].cause) == (1, cause)
    assert words in report.targets[0].findings[0].detail
    assert cause in str(report) and cause in web_page(report)


def test_one_rate_for_both_kinds_of_site_shows_only_with_all_scenarios(run):
    target, others = port(stock, "hidden_dropout_prob"), "calls,shapes,masks,tensors,ids,values,configs"
    assert run(target, dropout=0.1).passed
    assert run(target, dropout=0.1, scenarios="all", skip_scenarios=others).targets[0].cause == "dropout-rate"


def test_a_reference_with_its_own_masks_lets_the_fused_encoder_draw_its_own(run):
    from bert_parity.encoders.pytorch import BertEncoder

    (result,) = run(BertEncoder, reference=port(stock), dropout=0.1).targets
    assert result.status == "passed" and was_sampled(result)


def test_a_recorded_trial_is_judged_elsewhere(cli):
    options = "--layers", "1", "--scenarios", "fixture", "--dropout", "0.1", "--device", "cpu"
    assert cli("record", "trace.h5", "--target", "torch-stock", *options).status == 0
    (target,) = cli("compare", "trace.h5", "--json", "result.json").data["targets"]
    assert target["status"] == "passed"
    assert {"dropout", "dropout-rate"} <= {item["run"] for item in target["comparisons"]}


@pytest.mark.filterwarnings("ignore:.*running on a CPU")
def test_a_fused_hugging_face_model_is_judged_on_its_kernels_and_not_on_stock(run, transformers):
    from bert_parity.encoders.pytorch import fuse_hugging_face

    def build(config):
        fuse_hugging_face(model := transformers.BertModel(config))
        return model

    (result,) = run(build, dropout=0.1, dtype="float16").targets
    assert result.status == "passed" and result.header.repeatable and was_sampled(result)
