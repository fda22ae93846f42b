"""The fast path is taken however the model is called."""

import copy

import pytest
import torch
import transformers

from bert_parity.encoders.pytorch import fuse_hugging_face, unfuse_hugging_face


def test_forward_called_directly_packs(twins, ids, mask, rows_fused):
    with rows_fused() as rows:
        twins()[1].forward(input_ids=ids, attention_mask=mask, return_dict=True)
    assert rows == [14, 14]


def test_packing_goes_on_after_hidden_states_were_collected(twins, ids, mask, rows_fused, notices):
    fused = twins()[1]
    with rows_fused() as rows:
        assert len(fused(ids, mask, output_hidden_states=True).hidden_states) == 3
        fused(ids, mask)
    assert rows == [14] * 4 and not notices()


@pytest.mark.parametrize("fused_first", [False, True])
def test_under_the_hooks_of_accelerate(stock_model, ids, mask, close, rows_fused, fused_first):
    accelerate = pytest.importorskip("accelerate")
    model = stock_model(head="ForSequenceClassification")
    expected = model(ids, mask).logits
    steps = [
        lambda: accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True),
        lambda: fuse_hugging_face(model),
    ]
    for step in reversed(steps) if fused_first else steps:
        step()
    with rows_fused() as rows:
        close(model(ids, mask).logits, expected)
        assert torch.equal(unfuse_hugging_face(model)(ids, mask).logits, expected)
    assert rows == [14, 14]


def test_an_offloaded_layer_runs_on_its_modules(stock_model, ids, mask, close, rows_fused, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = stock_model()
    expected = model(ids, mask).pooler_output
    accelerate.disk_offload(model.encoder.layer[1], tmp_path, execution_device="cpu")
    with rows_fused() as rows:
        close(fuse_hugging_face(model)(ids, mask).pooler_output, expected)
    assert rows == [21]


def flattened(ids, mask, **options):
    samples = [{"input_ids": row[kept == 1].tolist()} for row, kept in zip(ids, mask, strict=True)]
    batch = transformers.DataCollatorWithFlattening(**options)(samples)
    return {name: value for name, value in batch.items() if name != "labels"}


@pytest.mark.parametrize("boundaries", [False, True])
def test_a_flattened_batch_needs_no_square_mask(
    twins, ids, mask, close, same_gradients, rows_fused, device, boundaries
):
    stock, fused = twins(device=device)
    batch = flattened(ids, mask, return_flash_attn_kwargs=boundaries, return_seq_idx=boundaries)
    batch, masks = {name: torch.as_tensor(value).to(device) for name, value in batch.items()}, []
    fused.encoder.register_forward_pre_hook(
        lambda _, args, named: masks.append(named["attention_mask"]), with_kwargs=True
    )
    with rows_fused() as rows:
        found, expected = fused(**batch)[0], stock(**batch)[0]
    close(found, expected)
    assert rows == [14, 14] and len(masks) == 1 and (masks[0] is None or masks[0].numel() == 1)
    found[..., 0].sum().backward(), expected[..., 0].sum().backward()
    same_gradients(fused, stock)


@pytest.mark.parametrize("boundaries", [False, True])
def test_a_model_set_to_flash_attention_keeps_flattened_samples_apart(twins, ids, mask, close, boundaries):
    stock, fused = twins()
    fused.config._attn_implementation_internal = "flash_attention_2"  # which need not be installed
    batch = flattened(ids, mask, return_flash_attn_kwargs=boundaries)
    close(fused(**batch)[0][0], stock(ids, mask)[0][mask == 1])


def test_boundaries_that_stock_ignores_are_mentioned(twins, ids, mask, close, notices):
    stock, fused = twins()
    batch = flattened(ids, mask, return_flash_attn_kwargs=True, return_position_ids=False)
    close(fused(**batch)[0], stock(**batch)[0])
    assert "attend to each other" in notices()[0]


def test_functional_call_and_a_copy_use_their_own_weights(twins, ids, mask, close):
    stock, fused = twins()
    fused(ids, mask)
    halves = {name: parameter / 2 for name, parameter in stock.named_parameters()}
    expected = torch.func.functional_call(stock, halves, (ids, mask)).pooler_output
    close(torch.func.functional_call(fused, halves, (ids, mask)).pooler_output, expected)
    twin = copy.deepcopy(fused)
    twin.load_state_dict(halves)
    close(twin(ids, mask).pooler_output, expected)
    close(fused(ids, mask).pooler_output, stock(ids, mask).pooler_output)


def test_accelerate_s_wrapper_for_mixed_precision_comes_and_goes(twins, ids, mask, rows_fused, notices):
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    model = accelerator.prepare(twins(head="ForSequenceClassification")[1])
    with rows_fused() as rows:
        model(ids, mask)
        accelerator.unwrap_model(model, keep_fp32_wrapper=False)(ids, mask)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert rows == [14] * 4
    assert not notices()


def test_modules_are_walked_and_switched_as_stock_s(twins):
    class Stubborn(torch.nn.Dropout):
        def train(self, mode=True):
            return super().train(not mode)

        def named_modules(self, memo=None, prefix="", remove_duplicate=True):
            yield f"{prefix}.renamed", self

    def modes(model):
        return [
            (
                [(name, module.training) for name, module in part.named_modules(remove_duplicate=once)],
                [name for name, _ in part.named_parameters(prefix, recurse, once)],
            )
            for part in (model, model.encoder)
            for once in (True, False)
            for prefix, recurse in (("", True), ("outer", True), ("", False))
        ]

    models = twins()
    for change in (
        lambda layers: None,
        lambda layers: layers[1].output.dropout.train(),
        lambda layers: setattr(layers[1].output.dense, "bias", layers[0].output.dense.bias),
        lambda layers: layers.extend([layers[0], None]),
        lambda layers: setattr(layers[0].output, "dropout", Stubborn().train()),
    ):
        for model in models:
            change(model.encoder.layer)
        for mode in (False, True, True, False):
            assert modes(models[0].train(mode)) == modes(models[1].train(mode))
