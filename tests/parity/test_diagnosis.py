"""Faults planted in one layer of ordinary ports."""

from dataclasses import replace

import pytest
from ports import LISTED, STYLES, UNLISTED, port

from bert_parity.fixtures import generate_fixture
from bert_parity.parity import check
from bert_parity.parity.core.tensors import BACKWARD, FORWARD
from bert_parity.parity.diagnosis.edits import LayerUnderTest
from bert_parity.parity.diagnosis.faults import KNOWN


def diagnosed(framework, faults, fixture, style="modules", **options):
    report = check(port(framework, faults, style), fixture=fixture, device="cpu", **options)
    assert report.exit_status == 1, str(report)
    return report.targets[0]


def causes(result):
    return sorted({(finding.key.layer, finding.cause) for finding in result.findings}, key=str)


def test_every_fault_that_bert_can_have_is_planted_here(small):
    assert {cause for cause, _ in LISTED.values()} == {
        cause for cause, known in KNOWN.items() if known.planted(LayerUnderTest(small.config))
    }


@pytest.mark.parametrize("fault", LISTED)
def test_a_listed_fault_is_caught_placed_and_named(framework, fault, small):
    layer, (cause, tensor) = list(LISTED).index(fault) % 3, LISTED[fault]
    result = diagnosed(framework, {layer: fault}, small)
    assert causes(result) == [(layer, cause)]
    assert result.first_divergence.direction == (BACKWARD if cause == "gradient-scale" else FORWARD)
    assert tensor in (None, result.first_divergence.name)
    assert result.findings[0].remedy


@pytest.mark.parametrize("fault", UNLISTED)
def test_an_unlisted_fault_is_caught_and_placed_with_no_cause(framework, fault, small):
    layer = UNLISTED.index(fault) % 3
    assert causes(diagnosed(framework, {layer: fault}, small)) == [(layer, None)]


@pytest.mark.parametrize("style", STYLES)
def test_a_correct_port_passes_in_any_style(framework, style, small):
    assert check(port(framework, style=style), fixture=small, device="cpu").passed


@pytest.mark.parametrize("fault", ["eps-both", "pre-norm", "mask-added", "tf32", "gradient-branch"])
@pytest.mark.parametrize("style", STYLES[2:])
def test_a_fault_is_placed_however_little_the_port_shows(style, fault, small):
    assert causes(diagnosed("torch", {1: fault}, small, style)) == [(1, LISTED[fault][0])]


@pytest.mark.parametrize("style", ["flat", "functions-only"])
def test_an_unlisted_fault_is_placed_though_no_layer_is_called(framework, style, small):
    assert causes(diagnosed(framework, {1: "window"}, small, style)) == [(1, None)]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("eps-both", "eps is 1e-5, expected 1e-12"),
        ("eps-odd", "eps is 3.7e-7, expected 1e-12"),
        ("odd-scale", "scaled by 0.2137, expected 0.25"),
        ("transposed-key", "key.weight is transposed"),
        ("gradient-branch", "1.111 times"),
        ("dropout-by-hand", "Dropout of 0.2 "),
    ],
)
def test_the_fitted_value_is_given(fault, words, small):
    assert words in diagnosed("torch", {1: fault}, small).findings[0].detail


@pytest.mark.hub
def test_a_scale_is_fitted_in_trained_attention(pretrained, transformers):
    def build(config):
        model = transformers.BertModel(config).encoder
        model.layer[3].attention.self.scaling *= 1.02
        return model

    fixture = pretrained("sentence-transformers/all-MiniLM-L6-v2", layers=4)
    (result,) = check(build, fixture=fixture, device="cpu", forward_only=True).targets
    assert causes(result) == [(3, "attention-scale")]


@pytest.mark.parametrize(
    ("first", "second"),
    [("nan", "tanh"), ("no-scale", "eps-both"), ("window", "relu"), ("dropout", "gradient-weight")],
)
def test_two_separate_faults_are_both_found(first, second, small):
    result = diagnosed("torch", {0: first, 2: second}, small)
    assert causes(result) == [(0, LISTED.get(first, [None])[0]), (2, LISTED[second][0])]
    assert result.first_divergence.layer == 0


@pytest.mark.parametrize("style", ["modules", "functional"])
def test_several_faults_in_one_layer_are_all_named(style, small):
    result = diagnosed("torch", {1: ("no-scale", "mask-ignored", "relu")}, small, style)
    assert causes(result) == [(1, "activation"), (1, "attention-scale"), (1, "mask-ignored")]


def test_going_backward_the_deepest_fault_is_the_first(small):
    result = diagnosed("torch", {0: "gradient-branch", 2: "gradient-weight"}, small)
    assert (result.first_divergence.layer, causes(result)) == (
        2,
        [(0, "gradient-scale"), (2, "gradient-scale")],
    )


def test_a_fault_in_layer_17_is_not_lost_in_half_precision(small):
    deep = generate_fixture(small.config.replace(num_hidden_layers=20), [20, 7, 13])
    result = diagnosed("torch", {17: "odd-scale"}, deep, dtype="bfloat16")
    assert causes(result) == [(17, "attention-scale")]


def test_the_worst_sequence_token_and_head_are_given(small):
    def build(config):
        model = port()(config)

        def spoil(module, inputs, output):
            output = output.clone()
            output[2, 11, 3 * 16 + 5] += 0.01
            return output

        model.layer[1].attention.self.value.register_forward_hook(spoil)
        return model

    text = str(check(build, fixture=small, device="cpu"))
    assert "First divergence: layer 1, attention.value, forward" in text
    assert "sequence 2, token 11, feature 53, head 3" in text


def test_a_fault_just_after_a_module_is_named(small):
    def build(config):
        model = port()(config)
        layer, plain = model.layer[1], model.layer[1].dense
        layer.dense = lambda module, x, **how: (
            plain(module, x, **how) - module.bias * (module is layer.intermediate.dense)
        )
        return model

    assert causes(check(build, fixture=small, device="cpu").targets[0]) == [(1, "bias-missing")]


def test_weights_that_loading_never_reaches_are_named(framework, small):
    def build(config):
        model = port(framework)(config)
        layer = model.layer[1]
        layer.hidden_copy = [type(layer.output.dense)(config.intermediate_size, config.hidden_size)]
        layer.output.dense.forward = lambda x: layer.hidden_copy[0](x)
        return model

    assert causes(check(build, fixture=small, device="cpu").targets[0]) == [(1, "weights-not-loaded")]


def test_dropout_with_the_same_mask_each_time_is_named(small):
    class Encoder(port(faults={1: "dropout-attention"})):
        def forward(self, x, mask):
            pytest.importorskip("torch").manual_seed(0)
            return super().forward(x, mask)

    assert causes(check(Encoder, fixture=small, device="cpu").targets[0]) == [(1, "dropout-active")]


def test_a_hook_of_the_users_belongs_to_its_layer(small):
    def build(config):
        model = port()(config)
        model.layer[1].register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] * 3, *inputs[1:]))
        return model

    assert causes(check(build, fixture=small, device="cpu").targets[0]) == [(1, "gradient-scale")]


@pytest.mark.parametrize("order", [(0, 2), (0, 1, 1, 2)])
def test_a_layer_that_is_skipped_or_repeated_is_placed(order, small):
    class Encoder(port()):
        def forward(self, x, mask):
            for index in order:
                x = self.layer[index](x, mask)
            return x

    result = check(Encoder, fixture=small, device="cpu").targets[0]
    assert (result.first_divergence.layer, result.cause) == (1, None)


def test_a_change_after_the_last_layer_is_caught(small):
    class Encoder(port()):
        def forward(self, x, mask):
            return super().forward(x, mask) * 1.001

    result = check(Encoder, fixture=small, device="cpu").targets[0]
    assert (result.first_divergence, result.cause) == ((2, FORWARD, "encoder.output"), None)


def test_an_eps_that_is_too_small_for_the_config_is_named(small):
    roberta = replace(small, config=small.config.replace(layer_norm_eps=1e-5))
    report = check(lambda config: port()(small.config), fixture=roberta, device="cpu")
    assert causes(report.targets[0]) == [(layer, "layernorm-eps") for layer in range(3)]
    assert "eps is 1e-12, expected 1e-5" in str(report)


def test_a_given_tolerance_replaces_the_measured_one(small):
    faulty = port(faults={1: "tanh"})
    assert check(faulty, fixture=small, device="cpu", atol=0.1).passed
    assert not check(port(), fixture=small, device="cpu", atol=0, rtol=0).passed


@pytest.mark.parametrize(
    ("layer", "fault", "cause"),
    [
        (0, "window", None),
        (1, "quick-gelu", None),
        (2, "rolled-heads", None),
        (0, "dropout", "dropout-active"),
    ],
)
def test_a_fault_is_placed_in_a_port_that_shows_only_its_output(framework, layer, fault, cause, small):
    result = diagnosed(framework, {layer: fault}, small, "opaque")
    assert causes(result) == [(layer, cause)]
    assert "any layer" not in result.findings[0].detail


def test_a_fault_that_shows_in_idle_layers_too_is_said_to_be_anywhere(small):
    class Encoder(port(style="opaque")):
        def forward(self, x, mask):
            return super().forward(x, mask) * 1.001

    assert "may be in any layer" in check(Encoder, fixture=small, device="cpu").targets[0].findings[0].detail


def test_norms_that_changed_places_are_not_taken_for_pre_norm(small):
    def build(config):
        model = port()(config)
        layer, plain = model.layer[2], model.layer[2].norm
        other = {True: layer.output.LayerNorm, False: layer.attention.output.LayerNorm}
        layer.norm = lambda module, x, first=False: plain(other[first], x)
        return model

    assert causes(check(build, fixture=small, device="cpu").targets[0]) == [(2, None)]


@pytest.mark.parametrize(
    ("lengths", "fault", "note"),
    [([9, 9], "mask-ignored", "the mask"), ([1, 1], "no-scale", "attention's scores")],
)
def test_a_pass_names_what_its_batch_cannot_show(lengths, fault, note, small):
    report = check(port(faults={1: fault}), fixture=generate_fixture(small.config, lengths), device="cpu")
    assert report.passed and f"{note}, since no sequence has" in str(report)
    assert "no sequence" not in str(check(port(), fixture=small, device="cpu"))


def test_a_pass_names_the_batches_that_it_does_not_speak_for(small):
    def notes(fixture):
        return " ".join(check(port(), fixture=fixture, device="cpu", forward_only=True).not_checked)

    assert "lengths over 20, left padding" in notes(small)
    assert "left padding" not in notes(replace(small, mask=small.mask[:, ::-1]))
