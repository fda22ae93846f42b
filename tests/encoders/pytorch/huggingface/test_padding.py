"""The padded rows that a model's own heads read have stock's values, and no others are computed."""

import copy

import pytest
import torch
import transformers
from torch import nn

from bert_parity.encoders.pytorch import fuse_hugging_face


@pytest.mark.parametrize("family", ["Bert", "Roberta"])
@pytest.mark.parametrize("left", [False, True])
def test_a_classifier(twins, ids, mask, close, same_gradients, rows_fused, device, family, left):
    stock, fused = twins(family, "ForSequenceClassification", device=device)
    batch = ids.to(device), (mask.flip(1) if left else mask).to(device)
    labels = torch.tensor([0, 1, 1], device=device)
    expected = stock(*batch, labels=labels)
    with rows_fused() as rows:
        close(fused(*batch).logits, expected.logits)
    assert rows == [16 if left else 14] * 2
    expected.loss.backward(), fused(*batch, labels=labels).loss.backward()
    same_gradients(fused, stock)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_the_pooled_output_with_holes_and_an_empty_sequence(twins, batch, close, implementation):
    stock, fused = twins(attn_implementation=implementation)
    ids, mask = torch.randint(3, 50, (4, 7)), batch()[1]
    found, expected = fused(ids, mask, return_dict=False), stock(ids, mask)
    close(found[0], expected.last_hidden_state * mask[..., None])
    close(found[1], expected.pooler_output)


@pytest.mark.parametrize("family", ["Bert", "XLMRoberta"])
def test_question_answering(twins, ids, mask, close, family):
    stock, fused = twins(family, "ForQuestionAnswering")
    spans = {"start_positions": torch.tensor([1, 2, 1]), "end_positions": torch.tensor([3, 3, 2])}
    for found, expected in zip(fused(ids, mask, **spans)[:3], stock(ids, mask, **spans)[:3], strict=True):
        close(found, expected)


@pytest.mark.parametrize("head", ["ForMaskedLM", "ForTokenClassification"])
def test_padded_rows_with_a_label_are_computed(twins, ids, mask, close, rows_fused, head):
    stock, fused = twins(head=head)
    labels = (ids % 2).masked_fill(mask == 0, -100)
    for extra in range(2):
        with rows_fused() as rows:
            close(fused.forward(ids, mask, labels=labels).loss, stock(ids, mask, labels=labels).loss)
        assert rows == [14 + extra] * 2
        labels[2, 5] = 1


class MeanOfAllRows(nn.Module):
    def forward(self, hidden):
        return hidden.mean(1)[:, :2]


def test_a_replaced_pooler_or_head_gets_every_row(twins, ids, mask, close):
    for family, head, part, output in (
        ("Bert", "Model", "pooler", "pooler_output"),
        ("Roberta", "ForSequenceClassification", "classifier", "logits"),
    ):
        stock, fused = twins(family, head)
        fused(ids, mask)
        setattr(stock, part, MeanOfAllRows()), setattr(fused, part, MeanOfAllRows())
        close(fused(ids, mask)[output], stock(ids, mask)[output])


def test_a_head_with_other_code_gets_every_row(twins, ids, mask, close, notices):
    class Averaging(transformers.BertForSequenceClassification):
        def forward(self, ids, mask):
            return self.bert(ids, mask)[0].mean(1)

    stock, fused = twins(head="ForSequenceClassification")
    expected, subclassed, patched = Averaging.forward(stock, ids, mask), stock, copy.deepcopy(fused)
    subclassed.__class__ = Averaging
    close(fuse_hugging_face(subclassed)(ids, mask), expected)
    assert "Averaging" in notices()[0]
    patched.forward = lambda *args: Averaging.forward(patched, *args)
    close(patched(ids, mask), expected)
    assert not fused.bert(ids, mask)[0][mask == 0].any()
