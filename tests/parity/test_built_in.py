"""The built-in targets, each in its own process."""

import dataclasses
import importlib

import numpy as np
import pytest

from bert_parity.kernels.cpu import activation, attention, norm
from bert_parity.parity import check
from bert_parity.parity.core.tensors import BACKWARD, CHAIN, FORWARD, ISOLATED, PROBE

FUSED = ("torch-fused", "paddle-fused", "paddle-static")


@pytest.fixture(autouse=True)
def both_frameworks():
    pytest.importorskip("torch"), pytest.importorskip("paddle")


def fused(framework):
    return importlib.import_module(f"bert_parity.encoders.{framework}").BertEncoder


@pytest.mark.paddle
@pytest.mark.parity(
    *FUSED, "torch-stock", "paddle-stock", device="cpu", scenarios="left-padding,two-forwards"
)
def test_layer_by_layer(parity_case):
    parity_case.check()


@pytest.mark.paddle
def test_dropout_in_half_precision_from_the_command_line(cli):
    run = cli("check", "--device", "cpu", "--dtype", "bfloat16", "--dropout", "0.1", "--json", "result.json")
    assert (run.status, run.data["schema"], run.data["passed"]) == (0, 1, True)
    targets = {target["name"]: target for target in run.data["targets"]}
    assert [target["status"] for target in targets.values()] == ["passed"] * 4 + ["skipped"]
    assert [(pair["targets"][1], pair["bitwise"]) for pair in run.data["pairs"]] == [
        (name, True) for name in FUSED[1:]
    ]
    for name in FUSED:
        assert (targets[name]["backend"], targets[name]["cause"], targets[name]["first_divergence"]) == (
            "numpy",
            None,
            None,
        )
        seen = [
            (item["run"], item["direction"]) for item in targets[name]["comparisons"] if item["layer"] == 1
        ]
        # Ten tensors going forward; going backward ten and the sixteen parameters.
        counts = {
            (CHAIN, FORWARD): 10,
            (CHAIN, BACKWARD): 26,
            (ISOLATED, FORWARD): 10,
            (ISOLATED, BACKWARD): 25,
            (PROBE, FORWARD): 10,
        }
        assert {kind: seen.count(kind) for kind in seen} == counts
    lines = run.out.splitlines()
    assert len(lines) <= 28 and lines[-1].endswith("torch-stock passed; paddle-stock skipped")
    assert "no bfloat16 matmul" in run.out and "gelu-variant" in run.out
    assert "torch-fused ran on numpy" in run.err


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_masks_with_holes_and_an_empty_sequence(small, dtype):
    mask = np.ones_like(small.mask)
    mask[0], mask[1, :5], mask[2, 3:9:2] = 0, 0, 0
    report = check(
        fused("pytorch"),
        fused("paddle"),
        fixture=dataclasses.replace(small, mask=mask),
        dtype=dtype,
        dropout=0.2,
        device="cpu",
    )
    assert report.passed and report.pairs[0].bitwise


def wrong_eps(monkeypatch):
    forward = norm.forward
    monkeypatch.setattr(
        norm, "forward", lambda x, gain, bias, eps, *rest, **out: forward(x, gain, bias, 1e-5, *rest, **out)
    )


def wrong_gelu(monkeypatch):
    gate = activation._gate
    monkeypatch.setattr(activation, "_gate", lambda name, x: gate("gelu_tanh", x))


def wrong_gain_gradient(monkeypatch):
    backward = norm.backward

    def halved(*inputs, **outputs):
        backward(*inputs, **outputs)
        outputs["d_gain"].array()[...] *= 0.5

    monkeypatch.setattr(norm, "backward", halved)


def unscaled_dropout(monkeypatch):
    monkeypatch.setattr(attention, "_keep_scale", lambda scores: np.float32(1))


@pytest.mark.parametrize(
    ("plant", "cause", "where"),
    [
        (wrong_eps, "layernorm-eps", (0, FORWARD, "attention.norm")),
        (wrong_gelu, "gelu-variant", (0, FORWARD, "ffn.activation")),
        (wrong_gain_gradient, "gradient-scale", (2, BACKWARD, "ffn_norm.weight")),
        (unscaled_dropout, None, (0, FORWARD, "attention.context")),
    ],
)
def test_a_fault_in_a_shared_kernel_fails_although_the_frameworks_agree(
    small, monkeypatch, plant, cause, where
):
    plant(monkeypatch)
    report = check(fused("pytorch"), fused("paddle"), fixture=small, dropout=0.1, device="cpu")
    assert report.exit_status == 1 and report.pairs[0].bitwise
    assert [(result.cause, result.first_divergence) for result in report.targets] == [(cause, where)] * 2


@pytest.mark.hub
def test_real_weights_on_real_text(pretrained):
    fixture = pretrained("sentence-transformers/all-MiniLM-L6-v2", layers=2)
    report = check(fused("pytorch"), fused("paddle"), fixture=fixture, dtype="float16", device="cpu")
    assert report.passed and report.pairs[0].bitwise
