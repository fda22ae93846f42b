import shutil
import sys

import pytest

from bert_parity.parity.core.tensors import ISOLATED

CAUSES = ["attention-scale", "bias-missing", "weight-transposed", "mask-ignored"]


def statuses(result):
    return {item.name: item.status for item in result.scenarios}


@pytest.mark.suite
def test_an_onnx_file_passes_on_every_scenario_and_shows_its_layers(checked, onnx_file):
    result = checked(onnx_file)
    assert set(statuses(result).values()) == {"passed"}
    assert {"left-padding", "longest", "largest-id"} <= statuses(result).keys()
    alone = {item.key[::2] for item in result.comparisons if item.case == ISOLATED}
    assert alone >= {(layer, name) for layer in range(3) for name in ("attention.context", "output")}
    assert {"embeddings.output", "pooler.output"} <= {item.key.name for item in result.comparisons}


@pytest.mark.parametrize("cause", CAUSES)
def test_a_fault_in_an_onnx_file_is_placed_and_named(cause, checked, exports, model, onnx_file, tmp_path):
    result = checked(exports.to_onnx(exports.planted(model, cause), tmp_path / "wrong.onnx"))
    assert [(item.cause, item.key.layer) for item in result.findings] == [(cause, 1)]
    assert "layer.1" in result.module


def test_a_torch_export_program(checked, exports, model, tmp_path):
    right = checked(exports.to_pt2(model, tmp_path / "right.pt2"), scenarios="masks,longest")
    assert set(statuses(right).values()) == {"passed"}
    wrong = checked(exports.to_pt2(exports.planted(model, "attention-scale"), tmp_path / "wrong.pt2"))
    assert (wrong.cause, wrong.first_divergence.layer) == ("attention-scale", 1)


def test_a_graph_that_onnx_runtime_fused(checked, exports, model, onnx_file, tmp_path):
    from onnxruntime.transformers.optimizer import optimize_model

    def fused(path):
        optimised = optimize_model(str(path), "bert", 4, 64)
        assert optimised.get_fused_operator_statistics()["Attention"] == 3
        optimised.save_model_to_file(name := f"{tmp_path}/fused-{path.name}")
        return name

    assert checked(fused(onnx_file)).status == "passed"
    result = checked(fused(exports.to_onnx(exports.planted(model, "layernorm-eps"), tmp_path / "wrong.onnx")))
    assert [(item.cause, item.key.layer) for item in result.findings] == [("layernorm-eps", 1)]


@pytest.mark.parametrize(("masked", "cause"), [(True, None), (False, "pooling-wrong")])
def test_a_file_that_returns_only_a_sentence_embedding(
    masked, cause, checked, exports, model, onnx_file, tmp_path
):
    result = checked(exports.to_onnx(exports.Sentences(model, masked), tmp_path / "sentences.onnx"))
    assert (result.status, result.cause) == ("failed" if cause else "passed", cause)


def test_a_mask_that_the_export_dropped_fails(checked, exports, model, onnx_file, tmp_path):
    result = checked(exports.to_onnx(model, tmp_path / "ids.onnx", ["input_ids"]))
    assert (result.status, result.cause) == ("failed", "mask-ignored")


def test_a_fixed_shape_is_fitted_and_reported(checked, exports, model, onnx_file, tmp_path):
    result = checked(exports.to_onnx(model, tmp_path / "fixed.onnx", free=False), scenarios="length-1,holes")
    assert statuses(result) == {"fixture": "passed", "length-1": "refused", "holes": "passed"}
    assert any("2 x 9" in note for note in result.not_checked)


def test_inputs_without_names_are_told_apart_aloud(checked, exports, model, onnx_file, tmp_path):
    order = ["input_ids", "token_type_ids", "attention_mask"]
    result = checked(exports.to_onnx(model, tmp_path / "nameless.onnx", order, named=False))
    assert result.status == "passed"
    assert any("'input.2' as attention_mask" in note for note in result.not_checked)


@pytest.mark.parametrize(("cause", "status"), [(None, "passed"), ("attention-scale", "failed")])
def test_a_callable_over_numpy_arrays(cause, status, checked, exports, model):
    inner, torch = exports.planted(model, cause) if cause else model, exports.torch

    def call(input_ids, attention_mask):
        return inner(torch.tensor(input_ids), torch.tensor(attention_mask))[0].detach().numpy()

    result = checked(lambda config: call, scenarios="fixture" if cause else "left-padding")
    assert (set(statuses(result).values()), result.cause) == ({status}, cause)


def test_record_and_compare(cli, checkpoint, exports, onnx_file, tmp_path):
    path = exports.dynamic_int8(onnx_file, tmp_path / "int8.onnx")
    assert cli("record", "--checkpoint", checkpoint, "--target", path, "--scenarios", "holes").status == 0
    done = cli("compare", "trace.h5", "--json", "result.json")
    rounding = done.data["targets"][0]["rounding"]
    assert (done.status, rounding["scheme"], len(rounding["layers"])) == (0, "dynamic int8", 3)
    assert f"by {rounding['error']:.1%}" in done.out


def truncated(source, path):
    path.write_bytes(source.read_bytes()[:9000])


def pointer(source, path):
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")


def without_its_data(source, path):
    import onnx

    onnx.save(onnx.load(source), path, save_as_external_data=True, location="weights.bin")
    path.with_name("weights.bin").unlink()


def with_another_input(source, path):
    import onnx

    model = onnx.load(source)
    model.graph.input.append(
        onnx.helper.make_tensor_value_info("pixels", onnx.TensorProto.FLOAT, [1, 3, 8, 8])
    )
    onnx.save(model, path)


@pytest.mark.parametrize(
    ("name", "write", "words"),
    [
        ("model.onnx", truncated, "is damaged"),
        ("model.onnx", pointer, "git lfs pull"),
        ("model.onnx", without_its_data, "weights.bin is missing"),
        ("model.onnx", with_another_input, "'pixels'"),
        ("model.pt2", shutil.copy, "not a torch.export program"),
    ],
)
def test_a_file_that_cannot_run_is_an_error(name, write, words, checked, onnx_file, tmp_path):
    write(onnx_file, tmp_path / name)
    result = checked(tmp_path / name)
    assert result.status == "error"
    assert words in result.reason


def test_a_missing_runtime_gets_its_install_command(checked, onnx_file, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install 'bert-parity[onnx]'" in checked(shutil.copy(onnx_file, tmp_path)).reason


def test_without_its_checkpoint_the_status_is_2(cli, onnx_file):
    done = cli("check", "--target", onnx_file)
    assert done.status == 2
    assert "--checkpoint" in done.out
