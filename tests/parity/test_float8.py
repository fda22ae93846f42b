"""`--dtype float8`: our encoder, and a port that rounds its own products under delayed scales."""

import importlib

import ml_dtypes
import numpy as np
import pytest
from ports import port

from bert_parity.fixtures import BertConfig, generate_fixture
from bert_parity.kernels.cpu import linear as kernels
from bert_parity.parity.oracle.arithmetic import round_to_float8
from bert_parity.parity.verdict.gaps import BLIND


@pytest.fixture(scope="module")
def two_layers():
    return generate_fixture(BertConfig(200, 64, 2, 4, 160, "gelu_erf"), [20, 7, 13], seed=3)


def fused(framework):
    module = importlib.import_module(f"bert_parity.encoders.{framework.replace('torch', 'pytorch')}")
    return lambda config: module.BertEncoder(config, compute_dtype="float8")


def delayed_scaling(fault=None):
    """E4M3 forward and E5M2 backward, each tensor under the largest value seen before."""
    torch = pytest.importorskip("torch")

    class Rounder:
        def __init__(self, dtype=torch.float8_e4m3fn, stuck_at=None):
            self.dtype, self.peak, self.stuck_at = dtype, 0.0, stuck_at

        def __call__(self, x):
            largest, now = torch.finfo(self.dtype).max, float(x.detach().abs().max())
            scale = (self.stuck_at or 2 * (self.peak or now) or 1.0) / largest
            self.peak = max(self.peak, now)
            rounded = (x.detach().float() / scale).clamp(-largest, largest).to(self.dtype).float() * scale
            return x - x.detach() + rounded.to(x.dtype)

    def quantise(module, wrong):
        of_input, of_weight = Rounder(stuck_at=0.5 if wrong == "stale" else None), Rounder()
        of_gradient = Rounder(torch.float8_e5m2)

        def forward(x):
            product = of_input(x) @ of_weight(module.weight).T * (2 if wrong == "doubled" else 1)
            if product.requires_grad:
                product.register_hook(of_gradient)
            return product + module.bias

        module.forward = forward

    def build(config):
        model = port()(config)
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Linear):
                quantise(module, fault if name == "layer.1.intermediate.dense" else None)
        return model

    return build


def test_the_oracles_rounding_is_e4m3():
    values = (np.random.default_rng(0).normal(size=5000) * np.logspace(-6, 0, 5000)).astype(np.float32)
    values[0] = 6.0  # Under a scale of 1/16 it is 96.
    expected = (values * 16).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) / 16
    np.testing.assert_array_equal(round_to_float8(values), expected)


def test_our_encoder_passes_as_float8_and_not_as_bfloat16(framework, run, two_layers):
    report = run(fused(framework), fixture=two_layers, dtype="float8", scenarios="fixture,holes,no-gradients")
    assert report.passed, str(report)
    assert run(fused(framework), fixture=two_layers, dtype="bfloat16", forward_only=True).exit_status == 1


def test_a_port_with_delayed_scales_passes(run, two_layers):
    report = run(delayed_scaling(), fixture=two_layers, dtype="float8", scenarios="fixture,repeated,holes")
    assert report.passed, str(report)


@pytest.mark.parametrize(("fault", "words"), [("stale", "saturates at 0."), ("doubled", "is 2 times")])
def test_a_wrong_scale_is_caught_placed_and_named(run, two_layers, fault, words):
    found = run(delayed_scaling(fault), fixture=two_layers, dtype="float8").targets[0].findings
    assert [(item.key.layer, item.key.name, item.cause) for item in found] == [
        (1, "ffn.preactivation", "float8-scale")
    ]
    assert words in found[0].detail


@pytest.mark.parametrize("words", [["train"], ["check", "--module", "self-attention"]])
def test_other_workloads_refuse_it(cli, words):
    result = cli(*words, "--dtype", "float8")
    assert result.status == 2 and "float8 does not apply" in result.err


def test_a_pass_disclaims_the_faults_that_slip_through(cli):
    run = cli("blind-spots", "--dtype", "float8", "--layers", "1", "--json", "result.json")
    assert "float8-scale" in [fault["cause"] for fault in run.data["faults"] if fault["caught"]]
    assert run.data["missed"] and set(run.data["missed"]) <= set(BLIND["float8"])


def test_a_wrong_scale_in_our_own_layer_is_named(run, two_layers, monkeypatch):
    def product(x, weight, *inputs, **outputs):
        facts = weight.facts.array()
        factor = 2 if weight.values.shape == (64, 160) else 1  # Going forward, that is ffn_out's.
        facts[0] *= factor
        right(x, weight, *inputs, **outputs)
        facts[0] /= factor

    right = kernels.float8_product
    monkeypatch.setattr(kernels, "float8_product", product)
    found = run(fused("torch"), fixture=two_layers, dtype="float8", forward_only=True).targets[0].findings
    assert {(item.key.name, item.cause) for item in found} == {("ffn.residual", "float8-scale")}
