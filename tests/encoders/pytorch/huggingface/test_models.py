"""A fused model as a whole: training, saving, compiling, refusals and unfusing."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch

from bert_parity.encoders.pytorch import BertEncoder, fuse_hugging_face, unfuse_hugging_face
from bert_parity.encoders.recording import recording
from bert_parity.fixtures.core.errors import InputError

transformers = pytest.importorskip("transformers")


@pytest.fixture
def inputs(batch):
    mask, ids = batch()[1][[0, 1, 3]], torch.randint(3, 50, (3, 7))
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


@pytest.mark.parametrize("family", ["Bert", "Roberta", "XLMRoberta"])
def test_loss_hidden_states_and_gradients_are_the_stock_ones(
    stock_model, inputs, close, same_gradients, device, family
):
    stock = stock_model(family, "ForMaskedLM", layer_norm_eps=0.01).to(device)
    inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
    fused, kept, rows = fuse_hugging_face(copy.deepcopy(stock)), inputs["attention_mask"] == 1, []
    expected = stock(**inputs, output_hidden_states=True)
    expected.loss.backward()
    for output_hidden_states in (False, True):
        fused.zero_grad()
        with recording(lambda *event: rows.append(len(event[3]))):
            found = fused(**inputs, output_hidden_states=output_hidden_states)
        found.loss.backward()
        close(found.logits[kept], expected.logits[kept])
        same_gradients(fused, stock)
    assert set(rows) == {int(kept.sum())}
    for ours, theirs in zip(found.hidden_states, expected.hidden_states, strict=True):
        close(ours[kept], theirs[kept])


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_other_masks_and_calls(stock_model, inputs, close, implementation):
    stock = stock_model(attn_implementation=implementation)
    fused = pickle.loads(pickle.dumps(fuse_hugging_face(fuse_hugging_face(copy.deepcopy(stock)))))
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    causal = torch.full((7, 7), -1e9).triu(1).expand(3, 1, 7, 7)
    restarting = torch.tensor([[0, 1, 2, 0, 1, 2, 3]])
    for options in ({}, {"attention_mask": causal}, {"position_ids": restarting}):
        close(fused(ids, **options)[0], stock(ids, **options)[0])
    for call in (fused, fused.forward):
        close(call(ids, mask.float())[0][mask == 1], stock(ids, mask)[0][mask == 1])


def test_padded_rows_are_zero_unless_they_are_asked_for(stock_model, inputs, close):
    model, ids, mask = stock_model(), inputs["input_ids"], inputs["attention_mask"]
    expected = model(ids, mask)
    assert not fuse_hugging_face(model)(ids, mask).last_hidden_state[mask == 0].any()
    found = fuse_hugging_face(model, compute_padding=True)(ids, mask)
    close(found.last_hidden_state, expected.last_hidden_state)
    close(found.pooler_output, expected.pooler_output)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_replays_dropout(stock_model, inputs, same, reentrant):
    model, gradients, calls = fuse_hugging_face(stock_model(head="ForMaskedLM")).train(), [], []
    for _ in range(2):
        torch.manual_seed(1)
        model.zero_grad()
        with recording(lambda *event: calls.append(event[:3])):
            model(**inputs).loss.backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert calls.count((0, "output", "forward")) == 3
    same(*gradients)


def test_trainer_trains_and_the_saved_model_loads_in_stock_transformers(stock_model, inputs, close, tmp_path):
    pytest.importorskip("accelerate")
    model = stock_model(head="ForMaskedLM")
    names, before = list(model.state_dict()), copy.deepcopy(model.bert.encoder)
    fuse_hugging_face(model)
    samples = [{name: tensor[row] for name, tensor in inputs.items()} for row in range(3)]
    options = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(tmp_path, max_steps=3, learning_rate=0.01, **options)
    transformers.Trainer(model, arguments, train_dataset=samples).train()
    assert not any(map(torch.equal, model.bert.encoder.parameters(), before.parameters()))
    model.save_pretrained(tmp_path / "saved")
    loaded = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "saved")
    assert list(model.state_dict()) == names and type(loaded.bert.encoder) is type(before)
    close(model.eval()(**inputs).loss, loaded(**inputs).loss)


def test_a_fused_model_compiles(stock_model, inputs, close):
    model = fuse_hugging_face(stock_model(head="ForMaskedLM"), compute_dtype="float16")
    loss = model(**inputs).loss
    assert loss != fuse_hugging_face(copy.deepcopy(model))(**inputs).loss
    close(torch.compile(model, fullgraph=True, backend="aot_eager")(**inputs).loss, loss, "float16")


def test_our_encoder_takes_their_config_and_weights(stock_model, batch, close):
    stock, hidden = stock_model(), batch()[0]
    encoder = BertEncoder(stock.config).eval()
    encoder.load_state_dict(stock.encoder.state_dict())
    close(encoder(hidden)[-1], stock.encoder(hidden)[0])


def test_what_cannot_be_served_is_refused(stock_model, inputs):
    for fields, message in (
        ({"is_decoder": True}, "is_decoder"),
        ({"position_embedding_type": "relative_key"}, "relative_key"),
        ({"hidden_act": "mish"}, "mish"),
    ):
        with pytest.raises(InputError, match=message):
            fuse_hugging_face(stock_model(**fields))
    with pytest.raises(InputError, match="holds no model"):
        fuse_hugging_face(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="attention maps"):
        fuse_hugging_face(stock_model(head="ForMaskedLM"))(**inputs, output_attentions=True)


def classes(model):
    return [type(module) for module in model.modules()]


def test_a_refusal_leaves_the_model_untouched(stock_model, monkeypatch):
    pair = torch.nn.ModuleList([stock_model(), stock_model(hidden_act="mish")])
    before = classes(pair)
    with pytest.raises(InputError, match="mish"):
        fuse_hugging_face(pair)
    with pytest.raises(ValueError, match="compute_dtype"):
        fuse_hugging_face(pair[0], compute_dtype="int8")
    monkeypatch.setattr("transformers.__version__", "4.57.1")
    with pytest.raises(InputError, match=r"needs transformers 5, and 4\.57\.1"):
        fuse_hugging_face(pair[0])
    assert classes(pair) == before


def test_a_cpu_is_mentioned_once(twins, ids, mask, notices):
    fused = twins()[1]
    assert not notices(about_cpu=True)  # it may yet be moved
    fused(ids, mask), fused(ids, mask)
    assert len(notices(about_cpu=True)) == 1 and not notices()


@pytest.mark.parametrize("family", ["Bert", "Roberta"])
def test_unfusing_restores_the_stock_model(twins, inputs, family):
    stock, fused = twins(family, "ForMaskedLM")
    assert inspect.signature(fused.forward) == inspect.signature(stock.forward)
    assert not torch.equal(fused(**inputs).logits, stock(**inputs).logits)
    assert unfuse_hugging_face(fused) is fused and classes(fused) == classes(stock)
    assert [vars(each).keys() for each in fused.modules()] == [vars(each).keys() for each in stock.modules()]
    assert torch.equal(fused(**inputs).logits, stock(**inputs).logits)
    assert b"bert_parity" not in pickle.dumps(fused)


def test_a_model_as_release_0_1_saved_it_runs_and_can_be_fused_again(twins, ids, mask, close, rows_fused):
    from bert_parity.encoders.pytorch import huggingface

    stock = twins()[0]
    old = copy.deepcopy(stock)
    old.register_forward_pre_hook(huggingface._keep_mask_small, with_kwargs=True)
    old.encoder.__class__ = huggingface.BertEncoder
    old.encoder.compute_dtype, old.encoder.compute_padding = None, False
    for index, layer in enumerate(old.encoder.layer):
        layer.__class__, layer._index = huggingface.BertLayer, index
    for _ in range(2):
        with rows_fused() as rows:
            close(old(ids, mask)[0], stock(ids, mask)[0] * mask[..., None])
        assert rows == [14, 14]
        assert not fuse_hugging_face(old)._forward_pre_hooks


def test_a_deleted_model_is_freed_at_once(twins, inputs):
    fused = twins(head="ForMaskedLM")[1]
    with torch.no_grad():
        fused(**inputs)
    weight = weakref.ref(fused.bert.encoder.layer[0].output.dense.weight)
    gc.disable()
    try:
        del fused
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.hub
def test_a_named_entity_model_gives_the_same_labels():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained("dslim/bert-base-NER")
        model = transformers.AutoModelForTokenClassification.from_pretrained("dslim/bert-base-NER")
    except OSError as error:
        pytest.skip(f"dslim/bert-base-NER cannot be downloaded: {error}")
    sentences = [
        "Marie Curie left Warsaw to study in Paris.",
        "The United Nations met in Geneva, where German and Brazilian delegates argued about the Amazon.",
        "It rained.",
    ]
    tokens = tokenizer(sentences, padding=True, return_tensors="pt")
    with torch.no_grad():
        expected = model(**tokens).logits[tokens.attention_mask == 1]
        found = fuse_hugging_face(model)(**tokens).logits[tokens.attention_mask == 1]
    assert torch.equal(found.argmax(-1), expected.argmax(-1)) and len(expected.argmax(-1).unique()) >= 5
    assert 0 < (found - expected).abs().max() < 1e-4
