"""What a model returns besides its hidden states."""

from dataclasses import replace

import pytest
from ports import port
from whole_ports import whole_port

from bert_parity.fixtures import BertConfig, generate_fixture
from bert_parity.parity.core.probes import with_embeddings
from bert_parity.parity.reports.wording import verdict_line

torch = pytest.importorskip("torch")


@pytest.fixture(scope="module")
def small():
    return generate_fixture(BertConfig(60, 32, 1, 2, 48, "gelu_erf", max_position_embeddings=40), [9, 4, 6])


def returning(function, framework="torch"):
    """An encoder that also returns `function(hidden, mask as [B, S, 1])`."""

    class Encoder(port(framework)):
        def forward(self, hidden_states, mask):
            hidden = super().forward(hidden_states, mask)
            real = mask.astype(hidden.dtype) if framework == "paddle" else mask.to(hidden.dtype)
            return hidden, function(hidden, real[:, :, None])

    return Encoder


def mean(x, real):
    return (x * real).sum(1) / real.sum(1)


def by_length(x, real):
    return x[torch.arange(len(x)), real.sum((1, 2)).long() - 1]


def without_pooler(function):
    class Model(whole_port(returned=lambda hidden, _: hidden)):
        def __init__(self, config):
            super().__init__(config)
            del self.pooler

        def compute(self, ids, mask, types=None, positions=None):
            hidden = self.encoder(self.embeddings(ids, types, positions), mask)
            return hidden, function(hidden, mask[:, :, None])

    return Model


@pytest.mark.parametrize(
    ("function", "dtype", "words"),
    [
        (mean, "bfloat16", "the mean of the real tokens"),
        (lambda x, real: mean(x, real).half(), "float32", "the mean of the real tokens"),
        (lambda x, real: torch.nn.functional.normalize(mean(x, real)), "float16", "tokens, normalised"),
        (lambda x, real: x.masked_fill(real == 0, -1e4).amax(1), "float32", "the maximum over the real"),
    ],
)
def test_a_usual_pooling_is_recognised_and_passes(run, function, dtype, words):
    report = run(returning(function), dtype=dtype, scenarios="left-padding,empty-sequences")
    assert verdict_line(report) == "PASS: Encoder passed"
    assert words in report.targets[0].poolings["returned.pooled"]


def test_a_mean_over_the_padding_is_named(run, framework):
    (result,) = run(returning(lambda x, _: x.mean(1), framework)).targets
    assert result.cause == "pooling-wrong" and "padding included" in result.findings[0].detail


def test_a_pooling_that_takes_the_mask_as_lengths_fails_on_left_padding_alone(run):
    (result,) = run(returning(by_length), scenarios="no-padding,left-padding").targets
    assert (result.scenario, result.cause) == ("left-padding", "pooling-wrong")


def test_an_unknown_output_is_named_on_the_verdict_line(run):
    report = run(returning(lambda x, real: x[..., :2].masked_fill(real == 0, -torch.inf)))
    assert verdict_line(report) == "PASS: Encoder passed; Encoder was not judged on returned.1"


def test_an_unknown_output_fails_if_it_changes_with_padding_or_is_not_finite(run):
    padded, broken = run(
        returning(lambda x, _: x.std(1)[:, :3]), returning(lambda x, real: mean(x, real)[:, :5].log())
    ).targets
    assert "changes with the padding" in padded.findings[0].detail
    assert broken.cause == "non-finite"


def test_a_head_with_its_own_dropout_is_no_fault_in_training_mode(run):
    head = returning(lambda x, real: torch.nn.functional.dropout(mean(x, real)[:, :9], 0.5))
    report = run(head, dropout=0)
    assert report.passed and report.targets[0].unjudged == ["was not judged on returned.1"]


def test_outputs_are_held_to_those_of_a_reference(run):
    def sliced(factor):
        return returning(lambda x, real: mean(x, real)[:, :5] * factor)

    right, wrong = run(sliced(1), sliced(1.01), reference=sliced(1)).targets
    assert (right.status, right.unjudged, wrong.status) == ("passed", [], "failed")
    assert run(returning(by_length), reference=returning(mean)).targets[0].cause == "pooling-wrong"


def test_a_missing_pooler_is_on_the_verdict_line(run, small):
    report = run(without_pooler(lambda x, _: x[:, 0]), fixture=with_embeddings(small))
    assert report.passed
    assert "lacks the checkpoint's pooler.bias, pooler.weight" in verdict_line(report)
    assert "its first token with no pooler" in verdict_line(report)


def test_a_pooler_that_is_never_applied_is_named(run):
    report = run(whole_port(returned=lambda hidden, _: (hidden, hidden[:, 0])))
    assert report.targets[0].cause == "pooler-skipped"


def test_a_pooler_on_a_padded_row_is_not_judged_but_must_be_finite(run, small):
    left = replace(small, mask=small.mask[:, ::-1])
    assert "pooler.output where it reads a padded row" in verdict_line(run(whole_port(), fixture=left))
    assert "pooler" not in verdict_line(run(whole_port()))

    class Model(whole_port()):
        def compute(self, ids, mask, *rest):
            hidden, pooled = super().compute(ids, mask, *rest)
            return hidden, pooled.masked_fill(mask[:, :1] == 0, torch.nan)

    assert run(Model, fixture=left).targets[0].cause == "non-finite"
