"""What each format's `Graph` shows, on a model of two dense layers."""

import numpy as np
import pytest

from bert_parity.parity.runners.shipped import files

FIRST, SECOND, X = np.random.default_rng(0).normal(size=(3, 4, 4)).astype(np.float32)


def as_onnx(folder):
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 17]>
        two (float[4, 4] x) => (float[4, 4] y) { a = MatMul(x, first) b = Tanh(a) y = MatMul(b, second) }"""
    )
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (FIRST, SECOND), ("first", "second")))
    onnx.save(model, path := folder / "two.onnx")
    return path


def as_program(folder):
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Linear(4, 4, False), torch.nn.Tanh(), torch.nn.Linear(4, 4, False))
    model.load_state_dict({"0.weight": torch.tensor(FIRST.T), "2.weight": torch.tensor(SECOND.T)})
    torch.export.save(torch.export.export(model, (torch.tensor(X),)), path := folder / "two.pt2")
    return path


def as_paddle(folder):
    paddle = pytest.importorskip("paddle")
    first, second = (paddle.nn.Linear(4, 4, bias_attr=False) for _ in range(2))
    first.weight.set_value(FIRST)
    second.weight.set_value(SECOND)
    model = paddle.nn.Sequential(first, paddle.nn.Tanh(), second)
    paddle.jit.save(model, str(folder / "two"), [paddle.static.InputSpec([4, 4], "float32", "x")])
    return next(path for path in folder.iterdir() if path.suffix in files.FORMATS)


@pytest.mark.parametrize("export", [as_onnx, as_program, pytest.param(as_paddle, marks=pytest.mark.paddle)])
def test_a_graph_shows_its_tensors_and_can_be_fed(export, tmp_path):
    graph = files.load(str(export(tmp_path)))
    arrays, (output,) = {graph.inputs[0].name: X}, graph.outputs.values()
    middle = np.tanh(X @ FIRST)
    np.testing.assert_allclose(*graph.run(arrays).values(), middle @ SECOND, atol=1e-5)
    seen = graph.tensors(arrays, list(graph.reads), {})
    (name,) = (name for name in seen if np.allclose(seen[name], middle, atol=1e-5))
    fed = graph.tensors(arrays, [name, output], {name: X})
    np.testing.assert_allclose(fed[output], X @ SECOND, atol=1e-5)
    np.testing.assert_array_equal(fed[name], seen[name])
