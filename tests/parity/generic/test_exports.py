"""Exports of a family that the oracle lacks, against Hugging Face's model for the checkpoint."""

import copy
import warnings

import pytest
import torch

pytest.importorskip("transformers")
pytest.importorskip("onnxruntime")

import onnx
from onnxruntime.quantization import QuantType, quantize_dynamic
from stock import scaled, stock

from bert_parity.parity import check

pytestmark = pytest.mark.usefixtures("in_this_process")

PLACE = "encoder.layer.1.intermediate"


class Exported(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask).last_hidden_state


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    model = stock("deberta")().eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


@pytest.fixture
def checked(model, tmp_path):
    model.save_pretrained(tmp_path)
    return lambda target, scenarios="fixture": check(target, checkpoint=tmp_path, scenarios=scenarios)


@pytest.fixture
def export(model, tmp_path):
    def to_onnx(fault=None, free=True, int8=False):
        faulty, names = copy.deepcopy(model), ["input_ids", "attention_mask"]
        if fault:
            fault(faulty.get_submodule(PLACE))
        example, path = torch.ones(1, 9, dtype=torch.long), str(tmp_path / "model.onnx")
        axes = {name: {0: "batch", 1: "length"} for name in names} if free else None
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                Exported(faulty).eval(),
                (example, example.clone()),
                path,
                input_names=names,
                dynamic_axes=axes,
                dynamo=False,
            )
        if int8:
            quantize_dynamic(path, path)
        return path

    return to_onnx


def test_an_export_passes_with_no_file_for_the_reference(checked, export):
    report = checked(export(), "left-padding,length-65")
    assert report.passed, report
    assert (report.subject.reference, report.subject.model) == ("huggingface", "DebertaModel")
    assert [item.status for item in report.targets[0].scenarios] == ["passed"] * 3


def test_a_fixed_shape_is_fitted_and_shows_in_the_verdict(checked, export):
    report = checked(export(free=False), "left-padding,length-65")
    assert [item.status for item in report.targets[0].scenarios] == ["passed", "passed", "refused"], report
    assert "takes only batches of 1" in str(report).splitlines()[-1]


def test_a_fault_far_below_the_rounding_is_placed(checked, export):
    def tanh_gelu(module):
        module.intermediate_act_fn = torch.nn.GELU("tanh")

    (result,) = checked(export(tanh_gelu, int8=True)).targets
    assert (result.status, result.module) == ("failed", f"{PLACE}.intermediate_act_fn")


def test_one_wrong_stored_weight_is_found(checked, export):
    (result,) = checked(export(lambda module: module.dense.weight.data[3, 4].add_(1e-5))).targets
    assert (result.status, result.first_divergence.name) == ("failed", f"{PLACE}.dense.weight")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fault", [None, scaled])
def test_a_convolution_in_int8(fault, tmp_path):
    torch.manual_seed(0)
    place, path = "embeddings.patch_embeddings", str(tmp_path / "model.onnx")
    vit = stock("vit", fault=fault, at=f"{place}.projection")().eval()
    vit.save_pretrained(tmp_path)
    names = {"input_names": ["pixel_values"], "dynamic_axes": {"pixel_values": {0: "batch"}}}
    torch.onnx.export(vit, torch.randn(2, 3, 16, 16), path, dynamo=False, **names)
    quantize_dynamic(path, path, weight_type=QuantType.QUInt8)
    assert "ConvInteger" in {node.op_type for node in onnx.load(path).graph.node}
    (result,) = (report := check(path, checkpoint=tmp_path, scenarios="fixture")).targets
    assert (result.status, result.module) == (("failed", place) if fault else ("passed", None)), str(report)


def test_rounding_to_int8_is_no_fault(checked, export):
    report = checked(export(int8=True))
    assert report.passed, report
    assert 1e-3 < report.targets[0].rounding.error < 0.1


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("fault", [None, scaled])
def test_pytorchs_int8_linears(checked, model, fault):
    def build():
        quantised = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
        if fault:
            fault(quantised.get_submodule(PLACE))
        return quantised

    (result,) = (report := checked(build)).targets
    assert (result.status, result.module) == (("failed", PLACE) if fault else ("passed", None)), str(report)
    assert result.rounding.error > 1e-3


def test_a_plain_callable(checked, model):
    def run(input_ids, attention_mask):
        return Exported(model)(torch.tensor(input_ids), torch.tensor(attention_mask).flip(1)).detach().numpy()

    (result,) = checked(lambda: run, "no-padding").targets
    assert [item.status for item in result.scenarios] == ["failed", "passed"]
