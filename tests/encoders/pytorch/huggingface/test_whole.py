"""From ids to the pooled output without stock's modules, and only where that gives stock's result."""

import copy

import pytest
import torch
from torch import nn
from transformers.models.roberta.modeling_roberta import RobertaEmbeddings

from bert_parity.encoders.pytorch.huggingface import whole


@pytest.fixture
def agree(ids, mask, close, same_gradients, monkeypatch):
    """Compares outputs and gradients, and says whether the model ran as a whole."""
    calls, output = [], whole._output
    monkeypatch.setattr(whole, "_output", lambda cls, **fields: calls.append(1) or output(cls, **fields))

    def check(stock, fused, **arguments):
        arguments = {"input_ids": ids, "attention_mask": mask} | arguments
        real = torch.ones_like(ids) if arguments["attention_mask"] is None else arguments["attention_mask"]
        upstream, results = torch.randn(3, 7, 64) * real.bool()[..., None], []
        calls.clear()
        for model in (fused, stock):
            model.zero_grad()
            results.append(found := model(**arguments))
            ((found.last_hidden_state * upstream).sum() + found.pooler_output.square().sum()).backward()
        found, expected = results
        close(found[0][real.bool()], expected[0][real.bool()])
        close(found.pooler_output, expected.pooler_output)
        assert type(found) is type(expected) and list(found) == list(expected)
        assert vars(found).keys() == vars(expected).keys()
        same_gradients(fused, stock)
        return bool(calls)

    return check


@pytest.mark.parametrize("family", ["Bert", "Roberta"])
def test_each_form_of_a_batch(twins, agree, ids, mask, family):
    models, types, positions = twins(family), torch.randint(2, (3, 7)), torch.randint(9, (3, 7))
    with_padding_ids = ids.masked_fill(ids % 3 == 0, models[0].config.pad_token_id)
    for arguments in (
        {},
        {"attention_mask": None},
        {"attention_mask": mask * 0.5},
        {"attention_mask": mask.bool() & (torch.arange(7) != 1)},
        {"input_ids": with_padding_ids.int().t().contiguous().t()},
        {"token_type_ids": types, "position_ids": positions},
        {"token_type_ids": types[:1], "position_ids": positions[:1]},
    ):
        assert agree(*models, **arguments)
    assert not agree(*models, attention_mask=mask.flip(1))
    assert not agree(*models, attention_mask=None, position_ids=positions)


def set_on_embeddings(path, value):
    parent, _, name = path.rpartition(".")
    return lambda model: setattr(model.embeddings.get_submodule(parent), name, value)


def roberta_embeddings(model):
    model.embeddings = RobertaEmbeddings(model.config).eval()


# Each with whether the model still runs as a whole.
CHANGES = {
    "eps": (set_on_embeddings("LayerNorm.eps", 0.5), True),
    "padding row": (set_on_embeddings("word_embeddings.padding_idx", 7), True),
    "more words": (lambda model: model.resize_token_embeddings(60, mean_resizing=False), True),
    "another family's": (roberta_embeddings, True),
    "pooler's activation": (lambda model: setattr(model.pooler, "activation", nn.Identity()), True),
    "tracked input": (lambda model: model.enable_input_require_grads(), True),
    "max_norm": (set_on_embeddings("word_embeddings.max_norm", 0.5), False),
    "frequency": (set_on_embeddings("token_type_embeddings.scale_grad_by_freq", True), False),
    "padding type": (set_on_embeddings("token_type_embeddings.padding_idx", 0), False),
    "positions replaced": (set_on_embeddings("position_ids", torch.arange(512)[None].flip(1)), False),
    "types written to": (lambda model: model.embeddings.token_type_ids.fill_(1), False),
    "positions written through .data": (
        lambda model: model.embeddings.position_ids.data.floor_divide_(2),
        False,
    ),
    "hook": (lambda model: model.embeddings.LayerNorm.register_forward_hook(lambda m, x, y: -y), False),
    "pooler's hook": (lambda model: model.pooler.register_forward_pre_hook(lambda m, x: x[0].flip(1)), False),
    "hidden states": (lambda model: setattr(model.config, "output_hidden_states", True), False),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_outside_the_layers(twins, agree, name):
    models, (change, stays_whole) = twins(num_hidden_layers=1), CHANGES[name]
    assert agree(*models)
    for model in models:
        torch.manual_seed(1)
        change(model)
    assert agree(*models) == stays_whole


def test_a_bad_call_gets_stock_s_error(twins, ids, mask):
    stock, fused = twins(max_position_embeddings=7)
    for arguments in (
        {"input_ids": ids + 50},
        {"input_ids": ids.masked_fill(mask == 0, -1), "attention_mask": mask},
        {"input_ids": ids, "token_type_ids": ids},
        {"input_ids": ids.float()},
        {"input_ids": ids.repeat(1, 2)},
        {"input_ids": ids, "inputs_embeds": torch.zeros(3, 7, 64)},
    ):
        with pytest.raises(Exception) as expected:
            stock(**arguments)
        with pytest.raises(expected.type) as found:
            fused(**arguments)
        assert str(found.value) == str(expected.value)


def test_outputs_have_stock_s_form_and_dtypes(twins, ids, mask, close, device):
    (stock, fused), batch = twins(device=device), (ids.to(device), mask.to(device))
    assert isinstance(fused(*batch, return_dict=False), tuple)
    assert list(copy.copy(fused(*batch))) == list(stock(*batch))
    for dtype in (torch.float32, torch.bfloat16):
        with torch.autocast(device, torch.bfloat16), torch.inference_mode():
            found, expected = (model.to(dtype)(*batch).to_tuple() for model in (fused, stock))
        assert [x.dtype for x in found] == [x.dtype for x in expected]
        close(found[1], expected[1], "bfloat16")
