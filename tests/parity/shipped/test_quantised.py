import pytest

from bert_parity.parity.core.tensors import ROUNDED_ALONE

pytestmark = pytest.mark.filterwarnings("ignore")  # PyTorch deprecates the quantisation that most users have.


@pytest.fixture(params=["dynamic_int8", "static_int8"])
def quantise(request, exports, onnx_file):
    return getattr(exports, request.param)


def assert_costs(result):
    assert result.status == "passed"
    assert [item.key.layer for item in result.comparisons if item.case == ROUNDED_ALONE] == [0, 1, 2]
    assert all(0.002 < layer.alone < 0.2 for layer in result.rounding.layers)
    assert 0.9 < result.rounding.mean_cosine < 1


def test_rounding_alone_passes_and_its_cost_is_reported(quantise, checked, onnx_file, tmp_path):
    assert_costs(checked(quantise(onnx_file, tmp_path / "int8.onnx"), scenarios="holes"))


def test_a_fault_far_smaller_than_the_rounding_is_named(quantise, checked, exports, model, tmp_path):
    wrong = exports.to_onnx(exports.planted(model, "gelu-variant"), tmp_path / "wrong.onnx")
    result = checked(quantise(wrong, tmp_path / "int8.onnx"))
    assert [(item.cause, item.key.layer) for item in result.findings] == [("gelu-variant", 1)]


def scale_of(path, module, operand):
    """The name of the scale of one operand of a module's product, in a QDQ graph."""
    import onnx

    nodes = onnx.load(path).graph.node
    (product,) = (node for node in nodes if node.name.endswith(f"layer.1/{module}/MatMul"))
    return next(node.input[1] for node in nodes if node.output[0] == product.input[operand])


@pytest.mark.parametrize(("operand", "factor"), [(1, 1.02), (0, 64), (0, 1 / 16)])
def test_a_wrong_scale_is_placed(operand, factor, checked, exports, onnx_file, tmp_path):
    right = exports.static_int8(onnx_file, tmp_path / "right.onnx")
    name = scale_of(right, "intermediate/dense", operand)
    result = checked(
        exports.with_constant_changed(right, tmp_path / "wrong.onnx", name, lambda x: x * factor)
    )
    assert (result.status, result.first_divergence.layer) == ("failed", 1)


def test_a_mask_that_a_calibrated_range_cuts_off_fails(checked, exports, onnx_file, tmp_path):
    result = checked(exports.static_int8(onnx_file, tmp_path / "all.onnx", op_types_to_quantize=None))
    assert result.status == "failed"
    assert "padding reaches the real tokens" in result.findings[0].detail


def test_pytorchs_int8_linear_layers(checked, exports, model):
    def int8(model):
        return exports.torch.ao.quantization.quantize_dynamic(model, {exports.torch.nn.Linear})

    assert_costs(checked(lambda config: int8(model)))
    assert_costs(checked(lambda config: int8(type(model)(config))))  # It is given the checkpoint's weights.
    result = checked(int8(exports.planted(model, "weight-transposed")))
    assert [(item.cause, item.key.layer) for item in result.findings] == [("weight-transposed", 1)]


@pytest.mark.hub
def test_the_published_int8_export_of_minilm(checked, pretrained, onnx_file):
    hub = pytest.importorskip("huggingface_hub")
    fixture = pretrained("sentence-transformers/all-MiniLM-L6-v2")
    path = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    result = checked(path, checkpoint=None, fixture=fixture)
    assert result.status == "passed"
    assert 0.1 < result.rounding.error < 0.2
