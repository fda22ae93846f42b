import pytest

from bert_parity.parity import api, check
from bert_parity.parity.runners.pool import Pool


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
def checked(checkpoint, monkeypatch):
    """One target's result. A file is run in this process, which has its runtime imported already."""
    monkeypatch.setattr(api, "Pool", lambda _, *options: Pool([], *options))
    return lambda target, **options: check(target, **{"checkpoint": checkpoint} | options).targets[0]
