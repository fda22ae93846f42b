"""Models that start at token ids: their embeddings, their pooler, and how they take their arguments."""

import dataclasses
from types import SimpleNamespace

import pytest
from ports import port
from whole_ports import OUTER_GRADIENTS, whole_port

from bert_parity.fixtures import InputError, generate_fixture
from bert_parity.fixtures.model.precision import PRECISIONS
from bert_parity.parity.reports.html import web_page

EMBEDDINGS, POOLER, POSITIONS = "embeddings.output", "pooler.output", "embeddings.position.weight"

# Fault: (where it shows, its cause, words of its description).
FAULTS = {
    "eps": (EMBEDDINGS, "layernorm-eps", "eps is 1e-5, expected 1e-12"),
    "eps-odd": (EMBEDDINGS, "layernorm-eps", "eps is 3.7e-6"),
    "no-bias": (EMBEDDINGS, "bias-missing", "embeddings.norm.bias is left out"),
    "dropout": (EMBEDDINGS, "dropout-active", "Dropout of 0.2 "),
    "nan": (EMBEDDINGS, "non-finite", ""),
    "positions-from-1": (EMBEDDINGS, None, "Positions count from 1, expected 0"),
    "types-ignored": (EMBEDDINGS, None, "Every token has type 0"),
    "no-type-table": (EMBEDDINGS, None, "Token types are not added"),
    "untyped-adds-nothing": (EMBEDDINGS, None, "Token types are not added when none are given"),
    "untyped-is-1": (EMBEDDINGS, None, "Every token has type 1 when none are given"),
    "words-scaled": (EMBEDDINGS, None, "No known fault"),
    "shrunk": (EMBEDDINGS, None, "No known fault"),
    "no-tanh": (POOLER, "activation", "activation is missing"),
    "pooler-transposed": (POOLER, "weight-transposed", "pooler.weight"),
    "pooler-no-bias": (POOLER, "bias-missing", "pooler.bias"),
    "second-token": (POOLER, "pooling-wrong", "The pooler reads the second token"),
    # These have the right outputs.
    "positions-detached": (POSITIONS, None, "No gradient reaches"),
    "positions-halved": (POSITIONS, "gradient-scale", "is 0.5 times"),
    "position-0-fixed": (POSITIONS, None, "No known fault"),
    "embeddings-doubled": ("embeddings.norm.weight", "gradient-scale", "is 2 times"),
    "pooler-cut": ("pooler.input", None, "No gradient reaches"),
    "pooler-third": ("pooler.input", "gradient-scale", "is 0.3333 times"),
    "straight-through": ("pooler.weight", None, "No known fault"),
}


@pytest.fixture(scope="module")
def one_segment(small):
    """With ids of its own that are all of type 0, as a checkpoint's text has."""
    whole = generate_fixture(small.config, [20, 7, 13], seed=5, embeddings=True)
    tokens = dataclasses.replace(whole.tokens, token_type_ids=0 * whole.tokens.token_type_ids)
    return dataclasses.replace(whole, tokens=tokens)


def places(report):
    return [(finding.key.name, finding.cause) for finding in report.targets[0].findings]


def gaps(report):
    assert report.passed, str(report)
    return " ".join(report.targets[0].not_checked)


def test_a_correct_model_passes_with_and_without_token_types(run, framework, one_segment):
    for options, cases in (
        ({}, {"chain", "untyped"}),
        ({"fixture": one_segment}, {"chain", "untyped", "segmented"}),
    ):
        report = run(whole_port(framework), **options)
        assert report.passed, str(report)
        assert {item.case for item in report.targets[0].comparisons if item.key.name == EMBEDDINGS} == cases


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_outside_the_layers_is_placed_and_described(run, framework, fault):
    place, cause, words = FAULTS[fault]
    report = run(whole_port(framework, fault))
    assert places(report) == [(place, cause)]
    assert words in report.targets[0].findings[0].detail
    assert place in str(report)
    assert place in web_page(report)


@pytest.mark.parametrize("fault", ["types-ignored", "no-type-table", "positions-from-1"])
def test_text_of_one_segment_hides_no_fault(run, one_segment, fault):
    assert places(run(whole_port("torch", fault), fixture=one_segment)) == [(EMBEDDINGS, None)]


def test_half_precision_blames_no_eps_for_a_slight_shrinking(run):
    assert places(run(whole_port("torch", "shrunk"), dtype="float16")) == [(EMBEDDINGS, None)]


def test_the_pooler_is_blamed_only_for_a_fault_of_its_own(run):
    relu = ("ffn.activation", "activation")
    assert places(run(whole_port(layers={1: "relu"}))) == [relu]
    assert places(run(whole_port("torch", "eps", "pooler-no-bias", layers={1: "relu"}))) == [
        (EMBEDDINGS, "layernorm-eps"),
        relu,
        (POOLER, "bias-missing"),
    ]
    both = whole_port("torch", "pooler-third", layers={1: "relu"})
    assert places(run(both)) == [relu, ("pooler.input", "gradient-scale")]


def test_every_gradient_at_the_ends_is_compared_though_one_is_sparse(run, framework):
    report = run(whole_port(framework, "sparse"))
    assert "gradients" not in gaps(report)
    assert {item.key.name for item in report.targets[0].comparisons} >= OUTER_GRADIENTS


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_a_padding_row_may_go_without_a_gradient(run, transformers, one_segment, dtype):
    ids = one_segment.tokens.input_ids.copy()
    ids[0, 3] = one_segment.config.pad_token_id
    fixture = dataclasses.replace(one_segment, tokens=dataclasses.replace(one_segment.tokens, input_ids=ids))
    report = run(
        transformers.BertModel, whole_port("torch", "positions-halved"), fixture=fixture, dtype=dtype
    )
    assert [(item.status, item.cause) for item in report.targets] == [
        ("passed", None),
        ("failed", "gradient-scale"),
    ]


def test_a_gradient_that_must_overflow_is_refused_and_not_left_out(run, one_segment):
    tables = {name: array / 1e4 for name, array in one_segment.outer_weights.items() if "norm" not in name}
    fixture = dataclasses.replace(one_segment, outer_weights={**one_segment.outer_weights, **tables})
    with pytest.raises(InputError, match=r"overflows float16, at embeddings\.word\.weight, backward"):
        run(whole_port("torch", "positions-halved"), fixture=fixture, dtype="float16")


@pytest.mark.parametrize(
    "returned",
    [
        lambda hidden, pooled: {"last_hidden_state": hidden, "pooled_output": pooled},
        lambda hidden, pooled: SimpleNamespace(last_hidden_state=hidden, pooled=pooled),
        lambda hidden, pooled: ([hidden], pooled[:, None]),
    ],
)
def test_the_pooler_is_found_in_what_is_returned(run, returned):
    assert places(run(whole_port("torch", "no-tanh", returned=returned))) == [(POOLER, "activation")]


FORWARDS = {
    "google": lambda self, ids, input_mask, segment_ids=None: self.compute(ids, input_mask, segment_ids),
    "ernie": lambda self, src, sent_ids, pos_ids, input_mask: self.compute(
        src, input_mask, sent_ids, pos_ids
    ),
    "mlperf": lambda self, ids, token_type_ids, masked_lm_labels=None, mask=None: self.compute(
        ids, mask, token_type_ids
    ),
    "by-position": lambda self, ids, keep, segments=None: self.compute(ids, keep, segments),
    "keywords": lambda self, ids, token_types=None, **rest: self.compute(
        ids, rest["attention_mask"], token_types
    ),
    "no-mask": lambda self, ids, token_type_ids=None: self.compute(ids, (ids != 0).long(), token_type_ids),
}


@pytest.mark.parametrize("way", FORWARDS)
def test_arguments_are_recognised_under_other_names(run, way):
    def target(*wrong):
        return type("Model", (whole_port("torch", *wrong),), {"forward": FORWARDS[way]})

    assert "token types" not in gaps(run(target()))
    assert places(run(target("types-ignored"))) == [(EMBEDDINGS, None)]


def test_a_pass_says_what_the_model_kept_from_the_check(run):
    class Untyped(whole_port()):
        def forward(self, *arguments):
            return self.compute(*arguments)

    class Encoder(whole_port()):
        def forward(self, hidden_states, mask):
            return self.encoder(hidden_states, mask)

    class Frozen(whole_port()):
        def __init__(self, config):
            super().__init__(config)
            self.embeddings.position_embeddings.requires_grad_(False)

    copied = whole_port(returned=lambda hidden, pooled: (hidden.clone(), pooled))
    assert "frozen parameters: embeddings.position_embeddings.weight" in gaps(run(Frozen))
    assert "the gradient of the pooler's input" in gaps(run(copied))
    assert "token types other than 0" in gaps(run(Untyped))
    assert "left out: embeddings.word_embeddings.weight" in gaps(run(Encoder))
    assert "without token types, which raised" in gaps(run(whole_port("torch", "untyped-raises")))
    assert "the pooler, since" in gaps(run(whole_port("torch", "no-tanh", returned=lambda hidden, _: hidden)))
    assert "pooler.output, which it or the reference" in gaps(
        run(whole_port("torch", "no-tanh"), reference=port())
    )


@pytest.mark.parametrize("fault", ["positions-from-1", "untyped-is-1"])
def test_a_reference_judges_the_defaults_too(run, fault):
    report = run(whole_port("torch", fault), reference=whole_port())
    assert report.targets[0].first_divergence.name == EMBEDDINGS
    assert run(whole_port("torch", fault), reference=whole_port("torch", fault)).passed


def test_a_reference_judges_the_gradients_of_a_table_that_bert_lacks(run):
    def build(factor):
        def model(config):
            built = whole_port()(config)
            task = built.embeddings.task = pytest.importorskip("torch").nn.Embedding(1, config.hidden_size)
            task.weight.register_hook(lambda gradient: gradient * factor)
            built.embeddings.register_forward_hook(lambda _, inputs, output: output + task.weight)
            return built

        return model

    right, wrong = run(build(1), build(2), reference=build(1)).targets
    assert (right.status, wrong.first_divergence.name) == ("passed", "extra.task.weight")


def test_a_port_without_token_types_differs_from_its_reference_only_where_there_are_some(run, one_segment):
    class Untyped(whole_port()):
        def forward(self, input_ids, attention_mask):
            return self.compute(input_ids, attention_mask)

    assert "token types other than 0" in gaps(run(Untyped, reference=whole_port(), fixture=one_segment))
    assert places(run(Untyped, reference=whole_port())) == [(EMBEDDINGS, None)]


def test_roberta_is_given_the_positions_of_generated_ids(run, transformers):
    assert "how the model counts positions" in gaps(run(transformers.RobertaModel))
