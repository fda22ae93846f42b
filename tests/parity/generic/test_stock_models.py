"""Unmodified Hugging Face models against themselves, and with a fault in one module.

PARITY_SEEDS=20 adds the scenarios, as in docs/any-architecture.md.
"""

import os

import pytest

pytest.importorskip("transformers")

from stock import WITH_SDPA, scaled, scaled_gradient, scaled_when_long, stock

SEEDS = int(os.environ.get("PARITY_SEEDS", "1"))
FAMILIES = ("deberta", "deberta-v2", "modernbert", "vit")


def other_attention(family, **fault):
    return stock(family, "sdpa" if family in WITH_SDPA else "eager", **fault)


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_passes_against_itself(against, family, seed):
    scenarios = "default" if SEEDS > 1 else "one-sequence"
    report = against(stock(family), other_attention(family), scenarios=scenarios, seed=seed)
    print(f"Worst error over allowance: {report.worst_ratio:.2f}")
    (result,) = report.targets
    assert report.passed, report
    assert {link["paired_by"] for link in result.parameters} == {"name"}
    assert {item.key.direction for item in result.comparisons} == {"forward", "backward"}
    assert len(result.scenarios) > 1


def test_an_empty_sequence_is_left_out_though_the_model_reads_its_padding(against):
    report = against(stock("mobilebert"), stock("mobilebert", "sdpa"), scenarios="empty-sequences")
    assert [item.status for item in report.targets[0].scenarios] == ["passed"] * 2, str(report)
    assert "padded rows" not in str(report)


@pytest.mark.parametrize(
    ("family", "fault", "module", "direction"),
    [
        ("deberta-v2", scaled, "encoder.layer.1.attention.self.key_proj", "forward"),
        ("deberta", scaled_gradient, "embeddings", "backward"),
        ("modernbert", scaled_gradient, "layers.1.mlp.act", "backward"),
        ("vit", scaled, "layers.1.layernorm_after", "forward"),
    ],
)
def test_a_fault_is_placed_in_its_module(against, family, fault, module, direction):
    report = against(stock(family), other_attention(family, fault=fault, at=module))
    (result,) = report.targets
    assert (result.status, result.module, result.first_divergence.direction) == ("failed", module, direction)
    assert module in str(report)


def test_a_fault_that_only_a_scenario_shows_is_placed_too(against):
    target = stock("modernbert", fault=scaled_when_long, at="layers.1.mlp")
    (result,) = against(stock("modernbert"), target, scenarios="length-64,length-65").targets
    assert (result.status, result.scenario, result.module) == ("failed", "length-65", "layers.1.mlp")
