"""sentence-transformers calls `forward` itself, with arguments of its own."""

import numpy as np
import pytest
import transformers

from bert_parity.encoders.pytorch import fuse_hugging_face
from bert_parity.encoders.pytorch.huggingface import whole

library = pytest.importorskip("sentence_transformers")

TEXTS = ["a b c d e f", "b", "c a"]


@pytest.mark.parametrize(
    ("head", "kind", "method", "inputs", "tokens"),
    [
        ("Model", "SentenceTransformer", "encode", TEXTS, 15),
        ("ForSequenceClassification", "CrossEncoder", "predict", [("a", text) for text in TEXTS], 21),
    ],
)
def test_it_runs_as_a_whole_on_the_real_tokens(
    stock_model, tmp_path, rows_fused, notices, monkeypatch, head, kind, method, inputs, tokens
):
    stock_model(head=head, num_labels=1).save_pretrained(tmp_path)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdef"]
    transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)}).save_pretrained(tmp_path)
    model = getattr(library, kind)(str(tmp_path), device="cpu", local_files_only=True)
    expected, passes, encode = getattr(model, method)(inputs), [], whole.encode_tokens
    monkeypatch.setattr(whole, "encode_tokens", lambda *a, **k: passes.append(1) or encode(*a, **k))
    with rows_fused() as rows:
        np.testing.assert_allclose(getattr(fuse_hugging_face(model), method)(inputs), expected, atol=2e-5)
    assert (rows, passes, notices()) == ([tokens] * 2, [1], [])
