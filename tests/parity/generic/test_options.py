"""Inputs, mappings, kept weights and refusals, in a check of any architecture."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from bert_parity.fixtures import InputError
from bert_parity.parity.pytest_cases import cases_for

EXAMPLE = Path(__file__).parents[3] / "examples" / "mixer_port.py"
SAMPLES = np.random.default_rng(0).normal(size=(4, 6))


class Branches(nn.Module):
    def __init__(self, names=("left", "right"), used=("left", "right")):
        super().__init__()
        self.used = used
        for name in names:
            self.add_module(name, nn.Linear(6, 6))

    def forward(self, signal, gain=1.0):
        first, *rest = (self.get_submodule(name)(signal) for name in self.used)
        return {"sum": first + gain * sum(item.tanh() for item in rest), "first": first}


def branches():
    return Branches()


@pytest.mark.paddle
def test_the_example_from_the_command_line(cli):
    pytest.importorskip("paddle")
    np.savez("in.npz", input_ids=np.arange(12).reshape(2, 6), attention_mask=np.tri(2, 6, 4, dtype=int))
    models = "--reference", f"{EXAMPLE}:original", "--target", f"{EXAMPLE}:ported"
    files = "--inputs", "in.npz", "--json", "result.json", "--html", "report.html"
    done = cli("check", *models, *files, "--scenarios", "fixture")
    (target,) = done.data["targets"]
    assert done.status == 1
    assert target["first_divergence"] == {
        "layer": None,
        "tensor": "layers.0.glu.output",
        "direction": "forward",
        "scenario": "fixture",
        "module": "layers.0.glu",
    }
    assert "layers.0.out.weight = blocks.0.project.weight, transposed" in done.out
    assert "layers.0.glu" in Path("report.html").read_text()


def test_inputs_may_hold_tensors_and_constants(against):
    class Deaf(Branches):
        def forward(self, signal, gain=1.0):
            return super().forward(signal)

    assert against(branches, lambda: Deaf(), inputs=(SAMPLES,)).passed
    inputs = {"gain": 2.0, "signal": torch.tensor(SAMPLES)}
    assert against(branches, lambda: Deaf(), inputs=inputs).exit_status == 1


def test_an_ambiguous_pair_is_listed_and_a_mapping_is_obeyed(against):
    def renamed():
        return Branches(("b", "a"), ("a", "b"))

    report = against(branches, renamed, inputs=SAMPLES)
    assert report.passed and "a.weight = left.weight" in str(report)
    report = against(branches, renamed, inputs=SAMPLES, mapping={"a": "left", "b": "right"})
    assert report.passed and "assum" not in str(report)
    assert against(branches, renamed, inputs=SAMPLES, mapping={"a": "right", "b": "left"}).exit_status == 1


def test_a_kept_weight_that_is_transposed_is_named(against):
    def converted():
        model = Branches()
        model.right.weight.data = model.right.weight.data.T
        return model

    assert against(branches, converted, inputs=SAMPLES).passed
    (result,) = against(branches, converted, inputs=SAMPLES, keep_weights=True).targets
    assert (result.cause, result.module) == ("weight-transposed", "right")


def test_a_buffer_that_the_code_computes_is_not_replaced(against):
    class Shifted(nn.Linear):
        def __init__(self, wave):
            super().__init__(6, 6)
            self.register_buffer("table", wave(torch.arange(6.0)))

        def forward(self, x):
            return super().forward(x) + self.table

    assert against(lambda: Shifted(torch.sin), lambda: Shifted(torch.cos), inputs=SAMPLES).exit_status == 1


def test_a_parameter_with_no_partner_is_an_error(against):
    names = ("left", "right", "third")
    (result,) = against(branches, lambda: Branches(names, names), inputs=SAMPLES).targets
    assert result.status == "error" and "third.weight" in result.reason


def test_an_output_that_is_left_out_is_in_the_verdict_line(against):
    class Partial(Branches):
        def forward(self, signal):
            return super().forward(signal)["sum"]

    report = against(branches, lambda: Partial(), inputs=SAMPLES)
    assert "lacks the reference's output.first" in str(report).splitlines()[-1]


def test_outputs_of_zero_prove_nothing(against):
    def silent():
        return nn.Threshold(100.0, 0.0)

    (result,) = against(silent, silent, inputs=SAMPLES).targets
    assert result.status == "error" and "nothing is proved" in result.reason


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"signature \(signal, gain\) does not say.*--inputs"),
        ({"inputs": "missing.npz"}, "missing.npz"),
        ({"inputs": str(EXAMPLE)}, "no file of arrays"),
        ({"inputs": SAMPLES * np.nan}, "not finite"),
        ({"inputs": SAMPLES, "layers": 2}, "--layers does not apply"),
        ({"reference": "huggingface"}, "Give --checkpoint"),
    ],
)
def test_bad_input_is_refused(against, options, message):
    with pytest.raises(InputError, match=message):
        against(options.pop("reference", branches), branches, **options)


def test_the_marker_makes_one_case(tmp_path):
    (case,) = cases_for(tmp_path, branches, reference=branches, inputs=SAMPLES, scenarios="fixture")
    assert case.name == "verdict" and case.report().passed
