"""Models that are not BERT, against their ports to other names and to Paddle."""

import numpy as np
import pytest
from zoo import convolutional, framework_encoder, images, language_model, recurrent


def test_a_port_under_other_names_passes(against, framework):
    report = against(language_model(), language_model(framework, renamed=True), scenarios="holes")
    (result,) = report.targets
    assert report.passed, report
    assert any(link["transposed"] for link in result.parameters) == (framework == "paddle")
    assert "paired by assumption" in str(report).splitlines()[-1]


@pytest.mark.paddle
@pytest.mark.parametrize(
    ("fault", "module", "direction"),
    [
        ("swapped", "blocks.1.attention", "forward"),
        ("eps", "blocks.1.second_norm", "forward"),
        ("relu", "blocks.1.mlp", "forward"),
        ("detached", "blocks.1.attention", "backward"),
    ],
)
def test_a_fault_in_a_paddle_port_is_placed(against, fault, module, direction):
    (result,) = against(language_model(), language_model("paddle", faults=[fault])).targets
    assert (result.status, result.module, result.first_divergence.direction) == ("failed", module, direction)


def test_a_mask_that_is_read_as_lengths_fails_only_in_a_scenario(against):
    target = language_model(renamed=True, faults=["lengths"])
    (result,) = against(language_model(), target, scenarios="one-sequence,left-padding").targets
    assert [item.status for item in result.scenarios] == ["passed", "passed", "failed"]
    assert (result.scenario, result.module) == ("left-padding", "blocks.1.attention")


@pytest.mark.paddle
def test_a_bare_square_matrix_may_be_stored_either_way(against):
    report = against(language_model(), language_model("paddle", stored_transposed=True))
    assert report.passed, report
    assert "mix = mix, transposed" in str(report)


@pytest.mark.paddle
@pytest.mark.parametrize(("eps", "module"), [(1e-5, None), (1e-3, "5")])
def test_a_convolutional_port_whose_numbers_shift(against, eps, module):
    port = convolutional("paddle", eps, dropout=False)
    (result,) = against(convolutional(), port, inputs=images, scenarios="training-mode").targets
    assert (result.status, result.module) == ("failed" if module else "passed", module)


@pytest.mark.paddle
def test_a_fused_projection_is_paired_with_three(against):
    report = against(framework_encoder("torch"), framework_encoder("paddle"), scenarios="left-padding")
    assert report.passed, report
    pairs = {link["target"]: link["reference"] for link in report.targets[0].parameters}
    assert pairs["layers.1.self_attn.k_proj.weight"] == "part 2 of layers.1.self_attn.in_proj_weight"


@pytest.mark.paddle
def test_a_recurrent_port(against):
    inputs = np.random.default_rng(0).normal(size=(3, 9, 6))
    report = against(recurrent("torch"), recurrent("paddle"), inputs=inputs)
    assert report.passed, report
