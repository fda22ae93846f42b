"""What the docs of release 0.1.0 named can still be imported from where they said."""

import importlib

import pytest

IN_BOTH_FRAMEWORKS = {
    "": "BertConfig BertEncoder BertLayer SelfMultiheadAttn EncdecMultiheadAttn multi_head_attention",
    ".functional": "attention attention_qkv linear dropout_add_layer_norm unpad pad Packing",
    ".decoder": "CustomDecoder ONMTDecoder DecoderWeights init_op_cache init_onmt_cache sequence_mask",
}
NAMES = [
    *(
        (f"encoders.{framework}{module}", names)
        for framework in ("pytorch", "paddle")
        for module, names in IN_BOTH_FRAMEWORKS.items()
    ),
    ("encoders.pytorch", "fuse_hugging_face"),
    ("encoders.paddle", "NewBertEncoder"),
    ("encoders.paddle.health", "kernel_problem DeadKernelsWarning"),
    ("encoders.paddle.program", "EncoderProgram"),
    ("encoders.recording", "recording"),
    ("kernels.backends", "backend_name use_backend"),
    ("fixtures", "BertConfig Fixture InputError InputNotice ReadBackError ShardDataset generate_shard"),
    ("fixtures", "preset_fixture generate_fixture checkpoint_fixture shard_fixture wikipedia_lengths"),
    ("fixtures", "save_fixture load_fixture match_parameters load_weights convert_checkpoint export_weights"),
    ("parity", "check assert_parity Report"),
]


@pytest.mark.parametrize(("module", "names"), NAMES, ids=[module for module, _ in NAMES])
def test_a_released_name_is_where_it_was(module, names):
    for part, framework in ((".pytorch", "torch"), (".paddle", "paddle")):
        if part in module:
            pytest.importorskip(framework)
    imported = importlib.import_module(f"bert_parity.{module}")
    assert [name for name in names.split() if not hasattr(imported, name)] == []
