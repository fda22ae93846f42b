"""`BertForPreTraining` and `Lamb`, against Hugging Face's model in float64."""

import copy
import io

import numpy as np
import pytest
import torch

from bert_parity.encoders.pytorch import BertForPreTraining, Lamb

transformers = pytest.importorskip("transformers")


def stock_twin(model):
    fields = {name: value for name, value in model.config.to_dict().items() if name != "model_type"}
    stock = transformers.BertForPreTraining(transformers.BertConfig(**fields)).double()
    stock.load_state_dict(model.state_dict())
    return stock


def stock_output(stock, batch):
    ids, segments, mask, labels, sentences = map(torch.tensor, batch)
    labels, sentences = labels.where(labels > 0, -100), sentences.where(sentences >= 0, -100)
    return stock(ids, mask, segments, labels=labels, next_sentence_label=sentences)


def bits(tensors):
    return [tensor.detach().cpu().numpy().tobytes() for tensor in tensors]


def gradients_of(model, batch, **options):
    model.zero_grad()
    model(*batch, **options)[0].backward()
    return bits(parameter.grad for parameter in model.parameters())


def test_its_parameters_are_hugging_face_s(build):
    model = build()
    stock = stock_twin(model)
    assert list(model.state_dict()) == list(stock.state_dict())
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in stock.named_parameters()]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_loss_and_every_gradient(build, make_batch, close, dtype):
    model, batch = build(dtype), make_batch(0)
    batch[2][0, 1], batch[3][0, :2] = 0, (5, 0)  # A hole, and a label on a first token.
    batch[4][:] = 1, -1, 1, 1
    stock = stock_twin(model)
    expected, (loss, accuracy, count) = stock_output(stock, batch), model(*batch)
    close(loss, expected.loss, dtype)
    asked = batch[3] > 0
    assert count.item() == asked.sum() and not accuracy.requires_grad
    (3 * loss).backward()
    (3 * expected.loss).backward()
    for (name, ours), theirs in zip(model.named_parameters(), stock.parameters(), strict=True):
        if not name.endswith("key.bias"):  # Its gradient is zero.
            close(ours.grad, theirs.grad, dtype)


def test_float8_errs_by_its_rounding(build, make_batch):
    model, batch = build("float8", initializer_range=0.05), make_batch(0)
    stock = stock_twin(model)
    loss, expected = model(*batch)[0], stock_output(stock, batch).loss
    assert loss.item() == pytest.approx(expected.item(), rel=2**-7)
    torch.autograd.backward([loss, expected])
    for (name, ours), theirs in zip(model.named_parameters(), stock.parameters(), strict=True):
        if ours.ndim == 2:  # E4M3's rounding is 2**-4 at most.
            assert (ours.grad.cpu() - theirs.grad).norm() < 2 * 2**-4 * theirs.grad.norm(), name


def test_accuracy_counts_the_right_predictions(build, make_batch):
    model, batch = build(), make_batch(0)
    predictions = stock_output(stock_twin(model), batch).prediction_logits.argmax(-1).numpy()
    batch[3][:2] = np.where(batch[3][:2], predictions[:2], 0)
    with torch.no_grad():
        accuracy = model(*map(torch.tensor, batch))[1].item()
    assert 0.2 < accuracy == pytest.approx((predictions == batch[3])[batch[3] > 0].mean())


def test_training_follows_a_plain_float64_lamb(build, make_batch, make_lamb, close):
    model = build()
    stock, optimizer = stock_twin(model), make_lamb(model)
    moments = {weight: [0, 0] for weight in stock.parameters()}
    for step in range(1, 6):
        for batch in make_batch(2 * step), make_batch(2 * step + 1):
            loss, expected = model(*batch)[0], stock_output(stock, batch).loss
            close(loss, expected)
            optimizer.backward(loss)
            (expected / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
        close(optimizer.grad_norm, torch.nn.utils.clip_grad_norm_(stock.parameters(), 1.0))
        for weight, pair in moments.items():
            pair[:] = 0.9 * pair[0] + 0.1 * weight.grad, 0.999 * pair[1] + 0.001 * weight.grad**2
            update = pair[0] / (1 - 0.9**step) / ((pair[1] / (1 - 0.999**step)).sqrt() + 1e-6)
            if weight.ndim == 2:
                update += 0.01 * weight.data
                update *= weight.data.norm() / update.norm()
            weight.data -= 0.01 * update
        stock.zero_grad()
    for (name, ours), theirs in zip(model.named_parameters(), stock.parameters(), strict=True):
        if not name.endswith("key.bias"):  # Its gradient is rounding noise, which Adam's step magnifies.
            assert (ours.cpu() - theirs).norm() < 1e-4 * theirs.norm(), name


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8"])
def test_a_saved_run_goes_on_with_the_same_bits(build, make_batch, make_lamb, dtype):
    def start():
        model = build(dtype, hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1)
        return model, make_lamb(model, loss_scale=2.0**20 if dtype == "float16" else None)

    def train(model, optimizer, steps):
        for step in steps:
            optimizer.backward(model(*make_batch(step), dropout_key=step)[0])
            optimizer.step()
            model.zero_grad()
        return bits(model.parameters())

    first, second, file = start(), start(), io.BytesIO()
    halfway = train(*first, range(8))
    torch.save([part.state_dict() for part in first], file)
    for part, state in zip(second, torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(state)
    assert (
        train(*copy.deepcopy(first), range(8, 10))
        == train(*first, range(8, 10))
        == train(*second, range(8, 10))
        != halfway
    )
    steps = first[1].state_dict()["state"][0]["steps"].item()
    assert 2 < steps < 10 if dtype == "float16" else steps == 10  # The first ones overflow.


@pytest.mark.parametrize("dtype", ["bfloat16", "float8"])
def test_weights_changed_behind_its_back_are_used(build, make_batch, make_lamb, dtype):
    model, batch = build(dtype), make_batch(0)
    gradients_of(model, batch)
    make_lamb(model).step()
    model.bert.encoder.layer[1].attention.self.key.weight.data[5, 5] += 1
    model.cls.predictions.bias.data = model.cls.predictions.bias.data + 1
    assert gradients_of(model, batch) == gradients_of(copy.deepcopy(model), batch)
    model.bert.encoder.layer[0].output.dense.weight.data.neg_()
    assert gradients_of(model, batch) == gradients_of(copy.deepcopy(model), batch)


def test_a_step_between_forward_and_backward_is_noticed(build, make_batch, make_lamb):
    model = build()
    gradients_of(model, make_batch(0))
    loss = model(*make_batch(1))[0]
    make_lamb(model).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dtype", ["bfloat16", "float8"])
def test_dropout_checkpointing_and_frozen_weights(build, make_batch, dtype):
    model, batch = build(dtype, hidden_dropout_prob=0.2), make_batch(0)
    expected = gradients_of(model, batch, dropout_key=1)
    assert gradients_of(model, batch, dropout_key=1, checkpoint_activations=True) == expected
    assert gradients_of(model, batch) != gradients_of(model, batch)
    assert gradients_of(model.eval(), batch) == gradients_of(model, batch)
    parameters = list(model.train().parameters())
    for parameter in parameters[::3]:
        parameter.requires_grad_(False)
    found = torch.autograd.grad(model(*batch, dropout_key=1)[0], parameters[1::3] + parameters[2::3])
    assert bits(found) == expected[1::3] + expected[2::3]


def test_a_batch_with_no_label_trains_nothing(build, make_batch):
    model, (*inputs, labels, sentences) = build(), make_batch(0)
    loss, accuracy, count = model(*inputs, labels * 0 - 100, sentences * 0 - 1)
    loss.backward()
    assert loss == accuracy == count == 0 and not any(x.grad.any() for x in model.parameters())


@pytest.mark.parametrize(
    ("array", "place", "value", "message"),
    [
        (0, (0, 0), 99, "input_ids holds 99, but vocab_size is 99"),
        (0, (0, 0), -1, "input_ids holds -1"),
        (1, (0, 0), 2, "segment_ids holds 2"),
        (2, (0, 1), 2, "values other than 1"),
        (2, (0, 0), 0, "Pad on the right"),
        (3, (0, 1), 99, "masked_lm_labels holds 99"),
        (3, (slice(None), -1), 7, "a label on padding"),
        (4, 0, 2, "next_sentence_labels holds 2"),
    ],
)
def test_a_bad_batch_is_refused(config, make_batch, array, place, value, message):
    batch = make_batch(0)
    batch[3][0, 0], batch[array][place] = 0, value
    with pytest.raises(ValueError, match=message):
        BertForPreTraining(config)(*batch)


def test_what_the_kernels_would_ignore_is_refused(config, make_batch):
    with pytest.raises(ValueError, match="model_type is roberta"):
        BertForPreTraining(config.replace(model_type="roberta"))
    model = BertForPreTraining(config)
    with pytest.raises(ValueError, match="max_position_embeddings is 40"):
        model(*make_batch(0, 9, 90))
    model.cls.predictions.decoder = torch.nn.Linear(64, 99)
    with pytest.raises(TypeError, match="no longer"):
        model(*make_batch(0))
    model.bert.pooler.dense = torch.nn.Sequential(model.bert.pooler.dense)
    with pytest.raises(TypeError, match=r"bert\.pooler\.dense has been replaced"):
        model(*make_batch(0))
    weight = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    weight.sum().backward()
    with pytest.raises(TypeError, match="float32 master weights"):
        Lamb([weight]).step()


def test_saved_states_may_lack_a_tied_name_but_not_contradict_it(config):
    saved = BertForPreTraining(config).state_dict()
    old = {name.replace("Norm.weight", "Norm.gamma"): x for name, x in saved.items() if "decoder" not in name}
    model = BertForPreTraining(config)
    model.load_state_dict(old | {"bert.embeddings.position_ids": torch.arange(40)})
    assert bits(model.state_dict().values()) == bits(saved.values())
    with pytest.raises(ValueError, match="one parameter"):
        model.load_state_dict(saved | {"cls.predictions.decoder.bias": torch.ones(99)})
