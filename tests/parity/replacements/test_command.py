import json

import pytest

from bert_parity.parity.cli import main
from bert_parity.parity.replacements.ascend import NpuAttention
from bert_parity.parity.runners.spec import CannotRun

torch = pytest.importorskip("torch")

SMALL = ["--device", "cpu", "--batch", "2", "--length", "5", "--heads", "2", "--head-size", "8"]

PORT = """
import torch
from bert_parity.encoders.pytorch.decoder import CustomDecoder


def without_a_bias(layers, heads, size, weights, is_fp16):
    weights.w[0][25] = torch.zeros_like(weights.w[0][25])
    return CustomDecoder(layers, heads, size, weights, is_fp16)
"""


def test_the_decoders_check_reports_each_step_and_fails_a_port(tmp_path, capsys):
    (tmp_path / "port.py").write_text(PORT)
    targets = ["--target", "torch-fused", "--target", f"{tmp_path}/port.py:without_a_bias"]
    files = ["--json", str(tmp_path / "r.json"), "--html", str(tmp_path / "r.html")]
    assert main(["check", "--module", "decoder", "--steps", "3", "--time", *SMALL, *targets, *files]) == 1
    text, data = capsys.readouterr().out, json.loads((tmp_path / "r.json").read_text())
    assert "free-running" in text and "torch-fused takes" in text and text.splitlines()[-1].startswith("FAIL")
    assert "FAIL" in (tmp_path / "r.html").read_text()
    ours, port = data["targets"]
    assert (data["schema"], data["passed"], ours["status"], ours["backend"]) == (1, False, "passed", "numpy")
    assert port["first_divergence"] == {"layer": None, "tensor": "free.0", "direction": "forward"}
    for name in ("free.2", "fed.2"):
        assert (
            0 <= ours["relative_difference"][name]["min"] < ours["relative_difference"][name]["mean"] < 1e-4
        )
        assert port["relative_difference"][name]["max"] > 0.01


def test_a_sweep_reports_each_seed(tmp_path, capsys):
    options = [
        "--norm-add",
        "--dropout",
        "0.1",
        "--seed",
        "1",
        "--seeds",
        "3",
        "--json",
        str(tmp_path / "r.json"),
    ]
    targets = ["--target", "torch-fused", "--target", "torch-stock"]
    assert main(["sweep", "--module", "encdec-attention", *SMALL, *options, *targets]) == 0
    text, seeds = capsys.readouterr().out, json.loads((tmp_path / "r.json").read_text())["seeds"]
    assert "seed 3: passed" in text and "3 of 3 seeds passed" in text
    assert [row["seed"] for row in seeds] == [1, 2, 3]
    assert len({row["pairs"][0]["summed_difference"] for row in seeds}) == 3


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--heads 2", "--heads needs --module"),
        ("--module decoder --preset tiny", "--preset does not apply"),
        ("--module npu-attention --norm-add", "--norm-add does not apply"),
        ("--module decoder --heads 1 --head-size 4 --target torch-fused", "too few numbers"),
        ("--module self-attention --length 1 --target torch-fused", "one key"),
        ("--module npu-attention --source-length 1 --target torch-fused", "one key"),
        ("--module decoder --steps 0", "--steps is 0"),
        ("--module decoder --target paddle-static", "not run here"),
        ("--module decoder --dropout 0.1 --target torch-fused", "no dropout"),
        ("--module self-attention --length 10000000 --target torch-fused", "GiB"),
        ("--module encdec-attention --attention-mask additive", "only for self-attention"),
    ],
)
def test_bad_input_is_refused(words, complaint, capsys):
    assert main(["check", *words.split()]) == 2
    assert complaint in capsys.readouterr().err


def test_a_named_target_that_cannot_run_is_no_pass(check):
    class Absent(torch.nn.Module):
        def __init__(self, *arguments):
            raise CannotRun("no such device")

    assert check(NpuAttention(), "torch-fused", Absent).exit_status == 0
    assert check(NpuAttention(), "torch-fused", Absent, required=["mine"]).exit_status == 2
    assert check(NpuAttention(), Absent).exit_status == 2
