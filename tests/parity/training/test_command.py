import json

import numpy as np
import pytest

from bert_parity.fixtures import save_fixture
from bert_parity.parity.cli import main
from bert_parity.parity.runners.spec import BUILT_IN

BROKEN = """
from bert_parity.encoders.pytorch import BertEncoder

def build(config):
    encoder = BertEncoder(config)
    encoder.layer[1].output.dense.bias.requires_grad_(False)
    return encoder
"""


@pytest.fixture
def command(tmp_path, small):
    save_fixture(small, tmp_path / "small.h5")
    return lambda *words: main(
        ["train", "--fixture", str(tmp_path / "small.h5"), "--device", "cpu", *map(str, words)]
    )


def test_over_200_steps_the_loss_falls_and_all_curves_stay_together(command, tmp_path, capsys):
    pytest.importorskip("torch")
    pytest.importorskip("paddle")
    assert command("--json", tmp_path / "run.json", "--plot", tmp_path / "run.png") == 0
    data = json.loads((tmp_path / "run.json").read_text())
    assert {item["name"]: item["status"] for item in data["targets"]} == dict.fromkeys(BUILT_IN, "passed")
    curves = np.array([item["losses"] for item in data["targets"]])
    assert curves.shape == (5, 200)
    assert (curves[:, -10:].mean(axis=1) < 0.5 * curves[:, 0]).all()
    assert (np.ptp(curves, axis=0) <= data["loss_allowances"]).all()
    # An allowance that wide apart curves would meet proves nothing.
    assert (np.array(data["loss_allowances"]) < 1e-4 * curves[0]).all()
    assert max(data["resolution"]) < 2e-3
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
    assert capsys.readouterr().out.splitlines()[-1].startswith("PASSED")


def test_a_port_that_drifts_is_placed_in_every_report(command, tmp_path, capsys):
    pytest.importorskip("torch")
    (tmp_path / "port.py").write_text(BROKEN)
    outputs = "--json", tmp_path / "run.json", "--plot", tmp_path / "run.svg", "--html", tmp_path / "run.html"
    assert command("--target", f"{tmp_path}/port.py:build", "--steps", 3, *outputs) == 1
    data = json.loads((tmp_path / "run.json").read_text())
    divergence = data["targets"][0]["first_divergence"]
    assert (data["passed"], divergence["step"], divergence["tensor"]) == (False, 1, "layer.1.ffn_out.bias")
    assert "step 1, layer.1.ffn_out.bias" in capsys.readouterr().out
    assert "port.py:build" in (tmp_path / "run.svg").read_text()
    page = (tmp_path / "run.html").read_text()
    assert "step 1, layer.1.ffn_out.bias" in page and 'src="data:image/png;base64,iVBOR' in page


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["--steps", "0"], "--steps"),
        (["--steps", "1000000000000"], "--steps"),
        (["--learning-rate", "0"], "--learning-rate"),
        (["--learning-rate", "nan"], "--learning-rate"),
        (["--plot", "curves.txt"], "curves.txt"),
        (["--forward-only"], "--forward-only"),
    ],
)
def test_bad_input_is_refused_in_one_line(command, capsys, words, named):
    assert command("--target", "torch-stock", *words) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line
