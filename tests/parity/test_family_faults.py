"""Faults in rotations, windows, buckets, gates and norms, planted in ports of the families that have them."""

from functools import cache

import numpy as np
import pytest
from family_ports import FAULTS, UNLISTED, family_port
from ports import LISTED

from bert_parity.fixtures import generate_fixture
from bert_parity.fixtures.io.export import export_weights
from bert_parity.fixtures.scenarios.generate import PRESETS
from bert_parity.parity import check
from bert_parity.parity.diagnosis.faults import KNOWN


@cache
def narrow(family):
    """A quarter of the width of the family's preset, and shorter."""
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48, "local_attention": 8}
    sizes.pop("local_attention") if family != "modernbert" else None
    return generate_fixture(PRESETS[family].config().replace(**sizes), [20, 7, 13], seed=3)


def findings(port, family):
    report = check(port, fixture=narrow(family), device="cpu", forward_only=True)
    assert report.exit_status == 1, str(report)
    return report.targets[0].findings


def test_every_known_fault_is_planted_in_some_port():
    planted = {cause for cause, _ in LISTED.values()} | {row[2] for row in FAULTS.values()}
    planted.add("float8-scale")  # In test_float8.py.
    assert planted == {cause for cause, known in KNOWN.items() if not known.needs_scenario}


@pytest.mark.parametrize("family", ["modernbert", "nomic_bert", "mpnet"])
def test_a_correct_port_passes(framework, family):
    report = check(family_port(framework), fixture=narrow(family), device="cpu", scenarios="fixture,holes")
    assert report.passed, str(report)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught_placed_and_named(framework, fault):
    family, layer, cause, tensor, words = FAULTS[fault]
    found = findings(family_port(framework, {layer: fault}), family)
    assert [(item.key.layer, item.key.name, item.cause) for item in found] == [(layer, tensor, cause)]
    assert words in found[0].detail and found[0].remedy


@pytest.mark.parametrize("fault", UNLISTED)
def test_an_unlisted_fault_is_placed_with_no_cause(fault):
    family, layer = UNLISTED[fault]
    found = findings(family_port("torch", {layer: fault}), family)
    assert [(item.key.layer, item.cause) for item in found] == [(layer, None)]


@pytest.mark.parametrize(
    ("faults", "cause"),
    [({1: "global", 2: "global"}, "window-missing"), ({0: "local", 2: "no-window"}, "window-layers")],
)
def test_the_layers_together_tell_a_missing_window_from_a_misplaced_one(faults, cause):
    found = findings(family_port("torch", faults), "modernbert")
    assert [(item.key.layer, item.cause) for item in found] == [(layer, cause) for layer in faults]


def test_a_fault_of_every_local_layer_is_named_though_no_layer_is_called():
    port = family_port("torch", dict.fromkeys(range(4), "narrow-window"), shows_layers=False)
    found = findings(port, "modernbert")
    assert [(item.key.layer, item.cause) for item in found] == [(1, "window-size"), (2, "window-size")]


def test_a_pass_inside_the_window_says_so():
    short = generate_fixture(narrow("modernbert").config, [5, 3])
    report = check(family_port("torch", {1: "no-window"}), fixture=short, device="cpu", forward_only=True)
    assert report.passed and "the sliding window, since no sequence has over 5 tokens" in str(report)


@pytest.mark.parametrize("layers", [(0, 1, 2), (1,)])
def test_a_wrong_gradient_of_the_table_that_all_layers_share_is_named(layers):
    port = family_port("torch", dict.fromkeys(layers, "bias-gradient"))
    found = check(port, fixture=narrow("mpnet"), device="cpu").targets[0].findings
    assert {(item.key.name, item.cause) for item in found} == {("relative_bias.weight", "gradient-scale")}
    assert found[0].key.layer == layers[0] and "is 0.25 times" in found[0].detail


def test_a_conversion_that_swaps_the_gates_halves_is_named():
    torch, fixture = pytest.importorskip("torch"), narrow("modernbert")

    def build(config):
        model, arrays = family_port()(config), export_weights(fixture.weights, fixture.config, "huggingface")
        arrays["layers.2.mlp.Wi.weight"] = np.roll(
            arrays["layers.2.mlp.Wi.weight"], config.intermediate_size, 0
        )
        model.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})
        return model

    found = (
        check(build, fixture=fixture, device="cpu", keep_weights=True, forward_only=True).targets[0].findings
    )
    assert {(item.key.layer, item.cause) for item in found} == {(2, "gate-swapped")}
