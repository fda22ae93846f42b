"""Every family beside BERT against `transformers`, in outputs and in all gradients."""

import copy
import io

import pytest
import torch
import transformers
from torch import nn

from bert_parity.encoders.pytorch import fuse_hugging_face, unfuse_hugging_face
from bert_parity.encoders.pytorch.huggingface.families import FAMILIES
from bert_parity.fixtures.core.errors import InputError

OWN_STACKS = ("DistilBert", "Albert", "MPNet", "ModernBert", "NomicBert")
OTHERS = ("Camembert", "Data2VecText", "Ernie", "Electra", *OWN_STACKS)
LENGTH = 12
COLUMNS = torch.arange(LENGTH)
RIGHT = (torch.tensor([[12], [7], [2]]) > COLUMNS).long()
LEFT, HOLES = RIGHT.flip(1), RIGHT * (COLUMNS % 5 < 2)


@pytest.fixture
def ids():
    return torch.randint(3, 50, (3, LENGTH))


@pytest.fixture
def agree(ids, close, same_gradients, rows_fused):
    """Compares base models on their real rows, and gives the number of rows of each fused layer."""

    def check(stock, fused, mask=RIGHT, **arguments):
        device, results = stock.device, []
        arguments = {"input_ids": None if "inputs_embeds" in arguments else ids} | arguments
        arguments = {name: x.to(device) if torch.is_tensor(x) else x for name, x in arguments.items()}
        real = (torch.ones_like(RIGHT) if mask is None else mask).bool().to(device)
        upstream = torch.randn(int(real.sum()), 64, device=device)
        with rows_fused() as rows:
            for model in (fused, stock):
                model.zero_grad()
                found = model(attention_mask=None if mask is None else mask.to(device), **arguments)
                states = [x[real] for x in (found[0], *(found.hidden_states or ()))]
                pooled = [found.pooler_output] if "pooler_output" in found else []
                (sum((x * upstream).sum() for x in states) + sum(x.square().sum() for x in pooled)).backward()
                results.append((type(found), list(found), states + pooled))
        assert results[0][:2] == results[1][:2]
        for ours, theirs in zip(results[0][2], results[1][2], strict=True):
            close(ours, theirs)
        same_gradients(fused, stock)
        return rows

    return check


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", OTHERS)
def test_each_form_of_a_call(twins, agree, notices, family, device):
    models = twins(family, device=device)
    depth, width = models[0].config.num_hidden_layers, models[0].get_input_embeddings().embedding_dim
    first_rows = 2 if getattr(models[0], "pooler", None) else 0
    assert agree(*models) == [21] * depth
    assert agree(*models, None) == [36] * depth
    assert agree(*models, HOLES) == [12] * depth
    assert agree(*models, LEFT) == [21 + first_rows] * depth
    assert agree(*models, LEFT, output_hidden_states=True) == [21 + first_rows] * depth
    assert agree(*models, HOLES, inputs_embeds=torch.randn(3, LENGTH, width)) == [12] * depth
    assert agree(*models, position_ids=COLUMNS[None] + 3, token_type_ids=RIGHT) == [21] * depth
    assert not notices()


def test_mpnet_past_its_last_bucket(twins, close, same_gradients):
    (stock, fused), ids = twins("MPNet"), torch.randint(3, 50, (1, 140))
    results = [model(ids)[0] for model in (fused, stock)]
    torch.autograd.backward(results, [torch.randn(1, 140, 64)] * 2)
    close(*results)
    same_gradients(fused, stock)


def labels_for(head):
    if head == "ForQuestionAnswering":
        return {"start_positions": torch.tensor([1, 9, 11]), "end_positions": torch.tensor([2, 10, 11])}
    if head in ("ForSequenceClassification", "ForNextSentencePrediction"):
        return {"labels": torch.tensor([0, 1, 1])}
    if head == "ForMultipleChoice":
        return {"labels": torch.tensor([1])}
    return {"labels": torch.randint(2, (3, LENGTH))}


@pytest.mark.parametrize(
    ("family", "head"),
    [(x.prefix, head) for x in FAMILIES if x.prefix in OTHERS for head in x.heads if x.stock_class(head)],
)
def test_each_head_on_left_padding(twins, ids, close, same_gradients, rows_fused, notices, family, head):
    (stock, fused), arguments = twins(family, head), labels_for(head)
    if head == "ForPreTraining" and family != "Electra":
        arguments["sentence_order_label" if family == "Albert" else "next_sentence_label"] = LEFT[:, 0]
    batch = (ids[None], LEFT[None]) if head == "ForMultipleChoice" else (ids, LEFT)
    with rows_fused() as rows:
        losses = [model(batch[0], attention_mask=batch[1], **arguments).loss for model in (fused, stock)]
    torch.autograd.backward(losses)
    close(*losses)
    same_gradients(fused, stock, noise=2e-6)  # a shift of all logits has no gradient in theory
    assert rows and not notices()


@pytest.mark.parametrize("family", OWN_STACKS)
def test_tuples_pickles_and_unfusing(twins, ids, close, family):
    stock, fused = twins(family, "ForMaskedLM")
    for options in ({}, {"output_hidden_states": True}):
        found, expected = (x.base_model(ids, return_dict=False, **options) for x in (fused, stock))
        assert list(map(type, found)) == list(map(type, expected))
    with pytest.raises(ValueError, match="forms no attention maps"):
        fused(ids, output_attentions=True)
    stock, fused = twins(family, "ForMaskedLM")
    torch.save(fused, stored := io.BytesIO())
    loaded = torch.load(io.BytesIO(stored.getvalue()), weights_only=False)
    assert loaded(ids, RIGHT).logits.equal(fused(ids, RIGHT).logits)
    assert unfuse_hugging_face(fused)(ids, RIGHT).logits.equal(stock(ids, RIGHT).logits)


@pytest.mark.parametrize("family", ["MPNet", "ModernBert"])
def test_compiled(twins, ids, close, notices, family):
    stock, fused = twins(family)
    torch.compiler.reset()
    found = torch.compile(fused, fullgraph=True, backend="aot_eager")(ids, attention_mask=HOLES)[0]
    close(found, stock(ids, attention_mask=HOLES)[0] * HOLES[..., None])
    assert not notices()


@pytest.mark.parametrize("family", ["DistilBert", "ModernBert", "NomicBert"])
def test_checkpointing_changes_no_bit_under_dropout(stock_model, ids, family):
    model, results = fuse_hugging_face(stock_model(family, attention_dropout=0.25)).train(), []
    for _ in range(2):
        torch.manual_seed(0)
        loss = (model(ids, attention_mask=HOLES)[0] ** 3).sum()
        results.append(torch.autograd.grad(loss, list(model.parameters())))
        model.gradient_checkpointing_enable()
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("family", OWN_STACKS)
def test_lora_with_a_tracked_input(twins, agree, notices, family):
    peft = pytest.importorskip("peft")
    models = twins(family)
    for model in models:
        torch.manual_seed(0)
        peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, target_modules="all-linear"))
    assert set(agree(*models, HOLES)) == {12}
    for model in models:
        model.enable_input_require_grads()
    assert set(agree(*models, HOLES)) == {12} and not notices()


@pytest.mark.parametrize("family", ["DistilBert", "ModernBert", "NomicBert"])
def test_a_flattened_batch_under_flash_attention(twins, ids, close, family):
    stock, fused = twins(family)
    fused.config._attn_implementation_internal = "flash_attention_2"  # which need not be installed
    samples = [{"input_ids": row[real == 1].tolist()} for row, real in zip(ids, RIGHT, strict=True)]
    batch = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(samples)
    del batch["labels"]
    close(fused(**batch)[0][0], stock(ids, RIGHT)[0][RIGHT == 1])


def set_at(path, value):
    parent, _, name = path.rpartition(".")
    return lambda model: setattr(model.get_submodule(parent), name, copy.deepcopy(value))


def hook_on(path):
    return lambda model: model.get_submodule(path).register_forward_hook(lambda _, __, output: 2 * output)


def narrow_the_window(model):
    model.config.local_attention = 2


# Each with what its notice says, or None if the kernels follow it.
CHANGES = {
    "rounded frequencies": ("ModernBert", lambda model: model.bfloat16().float(), None),
    "edited frequencies": ("NomicBert", lambda model: model.rotary_emb.inv_freq.mul_(0.5), None),
    "frequencies edited through .data": (
        "NomicBert",
        lambda model: model.rotary_emb.inv_freq.data.mul_(0.5),
        None,
    ),
    "a new bias": ("ModernBert", set_at("layers.1.mlp.Wi.bias", nn.Parameter(torch.ones(192))), None),
    "a layer without its norm": ("ModernBert", set_at("layers.1.attn_norm", nn.Identity()), None),
    "fewer steps": ("Albert", lambda model: setattr(model.config, "num_hidden_layers", 2), None),
    "a hook on the projection": ("Albert", hook_on("encoder.embedding_hidden_mapping_in"), None),
    "a hook on the pooler": ("Albert", hook_on("pooler"), None),
    "scaled rotations": ("NomicBert", set_at("rotary_emb.attention_scaling", 1.5), "rotary_emb"),
    "the config's window": ("ModernBert", narrow_the_window, "another window"),
    "a hook on the final norm": ("ModernBert", hook_on("final_norm"), "final_norm has a hook"),
    "a hook on a layer": ("NomicBert", hook_on("layers.0"), "a hook on layers.0"),
    "a hook on the bias": ("MPNet", hook_on("encoder.relative_attention_bias"), "has a hook"),
    "a hook in a layer": ("DistilBert", hook_on("transformer.layer.1.ffn"), "layer.1.ffn has a hook"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_changes_after_a_call(twins, agree, notices, name):
    family, change, notice = CHANGES[name]
    models = twins(family)
    agree(*models)
    for model in models:
        change(model)
    rows = agree(*models)
    if notice is None:
        assert set(rows) == {21} and not notices()
    else:
        assert notice in notices()[-1]


def test_a_replaced_rotation(twins, agree, notices, monkeypatch):
    models = twins("ModernBert")
    agree(*models)
    monkeypatch.setattr(
        transformers.models.modernbert.modeling_modernbert, "rotate_half", lambda x: x.flip(-1)
    )
    assert not agree(*models) and "replaced rotate_half" in notices()[-1]


def test_calls_that_the_kernels_cannot_follow(twins, agree, ids, close, notices):
    assert not agree(*twins("NomicBert"), position_ids=2 * COLUMNS[None])
    assert agree(*twins("NomicBert"), LEFT, position_ids=(LEFT.cumsum(1) - 1).clamp(0))
    assert agree(*twins("Ernie"), task_type_ids=RIGHT) == [21, 21]
    answering = twins("ModernBert", "ForQuestionAnswering", attn_implementation="eager")
    close(*(model(ids, RIGHT).start_logits for model in answering))
    stock, fused = twins("ModernBert", mlp_dropout=0.5)
    close(*((torch.manual_seed(0), model.train()(ids)[0])[1] for model in (fused, stock)))
    assert len(notices()) == 3


def test_an_unknown_family_is_refused_by_name(stock_model):
    with pytest.raises(InputError, match=r"DebertaV2Model holds no model.*--reference"):
        fuse_hugging_face(stock_model("DebertaV2"))
