"""Models that a release saved whole, with `save_models.py`, still open and compute the same."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).parent


def saved(pattern):
    files = sorted(HERE.glob(f"*/{pattern}"))
    assert files
    return pytest.mark.parametrize("file", files, ids=lambda file: str(file.relative_to(HERE)))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * np.abs(np.asarray(expected)).max())


@saved("*.pt")
@pytest.mark.filterwarnings("ignore::bert_parity.fixtures.InputNotice")
def test_a_pytorch_model_computes_the_same_and_saves_again(file):
    torch = pytest.importorskip("torch")
    if file.name.startswith("fused"):
        pytest.importorskip("transformers")
    released = torch.load(file, weights_only=False)
    for model, arguments, keywords, expected, gradient in (pickle.loads(pickle.dumps(released)), released):
        result = model(*arguments, **keywords)
        output = result if torch.is_tensor(result) else result[0]
        assert_close(output.detach(), expected)
        if gradient is not None:
            assert_close(torch.autograd.grad(output.sin().sum(), next(model.parameters()))[0], gradient)


@saved("encoder.pt2")
def test_an_exported_program_computes_the_same(file):
    torch = pytest.importorskip("torch")
    _, arguments, _, expected, _ = torch.load(file.with_suffix(".pt"), weights_only=False)
    assert_close(torch.export.load(file).module()(*arguments)[0].detach(), expected)


@saved("paddle-*.pickle")
@pytest.mark.paddle
def test_a_paddle_layer_computes_the_same(file):
    paddle = pytest.importorskip("paddle", minversion="3", reason="Paddle 3 wrote these pickles")
    model, arrays, keywords, expected = pickle.loads(file.read_bytes())
    assert_close(model(*map(paddle.to_tensor, arrays), **keywords)[0].numpy(), expected)


@pytest.mark.parametrize(
    ("framework", "pattern", "load"),
    [
        ("torch", "*/encoder.pt", "import torch; torch.load(file, weights_only=False)"),
        ("paddle", "*/paddle-encoder.pickle", "import pickle, zlib; pickle.load(file)"),
    ],
    ids=["torch", "paddle"],
)
def test_a_program_need_not_import_this_package_first(framework, pattern, load):
    pytest.importorskip(framework)
    program = f"import sys; file = open(sys.argv[1], 'rb'); {load}"
    subprocess.run([sys.executable, "-c", program, min(HERE.glob(pattern))], check=True)
