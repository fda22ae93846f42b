import pytest

from bert_parity.parity import check


@pytest.fixture(scope="session")
def exports(transformers):
    return pytest.importorskip("exports")


@pytest.fixture(scope="session")
def model(exports):
    return exports.bert()


@pytest.fixture(scope="session")
def checkpoint(model, tmp_path_factory):
    model.save_pretrained(folder := tmp_path_factory.mktemp("checkpoint"))
    return folder


@pytest.fixture(scope="session")
def onnx_file(exports, model, tmp_path_factory):
    pytest.importorskip("onnxruntime")
    return exports.to_onnx(model, tmp_path_factory.mktemp("onnx") / "model.onnx")


@pytest.fixture
def checked(checkpoint, in_this_process):
    """One target's result."""
    return lambda target, **options: check(target, **{"checkpoint": checkpoint} | options).targets[0]
